"""A simulated device's feeds and channels, which native code can serve without leaving a fiber.

They are not the transport's rings, since a ring in use comes to occupy its whole capacity, and a
process may simulate thousands of devices. A value is one row of bytes, its leaves end to end, and
values of one shape lie together in batches. Only Python adds and drops batches. Native code reads
the first and appends to the last, as far as they go.
"""

import ctypes
import functools
import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.lir.function import Function
from compiler.lir.value import Value
from replica.protocol.messages import QueueCount, Values
from replica.protocol.packing import arrays_of
from replica.simulator.clock import Action, VirtualClock
from transport.native.records import record
from transport.native.routines import Record, copy, count, return_if, routine, words
from transport.shm.device_memory import DEFAULT_QUEUE_BYTES
from transport.shm.value_format import format_of

_BATCH_BYTES = 4 << 10  # of room for values that come one at a time


class RowFormat(NamedTuple):
    """How a value of one shape is stored in a row."""

    shape: Shape
    fingerprint: int
    room: int  # of a real queue's capacity that a value takes; two of any size fit
    nbytes: int
    parts: tuple[slice, ...]  # of the row, for each leaf
    sizes: Array  # of the parts

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(shape: Shape) -> "RowFormat":
        real = format_of(shape).record
        sizes = np.array([leaf.nbytes for leaf in shape.leaves()], np.int64)
        edges = [0, *sizes.cumsum().tolist()]
        parts = tuple(itertools.starmap(slice, itertools.pairwise(edges)))
        room = min(real.stride, DEFAULT_QUEUE_BYTES // 2)
        return RowFormat(shape, real.fingerprint, room, edges[-1], parts, sizes)

    def pack(self, stacked: Sequence[Array], count: int) -> Array:
        """The rows of the first `count` values in stacked leaves."""
        rows = np.empty((count, self.nbytes), np.uint8)
        for leaf, part, nbytes in zip(stacked, self.parts, self.sizes):
            rows[:, part] = np.frombuffer(leaf[:count].tobytes(), np.uint8).reshape(count, nbytes)
        return rows

    def unpack(self, rows: Array) -> Values:
        frames = [rows[:, part].tobytes() for part in self.parts]
        leaves = arrays_of(frames, list(self.shape.leaves()), len(rows))
        return Values(self.shape, len(rows), tuple(leaves))


@record
class _BatchRecord(ctypes.Structure):
    fingerprint: int
    shape_hash: int  # unlike the fingerprint, it tells layouts apart
    rows: int  # address
    capacity: int
    start: int  # the rows that hold values
    stop: int


@record
class _QueueRecord(ctypes.Structure):
    first: int  # addresses of batch records, or 0
    last: int
    length: int
    room: int  # free bytes
    taken: int  # since the last reset


@record
class QueueFastPath(ctypes.Structure):
    """What native code needs to serve one feed site. With no queue, it serves nothing."""

    queue: int
    is_outfeed: int
    fingerprint: int
    shape_hash: int
    room: int
    nbytes: int
    leaf_count: int
    sizes: int
    served: int  # how many visits


class _Batch(NamedTuple):
    format: RowFormat
    rows: Array
    record: _BatchRecord

    def has_room(self, format: RowFormat, values: int) -> bool:
        return (
            self.format.shape == format.shape and self.record.stop + values <= self.record.capacity
        )


class SimulatedQueue:
    """A FIFO with a real queue's capacity. No call waits: callers `watch` it and try again."""

    def __init__(self, name: str, clock: VirtualClock) -> None:
        self.name, self._clock = name, clock
        self.closed, self.resets = False, 0
        self._batches = deque[_Batch]()
        self._record = _QueueRecord(room=DEFAULT_QUEUE_BYTES)
        self._watchers: dict[Action, None] = {}  # an ordered set

    def __len__(self) -> int:
        return self._record.length

    @property
    def next_format(self) -> RowFormat:
        self._drop_empty_batches()
        return self._batches[0].format

    def peek(self) -> Shape | None:
        return self.next_format.shape if len(self) else None

    def count(self) -> QueueCount:
        front = self.peek()
        return QueueCount(len(self), self._record.taken, front and front.without_layout())

    def begins_with(self, format: RowFormat) -> bool:
        return bool(len(self)) and self.next_format.fingerprint == format.fingerprint

    def room_for(self, format: RowFormat) -> int:
        """How many more values of a format fit."""
        return self._record.room // format.room

    def put(self, format: RowFormat, rows: Array) -> None:
        last = self._batches[-1] if self._batches else None
        if not (last and last.has_room(format, len(rows))):
            last = self._add_batch(format, max(len(rows), _BATCH_BYTES // (format.nbytes or 1)))
        last.rows[last.record.stop :][: len(rows)] = rows
        last.record.stop += len(rows)
        self._note_change(format, len(rows))

    def take(self, limit: int = 1) -> Array:
        """Takes at least one row and at most `limit`, all of `next_format`."""
        self._drop_empty_batches()
        format, rows, span = self._batches[0]
        taken = rows[span.start : min(span.stop, span.start + limit)]
        span.start += len(taken)
        self._record.taken += len(taken)
        self._note_change(format, -len(taken))
        self._drop_empty_batches()
        return taken

    def close(self) -> None:
        self.closed = True
        self.notify()

    def reset(self) -> None:
        while len(self):
            self.take(len(self))
        self.closed, self.resets = False, self.resets + 1
        self._record.taken = 0
        self.notify()

    def watch(self, action: Action) -> None:
        """Schedules an action for the next change of this queue."""
        self._watchers[action] = None

    def notify(self) -> None:
        for action in self._watchers:
            self._clock.after(0, action)
        self._watchers.clear()

    def fast_path(self, format: RowFormat, is_outfeed: bool) -> QueueFastPath:
        """Lets native code serve a site. Whoever runs that code must `notify` afterwards."""
        return QueueFastPath(
            queue=ctypes.addressof(self._record),
            is_outfeed=is_outfeed,
            fingerprint=format.fingerprint,
            shape_hash=hash(format.shape),
            room=format.room,
            nbytes=format.nbytes,
            leaf_count=len(format.sizes),
            sizes=format.sizes.ctypes.data,
        )

    def _note_change(self, format: RowFormat, added: int) -> None:
        self._record.length += added
        self._record.room -= added * format.room
        self.notify()

    def _add_batch(self, format: RowFormat, capacity: int) -> _Batch:
        rows = np.empty((capacity, format.nbytes), np.uint8)
        span = _BatchRecord(format.fingerprint, hash(format.shape), rows.ctypes.data, capacity)
        self._batches.append(batch := _Batch(format, rows, span))
        self._record.first = ctypes.addressof(self._batches[0].record)
        self._record.last = ctypes.addressof(batch.record)
        return batch

    def _drop_empty_batches(self) -> None:
        batches = self._batches
        while batches and batches[0].record.start == batches[0].record.stop:
            batches.popleft()
            if batches:
                self._record.first = ctypes.addressof(batches[0].record)
            else:
                self._record.first = self._record.last = 0


@routine(QueueFastPath, int)
def serve_feed(f: Function, path: Record, buffers: Value) -> None:
    """Puts or takes the value in a site's buffers, if it can at once. Returns whether it did."""
    return_if(path.queue.eq(0), 0)
    queue, is_outfeed = Record(_QueueRecord, path.queue), path.is_outfeed.ne(0)
    batch = Record(_BatchRecord, is_outfeed.select(queue.last, queue.first))
    return_if(batch.address.eq(0), 0)
    with f.when(is_outfeed):
        return_if(batch.shape_hash.ne(path.shape_hash), 0)
        return_if(batch.stop.eq(batch.capacity) | (queue.room < path.room), 0)
        _copy_leaves(f, path, buffers, batch.rows + batch.stop * path.nbytes, is_outfeed=True)
        batch.stop += 1
        queue.length, queue.room = queue.length + 1, queue.room - path.room
        f.return_(1)
    return_if(batch.fingerprint.ne(path.fingerprint) | batch.start.eq(batch.stop), 0)
    _copy_leaves(f, path, buffers, batch.rows + batch.start * path.nbytes, is_outfeed=False)
    batch.start += 1
    queue.taken += 1
    queue.length, queue.room = queue.length - 1, queue.room + path.room
    f.return_(1)


def _copy_leaves(f: Function, path: Record, buffers: Value, row: Value, is_outfeed: bool) -> None:
    part = f.variable(row)
    with count(f, path.leaf_count) as leaf:
        buffer, nbytes = words(buffers)[leaf], words(path.sizes)[leaf]
        if is_outfeed:
            copy(part.get(), buffer, nbytes)
        else:
            copy(buffer, part.get(), nbytes)
        part.set(part.get() + nbytes)
