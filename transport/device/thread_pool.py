"""The threads behind `parallel_for`."""

from __future__ import annotations

import ctypes
import threading

from transport.native import pools, waits
from transport.native.library import address_of, native
from transport.native.records import Hand, Pool, Tables
from transport.native.spin_policy import IN_A_RUN, HostWaiter, Patience

_IDLE_NAP_SECONDS = 1.0


class ThreadPool:
    """Fills `pool` and `parallel_for` of `abi.Runtime`, for one caller at a time.

    The caller counts as one of the threads. The others never leave native code until closed.
    """

    def __init__(self, threads: int, patience: Patience = IN_A_RUN) -> None:
        self.threads = threads
        self._waiters = [HostWaiter(patience, _IDLE_NAP_SECONDS) for _ in range(threads)]
        self._hands = [Hand(waiter=waiter.address) for waiter in self._waiters]
        self._tables = Tables()
        self._record = Pool(threads, self._tables.words(map(ctypes.addressof, self._hands)))
        self.address = ctypes.addressof(self._record)
        self.parallel_for = address_of(pools.parallel_for)
        self._helpers = [
            threading.Thread(target=self._help, args=(n,), name=f"replica-pool-{n}", daemon=True)
            for n in range(1, threads)
        ]
        for helper in self._helpers:
            helper.start()

    def _help(self, thread: int) -> None:
        native(pools.help_out)(self.address, thread)

    def close(self) -> None:
        for waiter, hand, helper in zip(self._waiters[1:], self._hands[1:], self._helpers):
            waiter.stop.value = 1
            while helper.is_alive():
                native(waits.rouse)(ctypes.addressof(hand.offer))
                helper.join(0.005)
