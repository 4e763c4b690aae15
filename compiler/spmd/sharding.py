"""`Sharding`: how a global array is cut into equal shards, and which replicas hold each."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array


@dataclass(frozen=True)
class Sharding:
    """The placement of a global array on the replicas.

    Make one with the static methods, so that equal placements compare equal.

    Attributes:
        tiles: The number of shards along each leading dimension. The others are not cut.
        groups: Each holds one whole copy of the array, and lists the replica of each shard in
            row-major order.
        stacked_axis: A dimension with one index for each replica, which the shards lack.
    """

    tiles: tuple[int, ...]
    groups: tuple[tuple[int, ...], ...]
    stacked_axis: int | None = None

    @staticmethod
    @functools.cache
    def replicated(replicas: int) -> Sharding:
        """Every replica holds the whole array."""
        return Sharding((), tuple((replica,) for replica in range(replicas)))

    @staticmethod
    @functools.cache
    def stacked(axis: int, replicas: int) -> Sharding:
        """Replica r holds index r of an axis, as under `pmap`."""
        return Sharding((*[1] * axis, replicas), (tuple(range(replicas)),), axis)

    @staticmethod
    def along(axis: int, replicas: int) -> Sharding:
        """Replica r holds the r-th of equal parts of an axis."""
        return Sharding.tiled(np.arange(replicas).reshape(*[1] * axis, replicas), axis + 1)

    @staticmethod
    def tiled(devices: Array, rank: int) -> Sharding:
        """XLA's tile assignment: `rank` dimensions that cut the array, then any that copy it."""
        if sorted(devices.ravel().tolist()) != list(range(devices.size)):
            raise InvalidArgumentError(
                f"a sharding must name each of the devices 0 to {devices.size - 1} once"
            )
        tiles = devices.shape[:rank]
        while tiles[-1:] == (1,):
            tiles = tiles[:-1]
        groups = devices.reshape(math.prod(tiles), -1).T.tolist()
        return Sharding(tiles, tuple(sorted(map(tuple, groups))))

    @property
    def replicas(self) -> int:
        return len(self.groups) * len(self.groups[0])

    @property
    def is_replicated(self) -> bool:
        return not self.tiles

    def tiles_for(self, rank: int) -> tuple[int, ...]:
        """The number of shards along each dimension of a global array of that rank."""
        return self.tiles + (1,) * (rank - len(self.tiles))

    @functools.cached_property
    def positions(self) -> list[tuple[int, ...]]:
        """For each replica, the index of its shard in the grid of `tiles`."""
        grid = list(itertools.product(*map(range, self.tiles)))
        by_replica = {r: at for group in self.groups for r, at in zip(group, grid)}
        return [by_replica[replica] for replica in range(self.replicas)]

    def global_dims(self, shard_dims: Sequence[int]) -> tuple[int, ...]:
        dims = list(shard_dims)
        if self.stacked_axis is not None:
            dims.insert(self.stacked_axis, 1)
        return tuple(n * size for n, size in zip(self.tiles_for(len(dims)), dims, strict=True))

    def global_shape(self, shard: Shape) -> Shape:
        return shard.with_dims(self.global_dims(shard.dims))

    def shards(self, array: Array) -> list[Array]:
        """For each replica, a view of its part of a global array."""
        if (axis := self.stacked_axis) is not None:
            rows = np.moveaxis(array, axis, 0) if axis else array
            return [rows[replica, ...] for replica in range(len(rows))]  # arrays, even of rank 0
        if self.is_replicated:
            return [array] * self.replicas
        sizes = [size // count for size, count in zip(array.shape, self.tiles)]
        slices = ([slice(i * n, (i + 1) * n) for i, n in zip(at, sizes)] for at in self.positions)
        return [array[tuple(each)] for each in slices]

    def split(self, array: Array) -> Array:
        """A copy of every replica's shard, on a leading axis."""
        return np.stack(self.shards(array))

    def join(self, shards: Array) -> Array:
        """The inverse of `split`, which may return a view. Of several copies it takes the first."""
        if self.stacked_axis is not None:
            return np.moveaxis(shards, 0, self.stacked_axis) if self.stacked_axis else shards
        array = np.empty(self.global_dims(shards.shape[1:]), shards.dtype)
        views = self.shards(array)
        for replica in self.groups[0]:
            views[replica][...] = shards[replica]
        return array
