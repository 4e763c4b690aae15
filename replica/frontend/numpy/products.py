"""Sums of products. Each becomes one `dot` for each pair of operands."""

from __future__ import annotations

import functools
import string
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from compiler.errors import InvalidArgumentError
from compiler.ops.dot import dot as dot_op
from replica.frontend.tracer.operands import apply, as_traced, axes_of, expand, promote, widen
from replica.frontend.tracer.overrides import implements
from replica.frontend.tracer.storage import Tensor, forget_layout, strides_of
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
    arrays = (
        promote(*map(as_traced, given))
        if dtype is None
        else [_cast_safely(x, dtype) for x in given]
    )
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
    forget_layout(result := as_traced(result, arrays[0].dtype).copy())
    return result


def _permute_labels(term: _Term, output: Sequence[str]) -> Tensor:
    """An `einsum` with nothing to sum, which gives a writable view, even of a diagonal."""

    def read(x: Tensor) -> Tensor:
        array, labels = _take_diagonals(_Term(x, term.labels), dict(zip(term.labels, x.shape)))
        return array.transpose([labels.index(label) for label in output])

    axes = list(zip(term.labels, strides_of(term.array)))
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
