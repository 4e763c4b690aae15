"""`VirtualClock`: the simulator's queue of events, ordered by time and then by scheduling."""

from __future__ import annotations

import heapq
import math
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

DeferredCall: TypeAlias = Callable[[], object]
ScheduledAction: TypeAlias = list[Any]  # its action or None, and whether it is work


class VirtualClock:
    """A discrete-event clock. `work` counts the scheduled actions that are not mere timeouts.

    Replicas in step are due at the same instants, so the heap holds each instant once.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self.work = 0
        self._instants: list[float] = []
        self._due: dict[float, deque[ScheduledAction]] = {}

    def at(self, time: float, action: DeferredCall, *, is_work: bool = True) -> ScheduledAction:
        if (due := self._due.get(time)) is None:
            due = self._due[time] = deque()
            heapq.heappush(self._instants, time)
        due.append(scheduled := [action, is_work])
        self.work += is_work
        return scheduled

    def after(
        self, seconds: float, action: DeferredCall, *, is_work: bool = True
    ) -> ScheduledAction:
        return self.at(self.now + seconds, action, is_work=is_work)

    def cancel(self, scheduled: ScheduledAction | None) -> None:
        if scheduled and scheduled[0]:
            scheduled[0] = None
            self.work -= scheduled[1]

    @property
    def next_time(self) -> float:
        while self._instants:
            due = self._due[self._instants[0]]
            while due and due[0][0] is None:
                due.popleft()
            if due:
                return self._instants[0]
            del self._due[heapq.heappop(self._instants)]
        return math.inf

    def step(self) -> None:
        """Does the actions that are due at `next_time`, which must just have been read."""
        self.now = self._instants[0]
        due = self._due[self.now]
        for _ in range(len(due)):
            action, is_work = scheduled = due.popleft()
            if action:
                scheduled[0] = None
                self.work -= is_work
                action()

    def run(self) -> None:
        while self.next_time < math.inf:
            self.step()

    def clear(self) -> None:
        self._instants.clear()
        self._due.clear()
