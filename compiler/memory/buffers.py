"""Buffers, and the offsets in one arena that their live ranges allow."""

from __future__ import annotations

import enum
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.lir.tuning import Tuning
from compiler.runtime.abi import align_up

_TICKS_PER_BUCKET = 32
_MAX_REUSED_RESULTS = 32
_MAX_REPACKINGS = 12
_MAX_SEARCHED_BUFFERS = 1000  # with more alive at once, looking for a gap takes quadratic time


class BufferKind(enum.Enum):
    ARGUMENT = enum.auto()
    RESULT = enum.auto()
    CONSTANT = enum.auto()
    TEMPORARY = enum.auto()


@dataclass(eq=False)
class Buffer:
    """Memory that holds one array after another. It is live from tick `first` to tick `last`."""

    kind: BufferKind
    nbytes: int
    offset: int = 0  # in bytes, of a temporary or a constant
    first: int = 0
    last: int = 0
    merged_into: Buffer | None = None
    base: Buffer | None = None  # the result in whose memory it lies, or None for the arena
    donor: Buffer | None = None  # of a result: the argument that has its memory first

    @property
    def root(self) -> Buffer:
        """The buffer that this one has been merged into, or itself."""
        return self if self.merged_into is None else self.merged_into.root

    @property
    def memory(self) -> Buffer:
        """The buffer that stands for its memory: its donor, or itself."""
        return self.donor or self

    def merge_into(self, other: Buffer) -> None:
        self.merged_into = other
        other.first, other.last = min(self.first, other.first), max(self.last, other.last)


def assign_offsets(buffers: Sequence[Buffer], results: Sequence[Buffer], tuning: Tuning) -> int:
    """Gives each buffer the lowest offset that is free while it lives; returns the arena's size.

    A result that is not yet written is free memory too, once its donor is dead. It is lent to the
    largest buffers or to the latest, whichever leaves the smaller arena.
    """
    vacant = (x for x in results if x.donor is None or x.donor.last < x.first)
    large = [result for result in vacant if result.nbytes >= tuning.min_bytes_in_result]
    reused = sorted(large, key=lambda result: result.nbytes)[-_MAX_REUSED_RESULTS:]
    order = sorted(buffers, key=lambda buffer: -buffer.nbytes)
    if reused:
        latest_first = sorted(order, key=lambda buffer: -buffer.last)
        order = min(order, latest_first, key=lambda each: _pack(each, reused, tuning))
    return _pack(order, reused, tuning)


def repack(buffers: Sequence[Buffer], nbytes: int) -> int:
    """Gives the arena's buffers new offsets, trying to fit them in `nbytes`. Returns its size.

    Those that end above the most that is ever live are placed sooner in the next attempt.
    """
    priorities = {buffer: buffer.nbytes for buffer in buffers if buffer.base is None}
    changes = [(x.first, align_up(x.nbytes)) for x in priorities]
    changes += [(x.last + 1, -align_up(x.nbytes)) for x in priorities]
    peak = max(itertools.accumulate(change for _, change in sorted(changes)), default=0)
    size = max((x.offset + align_up(x.nbytes) for x in priorities), default=0)
    for _ in range(_MAX_REPACKINGS):
        if not peak <= nbytes < size:
            break
        priorities |= {x: 2 * n for x, n in priorities.items() if x.offset + x.nbytes > peak}
        arena = _Heap(None)
        for buffer in sorted(priorities, key=lambda x: -priorities[x]):
            arena.allocate(buffer)
        size = arena.nbytes
    return size


def _pack(buffers: Sequence[Buffer], results: Sequence[Buffer], tuning: Tuning) -> int:
    """Offers buffers to the results in this order, and puts the rest in the arena by size."""
    arena, reused = _Heap(None), [_Heap(result) for result in results]
    least = tuning.min_bytes_in_result
    rest = (b for b in buffers if b.nbytes < least or not any(heap.allocate(b) for heap in reused))
    for buffer in sorted(rest, key=lambda b: -b.nbytes):
        arena.allocate(buffer)
    return arena.nbytes


class _Heap:
    """A first-fit allocator over the arena, or over a result's memory."""

    def __init__(self, result: Buffer | None) -> None:
        self.nbytes = 0
        self._result = result
        # The buffers placed so far, by the buckets of ticks in which they are live and start.
        self._live: dict[int, list[Buffer]] = defaultdict(list)
        self._starting: dict[int, list[Buffer]] = defaultdict(list)

    def allocate(self, buffer: Buffer) -> bool:
        result = self._result
        if result and (buffer.last >= result.first or buffer.nbytes > result.nbytes):
            return False
        if result and result.donor and buffer.first <= result.donor.last:
            return False
        buckets = range(buffer.first // _TICKS_PER_BUCKET, buffer.last // _TICKS_PER_BUCKET + 1)
        offset = self._lowest_offset(buffer, buckets)
        if result and offset + buffer.nbytes > result.nbytes:
            return False
        buffer.base, buffer.offset = result, offset
        self.nbytes = max(self.nbytes, offset + align_up(buffer.nbytes))
        self._starting[buckets[0]].append(buffer)
        for bucket in buckets:
            self._live[bucket].append(buffer)
        return True

    def _lowest_offset(self, buffer: Buffer, buckets: range) -> int:
        if any(len(self._live[bucket]) > _MAX_SEARCHED_BUFFERS for bucket in buckets):
            return self.nbytes
        near = itertools.chain(self._live[buckets[0]], *(self._starting[b] for b in buckets[1:]))
        taken = {
            (other.offset, other.offset + align_up(other.nbytes))
            for other in near
            if other.first <= buffer.last and buffer.first <= other.last
        }
        offset = 0
        for start, end in sorted(taken):
            if offset + buffer.nbytes <= start:
                break
            offset = max(offset, end)
        return offset
