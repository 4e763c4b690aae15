"""The operations on floats whose results are exact: extrema, rounding, sign and remainder."""

from __future__ import annotations

import math

from compiler.lir.function import Function
from compiler.lir.maths.floats import (
    bits_of,
    copy_sign,
    flip_sign,
    float_of,
    fraction_bits,
    signed_bits_of,
)
from compiler.lir.value import Value

# x86's max and min give their second operand for a tie or a NaN. Taken both ways round they
# therefore agree, or are the two zeros, or one is a NaN; `or` of the bits keeps -0 and NaN.


def maximum(x: Value, y: Value) -> Value:
    """IEEE maximum: NaN if either is, and -0 < +0."""
    if not x.f.target.is_x86:
        return x.intrinsic("maximum", y)
    for bound, other in (y, x), (x, y):
        if _is_number(bound):
            if _is_zero(bound, sign=1):
                return (other <= bound).select(bound, other)
            return bound.max(other)
    one, two = bits_of(x.max(y)), bits_of(y.max(x))
    return float_of(one | two) - float_of(one ^ two)


def minimum(x: Value, y: Value) -> Value:
    """IEEE minimum: NaN if either is, and -0 < +0."""
    if not x.f.target.is_x86:
        return x.intrinsic("minimum", y)
    for bound, other in (y, x), (x, y):
        if _is_number(bound):
            if _is_zero(bound, sign=-1):
                return (other >= bound).select(bound, other)
            return bound.min(other)
    return float_of(bits_of(x.min(y)) | bits_of(y.min(x)))


def _is_number(x: Value) -> bool:
    return x.constant is not None and not math.isnan(x.constant)


def _is_zero(x: Value, *, sign: int) -> bool:
    return bool(x.constant == 0 and math.copysign(1, x.constant) == sign)


def total_order_key(x: Value) -> Value:
    """A signed integer that sorts as `x` does in the total order."""
    bits = signed_bits_of(x)
    return bits ^ (bits >> bits.type.bits - 1) & bits.type.highest


def sign(x: Value) -> Value:
    return (abs(x) > 0).select(flip_sign(x.like(1), x), x)


def round_to_even(x: Value) -> Value:
    if x.f.target.has_rounding:
        return x.intrinsic("roundeven")
    size, whole = abs(x), 2.0 ** fraction_bits(x.type)
    return (size < whole).select(copy_sign(size + whole - whole, x), x)


def floor(x: Value) -> Value:
    if x.f.target.has_rounding:
        return x.intrinsic("floor")
    nearest = round_to_even(x)
    return nearest - (nearest > x).select(x.like(1), 0)


def ceil(x: Value) -> Value:
    return x.intrinsic("ceil") if x.f.target.has_rounding else -floor(-x)


def round_half_away(x: Value) -> Value:
    just_under_half = 0.5 - 2.0 ** -(fraction_bits(x.type) + 2)
    return copy_sign(floor(abs(x) + just_under_half), x)


def fma(x: Value, y: Value, z: Value) -> Value:
    """Fused multiply-add. Without the instruction LLVM calls C's, which gives the same bits."""
    return x.intrinsic("fma", y, z)


def remainder(x: Value, y: Value) -> Value:
    """C's fmod. While the quotient is a small integer, one FMA gives it exactly."""
    f, (x, y) = x.f, x.matched(y)
    if not f.target.has_fma:
        return _library_remainder(x, y)
    dividend, divisor = abs(x), abs(y)
    quotient = floor(dividend / divisor)
    rest = (-quotient).mul_add(divisor, dividend)
    result = f.variable(flip_sign((rest < 0).select(rest + divisor, rest), x))
    hard = quotient.compare("uge", 2.0 ** fraction_bits(x.type)) | divisor.eq(math.inf)
    with f.when(hard.any(), rarely=True):
        result.set(_library_remainder(x, y))
    return result.get()


def _library_remainder(x: Value, y: Value) -> Value:
    """Calls C's fmod, which is exact, so every C library gives the same bits."""
    module, signature = x.f.module, (x.type, x.lanes)

    def define() -> Function:
        with module.function("remainder", [signature, signature], signature) as f:
            f.return_(f.parameters[0] % f.parameters[1])
        return f

    return x.f.call(module.shared(("remainder", signature), define), x, y)
