"""Builder methods that rearrange, select and bundle values."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.builder.arguments import Operand, Operands, instructions, typed
from compiler.builder.core import BuilderCore, operation
from compiler.builder.elementwise import broadcast_in_dim
from compiler.hlo.attributes import Padding, Range
from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import S64
from compiler.ops import dynamic_slice as slicing
from compiler.ops import movement, no_ops, structure
from compiler.ops.checks import check_axes
from compiler.ops.indexing import gather


def _starts(given: Operands) -> list[Instruction]:
    """Returns scalar start indices, given scalars and numbers, or one vector of them all."""
    assert isinstance(given, tuple)
    # XLA wants the starts to be of one type, so numbers take that of the others where they can.
    type = next((x.shape.type for x in given if isinstance(x, Instruction)), S64)
    fits = all(type.lowest <= x <= type.highest for x in given if isinstance(x, int))
    starts = [typed(start, type if type.is_integer and fits else S64) for start in given]
    if len(starts) != 1 or starts[0].shape.rank != 1:
        return starts
    [vector] = starts
    pieces = (movement.sliced(vector, 0, n, n + 1) for n in range(vector.shape.size))
    return [structure.reshaped(piece, ()) for piece in pieces]


class MovementMethods(BuilderCore):
    """Operations that move data. Dimensions are numbered from 0, and never from the end."""

    @operation
    def broadcast(self, x: Instruction, sizes: Sequence[int]) -> Instruction:
        """Repeats `x` along new leading dimensions of these sizes."""
        shape = x.shape.with_dims((*sizes, *x.shape.dims))
        return structure.broadcast(x, dimensions=tuple(range(len(sizes), shape.rank)), shape=shape)

    @operation
    def broadcast_in_dim(
        self, x: Instruction, dims: Sequence[int], dimensions: Sequence[int]
    ) -> Instruction:
        """Broadcasts `x` to `dims`, with dimension i at `dimensions[i]`. Size 1 may expand."""
        check_axes(structure.broadcast, "dimensions", dimensions, x.shape.with_dims(dims))
        if len(dimensions) != x.shape.rank:
            raise structure.broadcast.error(f"{x.shape} cannot lie along dimensions {dimensions}")
        return broadcast_in_dim(x, dims, dimensions)

    @operation
    def reshape(self, x: Instruction, dims: Sequence[int]) -> Instruction:
        """Gives `x` other dimensions, keeping its elements in row-major order."""
        return structure.reshape(x, shape=x.shape.with_dims(dims))

    @operation
    def transpose(self, x: Instruction, permutation: Sequence[int]) -> Instruction:
        """Permutes dimensions: the result's dimension i is `permutation[i]` of `x`."""
        return structure.transpose(x, dimensions=permutation)

    @operation
    def reverse(self, x: Instruction, dimensions: Sequence[int]) -> Instruction:
        """Reverses the order of the elements along `dimensions`."""
        return movement.reverse(x, dimensions=dimensions)

    @operation
    def slice(
        self,
        x: Instruction,
        starts: Sequence[int],
        limits: Sequence[int],
        strides: Sequence[int] | None = None,
    ) -> Instruction:
        """Takes `x[start:limit:stride]` in each dimension."""
        strides = (1,) * len(starts) if strides is None else strides
        if not len(starts) == len(limits) == len(strides):
            raise movement.slice_.error(
                f"expected as many starts as limits and strides, got {starts}, {limits}, {strides}"
            )
        return movement.slice_(x, slice=tuple(map(Range, starts, limits, strides)))

    @operation
    def pad(self, x: Instruction, value: Operand, padding: Sequence[Sequence[int]]) -> Instruction:
        """Pads each dimension by (low, high) or (low, high, interior). Negative edges crop."""
        if any(len(amounts) not in (2, 3) for amounts in padding):
            raise movement.pad.error(f"expected (low, high[, interior]) for each, got {padding}")
        config = tuple(Padding(*amounts) for amounts in padding)
        return movement.pad(x, typed(value, x.shape.type), padding=config)

    @operation
    def concatenate(self, xs: Sequence[Instruction], dimension: int) -> Instruction:
        """Joins arrays along one dimension."""
        return movement.concatenate(*xs, dimensions=(dimension,))

    @operation
    def iota(self, shape: Shape, dimension: int = 0) -> Instruction:
        """Makes an array in which each element is its own index along `dimension`."""
        return movement.iota_along(shape, dimension)

    @operation
    def dynamic_slice(self, x: Instruction, starts: Operands, sizes: Sequence[int]) -> Instruction:
        """Slices at run-time `starts`, scalars or one vector, clamped so that the slice fits."""
        return slicing.dynamic_slice(x, *_starts(starts), dynamic_slice_sizes=sizes)

    @operation
    def dynamic_update_slice(
        self, x: Instruction, update: Instruction, starts: Operands
    ) -> Instruction:
        """Returns `x` with `update` written at `starts`, which are as in `dynamic_slice`."""
        return slicing.dynamic_update_slice(x, update, *_starts(starts))

    @operation
    def gather(
        self,
        x: Instruction,
        indices: Instruction,
        *,
        slice_sizes: Sequence[int],
        start_index_map: Sequence[int],
        index_vector_dim: int,
        offset_dims: Sequence[int] = (),
        collapsed_slice_dims: Sequence[int] = (),
        operand_batching_dims: Sequence[int] = (),
        start_indices_batching_dims: Sequence[int] = (),
    ) -> Instruction:
        """Takes a slice of `x` for each start in `indices`, with XLA's dimension numbers."""
        return gather(
            x,
            indices,
            slice_sizes=slice_sizes,
            start_index_map=start_index_map,
            index_vector_dim=index_vector_dim,
            offset_dims=offset_dims,
            collapsed_slice_dims=collapsed_slice_dims,
            operand_batching_dims=operand_batching_dims,
            start_indices_batching_dims=start_indices_batching_dims,
        )

    @operation
    def get_dimension_size(self, x: Instruction, dimension: int) -> Instruction:
        """The size of one dimension, as an s32 scalar."""
        return no_ops.get_dimension_size(x, dimensions=(dimension,))

    @operation
    def bitcast(self, x: Instruction, shape: Shape) -> Instruction:
        """Reinterprets the row-major bytes of `x` as `shape`, in that shape's layout."""
        return no_ops.bitcast(x, shape=shape.without_layout(), result_layout=shape.layout)

    @operation
    def copy(self, x: Instruction) -> Instruction:
        """Returns the value of `x`. The compiler copies memory only where it must."""
        return no_ops.copy(x)

    @operation
    def opt_barrier(self, x: Instruction) -> Instruction:
        """Returns `x` through XLA's optimisation barrier, which replica ignores."""
        return no_ops.opt_barrier(x)

    @operation
    def get_tuple_element(self, x: Instruction, index: int) -> Instruction:
        """Returns member `index` of a tuple."""
        return structure.get_tuple_element(x, index=index)

    @operation
    def tuple(self, *members: Operands) -> Instruction:
        """Makes a tuple of the values, which may be given one by one or as a list."""
        return structure.tuple_(*(x for group in members for x in instructions(group)))
