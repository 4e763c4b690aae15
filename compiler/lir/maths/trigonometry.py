"""The circular functions and their inverses."""

from __future__ import annotations

import math

from compiler.lir.maths import coefficients
from compiler.lir.maths.angles import reduce_angle
from compiler.lir.maths.floats import (
    copy_sign,
    flip_sign,
    float_of,
    polynomial,
    signed_bits_of,
    sqrt,
)
from compiler.lir.value import Value


def _near_zero(r: Value) -> tuple[Value, Value]:
    """The sine and cosine of an angle within an eighth of a turn."""
    square = r * r
    # Adding 0 turns a product of -0 into +0, which lets sin(-0) keep its sign.
    sine = r.mul_add(square.mul_add(polynomial(square, coefficients.SIN[r.type]), 0), r)
    cosine = square.mul_add(polynomial(square, (-0.5, *coefficients.COS[r.type])), 1)
    return sine, cosine


def _is_odd(quadrant: Value) -> Value:
    return signed_bits_of(quadrant << quadrant.type.bits - 1) < 0


def _sine(quadrant: Value, r: Value) -> Value:
    sine, cosine = _near_zero(r)
    return flip_sign(
        _is_odd(quadrant).select(cosine, sine), float_of(quadrant << quadrant.type.bits - 2)
    )


def sin(x: Value) -> Value:
    return _sine(*reduce_angle(x))


def cos(x: Value) -> Value:
    quadrant, r = reduce_angle(x)
    return _sine(quadrant + 1, r)


def sin_and_cos(x: Value) -> tuple[Value, Value]:
    quadrant, r = reduce_angle(x)
    return _sine(quadrant, r), _sine(quadrant + 1, r)


def tan(x: Value) -> Value:
    quadrant, r = reduce_angle(x)
    (sine, cosine), odd = _near_zero(r), _is_odd(quadrant)
    return odd.select(-cosine, sine) / odd.select(sine, cosine)


def slope(x: Value, y: Value) -> tuple[Value, Value]:
    """The larger magnitude, and the smaller one over it: 0 for two zeros, 1 for two infinities."""
    a, b = abs(x), abs(y)
    larger, smaller = a.max(b), b.min(a)  # a NaN ends up in one or the other
    return larger, a.eq(b).select((a > 0).select(a.like(1), 0), smaller / larger)


def atan2(y: Value, x: Value) -> Value:
    _, t = slope(x, y)
    square = t * t
    angle = (t * square).mul_add(polynomial(square, coefficients.ATAN[t.type]), t)
    angle = (abs(y) > abs(x)).select(math.pi / 2 - angle, angle)
    return copy_sign((signed_bits_of(x) < 0).select(math.pi - angle, angle), y)


def _sqrt_one_minus_square(x: Value) -> Value:
    return sqrt((1 - x) * (1 + x))


def asin(x: Value) -> Value:
    return atan2(x, _sqrt_one_minus_square(x))


def acos(x: Value) -> Value:
    return atan2(_sqrt_one_minus_square(x), x)
