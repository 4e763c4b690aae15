"""Buffers, and the places in one arena that their lifetimes allow."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.abi import ALIGNMENT

_TICKS_PER_BUCKET = 32


class Space(enum.Enum):
    ARGUMENT = enum.auto()
    RESULT = enum.auto()
    CONSTANT = enum.auto()
    ARENA = enum.auto()


@dataclass(eq=False)
class Buffer:
    """Memory that holds one array after another, from tick `first` to tick `last`."""

    space: Space
    nbytes: int
    place: int = 0  # the number of an argument or result; otherwise a byte offset
    first: int = 0
    last: int = 0
    merged_into: Buffer | None = None

    @property
    def final(self) -> Buffer:
        """The buffer that this one has become part of."""
        return self if self.merged_into is None else self.merged_into.final

    def merge_into(self, other: Buffer) -> None:
        self.merged_into = other
        other.first, other.last = min(self.first, other.first), max(self.last, other.last)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def assign_offsets(buffers: Sequence[Buffer]) -> int:
    """Gives each buffer, largest first, the lowest offset free throughout its life.

    Returns the size of the arena.
    """
    placed: dict[int, list[Buffer]] = defaultdict(list)
    total = 0
    for buffer in sorted(buffers, key=lambda b: -b.nbytes):
        buckets = range(buffer.first // _TICKS_PER_BUCKET, buffer.last // _TICKS_PER_BUCKET + 1)
        taken = {
            (other.place, other.place + aligned(other.nbytes))
            for bucket in buckets
            for other in placed[bucket]
            if other.first <= buffer.last and buffer.first <= other.last
        }
        offset = 0
        for start, end in sorted(taken):
            if offset + buffer.nbytes <= start:
                break
            offset = max(offset, end)
        buffer.place, total = offset, max(total, offset + aligned(buffer.nbytes))
        for bucket in buckets:
            placed[bucket].append(buffer)
    return total
