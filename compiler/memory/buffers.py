"""Buffers, and the places in one arena that their lifetimes allow."""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.runtime.abi import ALIGNMENT, MIN_ALIGNED_BYTES

_TICKS_PER_BUCKET = 32
_MAX_HOSTS = 32
_MAX_SEARCHED_BUFFERS = 1000  # with more alive at once, looking for a gap takes quadratic time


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
    host: Buffer | None = None  # the result whose memory it borrows, in place of the arena's

    @property
    def final(self) -> Buffer:
        """The buffer that this one has become part of."""
        return self if self.merged_into is None else self.merged_into.final

    def merge_into(self, other: Buffer) -> None:
        self.merged_into = other
        other.first, other.last = min(self.first, other.first), max(self.last, other.last)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def assign_offsets(buffers: Sequence[Buffer], results: Sequence[Buffer]) -> int:
    """Gives each buffer the lowest offset that is free throughout its life.

    A result that is not yet written is free memory too. It goes to the largest buffers or to the
    latest, whichever leaves the smaller arena. Returns the size of that.
    """
    large = [result for result in results if result.nbytes >= MIN_ALIGNED_BYTES]
    hosts = sorted(large, key=lambda result: result.nbytes)[-_MAX_HOSTS:]
    order = sorted(buffers, key=lambda buffer: -buffer.nbytes)
    if hosts:
        latest_first = sorted(order, key=lambda buffer: -buffer.last)
        order = min(order, latest_first, key=lambda each: _place(each, hosts))
    return _place(order, hosts)


def _place(buffers: Sequence[Buffer], results: Sequence[Buffer]) -> int:
    """Offers buffers to the results in this order, and puts the rest in the arena by size."""
    arena, hosts = _Region(None), [_Region(result) for result in results]
    rest = (b for b in buffers if b.nbytes < MIN_ALIGNED_BYTES or not any(h.take(b) for h in hosts))
    for buffer in sorted(rest, key=lambda b: -b.nbytes):
        arena.take(buffer)
    return arena.nbytes


class _Region:
    """The arena, or a result's memory."""

    def __init__(self, result: Buffer | None) -> None:
        self.nbytes = 0
        self._result = result
        # What has been placed, by stretch of time.
        self._alive: dict[int, list[Buffer]] = defaultdict(list)
        self._born: dict[int, list[Buffer]] = defaultdict(list)

    def take(self, buffer: Buffer) -> bool:
        result = self._result
        if result and (buffer.last >= result.first or buffer.nbytes > result.nbytes):
            return False
        buckets = range(buffer.first // _TICKS_PER_BUCKET, buffer.last // _TICKS_PER_BUCKET + 1)
        offset = self._lowest_offset(buffer, buckets)
        if result and offset + buffer.nbytes > result.nbytes:
            return False
        buffer.host, buffer.place = result, offset
        self.nbytes = max(self.nbytes, offset + aligned(buffer.nbytes))
        self._born[buckets[0]].append(buffer)
        for bucket in buckets:
            self._alive[bucket].append(buffer)
        return True

    def _lowest_offset(self, buffer: Buffer, buckets: range) -> int:
        if any(len(self._alive[bucket]) > _MAX_SEARCHED_BUFFERS for bucket in buckets):
            return self.nbytes
        near = itertools.chain(self._alive[buckets[0]], *(self._born[b] for b in buckets[1:]))
        taken = {
            (other.place, other.place + aligned(other.nbytes))
            for other in near
            if other.first <= buffer.last and buffer.first <= other.last
        }
        offset = 0
        for start, end in sorted(taken):
            if offset + buffer.nbytes <= start:
                break
            offset = max(offset, end)
        return offset
