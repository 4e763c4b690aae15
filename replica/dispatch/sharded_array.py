"""`ShardedArray`: a global array that stays on the workers, and the way to put one there."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from compiler.errors import FailedPreconditionError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import shape_of
from compiler.spmd.sharding import Sharding
from replica.client.buffers.global_data import GlobalData
from replica.client.core import ClientCore
from replica.client.handles import DeviceHandle


class TupleHandle:
    """A tuple of arrays on the workers, which is taken apart only when a member is needed."""

    def __init__(self, client: ClientCore, data: GlobalData) -> None:
        self._client, self._data = client, data

    @functools.cached_property
    def members(self) -> list[GlobalData]:
        members = self._client.deconstruct_tuple(self._data)
        del self._data  # so that a member's memory goes when its array does
        return members


_Source = GlobalData | tuple[TupleHandle, int]  # a handle, or a member of one


class ShardedArray:
    """A global array, of which each replica of a cluster holds a shard.

    It is copied to the host only when it is read. A `CompiledFunction` that wants the same
    sharding on the same client takes it as it lies.

    Attributes:
        shape: The shape of the whole array.
    """

    __slots__ = ("_source", "client", "shape", "sharding")

    def __init__(
        self, client: ClientCore, source: _Source, sharding: Sharding, shape: Shape
    ) -> None:
        self.client, self.sharding, self.shape = client, sharding, shape
        self._source: _Source | None = source

    @property
    def data(self) -> GlobalData:
        """The handle of the shards."""
        source = self._source
        if source is None:
            raise FailedPreconditionError(
                f"this {self.shape} array was donated or deleted: use the call's result"
            )
        if isinstance(source, tuple):
            source = self._source = source[0].members[source[1]]
        return source

    @property
    def is_deleted(self) -> bool:
        return self._source is None

    def is_placed(self, client: ClientCore, sharding: Sharding) -> bool:
        """Whether it lies on that client's workers with that sharding."""
        return client is self.client and (sharding is self.sharding or sharding == self.sharding)

    def delete(self) -> None:
        """Drops the handle, which frees the shards."""
        self._source = None

    def fetch_shard(self, replica: int) -> Array:
        """Copies one replica's shard to the host."""
        return cast(Array, self.client.transfer(self.data, replica))

    def fetch(self) -> Array:
        """Copies the whole array to the host."""
        if self.sharding.is_replicated:
            return self.fetch_shard(0)
        return self.sharding.join(cast(Array, self.client.transfer_from_replicas(self.data)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a ShardedArray lies on the workers, so reading it makes a copy")
        return np.asarray(self.fetch(), dtype)

    def __repr__(self) -> str:
        return f"<ShardedArray {self.shape}{', deleted' if self.is_deleted else ''}>"


def device_put(
    client: ClientCore,
    arrays: Sequence[Array],
    shardings: Sequence[Sharding],
    device: DeviceHandle | None = None,
) -> list[ShardedArray]:
    """Puts global arrays on the workers, in one transfer."""
    handles = _upload(client, arrays, shardings, device)
    return [
        ShardedArray(client, data, sharding, shape_of(array))
        for data, sharding, array in zip(handles, shardings, arrays, strict=True)
    ]


def place(
    client: ClientCore,
    values: Sequence[Array | ShardedArray],
    shardings: Sequence[Sharding],
    device: DeviceHandle | None = None,
) -> list[GlobalData]:
    """The handles of global arrays, which are uploaded unless they already lie as asked.

    A `ShardedArray` of another client or sharding goes by way of the host.
    """
    handles: list[Any] = list(values)
    uploads: dict[int, Array] = {}
    for number, (value, sharding) in enumerate(zip(values, shardings, strict=True)):
        if not isinstance(value, ShardedArray):
            uploads[number] = value
        elif value.is_placed(client, sharding):
            handles[number] = value.data
        else:
            uploads[number] = value.fetch()
    if uploads:
        data = _upload(client, list(uploads.values()), [shardings[n] for n in uploads], device)
        for number, handle in zip(uploads, data):
            handles[number] = handle
    return handles


def _upload(
    client: ClientCore,
    arrays: Sequence[Array],
    shardings: Sequence[Sharding],
    device: DeviceHandle | None,
) -> list[GlobalData]:
    shards = [
        tuple([sharding.shard(array, replica) for sharding, array in zip(shardings, arrays)])
        for replica in range(client.replicas)
    ]
    if len(arrays) <= 1:
        return [client.transfer_to_replicas(each, device) for each in zip(*shards)]
    return client.deconstruct_tuple(client.transfer_to_replicas(shards, device))
