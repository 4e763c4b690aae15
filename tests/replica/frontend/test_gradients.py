"""`grad` through NumPy's functions, loops and branches, against finite differences."""

import re

import numpy as np
import pytest
from finite_differences import assert_slopes_agree, probed, slopes
from traced_cases import assert_same, evaluate, lines, sample

import replica
from replica import cond, grad, jit, scan, value_and_grad
from replica.frontend.tracer.tracing import trace

SQUARES = sample("f8", 2, 3, 3)
ARRAYS = {
    "x": sample("f8", 3, 4),
    "v": sample("f8", 4),
    "p": sample("f8", 4, low=0.1, high=0.9),
    "a": SQUARES + 3 * np.eye(3),
    "images": sample("f8", 2, 5, 4, 2),
    "kernel": sample("f8", 3, 2, 2, 4),
}

CASES = lines(
    """
    x * v / p - x, p**v, x**3, p**0.5, 2**v, x % p, np.maximum(x, v), abs(x), np.clip(x, -1, p)
    np.hypot(x, v), np.logaddexp(x, v), np.logaddexp(v, v), np.log2(p), np.log10(p), np.arctan(v)
    np.sinc(v), np.copysign(p, v), np.ldexp(v, 3), np.where(x > 0, x, v), x // p, np.nan_to_num(v)
    abs(v + 1j * p), np.exp(1j * v).imag, np.angle(v + 1j * p), (np.conj(v + 1j) * p).real
    x.sum(0), x.prod(1), x.max(), x.min(1), x.mean(), x.var(0), x.std(), np.median(x, 1), np.ptp(v)
    x.cumsum(1), v.cumprod(), np.maximum.accumulate(x), np.logaddexp.reduce(x), np.quantile(x, 0.3)
    x[1:, ::-2], x[[0, 0, 2], [1, 1, 3]], x[np.argmax(p) % 3], np.sort(x), np.take(v, np.argsort(x))
    x[0] = v * 2; x[1:, ::2] *= p[0]; x[[2, 1], [1, 0]] = p[:2]; x[np.argmin(p) % 3] += 1; x
    np.add.at(v, [0, 0, 1], p[:3]); np.maximum.at(x, [0, 0], p); x[x > 1] = p[0];
        np.subtract.at(v, [2, 2], p[2:]); v, x
    np.pad(x, 2, "reflect"), np.pad(v, 1, constant_values=p[0]), np.tile(v, 2), np.roll(x, 1, 1)
    x @ v, a @ a.mT, np.einsum("bii,ij->bj", a, x), np.kron(v, p), np.convolve(x.ravel(), v, "same")
    np.interp(p, [0, 0.3, 0.6, 1], v), np.gradient(x, axis=1),
        np.bincount([0, 2, 2, 1], v), np.cov(x)
    np.linalg.solve(a, x), np.linalg.inv(a), np.linalg.det(a), np.linalg.slogdet(a)[1]
    np.linalg.cholesky(a @ a.mT), np.linalg.norm(x), np.linalg.matrix_power(a, 3) / 100
    w, q = np.linalg.eigh(a + a.mT); w, q**2
    u, s, vh = np.linalg.svd(x, False); u**2, s, vh**2, np.linalg.pinv(x), np.linalg.svdvals(a)
    q, r = np.linalg.qr(x.T); q, r
    abs(np.fft.fft(x)), np.fft.rfft2(x).imag, np.fft.irfft(v + 1j * p), np.fft.ifft(v, 5).real
    replica.nn.conv(images, kernel), replica.nn.conv(images, kernel[:, :, :1], 2, "same", 1, 2)
    replica.nn.max_pool(images, 2), replica.nn.avg_pool(images, 3, 2, "same")
    nn = replica.nn; nn.softmax(x), nn.log_softmax(x, 0), nn.logsumexp(x), nn.layer_norm(x)
    nn = replica.nn; nn.relu(x), nn.gelu(x), nn.elu(x), nn.silu(x), nn.cross_entropy(x, [0, 3, 1])
    replica.scan(lambda c, row: (np.tanh(c * row + p), c @ row), v, x)
    replica.scan(lambda c, row: ((c[1], c[0] * row[1]), row[0]), (1.0, v[0]), x, reverse=True)[0][0]
    replica.scan(lambda c, _: ((c[0] + 1, np.sin(c[1]) * v[c[0]]), None), (0, p), length=3)[0][1]
    replica.scan(lambda c, m: replica.scan(lambda d, r: (np.cos(d * r), d), c, m), v[:3], a)
    replica.scan(lambda c, i: (c * x[i, i] + x[i[None], 1:] @ v[1:], x), p[:1], np.arange(3))
    replica.cond(v[0] > 0, lambda: np.exp(x) * v, lambda: x),
        replica.cond(v[0] < 0, np.sin, np.exp, p)
    replica.scan(lambda c, s: (replica.cond(s > 0, lambda: c * s, lambda: np.sin(c * p)), c), p, v)
    replica.cond(p[0] > 0, lambda: replica.scan(lambda c, r: (c * r, c), v, x)[1], lambda: x)
    """
)


