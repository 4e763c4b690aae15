"""The ufuncs of `scipy.special` that likelihoods use. They come through NumPy's hook by name."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from compiler.ops.elementwise import erf, logistic
from replica.frontend.array import Tensor
from replica.frontend.gradients import stop_gradient
from replica.frontend.operands import apply, inexact, traced
from replica.frontend.registry import implements

# From here on, these terms of Stirling's series, B(2k) / (2k (2k - 1)), reach float64's precision.
_STIRLING_FROM = 10
_STIRLING_TERMS = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156

implements("erf")(lambda x: apply(erf, *inexact(x)))
implements("expit")(lambda x: apply(logistic, *inexact(x)))
implements("log_expit")(lambda x: -np.logaddexp(-inexact(x)[0], 0))
implements("xlogy")(lambda x, y: _times(np.log, *inexact(x, y)))
implements("xlog1py")(lambda x, y: _times(np.log1p, *inexact(x, y)))


def _times(logarithm: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """Zero times an infinite logarithm is zero, with an infinite slope in x like a root's."""
    is_void = (x == 0) & ~np.isfinite(logarithm(y)) & ~np.isnan(y)
    void = 0 - np.sqrt(np.where(is_void, x, 1))
    return np.where(is_void, void, x * logarithm(np.where(is_void, 1, y)))


@implements("logit")
def logit(p: Tensor) -> Tensor:
    [p] = inexact(p)
    return np.where(abs(p - 0.5) < 0.25, 2 * np.arctanh(2 * p - 1), np.log(p / (1 - p)))


@implements("gammaln")
def gammaln(x: Tensor) -> Tensor:
    [given] = inexact(x)
    x = given.astype(np.float64)
    is_reflected = x <= 0
    value = _log_gamma(np.where(is_reflected, 1 - x, x))
    sine = abs(np.sin(math.pi * np.where(is_reflected, x - np.rint(x), 0.5)))
    value = np.where(is_reflected, math.log(math.pi) - np.log(sine) - value, value)
    value = value - stop_gradient(np.where((x == 1) | (x == 2), value, 0))  # its zeros are exact
    is_pole = is_reflected & (sine == 0)
    return traced(np.select([np.isinf(x), is_pole], [x, np.inf], value), given.dtype)


def _log_gamma(x: Tensor) -> Tensor:
    """For positive x. A small one is first raised by Γ(x + 1) = x Γ(x)."""
    is_small = x < _STIRLING_FROM
    small, z = np.where(is_small, x, 1), np.where(is_small, x + _STIRLING_FROM, x)
    raised_by = math.prod(small + step for step in range(_STIRLING_FROM))
    series = np.polyval(_STIRLING_TERMS[::-1], 1 / (z * z)) / z
    value = (z - 0.5) * np.log(z) - z + math.log(2 * math.pi) / 2 + series
    return value - np.where(is_small, np.log(raised_by), 0)
