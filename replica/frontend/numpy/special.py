"""The ufuncs of `scipy.special` that likelihoods use. They come through NumPy's hook by name."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from compiler.ops.custom_calls.gamma import log_gamma
from compiler.ops.elementwise import erf, logistic
from replica.frontend.tracer.operands import apply, promote_inexact
from replica.frontend.tracer.registry import implements
from replica.frontend.tracer.variables import Tensor

implements("erf")(lambda x: apply(erf, *promote_inexact(x)))
implements("expit")(lambda x: apply(logistic, *promote_inexact(x)))
implements("log_expit")(lambda x: -np.logaddexp(-promote_inexact(x)[0], 0))
implements("xlogy")(lambda x, y: _times_logarithm(np.log, *promote_inexact(x, y)))
implements("xlog1py")(lambda x, y: _times_logarithm(np.log1p, *promote_inexact(x, y)))


def _times_logarithm(logarithm: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """`x * logarithm(y)`, where 0 times infinity is 0, with an infinite slope in x."""
    is_singular = (x == 0) & ~np.isfinite(logarithm(y)) & ~np.isnan(y)
    zero = 0 - np.sqrt(np.where(is_singular, x, 1))
    return np.where(is_singular, zero, x * logarithm(np.where(is_singular, 1, y)))


@implements("logit")
def logit(p: ArrayLike) -> Tensor:
    [p] = promote_inexact(p)
    return np.where(abs(p - 0.5) < 0.25, 2 * np.arctanh(2 * p - 1), np.log(p / (1 - p)))


@implements("gammaln")
def gammaln(x: ArrayLike) -> Tensor:
    [x] = promote_inexact(x)
    return np.where(np.isinf(x), x, apply(log_gamma, x))
