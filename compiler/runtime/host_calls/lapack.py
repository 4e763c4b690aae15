"""LAPACK's routines, with the operands and results of JAX's custom calls.

Every array has one leading dimension that counts the matrices. A matrix is column-major, so its
array has the shape (count, columns, rows). No matrix is empty. `cpu` names the program's target.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from compiler.hlo.types import Array
from compiler.runtime.host_calls.fortran import Argument, Work, call, find_address

_WORK = Work.OWN_TYPE
NOT_FINITE = -4  # LAPACK's `info` for a bad matrix argument


def _ignored_info() -> Array:
    return np.zeros(1, np.int32)


def _is_complex(a: Array) -> bool:
    return a.dtype.kind == "c"


def _real_work(a: Array, length: int) -> list[Argument]:
    """The extra work array that only a routine's complex version takes."""
    return [np.empty((1, length), a.real.dtype)] if _is_complex(a) else []


@contextlib.contextmanager
def _finite_only(a: Array, info: Array, *others: Array) -> Iterator[None]:
    """Zeroes the matrices with NaN or infinity, on which an iteration might never end.

    After the block, their results are NaN and their `info` is `NOT_FINITE`.
    """
    bad = ~np.isfinite(a).all(axis=(1, 2))
    if not bad.any():
        yield
        return
    a[bad] = 0
    yield
    info[bad] = NOT_FINITE
    for result in (a, *others):
        result[bad] = np.nan


def getrf(cpu: str, given: Array, a: Array, pivots: Array, info: Array) -> None:
    a[...] = given
    _, n, m = a.shape
    call(cpu, "getrf", a, m, n, a, m, pivots, info)


def potrf(cpu: str, given: Array, a: Array, info: Array, *, uplo: str) -> None:
    a[...] = given
    n = a.shape[1]
    call(cpu, "potrf", a, uplo, n, a, n, info)


def trsm(
    cpu: str, a: Array, b: Array, x: Array, *, side: str, uplo: str, trans_x: str, diag: str
) -> None:
    x[...] = b
    _, n, m = x.shape
    call(cpu, "trsm", x, side, uplo, trans_x, diag, m, n, np.ones(1, x.dtype), a, a.shape[1], x, m)


def geqrf(cpu: str, given: Array, a: Array, tau: Array) -> None:
    a[...] = given
    _, n, m = a.shape
    call(cpu, "geqrf", a, m, n, a, m, tau, _WORK, _ignored_info())


def geqp3(cpu: str, given: Array, fixed: Array, a: Array, order: Array, tau: Array) -> None:
    a[...], order[...] = given, fixed
    _, n, m = a.shape
    call(cpu, "geqp3", a, m, n, a, m, order, tau, _WORK, *_real_work(a, 2 * n), _ignored_info())


def orgqr(cpu: str, reflectors: Array, tau: Array, q: Array) -> None:
    q[...] = reflectors
    _, n, m = q.shape
    routine = "ungqr" if _is_complex(q) else "orgqr"
    call(cpu, routine, q, m, n, tau.shape[1], q, m, tau, _WORK, _ignored_info())


def ormqr(
    cpu: str, reflectors: Array, tau: Array, given: Array, c: Array, *, left: int, transpose: int
) -> None:
    c[...] = given
    _, n, m = c.shape
    routine, adjoint = ("unmqr", "C") if _is_complex(c) else ("ormqr", "T")
    a = reflectors.copy()  # the routine changes it for a while
    how = "L" if left else "R", adjoint if transpose else "N"
    k, lda = tau.shape[1], a.shape[2]
    call(cpu, routine, c, *how, m, n, k, a, lda, tau, c, m, _WORK, _ignored_info())


def syevd(
    cpu: str, given: Array, a: Array, values: Array, info: Array, *, mode: str, uplo: str
) -> None:
    a[...] = given
    n = a.shape[1]
    routine, work = ("heevd", [_WORK, Work.REAL]) if _is_complex(a) else ("syevd", [_WORK])
    call(cpu, routine, a, mode, uplo, n, a, n, values, *work, Work.INTEGER, info)


