"""Keeps a worker alive after SIGTERM for as long as a run needs it to write a checkpoint."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from replica.protocol import messages
from replica.protocol.messages import DeviceRequest, Message, Succeeded
from replica.termination import GRACE_SECONDS, DeferredTermination


class TerminationGuard:
    """Serves `DeferTermination` and `AllowTermination`, on the process's main thread."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._requests: dict[int, int | None] = {}  # by token; None once it has been answered
        self._deferred: DeferredTermination | None = None
        self._deadline = math.inf

    def handle(self, message: Message) -> bool:
        """Returns whether the message needs nothing more."""
        match message:
            case DeviceRequest(request, _, messages.DeferTermination(token)):
                self._deferred = self._deferred or DeferredTermination(lambda frame: None)
                self._requests[token] = request
                return True
            case DeviceRequest(request, _, messages.AllowTermination(token)):
                self._send(Succeeded(request))
                self._allow([token])
                return True
            case messages.Prepare(forget_client=True):
                self._allow([*self._requests])
        return False

    def poll(self) -> None:
        """Tells the runs of a signal, and passes it on if they take too long."""
        if self._deferred and self._deferred.is_pending:
            for token in self._requests:
                self._answer(token)
            self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)
            if time.monotonic() >= self._deadline:
                self.close()

    def close(self) -> None:
        self._allow([*self._requests])

    def _answer(self, token: int) -> None:
        if (request := self._requests[token]) is not None:
            self._requests[token] = None
            self._send(Succeeded(request))

    def _allow(self, tokens: list[int]) -> None:
        for token in self._requests.keys() & tokens:
            self._answer(token)
            del self._requests[token]
        if self._deferred and not self._requests:
            deferred, self._deferred, self._deadline = self._deferred, None, math.inf
            deferred.release()
