"""Channels between hosts. Values wait in the sender's queue until the receiver asks for them.

A reply holds as many whole values as are ready, up to a limit, and the receiver asks again only
when it has used them all. So a stalled receiver holds the sender back, as on one host.
"""

from __future__ import annotations

import contextlib
import time
from collections import Counter, defaultdict, deque
from typing import NamedTuple

import numpy as np

from compiler.errors import DeadlineExceededError, ReplicaError
from compiler.hlo.shape import Shape
from transport.memory import DeviceMemory
from transport.queues import Queue, QueuedValue
from transport.switchboard import Switchboard
from transport.waiting import NAP_SECONDS
from transport.wire import Message

MAX_REPLY_BYTES = 1 << 20  # passed only by the last value
MAX_REPLY_VALUES = 256

_SHORTEST_POLL_SECONDS = 0.001


class _Request(NamedTuple):
    address: str
    resets: int  # of the receiver's queue, which voids a reply that was on its way
    since: float


class RemoteChannels:
    """Both roles, for one device. Every method runs under the switchboard's lock."""

    def __init__(self, board: Switchboard, memory: DeviceMemory) -> None:
        self._board, self._memory = board, memory
        self._requests: dict[int, _Request] = {}
        self._arrived: dict[int, deque[tuple[int, QueuedValue]]] = defaultdict(deque)
        self.replies_to: Counter[str] = Counter()
        self._replies_from: Counter[str] = Counter()
        board.handlers.update(
            request=self._on_request, withdraw=self._on_withdraw, values=self._on_values
        )
        board.chores = self.serve

    # The receiver.

    def request(self, channel: int, address: str) -> None:
        resets = self._memory.channel(channel).resets
        self._board.send(address, "request", channel=channel, resets=resets)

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

    def missed_replies(self, sender: str, sent: int) -> bool:
        """Whether fewer replies came than the sender counts. Each loss is reported once."""
        came, self._replies_from[sender] = self._replies_from[sender], sent
        return came < sent

    def _on_values(self, sender: str, message: Message) -> None:
        self._replies_from[sender] += 1
        header, frames = message.header, iter(message.frames)
        for shape in map(Shape.from_plain, header["shapes"]):
            leaves = [np.ndarray(leaf.dims, leaf.dtype, next(frames)) for leaf in shape.leaves()]
            self._arrived[header["channel"]].append((header["resets"], (shape, leaves)))

    # The sender.

    def _on_request(self, sender: str, message: Message) -> None:
        channel, resets = int(message.header["channel"]), message.header["resets"]
        earlier = self._requests.get(channel)  # a receiver repeats a request that may be lost
        since = earlier.since if earlier else time.monotonic()
        self._requests[channel] = _Request(sender, resets, since)

    def _on_withdraw(self, sender: str, message: Message) -> None:
        self._requests.pop(message.header["channel"], None)

    def serve(self) -> float:
        """Replies where it can. Returns how soon to try again: the longer the wait, the later."""
        for channel in list(self._requests):
            try:
                if values := _ready_values(self._memory.channel(channel)):
                    self._reply(channel, self._requests.pop(channel), values)
            except (ReplicaError, OverflowError):  # closed, or no channel at all
                self._requests.pop(channel, None)
        if not self._requests:
            return float("inf")
        waited = time.monotonic() - max(request.since for request in self._requests.values())
        return min(NAP_SECONDS, max(_SHORTEST_POLL_SECONDS, waited / 8))

    def _reply(self, channel: int, request: _Request, values: list[QueuedValue]) -> None:
        frames = [leaf for _, leaves in values for leaf in leaves]
        fields = {"channel": channel, "resets": request.resets}
        shapes = [shape.to_plain() for shape, _ in values]
        self._board.send(request.address, "values", frames, shapes=shapes, **fields)
        self.replies_to[request.address] += 1


def _ready_values(queue: Queue) -> list[QueuedValue]:
    values: list[QueuedValue] = []
    nbytes = 0
    while queue.peek() is not None and nbytes < MAX_REPLY_BYTES and len(values) < MAX_REPLY_VALUES:
        values.append(queue.get(timeout=0))
        nbytes += values[-1][0].nbytes
    return values
