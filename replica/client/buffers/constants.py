"""The arrays that programs close over, each held once on a worker however many programs use it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Sequence

from compiler.hlo.types import Array
from compiler.spmd.sharding import Sharding
from replica.client.buffers.global_data import GlobalData, arrays_in
from replica.client.buffers.shards import write_shards
from replica.client.devices.allocator import Block
from replica.client.devices.logical_device import DeviceEpoch


class ResidentConstant:
    """An array's block, and the replicas to which its shards have been written."""

    def __init__(self, array: Array, block: Block) -> None:
        self.array, self.block = array, block  # while the array lives, no other has its `id`
        self.holders: set[int] = set()


class ConstantStore:
    """Finds a client's resident constants by their arrays, which must never change."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._resident = weakref.WeakValueDictionary[Hashable, ResidentConstant]()

    def place(
        self,
        epoch: DeviceEpoch,
        members: tuple[int, ...],
        arrays: Sequence[Array],
        shardings: Sequence[Sharding],
    ) -> tuple[list[ResidentConstant], list[GlobalData]]:
        """Sends members the shards that they lack. Returns what to keep alive, and the handles."""
        shards = [each.shards(array) for array, each in zip(arrays, shardings, strict=True)]
        layouts = [epoch.shard_layout(members, each[0].dtype, each[0].shape) for each in shards]
        constants = [
            self._find(epoch, members, array, sharding, layout.sizes[0])
            for array, sharding, layout in zip(arrays, shardings, layouts)
        ]
        for index, replica in enumerate(members):
            absent = {c: s[index] for c, s in zip(constants, shards) if replica not in c.holders}
            write_shards(epoch, replica, [each.block for each in absent], [*absent.values()])
            for constant in absent:
                constant.holders.add(replica)
        return constants, arrays_in([constant.block for constant in constants], layouts)

    def blocks(self) -> list[Block]:
        """Those of all constants, each of which is sent again if it is lost."""
        with self._lock:
            return [constant.block for constant in self._resident.values()]

    def _find(
        self,
        epoch: DeviceEpoch,
        members: tuple[int, ...],
        array: Array,
        sharding: Sharding,
        nbytes: int,
    ) -> ResidentConstant:
        # A whole copy is the same on any replica, so other members can use the same block.
        parts = frozenset(() if sharding.is_replicated else zip(members, sharding.positions))
        key = epoch.unique_name, id(array), sharding.tiles, parts
        with self._lock:
            if (constant := self._resident.get(key)) is None:
                block = epoch.device.allocator.allocate(
                    nbytes, epoch.device.memory.share(len(members))
                )
                constant = self._resident[key] = ResidentConstant(array, block)
        return constant
