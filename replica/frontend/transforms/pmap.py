"""`Client.pmap`: runs a NumPy function on every replica, each with one row of the arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.hlo.values import as_host_value
from compiler.spmd.sharding import Sharding
from replica.client.core import ClientCore
from replica.dispatch.on_cluster import ClusterFunction
from replica.frontend.tracer.overrides import Parameters, Result
from replica.frontend.tracer.scope import active_scope, trace_error
from replica.frontend.tracer.tracing import types_of
from replica.frontend.transforms.jit import READY_DTYPES, GuardedCache, bind_static
from replica.trees import Tree, TreeDef, leaf_name, ordered_flatten, tree_leaves, tree_map


def pmap(
    client: ClientCore, function: Callable[Parameters, Result]
) -> Callable[Parameters, Result]:
    """Implements `Client.pmap`."""
    if not callable(function):
        raise trace_error(f"pmap needs a function, got {function!r}")
    replicas, compile = client.replicas, functools.partial(ClusterFunction[TreeDef], client=client)
    versions = GuardedCache(compile, Sharding.stacked(0, replicas))

    @functools.wraps(function)
    def mapped(*arguments: Any, **keywords: Any) -> Any:
        if active_scope():
            raise trace_error("pmap cannot be called while tracing; call the function itself")
        given = tree_leaves(call := (arguments, keywords))
        is_plain = all(type(x) is np.ndarray and x.dtype in READY_DTYPES for x in given)
        if not is_plain:
            _check_rows(call, replicas)  # before a conversion can fail without naming the leaf
        arrays = given if is_plain else [*map(as_host_value, given)]
        signature = ordered_flatten(call)[1], *[(x.shape, x.dtype) for x in arrays]
        if (version := versions.find(signature, given)) is None:
            _check_rows(call, replicas)
            first = {id(x): array[0] for x, array in zip(given, arrays)}
            rows = tree_map(lambda x: first[id(x)], call)
            version = versions.add(signature, given, bind_static(function, {}), *rows)
        return version.run(call, given, arrays)

    return mapped


def _check_rows(call: tuple[Tree, Tree], replicas: int) -> None:
    """Refuses any argument that is not an array with a row for each replica."""
    for name, tree in zip(("arguments", "keywords"), call):
        types, structure = types_of(tree, name)
        for number, (shape, _) in enumerate(types):
            if shape.dims[:1] != (replicas,):
                raise trace_error(
                    f"pmap: {leaf_name(name, structure, number)} is {shape}, but needs a first "
                    f"axis with a row for each of the {replicas} replicas; to give all the same "
                    "value, use np.broadcast_to"
                )
