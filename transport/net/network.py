"""Collectives and channels between hosts, straight from worker to worker.

A device that has waited for a nap's length probes its peer. The answer travels behind everything
that the peer has sent, so it proves that nothing is in flight, or shows that something was lost.
Only such an answer counts as a nap, and so a slow link is never taken for a deadlock.
"""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from compiler.errors import ReplicaLostError
from compiler.hlo.types import Array
from transport.messages.wire import Packet
from transport.native.spin_policy import SLEEP_SECONDS
from transport.net.backend import NetBackend
from transport.net.dispatcher import Switchboard
from transport.net.flow_control import (
    MAX_LEAD_CHUNKS,
    WINDOW_BYTES,
    Chunk,
    PeerWindow,
    Pieces,
    chunked,
    cost,
    joined,
    scatter,
)
from transport.net.remote_channels import RemoteChannels
from transport.shm.device_memory import DeviceMemory
from transport.status import Code, ExecutorState

SILENCE_SECONDS = 20.0
_STALL_SECONDS = 1.0
_FLUSH_SECONDS = 0.5


class UnreachableError(ReplicaLostError):
    """A peer on another host has stopped answering, or some of its messages were lost."""


class _Stopped(Exception):
    def __init__(self, code: Code) -> None:
        self.code = code


class Task(NamedTuple):
    """Work for the device once so many bytes have come from each peer."""

    due: Mapping[int, int]
    run: Callable[[], object]


@dataclass
class _Flow:
    """What is left to trade with one peer in this round."""

    replica: int
    address: str
    link: PeerWindow
    outgoing: deque[list[Array]]
    incoming: deque[list[Array]]
    lead: int = 0  # the chunks sent, less those received
    landed_bytes: int = 0

    @property
    def may_send(self) -> bool:
        """Credit returns behind the peer's own chunks. Were both to send a whole window at once,
        it would come only when both had run dry. So each keeps in step with what it receives.

        Two peers cannot both be ahead once all has arrived, so this holds nobody for ever.
        """
        is_ahead = bool(self.incoming) and self.lead >= MAX_LEAD_CHUNKS
        return bool(self.outgoing) and self.link.has_credit and not is_ahead


