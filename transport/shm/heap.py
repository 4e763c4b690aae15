"""The allocator of a device's shared heap. It hands out offsets, and touches no memory itself."""

from __future__ import annotations

import bisect
from collections.abc import Callable

from compiler.errors import ResourceExhaustedError
from compiler.runtime.abi import ALIGNMENT

_EXACT_SIZES_KEPT = 256


class HeapAllocator:
    """A best-fit allocator that reuses warm pages, and gives back those that stay unused.

    A freed block first waits, whole, for a request of its own size: repeated runs then cost two
    list operations and no page fault. Blocks are merged only before the heap would grow.
    """

    def __init__(self, capacity: int, release: Callable[[int, int], None] | None = None) -> None:
        self.capacity = capacity
        self.used_bytes = 0
        self._release = release
        self._sizes: dict[int, int] = {}  # of the blocks in use, by offset
        self._recent: dict[int, list[int]] = {}  # offsets of unmerged free blocks, by size
        self._gaps: list[tuple[int, int]] = []  # (size, offset) of merged free blocks, sorted
        self._gap_from: dict[int, int] = {}  # start -> end
        self._gap_to: dict[int, int] = {}  # end -> start
        self._top = 0  # everything from here on is free
        self._freed: dict[int, int] = {}  # offset -> size, since the last trim
        self._cooling: dict[int, int] = {}  # the same, for the period before

    def allocate(self, nbytes: int) -> int:
        size = -(-nbytes // ALIGNMENT) * ALIGNMENT or ALIGNMENT
        recent = self._recent.get(size)
        offset = recent.pop() if recent else self._carve(size)
        self._sizes[offset] = size
        self.used_bytes += size
        return offset

    def free(self, offset: int) -> None:
        size = self._sizes.pop(offset)
        self.used_bytes -= size
        if size > self._freed.get(offset, 0):
            self._freed[offset] = size
        self._recent.setdefault(size, []).append(offset)
        if len(self._recent) > _EXACT_SIZES_KEPT:
            self._merge_recent()

    def trim(self) -> None:
        """Releases the free memory that was last used before the previous call."""
        cold, self._cooling, self._freed = self._cooling, self._freed, {}
        if not cold or self._release is None:
            return
        self._merge_recent()
        warm = sorted([*self._sizes.items(), *self._cooling.items(), (self.capacity, 0)])
        starts, start = sorted(cold), 0
        reach = index = 0  # how far the cold blocks that start before this one extend
        for offset, size in warm:
            while index < len(starts) and starts[index] < offset:
                reach = max(reach, starts[index] + cold[starts[index]])
                index += 1
            if start < min(offset, reach):
                self._release(start, offset - start)
            start = max(start, offset + size)

    def _carve(self, size: int) -> int:
        self._merge_recent()
        index = bisect.bisect_left(self._gaps, (size, 0))
        if index < len(self._gaps):
            gap_size, offset = self._gaps[index]
            self._remove_gap(offset, offset + gap_size)
            if gap_size > size:
                self._add_gap(offset + size, offset + gap_size)
            return offset
        if self._top + size > self.capacity:
            raise ResourceExhaustedError(
                f"cannot allocate {size:,} bytes on a device: {self.used_bytes:,} of its "
                f"{self.capacity:,} are in use; free data that is no longer needed"
            )
        self._top += size
        return self._top - size

    def _merge_recent(self) -> None:
        for size, offsets in self._recent.items():
            for offset in offsets:
                self._merge(offset, offset + size)
        self._recent.clear()

    def _merge(self, start: int, end: int) -> None:
        if (earlier := self._gap_to.get(start)) is not None:
            self._remove_gap(earlier, start)
            start = earlier
        if (later := self._gap_from.get(end)) is not None:
            self._remove_gap(end, later)
            end = later
        if end == self._top:
            self._top = start
        else:
            self._add_gap(start, end)

    def _add_gap(self, start: int, end: int) -> None:
        bisect.insort(self._gaps, (end - start, start))
        self._gap_from[start], self._gap_to[end] = end, start

    def _remove_gap(self, start: int, end: int) -> None:
        del self._gaps[bisect.bisect_left(self._gaps, (end - start, start))]
        del self._gap_from[start], self._gap_to[end]
