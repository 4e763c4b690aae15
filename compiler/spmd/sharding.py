"""How a global array is cut into equal blocks, and which replicas hold each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import Array


@dataclass(frozen=True)
class Sharding:
    """`counts[d]` blocks along dimension d.

    Each of the `groups` holds one whole copy of the array, and lists the replica of each block in
    row-major order.
    """

    counts: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]

    @staticmethod
    def of(devices: Array, rank: int) -> Sharding:
        """From a table with one dimension for each of the array's; the others hold copies."""
        if sorted(devices.ravel().tolist()) != list(range(devices.size)):
            raise InvalidArgumentError(
                f"a sharding must name each of the devices 0 to {devices.size - 1} once"
            )
        counts = devices.shape[:rank]
        groups = devices.reshape(int(np.prod(counts)), -1).T.tolist()
        return Sharding(counts, tuple(sorted(map(tuple, groups))))

    @staticmethod
    def whole(rank: int, replicas: int) -> Sharding:
        return Sharding((1,) * rank, tuple((replica,) for replica in range(replicas)))

    @staticmethod
    def along(axis: int, rank: int, replicas: int) -> Sharding:
        counts = tuple(replicas if d == axis else 1 for d in range(rank))
        return Sharding(counts, (tuple(range(replicas)),))

    @property
    def replicas(self) -> int:
        return len(self.groups) * len(self.groups[0])

    @property
    def is_whole(self) -> bool:
        return len(self.groups[0]) == 1

    @property
    def blocks(self) -> Array:
        """`blocks[replica, d]` is the position of that replica's block along dimension d."""
        blocks = np.zeros((self.replicas, len(self.counts)), np.int64)
        for group in self.groups:
            blocks[list(group)] = list(np.ndindex(self.counts))
        return blocks

    def global_dims(self, local_dims: Sequence[int]) -> tuple[int, ...]:
        return tuple(count * size for count, size in zip(self.counts, local_dims, strict=True))

    def split(self, array: Array) -> list[Array]:
        """Each replica's block."""
        sizes = [size // count for size, count in zip(array.shape, self.counts, strict=True)]
        return [np.asarray(array[window]) for window in self._windows(sizes)]

    def join(self, blocks: Sequence[Array]) -> Array:
        """The global array, from the first copy of each block."""
        array = np.empty(self.global_dims(blocks[0].shape), blocks[0].dtype)
        windows = list(self._windows(blocks[0].shape))
        for replica in self.groups[0]:
            array[windows[replica]] = blocks[replica]
        return array

    def _windows(self, sizes: Sequence[int]) -> Iterator[tuple[slice, ...]]:
        for block in self.blocks.tolist():
            yield tuple(slice(at * size, (at + 1) * size) for at, size in zip(block, sizes))
