"""How each rank of an MPI job reaches the coordinator, with no port or key."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable

from replica.machine import host_name
from replica.thread_queues import PollableQueue
from replica.worker.process import CoordinatorConnection
from transport.messages.private_addresses import private_address
from transport.messages.sockets import Dialer, Listener
from transport.messages.wire import Packet
from transport.net.backend import NetBackend
from transport.threads import service_thread

_POLL_SECONDS = 0.05
_SCHEME = "mpi://"
_FIRST_RANK = f"{_SCHEME}0"


def connect_to_coordinator(backend: NetBackend) -> CoordinatorConnection:
    """Connects a rank other than 0, once rank 0 has sent it the coordinator's address.

    MPI has to be polled, so a rank that can see the coordinator's socket takes that instead.
    """
    while not (announcement := backend.receive(_POLL_SECONDS)):
        pass
    host, address = announcement.header["host"], announcement.header["address"]
    if host == host_name() and os.path.exists(address.removeprefix("ipc://")):
        return Dialer(address)
    return RankDialer(backend)


class _ReceiverThread:
    """Receives from MPI, which has no descriptor that a poller could wait for."""

    def __init__(self, backend: NetBackend, deliver: Callable[[Packet], None]) -> None:
        self._backend, self._deliver = backend, deliver
        self._closed = threading.Event()
        self._thread = service_thread("replica-mpi", self._run)
        self._thread.start()

    def _run(self) -> None:
        while not self._closed.is_set():
            if message := self._backend.receive(_POLL_SECONDS):
                self._deliver(message)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._backend.close()


class RankListener(Listener):
    """On rank 0: a private socket, on which the ranks of other hosts appear as peers too."""

    def __init__(self, backend: NetBackend, ranks: int) -> None:
        super().__init__(private_address())
        self._backend = backend
        self._loopback = Dialer(self.address, beside=self)
        self._receiver = _ReceiverThread(backend, self._loopback.send)
        announcement = Packet({"host": host_name(), "address": self.address})
        for rank in range(1, ranks):
            backend.send(f"{_SCHEME}{rank}", announcement)

    def send(self, peer: bytes, message: Packet) -> bool:
        if not peer.startswith(_SCHEME.encode()):  # ZeroMQ's own names begin with a zero
            return super().send(peer, message)
        self._backend.send(peer.decode(), message)
        return True

    def receive(self, timeout: float | None = None) -> tuple[bytes, Packet] | None:
        match received := super().receive(timeout):
            case (_, Packet({"from": str(rank), "header": dict(header)}, frames)):
                return rank.encode(), Packet(header, frames)
        return received

    def close(self) -> None:
        self._receiver.close()
        self._loopback.close()
        super().close()


class RankDialer:
    """A worker's connection to the `RankListener` of another host."""

    def __init__(self, backend: NetBackend) -> None:
        self._backend = backend
        self._inbox: PollableQueue[Packet] = PollableQueue()
        self._drained: deque[Packet] = deque()
        self._receiver = _ReceiverThread(backend, self._inbox.put)
        self.socket = self._inbox.fileno()

    def send(self, message: Packet) -> None:
        header = {"from": self._backend.address, "header": message.header}
        self._backend.send(_FIRST_RANK, Packet(header, message.frames))

    def receive(self, timeout: float | None = None) -> Packet | None:
        """The next packet, without waiting. Call it until None before polling `socket` again."""
        if not self._drained:
            self._drained.extend(self._inbox.drain())
        return self._drained.popleft() if self._drained else None

    def close(self) -> None:
        self._receiver.close()
        self._inbox.close()
