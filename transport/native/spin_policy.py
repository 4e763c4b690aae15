"""How long each kind of thread spins and yields before it sleeps."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from transport.native.records import StatusRecord, Waiter

SLEEP_SECONDS = 0.025  # the longest that a waiter goes without checking for an abort

Check = Callable[[], object]


@dataclass(frozen=True)
class SpinPolicy:
    """How long a waiting thread spins, and until when it yields, from the start of the wait.

    Waking a sleeper takes tens of microseconds, while a yield takes one and still hands the core to
    any thread that can use it. So the spin is short, and there is none on an oversubscribed host.
    """

    spin_ns: int
    yield_ns: int

    def waiter(self, abort_address: int, status: StatusRecord, sleep_seconds: float) -> Waiter:
        """Returns a waiter with this policy and no time limit."""
        return Waiter(
            spin_ns=self.spin_ns,
            yield_ns=self.yield_ns,
            sleep_ns=round(sleep_seconds * 1e9),
            sleeps_left=-1,
            abort=abort_address,
            status=ctypes.addressof(status),
        )


IN_A_RUN = SpinPolicy(spin_ns=2_000, yield_ns=1_000_000)
ON_ITS_OWN_CORE = SpinPolicy(spin_ns=10_000, yield_ns=1_000_000)
ON_A_SHARED_CORE = SpinPolicy(spin_ns=0, yield_ns=1_000_000)
OVERSUBSCRIBED = SpinPolicy(spin_ns=0, yield_ns=200_000)
BETWEEN_RUNS = SpinPolicy(spin_ns=0, yield_ns=200_000)
FOR_A_RUN = SpinPolicy(spin_ns=0, yield_ns=100_000)
FOR_A_QUEUE = SpinPolicy(spin_ns=0, yield_ns=20_000)


class HostWaiter:
    """A `Waiter` for a thread that runs no program. Setting `stop` aborts its waits."""

    def __init__(self, policy: SpinPolicy, sleep_seconds: float = SLEEP_SECONDS) -> None:
        self.stop = ctypes.c_int64()
        self._status = StatusRecord()
        self._policy = policy
        self.record = policy.waiter(ctypes.addressof(self.stop), self._status, sleep_seconds)
        self.address = ctypes.addressof(self.record)

    def limit_next_call(self, seconds: float) -> None:
        """Lets the next native call sleep once, for at most `seconds`, or never if that is 0."""
        record = self.record
        record.sleeps_left = seconds > 0
        record.sleep_ns = int((seconds if seconds < SLEEP_SECONDS else SLEEP_SECONDS) * 1e9)
        record.yield_ns = self._policy.yield_ns

    def attempts(self, deadline: float, check: Check | None = None) -> Iterator[None]:
        """Yields before each native call until the deadline, so Python sees signals in between."""
        self.limit_next_call(deadline - time.monotonic())
        yield
        while (left := deadline - time.monotonic()) > 0:
            if check is not None:
                check()
            self.limit_next_call(left)
            self.record.yield_ns = 0  # this wait has already proved long
            yield


def deadline_after(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout
