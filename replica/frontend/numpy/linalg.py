"""`np.linalg`. Where the values make NumPy raise `LinAlgError`, the run ends with one."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Instruction
from compiler.numpy_errors import LinAlgError
from compiler.ops import linalg as ops
from compiler.ops.decompositions import functions
from replica.frontend.numpy.reductions import keep_dims, reduce
from replica.frontend.numpy.ufuncs import power_by_squaring
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.checks import require
from replica.frontend.tracer.operands import (
    Axes,
    MaybeArray,
    apply,
    as_traced,
    axes_of,
    expand,
    promote_inexact,
    widen,
)
from replica.frontend.tracer.overrides import implements
from replica.frontend.tracer.storage import Tensor, instruction_of


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _as_matrices(a: ArrayLike, *, square: bool = False) -> Tensor:
    [x] = promote_inexact(a)
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        kind = "square matrices" if square else "matrices"
        raise InvalidArgumentError(f"expected {kind} in the last two axes, got the shape {x.shape}")
    return x


def _decompose(decompose: Callable[..., Any], a: Tensor, **options: Any) -> list[Tensor]:
    parts: tuple[Instruction, ...] = decompose(instruction_of(a), **options)
    return [Traced(part) for part in parts]


def _from_lower_triangle(a: ArrayLike) -> Tensor:
    """The Hermitian matrices that have these lower triangles."""
    x = _as_matrices(a, square=True)
    below = np.tril(x, -1)
    return below + below.mT.conj() + np.triu(np.tril(x.real))


def _require_invertible(a: ArrayLike) -> Tensor:
    x = _as_matrices(a, square=True)
    advice = "use np.linalg.lstsq or pinv, or add a small multiple of the identity"
    require(~apply(functions.is_singular, x), LinAlgError, f"Singular matrix; {advice}")
    return x


def _require_converged(values: Tensor) -> Tensor:
    """Checks eigenvalues or singular values, which are NaN where LAPACK's iteration failed."""
    message = "the decomposition did not converge; the matrix must hold no NaN or infinity"
    require(~np.isnan(values), LinAlgError, message)
    return values


def _as_double(x: Tensor) -> Tensor:
    """Widens as NumPy does, since float32's rounding exceeds its cutoffs for singular values."""
    return as_traced(x, np.result_type(x.dtype, np.float64))


implements("np.linalg.det")(lambda a: apply(functions.determinant, _as_matrices(a, square=True)))
implements("np.linalg.eigvalsh")(lambda a, UPLO="L": np.linalg.eigh(a, UPLO).eigenvalues)
implements("np.linalg.eigvals")(lambda a: np.linalg.eig(a).eigenvalues)
implements("np.linalg.diagonal", gives_views=True)(
    lambda x, *, offset=0: x.diagonal(offset, -2, -1)
)
implements("np.linalg.trace")(lambda x, *, offset=0, dtype=None: x.trace(offset, -2, -1, dtype))


@implements("np.linalg.inv")
def inv(a: ArrayLike) -> Tensor:
    return apply(functions.inverse, _require_invertible(a))


@implements("np.linalg.svdvals")
def svdvals(x: ArrayLike) -> Tensor:
    return _require_converged(apply(functions.singular_values, _as_matrices(x)))


@implements("np.linalg.cholesky")
def cholesky(a: ArrayLike, *, upper: bool = False) -> Tensor:
    x, triangle = _as_matrices(a, square=True), np.triu if upper else np.tril
    factor = apply(ops.cholesky, x, lower=not upper)
    require(
        ~np.isnan(factor[..., :1, :1]) | np.isnan(triangle(x)).any((-2, -1), keepdims=True),
        LinAlgError,
        "Matrix is not positive definite; add a small multiple of the identity, or use eigh",
    )
    return triangle(factor)


