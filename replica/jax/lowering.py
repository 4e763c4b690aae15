"""Lowers a JAX function: JAX traces it and prints its HLO, and replica parses the text."""

import contextvars
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from compiler.hlo.instruction import Computation
from compiler.hlo.types import Array
from compiler.spmd.partition import partition, python_calls
from compiler.spmd.sharding import Sharding
from compiler.text.parser import parse_hlo
from replica.dispatch.compiled_function import Lowered
from replica.jax.arguments import is_sharded, plain_aval, to_host
from replica.jax.internals import Aval, host_callbacks

# Larger arrays that a function closes over are passed as arguments, rather than printed and parsed.
_MAX_EMBEDDED_ELEMENTS = 4096

is_lowering = contextvars.ContextVar("is_lowering", default=False)

_Callback = Callable[..., Sequence[Array]]


class ResultTypes(NamedTuple):
    """The pytree structure of a function's result, and the type of each leaf."""

    tree: Any
    avals: tuple[Aval, ...]


def lower(
    function: Callable[..., Any], avals: Sequence[Aval], name: str, replicas: int | None = None
) -> Lowered[ResultTypes]:
    """Lowers a function from leaves to any tree, by default for as many replicas as its meshes."""
    specs = [_spec(aval) for aval in avals]
    previous = is_lowering.set(True)
    try:
        traced = _jax_jit(function, name).trace(*specs)
    finally:
        is_lowering.reset(previous)
    results = ResultTypes(jax.tree.structure(traced.out_info), tuple(traced.jaxpr.out_avals))
    large = {n: c for n, c in enumerate(traced.jaxpr.consts) if np.size(c) > _MAX_EMBEDDED_ELEMENTS}
    # JAX lowers for an explicit mesh that has no devices only if the signature names that mesh.
    placed = [a.sharding if _has_explicit_mesh(a) else None for a in results.avals]
    if large or any(placed):
        lifted = _lift_constants(traced.jaxpr, list(large))
        traced = _jax_jit(lifted, name, out_shardings=placed).trace(
            *specs, *(_spec(jax.typeof(c)) for c in large.values())
        )
    lowered = traced.lower(lowering_platforms=("cpu",))
    program = partition(parse_hlo(lowered.as_text("hlo", debug_info=True)), replicas)
    return Lowered(
        program.computation,
        program.replicas,
        cast(Sequence[Sharding], program.argument_shardings),  # unoptimised text states them all
        cast(Sequence[Sharding], program.result_shardings),
        results,
        [np.array(to_host(c, jax.typeof(c))) for c in large.values()],
        _callbacks(program.module, host_callbacks(lowered)),
    )


def lower_per_replica(
    function: Callable[..., Any],
    avals: Sequence[Aval],
    name: str,
    axis_name: Hashable,
    replicas: int,
) -> Lowered[ResultTypes]:
    """Lowers a function of one replica's values, whose collectives name the replicas' axis.

    It needs no JAX device for the others. All its shardings are given as replicated.
    """
    own = PartitionSpec()  # type: ignore[no-untyped-call]
    mesh = AbstractMesh((replicas,), (axis_name,), (AxisType.Auto,))  # type: ignore[arg-type]
    mapped = jax.shard_map(function, mesh=mesh, in_specs=own, out_specs=own, check_vma=False)
    return lower(mapped, avals, name, replicas)


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", None) or type(function).__name__


def _spec(aval: Aval) -> Any:
    """What JAX traces for a type. It keeps an explicit sharding, which `shard_map` reads."""
    plain, describe = plain_aval(aval), cast(Any, jax.ShapeDtypeStruct)
    sharding = aval.sharding if is_sharded(aval) else None
    return describe(plain.shape, plain.dtype, weak_type=plain.weak_type, sharding=sharding)


def _has_explicit_mesh(aval: Any) -> bool:
    return isinstance(aval, Aval) and AxisType.Explicit in aval.sharding.mesh.axis_types


def _jax_jit(function: Callable[..., Any], name: str, **options: Any) -> Any:
    def named(*leaves: Any) -> Any:
        return function(*leaves)

    named.__name__ = named.__qualname__ = name
    return jax.jit(named, keep_unused=True, **options)


def _lift_constants(closed_jaxpr: Any, numbers: Sequence[int]) -> Callable[..., Any]:
    """A jaxpr as a function that takes some of its constants as last arguments."""

    def with_constants_last(*leaves: Any) -> Any:
        count = len(leaves) - len(numbers)
        given = dict(zip(numbers, leaves[count:]))
        constants = [given.get(n, constant) for n, constant in enumerate(closed_jaxpr.consts)]
        return jax.core.eval_jaxpr(closed_jaxpr.jaxpr, constants, *leaves[:count])

    return with_constants_last


def _callbacks(module: Computation, functions: Sequence[_Callback]) -> list[_Callback]:
    """JAX's host callbacks, without the token that an ordered one takes and returns."""
    calls = python_calls(module) if functions else {}
    ordered = {n for n, call in calls.items() if any(x.shape.is_token for x in call.operands)}
    return [_without_token(f, int(index in ordered)) for index, f in enumerate(functions)]


def _without_token(function: _Callback, tokens: int) -> _Callback:
    def callback(*operands: Array) -> Sequence[Array]:
        return function(*[None] * tokens, *operands)[tokens:]

    return callback
