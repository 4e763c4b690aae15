"""How long each kind of thread spins and yields before it sleeps."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from transport.native.records import Waiter, Whereabouts

NAP_SECONDS = 0.025  # the longest that a waiter goes without checking for an abort

Check = Callable[[], object]


@dataclass(frozen=True)
class Patience:
    """Both count from the start of a wait.

    Waking a sleeper takes tens of microseconds, while a yield takes one and still hands the core to
    anybody who can use it. So only a short spin keeps the core, and a crowded host gets none.
    """

    spin_ns: int
    yield_ns: int


IN_A_RUN = Patience(spin_ns=2_000, yield_ns=1_000_000)
ON_ITS_OWN_CORE = Patience(spin_ns=10_000, yield_ns=1_000_000)
ON_A_SHARED_CORE = Patience(spin_ns=0, yield_ns=1_000_000)
CROWDED = Patience(spin_ns=0, yield_ns=200_000)
BETWEEN_RUNS = Patience(spin_ns=0, yield_ns=200_000)
FOR_A_RUN = Patience(spin_ns=0, yield_ns=100_000)
FOR_A_QUEUE = Patience(spin_ns=0, yield_ns=20_000)


class HostWaiter:
    """A `Waiter` for a thread that reports to no device, and stops when its own flag is raised."""

    def __init__(self, patience: Patience, nap_seconds: float = NAP_SECONDS) -> None:
        self.stop = ctypes.c_int64()
        self._whereabouts = Whereabouts()
        self._patience = patience
        self.record = Waiter(
            spin_ns=patience.spin_ns,
            yield_ns=patience.yield_ns,
            nap_ns=round(nap_seconds * 1e9),
            naps_left=-1,
            abort=ctypes.addressof(self.stop),
            whereabouts=ctypes.addressof(self._whereabouts),
        )
        self.address = ctypes.addressof(self.record)

    def allow(self, seconds: float) -> None:
        """Lets the next native call take one nap of this length at most, or none if it is 0."""
        record = self.record
        record.naps_left = seconds > 0
        record.nap_ns = int(seconds * 1e9) if seconds < NAP_SECONDS else int(NAP_SECONDS * 1e9)
        record.yield_ns = self._patience.yield_ns

    def attempts(self, deadline: float, check: Check | None = None) -> Iterator[None]:
        """Arms the waiter for one native call after another, so that signals are seen between."""
        self.allow(deadline - time.monotonic())
        yield
        while (left := deadline - time.monotonic()) > 0:
            if check is not None:
                check()
            self.allow(left)
            self.record.yield_ns = 0  # this wait has already proved long
            yield


def deadline_after(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout
