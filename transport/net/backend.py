"""What moves packets between hosts: the interface, and its implementations on TCP and MPI."""

from __future__ import annotations

import os
import threading
import time
from collections import defaultdict, deque
from typing import Any, Protocol

from compiler.runtime.serialization import Payload
from transport.messages import wire
from transport.messages.keys import Keys
from transport.messages.sockets import Listener, Sender
from transport.messages.wire import Packet
from transport.threads import service_thread

_SCHEME = "mpi://"
_MORE, _LAST = 1, 2  # the tags of a packet's parts
_BUSY_SECONDS = 0.002  # after any traffic, for which the backend polls without sleeping
_LONGEST_SLEEP_SECONDS = 0.01
_LINGER_SECONDS = 0.2
_SHORTEST_SLEEP_SECONDS = 0.00025


class NetBackend(Protocol):
    """Delivers each sender's packets in order, though it may lose some when a link breaks.

    One thread may be in `receive` while another is in `send` or `disconnect`.
    """

    address: str  # what others pass to `send` to reach this backend

    def send(self, address: str, packet: Packet) -> None:
        """Queues a copy of a packet, and never blocks."""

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
        self._dialers: dict[str, Sender] = {}
        self.address = self._listener.address

    def send(self, address: str, packet: Packet) -> None:
        if address not in self._dialers:
            self._dialers[address] = Sender(address, self._keys, beside=self._listener)
            # Faster too: pyzmq opens a socket and wakes a thread to release an uncopied part.
            self._dialers[address].socket.copy_threshold = wire.MAX_PART_BYTES + 1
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


class MpiBackend:
    """A `NetBackend` on a communicator that nothing else uses, such as a `Dup()` of the world.

    MPI has no wait with a timeout, so `receive` polls, less often the longer the silence lasts.
    MPI moves a large send along only during a call, so a thread polls while any is unfinished.
    Calls are serialised here, but MPI must allow them from any thread.
    """

    def __init__(self, communicator: Any) -> None:
        from mpi4py import MPI

        self._communicator, self._status = communicator, MPI.Status()
        self._lock = threading.Lock()
        self._sending: deque[tuple[Any, Payload]] = deque()
        self._receiving: deque[tuple[Any, bytearray, int, int]] = deque()
        self._parts: dict[int, list[Payload]] = defaultdict(list)  # of unfinished messages, by rank
        self._active_at = 0.0
        self.address = f"{_SCHEME}{communicator.rank}"
        self._has_unfinished_sends, self._is_closed = threading.Event(), False
        self._thread = service_thread("replica-mpi-sends", self._finish_sends)
        self._thread.start()

    def send(self, address: str, packet: Packet) -> None:
        rank, parts = int(address.removeprefix(_SCHEME)), list(map(bytes, wire.encode(packet)))
        with self._lock:
            for number, part in enumerate(parts, 1):
                tag = _LAST if number == len(parts) else _MORE
                self._sending.append((self._communicator.Isend(part, rank, tag), part))
            self._active_at = time.monotonic()
            self._test_sends()
            if self._sending and not self._has_unfinished_sends.is_set():
                self._has_unfinished_sends.set()

    def _finish_sends(self) -> None:
        while self._has_unfinished_sends.wait() and not self._is_closed:
            quiet = time.monotonic() - self._active_at
            time.sleep(min(max(quiet / 8, _SHORTEST_SLEEP_SECONDS), _LONGEST_SLEEP_SECONDS))
            with self._lock:
                self._test_sends()
                if not (self._sending or self._is_closed):
                    self._has_unfinished_sends.clear()

    def _test_sends(self) -> None:
        while self._sending and self._sending[0][0].Test():
            self._sending.popleft()
            self._active_at = time.monotonic()

    def receive(self, timeout: float) -> Packet | None:
        deadline = time.monotonic() + timeout
        while True:
            with self._lock:
                parts = self._poll()
            if parts is not None:
                return wire.decode(parts)
            if (now := time.monotonic()) >= deadline:
                return None
            if (quiet := now - self._active_at) < _BUSY_SECONDS:
                os.sched_yield()
            else:
                time.sleep(min(quiet / 8, _LONGEST_SLEEP_SECONDS, deadline - now))

    def _poll(self) -> list[Payload] | None:
        """Moves transfers along, and returns the parts of a packet if one is complete."""
        self._test_sends()
        while found := self._communicator.Improbe(status=self._status):
            part = bytearray(self._status.Get_count())
            self._receiving.append((found.Irecv(part), part, self._status.source, self._status.tag))
        while self._receiving and self._receiving[0][0].Test():
            _, part, rank, tag = self._receiving.popleft()
            self._parts[rank].append(part)
            self._active_at = time.monotonic()
            if tag == _LAST:
                return self._parts.pop(rank)
        return None

    def disconnect(self, address: str) -> None:
        """MPI cannot take a send back, and a lost rank ends the job anyway."""

    def close(self) -> None:
        deadline = time.monotonic() + _LINGER_SECONDS
        while self._sending and time.monotonic() < deadline:
            self.receive(_LONGEST_SLEEP_SECONDS)
        with self._lock:
            self._is_closed = True
            self._has_unfinished_sends.set()
        self._thread.join()  # or it might call MPI once that has been finalized
