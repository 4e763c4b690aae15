"""The threads behind `parallel_for`."""

from __future__ import annotations

import ctypes

import compiler
import transport
from transport.native import parallel_loops, waits
from transport.native.library import NativeLibrary
from transport.native.records import PoolRecord, PoolThread, Tables
from transport.native.waits import IN_A_RUN, HostWaiter, SpinPolicy
from transport.threads import service_thread

_IDLE_SLEEP_SECONDS = 1.0
# A process that only runs programs itself need not compile the rest of the transport.
_LIBRARY = NativeLibrary(
    [parallel_loops.parallel_for, parallel_loops.run_pool_thread, waits.wake], [compiler, transport]
)


class ThreadPool:
    """A pool that provides `pool` and `parallel_for` of `abi.Runtime`, to any number of callers.

    The caller counts as one of the threads. The others never leave native code until it is closed.
    """

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._waiters = [HostWaiter(IN_A_RUN, _IDLE_SLEEP_SECONDS) for _ in range(threads)]
        self._members = [PoolThread(waiter=waiter.address) for waiter in self._waiters]
        self._tables = Tables()
        self._record = PoolRecord(threads, self._tables.words(map(ctypes.addressof, self._members)))
        self.address = ctypes.addressof(self._record)
        self.parallel_for = _LIBRARY.address_of(parallel_loops.parallel_for)
        self._helpers = [
            service_thread(f"replica-pool-{n}", self._help, n) for n in range(1, threads)
        ]
        for helper in self._helpers:
            helper.start()

    def _help(self, thread: int) -> None:
        _LIBRARY.function(parallel_loops.run_pool_thread)(self.address, thread)

    @property
    def thread_ids(self) -> list[int]:
        return [helper.native_id or 0 for helper in self._helpers]

    def set_policy(self, policy: SpinPolicy) -> None:
        for waiter in self._waiters:
            policy.apply(waiter.record)

    def close(self) -> None:
        for waiter, member, helper in zip(self._waiters[1:], self._members[1:], self._helpers):
            waiter.stop.value = 1
            while helper.is_alive():
                _LIBRARY.function(waits.wake)(ctypes.addressof(member.offer))
                helper.join(0.005)
