"""The bit fields of floats, and the exact operations from which the functions are built."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

from compiler.hlo.types import BF16, F16, F32, F64, ElementType, integer_type
from compiler.lir.value import Operand, Value

_FRACTION_BITS = {F16: 10, BF16: 7, F32: 23, F64: 52}
_LONGEST_CHAIN = 4


def fraction_bits(type: ElementType) -> int:
    return _FRACTION_BITS[type]


def exponent_bits(type: ElementType) -> int:
    return type.bits - 1 - fraction_bits(type)


def bias(type: ElementType) -> int:
    """The exponent bias, which is also the largest exponent."""
    return (1 << exponent_bits(type) - 1) - 1


def smallest_normal(type: ElementType) -> float:
    return 2.0 ** (1 - bias(type))


def largest(type: ElementType) -> float:
    return (2 - 2.0 ** -fraction_bits(type)) * 2.0 ** bias(type)


def round_magic(type: ElementType) -> float:
    """The constant whose addition rounds a small float to an integer, in the sum's low bits."""
    return 1.5 * (1 << fraction_bits(type))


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


def at_most(x: Value, limit: float) -> Value:
    """Clamps from above in one instruction, which lets NaN through."""
    return x.like(limit).min(x)


def at_least(x: Value, limit: float) -> Value:
    """Clamps from below in one instruction, which lets NaN through."""
    return x.like(limit).max(x)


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
    spread = x * (2.0 ** (fraction_bits(x.type) // 2 + 1) + 1)
    high = spread - (spread - x)
    return high, x - high
