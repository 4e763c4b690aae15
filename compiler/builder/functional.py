"""Builder methods that take other computations: control flow, reductions, scatters and sorts."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.builder import arguments
from compiler.builder.arguments import Operand, Operands, Reducer, WindowPadding, instructions
from compiler.builder.core import BuilderCore, operation
from compiler.hlo.instruction import Computation, Instruction, Op
from compiler.hlo.types import PRED
from compiler.ops import control, reduction, structure
from compiler.ops.catalogue import OPS
from compiler.ops.elementwise import Binary
from compiler.ops.indexing import scatter
from compiler.ops.indexing.ordering import sort_by_keys
from compiler.ops.pooling.records import reduce_window, select_and_scatter
from compiler.ops.sort import sort, topk


def as_computation(op: Op, function: Reducer, arrays: Sequence[Instruction]) -> Computation:
    """Returns a reducer's computation. It may be given as the name of a binary opcode."""
    if isinstance(function, Computation):
        return function
    named = OPS.get(function)
    if not isinstance(named, Binary):
        raise op.error(f'expected a binary opcode such as "add" or "maximum", got {function!r}')
    if not arrays:
        raise op.error("needs at least one operand")
    return structure.reducer(named, arrays[0].shape.type)


def _with_initial(op: Op, xs: Operands, initial: Operands) -> list[Instruction]:
    arrays = instructions(xs)
    assert isinstance(initial, tuple)
    if not arrays or len(initial) != len(arrays):
        raise op.error(
            f"needs arrays and an initial value for each, got {len(arrays)} and {len(initial)}"
        )
    return arrays + [arguments.typed(value, x.shape.type) for value, x in zip(initial, arrays)]


class FunctionalMethods(BuilderCore):
    """Operations that call computations. One that is given several arrays returns a tuple."""

    @operation
    def call(self, computation: Computation, operands: Operands = ()) -> Instruction:
        """Calls a computation on the operands."""
        return control.call(*instructions(operands), to_apply=computation)

    @operation
    def fusion(self, computation: Computation, operands: Operands = ()) -> Instruction:
        """Calls a computation, as XLA's fusion instruction does. It is inlined like any call."""
        return control.fusion(*instructions(operands), kind="kLoop", calls=computation)

    @operation
    def map(self, operands: Operands, function: Computation) -> Instruction:
        """Applies a function of scalars to the operands, element by element."""
        arrays = instructions(operands)
        dimensions = tuple(range(arrays[0].shape.rank)) if arrays else ()
        return control.map_(*arrays, dimensions=dimensions, to_apply=function)

    @operation
    def while_(self, condition: Computation, body: Computation, state: Instruction) -> Instruction:
        """Runs `while condition(state): state = body(state)`, and returns the final state."""
        return control.while_(state, condition=condition, body=body)

    @operation
    def conditional(
        self,
        selector: Instruction,
        branches: Sequence[Computation],
        operands: Sequence[Instruction],
    ) -> Instruction:
        """Runs the branch that `selector` picks, on the operand at the same position.

        A true pred picks the first of two. An s32 index out of range picks the last.
        """
        if selector.shape.type is PRED and len(branches) == 2:
            on_true, on_false = branches
            return control.conditional(
                selector, *operands, true_computation=on_true, false_computation=on_false
            )
        return control.conditional(selector, *operands, branch_computations=branches)

    @operation
    def reduce(
        self, xs: Operands, initial: Operands, reducer: Reducer, dimensions: Sequence[int]
    ) -> Instruction:
        """Reduces `xs` along `dimensions` with `reducer`, starting from `initial`."""
        operands = _with_initial(reduction.reduce, xs, initial)
        function = as_computation(reduction.reduce, reducer, operands)
        return reduction.reduce(*operands, dimensions=dimensions, to_apply=function)

    @operation
    def reduce_window(
        self,
        xs: Operands,
        initial: Operands,
        reducer: Reducer,
        sizes: Sequence[int],
        strides: Sequence[int] | None = None,
        padding: WindowPadding = "VALID",
        *,
        base_dilation: Sequence[int] | None = None,
        window_dilation: Sequence[int] | None = None,
    ) -> Instruction:
        """Reduces each position of a sliding window, as in pooling. Padding holds `initial`."""
        op = reduce_window
        operands = _with_initial(op, xs, initial)
        dims = operands[0].shape.dims
        dilations = base_dilation, window_dilation
        window = arguments.make_window(op, dims, sizes, strides, padding, *dilations)
        return op(*operands, window=window, to_apply=as_computation(op, reducer, operands))

    @operation
    def select_and_scatter(
        self,
        x: Instruction,
        source: Instruction,
        initial: Operand,
        select: Computation,
        scatter: Reducer,
        sizes: Sequence[int],
        strides: Sequence[int] | None = None,
        padding: WindowPadding = "VALID",
    ) -> Instruction:
        """Scatters `source` to the element of `x` that `select` picks in each window.

        This is the gradient of max-pooling. The result starts as `initial`, and `scatter` combines
        each element of `source` into it.
        """
        return select_and_scatter(
            x,
            source,
            arguments.typed(initial, source.shape.type),
            window=arguments.make_window(select_and_scatter, x.shape.dims, sizes, strides, padding),
            select=select,
            scatter=as_computation(select_and_scatter, scatter, [source]),
        )

    @operation
    def scatter(
        self,
        xs: Operands,
        indices: Instruction,
        updates: Operands,
        combiner: Reducer,
        *,
        scatter_dims_to_operand_dims: Sequence[int],
        index_vector_dim: int,
        update_window_dims: Sequence[int] = (),
        inserted_window_dims: Sequence[int] = (),
        input_batching_dims: Sequence[int] = (),
        scatter_indices_batching_dims: Sequence[int] = (),
    ) -> Instruction:
        """Combines a window of `updates` into `xs` at each index, with XLA's dimension numbers."""
        arrays = instructions(xs)
        return scatter(
            *arrays,
            indices,
            *instructions(updates),
            to_apply=as_computation(scatter, combiner, arrays),
            scatter_dims_to_operand_dims=scatter_dims_to_operand_dims,
            index_vector_dim=index_vector_dim,
            update_window_dims=update_window_dims,
            inserted_window_dims=inserted_window_dims,
            input_batching_dims=input_batching_dims,
            scatter_indices_batching_dims=scatter_indices_batching_dims,
        )

    @operation
    def sort(
        self, xs: Operands, dimension: int | None = None, comparator: Computation | None = None
    ) -> Instruction:
        """Sorts stably along a dimension, by default the last.

        `comparator` takes two elements of each operand. Without it the first operand ascends.
        """
        arrays = instructions(xs)
        if not arrays or not all(x.shape.is_array for x in arrays):
            raise sort.error(f"needs one or more arrays, got {[x.shape for x in arrays]}")
        axis = arrays[0].shape.rank - 1 if dimension is None else dimension
        if comparator is not None:
            return sort(*arrays, dimensions=(axis,), is_stable=True, to_apply=comparator)
        results = sort_by_keys(arrays, axis)
        return structure.tuple_(*results) if len(results) > 1 else results[0]

    @operation
    def topk(self, x: Instruction, k: int, largest: bool = True) -> Instruction:
        """Returns the `k` largest or smallest along the last dimension, and their s32 indices."""
        return topk(x, k=k, largest=largest)
