"""`ShardedArray` and `ClusterFunction`: arrays that stay on the workers, and calls on them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from compiler.errors import FailedPreconditionError, InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.options import CompileOptions
from compiler.runtime.loader import aligned_array
from compiler.runtime.program import Program
from compiler.spmd.sharding import Sharding
from replica.client.buffers.constants import ResidentConstant
from replica.client.buffers.global_data import GlobalData, download_into, into_arrays, split_tuple
from replica.client.core import ClientCore
from replica.client.devices.allocator import Block
from replica.client.devices.cluster import DeviceHandle
from replica.client.devices.logical_device import DeviceEpoch
from replica.client.running.executable import loaded_executable
from replica.client.running.execution import first_value
from replica.client.running.preparation import ComputationInstance, ExecutionOptions
from replica.dispatch.compiled_function import CompiledFunction, Lowered, OutputsT
from replica.protocol.packing import packing_of


class ShardedArray(NDArrayOperatorsMixin):
    """A global array, of which each of some replicas of a cluster holds a shard.

    `np.asarray` copies it to the host. A `client.pmap` of the same client, with the same axis,
    takes it as it lies.

    Attributes:
        shape: The dimensions of the whole array.
        dtype: The type of its elements.
    """

    __slots__ = ("_data", "_type", "client", "members", "sharding")

    def __init__(
        self,
        client: ClientCore,
        data: GlobalData,
        sharding: Sharding,
        type: Shape,
        members: tuple[int, ...],
    ) -> None:
        """`members` has the client's replica for each of the sharding's."""
        self.client, self.sharding, self._type, self.members = client, sharding, type, members
        self._data: GlobalData | None = data

    @property
    def shape(self) -> tuple[int, ...]:
        return self._type.dims

    @property
    def ndim(self) -> int:
        return self._type.rank

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._type.dtype

    @property
    def data(self) -> GlobalData:
        """The handle of the shards."""
        if self._data is None:
            raise FailedPreconditionError(
                f"this {self._type} array was donated or deleted: use the call's result"
            )
        return self._data

    @property
    def is_deleted(self) -> bool:
        return self._data is None

    def is_placed(
        self, client: ClientCore, sharding: Sharding, members: tuple[int, ...] | None = None
    ) -> bool:
        """Whether it lies with that sharding on those replicas of that client, by default all."""
        return (
            client is self.client
            and (sharding is self.sharding or sharding == self.sharding)
            and self.members == (members or client.cluster.everybody)
        )

    def delete(self) -> None:
        """Drops the handle, which frees the shards."""
        self._data = None

    def replace_with(self, other: ShardedArray) -> None:
        """Takes on the contents of an array of the same shape, as an assignment does."""
        self._data, self.sharding, self.members = other.data, other.sharding, other.members

    def __getitem__(self, index: Any) -> Any:
        return self.fetch()[index]

    def __len__(self) -> int:
        return len(np.broadcast_to(0, self.shape))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetch())

    def __bool__(self) -> bool:
        return bool(self.fetch())

    def fetch(self) -> Array:
        """Copies the whole array to the host."""
        return _fetch([self.data], [self.sharding], [self._type], self.members)[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a ShardedArray lies on the workers, so reading it makes a copy")
        return np.asarray(self.fetch(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        targets = [*options.get("out", ()), *inputs[: method == "at"]]
        if any(isinstance(x, ShardedArray) for x in targets):
            raise InvalidArgumentError(
                "a ShardedArray lies on the workers, so only a pmap can write into it; write "
                "x = x + y for x += y"
            )
        arrays = (x.fetch() if isinstance(x, ShardedArray) else x for x in inputs)
        on_host = {k: x.fetch() if isinstance(x, ShardedArray) else x for k, x in options.items()}
        return getattr(ufunc, method)(*arrays, **on_host)

    def __repr__(self) -> str:
        return f"<ShardedArray {self._type}{', deleted' if self.is_deleted else ''}>"


def _fetch(
    handles: Sequence[GlobalData],
    shardings: Sequence[Sharding],
    shapes: Sequence[Shape],
    members: Sequence[int],
) -> list[Array]:
    """Copies one copy of each shard straight to its place in a new array of the global shape."""
    arrays = [aligned_array(shape.dims, shape.dtype) for shape in shapes]
    shards = list(map(Sharding.shards, shardings, arrays))
    first_copies = [set(sharding.groups[0]) for sharding in shardings]
    downloads = []
    for index, replica in enumerate(members):
        read = [n for n, holders in enumerate(first_copies) if index in holders]
        downloads.append(([handles[n] for n in read], replica, [[shards[n][index]] for n in read]))
    download_into(downloads)
    return arrays


def _place(
    client: ClientCore,
    values: Sequence[Array | ShardedArray],
    shardings: Sequence[Sharding],
    device: DeviceHandle | None,
    members: tuple[int, ...],
) -> list[GlobalData]:
    """The handles of global arrays, which are uploaded unless they already lie as asked.

    A `ShardedArray` of another client or sharding goes by way of the host.
    """
    handles: list[Any] = list(values)
    uploads: dict[int, list[Array]] = {}
    for number, (value, sharding) in enumerate(zip(values, shardings, strict=True)):
        if isinstance(value, ShardedArray) and value.is_placed(client, sharding, members):
            handles[number] = value.data
        else:
            uploads[number] = sharding.shards(np.asarray(value))
    if uploads:
        for number, data in zip(uploads, client.put_shards(members, [*uploads.values()], device)):
            handles[number] = data
    return handles


class _Constants(NamedTuple):
    """A function's constants on the workers of one epoch."""

    epoch: DeviceEpoch
    owners: list[ResidentConstant]
    handles: list[GlobalData]


