"""A coordinator whose workers join on their own, and whose clients connect one at a time."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Mapping
from dataclasses import replace

from compiler.errors import FailedPreconditionError
from placer.placement import WorkerLocation, place
from placer.topology import Topology
from replica.coordinator import events
from replica.coordinator.core import Coordinator
from replica.coordinator.driver import CoordinatorDriver, Launcher
from replica.coordinator.settings import Timing
from replica.protocol import codec, messages
from replica.protocol.messages import Failure, Heartbeat, Hello, Message
from replica.termination import GRACE_SECONDS
from transport.messages.sockets import Listener

_FRESH_SECONDS = 3.0  # a worker without a device says Hello every second
DISMISSED = Failure.of(
    FailedPreconditionError("the coordinator has lost touch with this process, and given it up")
)


class Admission(Launcher):
    """The `Launcher` for workers that are started by hand or by MPI, and so join on their own.

    The first workers are placed together, once enough have come. Later ones fill vacancies, and any
    more stand by. Without a topology, all hosts count as one rack.
    """

    def __init__(self, replicas: int, devices: int, topology: Topology | None = None) -> None:
        self.replicas, self.devices, self._topology = replicas, devices, topology
        if topology:
            topology.check_room("workers", devices)
        self._waiting: dict[str, tuple[str, float]] = {}  # by name: its host, and when it spoke
        self._hosts: dict[int, str] = {}  # by device, of its present or last worker
        self._taken: set[int] = set()

    @property
    def waiting(self) -> set[str]:
        """The names of the live workers that have no device."""
        since = time.monotonic() - _FRESH_SECONDS
        self._waiting = {name: w for name, w in self._waiting.items() if w[1] >= since}
        return set(self._waiting)

    @property
    def is_on_one_host(self) -> bool:
        return len(set(self._hosts.values())) == 1

    @property
    def unlisted_hosts(self) -> list[str]:
        """The hosts that have a device but are not in the topology, if that names any."""
        listed = self._topology.host_names if self._topology else ()
        return sorted(set(self._hosts.values()).difference(listed)) if listed else []

    def shortage(self) -> str:
        """Such as "has 1 of its 2 workers"; empty if every device has its worker."""
        if len(self._taken) == self.devices:
            return ""
        present = min(len(self._taken) + len(self.waiting), self.devices)
        return f"has {present} of its {self.devices} workers"

    def admit(self, hello: Hello) -> Mapping[str, int]:
        self._waiting[hello.name] = (hello.worker.host, time.monotonic())
        admitted = self._vacancy_for(hello) if self._taken else self._place_first_workers()
        for name, device in admitted.items():
            self._hosts[device] = self._waiting.pop(name)[0]
            self._taken.add(device)
        return admitted

    def _place_first_workers(self) -> dict[str, int]:
        if len(self._waiting) < self.devices or len(names := sorted(self.waiting)) < self.devices:
            return {}
        hosts = [self._waiting[name][0] for name in names]
        locations = self._topology.locate(hosts) if self._topology else map(WorkerLocation, hosts)
        order = place(list(locations), self.replicas)
        return {names[worker]: device for device, worker in enumerate(order[: self.devices])}

    def _vacancy_for(self, hello: Hello) -> dict[str, int]:
        """Prefers a device that the same host held before, so that neighbours stay together."""
        vacant = [device for device in range(self.devices) if device not in self._taken]
        held_before = [device for device in vacant if self._hosts[device] == hello.worker.host]
        return {hello.name: (held_before or vacant)[0]} if vacant else {}

    def spawn(self, device: int) -> None:
        """Offers the device to whichever worker comes."""
        self._taken.discard(device)

    def kill(self, device: int) -> None:
        self._taken.discard(device)

    def start(self, address: str) -> None:
        """Somebody else starts them."""

    def close(self) -> None:
        """They end when the coordinator tells them to."""


def network_timing() -> Timing:
    """A stop has a network to cross, and may wait behind data."""
    timing = Timing.from_environment()
    return replace(timing, stop_seconds=max(timing.stop_seconds, timing.heartbeat_seconds))


class CoordinatorServer(CoordinatorDriver):
    """The coordinator of `replica serve` and `replica launch`.

    A peer is gone when its connection closes; if it connects again, it is an unknown peer. `open`
    starts the server, and its `deliver` is given only the failure that ends it.
    """

    def __init__(self, listener: Listener, admission: Admission, timing: Timing) -> None:
        core = Coordinator(admission.replicas, admission.devices, timing, time.monotonic())
        super().__init__(core, listener, admission)
        self._admission, self._timing = admission, timing
        self._client: bytes | None = None  # its peer
        self._client_heard_at = 0.0
        self._disconnected: set[bytes] = set()  # peers whose connection was just found closed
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
            if isinstance(message, Heartbeat):  # once a second, however much else it sends
                self._send_to_peer(peer, DISMISSED)
        elif isinstance(message, messages.Shutdown):
            self._disconnect_client("has left")
        else:
            self._client_heard_at = time.monotonic()
            self._note_deferral(message)
            self._handle(events.FromClient(message))

    def _on_connect(self, peer: bytes) -> None:
        before = self._client
        self._send_to_peer(peer, messages.Welcome(self._accept_client(peer), self.shares_memory))
        if self._client != before and (hosts := ", ".join(self._admission.unlisted_hosts)):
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
            if shortage := self._admission.shortage():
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

    def _admit(self, peer: bytes, hello: Hello) -> None:
        is_new = hello.name not in self._waiting_workers
        super()._admit(peer, hello)
        if is_new and hello.name in self._waiting_workers:  # the core logs one that has joined
            state = self._admission.shortage() or "is full, so it stands by"
            worker = f"pid {hello.worker.pid} on {hello.worker.host}"
            self._log_info(f"{worker} has come; the cluster {state}")

    def _log_info(self, text: str) -> None:
        self._perform(events.Log(logging.INFO, text))

    def _poll_once(self) -> bool:
        is_open = super()._poll_once()
        while self._disconnected:
            peer = self._disconnected.pop()
            if peer == self._client:
                self._disconnect_client("has disappeared")
            elif peer in self._devices:
                self._handle(events.Exited(self._devices[peer], "is no longer connected"))
        if waiting := self._waiting_workers:
            self._waiting_workers = {name: waiting[name] for name in self._admission.waiting}
        if self._checkpointed:
            for request in self._deferrals.values():
                self._send_to_client(messages.Succeeded(request))  # only the first answer counts
            if not self._deferrals:
                self._checkpointed.set()
        return is_open

    def _send_to_peer(self, peer: bytes, message: Message) -> None:
        if not self._listener.send(peer, codec.encode(message)):
            self._disconnected.add(peer)

    def _perform(self, action: events.Action) -> None:
        match action:
            case events.ToClient(message):
                self._send_to_client(message)
                return
            case events.Kill(device) if device in self._peers:
                self._send_to_peer(self._peers[device], DISMISSED)
            case events.Log(level, text, logger):
                self._send_to_client(messages.LogMessage(level, logger, text))
        super()._perform(action)

    def _send_to_client(self, message: Message) -> None:
        client, send = self._client, self._listener.send
        if client and not all(send(client, part) for part in codec.fragment(message)):
            self._disconnected.add(client)
