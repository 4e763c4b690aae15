"""`jit`: a JAX function as native code in the calling process."""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack, overload

import jax

from replica.api import core_of
from replica.dispatch.in_process import InProcessFunction
from replica.dispatch.on_cluster import ClusterFunction
from replica.dispatch.trace_cache import Argnames, Argnums, ArgumentSelector, TraceCache
from replica.frontend.tracer.registry import Function, Parameters, Result
from replica.jax.arguments import (
    CallSignature,
    flatten_call,
    from_host_converter,
    is_sharded,
    to_host,
    usable_donations,
)
from replica.jax.clusters import default_client
from replica.jax.internals import is_tracing
from replica.jax.lowering import is_lowering, lower, name_of


class _Options(TypedDict, total=False):
    static_argnums: Argnums
    static_argnames: Argnames
    donate_argnums: Argnums
    donate_argnames: Argnames
    in_shardings: object
    out_shardings: object
    keep_unused: bool
    inline: bool


@overload
def jit(
    fun: Callable[Parameters, Result], /, **options: Unpack[_Options]
) -> Callable[Parameters, Result]: ...
@overload
def jit(**options: Unpack[_Options]) -> Callable[[Function], Function]: ...
def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: Argnums = None,
    static_argnames: Argnames = None,
    donate_argnums: Argnums = None,
    donate_argnames: Argnames = None,
    in_shardings: object = None,
    out_shardings: object = None,
    keep_unused: bool = False,
    inline: bool = False,
) -> Callable[..., Any]:
    """`jax.jit`, compiled by replica. It takes and returns JAX arrays.

    The function runs in the calling process, unless it holds a `shard_map` over several devices:
    then it runs on as many local workers.

    Args:
        fun: The function. Without it, `jit` returns a decorator.
        static_argnums: The positions of arguments that are passed as they are, rather than traced.
        static_argnames: The same, by name.
        donate_argnums: The positions of arguments that are deleted if a result has their type.
        donate_argnames: The same, by name.
        in_shardings: Accepted and ignored, as are `out_shardings`, `keep_unused` and `inline`.
    """
    statics: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    if fun is None:
        return functools.partial(
            jit, **statics, donate_argnums=donate_argnums, donate_argnames=donate_argnames
        )
    static = ArgumentSelector(fun, static_argnums, static_argnames)
    donated = ArgumentSelector(fun, donate_argnums, donate_argnames)
    nested = jax.jit(fun, **statics)
    programs = TraceCache[_JitProgram]()

    @functools.wraps(fun)
    def jitted(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            _warn_if_jax_runs(fun)
            return nested(*args, **kwargs)
        signature, leaves = flatten_call(static, args, kwargs)
        program = programs.get(signature)
        if program is None:
            program = programs.add(signature, _JitProgram(fun, signature, donated))
        return program(leaves)

    return jitted


def _warn_if_jax_runs(fun: Callable[..., Any]) -> None:
    if not is_lowering.get():
        warnings.warn(
            f"{name_of(fun)} is called under a JAX transformation, so XLA runs it and replica does "
            "not. Apply replica.jax.jit last, as in jit(jax.grad(f))",
            stacklevel=3,
        )


class _JitProgram:
    """A `jit` function, compiled for one signature."""

    def __init__(
        self, fun: Callable[..., Any], signature: CallSignature, donated: ArgumentSelector
    ) -> None:
        lowered = lower(signature.flat_function(fun), signature.avals, name_of(fun))
        if lowered.replicas == 1:
            self._call = InProcessFunction(lowered).call
        else:
            self._call = ClusterFunction(lowered, core_of(default_client(lowered.replicas))).call
        self._avals = signature.avals
        tree, results = lowered.outputs
        self._unflatten = tree.unflatten
        self._converters = [from_host_converter(aval) for aval in results]
        self._specs = {n: aval.sharding.spec for n, aval in enumerate(results) if is_sharded(aval)}
        self._donated = usable_donations(signature, donated, results, signature.avals)

    def __call__(self, leaves: Sequence[Any]) -> Any:
        arrays = self._call(list(map(to_host, leaves, self._avals)))
        results = list(map(operator.call, self._converters, arrays))
        if (
            self._specs and not (mesh := _result_mesh(leaves)).empty
        ):  # an abstract mesh has no devices
            for index, spec in self._specs.items():
                results[index] = jax.device_put(results[index], jax.NamedSharding(mesh, spec))
        for index in self._donated:
            if isinstance(leaves[index], jax.Array):
                leaves[index].delete()
        return self._unflatten(results)


def _result_mesh(leaves: Sequence[Any]) -> Any:
    """The mesh for results with an explicit sharding: the arguments', or else the current one."""
    meshes = (x.sharding.mesh for x in leaves if is_sharded(jax.typeof(x)))
    return next(meshes, None) or jax.sharding.get_mesh()
