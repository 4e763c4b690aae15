"""The driver of a coordinator to which agents and single workers offer their devices."""

from __future__ import annotations

import itertools
import logging
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass

from compiler.errors import FailedPreconditionError
from replica.coordinator import events
from replica.coordinator.core import Coordinator
from replica.coordinator.driver import CoordinatorDriver, Launcher
from replica.protocol import messages
from replica.protocol.messages import Failure, Heartbeat, Hello, Message, Offer
from transport.messages.sockets import Listener

DISMISSED = Failure.of(
    FailedPreconditionError("the coordinator has lost touch with this process, and given it up")
)
_STANDBY_SECONDS = 4.0  # of silence; a worker without a device keeps saying Hello
_CHECK_SECONDS = 0.25
_LONGEST_CHECK_SECONDS = 2.0  # after a longer gap, this process was itself held up
_STARTED = "started:"  # begins the name of each worker that an agent is told to start


@dataclass
class _Bidder:
    """The process that has made an offer: an agent, or else a worker with its `hello`."""

    peer: bytes
    hello: Hello | None = None
    silent_seconds: float = 0.0
    is_joined: bool = False  # a worker that has its device, and so is the core's to watch


class OfferDriver(CoordinatorDriver):
    """Tells the core of offers as they come and go, and starts workers where it says.

    A peer is gone when its connection closes; if it connects again, it is an unknown peer.
    """

    def __init__(self, core: Coordinator, listener: Listener, launcher: Launcher) -> None:
        super().__init__(core, listener, launcher)
        self._bidders: dict[str, _Bidder] = {}  # by the name of the offer
        self._agents: dict[bytes, str] = {}  # those names, by peer
        self._workers: dict[int, tuple[str, str]] = {}  # by device: its offer's name and its own
        self._started: dict[str, int] = {}  # the device of each worker of an agent
        self._names = (f"{_STARTED}{secrets.token_hex(8)}" for _ in itertools.count())
        self._disconnected: dict[bytes, None] = {}  # peers whose connection was just found closed
        self._checked_at = time.monotonic()

    def on_unknown_peer(self, peer: bytes, message: Message) -> None:
        match message:
            case Offer(name) if peer in self._agents:
                self._bidders[self._agents[peer]].silent_seconds = 0
            case Offer(name, host, devices, is_agent=True) if devices > 0:
                self._end_offer(name, "went with its agent's earlier connection")
                self._bidders[name], self._agents[peer] = _Bidder(peer), name
                self._send_to_peer(peer, messages.KillWorkers())  # any that it has are strangers
                self._log_info(f"{host} offers {devices} device(s)")
                self._handle(events.OfferMade(message))
            case messages.WorkerExited(name, reason) if name in self._started:
                self._handle(events.Exited(self._started[name], reason))
            case messages.WorkersBusy(names):
                for device in map(self._started.get, names):
                    if device is not None and device not in self._peers:
                        self._handle(events.Busy(device))
            case Heartbeat():  # which it sends once it has nothing else to say
                self._send_to_peer(peer, DISMISSED)

    def _admit(self, peer: bytes, hello: Hello) -> None:
        name, worker = hello.name, hello.worker
        if name in self._started and self._started[name] not in self._peers:
            self._join(self._started[name], peer, worker)
        elif name.startswith(_STARTED):
            self._send_to_peer(peer, DISMISSED)
        elif bidder := self._bidders.get(name):
            bidder.peer, bidder.silent_seconds = peer, 0
        else:
            bidder = self._bidders[name] = _Bidder(peer, hello)
            offer = Offer(name, worker.host, 1, worker.target, worker.memory_bytes, is_agent=False)
            self._handle(events.OfferMade(offer))
            if not bidder.is_joined:  # the core logs one that has
                state = self._core.shortage() or "is full, so it stands by"
                self._log_info(f"pid {worker.pid} on {worker.host} has come; the cluster {state}")

    def _perform(self, action: events.Action) -> None:
        match action:
            case events.Spawn(device, offer) if offer:
                self._start_worker(device, offer)
            case events.Kill(device):
                if device in self._peers:
                    self._send_to_peer(self._peers[device], DISMISSED)
                self._forget(device)
            case _:
                super()._perform(action)

    def _start_worker(self, device: int, offer: str) -> None:
        bidder = self._bidders[offer]
        if bidder.hello:
            self._join(device, bidder.peer, bidder.hello.worker)
            self._workers[device], bidder.is_joined = (offer, offer), True
        else:
            self._forget(device)
            name = next(self._names)
            self._workers[device], self._started[name] = (offer, name), device
            self._send_to_peer(bidder.peer, messages.StartWorker(name))

    def _forget(self, device: int) -> None:
        super()._forget(device)
        offer, name = self._workers.pop(device, ("", ""))
        if self._started.pop(name, None) is None:
            self._bidders.pop(offer, None)
        elif agent := self._bidders.get(offer):
            self._send_to_peer(agent.peer, messages.KillWorkers(name))

    def _end_offer(self, name: str, reason: str) -> None:
        if bidder := self._bidders.pop(name, None):
            self._agents.pop(bidder.peer, None)
            self._handle(events.OfferEnded(name, reason))

    def _poll_once(self) -> bool:
        is_open = super()._poll_once()
        if (elapsed := time.monotonic() - self._checked_at) >= _CHECK_SECONDS:
            self._checked_at += elapsed
            self._check_bidders(min(elapsed, _LONGEST_CHECK_SECONDS))
        while self._disconnected:
            self._on_disconnect(self._disconnected.popitem()[0])
        return is_open

    def _check_bidders(self, elapsed: float) -> None:
        heartbeat_seconds = self._core.timing.heartbeat_seconds
        for name, bidder in [pair for pair in self._bidders.items() if not pair[1].is_joined]:
            if bidder.silent_seconds >= (_STANDBY_SECONDS if bidder.hello else heartbeat_seconds):
                self._end_offer(name, f"went with its host, silent for {heartbeat_seconds:g} s")
            elif not bidder.hello:
                self._send_to_peer(bidder.peer, Heartbeat())  # only a send finds it gone
            bidder.silent_seconds += elapsed

    def _on_disconnect(self, peer: bytes) -> None:
        if peer in self._agents:
            self._end_offer(self._agents[peer], "went with its host, which is no longer connected")
        elif peer in self._devices:
            self._handle(events.Exited(self._devices[peer], "is no longer connected"))

    def _send_to_peer(self, peer: bytes, message: Message) -> None:
        if not self._listener.send(peer, self._encode(message)):
            self._disconnected[peer] = None

    def _all_peers(self) -> Iterator[bytes]:
        yield from super()._all_peers()
        yield from (bidder.peer for bidder in self._bidders.values() if not bidder.is_joined)

    def _log_info(self, text: str) -> None:
        self._perform(events.Log(logging.INFO, text))
