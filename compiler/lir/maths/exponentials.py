"""exp, and the functions that are a few operations away from it."""

from __future__ import annotations

import decimal
import math
from fractions import Fraction

from compiler.hlo.types import F32, F64
from compiler.lir.maths import coefficients
from compiler.lir.maths.floats import (
    at_least,
    at_most,
    bias,
    bits_of,
    flip_sign,
    float_of,
    fraction_bits,
    polynomial,
    round_magic,
    sign_bit,
    split_bits,
    two_sum,
)
from compiler.lir.value import Value

LN2 = math.log(2)
_EXACT_LN2 = Fraction(decimal.Context(prec=50).ln(2))
# The first piece is short enough for its product with any exponent to be exact.
LN2_PIECES = {F32: split_bits(_EXACT_LN2, 15, 24), F64: split_bits(_EXACT_LN2, 40, 53)}
_EXPM1_IS_EXP = {F32: 20.0, F64: 40.0}  # from here on, exp(x) - 1 rounds to exp(x)
_ERF_IS_ONE = {F32: 3.92, F64: 6.0}


def _round_quotient(x: Value, offset: int, step: float = LN2) -> tuple[Value, Value]:
    """The whole number n nearest to x / step, and an integer whose low bits are n + offset."""
    shift = round_magic(x.type) + offset
    shifted = x.mul_add(1 / step, shift)
    return shifted - shift, bits_of(shifted)


def _reduce(x: Value, offset: int) -> tuple[Value, Value]:
    """Writes x as n ln 2 + r. Returns r, and an integer whose low bits are n + offset."""
    n, field = _round_quotient(x, offset)
    for piece in LN2_PIECES[x.type]:
        x = n.mul_add(-piece, x)
    return x, field


def _small_expm1(r: Value) -> Value:
    return (r * r).mul_add(polynomial(r, coefficients.EXP[r.type]), r)


def _with_exponent(field: Value, like: Value) -> Value:
    return float_of(field << fraction_bits(like.type))


def _scale_factors(both: Value, like: Value) -> tuple[Value, Value]:
    """2**n as two factors, so that subnormals and overflow round rightly. Takes n + 2 bias."""
    field = both >> 1
    return _with_exponent(field, like), _with_exponent(both - field, like)


def _exp_in_range(x: Value, *, halved: bool = False) -> Value:
    r, both = _reduce(x, 2 * bias(x.type) - halved)
    first, second = _scale_factors(both, x)
    return _small_expm1(r).mul_add(first, first) * second


def _clamp_below(x: Value) -> Value:
    """Clamps where both scale factors are 0, so that exp(-inf) meets no slow subnormal."""
    return at_least(x, -2 * bias(x.type) * LN2)


def _clamp_above(x: Value) -> Value:
    return at_most(x, (bias(x.type) + 3) * LN2)


def exp(x: Value) -> Value:
    return _exp_in_range(_clamp_below(_clamp_above(x)))


def exp2(x: Value) -> Value:
    x = at_least(at_most(x, bias(x.type) + 3), -2 * bias(x.type))
    n, both = _round_quotient(x, 2 * bias(x.type), step=1)
    first, second = _scale_factors(both, x)
    return _small_expm1((x - n) * LN2).mul_add(first, first) * second


def exp_of_sum(x: Value, tail: Value) -> Value:
    """exp(x + tail), accurate enough that a result which the type can hold is exact."""
    x, (high, low) = _clamp_below(_clamp_above(x)), LN2_PIECES[x.type]
    n, both = _round_quotient(x, 2 * bias(x.type))
    r, r_lost = two_sum(n.mul_add(-high, x), n.mul_add(-low, tail))
    head, lost = two_sum(r.like(1), r)
    rest = (r * r).mul_add(polynomial(r, coefficients.EXP[r.type]), r_lost.mul_add(head, lost))
    first, second = _scale_factors(both, x)
    return (head + rest) * first * second


def expm1(x: Value) -> Value:
    limit = _EXPM1_IS_EXP[x.type]
    r, field = _reduce(at_least(at_most(x, (bias(x.type) + 1.4) * LN2), -limit), bias(x.type))
    large = x > limit  # 2**n may overflow though the result does not, so work at half size
    scale = _with_exponent(field - large.cast(field.type), x)
    y = _small_expm1(r).mul_add(scale, scale - 1)
    return float_of(bits_of(large.select(y + y, y)) | sign_bit(x))


def tanh(x: Value) -> Value:
    """tanh by the addition formula, from a small r and tanh(n ln 2 / 2) = (2^n - 1) / (2^n + 1)."""
    size = at_most(abs(x), _EXPM1_IS_EXP[x.type] / 2)
    n, field = _round_quotient(size, bias(x.type), LN2 / 2)
    r = n.mul_add(-LN2 / 2, size)  # one piece will do: as n grows, tanh flattens
    square, scale = r * r, _with_exponent(field, x)
    small = (r * square).mul_add(polynomial(square, coefficients.TANH[x.type]), r)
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
        above, below = (polynomial(square, part) for part in coefficients.ERF_RATIO)
        y = at_most(size * (above / below), 1)
    else:
        tail = polynomial((size - 1) / (size + 3), coefficients.ERF_LARGE)
        small = size.mul_add(polynomial(square, coefficients.ERF_SMALL), size)
        y = (size < 1).select(small, (-exp(-square)).mul_add(tail, 1))
    return flip_sign((size >= _ERF_IS_ONE[x.type]).select(1, y), x)
