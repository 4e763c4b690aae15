"""Builder methods for the elementwise operations, with XLA's rules for broadcasting."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol, cast

from compiler.builder.arguments import Operand, TypeLike, alike
from compiler.builder.core import BuilderCore, operation
from compiler.hlo.instruction import Instruction, Op
from compiler.ops import elementwise as ops
from compiler.ops.structure import broadcast_to, members, reshaped, tuple_


def broadcast_in_dim(x: Instruction, dims: Sequence[int], along: Sequence[int]) -> Instruction:
    """Broadcasts `x` to `dims`, with its dimension i at `along[i]`. Sizes of 1 may expand."""
    kept = [n for n, axis in enumerate(along) if x.shape.dims[n] != 1 or dims[axis] == 1]
    squeezed = reshaped(x, [x.shape.dims[n] for n in kept])
    return broadcast_to(squeezed, dims, [along[n] for n in kept])


def _broadcast_together(op: Op, x: Operand, y: Operand, along: Sequence[int]) -> list[Instruction]:
    """Applies XLA's broadcasting rules, with `along` as the broadcast dimensions."""
    pair = alike(x, y)
    low, high = sorted((operand.shape for operand in pair), key=lambda shape: shape.rank)
    if not (low.is_array and high.is_array):
        return pair
    everything = tuple(range(high.rank))
    along = along or (everything if low.rank == high.rank else ())
    given = f"{pair[0].shape} and {pair[1].shape}"
    if len(along) != low.rank or list(along) != sorted(set(along) & set(everything)):
        raise op.error(
            f"for {given}, broadcast_dimensions must list {low.rank} dimension(s) of the higher "
            f"rank in ascending order, got {tuple(along)}"
        )
    dims = list(high.dims)
    for size, axis in zip(low.dims, along):
        if size != dims[axis] and 1 not in (size, dims[axis]):
            raise op.error(f"the shapes {given} are incompatible in dimension {axis}")
        dims[axis] = size if dims[axis] == 1 else dims[axis]
    return [
        broadcast_in_dim(v, dims, everything if v.shape.rank == high.rank else along) for v in pair
    ]


def _select_value(which: Instruction, x: Instruction, y: Instruction) -> Instruction:
    if x.shape.is_tuple and x.shape == y.shape and not which.shape.rank:
        return tuple_(*(_select_value(which, *pair) for pair in zip(members(x), members(y))))
    dims = max((v.shape.dims for v in (x, y, which)), key=len)
    return ops.select(which, *(v if v.shape.rank else broadcast_to(v, dims) for v in (x, y)))


class _BoundBinary(Protocol):
    def __call__(
        self, x: Operand, y: Operand, broadcast_dimensions: Sequence[int] = ()
    ) -> Instruction: ...


class _Binary(Protocol):
    def __get__(self, builder: BuilderCore, owner: type) -> _BoundBinary: ...


def _as_method(method: Callable[..., Instruction], op: Op) -> Callable[..., Instruction]:
    method.__name__ = method.__qualname__ = op.name.replace("-", "_")
    method.__doc__ = f"Applies the elementwise operation `{op.name}`."
    return operation(method)


def _unary(op: Op) -> Callable[[BuilderCore, Instruction], Instruction]:
    def method(self: BuilderCore, x: Instruction) -> Instruction:
        return op(x)

    return _as_method(method, op)


def _binary(op: Op) -> _Binary:
    def method(
        self: BuilderCore, x: Operand, y: Operand, broadcast_dimensions: Sequence[int] = ()
    ) -> Instruction:
        return op(*_broadcast_together(op, x, y, broadcast_dimensions))

    return cast(_Binary, _as_method(method, op))


