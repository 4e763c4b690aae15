"""Compacts tuples, so that a small member that is kept does not hold the whole tuple's memory.

A tuple is one block, which its members share. A loop that keeps each step's loss would thus keep
each step's weights. So whenever a tuple is taken apart, a few earlier ones are checked, and the
last members of one that is mostly gone are moved to blocks of their own.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import OrderedDict
from typing import NamedTuple

from compiler.errors import ReplicaError
from replica.client.buffers.global_data import (
    GlobalData,
    is_in_block,
    layout_of,
    pin,
    relocate,
    split_tuple,
)
from replica.client.devices.allocator import Block

_MIN_TRACKED_BYTES = 16 << 10
_LARGE_BYTES = 1 << 20
_MAX_WASTE = 4  # times the bytes that are still wanted
_CHECKS = 4  # for each new tuple; above one, so that the checks keep up


class _SharedBlock(NamedTuple):
    nbytes: int
    handles: list[weakref.ref[GlobalData]]


class TupleCompactor:
    """Takes one client's tuples apart, and tracks the blocks of the large ones.

    It has no lock. A handle that is missed in a race merely keeps its block.
    """

    def __init__(self, shares_memory: bool) -> None:
        self._shares_memory = shares_memory
        self._blocks = OrderedDict[weakref.ref[Block], _SharedBlock]()  # next to be checked first

    def deconstruct(self, data: GlobalData) -> list[GlobalData]:
        members, nbytes = split_tuple(data), layout_of(data).nbytes
        block = weakref.ref(pin(data)[0])
        if shared := self._blocks.get(block):
            shared.handles[:] = [*(h for h in shared.handles if h()), *map(weakref.ref, members)]
        elif nbytes >= _MIN_TRACKED_BYTES:
            # The step before may be about to lose its last member. Moving that would waste time,
            # which matters more than the memory unless the steps are large.
            self._check_oldest(len(self._blocks) - (nbytes < _LARGE_BYTES))
            self._blocks[block] = _SharedBlock(nbytes, list(map(weakref.ref, (data, *members))))
        return members

    def _check_oldest(self, count: int) -> None:
        with contextlib.suppress(KeyError):  # other threads take entries too
            for _ in range(min(count, _CHECKS)):
                reference, shared = self._blocks.popitem(last=False)
                if (block := reference()) and not self._compact(block, shared):
                    self._blocks[reference] = shared

    def _compact(self, block: Block, shared: _SharedBlock) -> bool:
        """Moves the block's live values out if they are small enough, and says whether it did."""
        live, live_bytes = [], 0
        for handle in shared.handles:
            if (data := handle()) and is_in_block(data, block):
                live.append(data)
                live_bytes += layout_of(data).nbytes
                is_slow = live_bytes > _LARGE_BYTES and not self._shares_memory
                if is_slow or live_bytes * _MAX_WASTE > shared.nbytes:
                    return False
        for data in live:
            with contextlib.suppress(ReplicaError):  # it was freed or lost, or there is no room
                relocate(data)
        return True
