"""Arrays with a shard of one shape on each of some replicas: writing many, and reading one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import Array
from compiler.hlo.values import shape_of
from replica.client.buffers import global_data
from replica.client.buffers.global_data import GlobalData
from replica.client.devices.allocator import Block
from replica.client.devices.logical_device import DeviceEpoch
from transport.shm.views import pinned_view

# A smaller shard is copied sooner than it is pinned, and its memory can then still be donated.
MIN_VIEW_BYTES = 16 << 10
_MAX_READ_AHEAD_BYTES = 256 << 10  # which take about as long as a round trip


def put_shards(
    epoch: DeviceEpoch, members: tuple[int, ...], arrays: Sequence[Sequence[Array]]
) -> list[GlobalData]:
    """Copies `arrays[n][i]` to replica `members[i]`, and returns a handle for each n."""
    for shards in arrays:
        _check_shards(shards, len(members))
    layouts = [epoch.shard_layout(members, shards[0].dtype, shards[0].shape) for shards in arrays]
    sizes, share = [layout.sizes[0] for layout in layouts], layouts[0].share if layouts else 1
    blocks = epoch.device.allocator.allocate_all(sizes, share)
    offsets = [block.offset for block in blocks]
    epoch.store_each((r, list(zip(offsets, shards))) for r, shards in zip(members, zip(*arrays)))
    return global_data.arrays_in(blocks, layouts)


def _check_shards(shards: Sequence[Array], count: int) -> None:
    if len(shards) != count:
        raise InvalidArgumentError(f"expected {count} shard(s) of an array, got {len(shards)}")
    first = shards[0]
    for shard in shards[1:]:
        if shard.shape != first.shape or shard.dtype != first.dtype:
            raise InvalidArgumentError(
                f"an array's shards must be alike, got {shape_of(first)} and {shape_of(shard)}"
            )


def write_shards(
    epoch: DeviceEpoch, replica: int, blocks: Sequence[Block], shards: Sequence[Array]
) -> None:
    """Copies each shard, row-major, to its block on one replica, in one transfer."""
    epoch.access(replica).store([(block.offset, x) for block, x in zip(blocks, shards)])


class ReadAhead:
    """Saves round trips when many small shards are read, by also reading the heap around each.

    The range grows with each miss. It serves only shards that were complete when it was made.
    """

    def __init__(self) -> None:
        self._windows: dict[tuple[DeviceEpoch, int], tuple[int, Array]] = {}  # starts and bytes

    def read(self, epoch: DeviceEpoch, replica: int, offset: int, nbytes: int) -> Array:
        """Returns bytes of a replica's heap."""
        start, window = self._windows.get((epoch, replica), (0, np.empty(0, np.uint8)))
        if not start <= offset <= offset + nbytes <= start + len(window):
            size = min(8 * len(window), _MAX_READ_AHEAD_BYTES) or 1
            start, end = offset - offset % size, offset + nbytes + -(offset + nbytes) % size
            end = min(end, epoch.device.memory.heap_bytes)
            window = epoch.access(replica).read(start, end - start)
            self._windows[epoch, replica] = start, window
        return window[offset - start :][:nbytes]


def read_block(
    epoch: DeviceEpoch, replica: int, block: Block, nbytes: int, ahead: ReadAhead
) -> Array:
    """The first bytes of a block on one replica, which nothing that happens later can change.

    Many are a view of the worker's heap, if that is mapped here and ends with this client.
    """
    link = epoch.device.session.link
    if link.shares_memory:
        stored = epoch.access(replica).read(block.offset, nbytes)
        is_viewed = nbytes >= MIN_VIEW_BYTES and not link.outlives_client
        return pinned_view(stored, block) if is_viewed else stored.copy()
    if nbytes <= _MAX_READ_AHEAD_BYTES // 4:
        stored = ahead.read(epoch, replica, block.offset, nbytes).copy()
    else:
        stored = epoch.access(replica).read(block.offset, nbytes)
    epoch.check()  # these bytes may have come from a lost worker's replacement
    return stored
