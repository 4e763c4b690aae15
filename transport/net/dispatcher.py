"""Shares one backend between a device's thread and a thread that answers for it meanwhile."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from compiler.runtime.serialization import Payload
from transport.messages.wire import Packet
from transport.native.spin_policy import SLEEP_SECONDS
from transport.net.backend import NetBackend
from transport.threads import service_thread

logger = logging.getLogger("replica.transport")

_IDLE_SECONDS = 0.1

Handler = Callable[[str, Packet], None]


class Switchboard:
    """Whichever thread is waiting does the receiving, so a collective's bytes change no hands.

    Handlers run with `lock` held, and so must callers of `send` and `listen`.
    """

    def __init__(self, backend: NetBackend) -> None:
        self.lock = threading.Condition(threading.Lock())
        self.handlers: dict[str, Handler] = {}
        # Does what is due after each look at the backend, and says how soon to look again.
        self.chores: Callable[[], float] = lambda: _IDLE_SECONDS
        self.heard_at: dict[str, float] = {}
        self.backend = backend
        self._is_receiving = False
        self._device_listened_at = 0.0
        self._closed = threading.Event()
        self._thread = service_thread("replica-network", self._stand_in)
        self._thread.start()

    def send(self, address: str, kind: str, frames: Sequence[Payload] = (), **fields: Any) -> None:
        header = {"kind": kind, "from": self.backend.address, **fields}
        self.backend.send(address, Packet(header, frames))

    def listen(self, timeout: float) -> None:
        """For the device's thread: returns once a message has been handled, or the time is up."""
        self._device_listened_at = time.monotonic()
        if self._is_receiving:
            self.lock.wait(timeout)
        else:
            self._receive(timeout)

    def _receive(self, timeout: float) -> None:
        timeout = min(timeout, self.chores())
        self._is_receiving = True
        self.lock.release()
        try:
            message = self.backend.receive(timeout)
        finally:
            self.lock.acquire()
            self._is_receiving = False
        if message is not None:
            self._handle(message)
        self.lock.notify_all()

    def _handle(self, message: Packet) -> None:
        try:
            sender = message.header["from"]
            self.handlers[message.header["kind"]](sender, message)
            self.heard_at[sender] = time.monotonic()
        except Exception as error:  # whatever a message holds, it must not end this thread
            logger.debug("dropped a message to %s: %r", self.backend.address, error)

    def _stand_in(self) -> None:
        while not self._closed.is_set():
            with self.lock:
                device_is_away = time.monotonic() - self._device_listened_at > SLEEP_SECONDS
                if device_is_away and not self._is_receiving:
                    self._receive(_IDLE_SECONDS)
                    continue
            self._closed.wait(SLEEP_SECONDS)

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._thread.join()
            self.backend.close()
