"""`Workload`: whatever `simulate` is given, as a program that can be lowered for any count."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from compiler.errors import InvalidArgumentError, ReplicaError
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import shape_of
from compiler.spmd.partition import partition
from compiler.spmd.sharding import Sharding
from compiler.validation import check_index
from replica.dispatch.compiled_function import Lowered
from replica.frontend.tracer.tracing import host_arrays, trace
from replica.training.program import ExternalStep
from replica.trees import tree_leaves


@dataclass(frozen=True)
class Workload:
    """A program and one replica's arguments.

    Attributes:
        lower: Gives the program for a number of replicas.
        fed_bytes: How much of the arguments the client streams for each call.
        fixed_replicas: The only count that the program allows, if any. `why_fixed` and
            `how_to_vary` explain that to the user.
    """

    lower: Callable[[int], Lowered[Any]]
    arguments: Sequence[Array]
    fed_bytes: int
    fixed_replicas: int | None = None
    why_fixed: str = ""
    how_to_vary: str = ""


def workload_of(
    program: Any, arguments: Sequence[Any], axis_name: Hashable | None, fed: Collection[int]
) -> Workload:
    if not isinstance(fed, Collection):
        raise InvalidArgumentError(f"fed must be a list of argument numbers, got {fed!r}")
    streamed = [arguments[check_index("each of fed", n, len(arguments))] for n in set(fed)]
    if not (isinstance(program, Computation | ExternalStep) or callable(program)):
        raise InvalidArgumentError(
            f"simulate takes a function or a Computation, got {reprlib.repr(program)}"
        )
    if axis_name is not None and isinstance(program, Computation):
        raise InvalidArgumentError("axis_name is for a JAX function; a Computation needs none")
    if axis_name is not None and not isinstance(program, ExternalStep):
        from replica.jax import step  # only now, since JAX is optional

        program = step(program, axis_name)
    flatten = program.flatten if isinstance(program, ExternalStep) else _flatten
    arrays, fed_bytes = flatten(arguments), sum(array.nbytes for array in flatten(streamed))
    if isinstance(program, Computation):
        return module_workload(program, arrays, fed_bytes)

    def lower(count: int) -> Lowered[Any]:
        if isinstance(program, ExternalStep):
            return program.lower(arguments, count)
        return _lower_numpy(program, arguments, count)

    return Workload(lower, arrays, fed_bytes)


class _NotNumPyError(InvalidArgumentError, TypeError):
    """A function raised `TypeError` on traced NumPy arrays, as any JAX function does."""


def _lower_numpy(
    function: Callable[..., Any], arguments: Sequence[Any], count: int
) -> Lowered[None]:
    try:
        computation = trace(function, *arguments, replicas=count).computation
    except ReplicaError:
        raise
    except TypeError as error:
        raise _NotNumPyError(
            "simulate traced this as a NumPy function, since it takes a JAX function only with "
            f'the name of its axis, as in axis_name="i", and got: {error}'
        ) from error
    return Lowered.uniform(computation, Sharding.stacked(0, count), None)


def _flatten(tree: Any) -> list[Array]:
    return host_arrays(tree_leaves(tree))


def module_workload(module: Computation, arrays: Sequence[Array], fed_bytes: int) -> Workload:
    """The workload of an HLO module, which may fix the replica count."""

    def lower(count: int) -> Lowered[None]:
        computation = partition(module, count).computation
        expected = Shape.tuple_of(*computation.program_shape.parameters).without_layout()
        if (given := shape_of(tuple(arrays))) != expected:
            raise InvalidArgumentError(
                f"each replica of {module.name} takes {expected}, got {given}"
            )
        return Lowered.uniform(computation, Sharding.stacked(0, count), None)

    made = partition(module)
    if made.replicas == 1:
        return Workload(lower, arrays, fed_bytes)
    if made.is_global:
        cause, cure = "shardings and replica groups", "lower it again on each number of devices"
    elif module.header.get("replica_count", "1") != "1":
        cause, cure = "header and replica groups", "drop replica_count, write replica_groups={}"
    else:
        cause, cure = "replica groups", "write replica_groups={} for all replicas"
    why = f"the {cause} of {module.name} fix the replica count at {made.replicas}"
    return Workload(lower, arrays, fed_bytes, made.replicas, why, cure)
