"""What a traced function does to its arguments, recorded so that it can be done to the caller's.

A function may assign into its arrays, and edit its lists and dicts. The new values leave the
computation as extra results. A *node* is an array or a container in the arguments, and goes by its
number in depth-first order.
"""

from __future__ import annotations

import copy
import itertools
import operator
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import optree

from replica.frontend.tracer.array import Tensor, Traced
from replica.frontend.tracer.operands import asarray
from replica.frontend.tracer.scope import trace_error
from replica.frontend.tracer.strides import Strides, of_host_array
from replica.frontend.tracer.variables import (
    assign,
    captures_of,
    instruction_of,
    is_scalar,
    is_weak,
    owner_of,
    strides_of,
)
from replica.trees import (
    Tree,
    TreeDef,
    leaf_name,
    tree_flatten,
    tree_map,
    tree_structure,
    tree_unflatten,
)

MUTABLE_CONTAINERS = dict, list, deque


def nodes_of(tree: Tree) -> list[Any]:
    nodes: list[Any] = []
    optree.tree_leaves(tree, is_leaf=nodes.append)  # type: ignore[arg-type]
    return nodes


def replace_contents(container: Any, new: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(new)


def copy_edits(pairs: Sequence[tuple[Any, Any]]) -> None:
    """Given (original, copy) for each node of a tree, gives each container its copy's members."""
    originals = {id(copied): original for original, copied in pairs}
    for original, copied in pairs:
        if isinstance(copied, dict):
            replace_contents(original, {k: originals.get(id(x), x) for k, x in copied.items()})
        elif isinstance(copied, MUTABLE_CONTAINERS):
            replace_contents(original, [originals.get(id(x), x) for x in copied])


@dataclass(frozen=True)
class Mutations:
    """Which nodes were changed. Its values are the written arrays, then the containers' leaves."""

    written: tuple[int, ...] = ()  # arrays
    edited: tuple[int, ...] = ()  # containers
    contents: TreeDef = field(default_factory=lambda: tree_flatten([])[1])
    sources: tuple[int | None, ...] = ()  # for each leaf of `contents`, the node that it is, if any

    def __bool__(self) -> bool:
        return bool(self.written or self.edited)

    def apply(
        self, nodes: Sequence[Any], values: Iterable[Any], store: Callable[[Any, Any], None]
    ) -> None:
        """Changes the caller's nodes. `store(array, value)` assigns into one."""
        values = iter(values)
        for number in self.written:
            store(nodes[number], next(values))
        leaves = [next(values) if source is None else nodes[source] for source in self.sources]
        contents = tree_unflatten(self.contents, leaves)
        for number, new in zip(self.edited, contents):
            replace_contents(nodes[number], new)


def store_traced(target: Tensor, value: Tensor) -> None:
    """The `store` for a call within a trace. A number is immutable, so it stays as it is."""
    if is_array(target):
        assign(asarray(target), value)


def is_array(x: Any) -> bool:
    return not is_scalar(x) if isinstance(x, Traced) else isinstance(x, np.ndarray)


class MutationRecorder:
    """Records what one traced call does to its arguments.

    `given` are the caller's arguments, and `inputs` the function's own, which stand for them and
    take on their strides. With `merges_repeats`, an array that is passed twice is one array.
    Branches that are `forced` to report the same nodes have equal mutations, provided that their
    containers end with the same structure.
    """

    def __init__(
        self,
        given: Tree,
        inputs: Tree,
        *,
        merges_repeats: bool = False,
        forced: Collection[int] | None = None,
    ) -> None:
        self._given, self._forced = given, forced
        self._captures = [_captures(x) for x in nodes_of(given)]
        made: dict[int, Traced] = {}

        def like(own: Traced, caller: Any) -> Traced:
            x = Traced(instruction_of(own), is_weak=is_weak(own), strides=_strides(caller))
            return made.setdefault(id(caller), x) if merges_repeats and is_array(caller) else x

        self.arguments: tuple[Tree, ...] = tree_map(like, inputs, given)
        self.nodes = nodes_of(self.arguments)
        self._before = [_state_of(node) for node in self.nodes]

    def changed(self) -> set[int]:
        """The nodes that differ from what they were at the start."""
        states = zip(self._before, map(_state_of, self.nodes))
        return {n for n, (a, b) in enumerate(states) if not _are_identical(a, b)}

    def mutations(self) -> tuple[Mutations, list[Any]]:
        """The changes so far, and their values."""
        changed = sorted(self.changed().union(self._forced or ()))
        written = [n for n in changed if isinstance(self.nodes[n], Traced)]
        edited = [n for n in changed if not isinstance(self.nodes[n], Traced)]
        self._refuse_aliases(written)
        numbers = {id(node): n for n, node in enumerate(self.nodes) if node is not None}
        if self._forced is not None:
            numbers = {
                key: n for key, n in numbers.items() if not isinstance(self.nodes[n], Traced)
            }
        copies: Tree = [copy.copy(self.nodes[n]) for n in edited]
        leaves, contents = tree_flatten(copies, is_leaf=lambda x: id(x) in numbers)
        sources = tuple(numbers.get(id(leaf)) for leaf in leaves)
        values = [self.nodes[n] for n in written]
        values += [leaf for leaf, source in zip(leaves, sources) if source is None]
        return Mutations(tuple(written), tuple(edited), contents, sources), values

    def _refuse_aliases(self, written: Sequence[int]) -> None:
        """The function would not see its own writes under an array's other name."""
        given = nodes_of(self._given)
        owners = Counter(id(owner_of(x)) for x in given if isinstance(x, Traced))
        for number in written:
            if not isinstance(x := given[number], Traced) or is_scalar(x):
                continue
            if owners[id(owner_of(x))] > 1 or _captures(x) != self._captures[number]:
                structure = tree_structure(self._given)
                name = leaf_name("arguments", structure, *leaf_numbers(self._given, [number]))
                raise trace_error(
                    f"the function assigns to {name}, which shares memory with another argument "
                    "or with an array that it closes over; pass a .copy() of it"
                )


def leaf_numbers(tree: Tree, nodes: Iterable[int]) -> list[int]:
    """Which of the tree's leaves these nodes are."""
    before = [*itertools.accumulate(map(optree.tree_is_leaf, nodes_of(tree)), initial=0)]
    return [before[number] for number in nodes]


def _strides(x: Any) -> Strides | None:
    if not is_array(x):
        return None
    return strides_of(x) if isinstance(x, Traced) else of_host_array(x)


def _captures(x: Any) -> int:
    return captures_of(x) if isinstance(x, Traced) else 0


def _state_of(node: Any) -> Sequence[Any]:
    if isinstance(node, Traced):
        return [instruction_of(node)]
    if isinstance(node, dict):
        return [*node, *node.values()]
    return list(node) if isinstance(node, MUTABLE_CONTAINERS) else ()


def _are_identical(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
