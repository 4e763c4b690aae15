"""Whatever NumPy returns as a view is a view, with NumPy's strides, and the rest are copies."""

import numpy as np
import pytest
from evaluation import evaluate
from hypothesis import given, settings
from hypothesis import strategies as st
from traced_cases import assert_same, lines, sample

import replica
from replica.frontend.tracer.tracing import trace

EXPRESSIONS = """
    x[1]
    x[1, 2, ...]
    x[k]
    x[replica.asarray(np.array(1))]
    x[[1]]
    x.T.reshape(-1)
    x.T.reshape(2, 2, 4)
    x[:, ::2].reshape(-1)
    x[:, ::2].ravel()
    x[:, :2].reshape(-1)
    x[::2].reshape(2, 2, 2)
    x[::-1, ::-1].reshape(-1)
    x.T.ravel("F")
    x.reshape(-1, order="F")
    x[:1, :1].squeeze()
    x.view(np.int64)
    x.view()
    x.conj()
    np.conj(x)
    x.real
    x.imag
    x.astype(float, copy=False)
    np.nan_to_num(x, copy=False)
    np.nan_to_num(x)
    np.broadcast_to(x, (2, 4, 4))
    np.broadcast_arrays(x, x[0])[0]
    np.diagonal(x, 1)
    np.diag(x)
    np.diag(x[0])
    np.linalg.diagonal(x)
    np.einsum("ii->i", x)
    np.einsum("ij->ji", x)
    np.einsum("ij->i", x)
    np.einsum("...i", x)
    np.lib.stride_tricks.sliding_window_view(x, 2, 1)
    np.lib.stride_tricks.sliding_window_view(x[0], 2, writeable=True)
    np.meshgrid(x[0], x[1], copy=False, sparse=True)[0]
    np.meshgrid(x[0], x[1])[0]
    np.hsplit(x, 2)[1]
    np.unstack(x, axis=1)[2]
    np.atleast_3d(x)
    np.rot90(x)
    np.moveaxis(x, 0, 1)
    np.diff(x, 0)
    np.linalg.matrix_power(x, 1)
    np.modf(x)[1]
    np.round(x)
    np.clip(x, None, None)
    np.tile(x, 1)
    np.sum(x, axis=())
    np.sort(x[:1], axis=0)
    np.concatenate([x])
    np.pad(x, 0)
    np.fft.fftshift(x[:1], 0)
"""


def sees_and_passes_on(make, x, k):
    """The expression's value after its source changes, and the source after the value does."""
    y = make(x, k)
    x *= 2
    seen = y.copy()
    y[...] = 7
    return seen, x, y


@pytest.mark.parametrize("expression", lines(EXPRESSIONS))
def test_an_expression_shares_memory_if_numpys_does(expression):
    x, make = sample("f8", 4, 4), eval(f"lambda x, k: {expression}")

    def run(function):
        return evaluate(trace(function, x, 1).computation, [x, 1])

    try:
        expected = sees_and_passes_on(make, x.copy(), 1)
    except ValueError:  # a read-only view
        with pytest.raises(replica.InvalidArgumentError, match=r"read-only.*\.copy\(\)"):
            run(lambda x, k: sees_and_passes_on(make, x, k))

        def sees(x, k):
            y = make(x, k)
            x *= 2
            return y

        assert_same(run(sees), sees(x.copy(), 1))
    else:
        assert_same(run(lambda x, k: sees_and_passes_on(make, x, k)), expected)


STEPS = [
    lambda x: x.T,
    lambda x: np.moveaxis(x, 0, -1),
    lambda x: x[::-1],
    lambda x: x[..., ::2],
    lambda x: x[:2],
    lambda x: x[None],
    lambda x: x.ravel(),
    lambda x: x.reshape(-1),
    lambda x: x.reshape(len(x), -1),
    lambda x: x.reshape(-1, x.shape[-1], order="F"),
    lambda x: x + 1,
    lambda x: x.copy(),
    lambda x: np.copy(x),
    lambda x: np.ones_like(x),
]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=5))
def test_a_write_at_the_end_of_any_chain_reaches_what_it_does_in_numpy(steps):
    def function(x):
        chain = [x]
        for step in steps:
            chain.append(step(chain[-1]))
        chain[-1][..., 0] = -1
        return chain

    x = np.arange(48).reshape(4, 3, 4)
    assert_same(evaluate(trace(function, x).computation, [x]), function(x.copy()))
