"""Sorting and searching. Every sort is stable, and puts NaN last."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from compiler.errors import InvalidArgumentError
from compiler.numpy_errors import DomainError
from compiler.ops.indexing.ordering import sort_by_keys
from replica.frontend.numpy.creation import positions
from replica.frontend.numpy.indexing import get_clamped
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.checks import require, require_within
from replica.frontend.tracer.operands import as_real, as_traced, promote, resolve_axis
from replica.frontend.tracer.registry import implements
from replica.frontend.tracer.variables import Tensor, instruction_of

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
    ordered: Callable[..., Tensor],
    a: ArrayLike,
    kth: ArrayLike,
    axis: int | None = -1,
    kind: Any = None,
) -> Tensor:
    """Partitions by sorting, as a sorted array is partitioned at every place."""
    (x, axis), places = resolve_axis(a, axis), as_traced(kth)
    if places.dtype.kind not in "iu":
        raise InvalidArgumentError(f"kth must be an integer or integers, got {places.dtype}")
    if length := x.shape[axis]:
        message = f"kth={{}} is outside an axis of length {length}; clip it"
        require_within(places, -length, length, message, DomainError)
    return ordered(x, axis)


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
