"""A coordinator whose workers join on their own, and whose clients connect one at a time."""

from __future__ import annotations

import logging
import threading
import time
from dataclasses import replace

from placer.topology import Topology
from replica.coordinator import events
from replica.coordinator.core import Coordinator
from replica.coordinator.driver import Launcher
from replica.coordinator.hosts import in_one_rack
from replica.coordinator.settings import Timing
from replica.launchers.remote.offers import DISMISSED, OfferDriver
from replica.protocol import codec, messages
from replica.protocol.messages import Heartbeat, Message
from replica.termination import GRACE_SECONDS
from transport.messages.sockets import Listener


class _SomebodyElse(Launcher):
    """Workers and agents are started by hand or by MPI, and end when the coordinator says."""


def network_timing() -> Timing:
    """A stop has a network to cross, and may wait behind data."""
    timing = Timing.from_environment()
    return replace(timing, stop_seconds=max(timing.stop_seconds, timing.heartbeat_seconds))


class CoordinatorServer(OfferDriver):
    """The coordinator of `replica serve` and `replica launch`.

    `open` starts the server, and its `deliver` is given only the failure that ends it. Without a
    topology, all hosts count as one rack.
    """

    def __init__(
        self, listener: Listener, replicas: int, devices: int, topology: Topology | None = None
    ) -> None:
        self._timing, self._listed_hosts = network_timing(), topology.host_names if topology else ()
        locate = topology.locate if topology else in_one_rack
        core = Coordinator(replicas, devices, self._timing, time.monotonic(), locate)
        super().__init__(core, listener, _SomebodyElse())
        self._client: bytes | None = None  # its peer
        self._client_heard_at = 0.0
        self._deferrals: dict[int, int] = {}  # by token, a request to defer a worker's termination
        self._checkpointed: threading.Event | None = None

    def await_checkpoints(self) -> None:
        """Tells any run with checkpoints of SIGTERM, as a worker does, and waits for it."""
        self._checkpointed = threading.Event()
        if self._deferrals:
            self._checkpointed.wait(GRACE_SECONDS)

    def _note_deferral(self, message: Message) -> None:
        match message:
            case messages.DeviceRequest(request, _, messages.DeferTermination(token)):
                self._deferrals[token] = request
            case messages.DeviceRequest(_, _, messages.AllowTermination(token)):
                self._deferrals.pop(token, None)

    def on_unknown_peer(self, peer: bytes, message: Message) -> None:
        if isinstance(message, messages.Connect):
            self._on_connect(peer)
        elif peer != self._client:
            super().on_unknown_peer(peer, message)
        elif isinstance(message, messages.Shutdown):
            self._disconnect_client("has left")
        else:
            self._client_heard_at = time.monotonic()
            self._note_deferral(message)
            self._handle(events.FromClient(message))

    def _on_connect(self, peer: bytes) -> None:
        before = self._client
        self._send_to_peer(peer, messages.Welcome(self._accept_client(peer), self.shares_memory))
        listed = self._listed_hosts if self._client != before else ()
        if listed and (hosts := ", ".join(sorted(set(self._core.hosts).difference(listed)))):
            text = f"the topology does not list {hosts}; such a host counts as a rack of its own"
            self._perform(events.Log(logging.WARNING, text))

    def _accept_client(self, peer: bytes) -> str:
        """Makes a peer the client and returns "", or returns why it must wait."""
        if (client := self._client) and client != peer:
            if self._is_still_connected(client):
                return "is in use by another client"
            self._send_to_peer(client, DISMISSED)
            self._disconnect_client("has disappeared")
        if not self._client:
            if shortage := self._core.shortage():
                return shortage
            self._log_info("a client has connected")
            self._client, self._client_heard_at = peer, time.monotonic()
        return ""

    def _is_still_connected(self, client: bytes) -> bool:
        """A silent client counts as gone, unless it could still write to the workers' memory."""
        is_silent = time.monotonic() - self._client_heard_at > self._timing.heartbeat_seconds
        if is_silent and not self.shares_memory:
            return False
        return self._listener.send(client, codec.encode(Heartbeat()))

    def _disconnect_client(self, what_happened: str) -> None:
        self._client, self._deferrals = None, {}
        self._log_info(f"the client {what_happened}; its runs and data go too")
        self._handle(events.ClientLeft())

    def _on_disconnect(self, peer: bytes) -> None:
        if peer == self._client:
            self._disconnect_client("has disappeared")
        else:
            super()._on_disconnect(peer)

    def _poll_once(self) -> bool:
        is_open = super()._poll_once()
        if self._checkpointed:
            for request in self._deferrals.values():
                self._send_to_client(messages.Succeeded(request))  # only the first answer counts
            if not self._deferrals:
                self._checkpointed.set()
        return is_open

    def _perform(self, action: events.Action) -> None:
        match action:
            case events.ToClient(message):
                self._send_to_client(message)
                return
            case events.Log(level, text, logger):
                self._send_to_client(messages.LogMessage(level, logger, text))
        super()._perform(action)

    def _send_to_client(self, message: Message) -> None:
        client, send = self._client, self._listener.send
        if client and not all(send(client, part) for part in codec.fragment(message)):
            self._disconnected[client] = None
