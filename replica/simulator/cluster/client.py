"""`simulated_cluster`: an ordinary client whose workers live in this process, in virtual time."""

from __future__ import annotations

from collections.abc import Iterable

from compiler.errors import InvalidArgumentError
from placer.assignment import assign_devices
from replica.api import Client, core_of
from replica.client.running.preparation import checked_timeout
from replica.faults import Fault, check_seed, schedule_faults
from replica.simulator.cluster.link import SimulatedLink
from replica.simulator.cluster.simulation import Simulation
from replica.simulator.limits import check_replicas, max_replicas
from replica.topology_files import TopologySource, load_topology


class SimulatedClient(Client):
    """The client of a simulated cluster, as `simulated_cluster` returns it.

    It has every method of `Client`. Its timeouts, profiles and timelines are in virtual time, which
    passes only while a call waits, and in `sleep`.
    """

    def __init__(self, link: SimulatedLink) -> None:
        super().__init__(link)
        self._link = link

    @property
    def now(self) -> float:
        """The virtual seconds since the cluster started."""
        return self._link.now()

    def sleep(self, seconds: float) -> None:
        """Lets `seconds` of virtual time pass, during which runs and faults go on."""
        core_of(self).session.check_open()
        if (checked := checked_timeout(seconds)) is None:
            raise InvalidArgumentError(f"sleep needs a finite number of seconds, got {seconds!r}")
        self._link.sleep(checked)


def simulated_cluster(
    topology: TopologySource,
    *,
    replicas: int | None = None,
    seed: int = 0,
    faults: Iterable[Fault] = (),
    devices: int | None = None,
) -> SimulatedClient:
    """Starts a simulated cluster in this process, and returns its client.

    It runs the real compiled code, coordinator, workers and collective plans in virtual time, so it
    computes the same values as a real cluster of that topology.

    Args:
        topology: The path of a topology file, or a `Topology`.
        replicas: How many replicas each program has; by default, one on each device.
        seed: Decides the jitter, whatever the faults leave open, and the runs' random numbers.
        faults: The faults to inject. Their times count from when the cluster is ready.
        devices: How many of the topology's devices get a worker; by default, all.
    """
    topology, seed = load_topology(topology), check_seed(seed)
    if devices is not None:
        devices = topology.check_room("devices", devices)
    if replicas is None:
        replicas = devices or topology.devices
    replicas = check_replicas(topology, replicas)
    devices = devices or max_replicas(topology)
    assign_devices(replicas, 1, check_replicas(topology, devices))
    simulation = Simulation(topology, replicas, devices, seed)
    scheduled = schedule_faults(faults, seed, replicas, simulation.hosts)
    client = SimulatedClient(SimulatedLink(simulation, seed))
    for fault in scheduled:
        simulation.schedule(fault)
    return client
