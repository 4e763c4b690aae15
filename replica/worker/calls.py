"""The calls that a worker serves over time: the client's on queues, and a program's into Python.

A real device blocks a thread on each. A simulated one, which has no threads, is called back.
"""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from compiler.errors import FailedPreconditionError
from compiler.hlo.types import Array
from compiler.runtime import host_calls
from compiler.runtime.program import Site
from replica.device_access import SharedAccess, with_rows_read
from replica.protocol import messages
from replica.protocol.messages import CallbackResult, Consumed, Dequeue, Enqueue, Message, Values
from replica.protocol.packing import arrays_of

DeferredCall: TypeAlias = Callable[[], object]


class QueueCall:
    """One `Enqueue` or `Dequeue`. Its device calls `run` once, or `poll` until it is over."""

    def __init__(
        self, operation: Enqueue | Dequeue, access: SharedAccess, on_end: DeferredCall
    ) -> None:
        self.operation, self._access, self._on_end = operation, access, on_end
        self.queue = access.queue(operation.queue)
        self._resets = self.queue.resets
        self.is_over = self._is_interrupted = False
        self._count = 0  # of the values that have been put or taken
        self._offered: Values | None = None
        self._taken: list[Values] = []
        self._error: Exception | None = None

    def run(self) -> None:
        """Blocks until the call is over."""
        self._attempt(self.operation.timeout)
        self.end()

    def poll(self) -> bool:
        """Moves all the values that it can now, which may end the call. Says whether any moved."""
        before = self._count
        while not self.is_over and self._attempt(0):
            pass
        if self._is_interrupted:
            self.end(_interruption())
        return self._count > before

    def interrupt(self) -> None:
        self._is_interrupted = True

    def end(self, error: Exception | None = None) -> None:
        if not self.is_over:
            self.is_over, self._error = True, error
            self._on_end()

    def results(self) -> tuple[Message, ...]:
        """The answer of a call that is over. Values that were taken are given despite an error."""
        if len(self._taken) > 1:
            leaves = tuple(map(np.concatenate, zip(*(part.leaves for part in self._taken))))
            return (Values(self._taken[0].shape, self._count, leaves),)
        if self._error and not self._taken:
            raise self._error
        if isinstance(self.operation, Enqueue):
            return (replace(self.operation.values, count=self._count, leaves=()),)
        return tuple(self._taken)

    def _attempt(self, timeout: float | None) -> bool:
        """Returns whether any value was moved."""
        operation, before = self.operation, self._count
        try:
            if self.queue.resets != self._resets:
                raise self.queue.reset_error()
            if isinstance(operation, Enqueue):
                self._count += self._enqueue(operation, timeout)
                wanted = operation.values.count
            else:
                self._count += self._dequeue(operation, timeout)
                wanted = operation.at_least
        except Exception as error:
            self.end(error)
        else:
            if self._count >= wanted:
                self.end()
        return self._count > before

    def _enqueue(self, enqueue: Enqueue, timeout: float | None) -> int:
        if (values := self._offered) is None:
            values = enqueue.values
            leaves = arrays_of(values.leaves, list(values.shape.leaves()), values.count)
            values = self._offered = with_rows_read(replace(values, leaves=tuple(leaves)))
        done = self._count
        rest = Values(values.shape, values.count - done, tuple(x[done:] for x in values.leaves))
        return self._access.enqueue(replace(enqueue, values=rest, timeout=timeout), self._check)

    def _dequeue(self, dequeue: Dequeue, timeout: float | None) -> int:
        at_least, limit = dequeue.at_least - self._count, dequeue.limit - self._count
        rest = replace(dequeue, at_least=at_least, limit=limit, timeout=timeout)
        values = self._access.dequeue(rest, self._check)
        if values is None or not values.count:
            return 0
        self._taken.append(values)
        return values.count

    def _check(self) -> None:
        if self._is_interrupted:
            raise _interruption()


def _interruption() -> FailedPreconditionError:
    return FailedPreconditionError("the wait was interrupted")


class HostCalls:
    """Serves one device's host calls, and keeps the values that a run takes in, for snapshots."""

    def __init__(self, ordinal: int, send: Callable[[Message], None]) -> None:
        self._ordinal, self._send = ordinal, send
        # A random start, or a worker could take a late result that was for its predecessor.
        self._numbers = itertools.count(int.from_bytes(os.urandom(7)))
        self._awaited: dict[int, Callable[[CallbackResult], object]] = {}  # the last, by number
        self._consumed: list[Consumed] = []

    def start(
        self,
        load: messages.Load,
        index: int,
        site: Site,
        buffers: tuple[Sequence[Array], Sequence[Array]],
        on_ready: Callable[[DeferredCall], object],
    ) -> None:
        """Starts the host call at site `index`, whose buffers are its operands and its results.

        `on_ready` is given a function that writes the results or raises, now or once the client has
        answered. The device must not call that function if its run has been stopped since.
        """
        operands, results = buffers
        if site.callback is None:
            on_ready(functools.partial(host_calls.serve, site, operands, results))
            return

        def write_results(answer: CallbackResult) -> None:
            if answer.failure:
                raise answer.failure.error()
            for result, value in zip(results, arrays_of(answer.results, site.results)):
                result[...] = value
            if load.recorded:
                self.record(index, results)

        number, copies = next(self._numbers), tuple(x.copy() for x in operands)
        self._awaited = {number: lambda answer: on_ready(functools.partial(write_results, answer))}
        self._send(messages.Callback(self._ordinal, number, load.slot, index, copies))

    def accept(self, answer: CallbackResult) -> None:
        if resume := self._awaited.pop(answer.number, None):
            resume(answer)

    def record(self, index: int, leaves: Sequence[Array]) -> None:
        """Keeps a copy of the value that a recorded run took in at site `index`."""
        self._consumed.append(Consumed(index, tuple(leaf.copy() for leaf in leaves)))

    def take_consumed(self) -> tuple[Consumed, ...]:
        consumed, self._consumed = self._consumed, []
        return tuple(consumed)
