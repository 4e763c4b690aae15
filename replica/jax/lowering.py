"""Has JAX trace a function and print it, and reads the text as a computation."""

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, PartitionSpec

from compiler.hlo.instruction import Computation
from compiler.hlo.types import Array
from compiler.spmd.callbacks import python_calls
from compiler.spmd.partition import Partitioned, partition
from compiler.text.parser import parse_hlo
from replica.jax.internals import Aval, host_callbacks
from replica.jax.leaves import is_sharded, plain_aval, to_host

# Larger arrays that a function closes over are passed as arguments, rather than printed and parsed.
_MAX_EMBEDDED_ELEMENTS = 4096

is_lowering = contextvars.ContextVar("is_lowering", default=False)

Callback = Callable[..., Sequence[Array]]


@dataclass(frozen=True)
class Lowered:
    """`program` takes the function's leaves and then `constants`, and returns a tuple of leaves."""

    program: Partitioned
    constants: tuple[Array, ...]
    callbacks: tuple[Callback, ...]
    result_tree: Any
    result_avals: tuple[Aval, ...]


def lower(function: Callable[..., Any], avals: Sequence[Aval], name: str) -> Lowered:
    """`function` takes leaves and may return any tree."""
    return _lower(function, avals, name, None)


def lower_for_replicas(
    function: Callable[..., Any],
    avals: Sequence[Aval],
    name: str,
    axis_name: Any,
    replicas: int,
) -> Lowered:
    """One replica's part, given one replica's types. No JAX device is needed for the others."""
    own = PartitionSpec()  # type: ignore[no-untyped-call]
    mesh = AbstractMesh((replicas,), (axis_name,), (AxisType.Auto,))
    mapped = jax.shard_map(function, mesh=mesh, in_specs=own, out_specs=own, check_vma=False)
    return _lower(mapped, avals, name, replicas)


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", None) or type(function).__name__


def _lower(
    function: Callable[..., Any], avals: Sequence[Aval], name: str, replicas: int | None
) -> Lowered:
    specs = [_spec(aval) for aval in avals]
    previous = is_lowering.set(True)
    try:
        traced = _jitted(function, name).trace(*specs)
    finally:
        is_lowering.reset(previous)
    result_tree = jax.tree.structure(traced.out_info)
    result_avals = tuple(traced.jaxpr.out_avals)
    large = {n: c for n, c in enumerate(traced.jaxpr.consts) if np.size(c) > _MAX_EMBEDDED_ELEMENTS}
    # JAX lowers for an explicit mesh that has no devices only if the signature names that mesh.
    placed = [a.sharding if _has_explicit_mesh(a) else None for a in result_avals]
    if large or any(placed):
        passed = _passing_constants(traced.jaxpr, list(large))
        traced = _jitted(passed, name, out_shardings=placed).trace(
            *specs, *(_spec(jax.typeof(c)) for c in large.values())
        )
    lowered = traced.lower(lowering_platforms=("cpu",))
    module = parse_hlo(lowered.as_text("hlo", debug_info=True))
    constants = tuple(np.array(to_host(c, jax.typeof(c))) for c in large.values())
    callbacks = _callbacks(module, host_callbacks(lowered))
    return Lowered(partition(module, replicas), constants, callbacks, result_tree, result_avals)


def _spec(aval: Aval) -> Any:
    """An explicit sharding is part of the type: `shard_map` takes its `in_specs` from it."""
    plain, describe = plain_aval(aval), cast(Any, jax.ShapeDtypeStruct)
    sharding = aval.sharding if is_sharded(aval) else None
    return describe(plain.shape, plain.dtype, weak_type=plain.weak_type, sharding=sharding)


def _has_explicit_mesh(aval: Any) -> bool:
    return isinstance(aval, Aval) and AxisType.Explicit in aval.sharding.mesh.axis_types


def _jitted(function: Callable[..., Any], name: str, **options: Any) -> Any:
    def named(*leaves: Any) -> Any:
        return function(*leaves)

    named.__name__ = named.__qualname__ = name
    return jax.jit(named, keep_unused=True, **options)


def _passing_constants(closed: Any, numbers: Sequence[int]) -> Callable[..., Any]:
    def with_constants_last(*leaves: Any) -> Any:
        count = len(leaves) - len(numbers)
        given = dict(zip(numbers, leaves[count:]))
        constants = [given.get(n, constant) for n, constant in enumerate(closed.consts)]
        return jax.core.eval_jaxpr(closed.jaxpr, constants, *leaves[:count])

    return with_constants_last


def _callbacks(module: Computation, functions: Sequence[Callback]) -> tuple[Callback, ...]:
    """JAX's functions, called with arrays alone."""
    calls = python_calls(module) if functions else {}
    ordered = {n for n, call in calls.items() if any(x.shape.is_token for x in call.operands)}
    return tuple(_without_token(f, int(index in ordered)) for index, f in enumerate(functions))


def _without_token(function: Callback, tokens: int) -> Callback:
    def callback(*operands: Array) -> Sequence[Array]:
        return function(*[None] * tokens, *operands)[tokens:]

    return callback
