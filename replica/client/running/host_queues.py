"""The host's end of infeeds, outfeeds and channels: for one call, or for as long as a run lasts."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from compiler import errors
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import HostValue, flatten, shape_of, unflatten
from compiler.validation import check_index
from replica.client.buffers.host_values import exact_host_value
from replica.client.devices.logical_device import LogicalDevice
from replica.client.devices.queues import QueueId
from replica.client.session import DEADLOCK_ADVICE, DEADLOCK_CHECK_SECONDS, ClientDeadlockDetector
from replica.coordinator.settings import checked_timeout
from replica.device_access import Check
from replica.protocol import packing
from replica.protocol.messages import Dequeue, Enqueue, Failure, QueueName, Values

_log = logging.getLogger("replica.queues")
# A wait that begins after a run has failed gives the next run this long to be started.
_GRACE_SECONDS = 0.5
_POLL_SECONDS = 0.1  # a shorter timeout is a poll, not worth asking the workers about
_IDLE_SECONDS = 0.005
_BURST = 64  # values through one queue, before the others have their turn
T = TypeVar("T")
_Call = TypeVar("_Call", Enqueue, Dequeue)


class HostQueue:
    """Puts values into one queue, or gets them from it, for the length of one call.

    A wait ends with an error if the run that it depends on fails, or if it is proved a deadlock.
    """

    def __init__(
        self, device: LogicalDevice, replica: int, queue: QueueName, timeout: float | None
    ) -> None:
        self._replica = check_index("replica", replica, len(device.ordinals))
        self._device, self._queue, self._timeout = device, queue, checked_timeout(timeout)
        device.session.check_open()
        device.gate.lease.preempt()  # or the values would mix with those of a `run_steps`
        self._epoch, self._seconds_left = device.epoch, self._timeout
        if self._epoch is None:  # it stays None unless a lost worker is replaced in time
            began = device.session.link.now()
            with contextlib.suppress(errors.DeadlineExceededError):
                self._epoch = device.await_workers(self._timeout)
            waited = device.session.link.now() - began
            self._seconds_left = self._timeout and max(0.0, self._timeout - waited)
        self._failure_count = device.failures.count
        self._waiting_since: float | None = None
        self._deadlock: ClientDeadlockDetector | None = None  # once it has stalled
        self._deadlock_checked_at = -math.inf

    def __str__(self) -> str:
        queue = f"channel {self._queue}" if isinstance(self._queue, int) else f"the {self._queue}"
        handle = f" of device handle {self._device.handle}" if self._device.handle else ""
        return f"{queue} of replica {self._replica}{handle}"

    def put(self, value: object) -> None:
        value = exact_host_value(value)
        stacked = tuple(leaf[np.newaxis] for leaf in flatten(value))
        if not self._feed(Values(shape_of(value), 1, stacked)):
            raise self._timeout_error(f"{self} had no room")

    def put_many(self, values: object) -> int:
        stacked = exact_host_value(values)
        leaves, whole = tuple(flatten(stacked)), shape_of(stacked)
        if len({leaf.shape[:1] for leaf in leaves}) != 1 or not leaves[0].ndim:
            raise errors.InvalidArgumentError(
                f"expected arrays that share a leading axis, got {whole}"
            )
        shape = whole.map_leaves(lambda leaf: leaf.with_dims(leaf.dims[1:]))
        return self._feed(Values(shape, len(leaves[0]), leaves))

    def get(self, shape: Shape | None) -> Any:
        values = self._dequeue(shape, 1, 1)
        if values is None:
            raise self._timeout_error(f"nothing came from {self}")
        if shape is None or shape == shape.without_layout():
            shape = values.shape
        leaves = (
            stacked[0, ...] if leaf.layout is None else packing.copy_in_layout(stacked[0], leaf)
            for stacked, leaf in zip(values.leaves, shape.leaves())
        )
        return unflatten(shape, leaves)

    def get_many(self, shape: Shape, at_least: int, limit: int) -> Any:
        if values := self._dequeue(shape, at_least, limit):
            return unflatten(shape, map(_stacked_in_layout, values.leaves, shape.leaves()))
        return unflatten(shape, (np.empty((0, *leaf.dims), leaf.dtype) for leaf in shape.leaves()))

    def _feed(self, values: Values) -> int:
        queue = QueueId(self._device.handle, self._queue)
        return self._device.stale_queues.feed(queue, lambda: self.enqueue(values))

    def enqueue(self, values: Values) -> int:
        """Returns how many went in. Unlike `put`, it does not check for stale values."""
        if self._epoch is None:
            return 0
        call = Enqueue(next(self._device.session.numbers), self._queue, values, self._seconds_left)
        count = self._call(self._epoch.access(self._replica).enqueue, call)
        _log.debug("%s: enqueued %d of %s", self, count, values.shape)
        return count

    def _dequeue(self, shape: Shape | None, at_least: int, limit: int) -> Values | None:
        if shape is not None and not isinstance(shape, Shape):
            raise errors.InvalidArgumentError(f"expected a Shape or None, got {shape!r}")
        if self._epoch is None:
            return None
        token = next(self._device.session.numbers)
        call = Dequeue(token, self._queue, shape, at_least, limit, self._seconds_left)
        if values := self._call(self._epoch.access(self._replica).dequeue, call):
            _log.debug("%s: dequeued %d of %s", self, values.count, values.shape)
        return values

    def _call(self, method: Callable[[_Call, Check], T], call: _Call) -> T:
        """Adds the replica's number to an error of the queue, which does not know it."""
        try:
            return method(call, self._check_wait)
        except (errors.InvalidArgumentError, errors.FailedPreconditionError) as error:
            assert self._epoch
            self._epoch.check()
            if Failure.of(error) == self._device.failures.latest:
                raise
            raise type(error)(f"replica {self._replica}: {error}") from None

    def _timeout_error(self, what: str) -> errors.DeadlineExceededError:
        assert self._timeout is not None
        if self._epoch is None:
            return errors.DeadlineExceededError(f"{self} had no worker within {self._timeout:g} s")
        activity = self._device.describe_activity() if self._timeout >= _POLL_SECONDS else ""
        return errors.DeadlineExceededError(f"{what} within {self._timeout:g} s{activity}")

    def _check_wait(self) -> None:
        """Called now and then during a wait. It raises if the wait cannot end well."""
        now, device = self._device.session.link.now(), self._device
        if self._waiting_since is None:
            self._waiting_since = now
            _log.debug("%s: waiting", self)
        assert self._epoch
        self._epoch.check()
        waited = now - self._waiting_since
        if (failure := device.failures.latest) and self._depends_on_failed_run(waited):
            device.failures.mark_raised()
            raise failure.error()
        if waited >= device.session.stall_seconds:
            self._check_stall(now)

    def _check_stall(self, now: float) -> None:
        device = self._device
        if self._deadlock is None:
            self._deadlock = ClientDeadlockDetector(device.session)
            seconds, activity = device.session.stall_seconds, device.describe_activity()
            _log.warning("the client has waited %g s for %s%s", seconds, self, activity)
        if self._timeout is None and now - self._deadlock_checked_at >= DEADLOCK_CHECK_SECONDS:
            self._deadlock_checked_at = now
            if self._deadlock.is_proved():
                advice = DEADLOCK_ADVICE + device.describe_activity()
                raise errors.DeadlockError(f"deadlock: the client waits for {self}. {advice}")

    def _depends_on_failed_run(self, waited: float) -> bool:
        """Whether this wait is for the run that has failed, rather than for one still to come."""
        if self._device.failures.count != self._failure_count:
            return True
        is_informed = self._device.failures.was_raised and self._timeout is not None
        return waited >= _GRACE_SECONDS and not is_informed


