"""Gradients at zeros, ties, singular matrices and repeated values: right, or else not finite."""

import re

import numpy as np
import pytest
from finite_differences import probed
from traced_cases import evaluate, lines, sample

from replica import grad, jit, scan

ROTATION = np.linalg.qr(sample("f8", 4, 4))[0]
UNITARY = np.linalg.qr(sample("c16", 3, 3))[0]
POINTS = {
    "zeros": np.zeros(3),
    "holes": np.array([[0.0, 2, 3, 5, -1], [0, 0, 3, 1, 2], [0, 1, 0, 0, 2]]),
    "pair": np.ones(2),
    "z": np.array([0, 1 + 2j]),
    "line": np.array([[1.0, 2, 4], [3, 5, 9]]),
    "eye": np.eye(3),
    "frame": ROTATION[:, :3],
    "unitary": UNITARY,
    "spike": ROTATION @ np.diag([1.0, 1, 1, 3]) @ ROTATION.T,
    "graded": ROTATION @ np.diag([2, 2, 0.5, 0.05]) @ ROTATION[::-1],
    "rank2": np.arange(1.0, 10).reshape(3, 3),
    "tall": np.arange(1.0, 13).reshape(4, 3),
    "ranks": np.array([np.zeros((3, 3)), np.ones((3, 3)), np.eye(3, k=1), np.diag([1.0, 0, 2])]),
    "flat": np.outer(UNITARY[0], UNITARY[1]) + np.outer(UNITARY[1], UNITARY[2]),
    "jordan": np.array([[1.0, 1], [0, 1]]),
}
STEP = 1e-5


def derivatives(case):
    """The gradient and a Hessian-vector product, each with its estimate by central differences."""
    [name] = [name for name in POINTS if re.search(rf"(?<![.\w]){name}\b", case)]
    point = POINTS[name]
    direction = sample(point.dtype.str, *point.shape)

    def value(x):
        return probed(evaluate(case.replace("la.", "np.linalg."), {name: x}))

    def slope(x):
        return np.sum(grad(value)(x) * direction).real

    both = jit(lambda x: (slope(x), np.sum(grad(slope)(x) * direction).real))
    before, after = point - STEP * direction, point + STEP * direction
    traced_value = jit(value)
    first = (traced_value(after) - traced_value(before)) / (2 * STEP)
    return both(point), (first, (both(after)[0] - both(before)[0]) / (2 * STEP))


SMOOTH = """
    holes.prod(1), holes.prod(0), holes[:, 2:].prod(), holes.cumprod(1)
    holes[0].at[np.array([0, 1, 1, 1, 2])].multiply(holes[1] + holes[2])
    la.norm(zeros) ** 2, np.std(zeros) ** 2, np.hypot(zeros[0], zeros[1]) ** 2, zeros**2
    abs(z) ** 2, la.norm(z), la.norm(z, 4)
    np.median(pair), np.quantile(pair, 0.5)
    np.corrcoef(line)
    np.sinc(zeros), np.sin(zeros % (2 * np.pi)), np.sin(zeros % (-2 * np.pi))
    la.det(rank2)
    la.det(ranks)
    la.det(flat)
    la.pinv(eye), la.lstsq(eye, np.ones(3))[0]
    la.pinv(frame), la.pinv(frame.T), la.lstsq(frame, np.arange(4.0))[:2]
    la.pinv(unitary[:2])
    la.pinv(line.T @ np.sin(line))
    la.pinv(graded + np.diag([1.0, 0, 0, 0]), 0.1)
    la.eigvalsh(spike)[-1]
    w, v = la.eig(unitary); np.trace(v * np.exp(w) @ la.inv(v))
    q, r = la.qr(rank2); q @ r, q**2
"""
# Reverse mode cannot tell how the vectors of equal values turn, which the second derivative needs.
SMOOTH_ONCE = """
    np.exp(la.eigvalsh(eye)).sum(), ((la.eigvalsh(eye) - 1) ** 2).sum()
    np.log(la.eigvalsh(spike)).sum(), la.eigh(spike)[1][:, -1] ** 2
    la.norm(frame, "nuc"), (la.svd(frame, False)[1] ** 3).sum()
    (la.svdvals(tall) ** 2).sum(), la.svd(tall, False)[0][:, :2] ** 2
    la.pinv(graded, 0.1)
    (la.eigvals(spike) ** 2).sum()
"""
UNDETERMINED = """
    la.eigvalsh(eye)[-1]
    w, v = la.eigh(eye); (v * np.log(w) @ v.T)[0, 1]
    w, v = la.eigh(spike); v * np.sqrt(w) @ v.T
    la.eigh(unitary + unitary.conj().T)[1]
    u, s, vh = la.svd(frame, False); u @ vh
    la.norm(frame, 2)
    la.norm(tall, "nuc")
    la.svd(tall, False)[0] ** 2
    la.qr(tall)[0]
    (la.eigvals(jordan) ** 2).sum()
    la.slogdet(ranks)[1]
    la.norm(zeros)
    zeros[0] ** zeros[1]
"""


