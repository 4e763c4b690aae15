"""The client's ends of the replicas' infeeds and outfeeds, for as long as one segment runs.

A queue in this host's shared memory is reached directly. For any other, a request goes to every
worker before an answer is awaited from any, so a chunk takes one round trip for all replicas.
"""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

import numpy as np

from compiler.errors import ReplicaError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from replica.client.devices.logical_device import LogicalDevice
from replica.client.running.host_queues import HostQueue
from replica.client.session import Results
from replica.protocol.messages import Dequeue, DeviceRequest, Feed, Interrupt, Values
from replica.protocol.packing import with_arrays
from replica.training.step_loop import HEADER

_POLL_SECONDS = 0.2  # the longest wait for one queue, after which the others have their turn
_CHECK_SECONDS = 0.05


class _Request:
    """A call on a queue that a worker is serving."""

    def __init__(self, device: LogicalDevice, replica: int, call: Feed | Dequeue) -> None:
        self._session, self._token = device.session, call.token
        self._ask = functools.partial(self._session.ask, DeviceRequest, device.ordinals[replica])
        self.answer: Future[Results] = self._ask(call)

    def wait(self, check: Callable[[], None], seconds: float = np.inf) -> bool:
        """Returns whether the answer has come. `check` runs now and then, and at the end."""
        while seconds > 0 and not self.answer.done():
            self._session.link.wait(self.answer, _CHECK_SECONDS)
            seconds -= _CHECK_SECONDS
            check()
        return self.answer.done()

    def interrupt(self) -> None:
        if not self.answer.done():
            with contextlib.suppress(ReplicaError):  # then it has been answered
                self._ask(Interrupt(self._token))


class ReplicaFeed:
    """One replica's infeed and outfeed.

    Args:
        failures: Gains the error of any request that fails, and its replica.

    Attributes:
        received: The first step whose outputs have not come.
    """

    def __init__(
        self,
        device: LogicalDevice,
        replica: int,
        outfeed: Shape,
        step: int,
        failures: list[tuple[BaseException, int]],
    ) -> None:
        self._device, self._replica, self._outfeed = device, replica, outfeed
        self._open = functools.partial(HostQueue, device, replica, timeout=_POLL_SECONDS)
        self._is_direct, self._failures = device.session.link.shares_memory, failures
        self.received = step
        self._unsent = deque[Values | Feed]()
        self._feeding: _Request | None = None
        self._taking: _Request | None = None
        self._outputs: list[Sequence[Array]] = []

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent or self._feeding)

    def offer(self, batches: Values | None, source: int | None = None) -> None:
        """Queues some steps, behind a header that tells the loop how many. None ends the loop."""
        header = Values(HEADER, 1, (np.array([batches.count if batches else 0], np.int64),))
        if self._is_direct and source is None:
            self._unsent += [header, batches] if batches else [header]
        else:
            self._unsent.append(Feed(next(self._device.session.numbers), header, batches, source))

    def send(self) -> None:
        """Sends what it can, in order. It waits a little at most, and only for a full queue."""
        if self._feeding and self._feeding.answer.done() and not self._feeding.answer.exception():
            self._feeding = None
        while self._unsent and not self._feeding:
            if isinstance(values := self._unsent.popleft(), Feed):
                self._feeding = self._request(values)
            elif (sent := self._open("infeed").enqueue(values)) < values.count:
                rest = tuple(leaf[sent:] for leaf in values.leaves)
                self._unsent.appendleft(replace(values, count=values.count - sent, leaves=rest))
                return

    def await_sent(self, check: Callable[[], None]) -> None:
        """Waits a little for the worker to take what it was sent."""
        if self._feeding and self._feeding.wait(check, _POLL_SECONDS):
            self.send()

    def ask(self, needed: int, fed: int) -> None:
        """Starts what `receive` ends."""
        if self.received < fed and not self._is_direct:
            token, counts = next(self._device.session.numbers), self._counts(needed, fed)
            call = Dequeue(token, "outfeed", self._outfeed, *counts, _POLL_SECONDS)
            self._taking = self._request(call)

    def receive(self, needed: int, fed: int, check: Callable[[], None]) -> None:
        """Waits a little for the outputs before step `needed`, and takes any later ones too."""
        if self._taking:
            self._taking.wait(check)
            if not self._taking.answer.exception():
                for values in self._taking.answer.result():
                    self._accept(with_arrays(values).leaves)
            self._taking = None
        elif self.received < fed:
            self._accept(self._open("outfeed").get_many(self._outfeed, *self._counts(needed, fed)))

    def take(self, steps: int) -> list[Array]:
        leaves = [np.concatenate(x) if len(x) > 1 else x[0] for x in zip(*self._outputs)]
        self._outputs = [[leaf[steps:] for leaf in leaves]] if steps < len(leaves[0]) else []
        return [leaf[:steps] for leaf in leaves]

    def interrupt(self) -> list[Future[Results]]:
        """Ends the worker's calls. Once these answers have come, it leaves its queues alone."""
        requests = [request for request in (self._feeding, self._taking) if request]
        for request in requests:
            request.interrupt()
        return [request.answer for request in requests]

    def _counts(self, needed: int, fed: int) -> tuple[int, int]:
        return max(0, needed - self.received), fed - self.received

    def _accept(self, outputs: Sequence[Array]) -> None:
        if count := len(outputs[0]):
            self._outputs.append(outputs)
            self.received += count

    def _request(self, call: Feed | Dequeue) -> _Request:
        failures, replica = self._failures, self._replica

        def note_failure(answer: Future[Results]) -> None:
            if error := answer.exception():
                failures.append((error, replica))

        request = _Request(self._device, replica, call)
        request.answer.add_done_callback(note_failure)
        return request
