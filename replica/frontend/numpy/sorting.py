"""Sorting, searching and quantiles. Every sort is stable, and puts NaN last."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from compiler.errors import InvalidArgumentError, UnimplementedError
from compiler.numpy_errors import DomainError, OutOfRangeError
from compiler.ops.indexing.ordering import sort_by_keys
from replica.frontend.numpy.creation import positions
from replica.frontend.numpy.indexing import get_clamped
from replica.frontend.numpy.reductions import merge_axes
from replica.frontend.numpy.shapes import Axes, axes_of, resolve_axis
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.checks import require, require_within
from replica.frontend.tracer.operands import as_traced, expand
from replica.frontend.tracer.overrides import implements
from replica.frontend.tracer.promotion import as_real, promote, promote_inexact, widen
from replica.frontend.tracer.storage import Tensor, instruction_of, is_weak

MAX_LINEAR_SEARCH = 32  # up to this length it beats a binary search


@implements("np.sort")
def sort(a: ArrayLike, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    np.sort([], kind=kind, stable=stable)  # for its check of the two
    x, axis = resolve_axis(a, axis)
    return Traced(sort_by_keys([instruction_of(x)], axis)[0])


@implements("np.argsort")
def argsort(a: ArrayLike, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    np.sort([], kind=kind, stable=stable)
    x, axis = resolve_axis(a, axis)
    return lexsort([x], axis)


def _partition(
    order: Callable[..., Tensor], a: Tensor, kth: ArrayLike, axis: int | None = -1, kind: Any = None
) -> Tensor:
    """Partitions by sorting, as a sorted array is partitioned at every place."""
    (x, axis), places = resolve_axis(a, axis), as_traced(kth)
    if places.dtype.kind not in "iu":
        raise InvalidArgumentError(f"kth must be an integer or integers, got {places.dtype}")
    if length := x.shape[axis]:
        message = f"kth={{}} is outside an axis of length {length}; clip it"
        require_within(places, -length, length, message, DomainError)
    return order(x, axis)


implements("np.partition")(functools.partial(_partition, sort))
implements("np.argpartition")(functools.partial(_partition, argsort))


@implements("np.lexsort")
def lexsort(keys: Any, axis: int = -1) -> Tensor:
    columns = [as_traced(key) for key in keys][::-1]
    first, axis = resolve_axis(columns[0], axis)
    operands = [instruction_of(x) for x in (*columns, positions(first.shape, axis))]
    return Traced(sort_by_keys(operands, axis, keys=len(columns))[-1]).astype(np.intp)


@implements("np.searchsorted")
def searchsorted(
    a: ArrayLike, v: ArrayLike, side: str = "left", sorter: Tensor | None = None
) -> Tensor:
    table, values = promote(as_traced(a), as_traced(v))
    if table.ndim != 1 or side not in ("left", "right"):
        raise InvalidArgumentError(
            f"expected a vector and the side 'left' or 'right', got {table.shape} and {side!r}"
        )
    if sorter is not None and np.shape(sorter) != table.shape:
        raise InvalidArgumentError(f"the sorter must be {table.shape}, got {np.shape(sorter)}")
    table = table if sorter is None else table[sorter]

    def is_passed(entry: Tensor, value: Tensor) -> Tensor:
        return _precedes(entry, value) if side == "left" else ~_precedes(value, entry)

    if len(table) <= MAX_LINEAR_SEARCH:
        return is_passed(table.reshape(-1, *[1] * values.ndim), values).sum(0)
    passed = np.zeros_like(values, np.intp)
    for bit in reversed(range(len(table).bit_length())):
        further = passed + (1 << bit)
        is_inside, entry = further <= len(table), get_clamped(table, further - 1)
        passed = np.where(is_inside & is_passed(entry, values), further, passed)
    return passed


def _precedes(x: Tensor, y: Tensor) -> Tensor:
    """Whether `x` sorts before `y`. A complex number with NaN in its real part comes last."""
    if x.dtype.kind != "c":
        return (x < y) | np.isnan(y) & ~np.isnan(x)
    result: Any = np.False_
    for key in np.imag, np.real, lambda z: np.isnan(z.imag), lambda z: np.isnan(z.real):
        result = _precedes(key(x), key(y)) | ~_precedes(key(y), key(x)) & result
    return result


@implements("np.digitize")
def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Tensor:
    x, edges = as_real("values", x), as_real("bins", bins)
    side = "left" if right else "right"
    if not len(edges):
        return np.zeros_like(as_traced(x), np.intp)
    falling = len(edges) - searchsorted(edges[::-1], x, side)
    rises, falls = ~_precedes(edges[1:], edges[:-1]).any(), ~_precedes(edges[:-1], edges[1:]).any()
    require(rises | falls, DomainError, "the bins must rise or fall throughout; sort them")
    return np.where(rises, searchsorted(edges, x, side), falling)


@implements("np.isin")
def isin(
    element: ArrayLike, test_elements: ArrayLike, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    values, table = as_traced(element), as_traced(test_elements).ravel()
    kinds = values.dtype.kind + table.dtype.kind
    if kinds in ("iu", "ui") and np.result_type(values, table).kind == "f":
        # No type holds both. Equal numbers have the same 64 bits, of which the first is 0.
        bits = values.astype(np.int64)
        return (isin(bits, table.astype(np.int64)) & (bits >= 0)) != bool(invert)
    values, table = promote(values, table)
    if len(table) <= MAX_LINEAR_SEARCH:
        found = (table.reshape(-1, *[1] * values.ndim) == values).any(0)
    else:
        table = sort(table)
        found = get_clamped(table, searchsorted(table, values)) == values
    return ~found if invert else found


# From a fraction q and a count n to the place to read among n sorted elements.
_Method: TypeAlias = Callable[[Tensor, Any], Tensor]


def _plotting_position(alpha: float, beta: float) -> _Method:
    """Hyndman and Fan's family of continuous definitions."""
    return lambda q, n: n * q + (alpha + q * (1 - alpha - beta)) - 1


