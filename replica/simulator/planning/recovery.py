"""`Recovery`: what checkpoints and lost hosts add to a run, and how often to save."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from replica.training.driver import CHECKPOINT_SECONDS

_INTERVALS_TRIED = 400
_MAX_EXPONENT = 700  # beyond which no float holds the expected time


@dataclass(frozen=True)
class Recovery:
    """The costs of keeping a run safe, in seconds.

    The client fetches the state at each checkpoint, and at least once a minute. A lost worker
    costs the steps since that; the client's own host, those since the checkpoint.

    Attributes:
        fetch: To bring the state to the client, and to start the replicas again.
        write: To save it.
        restart: From a failure until steps go on.
        failure_rate: For each host, in a second.
        journal_steps: The most steps whose batches the client keeps, and so between fetches.
    """

    step: float
    fetch: float
    write: float
    restart: float
    hosts: int
    failure_rate: float
    journal_steps: float = math.inf

    @property
    def default_interval(self) -> int:
        """The steps between checkpoints when `run_steps` is left to choose."""
        return max(1, round(CHECKPOINT_SECONDS / self.step))

    def slowdown(self, interval: int, steps: int) -> float:
        """The expected time of so many steps, over their time with no checkpoints or failures."""
        interval = min(interval, steps)
        segment = max(1, min(interval, self.default_interval, self.journal_steps))
        saving = 1 + (self.fetch / segment + self.write / interval) / self.step
        workers = self._repeats(segment * self.step * saving, self.hosts - 1)
        return saving * workers * self._repeats(interval * self.step * saving * workers, 1)

    def best_interval(self, steps: int) -> int:
        intervals = sorted({round(float(x)) for x in np.geomspace(1, steps, _INTERVALS_TRIED)})
        return min(intervals, key=lambda interval: self.slowdown(interval, steps))

    def _repeats(self, seconds: float, hosts: int) -> float:
        """By how much failures lengthen work that each makes begin again, by Daly's formula."""
        if not (rate := self.failure_rate * hosts):
            return 1.0
        if rate * (seconds + self.restart) > _MAX_EXPONENT:
            return math.inf
        return math.exp(rate * self.restart) * math.expm1(rate * seconds) / (rate * seconds)
