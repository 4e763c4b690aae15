"""`CollectiveCosts`: how long a program's collectives take, and how busy they keep each link."""

from __future__ import annotations

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from compiler.hlo.types import Array
from compiler.runtime.program import Site
from placer.topology import Topology
from replica.simulator.clock import VirtualClock
from replica.simulator.network import link_load
from replica.simulator.network.link_load import Fabric, LinkLoad, ReplicaGroup, collective_loads
from replica.simulator.network.sharing import SimulatedNetwork

_JITTER_DRAWS = 16  # at least, for each round of a site; every group makes its own


class NetworkFactors(NamedTuple):
    """What the time that collectives spend on each resource is multiplied by."""

    latency: float = 1.0
    bandwidth: float = 1.0
    messages: float = 1.0
    memory: float = 1.0

    def apply(self, load: LinkLoad) -> LinkLoad:
        return replace(
            load,
            link_bytes=load.link_bytes * self.bandwidth,
            latency=load.latency * self.latency,
            window_bound=load.window_bound * self.latency,
            unoverlapped=load.unoverlapped * self.messages,
            device_bound=load.device_bound * self.messages,
            local=load.local * self.memory,
        )


AS_STATED = NetworkFactors()


class CollectiveCosts:
    """Times collectives on a topology, with replica r on `hosts[r]`.

    Replicas are taken to keep in step, so all of a site's groups use the links at once.
    """

    def __init__(self, topology: Topology, hosts: Sequence[int], seed: int = 0) -> None:
        self._hosts, self._seed = hosts, seed
        self.fabric = Fabric(topology, max(hosts) + 1)
        self._rounds: dict[Site, list[list[LinkLoad]]] = {}  # of each group
        self._seconds: dict[tuple[Site, NetworkFactors], float] = {}

    def seconds(self, site: Site, factors: NetworkFactors = AS_STATED) -> float:
        """The time of one visit."""
        if (key := (_unnamed(site), factors)) not in self._seconds:
            groups = [list(map(factors.apply, rounds)) for rounds in self._loads(site)]
            samples = -(-_JITTER_DRAWS // len(groups)) if self.fabric.topology.jitter else 1
            rng = random.Random(self._seed)
            self._seconds[key] = sum(self._carry(groups, rng) for _ in range(samples)) / samples
        return self._seconds[key]

    def link_bytes(self, site: Site) -> Array:
        """The bytes that one visit puts on each link."""
        totals = np.zeros(len(self.fabric.bandwidths))
        for rounds in self._loads(site):
            for load in rounds:
                totals[load.links] += load.link_bytes
        return totals

    def handling_seconds(self, site: Site) -> float:
        """The time for which one visit's messages keep the busiest device's core."""
        return max(
            sum(load.unoverlapped + load.device_bound for load in rounds)
            for rounds in self._loads(site)
        )

    def first_latency(self, site: Site) -> float:
        """That of its first round, which is 0 if hosts begin by summing their own."""
        return min(rounds[0].latency if rounds else 0 for rounds in self._loads(site))

    def _loads(self, site: Site) -> list[list[LinkLoad]]:
        if (site := _unnamed(site)) not in self._rounds:
            groups = self._groups(site)
            self._rounds[site] = [collective_loads(g, self._hosts, self.fabric) for g in groups]
        return self._rounds[site]

    def _groups(self, site: Site) -> list[ReplicaGroup]:
        """The groups to model. Those on one host share no link, so one of each size is enough."""
        spread, local = [], {}
        for group in link_load.replica_groups(site, len(self._hosts)):
            if len({self._hosts[member] for member in group.members}) > 1:
                spread.append(group)
            else:
                local[len(group.members), len(group.site.groups)] = group
        return [*spread, *local.values()]

    def _carry(self, groups: Sequence[Sequence[LinkLoad]], rng: random.Random) -> float:
        network = SimulatedNetwork(self.fabric, clock := VirtualClock(), rng)
        for rounds in groups:
            network.carry(rounds, (), lambda: None)
        clock.run()
        return clock.now


def _unnamed(site: Site) -> Site:
    """Sites that differ in name alone are modelled once."""
    return replace(site, label="", reducer="", combiners=())
