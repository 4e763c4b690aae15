"""Factorisations, solves and decompositions, against NumPy and SciPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import scipy.linalg
from routines import LAPACK_TYPES, built, check, check_gradient, normal

from compiler.errors import InvalidArgumentError
from compiler.ops.decompositions import functions
from compiler.ops.elementwise import abs_
from compiler.ops.linalg import cholesky, lapack_call, triangular_solve
from compiler.ops.linalg.matrices import product
from compiler.ops.structure import summed

TRANSPOSITIONS = {
    "NO_TRANSPOSE": lambda a: a,
    "TRANSPOSE": lambda a: a.mT,
    "ADJOINT": lambda a: a.mT.conj(),
}
SIZES = [1, 3, 4, 7, 16, 37]


@pytest.fixture(params=["generated", "library"])
def lowering(request, monkeypatch):
    if request.param == "library":
        monkeypatch.setattr(lapack_call, "_GENERATORS", {})


def dominant(dtype, *dims):
    return (normal(dtype, *dims) + 3 * np.eye(dims[-1]) * dims[-1] ** 0.5).astype(dtype)


def positive(dtype, *dims):
    a = dominant(dtype, *dims)
    return a @ a.mT.conj()


@pytest.mark.parametrize("dtype", LAPACK_TYPES)
def test_cholesky_reads_one_triangle(dtype, lowering):
    whole = [positive(dtype, 2, n, n) for n in SIZES]
    arguments = [np.where(np.tri(a.shape[-1], dtype=bool), a, np.nan) for a in whole]
    arguments += [np.triu(a) for a in whole[1::2]]
    expected = [np.linalg.cholesky(a) for a in whole] + [
        np.linalg.cholesky(a, upper=True) for a in whole[1::2]
    ]
    body = built(
        lambda *xs: [cholesky(a, lower=n < len(SIZES)) for n, a in enumerate(xs)], *arguments
    )
    check(body, arguments, expected, ulps=16)


@pytest.mark.parametrize("n", [2, 21])
def test_cholesky_gives_nan_only_for_the_matrix_that_is_not_positive(n, lowering):
    a = np.stack([4 * np.eye(n), np.diag([1] * (n - 1) + [-1])])
    expected = np.stack([2 * np.eye(n), np.where(np.tri(n), np.nan, 0)])
    check(built(lambda a: cholesky(a, lower=True), a), [a], expected, ulps=1)


def test_half_floats_are_factored_in_single_precision():
    a = np.array([[4, 2], [2, 10]], ml_dtypes.bfloat16)
    check(built(cholesky, a), [a], np.array([[2, 1], [0, 3]], a.dtype))


@pytest.mark.parametrize(
    ("dtype", "n", "columns"),
    [(np.float32, 3, 1), (np.float32, 9, 33), (np.float64, 103, 7), (np.complex64, 9, 9)],
)
def test_triangular_solve_in_every_variant(dtype, n, columns, lowering):
    a, b = dominant(dtype, 2, n, n) / n, normal(dtype, 2, n, columns)
    variants = itertools.product([True, False], [True, False], TRANSPOSITIONS)
    variants = [(*variant, number % 5 == 0) for number, variant in enumerate(variants)]
    expected = []
    for left, lower, how, unit in variants:
        t = np.tril(a) if lower else np.triu(a)
        inverse = np.linalg.inv(
            TRANSPOSITIONS[how](np.where(np.eye(n) * unit, 1, t).astype(complex))
        )
        expected.append(inverse @ b if left else b.mT @ inverse)

    def solves(a, b, bt):
        return [
            triangular_solve(
                a,
                b if left else bt,
                left_side=left,
                lower=lower,
                transpose_a=how,
                unit_diagonal=unit,
            )
            for left, lower, how, unit in variants
        ]

    arguments = a, b, b.mT.copy()
    check(built(solves, *arguments), arguments, expected, ulps=16)


@pytest.mark.parametrize("dtype", LAPACK_TYPES)
def test_lu_pivots_as_lapack_does(dtype, lowering):
    shapes = [(1, 1), (3, 3), (4, 4), (2, 5), (7, 7), (37, 37), (35, 9), (6, 41)]
    arguments = [normal(dtype, *dims) for dims in shapes]
    arguments += [np.where(np.arange(n) == 1, 0, normal(dtype, n, n)) for n in (3, 19)]
    getrf = scipy.linalg.get_lapack_funcs("getrf", dtype=dtype)
    expected = [(lu, pivots + 1, np.int32(info)) for lu, pivots, info in map(getrf, arguments)]
    body = built(lambda *xs: [lapack_call.call("getrf", a) for a in xs], *arguments)
    check(body, arguments, expected, ulps=200)


@pytest.mark.parametrize("dtype", LAPACK_TYPES)
def test_qr_has_lapacks_signs(dtype, lowering):
    arguments = [normal(dtype, 2, *dims) for dims in [(1, 1), (3, 3), (21, 9), (4, 7), (19, 19)]]
    arguments += [np.eye(3, dtype=dtype), np.zeros((3, 2), dtype)]
    expected = [np.linalg.qr(a) for a in arguments] + [np.linalg.qr(arguments[2], "complete")]

    def factors(*xs):
        return [x for qr in [*map(functions.qr, xs), functions.qr(xs[2], True)] for x in qr]

    check(built(factors, *arguments), arguments, expected, ulps=100)


@pytest.mark.parametrize(
    ("dtype", "dims"), [(np.float32, (64, 17)), (np.float64, (67, 3)), (np.complex64, (65, 9))]
)
def test_qr_of_a_tall_matrix_at_any_scale(dtype, dims):
    a, limits = normal(dtype, *dims), np.finfo(dtype)
    scales = np.array([1, limits.tiny * 1024, limits.max / 1024], limits.dtype)[:, None, None]
    q, r = np.linalg.qr(a)

    def factors(a, unscaling):
        q, r = functions.qr(a)
        return [q, r * unscaling]

    arguments = a * scales, (np.ones_like(r) * (1 / scales)).astype(dtype)
    expected = [np.stack([q] * 3), np.stack([r] * 3)]
    check(built(factors, *arguments), arguments, expected, ulps=100)


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("dims", [(4, 4), (2, 3, 9, 9), (0, 0)])
def test_decompositions_match_numpy(dtype, dims):
    a, d = normal(dtype, *dims), functions

    def uses(a):
        values, vectors = d.eigh(a, lower=False)
        u, s, vh = d.svd(a)
        direct = d.solve(a, product(a, a)), d.inverse(a), d.determinant(a), *d.slogdet(a)
        return [*direct, values, abs_(vectors), abs_(u), s, abs_(vh), d.singular_values(a)]

    (values, vectors), (u, s, vh) = np.linalg.eigh(a, "U"), np.linalg.svd(a)
    direct = a, np.linalg.inv(a), np.linalg.det(a), *np.linalg.slogdet(a)
    check(built(uses, a), [a], [*direct, values, abs(vectors), abs(u), s, abs(vh), s], ulps=2000)


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
class TestGradientsMatchDifferences:
    def test_cholesky(self, dtype):
        check_gradient(lambda a: [cholesky(a), cholesky(a, lower=True)], positive(dtype, 2, 4, 4))

    @pytest.mark.parametrize("how", TRANSPOSITIONS)
    def test_triangular_solve(self, dtype, how):
        def solves(a, b):
            options = itertools.product([True, False], repeat=3)
            return [
                triangular_solve(a, b, left_side=s, lower=t, unit_diagonal=u, transpose_a=how)
                for s, t, u in options
            ]

        check_gradient(solves, dominant(dtype, 2, 3, 3), normal(dtype, 2, 3, 3, seed=1))

    def test_lu(self, dtype):
        d = functions
        uses = lambda a, b: [d.solve(a, b), d.inverse(a), d.determinant(a), *d.slogdet(a)]  # noqa: E731
        check_gradient(uses, normal(dtype, 2, 4, 4), normal(dtype, 2, 4, 3))

    def test_eig(self, dtype):
        def uses(a):
            values, vectors = functions.eig(a)
            return values, abs_(vectors)

        check_gradient(uses, normal(dtype, 2, 4, 4))

    @pytest.mark.parametrize("lower", [True, False])
    def test_eigh(self, dtype, lower):
        def uses(a):
            values, vectors = functions.eigh(a, lower)
            return values, abs_(vectors)

        check_gradient(uses, normal(dtype, 2, 4, 4))

    @pytest.mark.parametrize("dims", [(4, 4), (2, 5, 3), (3, 5)])
    def test_qr_and_svd(self, dtype, dims):
        def uses(a):
            u, s, vh = functions.svd(a)
            return (
                *functions.qr(a),
                product(u, vh),
                abs_(u),
                abs_(vh),
                s,
                functions.singular_values(a),
            )

        check_gradient(uses, normal(dtype, *dims))


def test_repeated_eigenvalues_have_a_gradient():
    check_gradient(lambda a: summed(functions.eigh(a)[0], [0]), np.eye(3))


def test_bad_shapes_are_refused():
    with pytest.raises(InvalidArgumentError, match="square matrices"):
        built(cholesky, np.zeros((3, 4)))
    with pytest.raises(InvalidArgumentError, match="must have 3 columns"):
        built(triangular_solve, np.zeros((3, 3)), np.zeros((3, 4)))
