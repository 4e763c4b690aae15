"""Python's access to a queue in shared memory: an infeed, an outfeed or a channel."""

from __future__ import annotations

import array
import ctypes
import logging
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from compiler.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from transport.native import records, rings, waits
from transport.native.library import native
from transport.native.records import HUGE_PAGE_BYTES, MAX_DESCRIPTION_BYTES, RingHeader, ValueHeader
from transport.native.routines import NativeRoutine
from transport.native.waits import FOR_A_QUEUE, SLEEP_SECONDS, Check, HostWaiter, deadline_after
from transport.shm import value_format
from transport.shm.segments import MappedRange
from transport.shm.value_format import Leaf, RingCall, ValueFormat, described_shape, format_of
from transport.status import Code

logger = logging.getLogger("replica.transport")

_MIN_RELEASED_BYTES = 32 << 10  # at a time, to spare system calls

QueuedValue: TypeAlias = tuple[Shape, list[Array]]


class _WaitLimits(NamedTuple):
    """What ends a blocked call: a reset, a deadline, or an exception from `check`."""

    state: int  # of the ring when the call began, so that a reset since then is noticed
    deadline: float
    check: Check | None


class _QueueEnd:
    """The producer's or the consumer's end of a ring. This process's threads take turns at it."""

    def __init__(self, ring: int) -> None:
        self._ring = ring
        self.lock = threading.Lock()
        self.waiter = HostWaiter(FOR_A_QUEUE)

    def acquire(self, wait: _WaitLimits) -> bool:
        deadline, check = wait.deadline, wait.check
        while not self.lock.acquire(True, max(0, min(SLEEP_SECONDS, deadline - time.monotonic()))):
            if time.monotonic() >= deadline:
                return False
            if check is not None:
                check()
        return True

    @property
    def moved(self) -> int:
        """How many values the last `move` got through, even if it raised."""
        return self.waiter.record.moved

    def call(self, routine: NativeRoutine, wait: _WaitLimits, *arguments: int | bytes) -> int:
        """Calls a routine of `rings` repeatedly, until it has ended or the time is up."""
        function, waiter = native(routine), self.waiter
        for _ in waiter.attempts(wait.deadline, wait.check):
            code: int = function(self._ring, waiter.address, wait.state, *arguments)
            if code != Code.TIMED_OUT:
                break
        return code

    def move(self, wait: _WaitLimits, transfer: RingCall, rows: int) -> int:
        self.waiter.record.moved = 0
        words = array.array("Q", transfer.words).tobytes()
        return self.call(transfer.routine, wait, transfer.format.address, words, rows)


