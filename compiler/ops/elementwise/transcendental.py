"""Roots, exponentials, logarithms and trigonometry."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.hlo.instruction import Instruction
from compiler.hlo.types import Array, Kind
from compiler.ops.elementwise.comparison import chosen, compared
from compiler.ops.elementwise.family import Elementwise
from compiler.ops.structure import full_like, uniform_value


def _function(
    name: str,
    reference: Callable[[Array], Any],
    pullback: Callable[[Instruction, Instruction, Instruction], Instruction],
    weight: int,
    kinds: Kind = Kind.INEXACT,
) -> Elementwise:
    """A function of one number. `pullback` takes the cotangent, the result and the operand."""
    return Elementwise(
        name, 1, kinds, reference, pullback=pullback, weight=weight, transcendental=True
    )


def _cbrt(x: Array) -> Any:
    return x ** (1 / 3) if x.dtype.kind == "c" else np.cbrt(x)


def _log1p(x: Array) -> Any:
    if x.dtype.kind != "c":
        return np.log1p(x)
    # NumPy's complex log1p forms 1 + x first, which loses a small real part.
    re, im = x.real.astype(np.longdouble), x.imag.astype(np.longdouble)
    small = np.log1p(re * (2 + re) + im * im) / 2 + 1j * np.arctan2(im, 1 + re)
    return np.where(abs(x) < 0.5, small, np.log1p(x))


def _logistic(x: Array) -> Any:
    return np.where(x.real < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x)))


def _erf(x: Array) -> Any:
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def _erf_pullback(g: Instruction, _: Instruction, x: Instruction) -> Instruction:
    return g * (2 / math.sqrt(math.pi)) * exponential(-(x * x))


def _asin_pullback(g: Instruction, _: Instruction, x: Instruction) -> Instruction:
    return g * rsqrt((1 - x) * (1 + x))


sqrt = _function("sqrt", np.sqrt, lambda g, y, x: g * (0.5 / y), 8)
rsqrt = _function("rsqrt", lambda x: 1 / np.sqrt(x), lambda g, y, x: g * (-0.5 * (y / x)), 14)
cbrt = _function("cbrt", _cbrt, lambda g, y, x: g / (3 * (y * y)), 30)
exponential = _function("exponential", np.exp, lambda g, y, x: g * y, 16)
exponential_minus_one = _function(
    "exponential-minus-one", np.expm1, lambda g, y, x: g * (y + 1), 20
)
log = _function("log", np.log, lambda g, y, x: g / x, 24)
log_plus_one = _function("log-plus-one", _log1p, lambda g, y, x: g / (x + 1), 26)
logistic = _function("logistic", _logistic, lambda g, y, x: g * (y * (1 - y)), 24)
erf = _function("erf", _erf, _erf_pullback, 20, Kind.FLOAT)
sine: Elementwise = _function("sine", np.sin, lambda g, y, x: g * cosine(x), 24)
cosine: Elementwise = _function("cosine", np.cos, lambda g, y, x: -g * sine(x), 24)
tan = _function("tan", np.tan, lambda g, y, x: g * (1 + y * y), 30)
asin = _function("asin", np.arcsin, _asin_pullback, 40)
acos = _function("acos", np.arccos, lambda g, y, x: -_asin_pullback(g, y, x), 40)
sinh: Elementwise = _function("sinh", np.sinh, lambda g, y, x: g * cosh(x), 40)
cosh: Elementwise = _function("cosh", np.cosh, lambda g, y, x: g * sinh(x), 24)
tanh = _function("tanh", np.tanh, lambda g, y, x: g * ((1 + y) * (1 - y)), 18)
asinh = _function("asinh", np.arcsinh, lambda g, y, x: g * rsqrt(x * x + 1), 50)
acosh = _function("acosh", np.arccosh, lambda g, y, x: g * (rsqrt(x - 1) * rsqrt(x + 1)), 50)
atanh = _function("atanh", np.arctanh, lambda g, y, x: g / ((1 - x) * (1 + x)), 36)


def _atan2(y: Array, x: Array) -> Any:
    if x.dtype.kind == "c":
        return -1j * np.log((x + 1j * y) / np.sqrt(x * x + y * y))
    return np.arctan2(y, x)


def _power(x: Array, y: Array) -> Any:
    if x.dtype.kind in "fc":
        return np.power(x, y)
    return np.where(y < 0, x == 1, np.power(x, np.maximum(y, 0)))


def _power_pullback(
    g: Instruction, z: Instruction, x: Instruction, y: Instruction
) -> tuple[Instruction, Instruction]:
    # The guards keep 0 * inf out of the slopes of x**0 and 0**y.
    if (exponent := uniform_value(y)) is None:
        lowered = chosen(compared(x, 0, "EQ") & compared(y, 0, "EQ"), 1, y - 1)
    else:
        lowered = full_like(y, exponent - 1 if exponent else 0)
    return g * (y * power(x, lowered)), g * (z * log(chosen(compared(x, 0, "EQ"), 1, x)))


def _power_shortcut(x: Instruction, y: Instruction) -> Instruction | None:
    match uniform_value(y):
        case 0:
            return full_like(x, 1)
        case 1:
            return x
        case 2:
            return x * x
        case -1 if x.shape.type.is_float:
            return 1 / x
    return None


atan2 = Elementwise(
    "atan2",
    2,
    Kind.INEXACT,
    _atan2,
    pullback=lambda g, z, y, x: ((share := g / (x * x + y * y)) * x, -share * y),
    weight=32,
    transcendental=True,
)
power: Elementwise = Elementwise(
    "power",
    2,
    Kind.NUMBER,
    _power,
    pullback=_power_pullback,
    shortcut=_power_shortcut,
    weight=80,
    transcendental=True,
)
