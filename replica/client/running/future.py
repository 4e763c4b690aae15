"""The future of a run that the coordinator watches."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Generic, TypeVar

from compiler.errors import DeadlockError, ReplicaError
from replica.client.devices import deadlocks
from replica.client.devices.logical_device import LogicalDevice
from replica.protocol import messages

T = TypeVar("T")

_DEADLOCK = messages.Failure.of(
    DeadlockError(f"deadlock: the client waits for a run that cannot go on. {deadlocks.ADVICE}")
)


class RunFuture(Future[T], Generic[T]):
    """A run's future. `cancel` also stops a program that is running."""

    def __init__(self, devices: Sequence[LogicalDevice], request: int) -> None:
        super().__init__()
        self._devices, self._session, self._request = devices, devices[0].session, request

    def cancel(self) -> bool:
        with self._condition:
            was_done = self.done()
            if super().cancel() and not was_done:
                self.set_running_or_notify_cancel()  # wakes `wait` and `as_completed`
                self._devices[0].leftovers.note_cancelled(self._request)
                self._session.link.send(messages.Cancel(self._request))
            return self.cancelled()

    def running(self) -> bool:
        return not self.done()

    def result(self, timeout: float | None = None) -> T:
        self._wait(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def add_done_callback(self, fn: Callable[[Future[T]], object]) -> None:
        """`fn` gets a thread on which it is free to use the client."""
        if self.done():
            super().add_done_callback(fn)
        else:
            super().add_done_callback(
                lambda _: self._session.done_callbacks.submit(lambda: fn(self))
            )

    def _settle(self, outcome: T | BaseException) -> None:
        with contextlib.suppress(InvalidStateError):  # it was cancelled
            if isinstance(outcome, BaseException):
                self.set_exception(outcome)
            else:
                self.set_result(outcome)

    def _wait(self, timeout: float | None) -> None:
        if self._session.pid != os.getpid() and not self.done():
            self._session.check_open()
        try:
            if timeout is None:
                self._wait_for_end()
            elif not self.done():
                self._session.link.wait(self, timeout)
        except KeyboardInterrupt:
            self.cancel()
            raise
        if self.done() and (self.cancelled() or super().exception()):
            self._note_raised()

    def _wait_for_end(self) -> None:
        link, seconds = self._session.link, self._session.stall_seconds
        deadlock = deadlocks.ClientDeadlock(self._session)
        while not self.done():
            link.wait(self, seconds)
            seconds = deadlocks.CHECK_SECONDS
            with contextlib.suppress(ReplicaError):  # the link has broken, which ends the run too
                if not self.done() and deadlock.is_proved():
                    link.send(messages.Cancel(self._request, _DEADLOCK))

    def _note_raised(self) -> None:
        for device in self._devices:
            device.failure_was_raised = True
