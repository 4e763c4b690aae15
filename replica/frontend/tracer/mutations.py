"""Records how a traced function changes its arguments, to repeat that on the caller's.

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

import optree

from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.operands import asarray
from replica.frontend.tracer.scope import trace_error
from replica.frontend.tracer.variables import (
    Tensor,
    captures_of,
    forget_layout,
    instruction_of,
    is_layout_known,
    is_mutable_array,
    is_scalar,
    is_weak,
    owner_of,
    possible_owners,
    strides_of,
)
from replica.frontend.tracer.views import assign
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
    """The containers and leaves of a tree, depth first."""
    nodes: list[Any] = []
    tree_flatten(tree, is_leaf=nodes.append)
    return nodes


def _replace_contents(container: Any, new: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(new)


def copy_edits(pairs: Sequence[tuple[Any, Any]]) -> None:
    """Given (original, copy) for each node of a tree, gives each container its copy's members."""
    originals = {id(copied): original for original, copied in pairs}
    for original, copied in pairs:
        if isinstance(copied, dict):
            _replace_contents(original, {k: originals.get(id(x), x) for k, x in copied.items()})
        elif isinstance(copied, MUTABLE_CONTAINERS):
            _replace_contents(original, [originals.get(id(x), x) for x in copied])


@dataclass(frozen=True)
class Mutations:
    """The nodes that a call changes. The new values are the written arrays, then any new leaves."""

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
            _replace_contents(nodes[number], new)


def store_traced(target: Any, value: Tensor) -> None:
    """Assigns into an argument of a call within a trace, unless it is an immutable number."""
    if is_mutable_array(target):
        assign(asarray(target), value)


class MutationRecorder:
    """Records what one traced call does to its arguments.

    Args:
        given: The caller's arguments.
        inputs: The function's parameters. `arguments` has them with the strides of `given`.
        merges_repeats: Whether an array that is passed twice becomes one array.
        forced: Nodes to report even if unchanged, so that two branches report the same ones.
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

        def make_argument(own: Tensor, caller: Any) -> Tensor:
            if not is_mutable_array(caller):
                return Traced(instruction_of(own), is_weak=is_weak(own))
            x = Traced(instruction_of(own), is_weak=is_weak(own), strides=strides_of(caller))
            if not is_layout_known(caller):
                forget_layout(x)
            return made.setdefault(id(caller), x) if merges_repeats else x

        self.arguments: tuple[Tree, ...] = tree_map(make_argument, inputs, given)
        self.nodes = nodes_of(self.arguments)
        self._before = [_snapshot(node) for node in self.nodes]

    def finish(self) -> tuple[Mutations, list[Any]]:
        """Returns what the call has changed, and the new values."""
        states = enumerate(zip(self._before, map(_snapshot, self.nodes)))
        differing = {n for n, (a, b) in states if not _are_identical(a, b)}
        changed = sorted(differing.union(self._forced or ()))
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
        """Refuses writes to an array that has another name, under which they would not be seen."""
        given = nodes_of(self._given)
        owners = Counter(id(y) for x in given if isinstance(x, Traced) for y in possible_owners(x))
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
    """Converts the numbers of some of a tree's nodes to their numbers among its leaves."""
    before = [*itertools.accumulate(map(optree.tree_is_leaf, nodes_of(tree)), initial=0)]
    return [before[number] for number in nodes]


def _captures(x: Any) -> int:
    return captures_of(x) if isinstance(x, Traced) else 0


def _snapshot(node: Any) -> Sequence[Any]:
    if isinstance(node, Traced):
        return [instruction_of(node)]
    if isinstance(node, dict):
        return [*node, *node.values()]
    return list(node) if isinstance(node, MUTABLE_CONTAINERS) else ()


def _are_identical(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
