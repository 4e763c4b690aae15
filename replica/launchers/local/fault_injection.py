"""`inject_faults`: crashes, pauses and slows the workers of a local cluster, by signals."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
import time
from collections.abc import Iterable, Iterator

from compiler.errors import InvalidArgumentError, ReplicaError
from replica.api import Client, core_of
from replica.faults import Crash, Fault, ProcessFault, ScheduledFault, check_seed, schedule_faults

_SLICE_SECONDS = 0.005  # for which a slow replica runs at a time


@contextlib.contextmanager
def inject_faults(client: Client, faults: Iterable[Fault], *, seed: int = 0) -> Iterator[None]:
    """Crashes, pauses and slows the workers of a `local_cluster` during a `with` block.

    When the block ends, paused workers go on, and faults that have not begun are dropped.

    Args:
        client: The client of a `local_cluster`.
        faults: Any of `Crash`, `Pause` and `SlowReplica`. Their times count from the block's start.
        seed: Picks the time of a fault that gives a range, and the replica of one that names none.
    """
    if not core_of(client).session.link.shares_memory:
        raise InvalidArgumentError(
            "inject_faults signals the workers of a local_cluster; simulated_cluster takes faults="
        )
    over, start, threads = threading.Event(), time.monotonic(), []
    hosts = [0] * len(client.devices)
    for fault in schedule_faults(faults, check_seed(seed), client.replicas, hosts):
        if not issubclass(fault.kind, ProcessFault):
            raise InvalidArgumentError(
                f"a local cluster has no links, so {fault.kind.__name__} needs a simulated one"
            )
        arguments = client, fault, start, over
        threads.append(threading.Thread(target=_apply, args=arguments, name="replica-fault"))
    try:
        for thread in threads:
            thread.start()
        yield
    finally:
        over.set()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()


def _apply(client: Client, fault: ScheduledFault, start: float, over: threading.Event) -> None:
    def sleep_until(moment: float) -> bool:
        """Returns False if the `with` block ended first."""
        return not over.wait(None if moment == math.inf else moment - time.monotonic())

    begin, end = start + fault.start, start + fault.end
    if not sleep_until(begin):
        return
    # The worker may be gone, or the client closed. A descriptor never names a later process.
    with contextlib.suppress(ProcessLookupError, ReplicaError), contextlib.ExitStack() as stack:
        worker = os.pidfd_open(client.devices[fault.targets[0]].pid)
        stack.callback(os.close, worker)
        if issubclass(fault.kind, Crash):
            return signal.pidfd_send_signal(worker, signal.SIGKILL)
        stopped = _SLICE_SECONDS * (fault.factor - 1)
        while True:
            signal.pidfd_send_signal(worker, signal.SIGSTOP)
            sleep_until(min(end, time.monotonic() + stopped))
            signal.pidfd_send_signal(worker, signal.SIGCONT)
            if time.monotonic() >= end or over.wait(_SLICE_SECONDS):
                return
