"""How each rank of an MPI job reaches the coordinator, with no port or key."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable

from replica.machine import host_name
from replica.protocol.mailbox import Mailbox
from replica.worker.process import Line
from transport.messages.private_addresses import private_address
from transport.messages.sockets import Dialer, Listener
from transport.messages.wire import Message
from transport.net.backend import Carrier

_LOOK_SECONDS = 0.05
_SCHEME = "mpi://"
_FIRST_RANK = f"{_SCHEME}0"


def line_from(carrier: Carrier) -> Line:
    """For a rank other than the first, whose invitation it waits for.

    MPI has to be polled, so a rank that can see the coordinator's socket takes that instead.
    """
    while not (invitation := carrier.receive(_LOOK_SECONDS)):
        pass
    host, address = invitation.header["host"], invitation.header["address"]
    if host == host_name() and os.path.exists(address.removeprefix("ipc://")):
        return Dialer(address)
    return RankDialer(carrier)


class _Pump:
    """MPI has nothing that a poller could wait for, so a thread does the receiving."""

    def __init__(self, carrier: Carrier, deliver: Callable[[Message], None]) -> None:
        self._carrier, self._deliver = carrier, deliver
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="replica-mpi", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        while not self._closed.is_set():
            if message := self._carrier.receive(_LOOK_SECONDS):
                self._deliver(message)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._carrier.close()


class RankListener(Listener):
    """On rank 0: a private socket, on which the ranks of other hosts appear as peers too."""

    def __init__(self, carrier: Carrier, ranks: int) -> None:
        super().__init__(private_address())
        self._carrier = carrier
        self._inlet = Dialer(self.address, beside=self)
        self._pump = _Pump(carrier, self._inlet.send)
        invitation = Message({"host": host_name(), "address": self.address})
        for rank in range(1, ranks):
            carrier.send(f"{_SCHEME}{rank}", invitation)

    def send(self, peer: bytes, message: Message) -> bool:
        if not peer.startswith(_SCHEME.encode()):  # ZeroMQ's own names begin with a zero
            return super().send(peer, message)
        self._carrier.send(peer.decode(), message)
        return True

    def receive(self, timeout: float | None = None) -> tuple[bytes, Message] | None:
        match received := super().receive(timeout):
            case (_, Message({"from": str(rank), "header": dict(header)}, frames)):
                return rank.encode(), Message(header, frames)
        return received

    def close(self) -> None:
        self._pump.close()
        self._inlet.close()
        super().close()


class RankDialer:
    """A worker's line to the `RankListener` of another host."""

    def __init__(self, carrier: Carrier) -> None:
        self._carrier = carrier
        self._inbox: Mailbox[Message] = Mailbox()
        self._drained: deque[Message] = deque()
        self._pump = _Pump(carrier, self._inbox.put)
        self.socket = self._inbox.fileno()

    def send(self, message: Message) -> None:
        header = {"from": self._carrier.address, "header": message.header}
        self._carrier.send(_FIRST_RANK, Message(header, message.frames))

    def receive(self, timeout: float | None = None) -> Message | None:
        """It never waits. Call it until it gives None before polling `socket` again."""
        if not self._drained:
            self._drained.extend(self._inbox.drain())
        return self._drained.popleft() if self._drained else None

    def close(self) -> None:
        self._pump.close()
        self._inbox.close()
