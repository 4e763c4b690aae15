"""Reads the ring buffers in which the replicas of a traced program record their steps."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

import numpy as np

from compiler.hlo.types import Array
from compiler.runtime.abi import EventRing
from replica.protocol.link import HeapAccess

HEAD_BYTES, _EVENT_BYTES = ctypes.sizeof(EventRing), 16


class EventBatch(NamedTuple):
    """The events read from a ring at once. Times are nanoseconds, on the clock of its host."""

    steps: Array
    starts: Array
    opened: int  # when its first run began
    overwritten: int  # events that came before these, and were never read


def ring_bytes(capacity: int) -> int:
    return HEAD_BYTES + _EVENT_BYTES * capacity


def parts_of(ring: Array) -> tuple[EventRing, Array]:
    """Views of the head and the rows of a ring that starts these bytes."""
    head = EventRing.from_buffer(ring.data)
    return head, ring[HEAD_BYTES : ring_bytes(head.mask + 1)].view(np.int64).reshape(-1, 2)


class EventReader:
    """Sets up one replica's ring, and reads it. `capacity`, in events, is a power of two."""

    def __init__(self, heap: HeapAccess, offset: int, capacity: int) -> None:
        self._heap, self._offset, self._capacity = heap, offset, capacity
        self._taken = 0
        with heap.writing(offset, HEAD_BYTES) as head:
            head[:] = np.frombuffer(bytes(EventRing(mask=capacity - 1)), np.uint8)

    def read(self) -> EventBatch | None:
        """The new events. If a run is under way, its current step is given again next time."""
        count = self._head().count
        first = max(self._taken, count - self._capacity)
        if count <= first:
            return None
        rows, head = self._rows(first, count), self._head()
        if head.count > count:  # the run has gone on, perhaps over the oldest of these rows
            rows = rows[max(0, head.count + 1 - self._capacity - first) :]
        if not len(rows):
            return None
        tick = (head.last_ns - head.first_ns) / (head.last_cycle - head.first_cycle)
        starts = head.first_ns + np.rint((rows[:, 1] - head.first_cycle) * tick).astype(np.int64)
        overwritten, self._taken = count - len(rows) - self._taken, count - int(rows[-1, 0] >= 0)
        return EventBatch(rows[:, 0].astype(np.int32), starts, head.first_ns, overwritten)

    def _head(self) -> EventRing:
        return EventRing.from_buffer_copy(self._heap.read(self._offset, HEAD_BYTES).data)

    def _rows(self, first: int, end: int) -> Array:
        start = first % self._capacity
        before_wrap = min(end - first, self._capacity - start)
        spans = (start, before_wrap), (0, end - first - before_wrap)
        read = [self._heap.read(self._offset + ring_bytes(at), _EVENT_BYTES * n) for at, n in spans]
        return np.concatenate(read).view(np.int64).reshape(-1, 2)
