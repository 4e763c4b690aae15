"""Exponentials, logarithms and powers, and the hyperbolic functions that are built on them."""

from __future__ import annotations

import decimal
import functools
import math
import operator
from collections.abc import Sequence
from fractions import Fraction

from compiler.hlo.types import F32, F64
from compiler.lir.maths import coefficients, floats
from compiler.lir.maths.floats import bits_of, flip_sign, float_of, pattern, shortcut, split_bits
from compiler.lir.value import Value

LN2 = math.log(2)
_EXACT_LN2 = Fraction(decimal.Context(prec=50).ln(2))
# The first piece is short enough for its product with any exponent to be exact.
LN2_PIECES = {F32: split_bits(_EXACT_LN2, 15, 24), F64: split_bits(_EXACT_LN2, 40, 53)}
_EXPM1_IS_EXP = {F32: 20.0, F64: 40.0}  # from here on, exp(x) - 1 rounds to exp(x)
_ERF_IS_ONE = {F32: 3.92, F64: 6.0}
_ERFC_IS_ZERO = 10.1


def _round_quotient(x: Value, offset: int, step: float = LN2) -> tuple[Value, Value]:
    """The whole number n nearest to x / step, and an integer whose low bits are n + offset."""
    shift = floats.round_magic(x.type) + offset
    shifted = x.mul_add(1 / step, shift)
    return shifted - shift, bits_of(shifted)


def _reduce(x: Value, offset: int) -> tuple[Value, Value]:
    """Writes x as n ln 2 + r. Returns r, and an integer whose low bits are n + offset."""
    n, field = _round_quotient(x, offset)
    for piece in LN2_PIECES[x.type]:
        x = n.mul_add(-piece, x)
    return x, field


def _small_expm1(r: Value) -> Value:
    return (r * r).mul_add(floats.polynomial(r, coefficients.EXP[r.type]), r)


def _with_exponent(field: Value, like: Value) -> Value:
    return float_of(field << like.type.fraction_bits)


def _scale_factors(both: Value, like: Value) -> tuple[Value, Value]:
    """2**n as two factors, so that subnormals and overflow round rightly. Takes n + 2 bias."""
    field = both >> 1
    return _with_exponent(field, like), _with_exponent(both - field, like)


def _is_moderate(x: Value) -> Value:
    """Whether exp(x) is so far from overflow and underflow that one scale factor will do."""
    return abs(x) < x.type.bias / 2


def _exp_in_range(x: Value, *, halved: bool = False) -> Value:
    r, both = _reduce(x, 2 * x.type.bias - halved)
    (first, second), small = _scale_factors(both, x), _small_expm1(r)

    def scaled_once() -> Value:
        scale = _with_exponent(both - x.type.bias, x)
        return small.mul_add(scale, scale)

    return shortcut(small.mul_add(first, first) * second, lambda: _is_moderate(x), scaled_once)


def _clamp_below(x: Value) -> Value:
    """Clamps where both scale factors are 0, so that exp(-inf) meets no slow subnormal."""
    return floats.at_least(x, -2 * x.type.bias * LN2)


def _clamp_above(x: Value) -> Value:
    return floats.at_most(x, (x.type.bias + 3) * LN2)


def _clamp(x: Value) -> Value:
    return shortcut(_clamp_below(_clamp_above(x)), lambda: _is_moderate(x), lambda: x)


def exp(x: Value) -> Value:
    return _exp_in_range(_clamp(x))


def exp2(x: Value) -> Value:
    x = floats.at_least(floats.at_most(x, x.type.bias + 3), -2 * x.type.bias)
    n, both = _round_quotient(x, 2 * x.type.bias, step=1)
    first, second = _scale_factors(both, x)
    return _small_expm1((x - n) * LN2).mul_add(first, first) * second


def exp_of_sum(x: Value, tail: Value) -> Value:
    """exp(x + tail), accurate enough that a result which the type can hold is exact."""
    total, both = _unscaled_exp_of_sum(x := _clamp(x), tail)
    first, second = _scale_factors(both, x)
    return total * first * second


def _unscaled_exp_of_sum(x: Value, tail: Value) -> tuple[Value, Value]:
    """exp(x + tail) / 2**n, and an integer whose low bits are n + 2 bias."""
    (high, low), (n, both) = LN2_PIECES[x.type], _round_quotient(x, 2 * x.type.bias)
    r, r_lost = floats.two_sum(n.mul_add(-high, x), n.mul_add(-low, tail))
    head, lost = floats.two_sum(r.like(1), r)
    square, series = r * r, floats.polynomial(r, coefficients.EXP[r.type])
    return head + square.mul_add(series, r_lost.mul_add(head, lost)), both


