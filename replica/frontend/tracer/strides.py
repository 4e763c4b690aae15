"""NumPy's rules for strides, on which it depends whether a reshape is a view or a copy.

Strides count elements, and are 0 for an axis of length 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from compiler.hlo.shape import row_major_strides
from compiler.hlo.types import Array

Strides: TypeAlias = tuple[int, ...]


def normalized(strides: Sequence[int], shape: Sequence[int]) -> Strides:
    return tuple([stride if length > 1 else 0 for stride, length in zip(strides, shape)])


def row_major(shape: Sequence[int]) -> Strides:
    return normalized(row_major_strides(tuple(shape)), shape)


def of_host_array(array: Array) -> Strides:
    return normalized([stride // array.itemsize for stride in array.strides], array.shape)


def of_new_array(shape: Sequence[int], order: str, operands: Sequence[Strides]) -> Strides:
    """For a copy or an elementwise result. In the order "K", axes lie as the operands' do."""
    axes = list(range(len(shape)))
    if order == "F" or (order == "A" and operands[:1] == [of_new_array(shape, "F", [])]):
        axes.reverse()
    elif order == "K":
        spanning = [x for x in operands if len(x) == len(shape) and sum(map(bool, x)) > 1]
        orders = {tuple(sorted(axes, key=lambda axis: -abs(x[axis]))) for x in spanning}
        axes = list(orders.pop()) if len(orders) == 1 else axes
    dense = row_major([shape[axis] for axis in axes])
    return tuple(dense[axes.index(axis)] for axis in range(len(shape)))


def after_reshape(strides: Strides, shape: Sequence[int], new: Sequence[int]) -> Strides | None:
    """Those of the reshaped view, or None if NumPy would have to copy."""
    if strides == row_major(shape):
        return row_major(new)
    # With copy=False NumPy reads no element, so this array needs no memory behind it.
    unbacked = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), shape, strides)
    try:
        return of_host_array(np.reshape(unbacked, new, copy=False))
    except ValueError:
        return None
