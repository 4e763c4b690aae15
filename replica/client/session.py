"""The client's line to a coordinator, wherever that is, and the requests open on it."""

from __future__ import annotations

import itertools
import logging
import os
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeAlias

from compiler.errors import FailedPreconditionError
from replica.client.inspection.timeline import Timeline
from replica.coordinator.timing import Timing
from replica.protocol import messages
from replica.protocol.link import Link
from replica.protocol.messages import Failed, Failure, Message, Succeeded
from replica.thread_queues import SerialExecutor

Results: TypeAlias = tuple[Any, ...]  # the messages of a `Succeeded`

_WORKERS_LOGS = logging.getLogger("replica.worker"), logging.getLogger("replica.transport")

CLOSED = Failure.of(FailedPreconditionError("the client is closed"))
FORKED = Failure.of(
    FailedPreconditionError(
        "a client works only in the process that made it; start another in this forked child"
    )
)


class Session:
    """Pairs requests with their answers. The link closes with it, or once nothing refers to it."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.closed = False
        self.stall_seconds = Timing.from_environment().stall_seconds
        self.pid = os.getpid()
        self.failure: Failure | None = None  # why no more can be asked
        self.listeners: dict[type[Message], Callable[[Any], None]] = {}
        self.background = link.serial_executor("replica-background")
        self.callbacks = link.serial_executor("replica-callbacks")  # those that programs call
        self.done_callbacks = SerialExecutor("replica-done-callbacks")  # those of futures
        self.called_back: tuple[int, int] | None = None  # (thread, device) of the last callback
        self.timeline = Timeline(link)
        self.timed_runs: set[int] = set()  # the requests of those with a timeout
        self.data_numbers = itertools.count(1)
        self.seeds = itertools.count(link.first_seed())
        # Random at the top, so that a cluster's next client never repeats this one's numbers.
        self.numbers = itertools.count(int.from_bytes(os.urandom(3)) << 38 | 1)
        self._open: dict[int, Future[Results]] = {}
        self._log_level = logging.WARNING
        closers = (
            link.close,
            self.background.close,
            self.callbacks.close,
            self.done_callbacks.close,
        )
        self._finalizer = weakref.finalize(self, _close_all, self.pid, closers)
        weak_deliver = weakref.WeakMethod(self._deliver)
        link.open(lambda message: deliver(message) if (deliver := weak_deliver()) else None)

    @property
    def open_requests(self) -> list[int]:
        return list(self._open)

    def check_open(self) -> None:
        if self.pid != os.getpid():
            raise FORKED.error()
        if self.failure:
            raise self.failure.error()

    def expect(self) -> tuple[int, Future[Results]]:
        """A new request number, and the future of its answer."""
        request, answer = next(self.numbers), Future[Results]()
        self._open[request] = answer
        if self.failure:
            self._deliver(Failed(request, self.failure))
        if (level := min(log.getEffectiveLevel() for log in _WORKERS_LOGS)) != self._log_level:
            self._log_level = level
            self.link.send(messages.SetLogLevel(level))
        return request, answer

    def ask(self, kind: Callable[..., Message], *fields: Any) -> Future[Results]:
        self.check_open()
        request, answer = self.expect()
        self.link.send(kind(request, *fields))
        return answer

    def result(self, answer: Future[Results]) -> Results:
        self.link.wait(answer, None)
        return answer.result()

    def call(self, kind: Callable[..., Message], *fields: Any) -> Results:
        return self.result(self.ask(kind, *fields))

    def refuse(self, request: int, failure: Failure) -> None:
        """Answers a request that is not to be sent."""
        self._deliver(Failed(request, failure))

    def close(self) -> None:
        if self.pid == os.getpid():
            self.closed = True
            self._deliver(CLOSED)
            self._finalizer()

    def _deliver(self, message: Message) -> None:
        if isinstance(message, Failure):
            self.failure = self.failure or message
            for request in list(self._open):
                self._deliver(Failed(request, self.failure))
        if isinstance(message, Succeeded | Failed):
            if answer := self._open.pop(message.request, None):
                if isinstance(message, Succeeded):
                    answer.set_result(message.results)
                else:
                    answer.set_exception(message.failure.error())
        elif listener := self.listeners.get(type(message)):
            listener(message)


def _close_all(pid: int, closers: tuple[Callable[[], None], ...]) -> None:
    if pid == os.getpid():
        for close in closers:
            close()
