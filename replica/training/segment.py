"""A segment of a run: one native call of the step loop, fed and drained by the calling thread."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from compiler.errors import FailedPreconditionError, ReplicaError, ReplicaLostError
from compiler.hlo.types import Array
from compiler.ops.random import SEED_STRIDE
from replica.client.buffers.global_data import GlobalData
from replica.data.sources import BatchChunk
from replica.dispatch.on_cluster import ClusterFunction
from replica.training.feeder import BatchFeeder
from replica.training.feeds import ReplicaFeed
from replica.training.step_loop import StepLoop


class Segment:
    """A running call of the step loop, which takes the state on the devices to a later one.

    Attributes:
        fed: The number of the first step whose batch has not been given.
        arrived: Outputs that nobody has taken yet: the first step's number, and each leaf
            indexed by step and replica.
        is_open: Whether more can be fed.
        is_over: Whether the loop has ended, and left nothing in the queues.
        has_failed_to_feed: Whether it was ended by a worker's error, as in reading its data.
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
        self._errors: list[tuple[BaseException, int]] = []  # of requests, with their replicas
        self._feeds = [
            ReplicaFeed(queues, replica, loop.outfeed, first_step, self._errors)
            for replica in range(loop.replicas)
        ]
        self.started_at = queues.session.link.now()
        self.fed = self._received = first_step
        self.arrived = deque[tuple[int, list[Array]]]()
        self.is_open, self.is_over, self.has_failed_to_feed = True, False, False
        self._failure: ReplicaError | None = None
        self._run = function.start(state, seed=first_step * SEED_STRIDE % 2**64)

    def feed(self, chunk: BatchChunk, feeder: BatchFeeder) -> None:
        """Sends a chunk, and waits for the outputs of the one before while the replicas work."""
        self._epoch.check()
        with self._requests():
            for feed, batches in zip(self._feeds, feeder.encode(chunk, self.fed, self._epoch)):
                feed.offer(batches, feeder.source)
                feed.send()
            self.fed += len(chunk)
            self._exchange(self.fed - len(chunk))

    def wait(self) -> None:
        """Waits for the outputs of all that has been fed."""
        if self._failure:
            raise self._failure
        with self._requests():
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
                feed.offer(None)

    @contextlib.contextmanager
    def _requests(self) -> Iterator[None]:
        """A block that leaves no worker at its queues, where it could disturb a later run."""
        try:
            yield
        except BaseException:
            for answer in [answer for feed in self._feeds for answer in feed.interrupt()]:
                self._client.session.link.wait(answer, None)
            raise

    def _check(self) -> None:
        self._epoch.check()
        if self._run.done():
            self._run.result()
        if self._errors:
            error, replica = self._errors[0]
            self.has_failed_to_feed = not isinstance(error, ReplicaLostError)
            raise type(error)(f"replica {replica}: {error}") from None

    def _exchange(self, needed: int) -> None:
        """Sends and receives until all is sent, and all outputs before step `needed` have come."""
        feeds = self._feeds
        while self._is_behind(needed):
            before, had_ended = [feed.received for feed in feeds], self._run.done()
            self._check()
            for feed in feeds:
                feed.send()
                feed.ask(needed, self.fed)
            for feed in feeds:
                feed.receive(needed, self.fed, self._check)
                self._check()
            if all(feed.received >= needed for feed in feeds):
                for feed in feeds:
                    feed.await_sent(self._check)
            if before == [feed.received for feed in feeds] and self._is_behind(needed):
                self._on_stall(had_ended)
        if steps := min(feed.received for feed in feeds) - self._received:
            by_leaf = zip(*(feed.take(steps) for feed in feeds))
            self.arrived.append((self._received, [np.stack(leaf, axis=1) for leaf in by_leaf]))
            self._received += steps

    def _is_behind(self, needed: int) -> bool:
        return any(feed.is_sending or feed.received < needed for feed in self._feeds)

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
