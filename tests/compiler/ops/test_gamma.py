"""Log-gamma and digamma, as the custom calls that JAX makes of them."""

import mpmath
import numpy as np
import pytest
from compiled import run
from pointwise import assert_same, assert_within

from compiler.errors import InvalidArgumentError
from compiler.hlo.values import shape_of
from compiler.text.parser import parse_hlo

EXACT = {"lgamma": lambda x: mpmath.loggamma(x).real, "digamma": mpmath.digamma}


def called(name, x):
    shape = shape_of(x)
    call = f'custom-call(x), custom_call_target="cpu_{name}_ffi"'
    return run(parse_hlo(f"f {{ x = {shape} parameter(0) y = {shape} {call} }}"), x)


def exact(name, x):
    with mpmath.workprec(120):
        return np.array([str(EXACT[name](mpmath.mpf(float(v)))) for v in x], np.longdouble)


def positive_samples(dtype):
    rng = np.random.default_rng(0)
    near = rng.choice([-1, 1], 100) * 2.0 ** rng.uniform(-22, -1, 100)
    parts = rng.uniform(0, 12, 300), 2.0 ** rng.uniform(-100, 100, 100), 1 + near, 2 + near
    return np.concatenate([*parts, np.arange(0.5, 12, 0.5)]).astype(dtype)


@pytest.mark.parametrize(("dtype", "ulps"), [(np.float32, 0.51), (np.float64, 12)])
def test_log_gamma_keeps_its_relative_accuracy_even_at_its_roots(dtype, ulps):
    x = positive_samples(dtype)
    assert_within(ulps, called("lgamma", x), exact("lgamma", x), x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", EXACT)
def test_both_are_accurate_on_both_sides_of_zero(name, dtype):
    x = positive_samples(dtype)
    x = np.concatenate([x, -x[x != np.round(x)]])
    tolerance = 8 * np.finfo(dtype).eps
    np.testing.assert_allclose(called(name, x), exact(name, x), tolerance, tolerance)


def test_poles_and_infinities_are_those_of_jax():
    inf, nan = np.inf, np.nan
    x = np.float32([0, -0.0, -1, -20, inf, -inf, nan])
    assert_same(called("lgamma", x), np.float32([inf, inf, inf, inf, inf, inf, nan]))
    assert_same(called("digamma", x), np.float32([-inf, inf, nan, nan, inf, nan, nan]))


def test_integers_are_refused():
    with pytest.raises(InvalidArgumentError, match=r"takes one array of floats, got s32\[1\]"):
        called("lgamma", np.int32([1]))
