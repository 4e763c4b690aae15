"""Powers and roots."""

from __future__ import annotations

import functools
import math
import operator

from compiler.hlo.types import F32, F64
from compiler.lir.maths.arithmetic import round_to_even
from compiler.lir.maths.exponentials import exp, exp_of_sum
from compiler.lir.maths.floats import (
    bias,
    bits_of,
    flip_sign,
    float_of,
    is_finite,
    nan_where,
    pattern,
    smallest_normal,
    sqrt,
)
from compiler.lir.maths.logarithms import log, times_log
from compiler.lir.value import Value

_BEYOND_EXP = 1000.0
# Exponents for which products, a root and a reciprocal in f64 are as accurate as exp and log.
_SIMPLE_EXPONENTS = {F32: {n / 2 for n in range(-12, 13) if n}, F64: {-0.5, 0.5, 1.5, 3.0}}


def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


def cbrt(x: Value) -> Value:
    size = abs(x)
    guess = exp(log(size) * (1 / 3))
    improved = (size / (guess * guess) - guess).mul_add(1 / 3, guess)
    return ((size > 0) & is_finite(x)).select(flip_sign(improved, x), x)


def _simple_power(x: Value, exponent: float) -> Value:
    whole, half = divmod(abs(exponent), 1)
    base = (x.eq(-math.inf).select(math.inf, x) + 0 if half else x).cast(F64)  # + 0 clears -0
    product = functools.reduce(operator.mul, [base] * int(whole) + ([sqrt(base)] if half else []))
    return (product if exponent > 0 else 1 / product).cast(x.type)


def power(x: Value, y: Value) -> Value:
    """C's pow, with all its special cases."""
    if y.constant in _SIMPLE_EXPONENTS[x.type]:
        return _simple_power(x, y.constant)
    size = abs(x)
    product, lost = times_log(y, size)
    ordinary = (size > 0) & is_finite(x)
    product = ordinary.select(product, y * size.eq(0).select(-math.inf, size))
    result = exp_of_sum(product, (abs(product) < _BEYOND_EXP).select(lost, 0))
    result = (y.eq(0) | x.eq(1) | (x.eq(-1) & y.eq(y))).select(1, result)
    whole, half = round_to_even(y).eq(y), y * 0.5
    odd = whole & round_to_even(half).ne(half)
    return nan_where((x < 0) & ordinary & ~whole, odd.select(flip_sign(result, x), result))


def hypot(x: Value, y: Value) -> Value:
    unit, inverse = scale_of(x, y)
    a, b = x * inverse, y * inverse
    return either_infinite(x, y).select(math.inf, sqrt(a.mul_add(a, b * b)) * unit)


def scale_of(x: Value, y: Value) -> tuple[Value, Value]:
    """A power of two near the larger magnitude, and its inverse. Both are normal."""
    type = x.type
    larger = abs(x).max(abs(y)).max(smallest_normal(type)).min(2.0 ** (bias(type) - 1))
    field = bits_of(larger) & pattern(type, math.inf)
    return float_of(field), float_of(2 * pattern(type, 1.0) - field)


def either_infinite(x: Value, y: Value) -> Value:
    return abs(x).eq(math.inf) | abs(y).eq(math.inf)
