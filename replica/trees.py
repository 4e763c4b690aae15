"""Nested containers of arrays: tuples, lists, dicts, named tuples and None."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import optree

from replica.frontend.tracer.scope import refusal

Tree: TypeAlias = Any

tree_flatten: Callable[..., tuple[list[Any], optree.PyTreeSpec]] = optree.tree_flatten


def tree_map(function: Callable[..., Any], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` to each array of `tree`, and those at the same place in the `others`."""
    leaves, structure = tree_flatten(tree)
    try:
        columns = [structure.flatten_up_to(other) for other in others]
    except ValueError as error:
        raise refusal(f"tree_map needs containers of the same structure: {error}") from None
    return structure.unflatten(map(function, leaves, *columns))


def tree_leaves(tree: Tree) -> list[Any]:
    """The arrays of a nested container, depth first and with a dict's keys sorted."""
    return optree.tree_leaves(tree)


def leaf_name(root: str, structure: optree.PyTreeSpec, leaf: int) -> str:
    """How the user would write the way to one leaf: `state['w'][0]`."""
    return structure.accessors()[leaf].codify(root)


def sketch(structure: optree.PyTreeSpec) -> str:
    """The containers with a star for each leaf: `(*, [*])`."""
    return str(structure).removeprefix("PyTreeSpec(").removesuffix(")")


# optree sorts a dict's keys, except in a namespace for which this setting is in force.
_INSERTION_ORDER = optree.dict_insertion_ordered(True, namespace=__name__)
_INSERTION_ORDER.__enter__()


def ordered_flatten(tree: Tree) -> tuple[list[Any], optree.PyTreeSpec]:
    """`tree_flatten`, for which dicts differ if their keys come in a different order."""
    return optree.tree_flatten(tree, namespace=__name__)


@functools.lru_cache(maxsize=1024)
def sorted_order(structure: optree.PyTreeSpec) -> list[int] | None:
    """Where in the leaves of `ordered_flatten` those of `tree_flatten` are, unless they agree."""
    numbers = list(range(structure.num_leaves))
    order = tree_leaves(structure.unflatten(numbers))
    return None if order == numbers else order
