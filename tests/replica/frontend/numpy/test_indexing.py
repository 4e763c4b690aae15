"""Reading and writing by index."""

import hypothesis.extra.numpy as numpy_strategies
import numpy as np
import pytest
from evaluation import evaluate
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from traced_cases import agrees_with_numpy, assert_same, sample

import replica
from replica.frontend.tracer.tracing import trace

ARRAYS = {
    "x": sample("f4", 4, 5, 3),
    "m": sample("f4", 4, 5),
    "v": sample("f4", 9),
    "i": np.array([3, -1, 0, 0], np.int32),
    "j": np.array([[1], [-2]], np.int64),
    "u": np.array([2, 0], np.uint8),
    "k": np.array(2),
}

test_reading = agrees_with_numpy(
    """
    x[1], x[-1, 2], x[1, 2, 0], x[...], x[()], x[None, ..., None, 1], k[None], k[...]
    v[2:7], v[::2], v[::-1], v[7:1:-3], v[5:2], v[-100:100], x[1:, ::-2, :1]
    x[k], x[:, -k], x[k, ..., k - 1], x[1:3, k, None], v[k + 1]
    v[k : k + 3], m[:, k - 1 : k + 1], v[k * 2 : (k + 1) * 2], x[k, k : 2 + k], x[i, k : k + 2]
    x[i], x[:, j], x[i, j], x[i, :, j], x[1, :, u], x[:, 1, u],
        x[k, i], x[i, None, j], x[:, i, ..., j]
    x[[0, 2]], x[[[0], [1]], [1, 2, 3]], x[[]], v[[k, 1]], x[::-1, i], v[u.astype(np.uint64)]
    x[np.array([True, False, True, True])], x[np.eye(4, 5, dtype=bool), 1:],
        m[np.ix_([0, 1], [2, 4])]
    replica.asarray(np.arange(10) ** 2)[i], [row for row in m]
    np.take(m, i), x.take(j, 1), np.take(v, i * 7, mode="wrap"), np.take(v, i * 7, mode="clip")
    np.take(m, [1, 2], axis=1), np.take(v, 3), np.compress([True, False, True], m, 1)
    np.take_along_axis(m, i[:, None], 1), np.take_along_axis(m, j, 0),
        np.take_along_axis(m, i, None)
    m[np.ix_(i, u)], x[np.ix_(u, [True, False, True, False, True], [k, 0])]
    m[np.triu_indices_from(m, 1)], m[np.tril_indices_from(m, k=-1)],
        m[np.diag_indices_from(m[:, :4])]
    np.unravel_index(u + 7, (3, 4)), np.ravel_multi_index((u, u), (3, 4)), np.unravel_index(k, 5)
    np.ravel_multi_index((i, i), (3, 2), ("wrap", "clip")), v.compress([False, True])
    np.take(v, i > 0), np.take(np.tile(v, 40), u, mode="wrap"), np.take(v, [True, False])
    """,
    **ARRAYS,
)

test_writing = agrees_with_numpy(
    """
    x[1] = 0; x[:, 2] = v[:3]; x[..., -1] = m; x[0, 0, 0] = k; x
    v[::2] = 1; v[7:0:-3] = v[:3].copy(); v[4:4] = 5; m[::-1, 1::2] = m[None, :1, :2] * 2; v, m
    x[k] = 1; x[:, k - 1, 1:] = m[:, :2]; v[k : k + 2] = [7, 8]; x, v
    m[i] = m * 2; x[j, :, u] = v[:5]; x[1:3, [0, 4]] = -1; m, x
    v[i] += 1; m[1:-1, 1:-1] += m[:-2, 1:-1] * 2; x[k] *= 2; v, m, x
    m[m < 0] = 0; x[i > 0] = v[:3]; v[np.arange(9) > 6] = [1, 2]; m, x, v
    i[0] = 2.7; v.fill(k); m.sort(axis=0); i, v, m
    np.add.at(v, i, 1); np.maximum.at(m, (i, i), v[:4]); np.multiply.at(x, u, 3); v, m, x
    np.put_along_axis(m, i[:, None], 9, 1); np.fill_diagonal(m, v[:3]); m
    np.copyto(v, v[None] * 2); np.fill_diagonal(m, []); i.partition(1); v, m, i[1]
    out = replica.asarray(np.zeros((3, 2))); out[k] = u; out
    """,
    **ARRAYS,
)

