"""Blocks of a device handle's heaps, which are free again as soon as nothing refers to them."""

from __future__ import annotations

import array
import contextlib
import functools
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from weakref import ref

from compiler.errors import ResourceExhaustedError
from compiler.runtime.abi import ALIGNMENT, align_up
from transport.shm.heap import HeapAllocator

MAX_SHARED_BYTES = 16 << 10  # the most that one small leaf of a tuple can keep from being freed
_MAX_GROWTH_BYTES = 4 << 20  # by which a heap grows before blocks of other sizes are reused
_CACHED_OFFSETS = 64
_NO_POOL: dict[Extent, object] = {}


def pack_offsets(offsets: Iterable[int]) -> bytes:
    """Heap offsets as the u64s that a launch takes."""
    return array.array("Q", offsets).tobytes()


def unpack_offsets(packed: bytes) -> list[int]:
    return memoryview(packed).cast("Q").tolist()


class Extent:
    """The same range of every replica's heap. One block after another occupies it.

    When its block dies, C code puts it in the pool for its size. A `__del__` would be slower, and
    would swallow any Ctrl-C that fell within it.
    """

    __slots__ = ("nbytes", "offset", "on_free", "packed", "share", "watcher")
    watcher: ref[Block]

    def __init__(self, offset: int, nbytes: int, share: float, pool: dict[Extent, object]) -> None:
        self.offset, self.nbytes, self.packed = offset, nbytes, pack_offsets([offset])
        self.share, self.on_free = share, functools.partial(pool.setdefault, self)


class Block:
    """The right to an extent, for as long as anything refers to this object."""

    __slots__ = ("__weakref__", "extent")
    extent: Extent

    @property
    def offset(self) -> int:
        return self.extent.offset


class BlockAllocator:
    """Allocates blocks, from any thread. `release(offset, size)` returns pages to the system.

    A repeated run takes the extents that the last one left in the pools, and so needs neither the
    lock nor the heap. The pools are emptied into the heap before that has grown by much.

    Args:
        capacity: The bytes that each replica can have, if all take as many.
        heap_bytes: The bytes that one can have, if the others take none.
    """

    def __init__(self, capacity: int, heap_bytes: int, release: Callable[[int, int], None]) -> None:
        self._lock = threading.Lock()
        self._heap = HeapAllocator(heap_bytes, release)
        self.capacity, self._charged = capacity, 0
        self._pools = defaultdict[int, dict[Extent, object]](dict)  # the free extents, by size
        self._extents: set[Extent] = set()  # free or not; a dead one would not see its block die
        self._counts = Counter[int]()  # of those, by size
        self._growth = 0  # the bytes taken from the heap since the pools were emptied

    def allocate(self, nbytes: int, share: float = 1) -> Block:
        return self.allocate_all([align_up(nbytes) or ALIGNMENT], share)[0]

    def allocate_all(self, sizes: Iterable[int], share: float = 1) -> list[Block]:
        """A block of each size, which is a positive multiple of the alignment.

        Only `share` of their bytes count against the capacity, as not every replica may use them.
        """
        blocks, find_pool = [], self._pools.get
        for nbytes in sizes:
            try:
                extent = find_pool(nbytes, _NO_POOL).popitem()[0]
            except KeyError:
                extent = self._new_extent(nbytes, share)
            block = Block()
            block.extent, extent.watcher = extent, ref(block, extent.on_free)
            blocks.append(block)
        return blocks

    @property
    def used_bytes(self) -> int:
        with self._lock:
            self._empty_pools()
            return self._heap.used_bytes

    def live_blocks(self) -> list[Block]:
        with self._lock:
            watchers = [getattr(extent, "watcher", None) for extent in self._extents]
        return [block for watcher in watchers if watcher and (block := watcher())]

    def trim(self) -> None:
        """Releases the pages that have been free since the last call."""
        with self._lock:
            self._empty_pools()
            self._heap.trim()

    def _new_extent(self, nbytes: int, share: float) -> Extent:
        with self._lock:
            self._growth += nbytes
            charge = int(nbytes * share)
            if self._growth > _MAX_GROWTH_BYTES or self._charged + charge > self.capacity:
                self._empty_pools()
            if self._charged + charge > self.capacity:
                raise ResourceExhaustedError(
                    f"cannot allocate {nbytes:,} bytes on a device: {int(self._charged / share):,} "
                    f"of its {int(self.capacity / share):,} are in use; "
                    "free data that is no longer needed"
                )
            try:
                offset = self._heap.allocate(nbytes)
            except ResourceExhaustedError:
                self._empty_pools()
                offset = self._heap.allocate(nbytes)
            self._counts[nbytes] += 1
            self._charged += charge
            self._extents.add(extent := Extent(offset, nbytes, share, self._pools[nbytes]))
        return extent

    def _empty_pools(self) -> None:
        self._growth = 0
        for nbytes, pool in [item for item in self._pools.items() if item[1]]:
            with contextlib.suppress(KeyError):  # other threads take extents too
                while True:
                    extent = pool.popitem()[0]
                    del extent.on_free  # which refers to it
                    self._extents.remove(extent)
                    self._counts[nbytes] -= 1
                    self._charged -= int(nbytes * extent.share)
                    self._heap.free(extent.offset)
            if not self._counts[nbytes]:
                del self._counts[nbytes], self._pools[nbytes]


class AllocationPlan:
    """Which of a value's leaves share a block.

    A leaf with a block of its own is freed on its own, and can be donated. With `shares`, small
    neighbours go together, since each block takes time to allocate.

    Attributes:
        sizes: The bytes of each block.
    """

    def __init__(self, leaf_sizes: Sequence[int], *, shares: bool) -> None:
        self.sizes: list[int] = []
        self._starts: list[list[int]] = []  # of the leaves within each block
        for nbytes in leaf_sizes:
            if not (shares and self.sizes and self.sizes[-1] + nbytes <= MAX_SHARED_BYTES):
                self.sizes.append(0)
                self._starts.append([])
            self._starts[-1].append(self.sizes[-1])
            self.sizes[-1] += nbytes
        self._is_shared = len(self.sizes) < len(leaf_sizes)
        self._packed: dict[tuple[int, int], bytes] = {}  # repeated runs reuse a few extents

    def offsets(self, blocks: Sequence[Block]) -> bytes:
        """The packed heap offset of each leaf of a value in these blocks."""
        if len(blocks) == 1:
            return self._offsets_in(0, blocks[0]) if self._is_shared else blocks[0].extent.packed
        if self._is_shared:
            return b"".join(map(self._offsets_in, range(len(blocks)), blocks))
        return b"".join([block.extent.packed for block in blocks])

    def _offsets_in(self, number: int, block: Block) -> bytes:
        offset = block.extent.offset
        if (packed := self._packed.get((number, offset))) is None:
            if len(self._packed) >= _CACHED_OFFSETS + 2 * len(self.sizes):
                self._packed.clear()
            packed = pack_offsets(offset + start for start in self._starts[number])
            self._packed[number, offset] = packed
        return packed
