"""`ShardedArray` and `ClusterFunction`: arrays that stay on the workers, and calls on them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import Any, Self, cast

import numpy as np

from compiler.errors import FailedPreconditionError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import shape_of
from compiler.options import CompileOptions
from compiler.spmd.sharding import Sharding
from replica.client.buffers.global_data import GlobalData, layout_of
from replica.client.core import ClientCore
from replica.client.devices.cluster import DeviceHandle
from replica.client.running.executable import loaded_executable
from replica.client.running.execution import first_value
from replica.client.running.preparation import ComputationInstance, ExecutionOptions
from replica.dispatch.compiled_function import CompiledFunction, Lowered, OutputsT


class _TupleHandle:
    """A tuple of arrays on the workers, which is taken apart only when a member is needed."""

    def __init__(self, client: ClientCore, data: GlobalData) -> None:
        self._client, self._data = client, data

    @functools.cached_property
    def members(self) -> list[GlobalData]:
        members = self._client.deconstruct_tuple(self._data)
        del self._data  # so that a member's memory goes when its array does
        return members


_Source = GlobalData | tuple[_TupleHandle, int]  # a handle, or a member of one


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
    handles = _place(client, arrays, shardings, device)
    return [
        ShardedArray(client, data, sharding, shape_of(array))
        for data, sharding, array in zip(handles, shardings, arrays, strict=True)
    ]


def _place(
    client: ClientCore,
    values: Sequence[Array | ShardedArray],
    shardings: Sequence[Sharding],
    device: DeviceHandle | None,
) -> list[GlobalData]:
    """The handles of global arrays, which are uploaded unless they already lie as asked.

    A `ShardedArray` of another client or sharding goes by way of the host.
    """
    handles: list[Any] = list(values)
    uploads: dict[int, list[Array]] = {}
    for number, (value, sharding) in enumerate(zip(values, shardings, strict=True)):
        if isinstance(value, ShardedArray) and value.is_placed(client, sharding):
            handles[number] = value.data
        else:
            uploads[number] = sharding.shards(np.asarray(value))
    if len(uploads) == 1:
        [(number, shards)] = uploads.items()
        handles[number] = client.transfer_to_replicas(shards, device)
    elif uploads:
        together = client.transfer_to_replicas(list(zip(*uploads.values())), device)
        for number, member in zip(uploads, client.deconstruct_tuple(together)):
            handles[number] = member
    return handles


class ClusterFunction(CompiledFunction[OutputsT]):
    """A program that runs on every replica of a device handle, and keeps its constants there.

    Attributes:
        device: The handle that was given, or else the one that the options name.
    """

    def __init__(
        self,
        lowered: Lowered[OutputsT],
        client: ClientCore,
        options: CompileOptions | None = None,
        device: DeviceHandle | None = None,
    ) -> None:
        assert lowered.replicas == client.replicas
        super().__init__(lowered)
        self.client = client
        computation, callbacks = lowered.computation, lowered.callbacks
        self.executable = client.loader.compile(computation, None, options, callbacks=callbacks)
        default = client.cluster.handles[loaded_executable(self.executable).default_handle]
        self.device = device or default
        count = len(lowered.parameter_shardings) - len(lowered.constants)
        self._argument_shardings = lowered.parameter_shardings[:count]
        self._results = list(zip(lowered.result_shardings, lowered.result_shapes))
        self._constants: list[GlobalData] = []

    def reuse_for(self, lowered: Lowered[OutputsT]) -> Self:
        other = super().reuse_for(lowered)
        other._constants = []
        return other

    def call(self, arguments: Sequence[Array | ShardedArray]) -> list[Array]:
        return self.fetch(self.execute(self.place(arguments)))

    def run(
        self, arguments: Sequence[Array | ShardedArray], donate: Collection[int] = ()
    ) -> list[ShardedArray]:
        """Runs the program, and leaves its results on the workers.

        The arguments whose numbers are in `donate` are deleted, and their memory may be reused.
        """
        handles, options = self.place(arguments), None
        if donate:
            uses = Counter(map(id, handles))  # one passed twice is read while it is overwritten
            options = ExecutionOptions(donate=[n for n in donate if uses[id(handles[n])] == 1])
        result = self.execute(handles, options)
        for number in donate:
            if isinstance(argument := arguments[number], ShardedArray):
                argument.delete()
        return self.keep(result)

    # The stages of a call, for callers that reuse arguments or work while the program runs.

    def place(self, arguments: Sequence[Array | ShardedArray]) -> list[GlobalData]:
        """The handles that the executable takes: those of the arguments, and of the constants."""
        shardings = self._argument_shardings
        handles = _place(self.client, arguments, shardings, self.device)
        if constants := self.lowered.constants:
            # They are sent on the first call, and again if a worker was lost.
            if not self._constants or layout_of(self._constants[0]).epoch.failure:
                rest = self.lowered.parameter_shardings[len(shardings) :]
                self._constants = _place(self.client, constants, rest, self.device)
            handles += self._constants
        return handles

    def execute(
        self, handles: Sequence[GlobalData], options: ExecutionOptions | None = None
    ) -> GlobalData:
        """Runs the program on what `place` gave, and returns the tuple of its results."""
        return self.client.executor.execute(self.executable, handles, self.device, options)

    def start(
        self, handles: Sequence[GlobalData], seed: int, timeout: float | None = None
    ) -> Future[GlobalData]:
        """As `execute`, without waiting."""
        options = ExecutionOptions(seed=seed)
        instance = ComputationInstance(self.executable, handles, self.device, options)
        return self.client.executor.submit([instance], timeout, first_value)

    def keep(self, result: GlobalData) -> list[ShardedArray]:
        """The results of a run as arrays that stay on the workers."""
        client, owner = self.client, _TupleHandle(self.client, result)
        return [
            ShardedArray(client, (owner, number), sharding, shape)
            for number, (sharding, shape) in enumerate(self._results)
        ]

    def fetch(self, result: GlobalData) -> list[Array]:
        """The results of a run as global arrays on the host, in one transfer from each replica."""
        stacks = cast(tuple[Array, ...], self.client.transfer_from_replicas(result))
        return list(map(Sharding.join, self.lowered.result_shardings, stacks))