@pytest.mark.parametrize("case", lines(SMOOTH))
def test_smooth_functions_have_both_derivatives(case):
    np.testing.assert_allclose(*derivatives(case), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("case", lines(SMOOTH_ONCE))
def test_functions_of_repeated_values_have_a_gradient_and_no_wrong_hessian(case):
    (first, second), expected = derivatives(case)
    np.testing.assert_allclose(first, expected[0], rtol=1e-4, atol=1e-6)
    assert np.isnan(second) or np.isclose(second, expected[1], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("case", lines(UNDETERMINED))
def test_an_undetermined_derivative_is_never_finite(case):
    [name] = [name for name in POINTS if re.search(rf"(?<![.\w]){name}\b", case)]
    gradient = grad(lambda x: probed(evaluate(case.replace("la.", "np.linalg."), {name: x})))
    first, second = jit(lambda x: (gradient(x), grad(lambda y: probed(gradient(y)))(x)))(
        POINTS[name]
    )
    assert not np.isfinite(first).all() and not np.isfinite(second).all()


def test_one_undetermined_matrix_leaves_the_rest_of_its_batch_alone():
    batch = np.array([np.eye(2), np.diag([1.0, 2])])
    gradient = grad(lambda a: np.linalg.eigvalsh(a)[:, -1].sum())(batch)
    assert np.isnan(gradient[0, 1]).all() and gradient[1].tolist() == [[0, 0], [0, 1]]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_values_that_differ_only_by_rounding_count_as_repeated(dtype):
    q = np.linalg.qr(sample("f8", 8, 40, 40))[0]
    a = (q * np.r_[1, 1, np.linspace(2, 3, 38)] @ q.mT).astype(dtype)
    gradient = grad(lambda a: np.linalg.eigh(a)[1][:, 0, 0].sum())(a)
    assert np.isnan(gradient).any((1, 2)).all()


def test_the_gradient_of_a_product_survives_its_underflow():
    small = np.float32([1e-30, 1e-20])
    np.testing.assert_array_equal(grad(np.prod)(small), small[::-1])
    np.testing.assert_allclose(grad(np.linalg.det)(np.diag(small)), np.diag(small[::-1]), 1e-6)
    scaled = grad(lambda x: np.ones_like(x).at[np.array([0, 0])].multiply(x)[0])
    np.testing.assert_array_equal(scaled(small), small[::-1])


def test_a_determinant_survives_the_overflow_of_part_of_its_product():
    a = np.diag(np.repeat([1e200, 1e-200], 2))
    np.testing.assert_allclose(jit(np.linalg.det)(a), 1, 1e-10)


def test_the_second_derivative_of_a_large_determinant_is_right_or_nan():
    a, direction = np.eye(70) + sample("f8", 70, 70) / 20, sample("f8", 70, 70, low=-1)
    curvature = jit(grad(lambda a: np.sum(grad(np.linalg.det)(a) * direction)))
    turn = np.linalg.solve(a, direction)
    expected = np.linalg.det(a) * (np.trace(turn) * np.eye(70) - turn) @ np.linalg.inv(a)
    np.testing.assert_allclose(curvature(a), expected.T, 1e-8, 1e-8)
    a[-1] = a[0] / 3 + a[1]
    assert np.isnan(curvature(a)).all()


def test_a_loop_keeps_which_vectors_are_read():
    def loss(a):
        return scan(lambda c, _: (c + np.linalg.eigh(a)[1][0, -1] ** 2, None), 0.0, length=2)[0]

    assert np.isfinite(grad(loss)(POINTS["spike"])).all()
