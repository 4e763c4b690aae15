"""Infeed and outfeed: a traced function's queues from and to the host.

The host sees nested tuples: a list is a tuple, and a dict the tuple of its values by sorted key.
"""

from __future__ import annotations

from typing import Any

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.values import unflatten
from compiler.ops.communication import transfers as ops
from compiler.ops.structure import after_all, members, unflatten_tuple
from replica.frontend.tracer.overrides import api_call
from replica.frontend.tracer.scope import current_scope
from replica.frontend.tracer.tracing import instructions_of, unpack_arrays
from replica.trees import Tree, TreeDef, tree_flatten, tree_structure


@api_call
def infeed(shapes: Tree) -> Any:
    """Takes the next value from this replica's infeed queue, waiting for it if need be.

    Args:
        shapes: The value's `Shape`, or a tree of them, whose structure the result has.
    """
    scope = current_scope("infeed")
    leaves, structure = tree_flatten(shapes)
    if not all(isinstance(leaf, Shape) for leaf in leaves):
        raise InvalidArgumentError(
            f"expected replica.Shape(dtype, dims) for each array, got {shapes!r}"
        )
    expected = Shape.tuple_of(_as_tuples(structure, leaves), Shape.token())
    data, scope.token = members(ops.infeed(scope.token or after_all(), shape=expected))
    scope.record([scope.token])
    arrays = iter(unpack_arrays(data))
    return structure.unflatten(unflatten(leaf, arrays) for leaf in leaves)


@api_call
def outfeed(tree: Tree) -> None:
    """Appends an array, or a tree of arrays, to this replica's outfeed queue."""
    scope, leaves = current_scope("outfeed"), instructions_of(tree)
    shape = _as_tuples(tree_structure(tree), [x.shape for x in leaves])
    scope.token = ops.outfeed(unflatten_tuple(shape, leaves), scope.token or after_all())
    scope.record([scope.token])


def _as_tuples(structure: TreeDef, leaves: list[Shape]) -> Shape:
    def join(kind: Any, metadata: Any, children: tuple[Shape, ...]) -> Shape:
        return Shape.tuple_of(*children)

    shape: Shape = structure.walk(leaves, join)
    return shape
