"""Access to one device's heap and queues: the interface, and its form in shared memory.

A worker, real or simulated, uses the latter on its own device, as does a client on the same host.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeAlias

import numpy as np

from compiler.errors import DeadlineExceededError, FailedPreconditionError
from compiler.hlo.types import Array
from compiler.runtime.abi import align_up
from replica.protocol.messages import Dequeue, Enqueue, HeapRange, QueueCount, QueueName, Values
from transport.native.waits import Check as Check
from transport.shm.device_memory import DeviceMemory
from transport.shm.queues import Queue

Placed: TypeAlias = tuple[int, Array]  # an array of the caller's, and its row-major place in a heap
Pairs: TypeAlias = Iterable[tuple[Array, Array]]  # parts of those arrays, and of the heap

_MIN_DETACHED_BYTES, _MAX_MAPPED_BYTES = 1 << 20, 32 << 20  # of one transfer
_BATCH_BYTES = 8 << 20
_REMEMBERED_RANGES = 128


class DeviceAccess(Protocol):
    """Reads and writes one device's heap, and puts and takes values on its queues."""

    def read(self, offset: int, size: int) -> Array:
        """Returns bytes of the heap, which may be a view of it."""

    def writing(self, offset: int, size: int) -> AbstractContextManager[Array]:
        """Gives bytes to fill, which are in the heap once the `with` block ends."""

    def scan(self, arrays: Sequence[Placed]) -> Pairs:
        """Gives the arrays part by part, each with what the heap has there, to copy or compare."""

    def store(self, arrays: Sequence[Placed]) -> None:
        """Copies arrays into the heap."""

    def release(self, offset: int, size: int) -> None:
        """Gives free pages of the heap back to the system."""

    def enqueue(self, call: Enqueue, check: Check) -> int:
        """Puts values on a queue, and returns how many went in before the timeout."""

    def dequeue(self, call: Dequeue, check: Check) -> Values | None:
        """Takes up to `limit` values, waiting for `at_least`. More than one need a `shape`."""

    def close_infeed(self) -> None: ...


def in_batches(arrays: Iterable[Placed], limit: int) -> Iterator[list[Placed]]:
    """Cuts and groups arrays so that no batch has more than `limit` bytes. Empty ones drop out."""
    batch: list[Placed] = []
    room = limit
    for placed in arrays:
        for offset, part in _parts(*placed, limit):
            if part.nbytes > room:
                yield batch
                batch, room = [], limit
            batch.append((offset, part))
            room -= part.nbytes
    if batch:
        yield batch


def _parts(offset: int, array: Array, limit: int) -> Iterator[Placed]:
    if array.nbytes <= limit:
        yield from [(offset, array)] if array.nbytes else []
        return
    row_bytes = array.nbytes // len(array)
    rows = limit // row_bytes
    for first in range(0, len(array), rows or 1):
        part = array[first : first + rows] if rows else array[first]
        yield from _parts(offset + first * row_bytes, part, limit)


def view_like(array: Array, memory: Array, offset: int) -> Array:
    """A row-major view of some bytes, with an array's shape and type in native byte order."""
    dtype = array.dtype
    return np.ndarray(
        array.shape, dtype if dtype.isnative else dtype.newbyteorder(), memory, offset
    )


def _coalesce(arrays: Iterable[Placed]) -> list[HeapRange]:
    """The arrays' ranges of the heap, with each run of adjacent ones as one."""
    runs: list[HeapRange] = []
    start = end = 0
    for offset, array in arrays:
        if offset != align_up(end):
            runs.append((start, end - start))
            start = offset
        end = offset + array.nbytes
    return [run for run in (*runs, (start, end - start)) if run[1]]


class SharedAccess:
    """A `DeviceAccess` to a device's shared memory, from any process on its host."""

    def __init__(self, memory: DeviceMemory) -> None:
        self._memory = memory
        self._used = deque[HeapRange](maxlen=_REMEMBERED_RANGES)

    def read(self, offset: int, size: int) -> Array:
        return self._memory.bytes(offset, size)

    def writing(self, offset: int, size: int) -> AbstractContextManager[Array]:
        return contextlib.nullcontext(self.read(offset, size))

    def scan(self, arrays: Sequence[Placed]) -> Pairs:
        heap, pairs, room = self._memory.heap, [], _MIN_DETACHED_BYTES
        for offset, array in arrays:
            if (room := room - array.nbytes) <= 0:
                return self._scan_large(arrays)
            pairs.append((array, view_like(array, heap, offset)))
        return pairs

    def _scan_large(self, arrays: Sequence[Placed]) -> Pairs:
        """What is transferred once, as weights are, does not stay counted as this process's memory.

        A range that is used again, as each step's batch is, stays mapped unless it is very large.
        """
        heap, total = self._memory.heap, sum(array.nbytes for _, array in arrays)
        for batch in in_batches(arrays, _BATCH_BYTES):
            for run in (runs := _coalesce(batch)):
                self._memory.bytes(*run)  # which gives a long one huge pages
            for offset, array in batch:
                yield array, view_like(array, heap, offset)
            for run in runs:
                if total > _MAX_MAPPED_BYTES or run not in self._used:
                    self._used.append(run)
                    self._memory.detach(*run)

    def store(self, arrays: Sequence[Placed]) -> None:
        for array, target in self.scan(arrays):
            target[...] = array

    def release(self, offset: int, size: int) -> None:
        self._memory.release(offset, size)

    def enqueue(self, call: Enqueue, check: Check) -> int:
        queue, values = self.queue(call.queue), call.values
        if values.count != 1:
            return queue.put_many(values.shape, values.leaves, call.timeout, check)
        try:
            queue.put(values.shape, [leaf[0, ...] for leaf in values.leaves], call.timeout, check)
        except DeadlineExceededError:
            return 0
        return 1

    def dequeue(self, call: Dequeue, check: Check) -> Values | None:
        queue, shape = self.queue(call.queue), call.shape
        if shape is not None and call.limit > 1 and any(shape.leaves()):
            count = max(call.at_least, min(call.limit, len(queue)))
            leaves = queue.get_many(shape, count, call.timeout, check)
            return Values(shape, len(leaves[0]), tuple(leaves))
        try:
            found, leaves = queue.get(shape, call.timeout if call.at_least else 0, check)
        except DeadlineExceededError:
            return None
        return Values(found, 1, tuple(leaf[np.newaxis] for leaf in leaves))

    def close_infeed(self) -> None:
        self._memory.infeed.close()

    def count(self, name: QueueName) -> QueueCount:
        if not self._exists(name):
            return QueueCount(0, 0)
        queue, front = self.queue(name), None
        with contextlib.suppress(FailedPreconditionError):  # the queue was reset meanwhile
            front = queue.peek()
        return QueueCount(len(queue), queue.taken, front and front.without_layout())

    def empty(self, names: Iterable[QueueName]) -> None:
        """Drops the queues' values, reopens them, and ends the calls that wait on them."""
        for name in filter(self._exists, names):
            self.queue(name).reset()

    def _exists(self, name: QueueName) -> bool:
        return isinstance(name, str) or self._memory.has_channel(name)

    def queue(self, name: QueueName) -> Queue:
        if isinstance(name, int):
            return self._memory.channel(name)
        return self._memory.infeed if name == "infeed" else self._memory.outfeed