def _midpoint(place: Tensor) -> Tensor:
    return (np.floor(place) + np.ceil(place)) / 2


# These give whole numbers.
_DISCRETE_METHODS: dict[str, _Method] = {
    "lower": lambda q, n: np.floor(q * (n - 1)),
    "higher": lambda q, n: np.ceil(q * (n - 1)),
    "nearest": lambda q, n: np.rint(q * (n - 1)),
    "inverted_cdf": lambda q, n: np.ceil(n * q - 1),
    "closest_observation": lambda q, n: np.rint(n * q) - 1,  # ties go to the even, counted from 1
}
_METHODS: dict[str, _Method] = {
    "linear": lambda q, n: q * (n - 1),
    "midpoint": lambda q, n: _midpoint(q * (n - 1)),
    "averaged_inverted_cdf": lambda q, n: (np.ceil(n * q - 1) + np.floor(n * q)) / 2,
    "interpolated_inverted_cdf": _plotting_position(0, 1),
    "hazen": _plotting_position(1 / 2, 1 / 2),
    "weibull": _plotting_position(0, 0),
    "median_unbiased": _plotting_position(1 / 3, 1 / 3),
    "normal_unbiased": _plotting_position(3 / 8, 3 / 8),
    **_DISCRETE_METHODS,
}


def _find_neighbours(
    a: Tensor, q: Tensor | float, axis: Axes, method: str, keepdims: bool, skip_nan: bool
) -> list[Tensor]:
    """The elements below and above each quantile, and the weight of the one above."""
    axes = axes_of(a, axis)
    rows = np.sort(merge_axes(a, axes), axis=0)
    if not len(rows):
        rows = np.full_like(promote_inexact(rows)[0], np.nan, shape=(1, *rows.shape[1:]))
    last = np.maximum((~np.isnan(rows)).sum(0) - 1, 0) if skip_nan else len(rows) - 1
    fractions = np.reshape(q, (-1, *[1] * (rows.ndim - 1)))
    place = np.clip(_METHODS[method](fractions, last + 1), 0, last)
    low, high = (np.take_along_axis(rows, f(place).astype(int), 0) for f in (np.floor, np.ceil))
    if not skip_nan:
        low, high = (np.where(np.isnan(rows[-1]), rows[-1], x) for x in (low, high))
    kept = [1 if d in axes else n for d, n in enumerate(a.shape) if keepdims or d not in axes]
    weight = expand(place - np.floor(place), low.shape)
    return [x.reshape((*np.shape(q), *kept)) for x in (low, high, weight)]


def _define_quantile(name: str, whole: int, skip_nan: bool) -> None:
    @implements(f"np.{name}", order="?" if skip_nan else "")
    def quantile(
        a: Tensor, q: Tensor, axis: Axes = None, *, method: str = "linear", keepdims: bool = False
    ) -> Tensor:
        if method not in _METHODS:
            raise UnimplementedError(f"the method must be in {[*_METHODS]}, got {method!r}")
        x = as_traced(a)
        example: Tensor | float = q
        if isinstance(q, Traced):
            example = 0.0 if is_weak(q) else np.zeros(q.shape, q.dtype)
        dtype = getattr(np, name)(np.ones(2, x.dtype), example, method=method).dtype
        fractions = q.astype(np.float64) if isinstance(q, Traced) else np.asarray(q, np.float64)
        message = f"q must be in [0, {whole}]; clip it"
        require((fractions >= 0) & (fractions <= whole), DomainError, message)
        if not skip_nan and 0 in (x.shape[d] for d in axes_of(x, axis)):
            raise OutOfRangeError(f"an empty axis has no {name}, and the shape is {x.shape}")
        low, high, weight = _find_neighbours(x, fractions / whole, axis, method, keepdims, skip_nan)
        if method in _DISCRETE_METHODS:
            return low
        low, high = map(widen, promote_inexact(low, high))
        gap, weight = high - low, widen(weight.astype(dtype))
        between = np.where(weight < 0.5, low + gap * weight, high - gap * (1 - weight))
        return np.where(np.isinf(low) & (low == high), low, between).astype(dtype)


_define_quantile("quantile", 1, skip_nan=False)
_define_quantile("percentile", 100, skip_nan=False)
_define_quantile("nanquantile", 1, skip_nan=True)
_define_quantile("nanpercentile", 100, skip_nan=True)


def _median(skip_nan: bool, a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    low, high = promote_inexact(*_find_neighbours(a, 0.5, axis, "linear", keepdims, skip_nan)[:2])
    middle = (widen(low) + widen(high)) / 2  # the sum of two half floats may overflow
    return np.where(np.isinf(middle) & (low == high), low, middle.astype(low.dtype))


implements("np.median")(functools.partial(_median, False))
implements("np.nanmedian")(functools.partial(_median, True))
