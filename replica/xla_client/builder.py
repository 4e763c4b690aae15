"""The 2018 builder's operations, each in terms of `Builder`."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from compiler.builder import Builder
from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation
from compiler.hlo.types import F32, ElementType
from compiler.ops.elementwise import converted
from compiler.ops.structure import replace_dim
from replica.xla_client.builder_base import BuilderBase, Handle, defers_errors, shape_of
from replica.xla_client.computation import LocalComputation, hlo_of
from replica.xla_client.shapes import XLA_ELEMENT_TYPE_TO_DTYPE, Shape, to_hlo
from replica.xla_client.xla_data_pb2 import DotDimensionNumbers, PaddingConfig

Integers = Sequence[int]


class PaddingType(enum.Enum):
    """How a window is padded: not at all (VALID), or to give ceil(size / stride) outputs (SAME)."""

    VALID = 1
    SAME = 2


def GetPaddingConfigFromTriples(triples: Iterable[Integers]) -> PaddingConfig:
    """Makes a `PaddingConfig` from a (low, high, interior) for each dimension."""
    config = PaddingConfig()
    for low, high, interior in triples:
        config.dimensions.add(
            edge_padding_low=low, edge_padding_high=high, interior_padding=interior
        )
    return config


def GetDotDimensionsFromLists(
    dimension_numbers: Sequence[Sequence[Integers]],
) -> DotDimensionNumbers:
    """Makes `DotDimensionNumbers` from ((lhs_contract, rhs_contract), (lhs_batch, rhs_batch))."""
    contracting, batch = dimension_numbers
    return DotDimensionNumbers(*map(list, (*contracting, *batch)))


def _unary(name: str) -> Callable[..., Handle]:
    def method(self: BuilderBase, operand: Handle) -> Handle:
        result: Handle = getattr(self._builder, name)(operand)
        return result

    method.__doc__ = f"Elementwise `{name}`."
    return method


def _power_of(exponent: float) -> Callable[..., Handle]:
    def method(self: BuilderBase, operand: Handle) -> Handle:
        base, power = _widest(operand, self._builder.constant(np.float32(exponent)))
        return self._builder.power(base, power)

    method.__doc__ = f"Elementwise `Pow` by {exponent}."
    return method


def _binary(name: str, *direction: str) -> Callable[..., Handle]:
    def method(
        self: BuilderBase, lhs: Handle, rhs: Handle, *, broadcast_dimensions: Integers = ()
    ) -> Handle:
        apply = getattr(self._builder, name)
        result: Handle = apply(*_widest(lhs, rhs), *direction, broadcast_dimensions)
        return result

    method.__doc__ = f"Elementwise `{' '.join([name, *direction])}`."
    return method


def _scalar(dtype: type[np.generic]) -> Callable[..., Handle]:
    def method(self: BuilderBase, value: Any) -> Handle:
        return self._builder.constant(np.array(value, dtype))

    method.__doc__ = f"A constant of type {dtype.__name__}."
    return method


@defers_errors
class ComputationBuilder(BuilderBase):
    """Builds a computation. The first error is remembered, and raised by `Build`."""

    ConstantF32Scalar = _scalar(np.float32)
    ConstantF64Scalar = _scalar(np.float64)
    ConstantS32Scalar = _scalar(np.int32)
    ConstantS64Scalar = _scalar(np.int64)
    ConstantPredScalar = _scalar(np.bool_)

    # These neither promote types nor broadcast as NumPy does.
    Not = _unary("not_")
    Abs = _unary("abs")
    Exp = _unary("exponential")
    Floor = _unary("floor")
    Round = _unary("round_nearest_afz")
    Ceil = _unary("ceil")
    Log = _unary("log")
    Sign = _unary("sign")
    Cos = _unary("cosine")
    Sin = _unary("sine")
    Tanh = _unary("tanh")
    IsFinite = _unary("is_finite")
    Neg = _unary("negate")
    SqrtF32 = _power_of(0.5)
    SquareF32 = _power_of(2)
    ReciprocalF32 = _power_of(-1)

    Eq = _binary("compare", "EQ")
    Ne = _binary("compare", "NE")
    Ge = _binary("compare", "GE")
    Gt = _binary("compare", "GT")
    Lt = _binary("compare", "LT")
    Le = _binary("compare", "LE")
    Add = _binary("add")
    Sub = _binary("subtract")
    Mul = _binary("multiply")
    Div = _binary("divide")
    Rem = _binary("remainder")
    Max = _binary("maximum")
    Min = _binary("minimum")
    And = _binary("and_")
    Or = _binary("or_")
    Pow = _binary("power")

    def Constant(self, value: Any) -> Handle:
        """A constant with the value's own NumPy dtype."""
        return self._builder.constant(value)

    def ParameterWithShape(
        self, shape: Shape, name: str | None = None, parameter_num: int | None = None
    ) -> Handle:
        """A parameter. Those without `parameter_num` are numbered in order from 0."""
        return self._parameter(shape, name, parameter_num)

    def ParameterFromNumpy(
        self, value: Any, name: str | None = None, parameter_num: int | None = None
    ) -> Handle:
        """A parameter with the shape of `value`."""
        return self._parameter(Shape.from_numpy(value), name, parameter_num)

    def _parameter(self, shape: Shape, name: str | None, number: int | None) -> Handle:
        number = next(self._parameter_numbers) if number is None else number
        return self._builder.parameter(number, to_hlo(shape), name or "")

    def Infeed(self, shape: Shape) -> Handle:
        """The next value of this replica's infeed queue."""
        return self._builder.infeed(to_hlo(shape))

    def Outfeed(self, operand: Handle) -> None:
        """Appends a value to this replica's outfeed queue."""
        self._builder.outfeed(operand)

    def CrossReplicaSum(self, operand: Handle) -> Handle:
        """The sum over all replicas."""
        return self._builder.all_reduce(operand)

    def Sort(self, operand: Handle) -> Handle:
        """The elements in ascending order."""
        return self._builder.sort(operand)

    def Broadcast(self, operand: Handle, sizes: Integers) -> Handle:
        """Prepends dimensions of these sizes."""
        return self._builder.broadcast(operand, sizes)

    def Concatenate(self, operands: Iterable[Handle], dimension: int) -> Handle:
        """Joins arrays along one dimension."""
        return self._builder.concatenate(_widest(*operands), dimension)

    def ConvertElementType(self, operand: Handle, new_element_type: int) -> Handle:
        """Converts to the element type with this XLA type number, such as `xla_data_pb2.F32`."""
        if new_element_type not in XLA_ELEMENT_TYPE_TO_DTYPE:
            raise InvalidArgumentError(f"expected an XLA type number, got {new_element_type!r}")
        return self._builder.convert(operand, XLA_ELEMENT_TYPE_TO_DTYPE[new_element_type])

    def Pad(
        self,
        operand: Handle,
        padding_value: Handle,
        padding_config: PaddingConfig | Sequence[Integers],
    ) -> Handle:
        """Pads by a PaddingConfig, or by a (low, high, interior) for each dimension."""
        if isinstance(padding_config, PaddingConfig):
            padding_config = [
                (d.edge_padding_low, d.edge_padding_high, d.interior_padding)
                for d in padding_config.dimensions
            ]
        operand, padding_value = _widest(operand, padding_value)
        return self._builder.pad(operand, padding_value, padding_config)

    def Reshape(self, operand: Handle, dimensions: Integers | None, new_sizes: Integers) -> Handle:
        """Transposes by `dimensions`, unless it is None, then reshapes in row-major order."""
        if dimensions is not None:
            operand = self._builder.transpose(operand, dimensions)
        return self._builder.reshape(operand, new_sizes)

    def Collapse(self, operand: Handle, dimensions: Integers) -> Handle:
        """Merges consecutive, ascending dimensions."""
        if len(dimensions) < 2:
            return operand
        dims, first, limit = shape_of(operand).dims, dimensions[0], dimensions[-1] + 1
        if list(dimensions) != list(range(first, limit)) or first < 0 or limit > len(dims):
            raise InvalidArgumentError(
                f"Collapse: expected consecutive, ascending dimensions of {operand.shape}, "
                f"got {tuple(dimensions)}"
            )
        merged = (*dims[:first], math.prod(dims[first:limit]), *dims[limit:])
        return self._builder.reshape(operand, merged)

    def Trans(self, operand: Handle) -> Handle:
        """The transpose of a matrix."""
        return self._builder.transpose(operand, (1, 0))

    def Transpose(self, operand: Handle, permutation: Integers) -> Handle:
        """Permutes the dimensions, as NumPy does."""
        return self._builder.transpose(operand, permutation)

    def Rev(self, operand: Handle, dimensions: Integers) -> Handle:
        """Reverses the given dimensions."""
        return self._builder.reverse(operand, dimensions)

    def Clamp(self, min: Handle, operand: Handle, max: Handle) -> Handle:
        """The operand, kept between two bounds that may be scalars."""
        return self._builder.clamp(*_widest(min, operand, max))

    def Select(self, pred: Handle, on_true: Handle, on_false: Handle) -> Handle:
        """`on_true` where `pred` holds, else `on_false`. A scalar can also pick between tuples."""
        return self._builder.select(pred, *_widest(on_true, on_false))

    def Slice(
        self,
        operand: Handle,
        start_indices: Integers,
        limit_indices: Integers,
        strides: Integers | None = None,
    ) -> Handle:
        """`operand[start:limit:stride]` in each dimension."""
        return self._builder.slice(operand, start_indices, limit_indices, strides)

    def SliceInDim(
        self, operand: Handle, start_index: int, limit_index: int, stride: int, dimno: int
    ) -> Handle:
        """Slices one dimension, and keeps the others whole."""
        dims = shape_of(operand).dims
        if not 0 <= dimno < len(dims):
            raise InvalidArgumentError(f"SliceInDim: {operand.shape} has no dimension {dimno}")
        starts = replace_dim([0] * len(dims), dimno, start_index)
        strides = replace_dim([1] * len(dims), dimno, stride)
        return self._builder.slice(operand, starts, replace_dim(dims, dimno, limit_index), strides)

    def DynamicSlice(self, operand: Handle, start_indices: Handle, slice_sizes: Integers) -> Handle:
        """A slice whose start indices are a vector that is computed at run time."""
        return self._builder.dynamic_slice(operand, start_indices, slice_sizes)

    def DynamicUpdateSlice(self, operand: Handle, update: Handle, start_indices: Handle) -> Handle:
        """The operand with `update` written at start indices that are computed at run time."""
        update = _at_width(update, shape_of(operand).type)
        return self._builder.dynamic_update_slice(operand, update, start_indices)

    def Tuple(self, *ops: Handle) -> Handle:
        """A tuple of the operands."""
        return self._builder.tuple(*ops)

    def GetTupleElement(self, tup: Handle, index: int) -> Handle:
        """One member of a tuple."""
        return self._builder.get_tuple_element(tup, index)

    def Dot(self, lhs: Handle, rhs: Handle) -> Handle:
        """The product of vectors or matrices."""
        return self._builder.dot(*_widest(lhs, rhs))

    def DotGeneral(
        self,
        lhs: Handle,
        rhs: Handle,
        dimension_numbers: DotDimensionNumbers | Sequence[Sequence[Integers]],
    ) -> Handle:
        """A product whose result has the batch dimensions, then those of `lhs`, then of `rhs`."""
        numbers = dimension_numbers
        if not isinstance(numbers, DotDimensionNumbers):
            numbers = GetDotDimensionsFromLists(numbers)
        contracting = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
        batch = numbers.lhs_batch_dimensions, numbers.rhs_batch_dimensions
        lhs, rhs = _widest(lhs, rhs)
        return self._builder.dot_general(lhs, rhs, contracting, batch)

    def Conv(
        self, lhs: Handle, rhs: Handle, window_strides: Integers, padding: PaddingType
    ) -> Handle:
        """Convolves (batch, feature, *spatial) with a kernel of (out, in, *spatial)."""
        lhs, rhs = _widest(lhs, rhs)
        return self._builder.convolution(lhs, rhs, window_strides, _padding_name(padding))

    def ConvWithGeneralPadding(
        self,
        lhs: Handle,
        rhs: Handle,
        window_strides: Integers,
        padding: Sequence[Integers],
        lhs_dilation: Integers,
        rhs_dilation: Integers,
    ) -> Handle:
        """`Conv` with dilations, and with (low, high) padding that follows the input's dilation."""
        lhs, rhs = _widest(lhs, rhs)
        return self._builder.convolution(
            lhs, rhs, window_strides, padding, lhs_dilation=lhs_dilation, rhs_dilation=rhs_dilation
        )

    def RngNormal(self, mu: Handle, sigma: Handle, dims: Integers) -> Handle:
        """Normal numbers of the type of `mu`."""
        return self._builder.rng(mu, sigma, shape_of(mu).with_dims(dims), "normal")

    def RngUniform(self, a: Handle, b: Handle, dims: Integers) -> Handle:
        """Numbers that are uniform on [a, b)."""
        return self._builder.rng(a, b, shape_of(a).with_dims(dims), "uniform")

    # Each computation that these take is the result of another builder's `Build`.

    def Call(self, computation_to_apply: LocalComputation, operands: Iterable[Handle]) -> Handle:
        """The result of a computation on the operands."""
        return self._builder.call(hlo_of(computation_to_apply), list(operands))

    def Map(
        self,
        operands: Sequence[Handle],
        computation_to_apply: LocalComputation,
        dimensions: Integers,
        static_operands: Iterable[Handle] = (),
    ) -> Handle:
        """Applies a function to every element. Static operands are passed whole, after those."""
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
        arrays, statics = given[: len(operands)], given[len(operands) :]
        return _build_map_loop(self._builder, function, arrays, statics)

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
        window = window_dimensions, window_strides, _padding_name(padding)
        return self._builder.reduce_window(operand, init_value, function, *window)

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
        window = window_dimensions, window_strides, _padding_name(padding)
        return self._builder.select_and_scatter(
            operand, source, init_value, picks, combines, *window
        )

    def While(self, cond: LocalComputation, body: LocalComputation, init: Handle) -> Handle:
        """Applies `body` to one carried value for as long as `cond` holds of it."""
        return self._builder.while_(hlo_of(cond), hlo_of(body), init)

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


def _padding_name(padding: PaddingType) -> str:
    if not isinstance(padding, PaddingType):
        raise ValueError(f"expected PaddingType.VALID or PaddingType.SAME, got {padding!r}")
    return padding.name


def _at_width(operand: Handle, type: ElementType) -> Handle:
    """Converts a float to another float type, and leaves any other operand as it is."""
    are_floats = shape_of(operand).type.is_float and type.is_float
    return converted(operand, type) if are_floats else operand


def _widest(*operands: Handle) -> list[Handle]:
    """Converts floats of different widths to the widest, as XLA's mixed precision does."""
    types = {shape_of(operand).type for operand in operands}
    if len(types) < 2 or not all(type.is_float for type in types):
        return list(operands)
    return [_at_width(x, max(F32, *types, key=lambda type: type.bytes)) for x in operands]


def _convert_for(function: Computation, *operands: Handle) -> list[Handle]:
    """Converts float operands to the widths of the function's parameters."""
    fitted = [_at_width(x, p.shape.type) for x, p in zip(operands, function.parameters)]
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

    final = b.while_(more.build(), body.build(), state)
    return b.reshape(b.get_tuple_element(final, 1), shape.dims)