def gesdd(
    cpu: str, given: Array, a: Array, s: Array, u: Array, vt: Array, info: Array, *, mode: str
) -> None:
    a[...], u[...], vt[...] = given, 0, 0
    _, n, m = a.shape
    k = min(m, n)
    real_length = 7 * k if mode == "N" else k * max(5 * k + 7, 2 * max(m, n) + 2 * k + 1)
    work = _WORK, *_real_work(a, real_length), np.empty((1, 8 * k), np.int32)
    with _finite_only(a, info, s, u, vt):
        call(cpu, "gesdd", a, mode, m, n, a, m, s, u, m, vt, vt.shape[2], *work, info)


def gesvd(
    cpu: str, given: Array, a: Array, s: Array, u: Array, vt: Array, info: Array, *, mode: str
) -> None:
    a[...], u[...], vt[...] = given, 0, 0
    _, n, m = a.shape
    work = _WORK, *_real_work(a, 5 * min(m, n))
    with _finite_only(a, info, s, u, vt):
        call(cpu, "gesvd", a, mode, mode, m, n, a, m, s, u, m, vt, vt.shape[2], *work, info)


def geev(cpu: str, given: Array, *results: Array, compute_left: str, compute_right: str) -> None:
    """The general eigenproblem. A real matrix's eigenvalues come as real and imaginary parts."""
    *values, left, right, info = results
    a, n = given.copy(), given.shape[1]
    packed = np.zeros_like(a), np.zeros_like(a)
    sides, work = (compute_left, compute_right), (_WORK, *_real_work(a, 2 * n))
    with _finite_only(a, info, *values, *packed):
        call(cpu, "geev", a, *sides, n, a, n, *values, packed[0], n, packed[1], n, *work, info)
    for vectors, columns in zip((left, right), packed):
        vectors[...] = columns
        if not _is_complex(a):
            # A conjugate pair shares two columns: the real part, then the first's imaginary part.
            matrix, first = np.nonzero(values[1][:, :-1] > 0)
            vectors.imag[matrix, first] = columns[matrix, first + 1]
            vectors[matrix, first + 1] = vectors[matrix, first].conj()


def gees(
    cpu: str, given: Array, a: Array, vectors: Array, *results: Array, mode: str, sort: str
) -> None:
    *values, selected, info = results
    a[...], vectors[...] = given, 0
    n = a.shape[1]
    work = _WORK, *_real_work(a, n), np.empty((1, n), np.int32)
    with _finite_only(a, info, vectors, *values):
        call(cpu, "gees", a, mode, sort, None, n, a, n, selected, *values, vectors, n, *work, info)


def gehrd(
    cpu: str, given: Array, a: Array, tau: Array, info: Array, *, low: int, high: int
) -> None:
    a[...] = given
    n = a.shape[1]
    call(cpu, "gehrd", a, n, low, high, a, n, tau, _WORK, info)


def sytrd(
    cpu: str, given: Array, a: Array, d: Array, e: Array, tau: Array, info: Array, *, uplo: str
) -> None:
    a[...] = given
    n = a.shape[1]
    call(cpu, "hetrd" if _is_complex(a) else "sytrd", a, uplo, n, a, n, d, e, tau, _WORK, info)


def gtsv(cpu: str, *arrays: Array) -> None:
    """Tridiagonal solve. Of n elements, the lower diagonal's first and upper's last are unused."""
    given, (lower, middle, upper, x, info) = arrays[:4], arrays[4:]
    middle[...], upper[...], x[...] = given[1:]
    shifted = np.roll(given[0], -1, axis=1)
    _, columns, n = x.shape
    call(cpu, "gtsv", x, n, columns, shifted, middle, upper, x, n, info)
    lower[...] = np.roll(shifted, 1, axis=1)


_ROUTINES: tuple[Callable[..., None], ...] = (
    *(getrf, potrf, trsm, gtsv),
    *(geqrf, geqp3, orgqr, ormqr),
    *(syevd, gesdd, gesvd, geev, gees, gehrd, sytrd),
)
# By `Site.target`. Each takes the name of a CPU target first.
FUNCTIONS = {routine.__name__: routine for routine in _ROUTINES} | {"address": find_address}
