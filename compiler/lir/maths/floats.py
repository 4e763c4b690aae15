"""Exact operations on floats: bit fields, extrema, rounding, and error-free sums and products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

from compiler.hlo.types import F32, F64, ElementType, Encoding, integer_type
from compiler.lir.function import Function, Module, ValueType
from compiler.lir.value import Operand, Value

_LONGEST_CHAIN = 4


def round_magic(type: ElementType) -> float:
    """The constant whose addition rounds a small float to an integer, in the sum's low bits."""
    return 1.5 * (1 << type.fraction_bits)


def bits_of(x: Value) -> Value:
    return x.bitcast(integer_type(x.type.bits, signed=False))


def signed_bits_of(x: Value) -> Value:
    return x.bitcast(integer_type(x.type.bits, signed=True))


def float_of(bits: Value) -> Value:
    return bits.bitcast(F32 if bits.type.bits == 32 else F64)


def pattern(type: ElementType, number: float) -> int:
    """The bits of a constant."""
    return int(type.dtype.type(number).view(f"u{type.bytes}"))


def sign_bit(x: Value) -> Value:
    return bits_of(x) & 1 << x.type.bits - 1


def flip_sign(x: Value, by: Value) -> Value:
    """`x`, negated where `by` has its sign bit set."""
    return float_of(bits_of(x) ^ sign_bit(by))


def copy_sign(x: Value, source: Value) -> Value:
    return x.intrinsic("copysign", source)


def is_nan(x: Value) -> Value:
    return x.compare("uno", x)


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def nan_where(condition: Value, x: Value) -> Value:
    """`x`, or NaN where the condition holds. Setting every bit takes an `or`, not a blend."""
    return float_of(condition.select(-1, bits_of(x)))


def blend(condition: Value, if_true: Value, if_false: Value) -> Value:
    """A select that never becomes a branch, as one of scalar floats does on x86 before AVX-512."""
    f, type = condition.f, if_true.type
    if not type.is_float or if_true.lanes > 1 or "sse4.1" not in f.target.needs:
        return condition.select(if_true, if_false)
    lanes, mask = 16 // type.bytes, float_of(-condition.cast(signed_bits_of(if_true).type))
    vectors = (f.undefined(type, lanes).with_lane(0, x) for x in (if_false, if_true, mask))
    symbol = f"llvm.x86.sse41.blendv{'ps' if type is F32 else 'pd'}"
    return f.call_pure(symbol, type, lanes, *vectors).lane(0)


def at_most(x: Value, limit: float) -> Value:
    """Clamps from above in one instruction, which lets NaN through."""
    return x.like(limit).min(x)


def at_least(x: Value, limit: float) -> Value:
    """Clamps from below in one instruction, which lets NaN through."""
    return x.like(limit).max(x)


def shortcut(general: Value, holds: Callable[[], Value], usual: Callable[[], Value]) -> Value:
    """`general`, which equals `usual()` wherever a condition holds, as it nearly always does.

    A scalar branches on that, which takes the special cases off its critical path.
    """
    return general if general.lanes > 1 else (~holds()).select(general, usual(), rarely=True)


def sqrt(x: Value) -> Value:
    return x.intrinsic("sqrt")


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule, lowest power first. A long one goes in pairs, which halves its latency."""
    terms = [x.like(c) for c in coefficients]
    if len(terms) > _LONGEST_CHAIN:
        pairs = [high.mul_add(x, low) for low, high in zip(terms[::2], terms[1::2])]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    total = terms.pop()
    for term in reversed(terms):
        total = total.mul_add(x, term)
    return total


def estrin(x: Value, coefficients: Sequence[float]) -> Value:
    """The polynomial as a tree of pairs, which has the least latency."""
    terms = [x.like(c) for c in coefficients]
    while len(terms) > 1:
        pairs = [high.mul_add(x, low) for low, high in zip(terms[::2], terms[1::2])]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def split_bits(number: Fraction, *widths: int) -> list[float]:
    """Splits a constant into positive floats with so many significant bits each."""
    found = []
    for width in widths:
        step = Fraction(2) ** (math.frexp(number)[1] - width)
        found.append(float(number // step * step))
        number %= step
    return found


def two_sum(larger: Value, smaller: Value) -> tuple[Value, Value]:
    """Dekker's fast two-sum: the rounded sum and its rounding error."""
    total = larger + smaller
    return total, smaller - (total - larger)


def two_product(x: Value, other: Operand) -> tuple[Value, Value]:
    """The rounded product and its rounding error."""
    y = x.like(other)
    product = x * y
    if x.f.target.has_fma:
        return product, x.mul_add(y, -product)
    (a, b), (c, d) = _veltkamp_split(x), _veltkamp_split(y)
    return product, a * c - product + a * d + b * c + b * d


def _veltkamp_split(x: Value) -> tuple[Value, Value]:
    """Splits a float into two halves whose products are exact."""
    spread = x * (2.0 ** (x.type.fraction_bits // 2 + 1) + 1)
    high = spread - (spread - x)
    return high, x - high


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


def total_order_key(x: Value, type: ElementType) -> Value:
    """A signed integer that sorts as `x` does in the type's total order."""
    if type.encoding is Encoding.UNSIGNED_ZERO:  # its one NaN has the sign bit set
        x = nan_where(is_nan(x), x)
    bits = signed_bits_of(x)
    return bits ^ (bits >> bits.type.bits - 1) & bits.type.highest


def sign(x: Value) -> Value:
    return (abs(x) > 0).select(flip_sign(x.like(1), x), x)


def round_to_even(x: Value) -> Value:
    if x.f.target.has_rounding:
        return x.intrinsic("roundeven")
    size, whole = abs(x), 2.0**x.type.fraction_bits
    return (size < whole).select(copy_sign(size + whole - whole, x), x)


def floor(x: Value) -> Value:
    if x.f.target.has_rounding:
        return x.intrinsic("floor")
    nearest = round_to_even(x)
    return nearest - (nearest > x).select(x.like(1), 0)


def ceil(x: Value) -> Value:
    return x.intrinsic("ceil") if x.f.target.has_rounding else -floor(-x)


def round_half_away(x: Value) -> Value:
    just_under_half = 0.5 - 2.0 ** -(x.type.fraction_bits + 2)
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
    hard = quotient.compare("uge", 2.0**x.type.fraction_bits) | divisor.eq(math.inf)
    with f.when(hard.any(), rarely=True):
        result.set(_library_remainder(x, y))
    return result.get()


def _library_remainder(x: Value, y: Value) -> Value:
    """Calls C's fmod, which is exact, so every C library gives the same bits."""
    return x.f.call(x.f.module.shared(_define_remainder, (x.type, x.lanes)), x, y)


def _define_remainder(module: Module, type: ValueType) -> Function:
    with module.function("remainder", [type, type], type) as f:
        f.return_(f.parameters[0] % f.parameters[1])
    return f


# Compensated summation, whose error does not grow with the length of a sum: a loop adds a run of
# terms with plain additions, and then calls `carry`. Its rounding error starts the next run.
RUN_TERMS = 256
MAX_PLAIN_TERMS = 2 * RUN_TERMS  # a sum up to this long is not cut into runs


def carry(total: Value, run: Value) -> tuple[Value, Value]:
    """The new total and its rounding error, by Dekker's two-sum. For real or complex floats."""
    if total.parts:
        real, imag = map(carry, total.parts, run.parts)
        return Value.complex(real[0], imag[0]), Value.complex(real[1], imag[1])
    new = total + run
    error = run - (new - total)
    return new, is_finite(error).select(error, 0)
