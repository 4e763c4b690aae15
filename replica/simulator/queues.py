"""A simulated device's feeds and channels, which native code can serve without leaving a fiber.

A value is its leaves' bytes end to end, and values of one shape lie together in batches. Only
Python adds and drops batches, so native code works on the first and the last, as far as they go.
"""

import ctypes
import functools
import itertools
from collections import deque
from typing import NamedTuple

import numpy as np

from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.lir.function import Function
from compiler.lir.value import Value
from replica.protocol.messages import QueueCount
from replica.simulator.clock import Action, VirtualClock
from transport.native.records import record
from transport.native.routines import Record, copy, count, return_if, routine, words
from transport.shm.device_memory import DEFAULT_QUEUE_BYTES
from transport.shm.value_format import format_of

_BATCH_BYTES = 4 << 10  # of room for values that come one at a time


class RowFormat(NamedTuple):
    """What a queue needs to know of a shape."""

    shape: Shape
    fingerprint: int
    room: int  # that a value takes; two of any size fit
    nbytes: int
    parts: tuple[slice, ...]  # of a value, for each leaf
    sizes: Array  # of those

    @staticmethod
    @functools.lru_cache(maxsize=256)
    def of(shape: Shape) -> "RowFormat":
        format = format_of(shape)
        sizes = np.array([leaf.nbytes for leaf in format.leaves], np.int64)
        edges = [0, *sizes.cumsum().tolist()]
        parts = tuple(itertools.starmap(slice, itertools.pairwise(edges)))
        room = min(format.record.stride, DEFAULT_QUEUE_BYTES // 2)
        return RowFormat(shape, format.record.fingerprint, room, edges[-1], parts, sizes)


@record
class _BatchRecord(ctypes.Structure):
    fingerprint: int
    shape_hash: int  # which, unlike that, tells layouts apart
    rows: int
    capacity: int
    start: int  # the rows that hold values
    stop: int


@record
class _QueueRecord(ctypes.Structure):
    first: int  # batches, or else 0
    last: int
    length: int
    room: int  # that is free
    taken: int  # since the last reset


@record
class QueueFastPath(ctypes.Structure):
    """What native code needs to serve one site. With no queue, it serves nothing."""

    queue: int
    is_outfeed: int
    fingerprint: int
    shape_hash: int
    room: int
    nbytes: int
    leaf_count: int
    sizes: int
    served: int  # visits


class _Batch(NamedTuple):
    form: RowFormat
    rows: Array
    record: _BatchRecord

    def has_room(self, form: RowFormat, values: int) -> bool:
        return self.form.shape == form.shape and self.record.stop + values <= self.record.capacity


class SimulatedQueue:
    """Holds as much as a real one. No call waits: callers `watch` it and try again."""

    def __init__(self, name: str, clock: VirtualClock) -> None:
        self.name, self._clock = name, clock
        self.closed, self.resets = False, 0
        self._batches = deque[_Batch]()
        self._record = _QueueRecord(room=DEFAULT_QUEUE_BYTES)
        self._watchers: list[Action] = []

    def __len__(self) -> int:
        return self._record.length

    @property
    def next_form(self) -> RowFormat:
        self._drop_spent()
        return self._batches[0].form

    def peek(self) -> Shape | None:
        return self.next_form.shape if len(self) else None

    def count(self) -> QueueCount:
        front = self.peek()
        return QueueCount(len(self), self._record.taken, front and front.without_layout())

    def begins_with(self, form: RowFormat) -> bool:
        return bool(len(self)) and self.next_form.fingerprint == form.fingerprint

    def room_for(self, form: RowFormat) -> int:
        """How many more such values fit."""
        return self._record.room // form.room

    def put(self, form: RowFormat, rows: Array) -> None:
        last = self._batches[-1] if self._batches else None
        if not (last and last.has_room(form, len(rows))):
            last = self._add_batch(form, max(len(rows), _BATCH_BYTES // (form.nbytes or 1)))
        last.rows[last.record.stop :][: len(rows)] = rows
        last.record.stop += len(rows)
        self._count(form, len(rows))

    def take(self, limit: int = 1) -> Array:
        """At least one row, of values of `next_form`."""
        self._drop_spent()
        form, rows, held = self._batches[0]
        taken = rows[held.start : min(held.stop, held.start + limit)]
        held.start += len(taken)
        self._record.taken += len(taken)
        self._count(form, -len(taken))
        self._drop_spent()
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
        """Has it called once, after the next change."""
        self._watchers.append(action)

    def notify(self) -> None:
        while self._watchers:
            self._clock.after(0, self._watchers.pop(0))

    def tap(self, form: RowFormat, is_outfeed: bool) -> QueueFastPath:
        """Whoever has it served must then `notify`."""
        return QueueFastPath(
            queue=ctypes.addressof(self._record),
            is_outfeed=is_outfeed,
            fingerprint=form.fingerprint,
            shape_hash=hash(form.shape),
            room=form.room,
            nbytes=form.nbytes,
            leaf_count=len(form.sizes),
            sizes=form.sizes.ctypes.data,
        )

    def _count(self, form: RowFormat, added: int) -> None:
        self._record.length += added
        self._record.room -= added * form.room
        self.notify()

    def _add_batch(self, form: RowFormat, capacity: int) -> _Batch:
        rows = np.empty((capacity, form.nbytes), np.uint8)
        held = _BatchRecord(form.fingerprint, hash(form.shape), rows.ctypes.data, capacity)
        self._batches.append(batch := _Batch(form, rows, held))
        self._record.first = ctypes.addressof(self._batches[0].record)
        self._record.last = ctypes.addressof(batch.record)
        return batch

    def _drop_spent(self) -> None:
        batches = self._batches
        while batches and batches[0].record.start == batches[0].record.stop:
            batches.popleft()
            if batches:
                self._record.first = ctypes.addressof(batches[0].record)
            else:
                self._record.first = self._record.last = 0


@routine(QueueFastPath, int)
def serve(f: Function, tap: Record, buffers: Value) -> None:
    """Puts or takes the value in a site's buffers, if it can at once. Gives 1 if so, or else 0."""
    return_if(tap.queue.eq(0), 0)
    queue, is_outfeed = Record(_QueueRecord, tap.queue), tap.is_outfeed.ne(0)
    batch = Record(_BatchRecord, is_outfeed.select(queue.last, queue.first))
    return_if(batch.address.eq(0), 0)
    with f.when(is_outfeed):
        return_if(batch.shape_hash.ne(tap.shape_hash), 0)
        return_if(batch.stop.eq(batch.capacity) | (queue.room < tap.room), 0)
        _copy_leaves(f, tap, buffers, batch.rows + batch.stop * tap.nbytes, is_outfeed=True)
        batch.stop += 1
        queue.length, queue.room = queue.length + 1, queue.room - tap.room
        f.return_(1)
    return_if(batch.fingerprint.ne(tap.fingerprint) | batch.start.eq(batch.stop), 0)
    _copy_leaves(f, tap, buffers, batch.rows + batch.start * tap.nbytes, is_outfeed=False)
    batch.start += 1
    queue.taken += 1
    queue.length, queue.room = queue.length - 1, queue.room + tap.room
    f.return_(1)


def _copy_leaves(f: Function, tap: Record, buffers: Value, row: Value, is_outfeed: bool) -> None:
    part = f.variable(row)
    with count(f, tap.leaf_count) as leaf:
        buffer, nbytes = words(buffers)[leaf], words(tap.sizes)[leaf]
        if is_outfeed:
            copy(part.get(), buffer, nbytes)
        else:
            copy(buffer, part.get(), nbytes)
        part.set(part.get() + nbytes)
