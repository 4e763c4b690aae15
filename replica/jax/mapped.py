"""`pmap`: a JAX function on every replica, with one slice of the arguments each."""

import functools
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from compiler.errors import InvalidArgumentError, ReplicaLostError, UnimplementedError
from replica.api import Client
from replica.client.buffers.global_data import GlobalData
from replica.client.handles import ExecutionOptions
from replica.frontend.caching.specializations import Chosen, Numbers, Specializations
from replica.frontend.tracer.registry import Parameters, Result
from replica.jax.arguments import Signature, flatten_call, usable_donations
from replica.jax.clusters import default_client
from replica.jax.internals import Aval, is_tracing
from replica.jax.leaves import plain_aval, to_host
from replica.jax.lowering import lower_for_replicas, name_of
from replica.jax.sharded import Results, ShardedArray

Axis = int | None


def pmap(
    fun: Callable[Parameters, Result],
    axis_name: Hashable = None,
    client: Client | None = None,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    static_broadcasted_argnums: Numbers = (),
    donate_argnums: Numbers = (),
    axis_size: int | None = None,
) -> Callable[Parameters, Result]:
    """`jax.pmap` over a client's replicas. Results are `ShardedArray`s, left on the workers.

    With no client, a local cluster starts with one worker for each slice of the mapped axis.
    """
    static = Chosen(fun, static_broadcasted_argnums)
    donated = Chosen(fun, donate_argnums)
    compiled: Specializations[_Mapped] = Specializations()

    def compile_for(signature: Signature) -> _Mapped:
        axes = _argument_axes(signature, in_axes)
        replicas = _axis_size(signature, axes, axis_size, client)
        return _Mapped(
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
        program = compiled.get(signature)
        if program is None:
            program = compiled.add(signature, compile_for(signature))
        return program(leaves)

    return mapped


class _Mapped:
    def __init__(
        self,
        fun: Callable[..., Any],
        signature: Signature,
        axis_name: Hashable,
        client: Client,
        axes: Sequence[Axis],
        out_axes: Any,
        donated: Chosen,
    ) -> None:
        slices = [_without_axis(aval, axis) for aval, axis in zip(signature.avals, axes)]
        function, name = signature.over_leaves(fun), name_of(fun)
        axis_name = "replica" if axis_name is None else axis_name
        lowered = lower_for_replicas(function, slices, name, axis_name, client.replicas)
        self._client, self._arguments = client, list(zip(signature.avals, axes))
        self._executable = client.compile(lowered.program.computation, callbacks=lowered.callbacks)
        self._constants = lowered.constants
        self._unflatten = lowered.result_tree.unflatten
        self._results = [
            _with_axis(aval, axis, client.replicas)
            for aval, axis in zip(
                lowered.result_avals, _axis_of_each_leaf("out_axes", out_axes, lowered.result_tree)
            )
        ]
        self._donated = usable_donations(signature, donated, lowered.result_avals, slices)

    @functools.cached_property
    def _sent(self) -> list[GlobalData]:
        """The arrays that the function closes over, on the workers."""
        return [self._client.transfer_to_server(constant) for constant in self._constants]

    def __call__(self, leaves: Sequence[Any]) -> Any:
        data = [self._place(leaf, *argument) for leaf, argument in zip(leaves, self._arguments)]
        options = ExecutionOptions(donate=self._unshared_donations(data)) if self._donated else None
        try:
            result = self._client.execute(self._executable, data + self._sent, options=options)
        except ReplicaLostError:
            vars(self).pop("_sent", None)  # they went with the worker
            raise
        for index in self._donated:
            if isinstance(leaves[index], ShardedArray):
                leaves[index].delete()
        results = Results(self._client, result)
        arrays = [ShardedArray(results, n, *typed) for n, typed in enumerate(self._results)]
        return self._unflatten(arrays)

    def _place(self, leaf: Any, aval: Aval, axis: Axis) -> GlobalData:
        if isinstance(leaf, ShardedArray):
            data = leaf.data_on(self._client, axis)
            if data is not None:
                return data
            leaf = leaf.__jax_array__()
        array = to_host(leaf, aval)
        if axis is None:
            return self._client.transfer_to_server(array)
        return self._client.transfer_to_replicas(
            list(np.moveaxis(array, axis, 0) if axis else array)
        )

    def _unshared_donations(self, data: Sequence[GlobalData]) -> tuple[int, ...]:
        """An array passed twice cannot be overwritten while the other argument is read."""
        uses = Counter(map(id, data))
        return tuple(index for index in self._donated if uses[id(data[index])] == 1)


def _argument_axes(signature: Signature, in_axes: Any) -> list[Axis]:
    """As in JAX, `in_axes` is for positional arguments, and keywords are mapped along axis 0."""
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


def _leaf_name(signature: Signature, number: int) -> str:
    leaves = signature.tree.unflatten(range(len(signature.avals)))
    (_, argument, *path), _ = jax.tree.leaves_with_path(leaves)[number]
    return f"argument {keystr((argument,), simple=True)}{keystr(tuple(path))}"


def _axis_of_each_leaf(option: str, axes: Any, tree: Any) -> list[Axis]:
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
    signature: Signature, axes: Sequence[Axis], axis_size: int | None, client: Client | None
) -> int:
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


def _with_axis(aval: Aval, axis: Axis, size: int) -> tuple[Aval, Axis]:
    if axis is None:
        return plain_aval(aval), None
    if not -aval.ndim - 1 <= axis <= aval.ndim:
        raise InvalidArgumentError(f"out_axes: {aval} has no place for an axis {axis}")
    axis %= aval.ndim + 1
    return plain_aval(aval, (*aval.shape[:axis], size, *aval.shape[axis:])), axis
