"""`simulated_cluster`: an ordinary client whose workers live in this process, in virtual time."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from compiler.errors import (
    InvalidArgumentError,
    ResourceExhaustedError,
)
from placer.assignment import assign_devices
from placer.topology import Topology
from replica.api import Client, core_of
from replica.client.buffers.global_data import GlobalData
from replica.client.running.arguments import checked_timeout
from replica.faults import Fault, checked_seed, drawn
from replica.simulator.cluster.link import SimulatedLink
from replica.simulator.cluster.simulation import Simulation
from replica.topology_files import TopologySource, load_topology
from transport.native.records import MAX_REPLICAS


class SimulatedClient(Client):
    """Its timeouts, profiles and timelines are all in virtual time."""

    def __init__(self, link: SimulatedLink) -> None:
        super().__init__(link)
        self._link = link

    @property
    def now(self) -> float:
        """Virtual seconds since the cluster started."""
        return self._link.now()

    def sleep(self, seconds: float) -> None:
        """Lets virtual time pass. Otherwise it does so only while a call waits."""
        core_of(self).session.check_open()
        if (checked := checked_timeout(seconds)) is None:
            raise InvalidArgumentError(f"sleep needs a finite number of seconds, got {seconds!r}")
        self._link.sleep(checked)

    def execute_async(self, *arguments: Any, **options: Any) -> Future[GlobalData]:
        self._link.runs.add(run := super().execute_async(*arguments, **options))
        return run


def simulated_cluster(
    topology: TopologySource,
    *,
    replicas: int | None = None,
    seed: int = 0,
    faults: Iterable[Fault] = (),
    devices: int | None = None,
) -> SimulatedClient:
    """Runs the real code, coordinator and collective plans on a cluster that need not exist.

    Args:
        topology: A topology file, or a `Topology`.
        replicas: By default, one on each device.
        seed: Of the jitter, of whatever the faults leave open, and of the runs' random numbers.
        faults: Their times count from when the cluster is ready.
        devices: How many of the topology's devices get a worker; by default, all.
    """
    topology, seed = load_topology(topology), checked_seed(seed)
    if devices is not None:
        devices = topology.check_room("devices", devices)
    if replicas is None:
        replicas = devices or topology.devices
    replicas = check_replicas(topology, replicas)
    devices = devices or min(topology.devices, MAX_REPLICAS)
    assign_devices(replicas, 1, check_replicas(topology, devices))
    world = Simulation(topology, replicas, devices, seed)
    faults = drawn(faults, seed, replicas, world.hosts)
    client = SimulatedClient(SimulatedLink(world, seed))
    for fault in faults:
        fault._schedule(world)
    return client


def check_replicas(topology: Topology, replicas: int) -> int:
    if (count := topology.check_room("replicas", replicas)) > MAX_REPLICAS:
        raise ResourceExhaustedError(
            f"a cluster has {MAX_REPLICAS:,} replicas at most, not {count:,}"
        )
    return count
