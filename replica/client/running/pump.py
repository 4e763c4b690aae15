"""Serves the host's end of many queues from one thread, for as long as a run lasts."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from compiler.errors import DeadlineExceededError
from compiler.hlo.values import HostValue
from replica.client.devices.logical_device import LogicalDevice
from replica.client.running.host_queues import HostQueue
from replica.protocol.messages import QueueName

_IDLE_SECONDS = 0.005
_BURST = 64  # values through one queue, before the others have their turn

T = TypeVar("T")


class Producer:
    """Puts values into one replica's queue as it finds room.

    With `closes_infeed`, a run that reads past the last value fails rather than waits.
    """

    def __init__(
        self,
        device: LogicalDevice,
        replica: int,
        queue: QueueName,
        values: Iterable[HostValue],
        *,
        closes_infeed: bool = False,
    ) -> None:
        self.device, self.replica, self.queue = device, replica, queue
        self._values, self._closes_infeed = iter(values), closes_infeed
        self._read_next()

    @property
    def is_exhausted(self) -> bool:
        return not self._next

    def move(self) -> None:
        """Passes one value, or raises `DeadlineExceededError` if the queue is full."""
        HostQueue(self.device, self.replica, self.queue, 0).put(self._next[0])
        self._read_next()

    def _read_next(self) -> None:
        self._next = list(itertools.islice(self._values, 1))
        if self.is_exhausted and self._closes_infeed:
            self.device.await_workers().access(self.replica).close_infeed()


class Consumer:
    """Takes the values of one replica's queue as they come, and hands each to `accept`."""

    is_exhausted = False

    def __init__(
        self,
        device: LogicalDevice,
        replica: int,
        queue: QueueName,
        accept: Callable[[HostValue], object] = lambda value: None,
    ) -> None:
        self._address, self._accept = (device, replica, queue), accept

    def move(self) -> None:
        """Passes one value, or raises `DeadlineExceededError` if the queue is empty."""
        self._accept(HostQueue(*self._address, 0).get(None))


def pump(
    run: Future[T],
    producers: Sequence[Producer],
    consumers: Sequence[Consumer],
    on_idle: Callable[[int], None] = lambda rounds: None,
) -> T:
    """Serves the queues until the run ends, empties the consumers', and gives the run's result.

    `on_idle` is told for how many rounds in a row nothing has moved. An error from it, from a
    producer's values or from a consumer cancels the run.
    """
    idle_rounds = 0
    try:
        while not run.done():
            if _move_values([*producers, *consumers]):
                idle_rounds = 0
                continue
            with contextlib.suppress(TimeoutError):
                run.exception(_IDLE_SECONDS)
            on_idle(idle_rounds := idle_rounds + 1)
        result = run.result()
    finally:
        run.cancel()
    drain(consumers)
    return result


def drain(consumers: Sequence[Consumer]) -> None:
    """Takes all that the queues hold now."""
    while _move_values(consumers):
        pass


def _move_values(ends: Sequence[Producer | Consumer]) -> int:
    """Gives each queue a turn, without waiting, and returns how many values moved."""
    moved = 0
    for end in ends:
        limit = moved + _BURST
        with contextlib.suppress(DeadlineExceededError):
            while moved < limit and not end.is_exhausted:
                end.move()
                moved += 1
    return moved
