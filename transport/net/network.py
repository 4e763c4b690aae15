"""Runs the peer protocol on real threads, over a backend."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVarTuple

from transport.native.waits import SLEEP_SECONDS
from transport.net.backend import NetBackend
from transport.net.peer_protocol import OperationStopped, PeerProtocol
from transport.shm.device_memory import DeviceMemory
from transport.status import Code
from transport.threads import service_thread

logger = logging.getLogger("replica.transport")

SILENCE_SECONDS = 20.0
_IDLE_SECONDS = 0.1

_Ts = TypeVarTuple("_Ts")


class PeerNetwork:
    """One device's end of the network. Give it to the executor, and its `address` to the peers.

    While the device's thread waits, it does the receiving itself, so that a collective's bytes
    need no switch of threads. At other times a progress thread answers pings and requests.
    """

    def __init__(self, backend: NetBackend, silence_seconds: float = SILENCE_SECONDS) -> None:
        self.address = backend.address
        self.silence_seconds = silence_seconds
        self._backend = backend
        self._lock = threading.Condition(threading.Lock())  # guards the protocol and what follows
        self._protocol: PeerProtocol | None = None
        self._is_receiving = False
        self._device_waited_at = 0.0
        self._closed = threading.Event()
        self._thread = service_thread("replica-network", self._progress)
        self._thread.start()

    def attach(self, memory: DeviceMemory) -> None:
        """Starts the protocol afresh for a device. Until then, packets are dropped."""
        protocol = PeerProtocol(memory, self._backend, time.monotonic, lambda: self.silence_seconds)
        with self._lock:
            self._protocol = protocol

    def run(
        self, operation: Callable[[PeerProtocol, *_Ts], Iterator[None]], *arguments: *_Ts
    ) -> Code:
        """Runs an operation of `PeerProtocol` to its end, on the device's thread."""
        with self._lock:
            assert self._protocol is not None
            try:
                for _ in operation(self._protocol, *arguments):
                    self._device_waited_at = time.monotonic()
                    if self._is_receiving:
                        self._lock.wait(SLEEP_SECONDS)
                    else:
                        self._receive(SLEEP_SECONDS)
            except OperationStopped as stopped:
                return stopped.code
        return Code.OK

    def deliver_fetched(self) -> None:
        """Puts values that came after their run was stopped in their queues, to be counted."""
        with self._lock:
            if self._protocol:
                self._protocol.receiver.deliver_all()

    def disconnect(self, addresses: Iterable[str]) -> None:
        """Stops dialing peers that have gone."""
        with self._lock:
            for address in addresses:
                self._backend.disconnect(address)

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            self._thread.join()
            self._backend.close()

    def _progress(self) -> None:
        while not self._closed.is_set():
            with self._lock:
                device_is_away = time.monotonic() - self._device_waited_at > SLEEP_SECONDS
                if device_is_away and not self._is_receiving:
                    self._receive(_IDLE_SECONDS)
                    continue
            self._closed.wait(SLEEP_SECONDS)

    def _receive(self, timeout: float) -> None:
        """Handles one packet, if it comes in time. The lock is released during the wait."""
        if self._protocol:
            timeout = min(timeout, self._protocol.serve_channels())
        self._is_receiving = True
        self._lock.release()
        try:
            packet = self._backend.receive(timeout)
        finally:
            self._lock.acquire()
            self._is_receiving = False
        try:
            if packet and self._protocol:
                self._protocol.handle(packet)
        except Exception as error:  # whatever a packet holds, it must not end this thread
            logger.debug("dropped a message to %s: %r", self.address, error)
        self._lock.notify_all()
