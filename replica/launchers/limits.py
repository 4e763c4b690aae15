"""Refuses, before it starts, a cluster that this machine's limits could not hold."""

import resource

from compiler.errors import ResourceExhaustedError
from replica import machine
from transport.messages.descriptors import reserve_descriptors

WORKER_BYTES = 48 << 20  # of private memory, before it does anything
_DESCRIPTORS_PER_NEIGHBOUR = 2  # in whichever process has more: the client, the agent or a worker


def check_host(workers: int, descriptors_each: int = _DESCRIPTORS_PER_NEIGHBOUR) -> None:
    """Raises unless so many workers can run here."""
    if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
        raise ResourceExhaustedError(
            "a worker's shared memory is a very large sparse file, so `ulimit -f` must be unlimited"
        )
    if workers > (most := machine.usable_memory_bytes() // WORKER_BYTES):
        raise ResourceExhaustedError(
            f"this machine's memory holds {most} worker processes at most, not {workers}; raise "
            "its cgroup's limit if it has one, or use fewer workers with more threads each. "
            "simulated_cluster can rehearse more"
        )
    check_descriptors(workers, descriptors_each)


def check_descriptors(workers: int, each: int) -> None:
    """Raises unless this process may have `each` files open for each worker, and lets it."""
    reserve_descriptors(each * workers, f"{workers:,} workers")
