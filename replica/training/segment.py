"""One native call of the loop, fed and drained from the calling thread."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from compiler.errors import FailedPreconditionError, ReplicaError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value
from compiler.ops.random import SEED_STRIDE
from replica.client.buffers.global_data import GlobalData
from replica.client.core import ClientCore
from replica.client.devices.logical_device import LogicalDevice
from replica.client.handles import DeviceHandle, ExecutionOptions
from replica.client.running.executable import Executable
from replica.client.running.host_queues import HostQueue
from replica.data.columns import Chunk, LentTable
from replica.data.files import MappedFile, unchanged
from replica.data.shared_table import SharedTable
from replica.protocol.messages import QueueName, Values
from replica.training.step_loop import HEADER, StepLoop

_CHUNK_BYTES = 7 << 20  # for each replica; two are under way, and its queues have room for both
_OVERHEAD_BYTES = 128  # at most, that a queue adds for each array of a value
_CHUNK_SECONDS = 0.2  # Python, with cold caches, takes a millisecond or two for each
# A chunk lasts at least this long for each replica, since they are served in turn.
_SHARED_LANE_SECONDS, _REMOTE_LANE_SECONDS = 0.004, 0.02
_POLL_SECONDS = 0.2


class Pace:
    """How many steps to put in a chunk: many, to wake Python rarely, but not so many as to lag.

    Chunks depend on timing, so nothing that is computed may depend on them.
    """

    def __init__(self, loop: StepLoop, loan: SharedTable, shares_memory: bool) -> None:
        row_number_bytes = loop.width * np.dtype(int).itemsize
        lent_bytes = (row_number_bytes + _OVERHEAD_BYTES) * len(loop.infeed.elements)
        least_bytes = max(row_number_bytes, _queued_bytes(loop.outfeed))
        self._loan = loan
        self._most_sent = _CHUNK_BYTES // max(least_bytes, _queued_bytes(loop.infeed))
        self._most_lent = _CHUNK_BYTES // max(least_bytes, lent_bytes)
        lane_seconds = _SHARED_LANE_SECONDS if shares_memory else _REMOTE_LANE_SECONDS
        self._seconds = max(_CHUNK_SECONDS, lane_seconds * loop.replicas)
        self.steps = 1

    def observe(self, steps: int, seconds: float) -> None:
        fitting = int(steps * self._seconds / max(seconds, 1e-6))
        most = self._most_lent if self._loan.is_made else self._most_sent
        self.steps = max(1, min(fitting, 4 * self.steps, most))


def _queued_bytes(shape: Shape) -> int:
    return shape.nbytes + _OVERHEAD_BYTES * len(shape.elements)


class _Lane:
    """The traffic with one replica. No call waits for long, so that the others are served too."""

    def __init__(self, device: LogicalDevice, replica: int, loop: StepLoop, step: int) -> None:
        self._device, self._replica, self._loop = device, replica, loop
        self.received = step  # the first whose outputs have not come
        self.unsent = deque[Values]()
        self._outputs: list[Sequence[Array]] = []

    def announce(self, steps: int) -> None:
        self.unsent.append(Values(HEADER, 1, (np.array([steps], np.int64),)))

    def add(self, chunk: Chunk, lent: Sequence[LentTable]) -> None:
        shape, place = self._loop.infeed, (self._replica, self._loop.width)
        leaves: tuple[Any, ...]
        if chunk.files:
            shape, leaves = Shape.tuple_of(Shape(int, place[1:])), (chunk.row_numbers(*place),)
        elif self._device.session.link.shares_memory:
            leaves = chunk.shard_in_place(*place, lent)
        else:
            leaves = as_host_value(chunk.shard(*place))
        self.announce(len(chunk))
        self.unsent.append(Values(shape, len(chunk), leaves, chunk.files))

    def send(self) -> None:
        while self.unsent:
            values = self.unsent.popleft()
            sent = self._end("infeed").enqueue(values)
            if sent < values.count:
                rest = tuple(leaf[sent:] for leaf in values.leaves)
                self.unsent.appendleft(replace(values, count=values.count - sent, leaves=rest))
                return

    def _end(self, queue: QueueName) -> HostQueue:
        return HostQueue(self._device, self._replica, queue, _POLL_SECONDS)

    def receive(self, needed: int, fed: int) -> None:
        """Waits for the outputs before step `needed`, and takes any later ones that are there."""
        if self.received < fed:
            at_least, limit = max(0, needed - self.received), fed - self.received
            outputs = self._end("outfeed").get_many(self._loop.outfeed, at_least, limit)
            if count := len(outputs[0]):
                self._outputs.append(outputs)
                self.received += count

    def take(self, steps: int) -> list[Array]:
        leaves = [np.concatenate(x) if len(x) > 1 else x[0] for x in zip(*self._outputs)]
        self._outputs = [[leaf[steps:] for leaf in leaves]] if steps < len(leaves[0]) else []
        return [leaf[:steps] for leaf in leaves]


class Segment:
    """The steps from one state on the devices to the next.

    Attributes:
        fed: The number of the first step whose batch has not been given.
        arrived: Outputs that nobody has taken yet: the first step's number, and each leaf
            indexed by step and replica.
        is_open: Whether more can be fed.
        is_over: Whether the loop has ended, and left nothing in the queues.
    """

    def __init__(
        self,
        client: ClientCore,
        device: DeviceHandle | None,
        loop: StepLoop,
        executable: Executable,
        state: Sequence[GlobalData],
        first_step: int,
        mapped: Sequence[MappedFile],
    ) -> None:
        self._client, self._device, self._mapped = client, device, mapped
        queues = client.cluster.device(device)
        self._residence = queues.await_workers()  # a new worker's queues would be of no use
        self._lanes = [_Lane(queues, r, loop, first_step) for r in range(loop.replicas)]
        self.started_at = queues.session.link.now()
        self.fed = self._received = first_step
        self.arrived = deque[tuple[int, list[Array]]]()
        self.is_open, self.is_over = True, False
        self._failure: ReplicaError | None = None
        options = ExecutionOptions(seed=first_step * SEED_STRIDE % 2**64)
        self._run = client.execute_async(executable, state, device=device, options=options)

    def feed(self, chunk: Chunk, loan: SharedTable) -> None:
        """Sends a chunk, and waits for the outputs of the one before while the replicas work."""
        self._residence.check()
        with unchanged(self._mapped):
            lent = loan.tables_for(self._residence, len(chunk))
            for lane in self._lanes:
                lane.add(chunk, lent)
                lane.send()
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

    def vacate(self) -> None:
        """Frees the device for the user's code, which is not the one to hear of a failure."""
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
            for lane in self._lanes:
                lane.announce(0)

    def _exchange(self, needed: int) -> None:
        """Goes on until all is sent, and all outputs before step `needed` have come."""
        lanes = self._lanes
        while any(lane.unsent or lane.received < needed for lane in lanes):
            self._residence.check()
            before, had_ended = [lane.received for lane in lanes], self._run.done()
            if any(lane.unsent for lane in lanes):
                with unchanged(self._mapped):
                    for lane in lanes:
                        lane.send()
            for lane in lanes:
                lane.receive(needed, self.fed)
            if before == [lane.received for lane in lanes]:
                self._on_stall(had_ended)
        if steps := min(lane.received for lane in lanes) - self._received:
            by_leaf = zip(*(lane.take(steps) for lane in lanes))
            self.arrived.append((self._received, [np.stack(leaf, axis=1) for leaf in by_leaf]))
            self._received += steps

    def _on_stall(self, had_ended: bool) -> None:
        if had_ended:
            self._run.result()
            self._residence.check()
            raise FailedPreconditionError(
                "outputs of run_steps are missing; nothing else may use or reset its queues"
            )
        # A replica that has run out of batches may have skipped a collective at which the others
        # wait. That is proved a deadlock only once it no longer waits for the host.
        if any(lane.received == self.fed for lane in self._lanes):
            self._close()
