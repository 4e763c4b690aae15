"""Turns chunks of batches into values for the replicas' infeeds, and chooses the chunks' size.

A replica gets either its rows, or their numbers in a table that is registered at its end: a copy in
shared memory, or the files on its own host. The step sees the same batches either way.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from compiler.hlo.shape import Shape
from compiler.hlo.types import Array, element_type
from compiler.hlo.values import as_host_value
from replica.client.devices.logical_device import DeviceEpoch
from replica.data.columns import Column, count_rows, gather_rows
from replica.data.sources import BatchChunk
from replica.protocol.messages import FileColumn, Values
from replica.protocol.packing import packing_of
from replica.training.step_loop import StepLoop
from transport.shm.value_format import GatheredRows, Leaf

MAX_SHARED_BYTES = 256 << 20
_CHUNK_BYTES = 7 << 20  # for each replica; two are under way, and its queues have room for both
_OVERHEAD_BYTES = 128  # at most, that a queue adds for each array of a value
_CHUNK_SECONDS = 0.2  # Python, with cold caches, takes a millisecond or two for each
# A chunk lasts at least this long for each replica, since they are served in turn.
_LOCAL_REPLICA_SECONDS, _REMOTE_REPLICA_SECONDS = 0.004, 0.02

# Makes the values that stand for one replica's row numbers, which are indexed by step.
_Encode: TypeAlias = Callable[[Array], Values]


class BatchFeeder:
    """Encodes the chunks of one run.

    Attributes:
        chunk_steps: How many steps the next should have: many, to wake Python rarely, but not so
            many that outputs lag. It depends on timing, so nothing computed may depend on it.
    """

    def __init__(self, loop: StepLoop, shares_memory: bool) -> None:
        self._loop, self._shares_memory = loop, shares_memory
        self._shared: _SharedTable | None = None
        self.chunk_steps = 1

    def encode(self, chunk: BatchChunk, epoch: DeviceEpoch) -> list[Values]:
        """The infeed values of each replica."""
        loop = self._loop
        encode = self._registered_table(chunk, epoch) or functools.partial(self._copy, chunk)
        return [encode(chunk.row_numbers(replica, loop.width)) for replica in range(loop.replicas)]

    def record_time(self, steps: int, seconds: float) -> None:
        """Adapts `chunk_steps` to how long some steps took."""
        loop = self._loop
        each = _LOCAL_REPLICA_SECONDS if self._shares_memory else _REMOTE_REPLICA_SECONDS
        timely = int(steps * max(_CHUNK_SECONDS, each * loop.replicas) / max(seconds, 1e-6))
        numbers = loop.width * np.dtype(int).itemsize
        by_number = (numbers + _OVERHEAD_BYTES) * len(loop.infeed.elements)
        infeed = by_number if self._shared else _queued_bytes(loop.infeed)
        fitting = _CHUNK_BYTES // max(numbers, infeed, _queued_bytes(loop.outfeed))
        self.chunk_steps = max(1, min(timely, fitting, 4 * self.chunk_steps))

    def _registered_table(self, chunk: BatchChunk, epoch: DeviceEpoch) -> _Encode | None:
        """The table in which the replicas can look up the chunk's rows, if there is one."""
        if not self._shares_memory:
            return functools.partial(_encode_for_files, chunk.files()) if chunk.files else None
        if not chunk.is_reread or not 0 < sum(x.nbytes for x in chunk.columns) <= MAX_SHARED_BYTES:
            return None
        if self._shared is None or self._shared.epoch is not epoch:
            self._shared = _SharedTable(chunk.columns, self._loop, epoch)
        return self._shared.encode

    def _copy(self, chunk: BatchChunk, rows: Array) -> Values:
        """In shared memory, the queue's native code gathers each plain array's rows itself."""
        leaves = [
            GatheredRows(column, rows)
            if self._shares_memory and isinstance(column, np.ndarray) and _is_plain(column)
            else as_host_value(gather_rows(column, rows))
            for column in chunk.columns
        ]
        return _batches(self._loop, rows, leaves)


class _SharedTable:
    """A copy of the columns in replica 0's heap, from which every replica gathers its own rows."""

    def __init__(self, columns: Sequence[Column], loop: StepLoop, epoch: DeviceEpoch) -> None:
        self._loop, self.epoch = loop, epoch
        shapes = (row.with_dims((len(columns[0]), *row.dims)) for row in loop.schema.rows)
        packing = packing_of(Shape.tuple_of(*shapes))
        self._block = epoch.device.allocator.allocate(
            packing.nbytes
        )  # which is freed with this object
        self._offsets = [self._block.offset + offset for offset in packing.offsets]
        with epoch.access(0).writing(self._block.offset, packing.nbytes) as target:
            self._arrays = packing.views(target)
            for array, column in zip(self._arrays, columns):
                count = max(1, _CHUNK_BYTES // max(1, array[:1].nbytes))
                for start in range(0, len(array), count):
                    array[start : start + count] = as_host_value(column[start : start + count])

    def encode(self, rows: Array) -> Values:
        leaves = [GatheredRows(x, rows, offset) for x, offset in zip(self._arrays, self._offsets)]
        return _batches(self._loop, rows, leaves)


def _encode_for_files(files: tuple[FileColumn, ...], rows: Array) -> Values:
    return Values(Shape.tuple_of(Shape(int, rows.shape[1:])), len(rows), (rows,), files)


def _batches(loop: StepLoop, rows: Array, columns: Sequence[Leaf]) -> Values:
    leaves: tuple[Any, ...] = count_rows(rows), *columns  # a `GatheredRows` is never serialised
    return Values(loop.infeed, len(rows), leaves)


def _is_plain(column: Array) -> bool:
    return column.flags.c_contiguous and column.dtype == element_type(column.dtype).dtype


def _queued_bytes(shape: Shape) -> int:
    return shape.nbytes + _OVERHEAD_BYTES * len(shape.elements)
