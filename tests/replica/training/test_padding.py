"""A step in which padding would count is refused, and no other."""

import numpy as np
import pytest

import replica
from replica import Dataset, InvalidArgumentError, nn, psum

pytestmark = pytest.mark.slow

X = np.arange(1.0, 34).reshape(11, 3)
W = np.arange(12.0).reshape(3, 4) / 50


@pytest.fixture(scope="module")
def client():
    with replica.local_cluster(2) as client:
        yield client


def lowest(low, x, mask):
    return np.minimum(low, replica.pmin(x.min())), None


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (lowest, "state"),
        (lambda s, x, m: (s + replica.pmean(x.mean()), None), "state"),
        (lambda s, x, m: (s + psum(np.exp(x).sum()), None), "state"),
        (lambda s, x, m: (s + psum(x.sum()), psum(len(x))), "outputs"),
        (lambda s, x, m: (s + psum(x.sum()), np.ones_like(x[:, 0]).sum()), "outputs"),
        (lambda s, x, m: (s + psum(len(x)), None), "state"),
        (lambda s, x, m: (s + 2 * len(x), np.sum(m * x[:, 0])), "state"),
        (lambda s, x, m: (s + psum(x.sum()) * (0.1 / len(x)), None), "state"),
        (lambda s, x, m: (s + psum((x / len(x)).sum()), None), "state"),
        (lambda s, x, m: (s + psum(np.sum((x - 1) ** 2)) / psum(m.sum()), None), "state"),
        (lambda s, x, m: (s + psum(np.sum(m * (x - x.mean(axis=0))[:, 0])), None), "state"),
        # Each of these has an axis as long as a replica's rows, which does not hold them.
        (lambda s, x, m: (s, (x @ W)[-1]), "outputs"),
        (lambda s, x, m: (s, np.median(x @ W, axis=0)), "outputs"),
        (lambda s, x, m: (s, np.all(x @ W > 0, axis=0)), "outputs"),
        (lambda s, x, m: (s, np.bincount(x[:, 0].astype(int) % 4, minlength=4)), "outputs"),
        (lambda s, x, m: (s, np.sort(x, axis=0)), "outputs"),
        (lambda s, x, m: (s, x[::-1]), "outputs"),
        (lambda s, x, m: (s, replica.pmean(x + 1)), "outputs"),
        (lambda s, x, m: (s, x.mean()), "outputs"),
        (lambda s, x, m: (s, (x @ W).min(axis=0)), "outputs"),
        (lambda s, x, m: (s, x[-1]), "outputs"),
        (lambda s, x, m: (s, np.hstack([x, np.ones((len(x), 1))]).sum(axis=0)), "outputs"),
        (lambda s, x, m: (s, np.median(x[:, 0])), "outputs"),
        (lambda s, x, m: (s, x - x.mean(axis=0)), "outputs"),
        (lambda s, x, m: (s, nn.softmax(x @ x.T) @ x), "outputs"),
        (lambda s, x, m: (s, np.bincount(x[:, 0].astype(int), minlength=40)), "outputs"),
        (lambda s, x, m: (s, replica.scan(lambda c, r: (c + 1 + r, None), X[0], x)[0]), "outputs"),
        (lambda s, x, m: (lowest(s, x, m)[0], m.sum()), "state"),
        (lambda s, x, m: (replica.pmin(np.min(m * x[:, 0])), None), "state"),
        (lambda s, x, m: (replica.pmin((m * x[:, 0])[0]), None), "state"),
        (lambda s, x, m: (psum(np.sum(m * np.roll(x[:, 0], 1))), None), "state"),
        (lambda s, x, m: (s, m @ replica.ppermute(x + 1, [(0, 1), (1, 0)])), "outputs"),
        (lambda s, x, m: (s + psum(np.sum(x[:, 0] * m)), {"x": x.mean()}), r"outputs\['x'\]"),
    ],
)
def test_padding_that_would_count_is_refused_with_its_line(client, step, name):
    message = rf"11 rows do not fill batches of 8.* reach {name} \(test_padding.py:\d+\) .*mask"
    with pytest.raises(InvalidArgumentError, match=message):
        client.run_steps(step, 0.0, Dataset(X, 8))


@pytest.mark.parametrize(
    "data",
    [
        Dataset(X[:8], 8),
        Dataset(X, 4, drop_remainder=True),
        Dataset(np.split(X[:8], 2)),
        Dataset(lambda: iter(np.split(X, [4, 8])), drop_remainder=True),
    ],
)
def test_no_mask_is_needed_without_padding(client, data):
    assert client.run_steps(lowest, np.inf, data)[0] == 1


