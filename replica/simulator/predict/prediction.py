"""`simulate`: step times from one replica's measured compute and the collectives' plans."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from compiler.errors import InvalidArgumentError, ReplicaError
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value, shape_of
from compiler.pipeline import compile_program
from compiler.runtime.abi import Entry
from compiler.runtime.program import Program
from compiler.spmd.partition import partition
from compiler.spmd.sharding import Sharding
from compiler.validation import check_index
from placer.topology import Topology
from replica.dispatch.compiled_function import Lowered
from replica.faults import check_seed
from replica.frontend.tracer.tracing import trace
from replica.simulator.cluster.client import check_replicas, max_replicas
from replica.simulator.predict.cost_model import CostModel
from replica.simulator.predict.forecast import Forecast
from replica.simulator.predict.measurement import MAX_INFEEDS, Measurement, check_memory, measure
from replica.topology_files import TopologySource, load_topology
from replica.training.program import ExternalStep
from replica.trees import tree_leaves


def simulate(
    program: Any,
    *arguments: Any,
    topology: TopologySource,
    replicas: int | Iterable[int] | None = None,
    axis_name: Hashable | None = None,
    fed: Collection[int] = (),
    seed: int = 0,
) -> Forecast:
    """Predicts how long one call of a program takes on each number of replicas.

    It times one replica's compute on this machine, and models the network.

    Args:
        program: A NumPy function, a JAX function with `axis_name`, or a `Computation`.
        arguments: One replica's arguments. Loops make the trips that they make on these.
        topology: The path of a topology file, or a `Topology`.
        replicas: The counts. By default, the program's own, or else the powers of two that fit.
        axis_name: The name by which a JAX function's collectives refer to the replicas.
        fed: The positions of the arguments that the client streams for each call, as `run_steps`
            streams the batch. A replica can have to wait for these, and for its feeds.
        seed: Decides the jitter, and the program's random numbers.
    """
    workload = _workload_of(program, arguments, axis_name, fed)
    return forecast(workload, load_topology(topology), replicas, check_seed(seed))


def forecast(
    workload: Workload, topology: Topology, replicas: int | Iterable[int] | None, seed: int
) -> Forecast:
    predictions, notes = [], []
    if workload.fixed_replicas:
        notes.append(workload.why_fixed)
    for count in _counts(workload, topology, replicas):
        lowered = workload.lower(count)
        program = compile_program(lowered.computation, replicas=count)
        check_memory(program)
        measured = measure(program, [*workload.arguments, *lowered.constants], seed % (1 << 64))
        notes += _caveats(program, measured)
        model = CostModel(topology, topology.place(count, count), seed)
        predictions.append(model.predict(program, measured, workload.fed_bytes))
    return Forecast(tuple(predictions), tuple(dict.fromkeys(notes)))


def _counts(workload: Workload, topology: Topology, given: int | Iterable[int] | None) -> list[int]:
    fixed, most = workload.fixed_replicas, max_replicas(topology)
    if given is None:
        given = fixed or sorted({most, *(1 << power for power in range(most.bit_length()))})
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    counts = [check_replicas(topology, count) for count in listed]
    if not counts:
        raise InvalidArgumentError("replicas must give at least one count")
    if fixed and (others := [str(count) for count in counts if count != fixed]):
        raise InvalidArgumentError(
            f"{workload.why_fixed}, so it cannot run on {', '.join(others)}. Ask for {fixed} "
            f"alone, {workload.how_to_vary}, or give the function to replica.simulate"
        )
    return counts


def _caveats(program: Program, measured: Measurement) -> Iterable[str]:
    if measured.is_cut_short:
        yield f"{program.name} keeps reading its infeed; the times are for {MAX_INFEEDS:,} values"
    for site in (program.sites[number] for number in measured.visits):
        if site.entry in (Entry.SEND, Entry.RECEIVE) or site.callback is not None:
            yield f"the time of {site.label} depends on another program, and is left out"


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


def _workload_of(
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
    return [as_host_value(leaf) for leaf in tree_leaves(tree)]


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
