"""Credit-based flow control for the bytes of collectives, between a device and one peer."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from compiler.hlo.types import Array
from transport.net.peer_messages import DataChunk

CHUNK_BYTES = 128 << 10  # small enough that encryption, the wire and decryption overlap
WINDOW_BYTES = 4 << 20  # the most that a peer may have been sent and not yet consumed
MAX_LEAD_CHUNKS = WINDOW_BYTES // CHUNK_BYTES // 2 - 1  # two peers' leads fit in one window
CHUNK_OVERHEAD_BYTES = 256  # is added to each chunk's cost, so that tiny ones are bounded too


@dataclass
class PeerWindow:
    """The counts for one peer in one run. An aborted run's are dropped, with no cleaning up."""

    run: int
    chunks_sent: int = 0
    chunks_received: int = 0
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

    @property
    def owes_credit(self) -> bool:
        return self.consumed - self.announced >= WINDOW_BYTES // 4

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
        self.received_bytes = 0
        self._lead = 0  # the chunks sent, less those consumed

    @property
    def may_send(self) -> bool:
        """Whether there is a chunk to send, credit for it, and not too great a lead.

        Credit returns behind the peer's own chunks. If both sent a whole window at once, it would
        come only when both had run dry. So each keeps in step with what it receives. Two peers
        cannot both be ahead once all has arrived, so this blocks neither for ever.
        """
        is_ahead = bool(self.incoming) and self._lead >= MAX_LEAD_CHUNKS
        return bool(self.outgoing) and self.window.has_credit and not is_ahead

    def next_chunk(self, sender: str, site: int) -> DataChunk:
        """Takes the next chunk to send. It is a copy, as the program may go on before it leaves."""
        window, data = self.window, b"".join(view.data for view in self.outgoing.popleft())
        chunk = DataChunk(sender, window.run, window.chunks_sent, site, window.consumed, data)
        window.announced = window.consumed
        window.chunks_sent += 1
        window.sent += len(data) + CHUNK_OVERHEAD_BYTES
        self._lead += 1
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
        self.received_bytes += len(source)
        self._lead -= 1
        return True


def _split(views: Sequence[Array]) -> Iterator[list[Array]]:
    """Regroups views of bytes into chunks, which are all full but for the last."""
    chunk: list[Array] = []
    room = CHUNK_BYTES
    for view in views:
        while len(view) > room:
            yield [*chunk, view[:room]]
            view, chunk, room = view[room:], [], CHUNK_BYTES
        chunk.append(view)
        room -= len(view)
    if chunk:
        yield chunk