def test_each_cause_of_padding_is_named(client):
    with pytest.raises(InvalidArgumentError, match="batches of 5 do not divide among 2 replicas"):
        client.run_steps(lowest, np.inf, Dataset(X[:10], 5))
    with pytest.raises(InvalidArgumentError, match="batch 2 has 3 of 4 rows"):
        client.run_steps(lowest, np.inf, Dataset(np.split(X, [4, 8])))
    stopped = client.run_steps(
        lowest, np.inf, Dataset(np.split(X, [4, 8])), callback=lambda n, _: n == 1
    )
    assert stopped[0] == 1


def test_the_last_of_two_rows_is_told_from_the_second(client):
    with pytest.raises(InvalidArgumentError, match="would reach outputs"):
        client.run_steps(lambda s, x, m: (s, m[:-1] @ np.diff(x, axis=0)), 0.0, Dataset(X, 4))


def steps_to_one(x):
    def halve(carry):
        x, steps = carry
        return np.where(x > 1, x / 2, x), steps + (x > 1)

    return replica.while_loop(lambda carry: np.any(carry[0] > 1), halve, (x, 0 * x))[1]


@pytest.mark.parametrize("batch_size", [2, 6, 8])
def test_outputs_with_a_row_for_each_sample_need_no_mask(client, batch_size):
    def by_row(x):
        return [
            nn.softmax(np.tanh(x @ W)),
            (W.T @ x.T).T.max(axis=1),
            (x - x.mean(axis=1, keepdims=True)) / (1 + x.std(axis=1, keepdims=True)),
            replica.asarray(W)[x.astype(int) % 3].reshape(-1, 4).sum(axis=1).reshape(-1, 3),
            np.sort(x, axis=1)[:, ::-1],
            np.stack([row @ W for row in x]),
            np.stack([np.exp(np.append(row, [1, 2]) / 9).sum() for row in x]),
            np.stack([row.sum() / 3 for row in x]),
            x[np.arange(len(x)), x[:, 0].astype(int) % 3],
            replica.scan(lambda _, row: (None, row.sum()), None, x)[1],
            replica.scan(lambda h, column: (h / 2 + column, None), 0 * x[:, 0], x.T)[0],
            steps_to_one(x),
        ]

    data = Dataset(X, batch_size)
    _, got = client.run_steps(lambda n, x, _: (n + 1, by_row(x)), 0, data, input_order=True)
    for actual, expected in zip(got, replica.jit(by_row)(X), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("update", "want"),
    [
        (lambda x, m: psum(x.sum()), X.sum()),
        (lambda x, m: psum((x / 4).sum()) / 8 + 4, X.sum() / 32 + 8),
        (lambda x, m: psum(np.sqrt(np.maximum(x, 0)).sum()), np.sqrt(X).sum()),
        (lambda x, m: psum(x.T @ (x @ W[:, 1] - x[:, 0]))[2], X[:, 2] @ (X @ W[:, 1] - X[:, 0])),
        (lambda x, m: psum(np.sum((x != 0) * np.exp(-x))), np.exp(-X).sum()),
        (lambda x, m: psum(np.bincount(x[:, 0].astype(int) % 2, x[:, 1], 2))[1], X[::2, 1].sum()),
        (lambda x, m: psum(np.sum(m * nn.softmax(x - x.max())[:, 0])), 11 * nn.softmax(X)[0, 0]),
        (lambda x, m: replica.pmax(np.max(m * np.abs(x[:, 0]))), 22 + 31),
        (lambda x, m: psum(np.sum(m[:, None] * replica.all_gather(m).ravel())), 64 + 9),
        (lambda x, m: psum(x.T @ x)[0, 1], X[:, 0] @ X[:, 1]),
        (lambda x, m: psum(np.sum(x[:, 0] * np.log1p(x[:, 1]))), X[:, 0] @ np.log1p(X[:, 1])),
        (lambda x, m: psum(x.sum()) / psum(m.sum()), X[:8].sum() / 8 + X[8:].sum() / 3),
        (lambda x, m: replica.pmin(np.where(m, x[:, 0], np.inf).min()), 26),
    ],
)
def test_masked_results_and_plain_sums_of_the_zeros_are_right(client, update, want):
    got, _ = client.run_steps(lambda s, x, m: (s + update(x, m), None), 0.0, Dataset(X, 8))
    assert got == pytest.approx(want, rel=1e-12)