test_traced_masks = agrees_with_numpy(
    """
    m[m < 0] *= 2; x[m > 0] += v[:3]; i[i > 0] //= k; v[v > 0] **= 2; m, x, i, v
    m[m > 0] = np.log(m[m > 0]); v[v < 1] -= v[::-1][v < 1] * v[0]; m, v
    x[i > 0] = v[1] - x[i > 0]; m[m > 0] = np.clip(m[m > 0], None, 1); x, m
    positive = m > 0; old = m[positive]; m *= 0; m[positive] = old.astype(int); m
    positive = m > 0; old = m[positive]; positive[:] = False; old.sum()
    m[m > 0].sum(), np.mean(m[m > 0] ** 2), m[m < 0].max(), np.min(i[i > 0]), m[m > 9].prod()
    x[m > 0].mean(0), x[i > -1].std((0, 2), ddof=1), np.sum(x[m > 0], axis=-1).max()
    (m[m > 0] > 1).any(), np.all(v[v > 0] > 0), np.var(v[:3] * x[m < 0], keepdims=True)
    m[i > 0, 1] *= -1; x[m > 0, ::2] = v[:2]; x[..., v[:3] > 0] += m[..., None]; m, x
    m[:, v[:5] > 0] = m[:, v[:5] > 0] - m[:, v[:5] > 0].mean(1, keepdims=True); m
    m[i > -1, :].mean(0), m[i > -1][:, 1].max(), np.amax(x[:, v[:5] > 0].sum((0, 2)))
    a = m[i > -1]; a.T @ a, (a @ v[:5]) @ a, np.dot(a, m.T).max(0),
        np.dot(m, a.T).sum(1), a.T.dot(a[:, 0])
    a = x[m > 0]; a.shape, a.size, a.sum(0) / a.shape[0], np.linalg.norm(a, axis=1).max()
    a, b = x[m > 0], m[m > 0]; a, b = a[b < 1], b[b < 1]; (a * b[:, None]).sum(0), a.shape
    (x[m > 0][:, :1] * x[m > 0]).sum(0), (x[:, v[:5] > 0, 0] * m[0, v[:5] > 0]).sum(1)
    """,
    **ARRAYS,
)

test_indices_that_a_mask_picks = agrees_with_numpy(
    """
    far = i * 3; v[far[far < 9]].sum(), x[i[i > -1], i[i > -1] - 1].max(0), m[u[u > 9], 1:].sum()
    pairs = np.stack([i, -i], 1); x[pairs[i > -1], 2].sum((0, 1)), v[pairs[pairs > 0]].mean()
    far = i * 9; v[far[far < 9]] = 5; m[u[u > 0], ::2] = v[:3]; v, m
    keep = v[:4] > 0; m[i[keep], i[keep] + 1] = v[:4][keep]; x[i[keep]] *= 2; m, x
    keep = i != 3; np.add.at(v, i[keep], m[keep, 0]); np.minimum.at(m, (i[keep], 2), -9); v, m
    cell = (m * 9).astype(int); inside = abs(cell) < 9; np.add.at(v, cell[inside], m[inside]); v
    np.add.at(v, v > 0, v[v > 0]); v[i[i < 1]] = np.arange(3); v
    wide = np.repeat(v, 40); wide[u[u > 0]] = 9; wide
    """,
    **ARRAYS,
)

test_flat = agrees_with_numpy(
    """
    m.flat[7], m.T.flat[::3], x.flat[i], m.flat[k], list(u.flat), len(m.flat)
    m.flat[::6] += 1; x.T.flat[i[:3]] = [7, 8]; v.flat[v > 0] = 0; m, x, v
    m.flat = [1, 2, 3]; np.put(v, i * 7, 1, "wrap"); np.put(x, i > 0, 7); m, v, x
    np.put(v, u, []); np.putmask(m, m > 0, []); v, m
    np.put(m, u, v); x.put(k, 5); np.putmask(v, v > 0, [1, 2]); m, x, v
    """,
    **ARRAYS,
)


def test_rows_that_a_mask_leaves_out_do_not_spoil_a_gradient():
    def loss(x, w):
        return np.sum(w * np.sqrt(x[x > 0] - 2))

    x = np.array([-1, 0, 6, np.nan, 18], np.float32)
    gradients = replica.jit(replica.grad(loss, (0, 1)))(x, np.float32(8))
    assert_same(gradients, (np.float32([0, 0, 2, 0, 1]), np.float32(6)))


def test_picked_indices_are_checked_and_have_gradients():
    def deposit(weights, grid, cells):
        grid, inside = grid.copy(), cells < 9
        np.add.at(grid, cells[inside], np.sqrt(weights[inside]))
        return np.sum(grid[cells[inside]])

    weights, cells = np.array([4, -1, 1, 16.0]), np.array([2, 99, 2, 1])
    gradients = replica.jit(replica.grad(deposit, (0, 1)))(weights, np.zeros(3), cells)
    assert_same(gradients, (np.array([0.5, 0, 1, 0.125]), np.array([0.0, 1, 2])))
    with pytest.raises(IndexError, match="index 2 is outside axis 0 of length 2"):
        replica.jit(lambda x, i: np.add.at(x, i[i < 9], 1))(np.zeros(2), cells)