class Queue:
    """A FIFO of whole values, bounded in bytes, that any number of threads may share.

    Only one process at a time may put, and one may get. A blocked call runs `check` now and then,
    and ends with whatever that raises. A timeout of 0 polls.
    """

    def __init__(self, name: str, mapping: MappedRange, capacity: int) -> None:
        self.name = name
        self.address = mapping.address
        self._mapping = mapping
        self._ring = RingHeader.from_address(mapping.address)
        self._ring.capacity = capacity
        room = (mapping.nbytes - records.RING_PAGES_OFFSET) // 2
        self._ring.spacing = room - room % HUGE_PAGE_BYTES
        self._producer, self._consumer = _QueueEnd(self.address), _QueueEnd(self.address)
        self._trimmed_at = self._last_seen_at = self._released_at = 0

    def __len__(self) -> int:
        return max(0, self._ring.put_count - self._ring.taken_count)

    @property
    def taken(self) -> int:
        """How many values have been read since the last reset."""
        return self._ring.taken_count

    @property
    def resets(self) -> int:
        return self._ring.state >> 1

    def format_for(self, shape: Shape) -> ValueFormat:
        """Returns the format of a shape, or raises if this queue could not hold such a value."""
        format = format_of(shape)
        limit = self._ring.spacing - records.STAGGER_BYTES - self._ring.capacity // 2
        limit -= MAX_DESCRIPTION_BYTES  # which a reader may overshoot by during a reset
        if format.record.stride > limit or format.record.description_bytes > MAX_DESCRIPTION_BYTES:
            raise ResourceExhaustedError(
                f"a value of {shape.nbytes:,} bytes in {len(format.leaves):,} arrays is too large "
                f"for the {self.name}, whose limit is {limit:,} bytes"
            )
        return format

    def put(
        self,
        shape: Shape,
        leaves: Sequence[Array],
        timeout: float | None = None,
        check: Check | None = None,
    ) -> None:
        """Enqueues one value, waiting for room."""
        if not self._put(shape, leaves, (), self._limits(timeout, check)):
            raise DeadlineExceededError(
                f"the {self.name} stayed full for {timeout:g} s, with {len(self)} values waiting"
            )

    def put_many(
        self,
        shape: Shape,
        stacked: Sequence[Leaf],
        timeout: float | None = None,
        check: Check | None = None,
    ) -> int:
        """Enqueues a value for each row of the leaves, and returns how many went in in time."""
        batch = (len(stacked[0]) if stacked else 0,)
        return self._put(shape, stacked, batch, self._limits(timeout, check))

    def _put(
        self, shape: Shape, leaves: Sequence[Leaf], batch: tuple[int, ...], wait: _WaitLimits
    ) -> int:
        transfer = value_format.put_transfer(self.format_for(shape), leaves, batch)
        end = self._producer
        if not end.acquire(wait):
            return 0
        try:
            code = end.move(wait, transfer, batch[0] if batch else 1)
            if code not in (Code.OK, Code.TIMED_OUT):
                raise self._error(code, shape)
            logger.debug("%s: enqueued %d of %s", self.name, end.moved, shape)
            return end.moved
        finally:
            end.lock.release()

    def get(
        self,
        shape: Shape | None = None,
        timeout: float | None = None,
        check: Check | None = None,
        resets: int | None = None,
    ) -> QueuedValue:
        """Dequeues one value: its shape, as the producer gave it, and its row-major leaves.

        Given an earlier count of `resets`, it raises if the queue has been reset since.
        """
        state = self._ring.state if resets is None else resets << 1
        wait, end = _WaitLimits(state, deadline_after(timeout), check), self._consumer
        if not end.acquire(wait):
            raise self._error(Code.TIMED_OUT, shape, timeout)
        try:
            if code := end.call(rings.await_value, wait, 1):
                raise self._error(code, shape, timeout)
            found = self._shape_at(self._ring.head.value)
            if shape is not None and shape.without_layout() != found.without_layout():
                raise self._error(Code.WRONG_SHAPE, shape)
            format = format_of(found)
            leaves = [np.empty(leaf.dims, leaf.dtype) for leaf in format.leaves]
            if code := end.move(wait, value_format.take_transfer(format, leaves), 1):
                raise self._error(code, shape, timeout)
            logger.debug("%s: dequeued %s", self.name, found)
            return found, leaves
        finally:
            end.lock.release()

    def get_many(
        self, shape: Shape, count: int, timeout: float | None = None, check: Check | None = None
    ) -> list[Array]:
        """Dequeues up to `count` values, stacked: fewer after a timeout or once it is closed.

        Values already taken are never dropped: the batch ends before a value of another shape, and
        if `check` raises, that too is left for the next call to report.
        """
        format, wait, end = self.format_for(shape), self._limits(timeout, check), self._consumer
        stacked = [np.empty((count, *leaf.dims), leaf.dtype) for leaf in format.leaves]
        if not end.acquire(wait):
            return [leaf[:0] for leaf in stacked]
        try:
            code = end.move(wait, value_format.take_transfer(format, stacked), count)
            if code in (Code.WRONG_SHAPE, Code.RESET):
                raise self._error(code, shape)
        except Exception:
            if not end.moved:
                raise
        finally:
            taken = end.moved
            end.lock.release()
        logger.debug("%s: dequeued %d of %s", self.name, taken, shape)
        return [leaf[:taken] for leaf in stacked]

    def _limits(self, timeout: float | None, check: Check | None) -> _WaitLimits:
        return _WaitLimits(self._ring.state, deadline_after(timeout), check)

    def _error(self, code: int, shape: Shape | None, timeout: float | None = None) -> Exception:
        if code == Code.TIMED_OUT:
            return DeadlineExceededError(f"nothing came from the {self.name} in {timeout:g} s")
        if code == Code.WRONG_SHAPE:
            return InvalidArgumentError(
                f"expected {shape} from the {self.name}, but the next value is {self.peek()}; "
                "it is still there"
            )
        if code == Code.CLOSED:
            return FailedPreconditionError(f"the {self.name} is closed")
        return self.reset_error()

    def reset_error(self) -> FailedPreconditionError:
        return FailedPreconditionError(f"the {self.name} was reset during the wait")

    # Reading without dequeuing, for when no other process is consuming.

    def peek(self) -> Shape | None:
        head = self._ring.head.value
        return None if head == self._ring.tail.value else self._shape_at(head)

    def _header(self, position: int) -> ValueHeader:
        half, offset = divmod(position % self._ring.capacity, self._ring.capacity // 2)
        start = self.address + records.RING_DATA_OFFSET + half * self._ring.spacing
        return ValueHeader.from_address(start + offset)

    def _shape_at(self, position: int) -> Shape:
        header = self._header(position)
        description = ctypes.addressof(header) + ctypes.sizeof(header)
        nbytes = min(header.description_bytes, MAX_DESCRIPTION_BYTES)
        try:
            return described_shape(ctypes.string_at(description, max(0, nbytes)))
        except (ValueError, TypeError, LookupError):  # only a reset lets a producer overwrite it
            raise self.reset_error() from None

    def close(self) -> None:
        """Refuses further values. Those in the queue can still be read."""
        native(rings.close)(self.address)
        logger.debug("%s: closed", self.name)

    def reset(self) -> None:
        """Drops every value, reopens the queue, and ends the calls that wait on it."""
        native(rings.reset)(self.address)
        logger.debug("%s: reset", self.name)

    def dispose(self) -> None:
        """Resets the queue and gives its pages back at once."""
        self.reset()
        self._release_pages()

    def trim(self) -> None:
        """Gives the pages back, if the queue is empty and was not used since the last call."""
        tail, earlier = self._ring.tail.value, self._last_seen_at
        self._last_seen_at = tail
        if self._trimmed_at != tail == earlier and self._release_pages():
            self._trimmed_at = tail

    def release_taken(self) -> None:
        """Gives back the pages of the values that have been taken. Neither end may be in use."""
        ring, half = self._ring, self._ring.capacity // 2
        if (head := ring.head.value) - self._released_at < _MIN_RELEASED_BYTES:
            return
        self._released_at, start = head, head - head % half
        # Each half is free, up to the head, unless the producer has come round to it.
        for position, nbytes in (start, head - start), (start - half, ring.spacing):
            if ring.tail.value <= position + ring.capacity:
                offset = ctypes.addressof(self._header(position)) - self.address
                self._mapping.release(offset, nbytes)

    def prefer_node(self, node: int | None) -> None:
        self._mapping.prefer_node(node)

    def recover(self) -> None:
        """Unblocks producers, in case the device died in the middle of `trim`."""
        native(waits.advance)(ctypes.addressof(self._ring.trimming), 0)

    def _release_pages(self) -> bool:
        data_bytes = self._mapping.nbytes - records.RING_PAGES_OFFSET
        return bool(native(rings.trim)(self.address, data_bytes) == Code.OK)
