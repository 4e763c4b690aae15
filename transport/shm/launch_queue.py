"""Starts a run on the devices of one host through shared memory, and waits for it."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.errors import FailedPreconditionError, ReplicaError, ResourceExhaustedError
from transport.native import launches
from transport.native.library import native
from transport.native.records import MAX_ARGUMENTS, LaunchGroup, Tables
from transport.native.waits import FOR_A_RUN, HostWaiter, deadline_after
from transport.shm.device_memory import DeviceMemory
from transport.status import Code

_LONE_SLEEP_NS = 10**9
_pack_request = struct.Struct("qqQqqqq").pack  # the fields of `records.LaunchRequest`


@dataclass(frozen=True)
class Outcome:
    """How a run ended on one device, and how long it took."""

    code: Code
    nanoseconds: int
    cycles: int


class LaunchQueue:
    """Posts one run at a time to a group of devices on this host. It is not thread-safe.

    A run's number is the same on all replicas and above all earlier ones. A run may start only when
    the one before has ended on every replica, on other hosts too. `results` and `arguments` hold
    a native u64 for each leaf; like `counters` and `events`, those are heap offsets.
    """

    def __init__(self, memories: Sequence[DeviceMemory]) -> None:
        self._controls = [memory.control for memory in memories]
        self._tables = Tables()
        self._waiter = HostWaiter(FOR_A_RUN)
        table = self._tables.words(memory.address for memory in memories)
        self._group = LaunchGroup(len(memories), table, self._waiter.address, FOR_A_RUN.yield_ns)
        self._address = ctypes.addressof(self._group)
        self._post_and_await = native(launches.post_and_await)

    def start(
        self,
        run: int,
        slot: int,
        seed: int,
        results: bytes,
        arguments: bytes,
        counters: int | None = None,
        events: int = -1,
    ) -> None:
        """Starts a run without waiting for it."""
        records = -1 if counters is None else counters, events
        request = _pack_request(run, slot, seed, *records, len(arguments) >> 3, len(results) >> 3)
        if code := native(launches.post)(self._address, request, offsets := arguments + results):
            raise _refusal(code, offsets)

    def run(
        self,
        run: int,
        slot: int,
        seed: int,
        results: bytes,
        arguments: bytes,
        timeout: float,
        events: int = -1,
    ) -> int:
        """Starts and waits in one native call. Returns the longest device's nanoseconds.

        If it returns -1, the run has failed or goes on, which `join` and `outcomes` will tell. It
        waits a tenth of a second at most, so that Python gets to see signals.
        """
        request = _pack_request(run, slot, seed, -1, events, len(arguments) >> 3, len(results) >> 3)
        offsets = arguments + results
        timeout_ns = int(timeout * 1e9) if timeout < 0.1 else 100_000_000
        nanoseconds: int = self._post_and_await(self._address, request, offsets, timeout_ns)
        if nanoseconds < -1:
            raise _refusal(-nanoseconds, offsets)
        return nanoseconds

    def join(self, timeout: float | None = None) -> bool:
        """Waits for the run to end on every device, well or not. Returns whether it did in time."""
        for _ in self._waiter.attempts(deadline_after(timeout)):
            native(launches.await_all)(self._address)
            if all(self.outcomes()):
                return True
        return False

    def join_alone(self) -> None:
        """Waits for a run that no other thread or process waits for, and sees no signals.

        It wakes rarely, as each time it would take a core from a replica, and hold up all the rest.
        """
        record = self._waiter.record
        record.sleeps_left, record.sleep_ns = -1, _LONE_SLEEP_NS
        native(launches.await_all)(self._address)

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
        """The cycles of the last run that was waited for, on the device that took longest."""
        return self._group.cycles


def _refusal(code: int, offsets: bytes) -> ReplicaError:
    if code == Code.BUSY:
        return FailedPreconditionError("a device has not finished its previous run")
    return ResourceExhaustedError(
        f"a run has {len(offsets) // 8:,} arrays in and out; the limit is {MAX_ARGUMENTS:,}"
    )
