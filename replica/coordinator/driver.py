"""Drives the coordinator's core from a socket, a clock and a launcher, on one thread."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import zmq

from compiler.errors import InvalidArgumentError
from replica.coordinator import events
from replica.coordinator.core import Coordinator
from replica.coordinator.events import Action, Event
from replica.protocol import codec
from replica.protocol.link import Link
from replica.protocol.messages import Failure, Hello, Message, Shutdown, WorkerInfo
from replica.thread_queues import PollableQueue
from transport.messages.sockets import Listener
from transport.messages.wire import Packet
from transport.threads import service_thread

_log = logging.getLogger("replica.coordinator")

_MESSAGES_PER_TURN = 256  # so that a flood cannot keep the clock from being read


class Launcher(Protocol):
    """Starts and ends workers. After `start`, only the driver's thread calls it.

    One whose workers come through offers needs only some of these methods.
    """

    def start(self, address: str) -> None:
        """Starts the first workers or agents, if it has not already, without waiting for any."""
        return None

    def admit(self, hello: Hello) -> int | None:
        """The device of a worker that it has started."""
        return None

    def spawn(self, device: int) -> None:
        """Starts a replacement, if it can. An error counts as a failed start."""
        return None

    def kill(self, device: int) -> None:
        """Ends the device's worker, if it has one, and reports no exit for it."""
        return None

    def close(self) -> None:
        """Ends all workers."""
        return None

    def descriptors(self) -> Iterable[int]:
        """File descriptors that become readable when `poll` has an event."""
        return ()

    def poll(self) -> Iterable[events.Exited | events.Busy]:
        """The workers that have exited, or are busy. It is called at least once a second."""
        return ()


class CoordinatorDriver(Link):
    """Runs a coordinator on a thread of this process. It is also the link of a client here."""

    def __init__(
        self, core: Coordinator, listener: Listener, launcher: Launcher, shares_memory: bool = False
    ) -> None:
        self.shares_memory = shares_memory
        self._core, self._listener, self._launcher = core, listener, launcher
        self._inbox: PollableQueue[Event | None] = PollableQueue()
        self._events = deque[Event]()  # an action can cause one, which must wait for the rest
        self._encoded: tuple[Message, Packet] | None = None  # the last that was sent
        self._peers: dict[int, bytes] = {}  # by device
        self._devices: dict[bytes, int] = {}
        self._reassemblies: dict[bytes, codec.Reassembly] = {}  # for each worker
        self._deliver: Callable[[Message], None] = lambda message: None
        self._thread = service_thread("replica-coordinator", self._run)

    def open(self, deliver: Callable[[Message], None]) -> None:
        self._deliver = deliver
        self._thread.start()

    def send(self, message: Message) -> None:
        self._inbox.put(events.FromClient(message))

    def close(self) -> None:
        self._inbox.put(None)
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def on_unknown_peer(self, peer: bytes, message: Message) -> None:
        """Handles a message from a remote client, or from a worker that was declared dead."""
        self._send_to_peer(peer, Shutdown())

    def _send_to_peer(self, peer: bytes, message: Message) -> None:
        self._listener.send(peer, self._encode(message))

    def _encode(self, message: Message) -> Packet:
        """Encodes a message only once, however many peers get it in a row."""
        if self._encoded is None or self._encoded[0] is not message:
            self._encoded = message, codec.encode(message)
        return self._encoded[1]

    def _all_peers(self) -> Iterator[bytes]:
        return iter(self._devices)

    def _run(self) -> None:
        try:
            self._launcher.start(self._listener.address)
            while self._poll_once():
                pass
        except Exception as error:
            _log.debug("the coordinator stopped", exc_info=True)
            self._deliver(Failure.of(error))
        finally:
            self._inbox.close()
            for peer in self._all_peers():
                self._send_to_peer(peer, Shutdown())
            self._launcher.close()
            self._listener.close()

    def _poll_once(self) -> bool:
        """Waits for input or a deadline and handles it. Returns False once it has been closed."""
        descriptors = list(self._launcher.descriptors())
        poller = zmq.Poller()
        for source in (self._listener.socket, self._inbox.fileno(), *descriptors):
            poller.register(source, zmq.POLLIN)
        milliseconds = max(0.0, self._core.next_deadline - time.monotonic()) * 1000
        ready = dict(poller.poll(int(milliseconds) + 1))
        for event in self._inbox.drain() if self._inbox.fileno() in ready else ():
            if event is None:
                return False
            self._handle(event)
        # Answers come before the clock, or a delay in this thread would count against a worker.
        is_due = time.monotonic() >= self._core.next_deadline
        if is_due or self._listener.socket in ready:
            self._receive()
        if is_due or any(descriptor in ready for descriptor in descriptors):
            for event in self._launcher.poll():
                self._handle(event)
        if is_due:
            self._handle(events.Tick())
        return True

    def _receive(self) -> None:
        for _ in range(_MESSAGES_PER_TURN + 2 * len(self._peers)):
            if not (received := self._listener.receive(timeout=0)):
                return
            peer, raw = received
            try:
                message = codec.decode(raw)
                if reassembly := self._reassemblies.get(peer):
                    message = reassembly.take(message)
            except InvalidArgumentError as error:
                _log.warning("dropped a %s", error)
                continue
            if peer in self._devices:
                self._handle(events.FromWorker(self._devices[peer], message))
            elif isinstance(message, Hello):
                self._admit(peer, message)
            else:
                self.on_unknown_peer(peer, message)

    def _admit(self, peer: bytes, hello: Hello) -> None:
        if (device := self._launcher.admit(hello)) is not None:
            self._forget(device)
            self._join(device, peer, hello.worker)

    def _join(self, device: int, peer: bytes, worker: WorkerInfo) -> None:
        self._peers[device], self._devices[peer] = peer, device
        self._reassemblies[peer] = codec.Reassembly()
        self._handle(events.Joined(device, worker))

    def _forget(self, device: int) -> None:
        if (peer := self._peers.pop(device, None)) is not None:
            del self._devices[peer], self._reassemblies[peer]

    def _handle(self, event: Event) -> None:
        self._events.append(event)
        if len(self._events) > 1:
            return
        while self._events:
            if isinstance(event := self._events[0], events.Exited):
                self._forget(event.device)
            for action in self._core.handle(event, time.monotonic()):
                self._perform(action)
            self._events.popleft()
        self._encoded = None  # which may hold megabytes

    def _perform(self, action: Action) -> None:
        match action:
            case events.ToClient(message):
                self._deliver(message)
            case events.ToWorker(device, message):
                self._send_to_peer(self._peers[device], message)
            case events.Kill(device):
                self._launcher.kill(device)
                self._forget(device)
            case events.Spawn(device):
                try:
                    self._launcher.spawn(device)
                except Exception as error:  # such as a lack of memory, processes or descriptors
                    self._inbox.put(events.Exited(device, f"was not launched: {error}"))
            case events.Log(level, text, logger):
                logging.getLogger(logger).log(level, "%s", text)
