"""A simulated worker's CPU, which faults can slow or stop in the middle of its work."""

from __future__ import annotations

import math

from replica.simulator.clock import Action, ScheduledAction, VirtualClock


class VirtualCpu:
    def __init__(self, clock: VirtualClock) -> None:
        self._clock = clock
        self._factors: list[float] = []
        self._slowdown = 1.0
        self._then: Action | None = None
        self._left = self._since = 0.0
        self._end: ScheduledAction | None = None
        self._deferred: list[Action] = []

    def spend(self, seconds: float, then: Action) -> None:
        """Begins the one piece of work that it can do at a time."""
        self._then, self._left, self._since = then, seconds, self._clock.now
        if self._slowdown < math.inf:
            self._end = self._clock.at(self._since + seconds * self._slowdown, self._finish)

    def abandon(self) -> None:
        self._clock.cancel(self._end)
        self._then = None

    def when_awake(self, action: Action) -> None:
        if self._slowdown < math.inf:
            action()
        else:
            self._deferred.append(action)

    def slow(self, factor: float) -> Action:
        """Gives the way to undo it. An infinite factor is a pause."""

        def undo() -> None:
            self._factors.remove(factor)
            self._change_pace()

        self._factors.append(factor)
        self._change_pace()
        return undo

    def _change_pace(self) -> None:
        left, then = self._left - (self._clock.now - self._since) / self._slowdown, self._then
        self._slowdown = math.prod(self._factors)
        self.abandon()
        if then:
            self.spend(max(0.0, left), then)
        deferred, self._deferred = self._deferred, []
        for action in deferred:
            self.when_awake(action)

    def _finish(self) -> None:
        then, self._then = self._then, None
        assert then
        then()
