"""Fills in a simulated run's profile and timeline, with virtual nanoseconds for cycles."""

from __future__ import annotations

import numpy as np

from compiler.hlo.types import Array
from replica.client import timeline
from replica.simulator.programs import SharedProgram


class Recording:
    """The program notes which steps ran. Their times are put right here, stretch by stretch."""

    def __init__(self, program: SharedProgram, block: Array, calls: Array) -> None:
        self._program, self._calls = program, calls
        words = block.view(np.uint64)
        self._counters, self._events = words[: 2 * len(calls)], words[2 * len(calls) :]
        self.events_address: int = self._events.ctypes.data
        self._seconds, self._calls_before = np.zeros(len(calls)), calls.copy()
        self._seen = 0

    def note(self, site: int | None, arrived: float, began: float, ended: float) -> None:
        """The program came to a site, if it had begun, and then left it for a stretch of work."""
        costs = self._program.picoseconds / 1e12
        nominal = costs * (self._calls - self._calls_before)
        slowdown = (ended - began) / (nominal.sum() or 1)
        self._seconds += nominal * slowdown
        if site is not None:
            self._seconds[self._program.step_of[site]] += began - arrived
        self._counters[::2], self._counters[1::2] = np.rint(self._seconds * 1e9), self._calls
        self._calls_before[:] = self._calls
        events = timeline.events_in(self._events)[self._seen :]
        self._seen += len(events)
        if len(events):
            edges = began + slowdown * np.cumulative_sum(costs[events[:, 0]], include_initial=True)
            edges[0] = arrived  # a site's step is noted as it ends, and so comes first
            events[:, 1], events[:, 2] = np.rint(edges[:-1] * 1e9), np.rint(edges[1:] * 1e9)
