"""NumPy's rules for strides, which decide whether a reshape is a view or a copy.

Strides count elements, and are 0 for an axis of length 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from compiler.hlo.shape import row_major_strides
from compiler.hlo.types import Array

Strides: TypeAlias = tuple[int, ...]
# The axes longer than 1, counted from the end, by falling stride. None if that is not known.
AxisOrder: TypeAlias = tuple[int, ...] | None


def normalize(strides: Sequence[int], shape: Sequence[int]) -> Strides:
    return tuple([stride if length > 1 else 0 for stride, length in zip(strides, shape)])


def row_major(shape: Sequence[int]) -> Strides:
    return normalize(row_major_strides(tuple(shape)), shape)


def host_strides(array: Array) -> Strides:
    return normalize([stride // array.itemsize for stride in array.strides], array.shape)


def axis_order(strides: Strides, shape: Sequence[int]) -> AxisOrder:
    """The order of an array's axes in memory. A broadcast or overlapping view has none."""
    axes = {abs(strides[axis]): axis for axis in _long_axes(shape)}
    if 0 in axes or len(axes) < len(_long_axes(shape)):
        return None
    return tuple(axes[stride] for stride in sorted(axes, reverse=True))


def result_strides(shape: Sequence[int], order: str, operands: set[AxisOrder]) -> Strides | None:
    """The strides that NumPy gives a new array, or None where they depend on its internals.

    Every function keeps row-major operands row-major, unless its `order` is "F" or "?". In the
    order "K" of copies and ufuncs, row-major wins a conflict, and a shared order is kept.
    """
    axes = _long_axes(shape)
    if order == "F":
        axes = axes[::-1]
    elif order == "?":
        return None
    elif order != "C" and not all(x is not None and x == tuple(sorted(x)) for x in operands):
        shared = axes if axes in operands else next(iter(operands)) if len(operands) == 1 else None
        if order != "K" or shared is None or tuple(sorted(shared)) != axes:
            return None
        axes = shared
    dense = dict(zip(axes, row_major_strides(tuple(shape[axis] for axis in axes))))
    return tuple(dense.get(axis, 0) for axis in range(-len(shape), 0))


def _long_axes(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis in range(-len(shape), 0) if shape[axis] > 1)


def reshape_strides(strides: Strides, shape: Sequence[int], new: Sequence[int]) -> Strides | None:
    """The strides of a reshaped view, or None if NumPy would have to copy."""
    if strides == row_major(shape):
        return row_major(new)
    # With copy=False NumPy reads no element, so this array needs no memory behind it.
    unbacked = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), shape, strides)
    try:
        return host_strides(np.reshape(unbacked, new, copy=False))
    except ValueError:
        return None