def expm1(x: Value) -> Value:
    limit = _EXPM1_IS_EXP[x.type]
    clamped = floats.at_least(floats.at_most(x, (x.type.bias + 1.4) * LN2), -limit)
    r, field = _reduce(clamped, x.type.bias)
    large = x > limit  # 2**n may overflow though the result does not, so work at half size
    scale = _with_exponent(field - large.cast(field.type), x)
    y = _small_expm1(r).mul_add(scale, scale - 1)
    return float_of(bits_of(large.select(y + y, y)) | floats.sign_bit(x))


def tanh(x: Value) -> Value:
    """tanh by the addition formula, from a small r and tanh(n ln 2 / 2) = (2^n - 1) / (2^n + 1)."""
    size = floats.at_most(abs(x), _EXPM1_IS_EXP[x.type] / 2)
    n, field = _round_quotient(size, x.type.bias, LN2 / 2)
    r = n.mul_add(-LN2 / 2, size)  # one piece will do: as n grows, tanh flattens
    square, scale = r * r, _with_exponent(field, x)
    small = (r * square).mul_add(floats.polynomial(square, coefficients.TANH[x.type]), r)
    below, above = scale - 1, scale + 1
    return flip_sign(above.mul_add(small, below) / below.mul_add(small, above), x)


def logistic(x: Value) -> Value:
    decayed = _exp_in_range(_clamp_below(-abs(x)))
    return (x < 0).select(decayed, 1) / (decayed + 1)


def _half_exp(size: Value) -> Value:
    return _exp_in_range(_clamp_above(size), halved=True)


def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + 0.25 / half


def sinh(x: Value) -> Value:
    size = abs(x)
    grown = expm1(size)
    moderate = (grown + grown / (grown + 1)) * 0.5
    return flip_sign((size < _EXPM1_IS_EXP[x.type]).select(moderate, _half_exp(size)), x)


def erf(x: Value) -> Value:
    size, square = abs(x), x * x
    if x.type is F32:
        above, below = (floats.polynomial(square, part) for part in coefficients.ERF_RATIO)
        y = floats.at_most(size * (above / below), 1)
    else:
        tail = floats.polynomial((size - 1) / (size + 3), coefficients.ERF_LARGE)
        small = size.mul_add(floats.polynomial(square, coefficients.ERF_SMALL), size)
        y = (size < 1).select(small, (-exp(-square)).mul_add(tail, 1))
    return flip_sign((size >= _ERF_IS_ONE[x.type]).select(1, y), x)


def erfc(x: Value) -> Value:
    """For f32. The two factors are scaled by 2**64 each way, so neither is ever subnormal."""
    size = floats.at_most(abs(x), _ERFC_IS_ZERO)
    inverse = 1 / (size + 2)
    terms = [c * 2.0**-64 for c in coefficients.ERFC]
    factor = floats.polynomial((size - 2) * inverse, terms) * inverse
    square, lost = floats.two_product(size, size)
    n, field = _round_quotient(square, F32.bias + 64, -LN2)
    high, low = LN2_PIECES[F32]
    r, scale = n.mul_add(-high, -square) - n.mul_add(low, lost), _with_exponent(field, x)
    y = _small_expm1(r).mul_add(scale, scale) * factor
    return (x < 0).select(2 - y, y)


_SQRT_HALF = math.sqrt(0.5)
_TWO_THIRDS = split_bits(Fraction(2, 3), 53, 53)
_ONE_IS_NEGLIGIBLE = 2.0**28  # from here on, x * x + 1 rounds to x * x


def _exponent(field: Value) -> Value:
    """As a float, the signed number that stands above the fraction in these bits."""
    if field.type.bits == 32:
        return (field >> F32.fraction_bits).cast(F32)
    # Before AVX-512, x86 has neither of those two instructions for 64 bits.
    raised = bits_of(field + (1 << 63)) >> F64.fraction_bits
    return float_of(raised | pattern(F64, 2.0**52)) - (2.0**52 + 2048)


def _split(x: Value) -> tuple[Value, Value]:
    """Writes a positive x as 2**n (1 + f), with 1 + f within sqrt(2) of 1. Returns n and f."""
    places, start = x.type.fraction_bits, pattern(x.type, _SQRT_HALF)
    subnormal = x < x.type.smallest_normal
    bits = floats.signed_bits_of(subnormal.select(x * 2.0**places, x))
    field = bits - start - subnormal.select(bits.like(places << places), 0)
    field = shortcut(field, lambda: ~subnormal, lambda: floats.signed_bits_of(x) - start)
    return _exponent(field), float_of((field & (1 << places) - 1) + start) - 1