@implements("np.linalg.solve")
def solve(a: ArrayLike, b: ArrayLike) -> Tensor:
    a, b = promote_inexact(_as_matrices(a, square=True), as_traced(b))
    columns = b[:, None] if b.ndim == 1 else _as_matrices(b)
    if columns.shape[-2] != a.shape[-1]:
        raise InvalidArgumentError(
            f"b must have a row for each of a's, got {a.shape} and {b.shape}"
        )
    batch = np.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    a, columns = (expand(m, batch + m.shape[-2:]) for m in (a, columns))
    x = apply(functions.solve, _require_invertible(a), columns)
    return x[..., 0] if b.ndim == 1 else x


@implements("np.linalg.slogdet")
def slogdet(a: ArrayLike) -> SlogdetResult:
    return SlogdetResult(*_decompose(functions.slogdet, _as_matrices(a, square=True)))


@implements("np.linalg.eigh")
def eigh(a: ArrayLike, UPLO: str = "L") -> EigResult:
    if UPLO.upper() not in ("L", "U"):
        raise InvalidArgumentError(f"UPLO must be 'L' or 'U', got {UPLO!r}")
    lower = UPLO.upper() == "L"
    values, vectors = _decompose(functions.eigh, _as_matrices(a, square=True), lower=lower)
    return EigResult(_require_converged(values), vectors)


@implements("np.linalg.eig", order="?")
def eig(a: ArrayLike) -> EigResult:
    values, vectors = _decompose(functions.eig, _as_matrices(a, square=True))
    return EigResult(_require_converged(values), vectors)


@implements("np.linalg.qr")
def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise InvalidArgumentError(f"the mode must be 'reduced', 'complete' or 'r', got {mode!r}")
    result = QRResult(*_decompose(functions.qr, _as_matrices(a), complete=mode == "complete"))
    return result.R if mode == "r" else result


@implements("np.linalg.svd")
def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    x = _from_lower_triangle(a) if hermitian else _as_matrices(a)
    if not compute_uv:
        return svdvals(x)
    u, s, vh = _decompose(functions.svd, x, full_matrices=full_matrices)
    return SVDResult(u, _require_converged(s), vh)


def _rounding_level(a: Tensor) -> float:
    """The fraction of the largest singular value below which one may be rounding error."""
    return float(max(a.shape[-2:]) * np.finfo(a.dtype).eps)


def _is_significant(values: Tensor, fraction: ArrayLike) -> Tensor:
    return values > as_traced(fraction, values.dtype)[..., None] * values[..., :1]


def _pseudo_inverse(a: Tensor, fraction: ArrayLike) -> tuple[Tensor, Tensor]:
    """Returns the pseudo-inverse, and the singular values from the same decomposition."""
    cutoff = expand(as_traced(fraction, a.real.dtype), a.shape[:-2])
    return apply(functions.pseudo_inverse, a, cutoff), svd(a, full_matrices=False).S


@implements("np.linalg.pinv")
def pinv(
    a: ArrayLike, rcond: MaybeArray = None, hermitian: bool = False, *, rtol: Tensor | float = 1e-15
) -> Tensor:
    x = _from_lower_triangle(a) if hermitian else _as_matrices(a)
    fraction = rtol if rcond is None else rcond
    fraction = _rounding_level(x) if fraction is None else fraction
    return as_traced(_pseudo_inverse(_as_double(x), fraction)[0], x.dtype)


@implements("np.linalg.lstsq")
def lstsq(a: ArrayLike, b: ArrayLike, rcond: float | None = None) -> tuple[Tensor, ...]:
    """As in JAX, the residuals are there for every tall matrix, even one of deficient rank."""
    a, b = promote_inexact(_as_matrices(a), as_traced(b))
    if a.ndim != 2 or b.ndim not in (1, 2):
        raise InvalidArgumentError(f"expected one matrix and its columns, got {a.shape}, {b.shape}")
    dtype, real_dtype, a, b = a.dtype, a.real.dtype, _as_double(a), _as_double(b)
    fraction: Tensor | float = _rounding_level(a) if rcond is None else rcond
    fraction = np.where(fraction < 0, np.finfo(a.dtype).eps, fraction)  # as in LAPACK
    inverse, values = _pseudo_inverse(a, fraction)
    x = inverse @ b
    residuals = np.atleast_1d((abs(b - a @ x) ** 2).sum(0)).astype(real_dtype)
    residuals = residuals if a.shape[0] > a.shape[1] else residuals[:0]
    rank = _is_significant(values, fraction).sum(dtype=np.int32)
    return x.astype(dtype), residuals, rank, values.astype(real_dtype)


