"""Long sums keep their accuracy, and nothing is totalled or counted in a narrow type."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from traced_cases import sample

import replica
from replica import grad, jit, nn

TENTHS = np.full(6_000_000, 0.1, np.float32)  # equal terms round the same way every time


def tenths(*shape):
    return TENTHS[: np.prod(shape)].reshape(shape)


def added_at(places, updates):
    totals = np.zeros_like(updates, shape=(3, *updates.shape[1:]))
    np.add.at(totals, places, updates)
    return totals


LONG_SUMS = {
    "short leading axis": (np.mean, tenths(3, 1400, 1400)),
    "channels": (lambda x: x.mean((0, 1, 2)), tenths(3, 300, 300, 16)),
    "only short axes": (np.sum, tenths(*[3] * 14)),
    "many rows": (lambda x: x.sum(1), tenths(8, 700_001)),
    "middle axis": (lambda x: x.sum(1), tenths(8, 40_000, 16)),
    "axes apart": (lambda x: x.sum((0, 2)), tenths(3, 5, 300_007)),
    "transposed": (lambda x: (x.T * 2).sum(1), tenths(19_001, 300)),
    "complex": (lambda x: (x * (1 + 2j)).sum(), tenths(3, 1000, 1000)),
    "variance": (lambda x: np.var(x, mean=0), tenths(2, 1500, 1500)),
    "norm": (np.linalg.norm, tenths(2, 1500, 1500)),
    "running": (np.cumsum, tenths(2_000_003)),
    "running columns": (lambda x: x.cumsum(0), tenths(100_001, 19)),
    "matrix of prime depth": (lambda x: x @ x.T, tenths(4, 1_000_003)),
    "one term past equal parts": (lambda x: x @ x.T, tenths(4, 131_101)),
    "batch of matrices": (lambda x: x @ x.mT, tenths(2, 8, 1 << 18)),
    "scattered": (lambda x: added_at(np.zeros_like(x, int), x), tenths(300_001)),
    "scattered rows": (lambda x: added_at(np.arange(len(x)) % 2, x), tenths(50_001, 20)),
}


@pytest.mark.parametrize("case", LONG_SUMS)
def test_a_long_sum_is_accurate_in_float32(case):
    function, x = LONG_SUMS[case]
    np.testing.assert_allclose(jit(function)(x), function(x.astype(float)), rtol=1e-5)


@pytest.mark.parametrize("special", [np.inf, -np.inf, np.nan])
def test_a_long_sum_keeps_infinities_and_nan(special):
    def sums(x):
        return x.sum(), (x.T * 2).sum(1), x.cumsum(), added_at(np.zeros(len(x), int), x)

    x = np.ones((1100, 300), np.float32)
    x[5, 7] = special
    for got, expected in zip(jit(sums)(x), sums(x)):
        np.testing.assert_array_equal(got, expected)


def test_the_gradient_of_a_running_sum_is_accurate():
    x = tenths(300_001)
    gradient = grad(lambda y, x: np.cumsum(y) @ x)(x, x)
    np.testing.assert_allclose(gradient, np.cumsum(x, dtype=float)[::-1], rtol=1e-5)


def test_the_gradient_of_a_convolution_over_many_pixels_is_accurate():
    kernel, images = np.ones((3, 3, 1, 4), np.float32), tenths(7, 331, 331, 1)
    gradient = grad(lambda k, x: nn.conv(x, k, padding="same").sum())(kernel, images)
    np.testing.assert_allclose(gradient[1, 1], images.sum(dtype=float), rtol=1e-5)


def test_a_mask_is_counted_exactly():
    mean = jit(lambda x: np.broadcast_to(x, (3, 6_000_001)).mean(where=x > 0))
    np.testing.assert_allclose(mean(np.float32([2])), 2, rtol=1e-7)


def used_many_times(w):
    return sum((w * 1).astype(np.float32) for _ in range(300)).sum()


def used_in_a_loop(w):
    def step(total, i):
        return total + (w.sum() + w[i] + w[i[None]][0]).astype(np.float32), None

    return replica.scan(step, np.float32(0), np.zeros(5000, int))[0]


ONES, LARGE = np.ones(70_000), np.array([300.0, -300] * 4)
NARROW = {
    "softmax": (nn.softmax, ONES / 4),
    "log_softmax": (nn.log_softmax, ONES),
    "logsumexp": (nn.logsumexp, ONES),
    "cross_entropy": (lambda x: nn.cross_entropy(x, 3), ONES),
    "layer_norm": (nn.layer_norm, LARGE),
    "avg_pool": (lambda x: nn.avg_pool(x, 32, padding="same"), np.full((1, 40, 40, 1), 100.0)),
    "norms": (lambda x: np.stack([np.linalg.norm(x, p) for p in (2, 3, 0)]), LARGE),
    "std": (np.std, LARGE),
    "average": (lambda x: np.average(x, weights=x), ONES * 2),
    "vecdot": (lambda x: np.vecdot(x, abs(x)), LARGE),
    "einsum": (lambda x: np.einsum("i,i,->", x, x, x[0] / 2**14), LARGE),
    "cumprod": (np.cumprod, np.full(300, 1 + 2**-7)),
    "logaddexp": (np.logaddexp.reduce, ONES[:5000]),
    "quantile": (lambda x: np.quantile(x, 0.25).astype(x.dtype), np.array([-4e4, 4e4])),
    "scatter": (lambda x: added_at(np.zeros(len(x), int), x), ONES[:5000]),
    "sparse scatter": (lambda x: x.at[np.zeros(2100, int)].add(1), ONES),
    "ties of max": (grad(np.max), ONES),
    "ties of scatter": (grad(lambda x: (x[:1] * 0).at[np.zeros(5000, int)].max(x)[0]), ONES[:5000]),
    "embedding": (grad(lambda x: x[np.zeros(5000, int)].sum()), ONES[:3]),
    "overlapping pools": (
        grad(lambda x: nn.max_pool(x, 300, 1, "same").sum()),
        np.eye(1, 600, 300).reshape(1, 600, 1),
    ),
    "many uses": (grad(used_many_times), ONES[:2]),
    "loop": (grad(used_in_a_loop), ONES[:2]),
}


@pytest.mark.parametrize("case", NARROW)
def test_half_floats_are_rounded_once(case):
    function, x = NARROW[case]
    halves = [x.astype(np.float16), x.astype(bfloat16)]
    results = jit(lambda xs: [(function(x), function(x.astype(float))) for x in xs])(halves)
    for half, (got, expected), error in zip(halves, results, (2**-10, 2**-7)):
        assert got.dtype == half.dtype
        np.testing.assert_allclose(got.astype(float), expected, rtol=error, atol=2**-24)


def test_layers_take_small_integers_and_half_floats_outside_jit():
    x = np.uint8([0, 1, 200])
    np.testing.assert_allclose(nn.log_softmax(x), [-200, -199, 0])
    np.testing.assert_allclose(nn.softmax(np.zeros(1024, bfloat16)).astype(float), 1 / 1024)


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("optimiser", [nn.Adam(2**-7), nn.SGD(0.25, 0.999)])
def test_optimisers_keep_their_averages_in_float32(optimiser, dtype):
    def run(params):
        def step(state, _):
            return optimiser.update(params, params * params.dtype.type(2**-14), state)[::-1]

        return replica.scan(step, optimiser.init(params), length=2000)[1][-1]

    params = sample("f4", 5).astype(dtype)
    got, expected = jit(lambda p: (run(p), run(p.astype(np.float32))))(params)
    np.testing.assert_array_equal(got, expected.astype(dtype), strict=True)


def test_adam_scales_a_complex_gradient_by_its_magnitude():
    adam, z = nn.Adam(1.0), np.array([3 + 4j])
    np.testing.assert_allclose(adam.update(z, z, adam.init(z))[0], z - z / 5)
