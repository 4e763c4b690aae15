"""SciPy's ufuncs, against SciPy."""

import numpy as np
import pytest
from scipy import special
from traced_cases import assert_same

import replica

SMALL = [0, 1e-30, 0.01, 0.26, 0.5, 0.5 + 1e-6, 0.99, 1, 2, 3.5, 9.99, 10, 171.5, 1e30, np.inf]
VALUES = np.array([*SMALL, *np.negative(SMALL), np.nan])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values(dtype):
    def all_of(x):
        unary = [f(x) for f in (special.gammaln, special.logit, special.log_expit)]
        return unary, special.xlogy(x[:, None], x), special.xlog1py(x[:, None], x)

    assert_same(replica.jit(all_of)(VALUES.astype(dtype)), all_of(VALUES.astype(dtype)))


def test_the_slope_of_gammaln_is_digamma():
    x = np.array([-7.3, -0.5, 1e-3, 0.5, 1, 2, 9.99, 10, 1e5])
    assert_same(replica.grad(lambda x: special.gammaln(x).sum())(x), special.digamma(x))


def test_xlogy_has_slopes_where_x_is_zero():
    slopes = replica.grad(lambda x, y: special.xlogy(x, y).sum(), (0, 1))
    assert_same(slopes(np.zeros(2), np.array([np.e, 0])), (np.array([1.0, -np.inf]), np.zeros(2)))
