"""Integer operations with a result for every operand, where LLVM leaves some undefined."""

from __future__ import annotations

from compiler.hlo.types import F32, F64, PRED, S32, U64, integer_type
from compiler.lir.maths.floats import bits_of, signed_bits_of
from compiler.lir.value import Value, mangle

_LOW_HALF = 0xFFFFFFFF


def divide(x: Value, y: Value) -> Value:
    """Truncating division. `x / 0` is all ones, and `MIN / -1` is MIN."""
    return y.eq(0).select(-1, _quotient(x, _safe_divisor(x, y)))


def remainder(x: Value, y: Value) -> Value:
    """The remainder, with the dividend's sign. `x % 0` is x."""
    divisor = _safe_divisor(x, y)
    return y.eq(0).select(x, x - _quotient(x, divisor) * divisor)


def _safe_divisor(x: Value, y: Value) -> Value:
    """The divisor, or 1 where dividing would trap."""
    traps = y.eq(0)
    if x.type.is_signed:
        traps |= y.eq(-1) & x.eq(x.type.lowest)
    return traps.select(1, y)


def _quotient(x: Value, y: Value) -> Value:
    if y.constant is not None or x.type.bits == 64 or x.lanes == y.lanes == 1:
        return x / y
    # No target divides vectors of integers, but a float twice as wide truncates to the same.
    if x.type.bits == 32:
        return (x.cast(F64) / y.cast(F64)).cast(x.type)
    return (x.cast(S32).cast(F32) / y.cast(S32).cast(F32)).cast(S32).cast(x.type)


def multiply_high(x: Value, y: Value) -> Value:
    """The upper half of the double-width product."""
    type = x.type
    if type.bits < 64:
        wide = integer_type(2 * type.bits, signed=type.is_signed)
        return (x.cast(wide) * y.cast(wide) >> type.bits).cast(type)
    (a, b), (c, d) = ((v.bitcast(U64) >> 32, v.bitcast(U64) & _LOW_HALF) for v in (x, y))
    middle = a * d + (b * d >> 32)
    high = (a * c + (middle >> 32) + (b * c + (middle & _LOW_HALF) >> 32)).bitcast(type)
    return high - (x >> 63 & y) - (y >> 63 & x) if type.is_signed else high


def power(x: Value, y: Value) -> Value:
    """Wrapping exponentiation. A negative exponent gives 1 for base 1, and else 0."""
    if y.constant is not None:
        raised = x.like(1)
        for digit in f"{max(y.constant, 0):b}":
            raised = x * (raised * raised) if digit == "1" else raised * raised
    else:
        raised = _by_squaring(*x.matched(y.max(0)))
    return (y < 0).select(x.eq(1).cast(x.type), raised)


def _by_squaring(x: Value, y: Value) -> Value:
    f = x.f
    product, square, left = f.variable(x.like(1)), f.variable(x), f.variable(y)
    with f.repeat() as loop:
        base, exponent = square.get(), left.get()
        product.set(product.get() * (exponent & 1).ne(0).select(base, 1))
        loop.exit_if((exponent <= 1).all())
        square.set(base * base)
        left.set(exponent >> 1)
    return product.get()


def sign(x: Value) -> Value:
    return x.min(1).max(-1) if x.type.is_signed else x.min(1)


def shift_left(x: Value, by: Value) -> Value:
    return (bits_of(by) < x.type.bits).select(x << by, 0)


def shift_right_logical(x: Value, by: Value) -> Value:
    return (bits_of(by) < x.type.bits).select(bits_of(x) >> bits_of(by), 0).bitcast(x.type)


def shift_right_arithmetic(x: Value, by: Value) -> Value:
    places = signed_bits_of(bits_of(by).min(x.type.bits - 1))
    return (signed_bits_of(x) >> places).bitcast(x.type)


def count_ones(x: Value) -> Value:
    return x.intrinsic("ctpop")


def count_leading_zeros(x: Value) -> Value:
    symbol, zero_is_undefined = f"llvm.ctlz.{mangle(x.type, x.lanes)}", x.f.constant(PRED, False)
    return x.f.call_pure(symbol, x.type, x.lanes, x, zero_is_undefined)
