"""`jit`: a JAX function as native code in the calling process."""

import functools
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack, cast, overload

import jax

from compiler.hlo.types import Array
from compiler.spmd.sharding import Sharding
from replica.dispatch.in_process import Call, in_this_process
from replica.frontend.caching.specializations import Chosen, Names, Numbers, Specializations
from replica.frontend.tracer.registry import Function, Parameters, Result
from replica.jax.arguments import Signature, flatten_call, usable_donations
from replica.jax.clusters import default_client
from replica.jax.internals import is_tracing
from replica.jax.leaves import is_sharded, restorer, to_host
from replica.jax.lowering import Lowered, is_lowering, lower, name_of


class _Options(TypedDict, total=False):
    static_argnums: Numbers
    static_argnames: Names
    donate_argnums: Numbers
    donate_argnames: Names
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
    static_argnums: Numbers = None,
    static_argnames: Names = None,
    donate_argnums: Numbers = None,
    donate_argnames: Names = None,
    in_shardings: object = None,
    out_shardings: object = None,
    keep_unused: bool = False,
    inline: bool = False,
) -> Callable[..., Any]:
    """`jax.jit`, compiled by replica. It takes and returns JAX arrays.

    The function runs in the calling process, unless it holds a `shard_map` over several devices:
    then it runs on as many local workers. The last four options change no result and are ignored.
    """
    statics: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": static_argnames}
    if fun is None:
        return functools.partial(
            jit, **statics, donate_argnums=donate_argnums, donate_argnames=donate_argnames
        )
    static = Chosen(fun, static_argnums, static_argnames)
    donated = Chosen(fun, donate_argnums, donate_argnames)
    nested = jax.jit(fun, **statics)
    compiled: Specializations[_Compiled] = Specializations()

    @functools.wraps(fun)
    def jitted(*args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            _warn_if_jax_runs(fun)
            return nested(*args, **kwargs)
        signature, leaves = flatten_call(static, args, kwargs)
        program = compiled.get(signature)
        if program is None:
            program = compiled.add(signature, _Compiled(fun, signature, donated))
        return program(leaves)

    return jitted


def _warn_if_jax_runs(fun: Callable[..., Any]) -> None:
    if not is_lowering.get():
        warnings.warn(
            f"{name_of(fun)} is called under a JAX transformation, so XLA runs it and replica does "
            "not. Apply replica.jax.jit last, as in jit(jax.grad(f))",
            stacklevel=3,
        )


class _Compiled:
    def __init__(self, fun: Callable[..., Any], signature: Signature, donated: Chosen) -> None:
        lowered = lower(signature.over_leaves(fun), signature.avals, name_of(fun))
        self._avals = signature.avals
        self._constants = lowered.constants
        if lowered.program.replicas == 1:
            self._run = in_this_process(lowered.program.computation, lowered.callbacks)
        else:
            self._run = _spread(lowered)
        self._restorers = [restorer(aval) for aval in lowered.result_avals]
        self._specs = {
            n: a.sharding.spec for n, a in enumerate(lowered.result_avals) if is_sharded(a)
        }
        self._unflatten = lowered.result_tree.unflatten
        self._donated = usable_donations(signature, donated, lowered.result_avals, signature.avals)

    def __call__(self, leaves: Sequence[Any]) -> Any:
        arrays = self._run([*map(to_host, leaves, self._avals), *self._constants])
        results = list(map(operator.call, self._restorers, arrays))
        if self._specs and not (mesh := _mesh(leaves)).empty:  # an abstract mesh has no devices
            for index, spec in self._specs.items():
                results[index] = jax.device_put(results[index], jax.NamedSharding(mesh, spec))
        for index in self._donated:
            if isinstance(leaves[index], jax.Array):
                leaves[index].delete()
        return self._unflatten(results)


def _mesh(leaves: Sequence[Any]) -> Any:
    """Where results with an explicit sharding go: to the arguments' mesh, or the current one."""
    meshes = (x.sharding.mesh for x in leaves if is_sharded(jax.typeof(x)))
    return next(meshes, None) or jax.sharding.get_mesh()


def _spread(lowered: Lowered) -> Call:
    program = lowered.program
    client = default_client(program.replicas)
    executable = client.compile(program.computation, callbacks=lowered.callbacks)
    # JAX's unoptimised text states every tiling.
    parameters, results = cast(Sequence[Sequence[Sharding]], (program.parameters, program.results))

    def run(arrays: Sequence[Array]) -> list[Array]:
        blocks = [tiling.split(array) for tiling, array in zip(parameters, arrays)]
        result = client.execute(executable, [client.transfer_to_replicas(b) for b in blocks])
        stacks = client.transfer_from_replicas(result)
        return [tiling.join(list(stack)) for tiling, stack in zip(results, stacks)]

    return run