class ElementwiseMethods(BuilderCore):
    """Elementwise operations. Types are not promoted, and broadcasting is XLA's, not NumPy's."""

    abs = _unary(ops.abs_)
    negate = _unary(ops.negate)
    sign = _unary(ops.sign)
    ceil = _unary(ops.ceil)
    floor = _unary(ops.floor)
    round_nearest_afz = _unary(ops.round_nearest_afz)
    round_nearest_even = _unary(ops.round_nearest_even)
    not_ = _unary(ops.not_)
    popcnt = _unary(ops.popcnt)
    count_leading_zeros = _unary(ops.count_leading_zeros)
    is_finite = _unary(ops.is_finite)
    real = _unary(ops.real)
    imag = _unary(ops.imag)
    exponential = _unary(ops.exponential)
    exponential_minus_one = _unary(ops.exponential_minus_one)
    exp2 = _unary(ops.exp2)
    log = _unary(ops.log)
    log2 = _unary(ops.log2)
    log_plus_one = _unary(ops.log_plus_one)
    logistic = _unary(ops.logistic)
    sqrt = _unary(ops.sqrt)
    rsqrt = _unary(ops.rsqrt)
    cbrt = _unary(ops.cbrt)
    erf = _unary(ops.erf)
    sine = _unary(ops.sine)
    cosine = _unary(ops.cosine)
    tan = _unary(ops.tan)
    asin = _unary(ops.asin)
    acos = _unary(ops.acos)
    sinh = _unary(ops.sinh)
    cosh = _unary(ops.cosh)
    tanh = _unary(ops.tanh)
    asinh = _unary(ops.asinh)
    acosh = _unary(ops.acosh)
    atanh = _unary(ops.atanh)

    add = _binary(ops.add)
    subtract = _binary(ops.subtract)
    multiply = _binary(ops.multiply)
    divide = _binary(ops.divide)
    remainder = _binary(ops.remainder)
    power = _binary(ops.power)
    mulhi = _binary(ops.mulhi)
    maximum = _binary(ops.maximum)
    minimum = _binary(ops.minimum)
    atan2 = _binary(ops.atan2)
    complex = _binary(ops.complex_)
    and_ = _binary(ops.and_)
    or_ = _binary(ops.or_)
    xor = _binary(ops.xor)
    shift_left = _binary(ops.shift_left)
    shift_right_arithmetic = _binary(ops.shift_right_arithmetic)
    shift_right_logical = _binary(ops.shift_right_logical)

    @operation
    def compare(
        self,
        x: Operand,
        y: Operand,
        direction: str,
        broadcast_dimensions: Sequence[int] = (),
        *,
        total_order: bool = False,
    ) -> Instruction:
        """Compares by "EQ", "NE", "LT", "LE", "GT" or "GE". A total order ranks NaN and -0 too."""
        operands = _broadcast_together(ops.compare, x, y, broadcast_dimensions)
        return ops.compare(
            *operands, direction=direction, type="TOTALORDER" if total_order else None
        )

    @operation
    def select(self, which: Instruction, on_true: Operand, on_false: Operand) -> Instruction:
        """`on_true` where `which` holds, else `on_false`.

        Any of the three may be a scalar, and a scalar `which` can choose between tuples.
        """
        return _select_value(which, *alike(on_true, on_false))

    @operation
    def fma(self, x: Operand, y: Operand, z: Operand) -> Instruction:
        """`x * y + z`, rounded once. Any of the three may be a scalar."""
        operands = alike(x, y, z)
        dims = max((v.shape.dims for v in operands), key=len)
        return ops.fma(*(v if v.shape.rank else broadcast_to(v, dims) for v in operands))

    @operation
    def clamp(self, low: Operand, x: Operand, high: Operand) -> Instruction:
        """`min(max(low, x), high)`. The bounds may be scalars."""
        return ops.clamp(*alike(low, x, high))

    @operation
    def convert(self, x: Instruction, type: TypeLike) -> Instruction:
        """Converts to another element type. Floats are truncated to integers, and saturate."""
        return ops.convert(x, type=type)

    @operation
    def bitcast_convert(self, x: Instruction, type: TypeLike) -> Instruction:
        """Reinterprets the bits as `type`. A change of width adds or removes a last dimension."""
        return ops.bitcast_convert(x, type=type)

    @operation
    def stochastic_convert(self, x: Instruction, bits: Instruction, type: TypeLike) -> Instruction:
        """Converts floats to integers, rounding up or down as the random unsigned `bits` say."""
        return ops.stochastic_convert(x, bits, type=type)

    @operation
    def reduce_precision(
        self, x: Instruction, exponent_bits: int, mantissa_bits: int
    ) -> Instruction:
        """Rounds as a narrower float format would, and keeps the type."""
        return ops.reduce_precision(x, exponent_bits=exponent_bits, mantissa_bits=mantissa_bits)