def test_a_step_that_takes_one_number_of_rows_only_is_still_checked(client):
    def step(s, x, mask):
        return s + psum(x.reshape(4, 3).sum()) / 4, None

    with pytest.raises(InvalidArgumentError, match="would reach state"):
        client.run_steps(step, 0.0, Dataset(X, 8))
    counter = client.run_steps(lambda n, x, _: (n + 4, x.reshape(4, 3)), 0, Dataset(X, 8))
    assert counter[0] == 8


def step_of(library, function):
    """A step whose output is `function(library's numpy, x, mask)`."""
    if library == "numpy":
        return lambda s, x, m: (s, function(np, x, m))
    jnp = pytest.importorskip("jax.numpy")
    return replica.jax.step(lambda s, x, m: (s, function(jnp, x, m)))


def with_ones(np, x):
    return np.concatenate([x[:, :1], np.ones((len(x), 1))], axis=1)


@pytest.mark.parametrize("library", ["numpy", "jax"])
@pytest.mark.parametrize(
    "function",
    [
        lambda np, x, m: np.mean(m * x[:, 0]),
        lambda np, x, m: np.where(m[:, None], x, 0).mean(axis=0),
        lambda np, x, m: np.sum(m * x[:, 0]) * (0.1 / len(x)),
        lambda np, x, m: np.sum(m * x[:, 0] / (len(x) - 1)),
        lambda np, x, m: np.sum(m * x[:, 0]) * len(x) + 4,
        lambda np, x, m: np.sum(m * x[:, 0].astype(int)) // len(x),
        lambda np, x, m: np.sum(m * x[:, 0]) / np.sum(np.ones_like(x[:, 0])),
        lambda np, x, m: np.full(len(x), 1 / len(x)) @ (m * x[:, 0]),
        lambda np, x, m: np.mean(m * x[:, 0]) / np.sum(m),
        lambda np, x, m: np.mean(m * x[:, 0]) ** 2 / np.mean(m),
        lambda np, x, m: np.mean(m * x[:, 0]) > 9,
        lambda np, x, m: np.sum(m * x[:, 0]) / (np.ones_like(x[:, 0]) @ np.ones_like(x[:, 0])),
        lambda np, x, m: np.sum(m & (x[:, 0] > 0)) == len(x),
        lambda np, x, m: np.std(m * x[:, 0]),
        lambda np, x, m: np.cov(m * x.T),
        lambda np, x, m: np.median(m * x[:, 0]),
        lambda np, x, m: x - np.mean(m * x[:, 0]),
        lambda np, x, m: x / len(x),
        lambda np, x, m: sum(m[n] * x[n, 0] * n for n in range(len(x))) / len(x),
        lambda np, x, m: np.linalg.qr(x + 1)[0],
        lambda np, x, m: m * np.linalg.qr(x + 1)[0][:, 0],
        lambda np, x, m: np.linalg.qr(m[:, None] * x + 1)[1],
        lambda np, x, m: np.linalg.qr(
            np.asarray(W)[0] + np.take(x, x[0].astype(int) * 0, 1)[:, :1]
        )[1],
        lambda np, x, m: np.linalg.svd(np.exp(-x).T)[2],
        lambda np, x, m: np.linalg.lstsq(with_ones(np, x), m * x[:, 1])[0],
        lambda np, x, m: m * np.linalg.solve(np.exp(-x @ x.T) + np.eye(len(x)), x[:, 0]),
        lambda np, x, m: np.linalg.slogdet((m[:, None] * x) @ x.T + 2 * np.eye(len(x)))[1],
        lambda np, x, m: np.linalg.eigvalsh(x @ x.T),
        lambda np, x, m: np.linalg.cholesky(x @ x.T + np.eye(len(x))),
        lambda np, x, m: np.abs(np.fft.fft(m * x[:, 0])),
        lambda np, x, m: np.convolve(x[:, 0] + 1, np.ones(3), "same"),
    ],
)
def test_means_and_factorisations_over_padding_are_refused(client, library, function):
    with pytest.raises(InvalidArgumentError, match=r"reach outputs \(test_padding.py:\d+\)"):
        client.run_steps(step_of(library, function), 0.0, Dataset(X, 8))


