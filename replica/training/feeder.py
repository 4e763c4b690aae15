"""`BatchFeeder`: decides what each replica is sent for a chunk of steps, and how many make one.

A replica gets its rows, or their numbers in a copy in shared memory, or their positions in data
that its worker reads. The step sees the same batches either way.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from compiler.errors import ReplicaError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array, element_type
from compiler.hlo.values import as_host_value
from replica.client.devices.logical_device import DeviceEpoch, LogicalDevice
from replica.data.columns import Column, Schema, count_rows, gather_rows
from replica.data.sources import BatchChunk, BatchReader
from replica.data.tables import MAX_COPIED_BYTES
from replica.protocol.messages import CloseSource, DeviceRequest, OpenSource, Values
from replica.protocol.packing import packing_of
from replica.training.step_loop import StepLoop
from transport.shm.value_format import GatheredRows, Leaf

_CHUNK_BYTES = 7 << 20  # for each replica; two are under way, and its queues have room for both
_CLIENT_BYTES = 256 << 20  # of a chunk, for all replicas together, that pass through the client
_OVERHEAD_BYTES = 128  # at most, that a queue adds for each array of a value
_CHUNK_SECONDS = 0.2  # Python, with cold caches, takes a millisecond or two for each
_REPLICA_SECONDS = 0.004  # and more for each replica, so a chunk lasts at least this long for each


class BatchFeeder:
    """Encodes the chunks of one run. It is made before the reader's first read.

    Attributes:
        chunk_steps: How many steps the next should have: many, to wake Python rarely, but not so
            many that outputs lag. It depends on timing, so nothing computed may depend on it.
        source: The key of the data that the workers read, once they have been told of it.
    """

    def __init__(self, loop: StepLoop, reader: BatchReader, device: LogicalDevice) -> None:
        self._loop, self._device = loop, device
        self._shares_memory = device.session.link.shares_memory
        self._shards = reader.leave_to_workers()
        self._shared: _SharedTable | None = None
        self._informed: DeviceEpoch | None = None  # whose workers have the source
        self.source: int | None = None
        self.chunk_steps = 1

    def encode(self, chunk: BatchChunk, step: int, epoch: DeviceEpoch) -> Iterator[Values]:
        """For each replica, its infeed values from this step on, or their positions in `source`."""
        loop, count = self._loop, len(chunk)
        is_left = self._shards is not None or (chunk.files and not self._shares_memory)
        if is_left and self._informed is not epoch:
            self._open_source(chunk, epoch)
        table = self._shared_table(chunk, epoch)
        for replica in range(loop.replicas):
            if self._shards is not None:
                yield _positions(np.arange(step, step + count))
            elif is_left:
                yield _positions(chunk.row_numbers(replica, loop.width))
            else:
                rows = chunk.row_numbers(replica, loop.width)
                parts = (
                    table.gather(rows) if table else [self._gather(x, rows) for x in chunk.columns]
                )
                leaves: tuple[Any, ...] = count_rows(rows), *parts  # `GatheredRows` stay here
                yield Values(loop.infeed, count, leaves)

    def record_time(self, steps: int, seconds: float) -> None:
        """Adapts `chunk_steps` to how long some steps took."""
        step_seconds, is_left = max(seconds, 1e-6) / steps, self.source is not None
        most = most_chunk_steps(self._loop, step_seconds, bool(self._shared), is_left)
        self.chunk_steps = min(most, 4 * self.chunk_steps)

    def close(self) -> None:
        if self.source is not None:
            with contextlib.suppress(ReplicaError):  # a closed client's workers have closed it
                for ordinal in self._device.ordinals:
                    self._device.session.ask(DeviceRequest, ordinal, CloseSource(self.source))

    def _open_source(self, chunk: BatchChunk, epoch: DeviceEpoch) -> None:
        session, ordinals = self._device.session, self._device.ordinals
        self.source, self._informed = self.source or next(session.numbers), epoch
        shards = memoryview(self._shards or b"")  # which never prints its bytes
        files = chunk.files() if chunk.files else ()
        for replica, ordinal in enumerate(ordinals):
            source = OpenSource(self.source, replica, len(ordinals), shards, files)
            session.ask(DeviceRequest, ordinal, source)

    def _shared_table(self, chunk: BatchChunk, epoch: DeviceEpoch) -> _SharedTable | None:
        """The copy in which the replicas can look up the chunk's rows, if one repays its cost."""
        fits = 0 < sum(column.nbytes for column in chunk.columns) <= MAX_COPIED_BYTES
        if not (self._shares_memory and chunk.is_reread and fits):
            return None
        if self._shared is None or self._shared.epoch is not epoch:
            self._shared = _SharedTable(chunk.columns, self._loop.schema, epoch)
        return self._shared

    def _gather(self, column: Column, rows: Array) -> Leaf:
        """In shared memory, the queue's native code gathers a plain array's rows itself."""
        if self._shares_memory and isinstance(column, np.ndarray) and _is_plain(column):
            return GatheredRows(column, rows)
        return as_host_value(gather_rows(column, rows))


def most_chunk_steps(loop: StepLoop, step_seconds: float, is_shared: bool, is_left: bool) -> int:
    """The steps in a chunk, whose rows may be in a shared table, or left to the workers to read."""
    timely = int(max(_CHUNK_SECONDS, _REPLICA_SECONDS * loop.replicas) / step_seconds)
    numbers = loop.width * np.dtype(int).itemsize
    by_number = (numbers + _OVERHEAD_BYTES) * len(loop.infeed.elements)
    infeed = by_number if is_shared else _queued_bytes(loop.infeed)
    outfeed = _queued_bytes(loop.outfeed)
    sent = max(numbers, outfeed, 0 if is_left else infeed) * loop.replicas
    return max(1, min(timely, _CHUNK_BYTES // max(numbers, infeed, outfeed), _CLIENT_BYTES // sent))


class _SharedTable:
    """A copy of the columns in replica 0's heap, from which every replica gathers its own rows."""

    def __init__(self, columns: Sequence[Column], schema: Schema, epoch: DeviceEpoch) -> None:
        self.epoch = epoch
        shapes = (row.with_dims((len(columns[0]), *row.dims)) for row in schema.rows)
        packing = packing_of(Shape.tuple_of(*shapes))
        self._block = epoch.device.allocator.allocate(packing.nbytes)  # freed with this object
        self._offsets = [self._block.offset + offset for offset in packing.offsets]
        with epoch.access(0).writing(self._block.offset, packing.nbytes) as target:
            self._arrays = packing.views(target)
            for array, column in zip(self._arrays, columns):
                count = max(1, _CHUNK_BYTES // max(1, array[:1].nbytes))
                for start in range(0, len(array), count):
                    array[start : start + count] = as_host_value(column[start : start + count])

    def gather(self, rows: Array) -> list[Leaf]:
        return [GatheredRows(x, rows, offset) for x, offset in zip(self._arrays, self._offsets)]


def _positions(positions: Array) -> Values:
    return Values(Shape(int, positions.shape[1:]), len(positions), (positions,))


def _is_plain(column: Array) -> bool:
    return column.flags.c_contiguous and column.dtype == element_type(column.dtype).dtype


def _queued_bytes(shape: Shape) -> int:
    return shape.nbytes + _OVERHEAD_BYTES * len(shape.elements)