def _stacked_in_layout(stacked: Array, leaf: Shape) -> Array:
    """Copies each value into the leaf's layout, with the leading axis most major."""
    if leaf.layout is None:
        return stacked
    layout = [*(axis + 1 for axis in leaf.layout), 0]
    return packing.copy_in_layout(stacked, Shape(leaf.type, stacked.shape, layout))


@dataclass
class Producer:
    """Puts values into one replica's queue as it finds room."""

    device: LogicalDevice
    replica: int
    queue: QueueName
    values: Iterable[HostValue]
    closes_infeed: bool = False  # so a run that reads past the last value fails rather than waits

    def __post_init__(self) -> None:
        self._values = iter(self.values)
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
        if self.is_exhausted and self.closes_infeed:
            self.device.await_workers().access(self.replica).close_infeed()


@dataclass
class Consumer:
    """Takes the values of one replica's queue as they come, and hands each to `accept`."""

    device: LogicalDevice
    replica: int
    queue: QueueName
    accept: Callable[[HostValue], object] = lambda value: None
    is_exhausted = False

    def move(self) -> None:
        """Passes one value, or raises `DeadlineExceededError` if the queue is empty."""
        self.accept(HostQueue(self.device, self.replica, self.queue, 0).get(None))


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
        with contextlib.suppress(errors.DeadlineExceededError):
            while moved < limit and not end.is_exhausted:
                end.move()
                moved += 1
    return moved
