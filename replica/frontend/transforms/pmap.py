"""`Client.pmap`: runs a NumPy function on every replica, each with one row of the arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import optree

from compiler.hlo.shape import Shape
from compiler.spmd.sharding import Sharding
from replica.client.core import ClientCore
from replica.dispatch.on_cluster import ClusterFunction
from replica.frontend.tracer.registry import Parameters, Result
from replica.frontend.tracer.scope import active_scope, trace_error
from replica.frontend.tracer.tracing import Outputs, host_arrays, types_of
from replica.frontend.transforms.guarded_cache import GuardedCache
from replica.frontend.transforms.jit import bind_static
from replica.trees import Tree, leaf_name, ordered_flatten, tree_leaves, tree_map


def pmap(
    client: ClientCore, function: Callable[Parameters, Result]
) -> Callable[Parameters, Result]:
    """Implements `Client.pmap`."""
    if not callable(function):
        raise trace_error(f"pmap needs a function, got {function!r}")
    replicas, compile = client.replicas, functools.partial(ClusterFunction[Outputs], client=client)
    versions = GuardedCache(compile, Sharding.stacked(0, replicas))

    @functools.wraps(function)
    def mapped(*arguments: Any, **keywords: Any) -> Any:
        if active_scope():
            raise trace_error("pmap cannot be called while tracing; call the function itself")
        signature = (
            _row_types(arguments, "arguments", replicas),
            _row_types(keywords, "keywords", replicas),
        )
        given = tree_leaves(call := (arguments, keywords))
        arrays = host_arrays(given)
        if (version := versions.find(signature, given)) is None:
            first = {id(x): array[0] for x, array in zip(given, arrays)}
            rows = tree_map(lambda x: first[id(x)], call)
            version = versions.add(signature, given, bind_static(function, {}), *rows)
        return version.run(call, given, arrays)

    return mapped


def _row_types(tree: Tree, name: str, replicas: int) -> tuple[optree.PyTreeSpec, tuple[Shape, ...]]:
    """The structure of some arguments, and the shape of one replica's row of each leaf."""
    types, structure = types_of(tree, name)
    for number, (shape, _) in enumerate(types):
        if shape.dims[:1] != (replicas,):
            raise trace_error(
                f"pmap: {leaf_name(name, structure, number)} is {shape}, but needs a first "
                f"axis with a row for each of the {replicas} replicas; to give all the same "
                "value, use np.broadcast_to"
            )
    return ordered_flatten(tree)[1], tuple(shape.with_dims(shape.dims[1:]) for shape, _ in types)
