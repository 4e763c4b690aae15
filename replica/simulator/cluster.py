"""`simulated_cluster`: an ordinary client whose workers live in this process, in virtual time."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeAlias

from compiler.errors import (
    InvalidArgumentError,
    NotFoundError,
    ReplicaError,
    ResourceExhaustedError,
)
from placer.assignment import assign_devices
from placer.topology import MAX_TEXT_BYTES, Topology
from replica.client.core import Client
from replica.client.feeds import checked_timeout
from replica.client.global_data import GlobalData
from replica.simulator.faults import Fault, checked_seed, drawn
from replica.simulator.link import SimulatedLink
from replica.simulator.world import World
from transport.native.records import MAX_REPLICAS

TopologySource: TypeAlias = Topology | str | os.PathLike[str]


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
        self._session.check_open()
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
    world = World(topology, replicas, devices, seed)
    faults = drawn(faults, seed, replicas, world.hosts)
    client = SimulatedClient(SimulatedLink(world, seed))
    for fault in faults:
        fault.schedule(world)
    return client


def check_replicas(topology: Topology, replicas: int) -> int:
    if (count := topology.check_room("replicas", replicas)) > MAX_REPLICAS:
        raise ResourceExhaustedError(
            f"a cluster has {MAX_REPLICAS:,} replicas at most, not {count:,}"
        )
    return count


def load_topology(source: TopologySource) -> Topology:
    if isinstance(source, Topology):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InvalidArgumentError(
            f"the topology must be a file's path or a Topology, got {reprlib.repr(source)}"
        )
    try:
        with Path(source).open("rb") as file:
            return Topology.parse(file.read(MAX_TEXT_BYTES + 1))
    except OSError as error:
        raise NotFoundError(f"cannot read the topology {source}: {error.strerror}") from None
    except ReplicaError as error:
        raise type(error)(f"{source}: {error}") from None
