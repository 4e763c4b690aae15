"""`local_cluster`: starts workers as child processes, and a coordinator in this process."""

from __future__ import annotations

import contextlib
import resource
import time
from typing import TYPE_CHECKING

from compiler.errors import ResourceExhaustedError
from compiler.validation import check_count
from placer.assignment import assign_devices
from replica._start_up import collector_paused
from replica.coordinator.settings import Timing, checked_threads
from replica.launchers.local.processes import LocalLauncher
from replica.machine import usable_cores, usable_memory_bytes
from transport.messages.private_addresses import private_address

if TYPE_CHECKING:
    from replica.api import Client

_WORKER_BYTES = 48 << 20  # of private memory, before it does anything


def local_cluster(
    replicas: int | None = None, *, devices: int | None = None, threads: int = 1
) -> Client:
    """Starts one worker process per device, and returns their client once all are ready.

    Args:
        replicas: How many copies of each program run together; by default, the usable cores.
        devices: How many workers to start; by default `replicas`. More give more device handles.
        threads: How many threads each replica has.
    """
    threads = checked_threads(threads)
    if devices is not None:
        devices = check_count("devices", devices)
    if replicas is None:
        replicas = min(max(1, usable_cores() // threads), devices or usable_cores())
    replicas = check_count("replicas", replicas)
    devices = devices or replicas
    assign_devices(replicas, 1, devices)
    _check_limits(devices)
    timing, address = Timing.from_environment(), private_address()
    with contextlib.ExitStack() as undo:
        undo.callback(address.close)
        workers = LocalLauncher(str(address), devices, threads)
        undo.callback(workers.close)
        with collector_paused():  # these load while the workers start, which takes as long
            from replica.api import Client
            from replica.coordinator.core import Coordinator
            from replica.coordinator.driver import CoordinatorDriver
            from transport.messages.sockets import Listener
        core = Coordinator(replicas, devices, timing, time.monotonic())
        driver = CoordinatorDriver(core, Listener(address), workers, shares_memory=True)
        undo.pop_all()
    return Client(driver)


def _check_limits(devices: int) -> None:
    if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
        raise ResourceExhaustedError(
            "a worker's shared memory is a very large sparse file, so `ulimit -f` must be unlimited"
        )
    if devices > (most := usable_memory_bytes() // _WORKER_BYTES):
        raise ResourceExhaustedError(
            f"this machine's memory holds {most} worker processes at most, not {devices}; "
            "simulated_cluster can rehearse more"
        )