@pytest.mark.parametrize("library", ["numpy", "jax"])
def test_masked_means_and_factorisations_equal_those_of_the_real_rows(client, library):
    def results(np, x, m):
        y, kept = x[:, 0], m[:, None] * x
        return [
            np.sum(m * y) / np.sum(m) / 4,
            np.mean(m * y) / np.mean(m),
            np.mean(m * y) / np.maximum(np.mean(m), 1e-9),
            np.mean(m * y) / (np.mean(m) + 1e-12),
            np.where(np.mean(m) > 0, np.mean(m * y) / np.mean(m), 0),
            np.sqrt(np.mean(m * y**2)) / np.mean(m) ** 0.5,
            np.mean(m * y) * len(x),
            np.mean(y, where=m),
            np.var(y, where=m),
            np.average(y, weights=m),
            np.nanmedian(np.where(m, y, np.nan)),
            np.sum(m * x.mean(axis=1)),
            np.sum(m * x[np.arange(len(x)), y.astype(int) % 3]),
            np.sum(m * np.cumsum(y + 1)),
            np.argmin(np.where(m, -y, np.inf)),
            x[np.argmax(m * np.abs(y))],
            np.sort(np.where(m, y, np.inf))[0],
            np.abs(np.linalg.qr(kept)[1][0]),
            np.linalg.svd(kept, compute_uv=False)[0],
            np.linalg.lstsq(m[:, None] * with_ones(np, x), m * x[:, 1])[0],
            np.linalg.solve(kept.T @ kept / 100 + np.eye(3), (m * y) @ x),
            np.sum(m * np.linalg.det(x[:, :, None] * x[:, None] / 100 + np.eye(3))),
            np.sum(m * np.abs(np.fft.fft(x))[:, 1]),
        ]

    _, got = client.run_steps(step_of(library, results), 0.0, Dataset(X[:7], 8))
    for actual, expected in zip(got, results(np, X[4:7], np.ones(3, bool)), strict=True):
        np.testing.assert_allclose(actual[0, 1], expected, rtol=1e-3)


@pytest.mark.parametrize("library", ["numpy", "jax"])
def test_a_gradient_with_dropout_is_refused_only_if_its_loss_counts_padding(client, library):
    if library == "jax":
        jax = pytest.importorskip("jax")
        xp, grad, wrap = jax.numpy, jax.grad, replica.jax.step
        noise = lambda shape: jax.random.uniform(jax.random.key(0), shape)  # noqa: E731
    else:
        xp, grad, wrap = np, replica.grad, lambda step: step
        noise = lambda shape: replica.random.uniform(replica.random.key(0), shape)  # noqa: E731

    def run(reduce):
        def loss(w, x, m):
            return reduce(xp.sum((noise(x.shape) < 2) * x @ w, axis=1), m)

        step = wrap(lambda w, x, m: (w, grad(loss)(w, x, m)))
        return client.run_steps(step, np.float32(W), Dataset(X[:7], 8))[1][0, 1, :, 0]

    got = run(lambda losses, m: xp.mean(m * losses) / xp.mean(m))
    np.testing.assert_allclose(got, X[4:7].mean(axis=0), rtol=1e-6)
    with pytest.raises(InvalidArgumentError, match="would reach outputs"):
        run(lambda losses, m: xp.mean(m * losses))


@pytest.mark.parametrize("rows", [1, 3, 128, 1 << 17])
def test_a_reciprocal_of_any_row_count_is_found(client, rows):
    def step(total, x, mask):
        return total + psum(np.sum(mask * x) * (1 / len(x))), None

    with pytest.raises(InvalidArgumentError, match="would reach state"):
        client.run_steps(step, np.float32(0), Dataset(np.ones(1, np.float32), 2 * rows))


def test_a_masked_mean_is_found_in_a_step_of_fixed_shapes(client):
    def run(reduce):
        step = lambda s, x, m: (s, reduce(m.reshape(4) * x[:, 0] / 4, m))  # noqa: E731
        return client.run_steps(step, 0.0, Dataset(X[:7], 8))[1][0, 1]

    assert run(lambda y, m: 0.1 * y.mean() / m.mean()) == pytest.approx(X[4:7, 0].mean() / 40)
    with pytest.raises(InvalidArgumentError, match="would reach outputs"):
        run(lambda y, m: y.mean())


def scan_of(np):
    return replica.scan if np.__name__ == "numpy" else pytest.importorskip("jax").lax.scan


