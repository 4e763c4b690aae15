"""Starts a run on the devices of one host through shared memory, and waits for it."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.errors import FailedPreconditionError, ResourceExhaustedError
from transport.memory import DeviceMemory
from transport.native import launches
from transport.native.library import native
from transport.native.records import MAX_ARGUMENTS, Request, Tables
from transport.status import Code
from transport.waiting import FOR_A_RUN, NAP_SECONDS, HostWaiter, deadline_after

_MAX_NAPS = 4  # in one native call, so that Python gets to see signals


@dataclass(frozen=True)
class Outcome:
    code: Code
    nanoseconds: int
    cycles: int


class Launcher:
    """Gives every device the same request. It serves one thread at a time.

    A run's number is the same on all replicas and above all earlier ones. A run may start only
    when the one before has ended on every replica, on other hosts too. `arguments` holds a native
    u64 for each leaf; like `result_block` and `counters`, those are offsets into the heap.
    """

    def __init__(self, memories: Sequence[DeviceMemory]) -> None:
        self._controls = [memory.control for memory in memories]
        self._tables = Tables()
        self._devices = self._tables.words(memory.address for memory in memories), len(memories)
        self._request = Request()
        self._request_address = ctypes.addressof(self._request)
        self._waiter = HostWaiter(FOR_A_RUN)
        self._post_and_await = native(launches.post_and_await)

    def _fill(
        self, run: int, slot: int, seed: int, block: int, arguments: bytes, counters: int
    ) -> None:
        if len(arguments) > 8 * MAX_ARGUMENTS:
            raise ResourceExhaustedError(
                f"a run has {len(arguments) // 8:,} argument arrays; the limit is {MAX_ARGUMENTS:,}"
            )
        Request.__init__(self._request, run, slot, seed, block, counters, len(arguments) >> 3)

    def start(
        self,
        run: int,
        slot: int,
        seed: int,
        result_block: int,
        arguments: bytes,
        counters: int | None = None,
    ) -> None:
        self._fill(run, slot, seed, result_block, arguments, -1 if counters is None else counters)
        if native(launches.post)(*self._devices, self._request_address, arguments) == Code.BUSY:
            raise _busy()

    def run(
        self, run: int, slot: int, seed: int, result_block: int, arguments: bytes, timeout: float
    ) -> int:
        """Starts and waits in one native call. Returns the longest device's nanoseconds.

        If it returns -1, the run has failed or goes on, which `wait` and `outcomes` will tell. It
        waits a tenth of a second at most.
        """
        self._fill(run, slot, seed, result_block, arguments, -1)
        waiter = self._waiter
        waiter.allow(timeout)
        if timeout > NAP_SECONDS:
            waiter.record.naps_left = int(min(timeout / NAP_SECONDS, _MAX_NAPS))
        nanoseconds: int = self._post_and_await(
            *self._devices, self._request_address, arguments, waiter.address
        )
        if nanoseconds == -Code.BUSY:
            raise _busy()
        return nanoseconds

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the run has ended everywhere. It returns early once one device has failed."""
        for _ in self._waiter.attempts(deadline_after(timeout)):
            if native(launches.await_all)(*self._devices, self._waiter.address) >= 0:
                return True
            outcomes = self.outcomes()
            if any(outcome and outcome.code is not Code.OK for outcome in outcomes):
                return all(outcomes)
        return False

    def join(self, timeout: float | None = None) -> bool:
        """Like `wait`, but goes on waiting for the others after a failure."""
        for _ in self._waiter.attempts(deadline_after(timeout)):
            native(launches.await_all)(*self._devices, self._waiter.address)
            if all(self.outcomes()):
                return True
        return False

    def outcomes(self) -> list[Outcome | None]:
        """How the last run ended on each device, or None where it has not."""
        return [
            Outcome(Code(control.code), control.nanoseconds, control.cycles)
            if control.finished.value == control.posted.value
            else None
            for control in self._controls
        ]

    @property
    def cycles(self) -> int:
        """Of the last run, on the device that took longest."""
        return max([control.cycles for control in self._controls])


def _busy() -> FailedPreconditionError:
    return FailedPreconditionError("a device has not finished its previous run")
