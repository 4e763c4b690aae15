"""Logarithms, and the inverse hyperbolic functions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction

from compiler.hlo.types import F32, F64
from compiler.lir.maths import coefficients
from compiler.lir.maths.exponentials import LN2, LN2_PIECES
from compiler.lir.maths.floats import (
    bits_of,
    copy_sign,
    float_of,
    fraction_bits,
    largest,
    nan_where,
    pattern,
    polynomial,
    signed_bits_of,
    smallest_normal,
    split_bits,
    sqrt,
    two_product,
    two_sum,
)
from compiler.lir.value import Value

_SQRT_HALF = math.sqrt(0.5)
_TWO_THIRDS = split_bits(Fraction(2, 3), 53, 53)
_ONE_IS_NEGLIGIBLE = 2.0**28  # from here on, x * x + 1 rounds to x * x


def _exponent(field: Value) -> Value:
    """As a float, the signed number that stands above the fraction in these bits."""
    if field.type.bits == 32:
        return (field >> fraction_bits(F32)).cast(F32)
    # Before AVX-512, x86 has neither of those two instructions for 64 bits.
    raised = bits_of(field + (1 << 63)) >> fraction_bits(F64)
    return float_of(raised | pattern(F64, 2.0**52)) - (2.0**52 + 2048)


def _split(x: Value) -> tuple[Value, Value]:
    """Writes a positive x as 2**n (1 + f), with 1 + f within sqrt(2) of 1. Returns n and f."""
    places, start = fraction_bits(x.type), pattern(x.type, _SQRT_HALF)
    subnormal = x < smallest_normal(x.type)
    bits = signed_bits_of(subnormal.select(x * 2.0**places, x))
    field = bits - start - subnormal.select(bits.like(places << places), 0)
    return _exponent(field), float_of((field & (1 << places) - 1) + start) - 1


def _small_log1p(f: Value, series: Sequence[float]) -> Value:
    """log1p(f) = 2s + s^3 P with s = f / (2 + f). 2s = f - s f keeps the leading term exact."""
    s = f / (f + 2)
    square = s * s
    return s.mul_add(square.mul_add(polynomial(square, series), -f), f)


def _special_cases(y: Value, x: Value, pole: float = 0) -> Value:
    """Puts in the results for NaN, infinity, the pole and whatever lies below it."""
    y = y.max(x - largest(x.type))
    return x.eq(pole).select(-math.inf, nan_where(x < pole, y))


def log(x: Value) -> Value:
    n, f = _split(x)
    return _special_cases(n.mul_add(LN2, _small_log1p(f, coefficients.LOG[x.type])), x)


def log2(x: Value) -> Value:
    n, f = _split(x)
    return _special_cases(_small_log1p(f, coefficients.LOG[x.type]).mul_add(1 / LN2, n), x)


def log1p(x: Value) -> Value:
    places = fraction_bits(x.type)
    field = signed_bits_of(x + 1) - pattern(x.type, _SQRT_HALF) & -1 << places
    # f = x / 2**n + (1 / 2**n - 1), free of the rounding in x + 1. The factor 4 keeps 1 / 2**n
    # normal, and the subtractions are this way round so that -0 stays.
    gap = float_of(pattern(x.type, 4.0) - field).mul_add(-0.25, 1)
    f = float_of(signed_bits_of(x) - field) - gap
    y = (0 - _exponent(field)).mul_add(-LN2, _small_log1p(f, coefficients.LOG[x.type]))
    return _special_cases(y, x, pole=-1)


def _log1p_or_doubled(moderate: Value, size: Value) -> Value:
    """log1p(moderate), or log(2 size) where `moderate` would have overflowed on the way."""
    huge = size > _ONE_IS_NEGLIGIBLE
    return log1p(huge.select(size - 1, moderate)) + huge.select(size.like(LN2), 0)


def asinh(x: Value) -> Value:
    size = abs(x)
    return copy_sign(_log1p_or_doubled(size + x * x / (sqrt(x.mul_add(x, 1)) + 1), size), x)


def acosh(x: Value) -> Value:
    excess = x - 1
    root = sqrt(excess.mul_add(excess, excess + excess))
    return nan_where(x < 1, _log1p_or_doubled(excess + root, x))


def atanh(x: Value) -> Value:
    size = abs(x)
    return copy_sign(nan_where(size > 1, log1p((size + size) / (1 - size)) * 0.5), x)


def _double_double_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive f64 to about 64 bits, as a sum of two."""
    n, f = _split(x)
    divisor, divisor_lost = two_sum(f.like(2), f)
    s = f / divisor
    product, product_lost = two_product(s, divisor)
    s_lost = (-s).mul_add(divisor_lost, f - product - product_lost) / divisor
    square, square_lost = two_product(s, s)
    cube, cube_lost = two_product(square, s)
    term, lost = two_product(cube, _TWO_THIRDS[0])
    lost = square_lost.mul_add(s, cube_lost).mul_add(2 / 3, cube.mul_add(_TWO_THIRDS[1], lost))
    lost = s_lost.mul_add(square.mul_add(2, 2), n.mul_add(LN2_PIECES[F64][1], lost))
    total, first_lost = two_sum(n * LN2_PIECES[F64][0], s + s)
    total, second_lost = two_sum(total, term)
    series = polynomial(square, coefficients.LOG_TAIL)
    return two_sum(total, (cube * square).mul_add(series, lost + first_lost + second_lost))


def times_log(y: Value, x: Value) -> tuple[Value, Value]:
    """y log x for a positive x, as a sum of two: exp magnifies its error by up to `bias`."""
    if x.type is F64:
        high, low = _double_double_log(x)
        product, lost = two_product(y, high)
        return product, y.mul_add(low, lost)
    n, f = (part.cast(F64) for part in _split(x))
    wide = n.mul_add(LN2, _small_log1p(f, coefficients.LOG_FOR_POWER)) * y.cast(F64)
    product = wide.cast(F32)
    return product, (wide - product.cast(F64)).cast(F32)
