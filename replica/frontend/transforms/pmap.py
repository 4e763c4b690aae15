"""Runs a traced function on every replica of a cluster."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import optree

from compiler.hlo.shape import Shape
from compiler.transforms.structured import Tupled
from replica.client.core import ClientCore
from replica.frontend.caching.programs import Programs
from replica.frontend.tracer.registry import Parameters, Result
from replica.frontend.tracer.scope import active_scope, trace_error
from replica.frontend.tracer.tracing import host_arrays, types_of
from replica.frontend.transforms.jit import with_static
from replica.trees import Tree, leaf_name, ordered_flatten, tree_leaves, tree_map


def pmap(
    client: ClientCore, function: Callable[Parameters, Result]
) -> Callable[Parameters, Result]:
    """Implements `Client.pmap`."""
    if not callable(function):
        raise trace_error(f"pmap needs a function, got {function!r}")
    replicas = client.replicas
    # The leaves go as one tuple, so that they need one transfer.
    programs = Programs(lambda computation: client.compile(Tupled(computation)), replicas)

    @functools.wraps(function)
    def mapped(*arguments: Any, **keywords: Any) -> Any:
        if active_scope():
            raise trace_error("pmap cannot be called while tracing; call the function itself")
        signature = _rows(arguments, "arguments", replicas), _rows(keywords, "keywords", replicas)
        given = tree_leaves(call := (arguments, keywords))
        if (version := programs.find(signature, given)) is None:
            first = {id(x): array[0] for x, array in zip(given, host_arrays(given))}
            rows = tree_map(lambda x: first[id(x)], call)
            version = programs.add(signature, given, with_static(function, {}), *rows)
        version.check(call, given)
        arrays = host_arrays(given)
        shards = [(*(x[r, ...] for x in arrays), *version.constants) for r in range(replicas)]
        results = client.execute(version.compiled, [client.transfer_to_replicas(shards)])
        return version.finish(client.transfer_from_replicas(results), call, given)

    return mapped


def _rows(tree: Tree, name: str, replicas: int) -> tuple[optree.PyTreeSpec, tuple[Shape, ...]]:
    """What one replica gets of these arguments."""
    types, structure = types_of(tree, name)
    for number, (shape, _) in enumerate(types):
        if shape.dims[:1] != (replicas,):
            raise trace_error(
                f"pmap: {leaf_name(name, structure, number)} is {shape}, but needs a first "
                f"axis with a row for each of the {replicas} replicas; to give all the same "
                "value, use np.broadcast_to"
            )
    return ordered_flatten(tree)[1], tuple(shape.with_dims(shape.dims[1:]) for shape, _ in types)
