"""A segment of a run: one native call of the step loop, fed and drained by the calling thread.

A replica is fed either its rows, or their numbers in a table that is registered at its end: a copy
in shared memory, or the files on its own host. The step sees the same batches either way.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from compiler.errors import FailedPreconditionError, ReplicaError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array, element_type
from compiler.hlo.values import as_host_value
from compiler.ops.random import SEED_STRIDE
from replica.client.buffers.global_data import GlobalData
from replica.client.devices.logical_device import DeviceEpoch, LogicalDevice
from replica.client.running.host_queues import HostQueue
from replica.data.columns import Column, Schema, count_rows, gather_rows
from replica.data.sources import BatchChunk
from replica.dispatch.on_cluster import ClusterFunction
from replica.protocol.messages import Values
from replica.protocol.packing import packing_of
from replica.training.step_loop import HEADER, StepLoop
from transport.shm.value_format import GatheredRows, Leaf

_POLL_SECONDS = 0.2
MAX_SHARED_BYTES = 256 << 20
_CHUNK_BYTES = 7 << 20  # for each replica; two are under way, and its queues have room for both
_OVERHEAD_BYTES = 128  # at most, that a queue adds for each array of a value
_CHUNK_SECONDS = 0.2  # Python, with cold caches, takes a millisecond or two for each
# A chunk lasts at least this long for each replica, since they are served in turn.
_LOCAL_TURN_SECONDS, _REMOTE_TURN_SECONDS = 0.004, 0.02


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
        numbers = [chunk.row_numbers(replica, loop.width) for replica in range(loop.replicas)]
        if chunk.files and not self._shares_memory:
            shape, files = Shape.tuple_of(Shape(int, [loop.width])), chunk.files()
            return [Values(shape, len(chunk), (rows,), files) for rows in numbers]
        table, batches = self._shared_table(chunk, epoch), []
        for rows in numbers:
            parts = table.gather(rows) if table else [self._gather(x, rows) for x in chunk.columns]
            leaves: tuple[Any, ...] = count_rows(rows), *parts  # `GatheredRows` stay on this host
            batches.append(Values(loop.infeed, len(chunk), leaves))
        return batches

    def record_time(self, steps: int, seconds: float) -> None:
        """Adapts `chunk_steps` to how long some steps took."""
        loop = self._loop
        each = _LOCAL_TURN_SECONDS if self._shares_memory else _REMOTE_TURN_SECONDS
        timely = int(steps * max(_CHUNK_SECONDS, each * loop.replicas) / max(seconds, 1e-6))
        numbers = loop.width * np.dtype(int).itemsize
        by_number = (numbers + _OVERHEAD_BYTES) * len(loop.infeed.elements)
        infeed = by_number if self._shared else _queued_bytes(loop.infeed)
        fitting = _CHUNK_BYTES // max(numbers, infeed, _queued_bytes(loop.outfeed))
        self.chunk_steps = max(1, min(timely, fitting, 4 * self.chunk_steps))

    def _shared_table(self, chunk: BatchChunk, epoch: DeviceEpoch) -> _SharedTable | None:
        """The copy in which the replicas can look up the chunk's rows, if one repays its cost."""
        fits = 0 < sum(column.nbytes for column in chunk.columns) <= MAX_SHARED_BYTES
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


def _is_plain(column: Array) -> bool:
    return column.flags.c_contiguous and column.dtype == element_type(column.dtype).dtype


def _queued_bytes(shape: Shape) -> int:
    return shape.nbytes + _OVERHEAD_BYTES * len(shape.elements)


