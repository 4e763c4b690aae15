"""Virtual time: things to do, in the order of their times and then of their scheduling."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

Action: TypeAlias = Callable[[], object]
Appointment: TypeAlias = list[Any]  # time, number, action or None, and whether it is work


class Clock:
    """`work` counts the appointments that are not mere timeouts."""

    def __init__(self) -> None:
        self.now = 0.0
        self.work = 0
        self._agenda: list[Appointment] = []
        self._numbers = itertools.count()

    def at(self, time: float, action: Action, *, is_work: bool = True) -> Appointment:
        appointment = [time, next(self._numbers), action, is_work]
        heapq.heappush(self._agenda, appointment)
        self.work += is_work
        return appointment

    def after(self, seconds: float, action: Action, *, is_work: bool = True) -> Appointment:
        return self.at(self.now + seconds, action, is_work=is_work)

    def cancel(self, appointment: Appointment | None) -> None:
        if appointment and appointment[2]:
            appointment[2] = None
            self.work -= appointment[3]

    @property
    def next_time(self) -> float:
        agenda = self._agenda
        while agenda and agenda[0][2] is None:
            heapq.heappop(agenda)
        return agenda[0][0] if agenda else math.inf

    def step(self) -> None:
        """Keeps the appointment at `next_time`, which must just have been read."""
        appointment = heapq.heappop(self._agenda)
        self.now, _, action, is_work = appointment
        appointment[2] = None
        self.work -= is_work
        action()

    def run(self) -> None:
        while self.next_time < math.inf:
            self.step()

    def clear(self) -> None:
        self._agenda.clear()
