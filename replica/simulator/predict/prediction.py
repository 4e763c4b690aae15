"""`simulate`: step times from one replica's measured compute and the collectives' plans."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from typing import Any

from compiler.errors import InvalidArgumentError
from compiler.pipeline import compile_program
from compiler.runtime.abi import Entry
from compiler.runtime.program import Program
from placer.topology import Topology
from replica.faults import check_seed
from replica.simulator.cluster.client import check_replicas, max_replicas
from replica.simulator.predict.cost_model import CostModel
from replica.simulator.predict.forecast import Forecast
from replica.simulator.predict.measurement import MAX_INFEEDS, Measurement, check_memory, measure
from replica.simulator.predict.workloads import Workload, workload_of
from replica.topology_files import TopologySource, load_topology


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
    workload = workload_of(program, arguments, axis_name, fed)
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
