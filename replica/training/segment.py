"""A segment of a run: one native call of the step loop, fed and drained by the calling thread."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from compiler.errors import FailedPreconditionError, ReplicaError
from compiler.hlo.types import Array
from compiler.ops.random import SEED_STRIDE
from replica.client.buffers.global_data import GlobalData
from replica.client.devices.logical_device import LogicalDevice
from replica.client.running.host_queues import HostQueue
from replica.data.sources import BatchChunk
from replica.dispatch.on_cluster import ClusterFunction
from replica.protocol.messages import QueueName, Values
from replica.training.feeding import BatchFeeder
from replica.training.step_loop import HEADER, StepLoop

_POLL_SECONDS = 0.2


class _ReplicaFeed:
    """One replica's infeed and outfeed. No call waits long, so that the others are served too."""

    def __init__(self, device: LogicalDevice, replica: int, loop: StepLoop, step: int) -> None:
        self._device, self._replica, self._loop = device, replica, loop
        self.received = step  # the first step whose outputs have not come
        self.unsent = deque[Values]()
        self._outputs: list[Sequence[Array]] = []

    def announce(self, steps: int) -> None:
        """Queues the header that tells the loop how many steps follow. Zero ends it."""
        self.unsent.append(Values(HEADER, 1, (np.array([steps], np.int64),)))

    def add(self, batches: Values) -> None:
        self.announce(batches.count)
        self.unsent.append(batches)

    def send(self) -> None:
        while self.unsent:
            values = self.unsent.popleft()
            sent = self._queue("infeed").enqueue(values)
            if sent < values.count:
                rest = tuple(leaf[sent:] for leaf in values.leaves)
                self.unsent.appendleft(replace(values, count=values.count - sent, leaves=rest))
                return

    def _queue(self, queue: QueueName) -> HostQueue:
        return HostQueue(self._device, self._replica, queue, _POLL_SECONDS)

    def receive(self, needed: int, fed: int) -> None:
        """Waits for the outputs before step `needed`, and takes any later ones that are there."""
        if self.received < fed:
            at_least, limit = max(0, needed - self.received), fed - self.received
            outputs = self._queue("outfeed").get_many(self._loop.outfeed, at_least, limit)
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
            feed.add(batches)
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