class ClusterFunction(CompiledFunction[OutputsT]):
    """A program that runs on replicas of a device handle, and keeps its constants there.

    Attributes:
        device: The handle that was given, or else the one that the options name.
        members: The client's replica that runs each of the program's; by default all, in order.
    """

    def __init__(
        self,
        lowered: Lowered[OutputsT],
        client: ClientCore,
        options: CompileOptions | None = None,
        device: DeviceHandle | None = None,
        members: Sequence[int] | None = None,
        program: Program | None = None,
    ) -> None:
        """It is compiled here, unless its `program` for the cluster is given."""
        super().__init__(lowered)
        self.client, self.members = client, client.cluster.check_members(members)
        if lowered.replicas != len(self.members):
            raise InvalidArgumentError(
                f"{lowered.computation.name} is for {lowered.replicas} replica(s), "
                f"but is to run on {len(self.members)}"
            )
        self.executable = client.loader.compile(
            lowered.computation,
            None,
            options,
            lowered.callbacks,
            members=self.members,
            splits_result=True,
            code=program,
        )
        self._program = loaded_executable(self.executable)
        self.device = device or client.cluster.handles[self._program.default_handle]
        count = len(lowered.parameter_shardings) - len(lowered.constants)
        self._argument_shardings = lowered.parameter_shardings[:count]
        self._constants: _Constants | None = None

    def reuse_for(self, lowered: Lowered[OutputsT]) -> Self:
        other = super().reuse_for(lowered)
        other._constants = None
        return other

    def call(self, arguments: Sequence[Array | ShardedArray]) -> list[Array]:
        return self.fetch(self.execute(self.place(arguments)))

    def run(
        self, arguments: Sequence[Array | ShardedArray], donate: Collection[int] = ()
    ) -> list[ShardedArray]:
        """Runs the program, and leaves its results on the workers.

        The arguments whose numbers are in `donate` are deleted, and their memory may be reused.
        """
        handles = _place(
            self.client, arguments, self._argument_shardings, self.device, self.members
        )
        try:
            return self._as_arrays(self.run_shards(handles, donate))
        finally:
            for number in donate:
                argument = arguments[number]
                if isinstance(argument, ShardedArray) and handles[number].freed:
                    argument.delete()

    def run_shards(
        self, handles: Sequence[GlobalData], donate: Collection[int] = ()
    ) -> list[GlobalData]:
        """Runs the program on a handle for each argument, and returns one for each result.

        Args:
            donate: The numbers of the arguments whose handles the run frees, even if it fails. It
                reuses their memory unless something else refers to that.
        """
        if self.lowered.constants:
            handles = [*handles, *self._constant_handles()]
        execute = self.client.executor.execute_handles
        return into_arrays(execute(self.executable, handles, self.device, donate))

    # For a caller that keeps track of blocks itself, and so needs no handles.

    def allocate_results(self, numbers: Sequence[int]) -> list[Block]:
        """A block for each of the results with these numbers."""
        device = self.client.cluster.device(self.device)
        sizes, share = self._result_sizes, device.memory.share(len(self.members))
        return device.allocator.allocate_all([sizes[number] for number in numbers], share)

    @functools.cached_property
    def _result_sizes(self) -> list[int]:
        return packing_of(self._program.code.result).sizes

    def run_into(
        self,
        epoch: DeviceEpoch,
        arguments: bytes,
        results: bytes,
        find_blocks: Callable[[], list[Block]],
    ) -> Future[Any] | None:
        """As `Executor.execute_into`, with the constants left out of the arguments."""
        constants = self._constant_handles() if self.lowered.constants else ()
        execute = self.client.executor.execute_into
        return execute(self._program, epoch, arguments, constants, results, find_blocks)

    # The stages of a call, for callers that reuse arguments or work while the program runs.

    def place(self, arguments: Sequence[Array | ShardedArray]) -> list[GlobalData]:
        """The handles that the executable takes: those of the arguments, and of the constants."""
        handles = _place(
            self.client, arguments, self._argument_shardings, self.device, self.members
        )
        return handles + self._constant_handles() if self.lowered.constants else handles

    def _constant_handles(self) -> list[GlobalData]:
        """The constants are sent on the first call, and again if a worker was lost."""
        if self._constants is None or self._constants.epoch.failure:
            epoch = self.client.cluster.device(self.device).await_workers()
            shardings = self.lowered.parameter_shardings[len(self._argument_shardings) :]
            placed = self.client.constants.place(
                epoch, self.members, self.lowered.constants, shardings
            )
            self._constants = _Constants(epoch, *placed)
        return self._constants.handles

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
        """The results of a run as arrays that stay on the workers. It frees `result`."""
        return self._as_arrays(into_arrays(result))

    def _as_arrays(self, handles: Sequence[GlobalData]) -> list[ShardedArray]:
        client, members = self.client, self.members
        return [
            ShardedArray(client, data, sharding, shape, members)
            for data, (sharding, shape) in zip(handles, self._results)
        ]

    @functools.cached_property
    def _results(self) -> list[tuple[Sharding, Shape]]:
        return list(zip(self.lowered.result_shardings, self.lowered.result_shapes))

    def fetch(self, result: GlobalData) -> list[Array]:
        """The results of a run as global arrays on the host, in one transfer from each replica."""
        shardings = self.lowered.result_shardings
        if self._is_stacked:  # which is quicker for small arrays
            return list(self.client.transfer_from_replicas(result, self.members))
        return _fetch(split_tuple(result), shardings, self.lowered.result_shapes, self.members)

    @functools.cached_property
    def _is_stacked(self) -> bool:
        return all(sharding.stacked_axis == 0 for sharding in self.lowered.result_shardings)