def test_a_product_of_picked_rows_has_the_gradient_of_those_rows_alone():
    def loss(w, x, mask):
        return np.sum((x[mask] @ w) ** 2)

    w, x, mask = np.array([1.0, 2]), np.array([[1, 0], [np.nan] * 2, [1, 1]]), np.arange(3) != 1
    assert_same(replica.grad(loss)(w, x, mask), 2 * x[mask].T @ x[mask] @ w)


test_views_share_their_elements_and_copies_do_not = agrees_with_numpy(
    """
    x[1][2][:2] = 7; x[k + 1][0] = 8; x
    row = m[1]; m[1, 2] = 100; m *= 2; row
    row = m[1]; row += 1; m.T[0] = 5; m.reshape(-1)[::7] = 6; np.flip(m)[0, 0] = 7; m, row
    a, b, c = np.split(v, 3); b[:] = 0; np.squeeze(m[None])[0] = 1; v, m
    first = v[0]; v[0] = 100; first
    a = m[i]; b = m.copy(); c = np.roll(m, 0); d = m.flatten();
        e = m.T.reshape(-1); m[:] = 0; a, b, c, d, e
    a = m.astype("f4", copy=False); b = m.astype("f8", copy=False); a += 1; b += 2; m, b
    z = m + 1j; a = z.imag; z.real[0] = 5; z.imag = v[:5]; a[1] *= 2; m.real[0] = 1; z, a, m
    a = m[:, 1].ravel(); b = np.asarray(v, like=v); a[0] = 9; b[0] = 9; m, v
    a = +m; b = m.astype(m.dtype); c = np.take(m, 0, 0); a[:] = 0; b[:] = 1; c[:] = 2; m
    """,
    **ARRAYS,
)


def test_at_gives_updated_copies_and_applies_repeats():
    def updates(v, i):
        at = v.at[i]
        masked = v.at[v > 2].add(10)
        return (
            v,
            at.set(9),
            at.add(1),
            at.subtract(1),
            at.multiply(2),
            at.divide(2),
            at.min(2),
            at.max(3),
            masked,
        )

    results = replica.jit(updates)(np.array([1.0, 2, 4]), np.array([2, 2, 0]))
    expected = (
        [1, 2, 4],
        [9, 2, 9],
        [2, 2, 6],
        [0, 2, 2],
        [2, 2, 16],
        [0.5, 2, 1],
        [1, 2, 2],
        [3, 2, 4],
        [1, 2, 14],
    )
    np.testing.assert_array_equal(results, expected)


def test_at_reads_the_nearest_element_and_writes_nothing_out_of_bounds():
    def function(v, i):
        at, first = v.at, i[0]
        return (
            at[i].get(),
            at[first].get(),
            at[i].set(0),
            at[first].set(0),
            at[first : first + 2].get(),
        )

    results = replica.jit(function)(np.array([1, 2, 3]), np.array([3, -4, 2**40]))
    assert [x.tolist() for x in results] == [[3, 1, 3], 3, [1, 2, 3], [1, 2, 3], [2, 3]]


@st.composite
def keys(draw, shape):
    """A basic index in which some integers have become arrays."""
    key = draw(numpy_strategies.basic_indices(shape, allow_newaxis=True))
    arrays = st.sampled_from([(), (), (2,), (3, 1)])
    return tuple(
        np.full(draw(arrays), item) if isinstance(item, int) and draw(st.booleans()) else item
        for item in (key if isinstance(key, tuple) else (key,))
    )


@settings(max_examples=200, derandomize=True, deadline=None)
@given(keys((3, 1, 4, 2)))
def test_any_mixture_of_indices_selects_what_numpy_does(key):
    def function(x):
        own = tuple(replica.asarray(k) if isinstance(k, np.ndarray) else k for k in key)
        y = x.copy()
        y[own] = x[own] + 100
        return x[own], y

    x = np.arange(24).reshape(3, 1, 4, 2)
    assert_same(evaluate(trace(function, x).computation, [x]), function(x))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(numpy_strategies.basic_indices((3, 4, 2, 5), allow_newaxis=True), st.data())
def test_a_traced_mask_may_stand_in_for_any_slice(key, data):
    key, x = key if isinstance(key, tuple) else (key,), np.arange(120).reshape(3, 4, 2, 5)
    places = [n for n, item in enumerate(key) if isinstance(item, slice)]
    assume(places)
    place = data.draw(st.sampled_from(places))
    axis = sum(item is not None for item in key[:place])
    if ... in key[:place]:
        axis = -sum(item is not None for item in key[place:])
    mask = np.arange(x.shape[axis]) != 1

    def keyed(mask):
        return (*key[:place], mask, *key[place + 1 :])

    # The picked axis is the one whose length follows the mask.
    [picked] = np.flatnonzero(np.subtract(x[keyed(mask)].shape, x[keyed(mask & False)].shape))

    def function(x, mask):
        y = x.copy()
        y[keyed(mask)] += 1000
        return x[keyed(mask)].sum(picked), y

    assert_same(evaluate(trace(function, x, mask).computation, [x, mask]), function(x, mask))
