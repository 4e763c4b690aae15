"""The interface to whatever moves packets between hosts, and its implementation on TCP."""

from __future__ import annotations

from typing import Protocol

from transport.messages.keys import Keys
from transport.messages.sockets import Dialer, Listener
from transport.messages.wire import Packet


class NetBackend(Protocol):
    """Delivers each sender's packets in order, though it may lose some when a link breaks.

    One thread may be in `receive` while another is in `send` or `disconnect`.
    """

    @property
    def address(self) -> str:
        """What others pass to `send` to reach this backend."""

    def send(self, address: str, packet: Packet) -> None:
        """Queues a packet, and never blocks. The caller does not change the frames afterwards."""

    def receive(self, timeout: float) -> Packet | None: ...

    def disconnect(self, address: str) -> None:
        """Gives up on what is still queued for a peer. A later `send` starts afresh.

        Packets that had already left may yet arrive, even after later ones.
        """

    def close(self) -> None: ...


class TcpBackend:
    """A `NetBackend` with CURVE over TCP: one listener, and a dialer for each peer."""

    def __init__(self, listen: str, keys: Keys) -> None:
        self._keys = keys
        self._listener = Listener(listen, keys)
        self._dialers: dict[str, Dialer] = {}

    @property
    def address(self) -> str:
        return self._listener.address

    def send(self, address: str, packet: Packet) -> None:
        if address not in self._dialers:
            self._dialers[address] = Dialer(address, self._keys, beside=self._listener)
        self._dialers[address].send(packet)

    def receive(self, timeout: float) -> Packet | None:
        received = self._listener.receive(timeout)
        return received[1] if received else None

    def disconnect(self, address: str) -> None:
        if (dialer := self._dialers.pop(address, None)) is not None:
            dialer.socket.linger = 0
            dialer.close()

    def close(self) -> None:
        while self._dialers:
            self._dialers.popitem()[1].close()
        self._listener.close()
