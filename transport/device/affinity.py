"""Which cores a device's thread runs on, and how it therefore waits."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from transport.native.records import Tables, Waiter
from transport.native.spin_policy import ON_A_SHARED_CORE, ON_ITS_OWN_CORE, Patience


def settle(
    thread: int, waiter: Waiter, patience: Patience, seat: int | None, seats: int, tables: Tables
) -> None:
    """Ties the thread to a core if it has one of `seats` that divide evenly among the cores.

    The client is then one thread too many, and the scheduler would often make room for it by
    moving a replica, for which all the others then wait. With cores to spare it does better.
    """
    cores = allowed = sorted(os.sched_getaffinity(0))
    waiter.home = waiter.roams_until_ns = 0
    if seat is not None and len(allowed) > 1 and seats % len(allowed) == 0:
        cores, patience = [allowed[seat % len(allowed)]], ON_ITS_OWN_CORE
        if seats > len(allowed):
            words, patience = allowed[-1] // 64 + 1, ON_A_SHARED_CORE
            waiter.home, waiter.range = (tables.words(_mask(x, words)) for x in (cores, allowed))
            waiter.mask_bytes = 8 * words
    with contextlib.suppress(OSError):  # a sandbox may forbid it
        os.sched_setaffinity(thread, cores)
    waiter.spin_ns, waiter.yield_ns = patience.spin_ns, patience.yield_ns


def _mask(cores: Sequence[int], words: int) -> list[int]:
    return [sum(1 << core % 64 for core in cores if core // 64 == word) for word in range(words)]
