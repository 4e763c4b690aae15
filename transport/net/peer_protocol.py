"""The protocol between devices on different hosts, with no threads, sockets or clock of its own.

Messages come in through `handle`. An operation that waits is a generator, which yields whenever it
can do nothing until a message has been handled or some time has passed.

A device that has waited for `SLEEP_SECONDS` pings its peer. The pong travels behind everything that
the peer has sent, so it proves that nothing is in flight, or shows that something was lost. Only a
pong counts as a sleep in the device's status, so a slow link is never taken for a deadlock.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from compiler.errors import ReplicaLostError
from compiler.hlo.types import Array
from transport.messages import wire
from transport.native.waits import SLEEP_SECONDS
from transport.net import peer_messages as messages
from transport.net.backend import NetBackend
from transport.net.flow_control import Flow, PeerWindow
from transport.net.remote_channels import ChannelReceiver, ChannelSource
from transport.shm.device_memory import DeviceMemory
from transport.status import Code, ExecutorState

_STALL_SECONDS = 1.0
_FLUSH_SECONDS = 0.5


class UnreachableError(ReplicaLostError):
    """A peer on another host has stopped responding, or some of its data was lost."""


class OperationStopped(Exception):
    """Ends an operation with a code: the run was aborted, a queue reset, or sites mismatched."""

    def __init__(self, code: Code) -> None:
        self.code = code


class OnArrival(NamedTuple):
    """Work for the device to do once `due` bytes have come from each peer."""

    due: Mapping[int, int]
    run: Callable[[], object]


class EarlySends(NamedTuple):
    """What the next round will send, by replica, if that is already known and will not change."""

    site: int
    sends: Mapping[int, Sequence[Array]]


class PeerProtocol:
    """One device's side of the protocol. It is not thread-safe.

    `silence_seconds()` is how long a peer that is waited for may send nothing before it is lost.
    """

    def __init__(
        self,
        memory: DeviceMemory,
        backend: NetBackend,
        clock: Callable[[], float],
        silence_seconds: Callable[[], float],
    ) -> None:
        self._memory, self._status = memory, memory.control.status
        self._backend, self._address = backend, backend.address
        self._clock, self._silence_seconds = clock, silence_seconds
        self._windows: dict[str, PeerWindow] = {}
        self._heard_at: dict[str, float] = {}
        self._last_ping = self._last_pong = 0
        self.receiver = ChannelReceiver(memory, self._address)
        self._source = ChannelSource(memory, self._address, self._send)

    def handle(self, packet: wire.Packet) -> None:
        """Takes in a packet from a peer. Raises if it is malformed."""
        match message := wire.from_packet(packet, messages.PeerMessage):
            case messages.DataChunk(sender, run):
                self._window(sender, run).accept(message)
            case messages.Credit(sender, run, consumed):
                self._window(sender, run).acknowledge(consumed)
            case messages.Ping(sender, run, number, chunks_sent):
                window = self._window(sender, run)
                window.is_broken |= chunks_sent != window.chunks_received
                self.serve_channels()  # so that values which are ready go before the pong
                counts = window.chunks_sent, window.announced, window.is_broken
                self._send(sender, messages.Pong(self._address, run, number, *counts))
            case messages.Pong(sender, run, number, chunks_sent, consumed, is_broken):
                window = self._window(sender, run)
                window.is_broken |= is_broken or chunks_sent != window.chunks_received
                window.acknowledge(consumed)
                if self._last_pong < number <= self._last_ping:
                    self._last_pong = number
            case messages.FetchRequest():
                self._source.accept(message, self._clock())
            case messages.FetchCancel(_, channel):
                self._source.cancel(channel)
            case messages.FetchReply():
                self.receiver.accept(message)
        self._heard_at[message.sender] = self._clock()

    def serve_channels(self) -> float:
        """Answers the requests whose values are ready. Returns how soon to call it again."""
        return self._source.serve(self._clock())

    def send_recv(
        self,
        site: int,
        addresses: Mapping[int, str],
        sends: Mapping[int, Sequence[Array]],
        receives: Mapping[int, Sequence[Array]],
        stages: Sequence[OnArrival],
        peek: Callable[[], EarlySends | None] | None = None,
    ) -> Iterator[None]:
        """Does one round of a collective. All the mappings are by replica.

        It sends and receives at once, so that two peers cannot both wait for credit. The stages run
        in order, each as soon as its bytes are there and as many have been sent. So where two peers
        swap arrays, a stage may overwrite its part of the one that is sent.

        `peek` is asked until it answers. What it gives is sent next, so that links stay busy.
        """
        flows = {}
        for peer in sends.keys() | receives.keys():
            window = self._window(addresses[peer], self._status.run)
            flows[peer] = Flow(window, sends.get(peer, ()), receives.get(peer, ()))
        unfinished = dict(flows)

        def advance() -> bool:
            nonlocal peek
            if peek and (early := peek()):
                peek = None
                for peer in unfinished.keys() & early.sends.keys():
                    unfinished[peer].follow_with(early.site, early.sends[peer])
            return self._advance(site, addresses, unfinished)

        for stage in stages:
            while not all(flows[peer].has_exchanged(n) for peer, n in stage.due.items()):
                yield from self._await(addresses[next(iter(unfinished))], advance)
            stage.run()
        while unfinished:
            yield from self._await(addresses[next(iter(unfinished))], advance)

    def fetch(self, channel: int, address: str) -> Iterator[None]:
        """Waits until this device's own queue for a channel holds a value from its source."""
        queue = self._memory.channel(channel)
        resets = queue.resets

        def request() -> None:
            self._send(address, self.receiver.request(channel))

        def is_answered() -> bool:
            if queue.resets != resets:
                raise OperationStopped(Code.RESET)
            return self.receiver.is_answered(channel)

        try:
            while not self.receiver.deliver(channel):  # a reply may hold no values
                if self.receiver.take_loss(channel):
                    raise _broken_link(address)
                request()
                yield from self._await(address, is_answered, request)
        except OperationStopped:
            self._send(address, messages.FetchCancel(self._address, channel))
            yield from self._flush(address)
            raise

    def _advance(self, site: int, addresses: Mapping[int, str], flows: dict[int, Flow]) -> bool:
        """Does all that needs no waiting, and drops finished flows. Returns whether any moved."""
        has_moved = False
        for peer, flow in flows.items():  # sending comes first, so that a peer sees a mismatch too
            while flow.may_send:
                self._send(addresses[peer], flow.next_chunk(self._address, site))
                has_moved = True
        for peer, flow in list(flows.items()):
            window = flow.window
            while flow.incoming and window.inbox:
                chunk, has_moved = window.inbox.popleft(), True
                if chunk.site != site or not flow.consume(chunk):
                    self._status.peer, self._status.peer_site = peer, chunk.site
                    raise OperationStopped(Code.MISMATCH)
            if flow.owes_credit:
                window.announced = window.consumed
                credit = messages.Credit(self._address, window.run, window.consumed)
                self._send(addresses[peer], credit)
            if not (flow.outgoing or flow.incoming):
                del flows[peer]
                has_moved = True  # even if the round before sent it all
        self._status.peer = next(iter(flows), self._status.peer)
        return has_moved

    def _await(
        self, address: str, attempt: Callable[[], bool], repeat: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Waits on a peer until `attempt` succeeds, pinging it. Calls `repeat` after each pong."""
        status = self._status
        started = pinged_at = now = self._clock()
        unanswered = 0  # the earliest such ping of this wait, if any
        while not attempt():
            before, now = now, self._clock()
            if now - before > _STALL_SECONDS:  # this process was suspended, and heard nothing
                started = now
            self._check_peer(address, now - max(started, self._heard_at.get(address, started)))
            if 0 < unanswered <= self._last_pong:
                status.sleeps, unanswered = status.sleeps + 1, 0
                repeat()
            if now - pinged_at >= (_STALL_SECONDS if unanswered else SLEEP_SECONDS):
                status.state, pinged_at = ExecutorState.WAITING, now
                self._ping(address)
                unanswered = unanswered or self._last_ping
            yield
        status.progress += 1
        status.state = ExecutorState.COMPUTING

    def _check_peer(self, address: str, silent_seconds: float) -> None:
        window = self._window(address, self._status.run)
        if self._memory.control.abort:
            if silent_seconds > _STALL_SECONDS or not window.has_credit:
                self._backend.disconnect(address)  # or each aborted run would queue more
            raise OperationStopped(Code.ABORTED)
        if window.is_broken:
            raise _broken_link(address)
        if silent_seconds > (limit := self._silence_seconds()):
            self._backend.disconnect(address)
            raise UnreachableError(f"{address} has not answered for {limit:g} s")

    def _flush(self, address: str) -> Iterator[None]:
        """Takes in all that a peer has sent, so that a stopped run's values can be counted."""
        self._ping(address)
        deadline = self._clock() + _FLUSH_SECONDS
        while self._last_pong < self._last_ping and self._clock() < deadline:
            yield

    def _ping(self, address: str) -> None:
        window = self._window(address, self._status.run)
        self._last_ping += 1
        ping = messages.Ping(self._address, window.run, self._last_ping, window.chunks_sent)
        self._send(address, ping)

    def _window(self, address: str, run: int) -> PeerWindow:
        """A peer may begin a run before this device does. An earlier run gets a throwaway."""
        window = self._windows.get(address)
        if window is None or window.run < run:
            window = self._windows[address] = PeerWindow(run)
        return window if window.run == run else PeerWindow(run)

    def _send(self, address: str, message: messages.PeerMessage) -> None:
        self._backend.send(address, wire.to_packet(message))


def _broken_link(address: str) -> UnreachableError:
    return UnreachableError(f"the link to {address} broke, and data was lost")
