"""`simulate`: step times from one replica's measured compute and the collectives' plans."""

from __future__ import annotations

import reprlib
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from compiler.errors import InvalidArgumentError, ReplicaError
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value, shape_of
from compiler.runtime.abi import Entry
from compiler.spmd.partition import partition
from compiler.spmd.sharding import Sharding
from compiler.validation import check_index
from placer.topology import Topology
from replica.dispatch.compiled_function import Lowered
from replica.faults import check_seed
from replica.frontend.tracer.tracing import trace
from replica.simulator.cluster.client import check_replicas, max_replicas
from replica.simulator.predict.cost_model import CostModel
from replica.simulator.predict.display import format_bytes, format_seconds
from replica.simulator.predict.feed_costs import Feeds
from replica.simulator.predict.forecast import Forecast
from replica.simulator.predict.measurement import measure
from replica.simulator.predict.single_replica import SingleReplica, compile_to_measure
from replica.topology_files import TopologySource, load_topology
from replica.training.program import ExternalStep
from replica.trees import tree_leaves


def simulate(
    program: Any,
    *arguments: Any,
    topology: TopologySource,
    replicas: int | Iterable[int] | None = None,
    axis_name: Hashable | None = None,
    fed: Collection[int] | None = None,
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
            streams the batch. By default they are the batch and the mask of a step of `(state,
            batch, mask)`; for any other program, a note gives what streaming would cost.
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
        program = compile_to_measure(lowered.computation, count)
        replica = SingleReplica(program, [*workload.arguments, *lowered.constants], seed)
        model = CostModel(topology, measured := measure(replica), seed=seed)
        notes += measured.caveats()
        predictions.append(model.predict(_feeds(workload, model, program.result)))
    if note := _note_on_input(workload, model, program.result, count):
        notes.append(note)
    return Forecast(tuple(predictions), tuple(dict.fromkeys(notes)))


def _feeds(workload: Workload, model: CostModel, result: Shape) -> Feeds:
    sent, received = map(model.queued_bytes, (Entry.INFEED, Entry.OUTFEED))
    if workload.state_bytes is not None:
        received += max(0, result.nbytes - workload.state_bytes)
    return Feeds(sent + (workload.fed_bytes or 0), received)


def _note_on_input(workload: Workload, model: CostModel, result: Shape, count: int) -> str:
    """Says what was assumed of the input, unless the user has said."""
    if workload.state_bytes is not None:
        size = format_bytes(workload.fed_bytes or 0)
        return (
            f"the client streams each replica's batch and mask ({size}) and its outputs; give "
            "fed=[] if they stay on the workers. Reading the batches is left out, and "
            "replica.plan measures it"
        )
    unfed = _unreturned_bytes(workload.arguments, result)
    if workload.fed_bytes is not None or not unfed:
        return ""
    streamed = model.predict(_feeds(replace(workload, fed_bytes=unfed), model, result))
    return (
        f"no argument is counted as input; if the {format_bytes(unfed)} that a call does not "
        f"return are streamed, it takes {format_seconds(streamed.seconds)} on {count:,} "
        "replica(s). Name the streamed arguments with fed= or --fed"
    )


def _unreturned_bytes(arguments: Sequence[Array], result: Shape) -> int:
    """The size of the arguments that no result could replace for the next call."""
    returned = Counter(leaf.without_layout() for leaf in result.leaves())
    return sum(x.nbytes for x in (Counter(map(shape_of, arguments)) - returned).elements())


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


@dataclass(frozen=True)
class Workload:
    """A program and one replica's arguments.

    Attributes:
        lower: Gives the program for a number of replicas.
        fed_bytes: How much of the arguments the client streams for each call, if that is known.
        state_bytes: The size of the state, if the program was taken for a step of `run_steps`.
        fixed_replicas: The only count that the program allows, if any. `why_fixed` and
            `how_to_vary` explain that to the user.
    """

    lower: Callable[[int], Lowered[Any]]
    arguments: Sequence[Array]
    fed_bytes: int | None
    state_bytes: int | None = None
    fixed_replicas: int | None = None
    why_fixed: str = ""
    how_to_vary: str = ""


def _workload_of(
    program: Any, arguments: Sequence[Any], axis_name: Hashable | None, fed: Collection[int] | None
) -> Workload:
    if not isinstance(fed, Collection | None):
        raise InvalidArgumentError(f"fed must be a list of argument numbers, got {fed!r}")
    streamed = [arguments[check_index("each of fed", n, len(arguments))] for n in set(fed or ())]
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
    arrays, state_bytes = flatten(arguments), None
    fed_bytes = None if fed is None else _nbytes(flatten(streamed))
    if isinstance(program, Computation):
        return module_workload(program, arrays, fed_bytes)
    if fed is None and len(arguments) == 3 and _is_batch(*map(flatten, arguments[1:])):
        fed_bytes, state_bytes = _nbytes(flatten(arguments[1:])), _nbytes(flatten(arguments[0]))

    def lower(count: int) -> Lowered[Any]:
        if isinstance(program, ExternalStep):
            return program.lower(arguments, count)
        return _lower_numpy(program, arguments, count)

    return Workload(lower, arrays, fed_bytes, state_bytes)


def _is_batch(columns: Sequence[Array], masks: Sequence[Array]) -> bool:
    """Whether these are a batch and its mask, as `run_steps` passes them."""
    if not columns or len(masks) != 1 or masks[0].dtype != bool:
        return False
    return all(column.ndim and column.shape[:1] == masks[0].shape for column in columns)


def _nbytes(arrays: Iterable[Array]) -> int:
    return sum(array.nbytes for array in arrays)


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


def module_workload(
    module: Computation, arrays: Sequence[Array], fed_bytes: int | None
) -> Workload:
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
    return Workload(lower, arrays, fed_bytes, None, made.replicas, why, cure)
