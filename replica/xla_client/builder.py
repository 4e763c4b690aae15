"""The 2018 builder: its values, feeds, movements and products, each in terms of `Builder`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from compiler.errors import InvalidArgumentError
from compiler.ops.structure import replace_dim
from replica.xla_client.arguments import (
    GetDotDimensionsFromLists,
    Integers,
    PaddingType,
    at_width,
    padding_name,
    shape_of,
    widest,
)
from replica.xla_client.arithmetic import ArithmeticMethods
from replica.xla_client.builder_base import Handle, deferred
from replica.xla_client.shapes import XLA_ELEMENT_TYPE_TO_DTYPE, Shape, to_hlo
from replica.xla_client.subcomputations import SubcomputationMethods
from replica.xla_client.xla_data_pb2 import DotDimensionNumbers, PaddingConfig


class ComputationBuilder(ArithmeticMethods, SubcomputationMethods):
    """Builds a computation. The first error is remembered, and raised by `Build`."""

    @deferred
    def Constant(self, value: Any) -> Handle:
        """A constant with the value's own NumPy dtype."""
        return self._builder.constant(value)

    @deferred
    def ParameterWithShape(
        self, shape: Shape, name: str | None = None, parameter_num: int | None = None
    ) -> Handle:
        """A parameter. Those without `parameter_num` are numbered in order from 0."""
        return self._parameter(shape, name, parameter_num)

    @deferred
    def ParameterFromNumpy(
        self, value: Any, name: str | None = None, parameter_num: int | None = None
    ) -> Handle:
        """A parameter with the shape of `value`."""
        return self._parameter(Shape.from_numpy(value), name, parameter_num)

    def _parameter(self, shape: Shape, name: str | None, number: int | None) -> Handle:
        number = next(self._parameter_numbers) if number is None else number
        return self._builder.parameter(number, to_hlo(shape), name or "")

    @deferred
    def Infeed(self, shape: Shape) -> Handle:
        """The next value of this replica's infeed queue."""
        return self._builder.infeed(to_hlo(shape))

    @deferred
    def Outfeed(self, operand: Handle) -> None:
        """Appends a value to this replica's outfeed queue."""
        self._builder.outfeed(operand)

    @deferred
    def CrossReplicaSum(self, operand: Handle) -> Handle:
        """The sum over all replicas."""
        return self._builder.all_reduce(operand)

    @deferred
    def Sort(self, operand: Handle) -> Handle:
        """The elements in ascending order."""
        return self._builder.sort(operand)

    @deferred
    def Broadcast(self, operand: Handle, sizes: Integers) -> Handle:
        """Prepends dimensions of these sizes."""
        return self._builder.broadcast(operand, sizes)

    @deferred
    def Concatenate(self, operands: Iterable[Handle], dimension: int) -> Handle:
        """Joins arrays along one dimension."""
        return self._builder.concatenate(widest(*operands), dimension)

    @deferred
    def ConvertElementType(self, operand: Handle, new_element_type: int) -> Handle:
        """The nearest values of the type with this number."""
        if new_element_type not in XLA_ELEMENT_TYPE_TO_DTYPE:
            raise InvalidArgumentError(f"expected an XLA type number, got {new_element_type!r}")
        return self._builder.convert(operand, XLA_ELEMENT_TYPE_TO_DTYPE[new_element_type])

    @deferred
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
        operand, padding_value = widest(operand, padding_value)
        return self._builder.pad(operand, padding_value, padding_config)

    @deferred
    def Reshape(self, operand: Handle, dimensions: Integers | None, new_sizes: Integers) -> Handle:
        """Transposes by `dimensions`, unless it is None, then reshapes in row-major order."""
        if dimensions is not None:
            operand = self._builder.transpose(operand, dimensions)
        return self._builder.reshape(operand, new_sizes)

    @deferred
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

    @deferred
    def Trans(self, operand: Handle) -> Handle:
        """The transpose of a matrix."""
        return self._builder.transpose(operand, (1, 0))

    @deferred
    def Transpose(self, operand: Handle, permutation: Integers) -> Handle:
        """Permutes the dimensions, as NumPy does."""
        return self._builder.transpose(operand, permutation)

    @deferred
    def Rev(self, operand: Handle, dimensions: Integers) -> Handle:
        """Reverses the given dimensions."""
        return self._builder.reverse(operand, dimensions)

    @deferred
    def Clamp(self, min: Handle, operand: Handle, max: Handle) -> Handle:
        """The operand, kept between two bounds that may be scalars."""
        return self._builder.clamp(*widest(min, operand, max))

    @deferred
    def Select(self, pred: Handle, on_true: Handle, on_false: Handle) -> Handle:
        """`on_true` where `pred` holds, else `on_false`. A scalar can also pick between tuples."""
        return self._builder.select(pred, *widest(on_true, on_false))

    @deferred
    def Slice(
        self,
        operand: Handle,
        start_indices: Integers,
        limit_indices: Integers,
        strides: Integers | None = None,
    ) -> Handle:
        """`operand[start:limit:stride]` in each dimension."""
        return self._builder.slice(operand, start_indices, limit_indices, strides)

    @deferred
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

    @deferred
    def DynamicSlice(self, operand: Handle, start_indices: Handle, slice_sizes: Integers) -> Handle:
        """A slice whose start indices are a vector that is computed at run time."""
        return self._builder.dynamic_slice(operand, start_indices, slice_sizes)

    @deferred
    def DynamicUpdateSlice(self, operand: Handle, update: Handle, start_indices: Handle) -> Handle:
        """The operand with `update` written at start indices that are computed at run time."""
        update = at_width(update, shape_of(operand).type)
        return self._builder.dynamic_update_slice(operand, update, start_indices)

    @deferred
    def Tuple(self, *ops: Handle) -> Handle:
        """A tuple of the operands."""
        return self._builder.tuple(*ops)

    @deferred
    def GetTupleElement(self, tup: Handle, index: int) -> Handle:
        """One member of a tuple."""
        return self._builder.get_tuple_element(tup, index)

    @deferred
    def Dot(self, lhs: Handle, rhs: Handle) -> Handle:
        """The product of vectors or matrices."""
        return self._builder.dot(*widest(lhs, rhs))

    @deferred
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
        lhs, rhs = widest(lhs, rhs)
        return self._builder.dot_general(lhs, rhs, contracting, batch)

    @deferred
    def Conv(
        self, lhs: Handle, rhs: Handle, window_strides: Integers, padding: PaddingType
    ) -> Handle:
        """Convolves (batch, feature, *spatial) with a kernel of (out, in, *spatial)."""
        lhs, rhs = widest(lhs, rhs)
        return self._builder.convolution(lhs, rhs, window_strides, padding_name(padding))

    @deferred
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
        lhs, rhs = widest(lhs, rhs)
        return self._builder.convolution(
            lhs, rhs, window_strides, padding, lhs_dilation=lhs_dilation, rhs_dilation=rhs_dilation
        )

    @deferred
    def RngNormal(self, mu: Handle, sigma: Handle, dims: Integers) -> Handle:
        """Normal numbers of the type of `mu`."""
        return self._builder.rng(mu, sigma, shape_of(mu).with_dims(dims), "normal")

    @deferred
    def RngUniform(self, a: Handle, b: Handle, dims: Integers) -> Handle:
        """Numbers that are uniform on [a, b)."""
        return self._builder.rng(a, b, shape_of(a).with_dims(dims), "uniform")
