"""Copies a compiled function's assignments into the caller's arrays, where that is safe."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from compiler.hlo.types import Array
from replica.frontend.tracer.scope import trace_error
from replica.trees import leaf_name, tree_flatten

_MAX_PAIRWISE = 16  # among more arrays, only those whose address ranges meet are compared


def memory_layout(leaves: Sequence[Any]) -> object:
    """The arrays' strides and which are the same, on which an assignment's effect depends."""
    first: dict[int, int] = {}
    return [
        (x.strides, first.setdefault(id(x), len(first)))
        for x in leaves
        if isinstance(x, np.ndarray)
    ]


def check_writable(
    call: Any, leaves: Sequence[Any], written: Iterable[int], outer: Sequence[Array]
) -> None:
    """Refuses a call that assigns to a leaf which is read-only or overlaps another array.

    `call` is (arguments, keywords), and `outer` are the arrays that the function closes over.
    """
    is_shared = _overlap_test(leaves, outer)
    for number in written:
        if (target := _memory_of(leaves[number])) is None:
            continue
        if not target.flags.writeable:
            raise trace_error(
                f"the function assigns to {_argument_name(call, number)}, which is read-only; pass "
                "a copy, or write x = x + y for x += y"
            )
        if is_shared and is_shared(target):
            raise trace_error(
                f"the function assigns to {_argument_name(call, number)}, which shares memory with "
                "another argument or with an array that it closes over; pass the whole array "
                "once and take views of it inside, or pass a copy"
            )


def store_on_host(target: Any, value: Array) -> None:
    if (memory := _memory_of(target)) is not None:
        memory[...] = value


def _memory_of(x: Any) -> Array | None:
    """A NumPy view of an argument, or None if it is immutable, as numbers and JAX's arrays are."""
    if isinstance(x, np.ndarray):
        return x
    if isinstance(x, numbers.Number) or not hasattr(type(x), "__iadd__"):
        return None
    view = np.asarray(x)
    if view.flags.owndata:  # it is a copy, in which an assignment would be lost
        view.flags.writeable = False
    return view


def _overlap_test(leaves: Sequence[Any], outer: Sequence[Array]) -> Callable[[Array], bool] | None:
    """Makes a test of whether an argument overlaps another array, unless none can."""
    arrays = [x for x in leaves if isinstance(x, np.ndarray)]
    count = len(arrays)
    arrays += outer
    if _are_separate_allocations(arrays):
        return None
    bounds = np.array([*map(byte_bounds, arrays)]) if len(arrays) > _MAX_PAIRWISE else None

    def is_shared(target: Array) -> bool:
        near: Iterable[int] = range(len(arrays))
        if bounds is not None:
            low, high = byte_bounds(target)
            near = np.flatnonzero((bounds[:, 0] < high) & (low < bounds[:, 1]))
        for n in near:
            if (arrays[n] is not target or n >= count) and np.shares_memory(target, arrays[n]):
                return True
        return False

    return is_shared


def _are_separate_allocations(arrays: Sequence[Array]) -> bool:
    owners = set()
    for x in arrays:
        owner = x if x.base is None else x.base
        if type(owner) is not np.ndarray or owner.base is not None:
            return False
        owners.add(id(owner))
    return len(owners) == len(arrays)


def _argument_name(call: Any, leaf: int) -> str:
    leaves, arguments = tree_flatten(call[0])
    if leaf < len(leaves):
        return leaf_name("arguments", arguments, leaf)
    return leaf_name("keywords", tree_flatten(call[1])[1], leaf - len(leaves))
