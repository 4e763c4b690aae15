"""Channels between hosts. Values wait in the sender's queue until the receiver asks for them.

A reply holds as many whole values as are ready, up to a limit, and the receiver asks again only
when it has used them all. So a stalled receiver holds the sender back, as on one host.

A reset of the receiver voids the replies to its earlier requests. So a request that arrives late
must take nothing, and each one says what the receiver has heard from the sender. If a reply has
crossed it, it is ignored. If the sender's queue was reset since, the reply holds only that news.
"""

from __future__ import annotations

import contextlib
import secrets
import time
from collections import Counter, defaultdict, deque
from typing import NamedTuple

import numpy as np

from compiler.errors import DeadlineExceededError, ReplicaError
from compiler.hlo.shape import Shape
from transport.messages.wire import Packet
from transport.native.spin_policy import SLEEP_SECONDS
from transport.net.dispatcher import Switchboard
from transport.shm.device_memory import DeviceMemory
from transport.shm.queues import Queue, QueuedValue

MAX_REPLY_BYTES = 1 << 20  # passed only by the last value
MAX_REPLY_VALUES = 256

_SHORTEST_POLL_SECONDS = 0.001


class _Request(NamedTuple):
    address: str
    life: int
    resets: int  # of the receiver's queue, which voids a reply that was on its way
    senders_resets: int  # as the receiver last heard
    since: float


class RemoteChannels:
    """Both roles, for one device. Every method runs under the switchboard's lock."""

    def __init__(self, board: Switchboard, memory: DeviceMemory) -> None:
        self._board, self._memory = board, memory
        self._requests: dict[int, _Request] = {}
        self._arrived: dict[int, deque[tuple[int, QueuedValue]]] = defaultdict(deque)
        self._asked: set[int] = set()  # and not yet answered
        self._senders_resets: Counter[int] = Counter()
        self.life = secrets.randbits(63)  # tells it from an earlier worker at the same address
        self.replies_to: Counter[int] = Counter()  # by life
        self._replies_from: Counter[str] = Counter()
        board.handlers.update(
            request=self._on_request, withdraw=self._on_withdraw, values=self._on_values
        )
        board.chores = self.serve

    # The receiver.

    def request(self, channel: int, address: str) -> None:
        self._asked.add(channel)
        self._board.send(
            address,
            "request",
            channel=channel,
            life=self.life,
            resets=self._memory.channel(channel).resets,
            senders_resets=self._senders_resets[channel],
            replies=self._replies_from[address],
        )

    def is_answered(self, channel: int) -> bool:
        return channel not in self._asked

    def withdraw(self, channel: int, address: str) -> None:
        self._board.send(address, "withdraw", channel=channel)

    def deliver(self, channel: int) -> bool:
        """Moves what has arrived into this device's queue, and says whether that holds a value."""
        queue, arrived = self._memory.channel(channel), self._arrived[channel]
        with contextlib.suppress(DeadlineExceededError):
            while arrived:
                resets, (shape, leaves) = arrived[0]
                if resets == queue.resets:
                    queue.put(shape, leaves, timeout=0)
                arrived.popleft()
            del self._arrived[channel]
        return len(queue) > 0

    def deliver_all(self) -> None:
        for channel in list(self._arrived):
            self.deliver(channel)

    def missed_replies(self, sender: str, sent: int) -> bool:
        """Whether fewer replies came than the sender counts. Each loss is reported once."""
        came, self._replies_from[sender] = self._replies_from[sender], sent
        return came < sent

    def _on_values(self, sender: str, message: Packet) -> None:
        self._replies_from[sender] += 1
        header, frames = message.header, iter(message.frames)
        self._asked.discard(header["channel"])
        self._senders_resets[header["channel"]] = header["senders_resets"]
        for shape in map(Shape.from_plain, header["shapes"]):
            leaves = [np.ndarray(leaf.dims, leaf.dtype, next(frames)) for leaf in shape.leaves()]
            self._arrived[header["channel"]].append((header["resets"], (shape, leaves)))

    # The sender.

    def _on_request(self, sender: str, message: Packet) -> None:
        header, channel = message.header, int(message.header["channel"])
        if header["replies"] < self.replies_to[header["life"]]:
            return
        earlier = self._requests.get(channel)  # a receiver repeats a request that may be lost
        since = earlier.since if earlier else time.monotonic()
        self._requests[channel] = _Request(
            sender, header["life"], header["resets"], header["senders_resets"], since
        )

    def _on_withdraw(self, sender: str, message: Packet) -> None:
        self._requests.pop(message.header["channel"], None)

    def serve(self) -> float:
        """Replies where it can. Returns how soon to try again: the longer the wait, the later."""
        for channel, request in list(self._requests.items()):
            try:
                queue = self._memory.channel(channel)
                if (resets := queue.resets) != request.senders_resets:
                    self._reply(channel, resets, [])
                elif values := _ready_values(queue):
                    self._reply(channel, resets, values)
            except (ReplicaError, OverflowError):  # closed, or no channel at all
                self._requests.pop(channel, None)
        if not self._requests:
            return float("inf")
        waited = time.monotonic() - max(request.since for request in self._requests.values())
        return min(SLEEP_SECONDS, max(_SHORTEST_POLL_SECONDS, waited / 8))

    def _reply(self, channel: int, own_resets: int, values: list[QueuedValue]) -> None:
        request = self._requests.pop(channel)
        frames = [leaf for _, leaves in values for leaf in leaves]
        fields = {"channel": channel, "resets": request.resets, "senders_resets": own_resets}
        shapes = [shape.to_plain() for shape, _ in values]
        self._board.send(request.address, "values", frames, shapes=shapes, **fields)
        self.replies_to[request.life] += 1


def _ready_values(queue: Queue) -> list[QueuedValue]:
    values: list[QueuedValue] = []
    nbytes = 0
    while queue.peek() is not None and nbytes < MAX_REPLY_BYTES and len(values) < MAX_REPLY_VALUES:
        values.append(queue.get(timeout=0))
        nbytes += values[-1][0].nbytes
    return values
