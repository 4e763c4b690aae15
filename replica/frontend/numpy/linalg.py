"""Linear algebra: sums of products, with one `dot` for each pair of operands, and `np.linalg`.

Where the values make NumPy raise `LinAlgError`, the run ends with one.
"""

from __future__ import annotations

import functools
import operator
import string
from collections import Counter, namedtuple
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from compiler.errors import InvalidArgumentError
from compiler.numpy_errors import LinAlgError
from compiler.ops import linalg as ops
from compiler.ops.decompositions import functions
from compiler.ops.dot import dot as dot_op
from replica.frontend.numpy.reductions import keep_dims, reduce
from replica.frontend.numpy.shapes import Axes, axes_of
from replica.frontend.numpy.ufuncs import power_by_squaring
from replica.frontend.tracer import storage
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.checks import require
from replica.frontend.tracer.operands import apply, as_traced, expand
from replica.frontend.tracer.overrides import implements
from replica.frontend.tracer.promotion import promote, promote_inexact, widen
from replica.frontend.tracer.storage import MaybeArray, Tensor, instruction_of
from replica.frontend.tracer.views import make_view, scatter_back


def _contract(
    a: Tensor,
    b: Tensor,
    summed: tuple[Sequence[int], Sequence[int]],
    batch: tuple[Sequence[int], Sequence[int]] = ((), ()),
) -> Tensor:
    """One `dot`, which gives the batch axes, the other axes of `a`, then those of `b`."""
    left, right = axes_of(a, summed[0]), axes_of(b, summed[1])
    if [a.shape[d] for d in left] != [b.shape[d] for d in right]:
        raise InvalidArgumentError(
            f"the shapes {a.shape} and {b.shape} do not match along the summed axes, "
            f"{left} of the first and {right} of the second"
        )
    return apply(
        dot_op,
        *promote(a, b),
        lhs_contracting_dims=left,
        rhs_contracting_dims=right,
        lhs_batch_dims=tuple(batch[0]),
        rhs_batch_dims=tuple(batch[1]),
    )


def _cast_safely(value: ArrayLike, dtype: Any, casting: Any = "safe") -> Tensor:
    x = as_traced(value)
    if dtype is not None and not np.can_cast(x.dtype, dtype, casting):
        raise InvalidArgumentError(
            f"dtype={np.dtype(dtype)} would lose part of {x.dtype}; convert with .astype first"
        )
    return as_traced(x, dtype)


@implements("np.matmul", "np.linalg.matmul")
def matmul(x1: Tensor, x2: Tensor, *, dtype: Any = None) -> Tensor:
    a, b = (_cast_safely(x, dtype, "same_kind") for x in (x1, x2))
    if not a.ndim or not b.ndim:
        raise InvalidArgumentError(
            f"scalars have no matrix product, got {a.shape} and {b.shape}; use *"
        )
    if a.ndim == 1 or b.ndim <= 2:
        return dot(a, b)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = expand(a, batch + a.shape[-2:]), expand(b, batch + b.shape[-2:])
    return _contract(a, b, ([-1], [-2]), (range(len(batch)),) * 2)


@implements("np.dot")
def dot(a: ArrayLike, b: ArrayLike) -> Tensor:
    a, b = as_traced(a), as_traced(b)
    if not a.ndim or not b.ndim:
        return np.multiply(*promote(a.copy(), b.copy()))
    return _contract(a, b, ([-1], [max(b.ndim - 2, 0)]))


@implements("np.inner")
def inner(a: ArrayLike, b: ArrayLike) -> Tensor:
    a, b = as_traced(a), as_traced(b)
    return _contract(a, b, ([-1], [-1])) if a.ndim and b.ndim else dot(a, b)


@implements("np.tensordot", "np.linalg.tensordot")
def tensordot(a: ArrayLike, b: ArrayLike, axes: Any = 2) -> Tensor:
    summed = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    return _contract(as_traced(a), as_traced(b), summed)


