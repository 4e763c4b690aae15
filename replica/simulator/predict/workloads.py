"""Whatever `simulate` is given, as one replica's computation and arguments for any count."""

from __future__ import annotations

import reprlib
import sys
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import shape_of
from compiler.spmd.partition import partition
from compiler.validation import check_index
from replica.frontend.tracer.tracing import host_arrays, trace
from replica.trees import tree_leaves

Call: TypeAlias = tuple[Computation, Sequence[Array]]


@dataclass(frozen=True)
class Subject:
    for_replicas: Callable[[int], Call]
    fed_bytes: int = 0
    fixed_replicas: int | None = None
    why_fixed: str = ""
    how_to_vary: str = ""


def subject_of(
    program: Any, arguments: Sequence[Any], axis_name: Hashable | None, fed: Collection[int]
) -> Subject:
    if not isinstance(fed, Collection):
        raise InvalidArgumentError(f"fed must be a list of argument numbers, got {fed!r}")
    streamed = [arguments[check_index("each of fed", n, len(arguments))] for n in set(fed)]
    if (steps := sys.modules.get("replica.jax.steps")) and isinstance(program, steps.Step):
        program, axis_name = program.function, program.axis_name
    if not (isinstance(program, Computation) or callable(program)):
        raise InvalidArgumentError(
            f"simulate takes a function or a Computation, got {reprlib.repr(program)}"
        )
    if axis_name is not None:
        return _of_jax(program, arguments, axis_name, streamed)
    arrays, fed_bytes = host_arrays(tree_leaves([*arguments])), _nbytes(tree_leaves(streamed))
    if isinstance(program, Computation):
        return of_module(program, arrays, fed_bytes)
    return Subject(lambda count: (_traced(program, arguments, count), arrays), fed_bytes)


def _traced(function: Callable[..., Any], arguments: Sequence[Any], count: int) -> Computation:
    try:
        return trace(function, *arguments, replicas=count).computation
    except TypeError as error:
        if "JAX" not in str(error):
            raise
        raise InvalidArgumentError(
            'simulate takes a JAX function only with the name of its axis, as in axis_name="i"'
        ) from error


def of_module(module: Computation, arrays: Sequence[Array], fed_bytes: int) -> Subject:
    def for_replicas(count: int) -> Call:
        program = partition(module, count)
        takes = program.computation.program_shape.parameters
        expected, given = Shape.tuple_of(*takes).without_layout(), shape_of(tuple(arrays))
        if given != expected:
            raise InvalidArgumentError(
                f"each replica of {module.name} takes {expected}, got {given}"
            )
        return program.computation, arrays

    made = partition(module)
    if made.replicas == 1:
        return Subject(for_replicas, fed_bytes)
    if made.is_global:
        cause, cure = "shardings and replica groups", "lower it again on each number of devices"
    elif module.header.get("replica_count", "1") != "1":
        cause, cure = "header and replica groups", "drop replica_count, write replica_groups={}"
    else:
        cause, cure = "replica groups", "write replica_groups={} for all replicas"
    why = f"the {cause} of {module.name} fix the replica count at {made.replicas}"
    return Subject(for_replicas, fed_bytes, made.replicas, why, cure)


def _of_jax(
    function: Callable[..., Any], arguments: Sequence[Any], axis_name: Hashable, streamed: Any
) -> Subject:
    from replica.jax import lowering  # first, as it says how to install JAX
    from replica.jax.leaves import plain_aval, to_host

    jax = sys.modules["jax"]
    leaves, tree = jax.tree.flatten(tuple(arguments))
    avals = [plain_aval(jax.typeof(leaf)) for leaf in leaves]
    arrays = list(map(to_host, leaves, avals))

    def for_replicas(count: int) -> Call:
        name = lowering.name_of(function)
        lowered = lowering.lower_for_replicas(
            lambda *flat: function(*tree.unflatten(flat)), avals, name, axis_name, count
        )
        return lowered.program.computation, [*arrays, *lowered.constants]

    fed = [to_host(leaf, plain_aval(jax.typeof(leaf))) for leaf in jax.tree.leaves(streamed)]
    return Subject(for_replicas, _nbytes(fed))


def _nbytes(leaves: Sequence[Any]) -> int:
    return sum(array.nbytes for array in host_arrays(leaves))
