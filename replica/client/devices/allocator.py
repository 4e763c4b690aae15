"""`BlockAllocator`: the client's allocator of one device handle's memory."""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Callable

from transport.shm.heap import HeapAllocator


class Block:
    """The same range of every replica's heap. It is free again when nothing refers to it."""

    __slots__ = ("__weakref__", "offset")
    offset: int


class _Extent(weakref.ref[Block]):
    """A block's range. When the block dies, C code appends this to the queue of freed ranges.

    A `__del__` would be slower, and would swallow any Ctrl-C that fell within it.
    """

    __slots__ = ("nbytes", "offset")
    offset: int
    nbytes: int


class BlockAllocator:
    """Allocates blocks, from any thread. `release(offset, size)` returns pages to the system."""

    def __init__(self, capacity: int, release: Callable[[int, int], None]) -> None:
        self._lock = threading.Lock()
        self._heap = HeapAllocator(capacity, release)
        self._extents: dict[int, _Extent] = {}  # by offset
        self._freed: deque[_Extent] = deque()

    def allocate(self, nbytes: int) -> Block:
        freed = self._freed
        with self._lock:
            while freed and freed[0].nbytes != nbytes:
                self._free_oldest()
            # A repeated run takes the block that the last one left, and never reaches the heap.
            offset = freed.popleft().offset if freed else self._heap.allocate(nbytes)
            extent = _Extent(block := Block(), freed.append)
            block.offset, extent.offset, extent.nbytes = offset, offset, nbytes
            self._extents[offset] = extent
        return block

    @property
    def used_bytes(self) -> int:
        with self._lock:
            while self._freed:
                self._free_oldest()
            return self._heap.used_bytes

    def trim(self) -> None:
        """Releases the pages that have been free since the last call."""
        with self._lock:
            while self._freed:
                self._free_oldest()
            self._heap.trim()

    def _free_oldest(self) -> None:
        offset = self._freed.popleft().offset
        del self._extents[offset]
        self._heap.free(offset)