def _small_log1p(f: Value, series: Sequence[float]) -> Value:
    """log1p(f) = 2s + s^3 P with s = f / (2 + f). 2s = f - s f keeps the leading term exact."""
    s = f / (f + 2)
    square = s * s
    return s.mul_add(square.mul_add(floats.polynomial(square, series), -f), f)


def _special_cases(y: Value, x: Value, pole: float = 0) -> Value:
    """Puts in the results for NaN, infinity, the pole and whatever lies below it."""
    general = x.eq(pole).select(-math.inf, floats.nan_where(x < pole, y.max(x - x.type.largest)))
    return shortcut(general, lambda: (x > pole) & (x < x.type.largest), lambda: y)


def log(x: Value) -> Value:
    n, f = _split(x)
    return _special_cases(n.mul_add(LN2, _small_log1p(f, coefficients.LOG[x.type])), x)


def log2(x: Value) -> Value:
    n, f = _split(x)
    return _special_cases(_small_log1p(f, coefficients.LOG[x.type]).mul_add(1 / LN2, n), x)


def log1p(x: Value) -> Value:
    places = x.type.fraction_bits
    field = floats.signed_bits_of(x + 1) - pattern(x.type, _SQRT_HALF) & -1 << places
    # f = x / 2**n + (1 / 2**n - 1), free of the rounding in x + 1. The factor 4 keeps 1 / 2**n
    # normal, and the subtractions are this way round so that -0 stays.
    gap = float_of(pattern(x.type, 4.0) - field).mul_add(-0.25, 1)
    f = float_of(floats.signed_bits_of(x) - field) - gap
    y = (0 - _exponent(field)).mul_add(-LN2, _small_log1p(f, coefficients.LOG[x.type]))
    return _special_cases(y, x, pole=-1)


def _log1p_or_doubled(moderate: Value, size: Value) -> Value:
    """log1p(moderate), or log(2 size) where `moderate` would have overflowed on the way."""
    huge = size > _ONE_IS_NEGLIGIBLE
    return log1p(huge.select(size - 1, moderate)) + huge.select(size.like(LN2), 0)


def asinh(x: Value) -> Value:
    size = abs(x)
    moderate = size + x * x / (floats.sqrt(x.mul_add(x, 1)) + 1)
    return floats.copy_sign(_log1p_or_doubled(moderate, size), x)


def acosh(x: Value) -> Value:
    excess = x - 1
    root = floats.sqrt(excess.mul_add(excess, excess + excess))
    return floats.nan_where(x < 1, _log1p_or_doubled(excess + root, x))


def atanh(x: Value) -> Value:
    size = abs(x)
    return floats.copy_sign(floats.nan_where(size > 1, log1p((size + size) / (1 - size)) * 0.5), x)


def _double_double_log(x: Value) -> tuple[Value, Value]:
    """The logarithm of a positive f64 to about 64 bits, as a sum of two."""
    n, f = _split(x)
    divisor, divisor_lost = floats.two_sum(f.like(2), f)
    s = f / divisor
    product, product_lost = floats.two_product(s, divisor)
    s_lost = (-s).mul_add(divisor_lost, f - product - product_lost) / divisor
    square, square_lost = floats.two_product(s, s)
    cube, cube_lost = floats.two_product(square, s)
    term, lost = floats.two_product(cube, _TWO_THIRDS[0])
    lost = square_lost.mul_add(s, cube_lost).mul_add(2 / 3, cube.mul_add(_TWO_THIRDS[1], lost))
    lost = s_lost.mul_add(square.mul_add(2, 2), n.mul_add(LN2_PIECES[F64][1], lost))
    total, first_lost = floats.two_sum(n * LN2_PIECES[F64][0], s + s)
    total, second_lost = floats.two_sum(total, term)
    series = floats.polynomial(square, coefficients.LOG_TAIL)
    return floats.two_sum(total, (cube * square).mul_add(series, lost + first_lost + second_lost))


def times_log(y: Value, x: Value) -> tuple[Value, Value]:
    """y log x for a positive x, as a sum of two: exp magnifies its error by up to `bias`."""
    if x.type is F64:
        high, low = _double_double_log(x)
        product, lost = floats.two_product(y, high)
        return product, y.mul_add(low, lost)
    n, f = (part.cast(F64) for part in _split(x))
    wide = n.mul_add(LN2, _small_log1p(f, coefficients.LOG_FOR_POWER)) * y.cast(F64)
    product = wide.cast(F32)
    return product, (wide - product.cast(F64)).cast(F32)