@pytest.mark.parametrize("library", ["numpy", "jax"])
@pytest.mark.parametrize(
    "function",
    [
        # Rows that are moved.
        lambda np, y, m: np.roll(y, 1),
        lambda np, y, m: np.sum(m * np.roll(y, -1)),
        lambda np, y, m: np.sum(m * np.roll(y, np.sum(m) - 1)),
        lambda np, y, m: np.sum(m * y[::-1]),
        lambda np, y, m: np.sum(m * y[(np.arange(len(y)) + 1) % len(y)]),
        lambda np, y, m: np.sum(m * y[(np.arange(len(y)) + np.sum(m)) % len(y)]),
        lambda np, y, m: np.sum(m * np.sort(y)),
        lambda np, y, m: np.sum(m[:-1] * np.diff(y)),
        lambda np, y, m: np.sum(m * np.append(y[1:], 1)),
        lambda np, y, m: np.sum(m * np.pad(y, 1, mode="edge")[2:]),
        lambda np, y, m: np.sum(m * np.cumsum((y + 1)[::-1])[::-1]),
        lambda np, y, m: np.sum(m[:-1] * np.convolve(m * y, np.ones(2), "valid")),
        lambda np, y, m: sum(m[n] * y[n - 1] for n in range(len(y))),
        # Places that are counted from the end.
        lambda np, y, m: np.sum((m * y)[-2:]),
        lambda np, y, m: np.sum(m * y * y[-1]),
        lambda np, y, m: np.sum(m * y.at[-1].set(5)),
        lambda np, y, m: np.sum(m * y * np.arange(len(y))[::-1]),
        lambda np, y, m: np.argmax(np.where(m, y, -np.inf)[::-1]),
        # Reductions that do not ignore what the mask left.
        lambda np, y, m: np.max(m * y),
        lambda np, y, m: np.min(m * np.abs(y)),
        lambda np, y, m: np.argmin(m * y),
        lambda np, y, m: np.prod(m * y),
        lambda np, y, m: np.all(m & (y > 0)),
        lambda np, y, m: np.sort(m * y)[0],
        lambda np, y, m: np.log(np.sum(np.exp(m * y))),
        lambda np, y, m: np.sum(np.cumsum(m * y)),
        lambda np, y, m: np.sum(np.tril(np.ones((len(y), len(y)))) @ (m * y)),
        lambda np, y, m: np.sum(m * (y - y.min())),
        lambda np, y, m: np.sum(m * np.exp(y - y.max())),
        lambda np, y, m: np.sum(m * np.exp(-((y[:, None] - y) ** 2))),
        lambda np, y, m: np.histogram(m * y, 4, (0, 40))[0],
        lambda np, y, m: scan_of(np)(lambda c, row: (c / 2 + row, None), y[0], m * y)[0],
    ],
)
def test_moved_rows_and_reductions_of_zeroed_ones_are_refused(client, library, function):
    step = step_of(library, lambda np, x, m: function(np, x[:, 0], m))
    with pytest.raises(InvalidArgumentError, match=r"reach outputs \(test_padding.py:\d+\)"):
        client.run_steps(step, 0.0, Dataset(X, 8))


@pytest.mark.parametrize("library", ["numpy", "jax"])
def test_rows_that_are_put_back_or_ignored_give_the_results_of_the_real_ones(client, library):
    def results(np, x, m):
        y, scan = x[:, 0] / 9 - 3, scan_of(np)
        weights, halves = m * np.exp(y - y.max()), (m * np.exp(y)).reshape(2, -1)
        return [
            np.where(m, y, -1e9).max(),
            np.max(m * y**2),
            np.argmax(m * np.abs(y)),
            np.prod(np.where(m, y, 1)),
            np.all(~m | (y < 0)),
            weights / weights.sum(),
            np.exp(np.where(m, y[:, None] * y, -np.inf)) @ y,
            np.sum(m[1:] * np.diff(y) ** 2),
            np.sum(np.roll(m, 1) * np.roll(y, 1)),
            np.sum(m * np.arange(len(y)) * (y - y[0])),
            np.sum(np.tile(m, 2) * np.concatenate([y, y**2])),
            np.diff(y, prepend=0),
            np.cumsum((m * y)[::-1])[::-1],
            y[np.argsort(np.where(m, -y, np.inf))],
            y[np.sum(m) - 1],
            y[(np.arange(len(y)) + 1) % np.maximum(np.sum(m), 1)],
            np.concatenate([np.exp(y[:1]), np.exp(y[1:])]),
            scan(lambda c, half: (c + half.sum(), None), x[:0].sum() + 1, halves)[0],
            scan(lambda c, half: (c, np.exp(half)), None, y.reshape(2, -1))[1].ravel(),
            scan(lambda c, r: (np.where(r[1], c / 2 + r[0], c), None), x[:0].sum(), (y, m))[0],
        ]

    step = step_of(library, results)
    _, padded = client.run_steps(step, 0.0, Dataset(X[:10], 12))
    _, full = client.run_steps(step, 0.0, Dataset(X[2:10], 8))
    for actual, expected in zip(padded, full, strict=True):
        real_rows = actual[0, 1, :4] if actual.ndim > 2 else actual[0, 1]
        np.testing.assert_allclose(real_rows, expected[0, 1], rtol=1e-5)
