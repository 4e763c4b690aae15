"""Sorting and searching. Every sort is stable, and puts NaN last."""

from __future__ import annotations

from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.ops.sort import sorted_by
from replica.frontend.array import Tensor, Traced
from replica.frontend.functions.creation import positions
from replica.frontend.operands import along_one, promoted, traced
from replica.frontend.registry import implements
from replica.frontend.variables import instruction_of

MAX_COMPARED = 32  # up to this length, comparing with every element beats a binary search


@implements("np.sort")
def sort(a: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    x, axis = along_one(a, axis)
    return Traced(sorted_by([instruction_of(x)], axis)[0])


@implements("np.argsort")
def argsort(a: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    x, axis = along_one(a, axis)
    return lexsort([x], axis)


implements("np.partition")(lambda a, kth, axis=-1, kind=None: sort(a, axis))
implements("np.argpartition")(lambda a, kth, axis=-1, kind=None: argsort(a, axis))


@implements("np.lexsort")
def lexsort(keys: Any, axis: int = -1) -> Tensor:
    columns = [traced(key) for key in keys][::-1]
    first, axis = along_one(columns[0], axis)
    operands = [instruction_of(x) for x in (*columns, positions(first.shape, axis))]
    return Traced(sorted_by(operands, axis, keys=len(columns))[-1]).astype(np.intp)


@implements("np.searchsorted")
def searchsorted(a: Tensor, v: Tensor, side: str = "left", sorter: Tensor = None) -> Tensor:
    table, values = promoted(traced(a), traced(v))
    if table.ndim != 1 or side not in ("left", "right"):
        raise InvalidArgumentError(
            f"expected a vector and the side 'left' or 'right', got {table.shape} and {side!r}"
        )
    table = table if sorter is None else table[sorter]

    def is_passed(entry: Tensor, value: Tensor) -> Tensor:
        return _precedes(entry, value) if side == "left" else ~_precedes(value, entry)

    if len(table) <= MAX_COMPARED:
        return is_passed(table.reshape(-1, *[1] * values.ndim), values).sum(0)
    passed = np.zeros_like(values, np.intp)
    for bit in reversed(range(len(table).bit_length())):
        further = passed + (1 << bit)
        passed = np.where(
            (further <= len(table)) & is_passed(table.at[further - 1].get(), values),
            further,
            passed,
        )
    return passed


def _precedes(x: Tensor, y: Tensor) -> Tensor:
    return (x < y) | np.isnan(y) & ~np.isnan(x)


@implements("np.digitize")
def digitize(x: Tensor, bins: Tensor, right: bool = False) -> Tensor:
    edges, side = traced(bins), "left" if right else "right"
    if not len(edges):
        return np.zeros_like(traced(x), np.intp)
    falling = len(edges) - searchsorted(edges[::-1], x, side)
    return np.where(edges[0] <= edges[-1], searchsorted(edges, x, side), falling)


@implements("np.isin")
def isin(
    element: Tensor, test_elements: Tensor, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    values, table = promoted(traced(element), traced(test_elements).ravel())
    if len(table) <= MAX_COMPARED:
        found = (table.reshape(-1, *[1] * values.ndim) == values).any(0)
    else:
        table = sort(table)
        found = table.at[searchsorted(table, values)].get() == values
    return ~found if invert else found
