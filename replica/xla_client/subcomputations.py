"""The 2018 builder's operations that take other computations."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from compiler.builder import Builder
from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation
from replica.xla_client.arguments import Integers, PaddingType, at_width, padding_name, shape_of
from replica.xla_client.builder_base import BuilderBase, Handle, deferred
from replica.xla_client.computation import LocalComputation, hlo_of


def _convert_for(function: Computation, *operands: Handle) -> list[Handle]:
    """Converts float operands to the widths of the function's parameters."""
    fitted = [at_width(x, p.shape.type) for x, p in zip(operands, function.parameters)]
    return [*fitted, *operands[len(fitted) :]]


def _build_map_loop(
    b: Builder, function: Computation, arrays: Sequence[Handle], statics: Sequence[Handle]
) -> Handle:
    """Builds `Map` as a `while` loop, since HLO's `map` cannot pass a static operand whole."""
    shape, result = arrays[0].shape, function.root.shape
    if not result.is_array or result.rank:
        raise InvalidArgumentError(f"Map: {function.name} must return a scalar, not {result}")
    blank = b.broadcast(b.constant(np.zeros((), result.dtype)), [shape.size])
    if not shape.size:
        return b.reshape(blank, shape.dims)
    rows = [b.reshape(x, [shape.size]) for x in arrays]
    state = b.tuple(b.constant(np.int64(0)), blank, rows, statics)

    more = Builder(f"{function.name}.more")
    more.compare(more.get_tuple_element(more.parameter(0, state.shape), 0), shape.size, "LT")
    body = Builder(f"{function.name}.each")
    carried = body.parameter(0, state.shape)
    index, done, *given = (body.get_tuple_element(carried, n) for n in range(len(state.operands)))
    elements = [body.reshape(body.dynamic_slice(x, [index], [1]), []) for x in given[: len(rows)]]
    value = body.reshape(body.call(function, [*elements, *given[len(rows) :]]), [1])
    body.tuple(index + 1, body.dynamic_update_slice(done, value, [index]), given)

    return b.reshape(
        b.get_tuple_element(b.while_(more.build(), body.build(), state), 1), shape.dims
    )


class SubcomputationMethods(BuilderBase):
    """The methods that take a sub-computation, which is the result of another builder's `Build`."""

    @deferred
    def Call(self, computation_to_apply: LocalComputation, operands: Iterable[Handle]) -> Handle:
        """The result of a computation on the operands."""
        return self._builder.call(hlo_of(computation_to_apply), list(operands))

    @deferred
    def Map(
        self,
        operands: Sequence[Handle],
        computation_to_apply: LocalComputation,
        dimensions: Integers,
        static_operands: Iterable[Handle] = (),
    ) -> Handle:
        """Applies a scalar function to every element. Static operands follow, whole."""
        function = hlo_of(computation_to_apply)
        dims = shape_of(operands[0]).dims if operands else ()
        if list(dimensions) != list(range(len(dims))):
            raise InvalidArgumentError(
                f"Map: dimensions must list all {len(dims)} in order, got {tuple(dimensions)}"
            )
        statics = list(static_operands)
        if all(shape_of(x).is_array and not x.shape.rank for x in statics):
            repeated = [self._builder.broadcast(x, dims) for x in statics]
            return self._builder.map(_convert_for(function, *operands, *repeated), function)
        if not operands or any(shape_of(x).dims != dims for x in operands):
            raise InvalidArgumentError(
                f"Map: expected arrays of equal dimensions, got {[x.shape for x in operands]}"
            )
        given = _convert_for(function, *operands, *statics)
        return _build_map_loop(
            self._builder, function, given[: len(operands)], given[len(operands) :]
        )

    @deferred
    def Reduce(
        self,
        operand: Handle,
        init_value: Handle,
        computation_to_apply: LocalComputation,
        dimensions: Integers,
    ) -> Handle:
        """Combines all elements along `dimensions`."""
        function = hlo_of(computation_to_apply)
        operand, init_value = _convert_for(function, operand, init_value)
        return self._builder.reduce(operand, init_value, function, dimensions)

    @deferred
    def ReduceWindow(
        self,
        operand: Handle,
        init_value: Handle,
        computation_to_apply: LocalComputation,
        window_dimensions: Integers,
        window_strides: Integers,
        padding: PaddingType,
    ) -> Handle:
        """Combines the elements under each position of a window."""
        function = hlo_of(computation_to_apply)
        operand, init_value = _convert_for(function, operand, init_value)
        window = window_dimensions, window_strides, padding_name(padding)
        return self._builder.reduce_window(operand, init_value, function, *window)

    @deferred
    def SelectAndScatter(
        self,
        operand: Handle,
        select: LocalComputation,
        window_dimensions: Integers,
        window_strides: Integers,
        padding: PaddingType,
        source: Handle,
        init_value: Handle,
        scatter: LocalComputation,
    ) -> Handle:
        """Combines each source element into the element that `select` picks in its window."""
        picks, combines = hlo_of(select), hlo_of(scatter)
        [operand] = _convert_for(picks, operand)
        source, init_value = _convert_for(combines, source, init_value)
        window = window_dimensions, window_strides, padding_name(padding)
        return self._builder.select_and_scatter(
            operand, source, init_value, picks, combines, *window
        )

    @deferred
    def While(self, cond: LocalComputation, body: LocalComputation, init: Handle) -> Handle:
        """Applies `body` to one carried value for as long as `cond` holds of it."""
        return self._builder.while_(hlo_of(cond), hlo_of(body), init)

    @deferred
    def Conditional(
        self,
        pred: Handle,
        true_operand: Handle,
        true_computation: LocalComputation,
        false_operand: Handle,
        false_computation: LocalComputation,
    ) -> Handle:
        """Runs one of two computations, on its own operand."""
        branches = hlo_of(true_computation), hlo_of(false_computation)
        return self._builder.conditional(pred, branches, (true_operand, false_operand))