@implements("np.vecdot", "np.linalg.vecdot")
def vecdot(x1: ArrayLike, x2: ArrayLike, *, axis: int = -1) -> Tensor:
    a, b = (np.moveaxis(x, axis, -1) for x in promote(x1, x2))
    if a.shape[-1] != b.shape[-1]:
        raise InvalidArgumentError(f"the vectors differ in length: {a.shape[-1]} and {b.shape[-1]}")
    return as_traced((widen(a).conj() * widen(b)).sum(-1, widen(a).dtype), a.dtype)


implements("np.vdot")(lambda a, b: dot(as_traced(a).ravel().conj(), as_traced(b).ravel()))
implements("np.outer", "np.linalg.outer")(
    lambda a, b: as_traced(a).reshape(-1, 1) * as_traced(b).ravel()
)
implements("np.matvec")(lambda a, b: matmul(a, as_traced(b)[..., None])[..., 0])
implements("np.vecmat")(lambda a, b: matmul(as_traced(a).conj()[..., None, :], b)[..., 0, :])
implements("np.linalg.multi_dot")(lambda arrays: functools.reduce(dot, arrays))


@implements("np.kron")
def kron(a: ArrayLike, b: ArrayLike) -> Tensor:
    a, b = as_traced(a), as_traced(b)
    left, right = (1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape
    across_blocks = a.reshape([m for n in left for m in (n, 1)])
    within_block = b.reshape([m for n in right for m in (1, n)])
    return (across_blocks * within_block).reshape([m * n for m, n in zip(left, right)])


@implements("np.cross", "np.linalg.cross", order="?")
def cross(a: Tensor, b: Tensor, *, axis: int = -1) -> Tensor:
    u, v = (np.moveaxis(as_traced(x), axis, 0) for x in (a, b))
    if len(u) != 3 or len(v) != 3:
        raise InvalidArgumentError(f"expected vectors of length 3, got {len(u)} and {len(v)}")
    return np.stack([u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


@implements("np.trace")
def trace(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    return a.diagonal(offset, axis1, axis2).sum(-1, dtype)


class _Term(NamedTuple):
    """An operand of `einsum`, with a label for each axis."""

    array: Tensor
    labels: list[str]


@implements("np.einsum", gives_views=True)
def einsum(*operands: Any, optimize: Any = False, dtype: Any = None) -> Tensor:
    """The order of the contractions is always chosen by NumPy's greedy search."""
    subscripts, *given = operands if isinstance(operands[0], str) else _as_subscripts(operands)
    arrays = [_cast_safely(x, dtype) for x in given]
    arrays = promote(*arrays) if dtype is None else arrays
    examples = (np.broadcast_to(0, x.shape) for x in arrays)
    path, _ = np.einsum_path(subscripts, *examples, optimize=("greedy", 2**62))
    inputs, output = _parse_subscripts(subscripts, [x.ndim for x in arrays])
    if len(arrays) == 1 and output and set(inputs[0]) == set(output):
        return _permute_labels(_Term(arrays[0], inputs[0]), output)
    axes = (axis for x, labels in zip(arrays, inputs) for axis in zip(labels, x.shape))
    sizes = {label: n for label, n in axes if n != 1}
    terms = [_take_diagonals(_Term(widen(x), y), sizes) for x, y in zip(arrays, inputs)]
    for group in path[1:]:
        chosen = [terms.pop(n) for n in sorted(group, reverse=True)][::-1]
        while len(chosen) > 1:
            needed = {*output, *(label for term in terms + chosen[2:] for label in term.labels)}
            chosen[:2] = [_contract_terms(chosen[0], chosen[1], needed)]
        terms += chosen
    result, labels = _sum_unneeded(terms[0], set(output))
    result = result.transpose([labels.index(label) for label in output])
    storage.forget_layout(result := as_traced(result, arrays[0].dtype).copy())
    return result


def _permute_labels(term: _Term, output: Sequence[str]) -> Tensor:
    """An `einsum` with nothing to sum, which gives a writable view, even of a diagonal."""

    def read(x: Tensor) -> Tensor:
        array, labels = _take_diagonals(_Term(x, term.labels), dict(zip(term.labels, x.shape)))
        return array.transpose([labels.index(label) for label in output])

    axes = list(zip(term.labels, storage.strides_of(term.array)))
    strides = [sum(stride for label, stride in axes if label == wanted) for wanted in output]
    return make_view(term.array, read, scatter_back(read), strides)


def _as_subscripts(operands: Sequence[Any]) -> list[Any]:
    """Converts the form with a list of numbers after each array to that with a string."""
    letters = string.ascii_uppercase + string.ascii_lowercase
    count = len(operands) // 2 * 2
    lists = [*operands[1:count:2], *operands[count:]]
    words = ["".join("..." if n is ... else letters[n] for n in labels) for labels in lists]
    arrow = "".join(f"->{word}" for word in words[count // 2 :])
    return [",".join(words[: count // 2]) + arrow, *operands[0:count:2]]


def _parse_subscripts(subscripts: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """A label for each axis of the inputs and the output. Those of `...` count from its end."""

    def expand_dots(word: str, rank: int) -> list[str]:
        before, dots, after = word.partition("...")
        hidden = rank - len(before + after) if dots else 0
        return [*before, *(f".{n}" for n in reversed(range(hidden))), *after]

    left, arrow, right = subscripts.replace(" ", "").partition("->")
    inputs = [expand_dots(word, rank) for word, rank in zip(left.split(","), ranks)]
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(x for x, n in counts.items() if n == 1 and x.isalpha()))
    hidden = sum(not label.isalpha() for label in counts)
    return inputs, expand_dots(right, len(right.replace("...", "")) + hidden)


def _take_diagonals(term: _Term, sizes: dict[str, int]) -> _Term:
    """Broadcasts axes of length 1, and takes the diagonal for each repeated label."""
    array, labels = expand(term.array, [sizes.get(x, 1) for x in term.labels]), term.labels
    for label in dict.fromkeys(labels):
        while len(axes := [d for d, other in enumerate(labels) if other == label][:2]) == 2:
            array = array.diagonal(0, *axes)
            labels = [*(other for d, other in enumerate(labels) if d not in axes), label]
    return _Term(array, labels)


def _sum_unneeded(term: _Term, needed: set[str]) -> _Term:
    axes = tuple(d for d, label in enumerate(term.labels) if label not in needed)
    return _Term(term.array.sum(axes, term.array.dtype), [x for x in term.labels if x in needed])


def _contract_terms(a: _Term, b: _Term, needed: set[str]) -> _Term:
    a, b = _sum_unneeded(a, {*needed, *b.labels}), _sum_unneeded(b, {*needed, *a.labels})
    batch = [x for x in a.labels if x in b.labels and x in needed]
    summed = [x for x in a.labels if x not in needed]

    def axes(labels: list[str]) -> tuple[list[int], list[int]]:
        return [a.labels.index(x) for x in labels], [b.labels.index(x) for x in labels]

    free = [x for x in a.labels + b.labels if x not in batch + summed]
    return _Term(_contract(a.array, b.array, axes(summed), axes(batch)), batch + free)


EigResult = namedtuple("EigResult", ["eigenvalues", "eigenvectors"])
QRResult = namedtuple("QRResult", ["Q", "R"])
SlogdetResult = namedtuple("SlogdetResult", ["sign", "logabsdet"])
SVDResult = namedtuple("SVDResult", ["U", "S", "Vh"])


def _as_matrices(a: ArrayLike, *, square: bool = False) -> Tensor:
    [x] = promote_inexact(a)
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        kind = "square matrices" if square else "matrices"
        raise InvalidArgumentError(f"expected {kind} in the last two axes, got the shape {x.shape}")
    return x


def _decompose(decompose: Callable[..., Any], a: Tensor, **options: Any) -> list[Tensor]:
    return [Traced(part) for part in decompose(instruction_of(a), **options)]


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
implements("np.linalg.inv")(lambda a: apply(functions.inverse, _require_invertible(a)))
implements("np.linalg.eigvalsh")(lambda a, UPLO="L": np.linalg.eigh(a, UPLO).eigenvalues)
implements("np.linalg.eigvals")(lambda a: np.linalg.eig(a).eigenvalues)
implements("np.linalg.diagonal", gives_views=True)(
    lambda x, *, offset=0: x.diagonal(offset, -2, -1)
)
implements("np.linalg.trace")(lambda x, *, offset=0, dtype=None: x.trace(offset, -2, -1, dtype))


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
