"""The allocator, against a map of every byte."""

import numpy as np
import pytest

from compiler.errors import ResourceExhaustedError
from transport.shm.heap import HeapAllocator


@pytest.mark.parametrize("seed", range(4))
def test_blocks_never_overlap_and_only_free_memory_is_released(seed):
    random, live = np.random.default_rng(seed), {}
    used, touched = np.zeros(1 << 22, bool), np.zeros(1 << 22, bool)

    def release(offset, nbytes):
        assert not used[offset : offset + nbytes].any()
        touched[offset : offset + nbytes] = False

    heap = HeapAllocator(len(used), release)
    for step in range(3000):
        if live and random.random() < (0.3 if step % 1000 < 500 else 0.7):
            offset = random.choice(list(live))
            used[offset : offset + live.pop(offset)] = False
            heap.free(offset)
        else:
            size = int(random.choice([0, 1, 64, 65, random.integers(30_000)]))
            offset = heap.allocate(size)
            assert offset % 64 == 0 and offset not in live
            assert not used[offset : offset + size].any()
            live[offset] = size
            used[offset : offset + size] = touched[offset : offset + size] = True
        if step % 97 == 0:
            heap.trim()
    heap.trim(), heap.trim()
    assert (touched & ~used).sum() < 64 * len(live) + 1  # the padding of live blocks
    for offset in live:
        heap.free(offset)
    assert heap.used_bytes == 0
    assert heap.allocate(len(used)) == 0


def test_a_block_in_steady_use_keeps_its_place_and_its_pages():
    released = []
    heap = HeapAllocator(1 << 30, lambda *block: released.append(block))
    for _ in range(5):
        assert heap.allocate(1 << 20) == 0
        heap.free(0)
        heap.trim()
    assert not released
    heap.trim()
    assert released[0][0] == 0


def test_running_out_says_how_much_is_used():
    heap = HeapAllocator(1024)
    heap.allocate(1000)
    with pytest.raises(ResourceExhaustedError, match="64 bytes on a device: 1,024 of its 1,024"):
        heap.allocate(1)