@implements("np.linalg.matrix_rank")
def matrix_rank(
    A: Tensor, tol: MaybeArray = None, hermitian: bool = False, *, rtol: MaybeArray = None
) -> Tensor:
    if tol is not None and rtol is not None:
        raise InvalidArgumentError("give tol or rtol, and not both")
    if np.ndim(A) < 2:
        return as_traced(as_traced(A).any(), np.intp)
    x = _as_matrices(A)
    values = svd(x, compute_uv=False, hermitian=hermitian)
    if tol is not None:
        return (values > as_traced(tol)[..., None]).sum(-1)
    return _is_significant(values, _rounding_level(x) if rtol is None else rtol).sum(-1)


@implements("np.linalg.matrix_power", gives_views=True)
def matrix_power(a: Tensor, n: int) -> Tensor:
    shape, n = _as_matrices(a, square=True).shape, operator.index(n)
    if n == 0:
        return expand(np.eye(shape[-1], dtype=a.dtype), shape).copy()
    return power_by_squaring(a if n > 0 else np.linalg.inv(a), abs(n), np.matmul)


@implements("np.linalg.cond")
def cond(x: Tensor, p: Any = None) -> Tensor:
    if p in (None, 2, -2):
        values = np.linalg.svdvals(x)
        largest, smallest = values[..., 0], values[..., -1]
        ratio = smallest / largest if p == -2 else largest / smallest
    else:
        inverse = apply(functions.inverse, _as_matrices(x, square=True))
        ratio = matrix_norm(x, ord=p) * matrix_norm(inverse, ord=p)
    is_singular = np.isnan(ratio) & ~np.isnan(x).any((-2, -1))
    return np.where(is_singular, np.inf, ratio)


@implements("np.linalg.norm")
def norm(x: Tensor, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    axes = axes_of(x, axis)
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise InvalidArgumentError(f"ord={ord!r} needs one or two axes, got {axes} of {x.shape}")
    return keep_dims(matrix_norm(np.moveaxis(x, axes, (-2, -1)), ord=ord), x, axes, keepdims)


@implements("np.linalg.vector_norm")
def vector_norm(x: ArrayLike, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    if isinstance(ord, str):
        raise InvalidArgumentError(f"vectors have no norm {ord!r}; give a number")
    [x] = promote_inexact(x)
    return as_traced(_norm(widen(x), ord, axis, keepdims), x.real.dtype)


def _norm(x: Tensor, ord: Any, axis: Axes, keepdims: bool) -> Tensor:
    size = x if ord == 2 and x.dtype.kind != "c" else abs(x)
    if ord == np.inf:
        return reduce(np.maximum, size, axis, keepdims=keepdims, initial=None if size.size else 0)
    if ord == -np.inf:
        return size.min(axis, keepdims=keepdims)
    if ord == 0:
        return np.count_nonzero(size, axis, keepdims=keepdims)
    return (size ** float(ord)).sum(axis, keepdims=keepdims) ** (1 / float(ord))


@implements("np.linalg.matrix_norm")
def matrix_norm(x: ArrayLike, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    x = _as_matrices(x)
    if ord in ("fro", "f"):
        result = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        result = np.linalg.svdvals(x).sum(-1)
    elif ord in (2, -2) and x.size:
        result = np.linalg.svdvals(x)[..., 0 if ord > 0 else -1]
    elif ord in (1, -1, 2, -2, np.inf, -np.inf):
        sizes = np.linalg.svdvals(x) if abs(ord) == 2 else abs(x).sum(-2 if abs(ord) == 1 else -1)
        result = sizes.max(-1, initial=0) if ord > 0 else sizes.min(-1)
    else:
        raise InvalidArgumentError(f"ord must be 'fro', 'nuc', or ±1, ±2 or ±inf, got {ord!r}")
    return result[..., None, None] if keepdims else result
