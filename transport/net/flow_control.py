"""The state of one device's conversation with one peer on another host, during one run."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from compiler.hlo.types import Array

CHUNK_BYTES = 128 << 10  # small enough that encryption, the wire and decryption overlap
WINDOW_BYTES = 4 << 20  # the most that a peer may have been sent and not yet used
MAX_LEAD_CHUNKS = WINDOW_BYTES // CHUNK_BYTES // 2 - 1  # two peers' leads fit in one window
_CHUNK_OVERHEAD_BYTES = 256  # so that tiny chunks are bounded too

Pieces: TypeAlias = Sequence[Array]  # of bytes


class Chunk(NamedTuple):
    site: int
    data: memoryview


def cost(nbytes: int) -> int:
    """The credit that a chunk uses up."""
    return nbytes + _CHUNK_OVERHEAD_BYTES


@dataclass
class PeerWindow:
    """Counts start afresh in each run, so an aborted run needs no cleaning up after."""

    run: int = -1
    sent: int = 0  # chunks
    arrived: int = 0
    spent: int = 0  # credit, on the chunks sent
    repaid: int = 0  # as much of it as the peer has said that it used
    received: int = 0  # the credit of the peer's chunks
    used: int = 0  # of those that have been consumed
    announced: int = 0  # as much of that as the peer has been told
    is_broken: bool = False  # a message was lost
    inbox: deque[Chunk] = field(default_factory=deque)

    @property
    def has_credit(self) -> bool:
        return self.spent - self.repaid < WINDOW_BYTES

    @property
    def owes_credit(self) -> bool:
        return self.used - self.announced >= WINDOW_BYTES // 4


def chunked(pieces: Pieces) -> Iterator[list[Array]]:
    """Regroups pieces into chunks, which are all full but for the last."""
    chunk: list[Array] = []
    room = CHUNK_BYTES
    for piece in pieces:
        while len(piece) > room:
            yield [*chunk, piece[:room]]
            piece, chunk, room = piece[room:], [], CHUNK_BYTES
        chunk.append(piece)
        room -= len(piece)
    yield chunk


def joined(pieces: Pieces) -> bytes:
    """A copy, as the program may move on before the chunk has left."""
    return b"".join(piece.data for piece in pieces)


def scatter(data: memoryview, pieces: Pieces) -> bool:
    """Fills the pieces from one chunk, and says whether it had the right length."""
    if len(data) != sum(map(len, pieces)):
        return False
    source, start = np.frombuffer(data, np.uint8), 0
    for piece in pieces:
        piece[:] = source[start : start + len(piece)]
        start += len(piece)
    return True
