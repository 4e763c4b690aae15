"""The caller's own arrays, as the targets of a compiled function's assignments."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from compiler.hlo.types import Array
from replica.frontend.mutations import leaf_number
from replica.frontend.scope import refusal
from replica.frontend.trees import Tree, leaf_name, tree_flatten


def memory_layout(leaves: Sequence[Any]) -> Hashable:
    """What besides shapes decides the effect of an assignment: strides, and repeated arrays."""
    first: dict[int, int] = {}
    return tuple(
        (x.flags.c_contiguous or x.strides, first.setdefault(id(x), number))
        for number, x in enumerate(leaves)
        if isinstance(x, np.ndarray)
    )


def check_writable(
    call: Tree, nodes: Sequence[Any], written: Sequence[int], outer: Sequence[Array]
) -> None:
    """Refuses a call unless each array that it assigns to can be written, and is seen only once.

    `call` is (arguments, keywords), and `outer` are the arrays that the function closes over.
    """
    arrays = [*(x for x in nodes if isinstance(x, np.ndarray)), *outer]
    are_apart = _are_separate_allocations(arrays)
    for number in written:
        if (target := _memory_of(nodes[number])) is None:
            continue
        if not target.flags.writeable:
            raise refusal(
                f"the function assigns to {_name(call, nodes, number)}, which is read-only; pass "
                "a copy, or write x = x + y for x += y"
            )
        others = () if are_apart else [*(x for x in arrays if x is not target), *outer]
        if any(np.shares_memory(target, other) for other in others):
            raise refusal(
                f"the function assigns to {_name(call, nodes, number)}, which shares memory with "
                "another argument or with an array that it closes over; pass the whole array "
                "once and take views of it inside, or pass a copy"
            )


def store_on_host(target: Any, value: Array) -> None:
    if (memory := _memory_of(target)) is not None:
        memory[...] = value


def _memory_of(x: Any) -> Array | None:
    """None for a value that is immutable, as a number or a JAX array is: `+=` makes a new one."""
    if isinstance(x, np.ndarray):
        return x
    if isinstance(x, numbers.Number) or not hasattr(type(x), "__iadd__"):
        return None
    view = np.asarray(x)
    if view.flags.owndata:  # a copy, which an assignment must not go to unseen
        view.flags.writeable = False
    return view


def _are_separate_allocations(arrays: Sequence[Array]) -> bool:
    owners = [x if x.base is None else x.base for x in arrays]
    own_their_data = all(type(x) is np.ndarray and x.base is None for x in owners)
    return own_their_data and len(set(map(id, owners))) == len(owners)


def _name(call: Tree, nodes: Sequence[Any], number: int) -> str:
    leaf, (leaves, arguments) = leaf_number(nodes, number), tree_flatten(call[0])
    if leaf < len(leaves):
        return leaf_name("arguments", arguments, leaf)
    return leaf_name("keywords", tree_flatten(call[1])[1], leaf - len(leaves))