class PeerNetwork:
    """One device's end of the network. Give it to the `Device`, and its `address` to the peers."""

    def __init__(self, backend: NetBackend, silence_seconds: float = SILENCE_SECONDS) -> None:
        self.address = backend.address
        self.silence_seconds = silence_seconds
        self._links: dict[str, PeerWindow] = {}
        self._probes = 0
        self._answered = 0  # the latest probe that found nothing in flight
        self._board = Switchboard(backend)

    def serve(self, memory: DeviceMemory) -> None:
        self._memory, self._status = memory, memory.control.status
        with self._board.lock:
            self._channels = RemoteChannels(self._board, memory)
            self._board.handlers.update(
                chunk=self._on_chunk,
                credit=self._on_credit,
                probe=self._on_probe,
                answer=self._on_answer,
            )

    def close(self) -> None:
        self._board.close()

    def deliver_fetched(self) -> None:
        """Puts values that came after their run was stopped in their queues, to be counted."""
        with self._board.lock:
            self._channels.deliver_all()

    # On the device's thread.

    def trade(
        self,
        site: int,
        addresses: Mapping[int, str],
        sends: Mapping[int, Pieces],
        receives: Mapping[int, Pieces],
        tasks: Sequence[Task],
    ) -> Code:
        """Sends and receives at once, so that two peers cannot both wait for credit.

        The tasks run in order, each as soon as its bytes are there.
        """
        with self._board.lock:
            by_peer = {
                peer: self._flow(peer, addresses[peer], sends.get(peer), receives.get(peer))
                for peer in sends.keys() | receives.keys()
            }
            flows = list(by_peer.values())
            advance = functools.partial(self._advance, site, flows)
            try:
                for task in tasks:
                    while any(by_peer[peer].landed_bytes < n for peer, n in task.due.items()):
                        self._await(flows[0].address, advance)
                    task.run()
                while flows:
                    self._await(flows[0].address, advance)
            except _Stopped as stopped:
                return stopped.code
        return Code.OK

    def fetch(self, channel: int, address: str) -> Code:
        """Waits until this device's own queue for a channel holds a value from its sender."""
        request = functools.partial(self._channels.request, channel, address)
        queue = self._memory.channel(channel)
        resets = queue.resets

        def is_answered() -> bool:
            if queue.resets != resets:
                raise _Stopped(Code.RESET)
            return self._channels.is_answered(channel)

        with self._board.lock:
            try:
                while not self._channels.deliver(channel):  # a reply may be void, or only news
                    request()
                    self._await(address, is_answered, request)
            except _Stopped as stopped:
                self._channels.withdraw(channel, address)
                self._flush(address)
                return stopped.code
        return Code.OK

    def _flow(
        self, peer: int, address: str, sends: Pieces | None, receives: Pieces | None
    ) -> _Flow:
        outgoing, incoming = (deque(chunked(way) if way else ()) for way in (sends, receives))
        return _Flow(peer, address, self._link(address, self._status.run), outgoing, incoming)

    def _advance(self, site: int, flows: list[_Flow]) -> bool:
        """Does all that needs no waiting, drops the flows that end, and says if anything moved."""
        moved = [self._send(site, flow) for flow in flows]  # first, so a peer sees a mismatch too
        moved += [self._consume(site, flow) for flow in flows]
        flows[:] = [flow for flow in flows if flow.outgoing or flow.incoming]
        if flows:
            self._status.peer = flows[0].replica
        return any(moved)

    def _send(self, site: int, flow: _Flow) -> bool:
        link, before = flow.link, flow.link.sent
        while flow.may_send:
            data = joined(flow.outgoing.popleft())
            fields = {"run": link.run, "n": link.sent, "site": site, "used": link.used}
            self._board.send(flow.address, "chunk", [data], **fields)
            link.announced = link.used
            link.sent += 1
            flow.lead += 1
            link.spent += cost(len(data))
        return link.sent != before

    def _consume(self, site: int, flow: _Flow) -> bool:
        link, before = flow.link, flow.link.used
        while flow.incoming and link.inbox:
            chunk = link.inbox.popleft()
            if chunk.site != site or not scatter(chunk.data, flow.incoming.popleft()):
                self._status.peer, self._status.peer_site = flow.replica, chunk.site
                raise _Stopped(Code.MISMATCH)
            link.used += cost(len(chunk.data))
            flow.lead -= 1
            flow.landed_bytes += len(chunk.data)
        if link.owes_credit:
            link.announced = link.used
            self._board.send(flow.address, "credit", run=link.run, used=link.used)
        return link.used != before

    def _await(
        self, address: str, attempt: Callable[[], bool], remind: Callable[[], None] = lambda: None
    ) -> None:
        """Handles messages until an attempt succeeds, keeping the device's status true."""
        status, link = self._status, self._link(address, self._status.run)
        started = probed_at = now = time.monotonic()
        unanswered = 0  # the earliest such probe of this wait, if any
        while not attempt():
            before, now = now, time.monotonic()
            if now - before > _STALL_SECONDS:  # this process was suspended, and heard nothing
                started = now
            self._check(address, link, now - max(started, self._board.heard_at.get(address, 0)))
            if 0 < unanswered <= self._answered:
                status.sleeps, unanswered = status.sleeps + 1, 0
                remind()
            if now - probed_at >= (_STALL_SECONDS if unanswered else SLEEP_SECONDS):
                status.state, probed_at = ExecutorState.WAITING, now
                self._probe(address, link)
                unanswered = unanswered or self._probes
            self._board.listen(SLEEP_SECONDS)
        status.progress += 1
        status.state = ExecutorState.COMPUTING

    def _probe(self, address: str, link: PeerWindow) -> None:
        self._probes += 1
        fields = {"run": link.run, "sent": link.sent, "life": self._channels.life}
        self._board.send(address, "probe", (), probe=self._probes, **fields)

    def _flush(self, address: str) -> None:
        """Takes in what a peer has sent, so that a stopped run's values can all be counted."""
        self._probe(address, self._link(address, self._status.run))
        deadline = time.monotonic() + _FLUSH_SECONDS
        while self._answered < self._probes and time.monotonic() < deadline:
            self._board.listen(SLEEP_SECONDS)

    def _check(self, address: str, link: PeerWindow, silent_seconds: float) -> None:
        if self._memory.control.abort:
            if silent_seconds > _STALL_SECONDS or not link.has_credit:
                self._board.backend.disconnect(address)  # or each aborted run would queue more
            raise _Stopped(Code.ABORTED)
        if link.is_broken:
            raise UnreachableError(f"the link to {address} broke, and data was lost")
        if silent_seconds > self.silence_seconds:
            self._board.backend.disconnect(address)
            raise UnreachableError(f"{address} has not answered for {self.silence_seconds:g} s")

    # Handlers, on whichever thread is receiving.

    def _link(self, address: str, run: int) -> PeerWindow:
        """A peer may begin a run before this device does. A past run gets a link to nowhere."""
        if self._links.setdefault(address, PeerWindow()).run < run:
            self._links[address] = PeerWindow(run)
        return self._links[address] if self._links[address].run == run else PeerWindow(run)

    def _on_chunk(self, sender: str, message: Packet) -> None:
        header, [data] = message.header, cast(list[memoryview], message.frames)
        link = self._link(sender, header["run"])
        within_credit = link.received - link.used < WINDOW_BYTES
        if header["n"] != link.arrived or not within_credit:
            link.is_broken = True
            return
        link.inbox.append(Chunk(int(header["site"]), data))
        link.arrived += 1
        link.received += cost(len(data))
        self._on_credit(sender, message)

    def _on_credit(self, sender: str, message: Packet) -> None:
        link = self._link(sender, message.header["run"])
        link.repaid = max(link.repaid, message.header["used"])

    def _on_probe(self, sender: str, message: Packet) -> None:
        header = message.header
        link = self._link(sender, header["run"])
        link.is_broken |= header["sent"] != link.arrived
        self._channels.serve()
        state = {"sent": link.sent, "used": link.announced, "broken": link.is_broken}
        state["replies"] = self._channels.replies_to[header["life"]]
        self._board.send(sender, "answer", run=link.run, probe=header["probe"], **state)

    def _on_answer(self, sender: str, message: Packet) -> None:
        header = message.header
        link = self._link(sender, header["run"])
        link.is_broken |= bool(header["broken"]) or header["sent"] != link.arrived
        link.is_broken |= self._channels.missed_replies(sender, int(header["replies"]))
        self._on_credit(sender, message)
        self._answered = int(header["probe"])
