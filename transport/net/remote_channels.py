"""Channels between hosts. Values wait in the source queue until the receiver fetches them.

A reply holds as many whole values as are ready, up to a limit, and the receiver asks again only
when it has used them all. So a stalled receiver holds the sender back, as on one host.

A receiver has one numbered request open for each channel, which it repeats until it is answered.
The source takes values for each number once. It answers a repeat by saying that they have been
sent, and as that travels behind them, a receiver that is still waiting knows that they were lost.

A channel is emptied by resetting the queues at both ends, which messages in flight may outlast. So
a request that does not know of the source's last reset takes nothing, and is only told of it. And
values that arrive across a reset of the receiver are held until the source confirms that it has
not been reset since it sent them.
"""

from __future__ import annotations

import contextlib
import math
import secrets
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from compiler.errors import DeadlineExceededError, FailedPreconditionError, ReplicaError
from transport.native.waits import SLEEP_SECONDS
from transport.net.peer_messages import FetchReply, FetchRequest, PeerMessage
from transport.shm.device_memory import DeviceMemory
from transport.shm.queues import Queue, QueuedValue

MAX_REPLY_BYTES = 1 << 20  # exceeded only by the last value
MAX_REPLY_VALUES = 256
LEASE_SECONDS = 2.0  # a request that is not repeated expires, as its receiver may have died

_SHORTEST_POLL_SECONDS = 0.001
_NEVER_HEARD = -1  # as `source_resets`, it has a request answered at once, with no values


@dataclass
class _FetchState:
    """A receiver's open request for one channel, and what is left of the last reply."""

    number: int = 0
    is_open: bool = False
    resets: int = 0  # of the receiver's queue, when the request was opened
    source_resets: int = 0
    values: deque[QueuedValue] = field(default_factory=deque)
    is_lost: bool = False
    is_unconfirmed: bool = False  # `values` and `is_lost` came across a reset of the receiver


class ChannelReceiver:
    """The receiving end of a device's channels from other hosts."""

    def __init__(self, memory: DeviceMemory, address: str) -> None:
        self._memory, self._address = memory, address
        self._incarnation = secrets.randbits(63)
        self._states: dict[int, _FetchState] = defaultdict(_FetchState)

    def request(self, channel: int) -> FetchRequest:
        """Returns the channel's open request, opening one if there is none."""
        state = self._states[channel]
        if not state.is_open:
            state.number, state.is_open = state.number + 1, True
            state.resets = self._memory.channel(channel).resets
        heard = _NEVER_HEARD if state.is_unconfirmed else state.source_resets
        return FetchRequest(self._address, channel, self._incarnation, state.number, heard)

    def is_answered(self, channel: int) -> bool:
        return not self._states[channel].is_open

    def accept(self, reply: FetchReply) -> None:
        """Keeps the values of the first reply to an open request, and ignores any other."""
        state = self._states.get(reply.channel)
        is_ours = reply.incarnation == self._incarnation
        if not (is_ours and state and state.is_open and state.number == reply.number):
            return
        if not (state.is_unconfirmed and reply.source_resets == state.source_resets):
            state.values, state.is_lost = _unpack(reply), reply.is_lost
        state.is_open, state.source_resets = False, reply.source_resets
        was_reset = self._memory.channel(reply.channel).resets != state.resets
        state.is_unconfirmed = was_reset and bool(state.values or state.is_lost)

    def deliver(self, channel: int) -> bool:
        """Moves fetched values into this device's queue. Returns whether that holds any."""
        queue, state = self._memory.channel(channel), self._states[channel]
        is_current = queue.resets == state.resets and not state.is_unconfirmed
        is_filling = is_current and bool(state.values)
        with contextlib.suppress(DeadlineExceededError, FailedPreconditionError):  # full, or reset
            while is_filling and state.values:
                queue.put(*state.values[0], timeout=0)
                state.values.popleft()
        has_values = len(queue) > 0
        # Checked last, as another thread may reset the queue at any point above.
        if queue.resets != state.resets and not state.is_unconfirmed:
            state.values, state.is_lost = deque(), False
            if is_filling:
                queue.reset()  # again, for the values that were put after it
        return has_values

    def deliver_all(self) -> None:
        for channel in [channel for channel, state in self._states.items() if state.values]:
            self.deliver(channel)

    def take_loss(self, channel: int) -> bool:
        """Whether the channel's next values were lost. Each loss is reported once."""
        state = self._states[channel]
        if is_lost := state.is_lost and not state.is_unconfirmed:
            state.is_lost = False
        return is_lost


class ChannelSource:
    """The sending end of a device's channels to other hosts."""

    def __init__(
        self, memory: DeviceMemory, address: str, send: Callable[[str, PeerMessage], None]
    ) -> None:
        self._memory, self._address, self._send = memory, address, send
        self._waiting: dict[int, tuple[FetchRequest, float]] = {}  # by channel, with its expiry
        self._requested_at = 0.0  # when the newest of them first came
        # By channel and incarnation: the reply to give if the last answered request is repeated.
        self._repeats: dict[tuple[int, int], FetchReply] = {}

    def accept(self, request: FetchRequest, now: float) -> None:
        repeat = self._repeats.get((request.channel, request.incarnation))
        if repeat is None or request.number > repeat.number:
            if request.channel not in self._waiting:
                self._requested_at = now
            self._waiting[request.channel] = request, now + LEASE_SECONDS
        elif request.number == repeat.number:
            self._send(request.sender, repeat)

    def cancel(self, channel: int) -> None:
        self._waiting.pop(channel, None)

    def serve(self, now: float) -> float:
        """Replies where it can. Returns how soon to try again: the longer the wait, the later."""
        for channel, (request, expiry) in list(self._waiting.items()):
            if now > expiry:
                self.cancel(channel)
                continue
            try:
                queue = self._memory.channel(channel)
                if (resets := queue.resets) != request.source_resets:
                    self._reply(request, resets, [])
                elif values := take_ready_values(queue, resets):
                    self._reply(request, resets, values)
            except (ReplicaError, OverflowError):  # closed, just reset, or no channel at all
                self.cancel(channel)
        if not self._waiting:
            return math.inf
        return min(SLEEP_SECONDS, max(_SHORTEST_POLL_SECONDS, (now - self._requested_at) / 8))

    def _reply(self, request: FetchRequest, resets: int, values: list[QueuedValue]) -> None:
        del self._waiting[request.channel]
        head = self._address, request.channel, request.incarnation, request.number, resets
        shapes = tuple(shape for shape, _ in values)
        leaves = tuple(leaf for _, leaves in values for leaf in leaves)
        self._send(request.sender, FetchReply(*head, shapes, leaves))
        repeat = FetchReply(*head, is_lost=bool(values))
        self._repeats[request.channel, request.incarnation] = repeat


def take_ready_values(queue: Queue, resets: int | None = None) -> list[QueuedValue]:
    """Takes as many values as one reply holds, without waiting. `resets` is as for `Queue.get`."""
    values: list[QueuedValue] = []
    nbytes = 0
    while queue.peek() is not None and nbytes < MAX_REPLY_BYTES and len(values) < MAX_REPLY_VALUES:
        values.append(queue.get(timeout=0, resets=resets))
        nbytes += values[-1][0].nbytes
    return values


def _unpack(reply: FetchReply) -> deque[QueuedValue]:
    frames = iter(reply.leaves)
    return deque(
        (shape, [np.ndarray(leaf.dims, leaf.dtype, next(frames)) for leaf in shape.leaves()])
        for shape in reply.shapes
    )