_BEYOND_EXP = 1000.0
# Exponents for which products, a root and a reciprocal in f64 are as accurate as exp and log.
_SIMPLE_EXPONENTS = {F32: {n / 2 for n in range(-12, 13) if n}, F64: {-0.5, 0.5, 1.5, 3.0}}


def rsqrt(x: Value) -> Value:
    return 1 / floats.sqrt(x)


def cbrt(x: Value) -> Value:
    size = abs(x)
    guess = exp(log(size) * (1 / 3))
    improved = (size / (guess * guess) - guess).mul_add(1 / 3, guess)
    return ((size > 0) & floats.is_finite(x)).select(flip_sign(improved, x), x)


def _simple_power(x: Value, exponent: float) -> Value:
    whole, half = divmod(abs(exponent), 1)
    base = (x.eq(-math.inf).select(math.inf, x) + 0 if half else x).cast(F64)  # + 0 clears -0
    factors = [base] * int(whole) + ([floats.sqrt(base)] if half else [])
    product = functools.reduce(operator.mul, factors)
    return (product if exponent > 0 else 1 / product).cast(x.type)


def power(x: Value, y: Value) -> Value:
    """C's pow, with all its special cases."""
    if y.constant in _SIMPLE_EXPONENTS[x.type]:
        return _simple_power(x, y.constant)
    return x.f.pure(_scalar_power, x, y)[0] if x.lanes == y.lanes == 1 else _any_power(x, y)


def _any_power(x: Value, y: Value) -> Value:
    size = abs(x)
    product, lost = times_log(y, size)
    ordinary = (size > 0) & floats.is_finite(x)
    high = ordinary.select(product, y * size.eq(0).select(-math.inf, size))
    result = exp_of_sum(high, (abs(high) < _BEYOND_EXP).select(lost, 0))
    result = (y.eq(0) | x.eq(1) | (x.eq(-1) & y.eq(y))).select(1, result)
    whole, half = floats.round_to_even(y).eq(y), y * 0.5
    odd = whole & floats.round_to_even(half).ne(half)
    return floats.nan_where((x < 0) & ordinary & ~whole, odd.select(flip_sign(result, x), result))


def _scalar_power(x: Value, y: Value) -> list[Value]:
    """`_any_power`, behind a branch that is rarely taken. A recurrence need not wait for that.

    In f32 it waits only for a guess, which has half the latency and is then checked.
    """
    guess = _guess_power(x, y) if x.type is F32 and x.f.target.has_fma else None
    product, lost = times_log(y, abs(x))
    total, both = _unscaled_exp_of_sum(product, lost)
    usual = total * _with_exponent(both - x.type.bias, x)
    is_usual = (x > 0) & (x < x.type.largest) & x.ne(1) & _is_moderate(product)
    if guess is not None:
        usual, is_usual = guess, is_usual & usual.eq(guess)
    result = x.f.variable(usual)
    with x.f.when(~is_usual, rarely=True):
        result.set(_any_power(x, y))
    return [result.get()]


def _guess_power(x: Value, y: Value) -> Value:
    (n, f), y = (part.cast(F64) for part in _split(abs(x))), y.cast(F64)
    exponent = (y * f).mul_add(floats.estrin(f, coefficients.LOG2_FOR_GUESS), y * n)
    whole, field = _round_quotient(exponent, F64.bias, step=1)
    fraction = floats.estrin(exponent - whole, coefficients.EXP2_FOR_GUESS)
    return (fraction * _with_exponent(field, exponent)).cast(F32)


def hypot(x: Value, y: Value) -> Value:
    unit, inverse = scale_of(x, y)
    a, b = x * inverse, y * inverse
    return either_infinite(x, y).select(math.inf, floats.sqrt(a.mul_add(a, b * b)) * unit)


def scale_of(x: Value, y: Value) -> tuple[Value, Value]:
    """A power of two near the larger magnitude, and its inverse. Both are normal."""
    type = x.type
    larger = abs(x).max(abs(y)).max(type.smallest_normal).min(2.0 ** (type.bias - 1))
    field = bits_of(larger) & pattern(type, math.inf)
    return float_of(field), float_of(2 * pattern(type, 1.0) - field)


def either_infinite(x: Value, y: Value) -> Value:
    return abs(x).eq(math.inf) | abs(y).eq(math.inf)