@pytest.mark.parametrize("case", CASES)
def test_gradient_and_its_gradient_agree_with_finite_differences(case):
    used = {name: x for name, x in ARRAYS.items() if re.search(rf"\b{name}\b", case)}
    assert_slopes_agree(jit(lambda at: slopes(lambda x: probed(evaluate(case, x)), at))(used))


def test_gradients_have_the_structure_and_types_of_the_arguments():
    params = {"w": [np.float32([1, 2]), None], "unused": np.ones(3, np.float16), "b": (3.0,)}

    def loss(params, scale):
        return scale * params["b"][0] * np.sum(params["w"][0] ** 2)

    value, gradients = value_and_grad(loss)(params, scale=2)
    assert value == 30 and value.dtype == np.float32
    assert list(gradients) == ["w", "unused", "b"] and gradients["w"][1] is None
    assert_same(gradients, {"w": np.float32([12, 24]), "unused": np.zeros(3, "f2"), "b": 10.0})


def test_argnums_and_aux():
    gradient = grad(lambda x, name, y: (x * y**2, {name: x > y}), (2, 0), has_aux=True)
    assert gradient(3.0, "above", 2.0) == ((12, 4), {"above": True})


def test_an_inner_gradient_does_not_see_the_outer_variable_as_its_own():
    assert grad(lambda x: x * grad(lambda y: x + y)(x))(1.0) == 1
    assert grad(grad(grad(lambda x: x**4)))(2.0) == 48


def test_stop_gradient_holds_at_every_order_and_in_loops():
    def cube(x):
        return scan(lambda c, _: (c * replica.stop_gradient(x), None), x * x, length=1)[0]

    assert jit(lambda x: (cube(x), grad(cube)(x), grad(grad(cube))(x)))(3.0) == (27, 18, 6)


def test_values_that_nobody_reads_cannot_poison_a_gradient():
    def loss(x):
        (total, _), _ = scan(lambda c, r: ((c[0] + r, np.sqrt(c[1] * r)), np.log(r)), (0.0, 0.0), x)
        return total + cond(x[0] > 0, np.log, np.negative, x[0])

    assert_same(grad(loss)(np.array([0.0, 2])), np.array([0.0, 1]))


def test_a_gradient_outside_jit_sees_changes_to_what_it_closes_over():
    scale = np.array(2.0)
    gradient = grad(lambda x: x * scale)
    before = gradient(1.0)
    scale[...] = 5
    assert (before, gradient(1.0)) == (2, 5)


def test_each_of_many_carries_adds_its_share():
    def total(x):
        carries, _ = scan(lambda c, _: ([a * 2 for a in c], None), [x] * 33, length=3)
        return sum(carries) + carries[7]

    assert grad(total)(np.float32(1)) == 34 * 8


def test_a_loop_keeps_memory_linear_in_its_length():
    def loss(weights, xs):
        return scan(lambda h, x: (np.tanh(weights @ h + x),) * 2, xs[0], xs)[1].sum()

    shapes = replica.Shape(np.float32, (64, 64)), replica.Shape(np.float32, (1000, 64))
    computation = trace(grad(loss, (0, 1)), *shapes).computation
    arrays = (x.shape for c in computation.walk() for x in c.instructions if x.shape.is_array)
    assert max(shape.size for shape in arrays) == 1000 * 64


def test_a_loop_that_reads_by_index_adds_to_the_gradient_in_place():
    def loss(x, places):
        return scan(
            lambda total, i: (total + np.sin(x[i]) * x[i + places].sum(), None), 0.0, places
        )[0]

    computation = trace(grad(loss), np.ones(1000), np.arange(3)).computation
    whole = {x.op.name for c in computation.walk() for x in c.instructions if x.shape.size == 1000}
    assert "add" not in whole and {"scatter", "dynamic-update-slice"} <= whole


@pytest.mark.parametrize(
    ("method", "factors", "expected"),
    [
        ("multiply", [2, 4, 0, 8, 0, 0, 9], ([8, 0, 0, 1], [4, 2, 16, 0, 0, 0, 0])),
        (
            "divide",
            [2, 4, 1, 2, 1, 1, 9],
            ([1 / 8, 1 / 2, 1, 1], [-1 / 16, -1 / 32, -1, -0.5, -3, -3, 0]),
        ),
    ],
)
def test_scaling_at_repeated_indices_and_by_zero(method, factors, expected):
    def total(x, factors, places):
        return getattr(x.at[places], method)(factors).sum()

    arguments = np.arange(1.0, 5), np.float64(factors), np.array([0, 0, 1, 1, 2, 2, 7])
    for got, wanted in zip(replica.grad(total, (0, 1))(*arguments), expected, strict=True):
        np.testing.assert_array_equal(got, wanted)
