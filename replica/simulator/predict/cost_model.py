"""`CostModel`: what a measured program's collectives and feeds add to its compute time."""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from compiler.runtime.abi import Entry
from compiler.runtime.program import Program, Site
from placer.topology import Topology
from replica.simulator.clock import VirtualClock
from replica.simulator.network import link_load
from replica.simulator.network.link_load import Fabric, LinkLoad, ReplicaGroup, collective_loads
from replica.simulator.network.sharing import SimulatedNetwork
from replica.simulator.predict.forecast import Prediction
from replica.simulator.predict.measurement import Measurement

_JITTER_DRAWS = 16  # at least, for each round of a site; every group makes its own


class CostModel:
    """Predicts times on a topology, with replica r on `hosts[r]`.

    Replicas are taken to keep in step, so all of a site's groups use the links at once.
    """

    def __init__(self, topology: Topology, hosts: Sequence[int], seed: int = 0) -> None:
        self._topology, self._hosts, self._rng = topology, hosts, random.Random(seed)
        self._fabric = Fabric(topology, max(self._hosts) + 1)

    def predict(self, program: Program, measured: Measurement, fed_bytes: int) -> Prediction:
        visits = Counter[Site]()  # sites that differ in name alone are modelled once
        for number, count in measured.visits.items():
            visits[replace(program.sites[number], label="", reducer="", combiners=())] += count
        causes: dict[str, float] = dict.fromkeys(("latency", "bandwidth", "messages", "memory"), 0)
        streams = {Entry.INFEED: fed_bytes, Entry.OUTFEED: 0}
        for site, count in visits.items():
            if site.entry is Entry.COLLECTIVE:
                for cause, seconds in self.collective(site).items():
                    causes[cause] += count * seconds
            elif site.entry in streams and site.shape is not None:
                streams[site.entry] += count * site.shape.nbytes
        compute, communication = measured.seconds / self._topology.speed, sum(causes.values())
        # Queues let the client work ahead, so replicas wait only if it is slower than they are.
        wait = max(0.0, self._streaming_seconds(max(streams.values())) - compute - communication)
        causes |= {"compute": compute, "input": wait}
        bound = max(causes, key=causes.__getitem__)
        return Prediction(len(self._hosts), compute, communication, wait, bound)

    def collective(self, site: Site) -> dict[str, float]:
        """The seconds of one visit, by their cause."""
        hosts, fabric = self._hosts, self._fabric
        plans = [collective_loads(group, hosts, fabric) for group in self._groups(site)]
        samples = -(-_JITTER_DRAWS // len(plans)) if self._topology.jitter else 1
        seconds = sum(self._carry_seconds(plans) for _ in range(samples)) / samples
        causes = max(map(self._non_wire_seconds, plans), key=lambda each: sum(each.values()))
        return causes | {"bandwidth": seconds - sum(causes.values())}

    def _groups(self, site: Site) -> list[ReplicaGroup]:
        """The groups to model. Those on one host share no link, so one of each size is enough."""
        spread, local = [], {}
        for group in link_load.replica_groups(site, len(self._hosts)):
            if len({self._hosts[member] for member in group.members}) > 1:
                spread.append(group)
            else:
                local[len(group.members), len(group.site.groups)] = group
        return [*spread, *local.values()]

    def _carry_seconds(self, plans: Sequence[Sequence[LinkLoad]]) -> float:
        network = SimulatedNetwork(self._fabric, clock := VirtualClock(), self._rng)
        for rounds in plans:
            network.carry(rounds, (), lambda: None)
        clock.run()
        return clock.now

    def _non_wire_seconds(self, rounds: Sequence[LinkLoad]) -> dict[str, float]:
        def message_seconds(load: LinkLoad) -> float:
            wire = load.wire_seconds(self._fabric.bandwidths)
            return load.unoverlapped + (load.device_bound if load.device_bound > wire else 0)

        return {
            "latency": sum(load.latency for load in rounds),
            "messages": sum(map(message_seconds, rounds)),
            "memory": sum(load.local for load in rounds),
        }

    def _streaming_seconds(self, nbytes: int) -> float:
        """The time that a client on the first host takes to give every replica so many bytes."""
        topology = self._topology
        remote = sum(host > 0 for host in self._hosts)
        far = sum(topology.rack_of(host) > 0 for host in self._hosts)
        return nbytes * max(
            len(self._hosts) / topology.memory_bandwidth,
            remote / min(topology.bandwidth, topology.encryption),
            far / topology.uplink_bandwidth,
        )
