"""Builder methods for products, transforms, factorisations, normalisation and random numbers."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.builder import arguments
from compiler.builder.arguments import Operand, Operands, TypeLike, WindowPadding
from compiler.builder.core import BuilderCore, operation
from compiler.hlo.attributes import AttrType
from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import Shape
from compiler.ops import linalg, normalization, random
from compiler.ops.convolution import convolution, labelled, orders
from compiler.ops.custom_calls.record import custom_call
from compiler.ops.dot import dot
from compiler.ops.fft import fft
from compiler.text.attributes import SPELLINGS


class NumericalMethods(BuilderCore):
    """Linear algebra, normalisation and random numbers. Leading dimensions are a batch."""

    @operation
    def dot(self, x: Instruction, y: Instruction, *, type: TypeLike | None = None) -> Instruction:
        """Multiplies vectors or matrices. `type` is the result's, by default the operands'."""
        if not {x.shape.rank, y.shape.rank} <= {1, 2}:
            raise dot.error(
                f"expected vectors or matrices, got {x.shape} and {y.shape}; use dot_general"
            )
        return self.dot_general(x, y, [(x.shape.rank - 1,), (0,)], type=type)

    @operation
    def dot_general(
        self,
        x: Instruction,
        y: Instruction,
        contracting: Sequence[Sequence[int]],
        batch: Sequence[Sequence[int]] = ((), ()),
        *,
        type: TypeLike | None = None,
    ) -> Instruction:
        """Sums products over `contracting`. It and `batch` are (x's dimensions, y's dimensions).

        The result has the batch dimensions, then the others of `x`, then those of `y`.
        """
        if len(contracting) != 2 or len(batch) != 2:
            raise dot.error(f"expected dimensions for two operands, got {contracting} and {batch}")
        return dot(
            x,
            y,
            lhs_contracting_dims=contracting[0],
            rhs_contracting_dims=contracting[1],
            lhs_batch_dims=batch[0],
            rhs_batch_dims=batch[1],
            type=type,
        )

    @operation
    def convolution(
        self,
        x: Instruction,
        kernel: Instruction,
        strides: Sequence[int] | None = None,
        padding: WindowPadding = "VALID",
        *,
        lhs_dilation: Sequence[int] | None = None,
        rhs_dilation: Sequence[int] | None = None,
        dim_labels: str | None = None,
        feature_group_count: int = 1,
        batch_group_count: int = 1,
        type: TypeLike | None = None,
    ) -> Instruction:
        """Convolves `x` with `kernel`, which is not flipped.

        `dim_labels` is as in HLO text, such as "b01f_01io->b01f". By default `x` and the result
        are (batch, feature, *spatial) and the kernel is (out, in, *spatial).
        """
        plain = tuple(range(max(x.shape.rank, 2)))
        labels = labelled(plain, (1, 0, *plain[2:]), plain)
        if dim_labels is not None:
            labels = SPELLINGS[AttrType.DIM_LABELS].read(dim_labels)
        if not x.shape.rank == kernel.shape.rank == len(orders(labels)[0]):
            raise convolution.error(
                f"expected operands of rank {len(orders(labels)[0])}, "
                f"got {x.shape} and {kernel.shape}"
            )
        dims = [x.shape.dims[d] for d in labels.input_spatial]
        sizes = [kernel.shape.dims[d] for d in labels.kernel_spatial]
        dilations = lhs_dilation, rhs_dilation
        window = arguments.make_window(convolution, dims, sizes, strides, padding, *dilations)
        groups = {
            "feature_group_count": feature_group_count,
            "batch_group_count": batch_group_count,
        }
        return convolution(x, kernel, window=window, dim_labels=labels, type=type, **groups)

    @operation
    def fft(self, x: Instruction, kind: str, lengths: Sequence[int]) -> Instruction:
        """Computes an "FFT", "IFFT", "RFFT" or "IRFFT" of the last `len(lengths)` dimensions."""
        return fft(x, fft_type=kind, fft_length=lengths)

    @operation
    def cholesky(self, a: Instruction, lower: bool = True) -> Instruction:
        """Returns the lower or upper Cholesky factor of a positive definite matrix."""
        return linalg.cholesky(a, lower=lower)

    @operation
    def triangular_solve(
        self,
        a: Instruction,
        b: Instruction,
        *,
        left_side: bool = True,
        lower: bool = True,
        unit_diagonal: bool = False,
        transpose_a: str = "NO_TRANSPOSE",
    ) -> Instruction:
        """Solves `a x = b`, or `x a = b`. `transpose_a` may be "TRANSPOSE" or "ADJOINT"."""
        form = {"left_side": left_side, "lower": lower, "unit_diagonal": unit_diagonal}
        return linalg.triangular_solve(a, b, transpose_a=transpose_a, **form)

    @operation
    def batch_norm_training(
        self,
        x: Instruction,
        scale: Instruction,
        offset: Instruction,
        epsilon: float,
        feature_index: int,
    ) -> Instruction:
        """Batch-normalises over all but `feature_index`. Returns (result, mean, variance)."""
        return normalization.batch_norm_training(
            x, scale, offset, epsilon=epsilon, feature_index=feature_index
        )

    @operation
    def batch_norm_inference(
        self,
        x: Instruction,
        scale: Instruction,
        offset: Instruction,
        mean: Instruction,
        variance: Instruction,
        epsilon: float,
        feature_index: int,
    ) -> Instruction:
        """Batch-normalises `x` with a given mean and variance."""
        return normalization.batch_norm_inference(
            x, scale, offset, mean, variance, epsilon=epsilon, feature_index=feature_index
        )

    @operation
    def batch_norm_grad(
        self,
        x: Instruction,
        scale: Instruction,
        mean: Instruction,
        variance: Instruction,
        cotangent: Instruction,
        epsilon: float,
        feature_index: int,
    ) -> Instruction:
        """Returns the gradients of `batch_norm_training` in its operand, scale and offset."""
        return normalization.batch_norm_grad(
            x, scale, mean, variance, cotangent, epsilon=epsilon, feature_index=feature_index
        )

    @operation
    def rng(
        self, a: Operand, b: Operand, shape: Shape, distribution: str = "uniform"
    ) -> Instruction:
        """Draws numbers: "uniform" on [a, b), or "normal" with mean `a` and deviation `b`."""
        a, b = arguments.typed(a, shape.type), arguments.typed(b, shape.type)
        return random.rng(a, b, distribution=f"rng_{distribution}", shape=shape)

    @operation
    def rng_bit_generator(
        self, state: Instruction, shape: Shape, algorithm: str = "default"
    ) -> Instruction:
        """Returns (next state, random bits), by "default", "three_fry" or "philox"."""
        both = Shape.tuple_of(state.shape, shape)
        return random.rng_bit_generator(state, algorithm=f"rng_{algorithm}", shape=both)

    @operation
    def rng_get_and_update_state(self, delta: int) -> Instruction:
        """Returns a state for `rng_bit_generator` that differs between draws and replicas."""
        return random.rng_get_and_update_state(delta=delta)

    @operation
    def custom_call(
        self, target: str, operands: Operands, shape: Shape, backend_config: str = ""
    ) -> Instruction:
        """Makes one of the custom calls that JAX emits, such as "lapack_sgetrf_ffi"."""
        return custom_call(
            *arguments.instructions(operands),
            custom_call_target=target,
            shape=shape,
            backend_config=backend_config,
        )
