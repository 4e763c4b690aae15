"""Runs a traced function on every replica of a cluster."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import optree

from compiler.autodiff.structured import Tupled
from compiler.hlo.shape import Shape
from replica.frontend.jit import with_static
from replica.frontend.registry import Parameters, Result
from replica.frontend.scope import active_scope, refusal
from replica.frontend.specializations import Specializations
from replica.frontend.tracing import host_arrays, trace, types_of
from replica.frontend.trees import Tree, leaf_name, tree_leaves

if TYPE_CHECKING:
    from replica.client.core import Client
    from replica.client.executable import Executable


def pmap(client: Client, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """`function` run on all replicas at once: replica r takes and gives row r of every array.

    It is compiled once for each set of argument shapes.
    """
    if not callable(function):
        raise refusal(f"pmap needs a function, got {function!r}")
    executables: Specializations[tuple[Executable, optree.PyTreeSpec]] = Specializations()

    @functools.wraps(function)
    def mapped(*arguments: Any, **keywords: Any) -> Tree:
        if active_scope():
            raise refusal("pmap cannot be called while tracing; call the function itself")
        replicas = client.replicas
        given = _rows(arguments, "arguments", replicas), _rows(keywords, "keywords", replicas)
        found = executables.get(given)
        if found is None:
            rows = [structure.unflatten(shapes) for structure, shapes in given]
            result = trace(with_static(function, {}), *rows, replicas=replicas)
            executable = client.compile(Tupled(result.computation))  # one transfer for all leaves
            found = executables.add(given, (executable, result.structure))
        arrays = host_arrays(tree_leaves((arguments, keywords)))
        shards = [tuple(x[r, ...] for x in arrays) for r in range(replicas)]
        results = client.execute(found[0], [client.transfer_to_replicas(shards)])
        return found[1].unflatten(client.transfer_from_replicas(results))

    return mapped


def _rows(tree: Tree, name: str, replicas: int) -> tuple[optree.PyTreeSpec, tuple[Shape, ...]]:
    """What one replica gets of these arguments."""
    types, structure = types_of(tree, name)
    for number, (shape, _) in enumerate(types):
        if shape.dims[:1] != (replicas,):
            raise refusal(
                f"pmap: {leaf_name(name, structure, number)} is {shape}, but needs a first "
                f"axis with a row for each of the {replicas} replicas; to give all the same "
                "value, use np.broadcast_to"
            )
    return structure, tuple(shape.with_dims(shape.dims[1:]) for shape, _ in types)