class _ReplicaFeed:
    """One replica's infeed and outfeed. No call waits long, so that the others are served too."""

    def __init__(self, device: LogicalDevice, replica: int, loop: StepLoop, step: int) -> None:
        self._open = functools.partial(HostQueue, device, replica, timeout=_POLL_SECONDS)
        self._loop = loop
        self.received = step  # the first step whose outputs have not come
        self.unsent = deque[Values]()
        self._outputs: list[Sequence[Array]] = []

    def announce(self, steps: int) -> None:
        """Queues the header that tells the loop how many steps follow. Zero ends it."""
        self.unsent.append(Values(HEADER, 1, (np.array([steps], np.int64),)))

    def send(self) -> None:
        while self.unsent:
            values = self.unsent.popleft()
            sent = self._open("infeed").enqueue(values)
            if sent < values.count:
                rest = tuple(leaf[sent:] for leaf in values.leaves)
                self.unsent.appendleft(replace(values, count=values.count - sent, leaves=rest))
                return

    def receive(self, needed: int, fed: int) -> None:
        """Waits for the outputs before step `needed`, and takes any later ones that are there."""
        if self.received < fed:
            at_least, limit = max(0, needed - self.received), fed - self.received
            outputs = self._open("outfeed").get_many(self._loop.outfeed, at_least, limit)
            if count := len(outputs[0]):
                self._outputs.append(outputs)
                self.received += count

    def take(self, steps: int) -> list[Array]:
        leaves = [np.concatenate(x) if len(x) > 1 else x[0] for x in zip(*self._outputs)]
        self._outputs = [[leaf[steps:] for leaf in leaves]] if steps < len(leaves[0]) else []
        return [leaf[:steps] for leaf in leaves]


class Segment:
    """A running call of the step loop, which takes the state on the devices to a later one.

    Attributes:
        fed: The number of the first step whose batch has not been given.
        arrived: Outputs that nobody has taken yet: the first step's number, and each leaf
            indexed by step and replica.
        is_open: Whether more can be fed.
        is_over: Whether the loop has ended, and left nothing in the queues.
    """

    def __init__(
        self,
        function: ClusterFunction[None],
        loop: StepLoop,
        state: Sequence[GlobalData],
        first_step: int,
    ) -> None:
        self._client, self._device = function.client, function.device
        queues = self._client.cluster.device(self._device)
        self._epoch = queues.await_workers()  # a new worker's queues would be of no use
        self._feeds = [_ReplicaFeed(queues, r, loop, first_step) for r in range(loop.replicas)]
        self.started_at = queues.session.link.now()
        self.fed = self._received = first_step
        self.arrived = deque[tuple[int, list[Array]]]()
        self.is_open, self.is_over = True, False
        self._failure: ReplicaError | None = None
        self._run = function.start(state, seed=first_step * SEED_STRIDE % 2**64)

    def feed(self, chunk: BatchChunk, feeder: BatchFeeder) -> None:
        """Sends a chunk, and waits for the outputs of the one before while the replicas work."""
        self._epoch.check()
        for feed, batches in zip(self._feeds, feeder.encode(chunk, self._epoch)):
            feed.announce(batches.count)
            feed.unsent.append(batches)
            feed.send()
        self.fed += len(chunk)
        self._exchange(self.fed - len(chunk))

    def wait(self) -> None:
        """Waits for the outputs of all that has been fed."""
        if self._failure:
            raise self._failure
        self._exchange(self.fed)

    def finish(self) -> GlobalData:
        """Ends the loop after what has been fed, and gives the state at that point."""
        self._close()
        self.wait()
        result, self.is_over = self._run.result(), True
        return result

    def preempt(self) -> None:
        """Ends the loop to free the device for the user's code. A failure is kept for `wait`."""
        if not self._failure:
            try:
                self.finish()
            except ReplicaError as error:
                self._failure = error
                self._client.cluster.reset(self._device)
                self.is_over = True

    def _close(self) -> None:
        if self.is_open:
            self.is_open = False
            for feed in self._feeds:
                feed.announce(0)

    def _exchange(self, needed: int) -> None:
        """Sends and receives until all is sent, and all outputs before step `needed` have come."""
        feeds = self._feeds
        while any(feed.unsent or feed.received < needed for feed in feeds):
            self._epoch.check()
            before, had_ended = [feed.received for feed in feeds], self._run.done()
            for feed in feeds:
                feed.send()
            for feed in feeds:
                feed.receive(needed, self.fed)
            if before == [feed.received for feed in feeds]:
                self._on_stall(had_ended)
        if steps := min(feed.received for feed in feeds) - self._received:
            by_leaf = zip(*(feed.take(steps) for feed in feeds))
            self.arrived.append((self._received, [np.stack(leaf, axis=1) for leaf in by_leaf]))
            self._received += steps

    def _on_stall(self, had_ended: bool) -> None:
        if had_ended:
            self._run.result()
            self._epoch.check()
            raise FailedPreconditionError(
                "outputs of run_steps are missing; nothing else may use or reset its queues"
            )
        # A replica that has run out of batches may have skipped a collective at which the others
        # wait. That is proved a deadlock only once it no longer waits for the host.
        if any(feed.received == self.fed for feed in self._feeds):
            self._close()
