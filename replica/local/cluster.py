"""Starts a local cluster."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from compiler.errors import ResourceExhaustedError
from placer.assignment import assign_devices, check_count
from replica.coordinator.core import Coordinator
from replica.coordinator.shell import Shell
from replica.coordinator.sizes import checked_threads
from replica.coordinator.timing import Timing
from replica.local.machine import usable_cores, usable_memory_bytes
from replica.local.processes import LocalLauncher
from transport.sockets import Listener, private_address

if TYPE_CHECKING:
    from replica.client.core import Client

_WORKER_BYTES = 48 << 20  # of private memory, before it does anything


def local_cluster(
    replicas: int | None = None, *, devices: int | None = None, threads: int = 1
) -> Client:
    """Starts one worker process per device, and returns their client once all are ready.

    Args:
        replicas: How many copies of each program run together; by default, the usable cores.
        devices: By default `replicas`. More allow several device handles.
        threads: For each replica.
    """
    threads = checked_threads(threads)
    if devices is not None:
        devices = check_count("devices", devices)
    if replicas is None:
        replicas = min(max(1, usable_cores() // threads), devices or usable_cores())
    replicas = check_count("replicas", replicas)
    devices = devices or replicas
    assign_devices(replicas, 1, devices)
    _check_size(devices)
    core = Coordinator(replicas, devices, Timing.from_environment(), time.monotonic())
    listener, launcher = Listener(private_address()), LocalLauncher(devices, threads)
    try:
        launcher.start(listener.address)
        from replica.client.core import Client  # loads while the workers do
    except BaseException:
        launcher.close()
        listener.close()
        raise
    return Client(Shell(core, listener, launcher, shares_memory=True))


def _check_size(devices: int) -> None:
    if devices > (most := usable_memory_bytes() // _WORKER_BYTES):
        raise ResourceExhaustedError(
            f"this machine's memory holds {most} worker processes at most, not {devices}; "
            "simulated_cluster can rehearse more"
        )
