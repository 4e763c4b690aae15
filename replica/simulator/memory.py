"""This process's memory, as the devices that are simulated in it need it."""

import contextlib
import ctypes
import mmap

import numpy as np

from compiler.errors import ResourceExhaustedError
from compiler.hlo.types import Array
from compiler.runtime.abi import ALIGNMENT

# Indexed by address. A slice of it costs a fifth of a call to `ctypes.memmove`.
BYTES = memoryview((ctypes.c_uint8 * (1 << 56)).from_address(0)).cast("B")

_MAP_NORESERVE = 0x4000
_SLAB_BYTES = 32 << 20


def sparse_memory(nbytes: int) -> mmap.mmap:
    """Zeros that cost nothing until they are touched."""
    try:
        return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | _MAP_NORESERVE)
    except OSError as error:
        raise ResourceExhaustedError(f"cannot map {nbytes:,} bytes: {error}") from None


class SlabAllocator:
    """Packs blocks onto huge pages, as replicas that take turns would else miss in the TLB.

    A slab goes when the last of its blocks does.
    """

    def __init__(self) -> None:
        self._free: Array = np.empty(0, np.uint8)

    def take(self, nbytes: int) -> Array:
        # An odd number of cache lines, so that the blocks' like offsets share no set of the cache.
        room = (-(-nbytes // ALIGNMENT) | 1) * ALIGNMENT
        if room > len(self._free):
            pages = sparse_memory(max(room, _SLAB_BYTES))
            with contextlib.suppress(OSError):  # the kernel has no huge pages
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._free = np.frombuffer(pages, np.uint8)
        block, self._free = self._free[:nbytes], self._free[room:]
        return block
