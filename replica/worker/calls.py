"""The calls that a worker serves over time: the client's on queues, and a program's into Python.

A real device blocks a thread on each. A simulated one, which has no threads, is called back.
"""

from __future__ import annotations

import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from compiler.errors import FailedPreconditionError
from compiler.hlo.types import Array
from compiler.runtime import host_calls
from compiler.runtime.program import Site
from replica.device_access import SharedAccess
from replica.protocol import messages
from replica.protocol.messages import CallbackResult, Consumed, Dequeue, Enqueue, Message, Values
from replica.protocol.packing import arrays_of, with_arrays

DeferredCall: TypeAlias = Callable[[], object]


class QueueCall:
    """One `Enqueue` or `Dequeue`. Its device calls `run` once, or `poll` until it is over.

    Args:
        later: More values for an `Enqueue` to put after its own. They may be slow to come.
    """

    def __init__(
        self,
        operation: Enqueue | Dequeue,
        access: SharedAccess,
        on_end: DeferredCall,
        later: Iterable[Values] = (),
    ) -> None:
        self.operation, self._access, self._on_end = operation, access, on_end
        self.queue = access.queue(operation.queue)
        self._resets = self.queue.resets
        self.is_over = self._is_interrupted = False
        self._count = 0  # of the values that have been put or taken
        self._offered = with_arrays(operation.values) if isinstance(operation, Enqueue) else None
        self._later, self._is_reading = iter(later) if later else None, False
        self._ending = threading.Lock()  # taken by whichever thread ends the call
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
        if self._is_reading:  # which looks at that flag afterwards, and then puts nothing
            self.end(_interruption())

    def end(self, error: Exception | None = None) -> None:
        if self._ending.acquire(blocking=False):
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
            self._check_resets()
            if isinstance(operation, Enqueue):
                self._enqueue(operation, timeout)
                is_done = self._offered is None
            else:
                self._count += self._dequeue(operation, timeout)
                is_done = self._count >= operation.at_least
        except Exception as error:
            self.end(error)
        else:
            if is_done:
                self.end()
        return self._count > before

    def _enqueue(self, enqueue: Enqueue, timeout: float | None) -> None:
        while values := self._offered:
            put = self._access.enqueue(
                replace(enqueue, values=values, timeout=timeout), self._check
            )
            self._count += put
            if put < values.count:
                rest = tuple(leaf[put:] for leaf in values.leaves)
                self._offered = Values(values.shape, values.count - put, rest)
                return
            self._offered = self._read_later()

    def _read_later(self) -> Values | None:
        if self._later is None:
            return None
        self._is_reading = True
        self._check()
        values = next(self._later, None)
        self._is_reading = False
        self._check()
        self._check_resets()
        return values

    def _dequeue(self, dequeue: Dequeue, timeout: float | None) -> int:
        at_least, limit = dequeue.at_least - self._count, dequeue.limit - self._count
        rest = replace(dequeue, at_least=at_least, limit=limit, timeout=timeout)
        values = self._access.dequeue(rest, self._check)
        if values is None or not values.count:
            return 0
        self._taken.append(values)
        return values.count

    def _check_resets(self) -> None:
        if self.queue.resets != self._resets:
            raise self.queue.reset_error()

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
