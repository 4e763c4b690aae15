"""`pmap`: a JAX function on every replica, with one slice of the arguments each."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.tree_util import keystr

from compiler.errors import InvalidArgumentError, UnimplementedError
from compiler.spmd.sharding import Sharding
from replica.api import Client, core_of
from replica.dispatch.on_cluster import ClusterFunction
from replica.dispatch.trace_cache import Argnums, ArgumentSelector, TraceCache
from replica.frontend.tracer.registry import Parameters, Result
from replica.jax.arguments import CallSignature, flatten_call, plain_aval, usable_donations
from replica.jax.clusters import default_client
from replica.jax.internals import Aval, is_tracing
from replica.jax.lowering import lower_per_replica, name_of
from replica.jax.sharded import ShardedArray, to_argument

Axis = int | None


def pmap(
    fun: Callable[Parameters, Result],
    axis_name: Hashable = None,
    client: Client | None = None,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    static_broadcasted_argnums: Argnums = (),
    donate_argnums: Argnums = (),
    axis_size: int | None = None,
) -> Callable[Parameters, Result]:
    """`jax.pmap` over a client's replicas. Results are `ShardedArray`s, left on the workers.

    Args:
        fun: A function of one slice of each mapped argument.
        axis_name: The name by which its collectives refer to the replicas.
        client: By default a local cluster, with one worker for each slice of the mapped axis.
        in_axes: The mapped axis of each positional argument, or None to give every replica all of
            it: one for all, or a tree that is a prefix of the arguments.
        out_axes: Where each result gets the mapped axis, or None to take replica 0's.
        static_broadcasted_argnums: The positions of arguments that are passed as they are.
        donate_argnums: The positions of arguments that are deleted if a result has their type.
        axis_size: The number of replicas, which is needed only if nothing else gives it.
    """
    static = ArgumentSelector(fun, static_broadcasted_argnums)
    donated = ArgumentSelector(fun, donate_argnums)
    programs = TraceCache[_PmapProgram]()

    def compile_for(signature: CallSignature) -> _PmapProgram:
        axes = _argument_axes(signature, in_axes)
        replicas = _axis_size(signature, axes, axis_size, client)
        return _PmapProgram(
            fun, signature, axis_name, client or default_client(replicas), axes, out_axes, donated
        )

    @functools.wraps(fun)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            raise UnimplementedError(
                f"pmap of {name_of(fun)} is called under a JAX transformation, but it must be "
                "applied last, as in pmap(jax.grad(f)); within it, map with jax.vmap"
            )
        signature, leaves = flatten_call(static, args, kwargs)
        program = programs.get(signature)
        if program is None:
            program = programs.add(signature, compile_for(signature))
        return program(leaves)

    return mapped


class _PmapProgram:
    """A `pmap` function, compiled for one signature."""

    def __init__(
        self,
        fun: Callable[..., Any],
        signature: CallSignature,
        axis_name: Hashable,
        client: Client,
        axes: Sequence[Axis],
        out_axes: Any,
        donated: ArgumentSelector,
    ) -> None:
        slices = [_without_axis(aval, axis) for aval, axis in zip(signature.avals, axes)]
        function, name = signature.flat_function(fun), name_of(fun)
        axis_name = "replica" if axis_name is None else axis_name
        replicas = client.replicas
        lowered = lower_per_replica(function, slices, name, axis_name, replicas)
        tree, results = lowered.outputs
        result_axes = list(
            map(_result_axis, results, _axis_of_each_leaf("out_axes", out_axes, tree))
        )
        lowered = replace(
            lowered,
            parameter_shardings=_shardings([*axes, *[None] * len(lowered.constants)], replicas),
            result_shardings=_shardings(result_axes, replicas),
        )
        self._function, self._avals = ClusterFunction(lowered, core_of(client)), signature.avals
        self._to_argument = functools.partial(to_argument, core_of(client))
        self._unflatten = tree.unflatten
        self._result_avals = [
            plain_aval(aval, sharding.global_dims(aval.shape))
            for aval, sharding in zip(results, lowered.result_shardings)
        ]
        self._donated = usable_donations(signature, donated, results, slices)

    def __call__(self, leaves: Sequence[Any]) -> Any:
        shardings = self._function.lowered.parameter_shardings
        arguments = list(map(self._to_argument, leaves, self._avals, shardings))
        results = self._function.run(arguments, self._donated)
        for index in self._donated:
            if isinstance(leaves[index], ShardedArray):
                leaves[index].delete()
        return self._unflatten(list(map(ShardedArray, results, self._result_avals)))


def _shardings(axes: Sequence[Axis], replicas: int) -> list[Sharding]:
    replicated = Sharding.replicated(replicas)
    return [replicated if axis is None else Sharding.stacked(axis, replicas) for axis in axes]


def _argument_axes(signature: CallSignature, in_axes: Any) -> list[Axis]:
    """The mapped axis of each leaf. As in JAX, keywords are mapped along axis 0."""
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    positional, keywords = signature.tree.children()
    axes = _axis_of_each_leaf("in_axes", in_axes, positional) + [0] * keywords.num_leaves
    for number, (aval, axis) in enumerate(zip(signature.avals, axes)):
        if axis is not None:
            if not -aval.ndim <= axis < aval.ndim:
                raise InvalidArgumentError(
                    f"pmap cannot map {_leaf_name(signature, number)}, {aval}, along "
                    f"axis {axis}; to give every replica all of it, use None in in_axes"
                )
            axes[number] = axis % aval.ndim
    return axes


def _leaf_name(signature: CallSignature, number: int) -> str:
    leaves = signature.tree.unflatten(range(len(signature.avals)))
    (_, argument, *path), _ = jax.tree.leaves_with_path(leaves)[number]
    return f"argument {keystr((argument,), simple=True)}{keystr(tuple(path))}"


def _axis_of_each_leaf(option: str, axes: Any, tree: Any) -> list[Axis]:
    """Broadcasts `in_axes` or `out_axes` over the leaves of a tree."""

    def is_none(node: object) -> bool:
        return node is None

    prefix: Any
    given, prefix = jax.tree.flatten(axes, is_leaf=is_none)
    try:
        subtrees = prefix.flatten_up_to(tree.unflatten(range(tree.num_leaves)))
    except ValueError:
        subtrees = None
    if subtrees is None or not all(axis is None or isinstance(axis, int) for axis in given):
        raise InvalidArgumentError(
            f"{option} must be an axis, None, or a tree of them that is a prefix of {tree}; "
            f"got {axes!r}"
        )
    return [axis for axis, subtree in zip(given, subtrees) for _ in jax.tree.leaves(subtree)]


def _axis_size(
    signature: CallSignature, axes: Sequence[Axis], axis_size: int | None, client: Client | None
) -> int:
    """The size of the mapped axis, on which the client, the option and the leaves must agree."""
    claims: dict[int, str] = {}
    if client is not None:
        claims[client.replicas] = "the client's replica count"
    if axis_size is not None:
        claims.setdefault(axis_size, "axis_size")
    for number, (aval, axis) in enumerate(zip(signature.avals, axes)):
        if axis is not None and aval.shape[axis] not in claims:
            claims[aval.shape[axis]] = f"axis {axis} of {_leaf_name(signature, number)}"
    if len(claims) != 1:
        found = ", ".join(f"{what} is {size}" for size, what in claims.items())
        raise InvalidArgumentError(
            f"pmap needs one size for the mapped axis, but {found or 'no argument is mapped'}"
        )
    return next(iter(claims))


def _without_axis(aval: Aval, axis: Axis) -> Aval:
    return plain_aval(aval, (size for d, size in enumerate(aval.shape) if d != axis))


def _result_axis(aval: Aval, axis: Axis) -> Axis:
    """An entry of `out_axes`, checked and counted from the front."""
    if axis is not None and not -aval.ndim - 1 <= axis <= aval.ndim:
        raise InvalidArgumentError(f"out_axes: {aval} has no place for an axis {axis}")
    return axis and axis % (aval.ndim + 1)
