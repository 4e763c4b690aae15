"""Credit-based flow control for the bytes of collectives, between a device and one peer."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from compiler.hlo.types import Array
from transport.net.peer_messages import DataChunk

# A flow has several chunks, so that encryption, the wire and decryption overlap. But a chunk costs
# as much Python as the encryption of 128 KiB, so those of a long flow are larger.
CHUNK_BYTES, MAX_CHUNK_BYTES, CHUNKS_IN_A_FLOW = 128 << 10, 512 << 10, 4
WINDOW_BYTES = 4 << 20  # the most that a peer may have been sent and not yet consumed
MAX_LEAD_BYTES = WINDOW_BYTES // 2 - CHUNK_BYTES  # two peers' leads fit in one window
CHUNK_OVERHEAD_BYTES = 256  # is added to each chunk's cost, so that tiny ones are bounded too


@dataclass
class PeerWindow:
    """The counts for one peer in one run. An aborted run's are dropped, with no cleaning up."""

    run: int
    chunks_sent: int = 0
    chunks_received: int = 0
    chunks_early: int = 0  # of the next flow, which the one before has sent
    # The rest count the cost of chunks.
    sent: int = 0
    acknowledged: int = 0  # as much of `sent` as the peer has said that it consumed
    received: int = 0
    consumed: int = 0
    announced: int = 0  # as much of `consumed` as the peer has been told
    is_broken: bool = False  # a chunk was lost
    inbox: deque[DataChunk] = field(default_factory=deque)

    @property
    def has_credit(self) -> bool:
        return self.sent - self.acknowledged < WINDOW_BYTES

    def accept(self, chunk: DataChunk) -> None:
        """Puts a chunk in the inbox, unless it is out of sequence or beyond the window."""
        if chunk.sequence != self.chunks_received or self.received - self.consumed >= WINDOW_BYTES:
            self.is_broken = True
            return
        self.inbox.append(chunk)
        self.chunks_received += 1
        self.received += len(chunk.data) + CHUNK_OVERHEAD_BYTES
        self.acknowledge(chunk.consumed)

    def acknowledge(self, consumed: int) -> None:
        self.acknowledged = max(self.acknowledged, consumed)


class Flow:
    """The arrays of bytes left to send to one peer, and to receive from it, in one round."""

    def __init__(
        self, window: PeerWindow, sends: Sequence[Array], receives: Sequence[Array]
    ) -> None:
        self.window = window
        self.outgoing, self.incoming = deque(_split(sends)), deque(_split(receives))
        self._following: deque[list[Array]] = deque()
        self._following_site = self._received_bytes = 0
        early = (self.outgoing.popleft() for _ in range(window.chunks_early))
        self._sent_bytes = sum(len(view) for views in early for view in views)
        window.chunks_early = 0

    def follow_with(self, site: int, sends: Sequence[Array]) -> None:
        """Lets it go on to send the next flow's bytes, for as long as its own are arriving."""
        self._following_site, self._following = site, deque(_split(sends))

    def has_exchanged(self, nbytes: int) -> bool:
        """Whether so many bytes have come, and as many have left, or else all that will."""
        return self._received_bytes >= nbytes and (self._sent_bytes >= nbytes or not self.outgoing)

    @property
    def owes_credit(self) -> bool:
        """Near a round's end it may owe more, as the next round's chunks will carry the credit."""
        share = 4 if len(self.incoming) > 1 else 2
        return self.window.consumed - self.window.announced >= WINDOW_BYTES // share

    @property
    def may_send(self) -> bool:
        """Whether there is a chunk to send, credit for it, and not too great a lead.

        Credit returns behind the peer's own chunks. If both sent a whole window at once, it would
        come only when both had run dry. So each keeps in step with what it receives. Two peers
        cannot both be ahead once all has arrived, so this blocks neither for ever.
        """
        lead = self._sent_bytes - self._received_bytes
        is_ahead = bool(self.incoming) and lead >= MAX_LEAD_BYTES
        return bool(self.outgoing or self._following) and self.window.has_credit and not is_ahead

    def next_chunk(self, sender: str, site: int) -> DataChunk:
        """Takes the next chunk to send. It may be a view of the program's memory."""
        window = self.window
        if not self.outgoing:
            site, window.chunks_early = self._following_site, window.chunks_early + 1
        views = (self.outgoing or self._following).popleft()
        data = views[0] if len(views) == 1 else np.concatenate(views)
        chunk = DataChunk(sender, window.run, window.chunks_sent, site, window.consumed, data)
        window.announced = window.consumed
        window.chunks_sent += 1
        window.sent += len(data) + CHUNK_OVERHEAD_BYTES
        self._sent_bytes += len(data)
        return chunk

    def consume(self, chunk: DataChunk) -> bool:
        """Copies a chunk into the next receive buffers. Returns whether its length was right."""
        views, source, start = self.incoming.popleft(), np.frombuffer(chunk.data, np.uint8), 0
        if len(source) != sum(map(len, views)):
            return False
        for view in views:
            view[:] = source[start : start + len(view)]
            start += len(view)
        self.window.consumed += len(source) + CHUNK_OVERHEAD_BYTES
        self._received_bytes += len(source)
        return True


def chunk_bytes(flow_bytes: int) -> int:
    """The size of the chunks of a flow of this length."""
    multiple = max(1, flow_bytes // (CHUNKS_IN_A_FLOW * CHUNK_BYTES))
    return min(multiple * CHUNK_BYTES, MAX_CHUNK_BYTES)


def _split(views: Sequence[Array]) -> Iterator[list[Array]]:
    """Regroups views of bytes into chunks, which are all full but for the last."""
    chunk: list[Array] = []
    size = room = chunk_bytes(sum(map(len, views)))
    for view in views:
        while len(view) > room:
            yield [*chunk, view[:room]]
            view, chunk, room = view[room:], [], size
        chunk.append(view)
        room -= len(view)
    if chunk:
        yield chunk
