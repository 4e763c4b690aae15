"""`simulate`: step times from one replica's measured compute and the collectives' plans."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from compiler.abi import Entry
from compiler.errors import InvalidArgumentError
from compiler.pipeline import compile_program
from compiler.program import Program, Site
from placer.topology import Topology
from replica.simulator.clock import Clock
from replica.simulator.cluster import check_replicas
from replica.simulator.demands import Demand, Fabric, demands
from replica.simulator.faults import checked_seed
from replica.simulator.forecast import Forecast, Prediction
from replica.simulator.measurement import MAX_INFEEDS, Measurement, check_memory, measure
from replica.simulator.network import Network
from replica.simulator.subjects import Subject, subject_of
from replica.simulator.topologies import TopologySource, load_topology
from replica.simulator.traffic import estimated_reads, parties
from transport.native.records import MAX_REPLICAS

_JITTER_SAMPLES = 16


def simulate(
    program: Any,
    *arguments: Any,
    topology: TopologySource,
    replicas: int | Iterable[int] | None = None,
    axis_name: Hashable | None = None,
    fed: Collection[int] = (),
    seed: int = 0,
) -> Forecast:
    """Predicts how long one call takes on each number of replicas, holding only one's data.

    Args:
        program: A NumPy function, a JAX function with `axis_name`, or a `Computation`.
        arguments: One replica's. Loops count by the trips that they make on these.
        replicas: By default, the powers of two that fit, unless the program fixes the count.
        axis_name: By which a JAX function's collectives name the replicas.
        fed: The numbers of the arguments that the client streams for each call, as `run_steps`
            does the batch. They and any infeed are what a replica can have to wait for.
    """
    subject = subject_of(program, arguments, axis_name, fed)
    return forecast(subject, load_topology(topology), replicas, checked_seed(seed))


def forecast(
    subject: Subject, topology: Topology, replicas: int | Iterable[int] | None, seed: int
) -> Forecast:
    predictions, notes = [], []
    if subject.fixed_replicas:
        notes.append(subject.why_fixed)
    for count in _counts(subject, topology, replicas):
        computation, arguments = subject.for_replicas(count)
        program = compile_program(computation, replicas=count)
        check_memory(program)
        measured = measure(program, arguments, seed % (1 << 64))
        notes += _caveats(program, measured)
        predictions.append(
            _Model(topology, count, seed).predict(program, measured, subject.fed_bytes)
        )
    return Forecast(tuple(predictions), tuple(dict.fromkeys(notes)))


def _counts(subject: Subject, topology: Topology, given: int | Iterable[int] | None) -> list[int]:
    fixed, most = subject.fixed_replicas, min(topology.devices, MAX_REPLICAS)
    if given is None:
        given = fixed or sorted({most, *(1 << power for power in range(most.bit_length()))})
    listed = given if isinstance(given, Iterable) else [given]
    counts = [check_replicas(topology, count) for count in listed]
    if not counts:
        raise InvalidArgumentError("replicas must give at least one count")
    if fixed and (others := [str(count) for count in counts if count != fixed]):
        raise InvalidArgumentError(
            f"{subject.why_fixed}, so it cannot run on {', '.join(others)}. Ask for {fixed} alone, "
            "write replica_groups={} for all replicas, or give the function to replica.simulate"
        )
    return counts


def _caveats(program: Program, measured: Measurement) -> Iterable[str]:
    if measured.is_cut_short:
        yield f"{program.name} keeps reading its infeed; the times are for {MAX_INFEEDS:,} values"
    for site in (program.sites[number] for number in measured.visits):
        if site.entry in (Entry.SEND, Entry.RECEIVE) or site.target == "callback":
            yield f"the time of {site.label} depends on another program, and is left out"


class _Model:
    """Replicas are taken to keep in step, so all of a site's groups use the links at once."""

    def __init__(self, topology: Topology, replicas: int, seed: int) -> None:
        self._topology, self._chance = topology, random.Random(seed)
        self._hosts = topology.place(replicas, replicas)
        self._fabric = Fabric(topology, max(self._hosts) + 1)

    def predict(self, program: Program, measured: Measurement, fed_bytes: int) -> Prediction:
        visits = Counter[Site]()  # sites that differ in name alone are modelled once
        for number, count in measured.visits.items():
            visits[replace(program.sites[number], label="", combiners=())] += count
        causes: dict[str, float] = dict.fromkeys(("latency", "bandwidth", "messages", "memory"), 0)
        streams = {Entry.INFEED: fed_bytes, Entry.OUTFEED: 0}
        for site, count in visits.items():
            if site.entry is Entry.COLLECTIVE:
                for cause, seconds in self._collective(site).items():
                    causes[cause] += count * seconds
            elif site.entry in streams and site.shape is not None:
                streams[site.entry] += count * site.shape.nbytes
        compute, communication = measured.seconds / self._topology.speed, sum(causes.values())
        # Queues let the client work ahead, so replicas wait only if it is slower than they are.
        wait = max(0.0, self._streaming(max(streams.values())) - compute - communication)
        causes |= {"compute": compute, "input": wait}
        bound = max(causes, key=causes.__getitem__)
        return Prediction(len(self._hosts), compute, communication, wait, bound)

    def _collective(self, site: Site) -> dict[str, float]:
        """The seconds of one visit, by their cause."""
        hosts, fabric = self._hosts, self._fabric
        plans = [
            demands(fabric, hosts, estimated_reads(site, members, hosts))
            for members in parties(site, len(hosts))
        ]
        samples = _JITTER_SAMPLES if self._topology.jitter else 1
        seconds = sum(self._carry(plans) for _ in range(samples)) / samples
        causes = max(map(self._besides_the_wire, plans), key=lambda each: sum(each.values()))
        return causes | {"bandwidth": seconds - sum(causes.values())}

    def _carry(self, plans: Sequence[Sequence[Demand]]) -> float:
        network = Network(self._fabric, clock := Clock(), self._chance)
        for rounds in plans:
            network.carry(rounds, (), lambda: None)
        clock.run()
        return clock.now

    def _besides_the_wire(self, rounds: Sequence[Demand]) -> dict[str, float]:
        def handling(demand: Demand) -> float:
            wire = (demand.link_bytes / self._fabric.bandwidths[demand.links]).max(initial=0)
            return demand.lead + (demand.floor if demand.floor > wire else 0)

        return {
            "latency": sum(demand.latency for demand in rounds),
            "messages": sum(map(handling, rounds)),
            "memory": sum(demand.local for demand in rounds),
        }

    def _streaming(self, nbytes: int) -> float:
        """The time that a client on the first host takes to give every replica so many bytes."""
        topology = self._topology
        remote = sum(host > 0 for host in self._hosts)
        far = sum(topology.rack_of(host) > 0 for host in self._hosts)
        return nbytes * max(
            len(self._hosts) / topology.memory_bandwidth,
            remote / min(topology.bandwidth, topology.encryption),
            far / topology.uplink_bandwidth,
        )
