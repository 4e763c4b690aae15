"""A coordinator whose clients are in other processes, and come one at a time."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass, replace

from compiler.errors import FailedPreconditionError
from replica.coordinator import events
from replica.coordinator.core import Coordinator
from replica.coordinator.driver import CoordinatorDriver
from replica.coordinator.timing import Timing
from replica.launchers.remote.admission import Admission
from replica.protocol import codec
from replica.protocol.codec import fragment
from replica.protocol.messages import (
    Connect,
    Failure,
    Heartbeat,
    Hello,
    LogMessage,
    Message,
    Shutdown,
    Welcome,
)
from transport.messages.sockets import Listener

DISMISSED = Failure.of(
    FailedPreconditionError("the coordinator has lost touch with this process, and given it up")
)


def network_timing() -> Timing:
    """A stop has a network to cross, and may wait behind data."""
    timing = Timing.from_environment()
    return replace(timing, stop_seconds=max(timing.stop_seconds, timing.heartbeat_seconds))


@dataclass
class _Client:
    peer: bytes
    heard_at: float


class CoordinatorServer(CoordinatorDriver):
    """A peer is gone when its connection is. One that dials again is a stranger.

    `open` starts it. Its `deliver` is given nothing but the failure that ends the server.
    """

    def __init__(self, listener: Listener, seating: Admission, timing: Timing) -> None:
        core = Coordinator(seating.replicas, seating.devices, timing, time.monotonic())
        super().__init__(core, listener, seating)
        self._seating, self._timing = seating, timing
        self._client: _Client | None = None
        self._dropped: set[bytes] = set()  # peers whose connection was found closed in this turn

    def hear_stranger(self, peer: bytes, message: Message) -> None:
        if isinstance(message, Connect):
            self._answer_knock(peer)
        elif not self._client or self._client.peer != peer:
            if isinstance(message, Heartbeat):  # once a second, however much else it sends
                self._tell(peer, DISMISSED)
        elif isinstance(message, Shutdown):
            self._see_off("has left")
        else:
            self._client.heard_at = time.monotonic()
            self._handle(events.FromClient(message))

    def _answer_knock(self, peer: bytes) -> None:
        before = self._client
        self._tell(peer, Welcome(self._let_in(peer), self.shares_memory))
        if self._client is not before and (hosts := ", ".join(self._seating.unlisted_hosts)):
            text = f"the topology does not list {hosts}; such a host counts as a rack of its own"
            self._do(events.Log(logging.WARNING, text))

    def _let_in(self, peer: bytes) -> str:
        """Makes a peer the client, or says why it must wait."""
        if (client := self._client) and client.peer != peer:
            if self._holds_on(client):
                return "is in use by another client"
            self._tell(client.peer, DISMISSED)
            self._see_off("has disappeared")
        if not self._client:
            if shortage := self._seating.shortage():
                return shortage
            self._note("a client has connected")
            self._client = _Client(peer, time.monotonic())
        return ""

    def _holds_on(self, client: _Client) -> bool:
        """A suspended client yields to another, unless it could still write to the workers."""
        is_silent = time.monotonic() - client.heard_at > self._timing.heartbeat_seconds
        if is_silent and not self.shares_memory:
            return False
        return self._listener.send(client.peer, codec.encode(Heartbeat()))

    def _see_off(self, what_happened: str) -> None:
        self._client = None
        self._note(f"the client {what_happened}; its runs and data go too")
        self._handle(events.ClientLeft())

    def _admit(self, peer: bytes, hello: Hello) -> None:
        is_new = hello.name not in self._candidates
        super()._admit(peer, hello)
        if is_new and hello.name in self._candidates:  # one that gets a device is logged with it
            fate = self._seating.shortage() or "is full, so it stands by"
            worker = f"pid {hello.worker.pid} on {hello.worker.host}"
            self._note(f"{worker} has come; the cluster {fate}")

    def _note(self, text: str) -> None:
        self._do(events.Log(logging.INFO, text))

    def _turn(self) -> bool:
        goes_on = super()._turn()
        while self._dropped:
            peer = self._dropped.pop()
            if self._client and self._client.peer == peer:
                self._see_off("has disappeared")
            elif peer in self._devices:
                self._handle(events.Exited(self._devices[peer], "is no longer connected"))
        if self._candidates:
            self._candidates = {name: self._candidates[name] for name in self._seating.waiting}
        return goes_on

    def _tell(self, peer: bytes, message: Message) -> None:
        if not self._listener.send(peer, codec.encode(message)):
            self._dropped.add(peer)

    def _do(self, action: events.Action) -> None:
        match action:
            case events.ToClient(message):
                self._tell_client(message)
                return
            case events.Kill(device) if device in self._peers:
                self._tell(self._peers[device], DISMISSED)
            case events.Log(level, text, logger):
                self._tell_client(LogMessage(level, logger, text))
        super()._do(action)

    def _tell_client(self, message: Message) -> None:
        client, send = self._client, self._listener.send
        if client and not all(send(client.peer, part) for part in fragment(message)):
            self._dropped.add(client.peer)
