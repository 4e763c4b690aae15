"""Applies faults to a cluster that is running: with signals, if its workers are real."""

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
from replica.faults import Crash, Fault, ProcessFault, SlowReplica, checked_seed, drawn

_SLICE_SECONDS = 0.005  # that a slow replica runs for at a time


@contextlib.contextmanager
def inject_faults(client: Client, faults: Iterable[Fault], *, seed: int = 0) -> Iterator[None]:
    """Crashes, pauses and slows the workers of a `local_cluster` during a `with` block.

    Times count from its start. At its end, stopped workers go on and later faults are dropped.
    """
    if not core_of(client).session.link.shares_memory:
        raise InvalidArgumentError(
            "inject_faults signals the workers of a local_cluster; simulated_cluster takes faults="
        )
    over, start, threads = threading.Event(), time.monotonic(), []
    for fault in drawn(faults, checked_seed(seed), client.replicas, [0] * len(client.devices)):
        if not isinstance(fault, ProcessFault):
            raise InvalidArgumentError(
                f"a local cluster has no links, so {type(fault).__name__} needs a simulated one"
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


def _apply(client: Client, fault: ProcessFault, start: float, over: threading.Event) -> None:
    def lasts_until(moment: float) -> bool:
        return not over.wait(None if moment == math.inf else moment - time.monotonic())

    begin, end = (start + seconds for seconds in fault._span)
    if not lasts_until(begin):
        return
    # The worker may be gone, or the client closed. A descriptor never names a later process.
    with contextlib.suppress(ProcessLookupError, ReplicaError), contextlib.ExitStack() as stack:
        worker = os.pidfd_open(client.devices[fault._device].pid)
        stack.callback(os.close, worker)
        if isinstance(fault, Crash):
            return signal.pidfd_send_signal(worker, signal.SIGKILL)
        stopped = (
            _SLICE_SECONDS * (fault.factor - 1) if isinstance(fault, SlowReplica) else math.inf
        )
        while True:
            signal.pidfd_send_signal(worker, signal.SIGSTOP)
            lasts_until(min(end, time.monotonic() + stopped))
            signal.pidfd_send_signal(worker, signal.SIGCONT)
            if time.monotonic() >= end or over.wait(_SLICE_SECONDS):
                return
