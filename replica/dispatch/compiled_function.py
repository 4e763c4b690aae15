"""`CompiledFunction`: a `Lowered` compiled for the calling process or for a cluster."""

from __future__ import annotations

import abc
import copy
from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Generic, Self, cast

from compiler.hlo.types import Array
from compiler.spmd.sharding import Sharding
from replica.client.handles import DeviceHandle, ExecutionOptions
from replica.dispatch.in_process import compile_in_process
from replica.dispatch.lowered import Lowered, OutputsT
from replica.dispatch.sharded_array import ShardedArray, TupleHandle, place

if TYPE_CHECKING:  # a program that runs in process does not load the client
    from concurrent.futures import Future

    from compiler.options import CompileOptions
    from replica.client.buffers.global_data import GlobalData
    from replica.client.core import ClientCore


class CompiledFunction(abc.ABC, Generic[OutputsT]):
    """A compiled program from global arrays to global arrays, which supplies its own constants.

    The front end has checked the arguments' shapes and types, since they are its cache key.
    """

    def __init__(self, lowered: Lowered[OutputsT]) -> None:
        self.lowered = lowered

    @abc.abstractmethod
    def call(self, arguments: Sequence[Array]) -> list[Array]:
        """Runs the program, and gives its results on the host."""

    def reuse_for(self, lowered: Lowered[OutputsT]) -> Self:
        """The same code for a lowering that differs only in its constants and `outputs`."""
        other = copy.copy(self)
        other.lowered = lowered
        return other


def compile_lowered(
    lowered: Lowered[OutputsT], client: ClientCore | None = None
) -> CompiledFunction[OutputsT]:
    """Compiles for the replicas of a client, or with none for the calling process."""
    return InProcessFunction(lowered) if client is None else ClusterFunction(lowered, client)


class InProcessFunction(CompiledFunction[OutputsT]):
    """A program for one replica that runs in the calling process."""

    def __init__(self, lowered: Lowered[OutputsT]) -> None:
        assert lowered.replicas == 1
        super().__init__(lowered)
        self._run = compile_in_process(lowered.computation, lowered.callbacks)

    def call(self, arguments: Sequence[Array]) -> list[Array]:
        constants = self.lowered.constants
        return self._run([*arguments, *constants] if constants else arguments)


class ClusterFunction(CompiledFunction[OutputsT]):
    """A program that runs on every replica of a device handle, and keeps its constants there."""

    def __init__(
        self,
        lowered: Lowered[OutputsT],
        client: ClientCore,
        options: CompileOptions | None = None,
        device: DeviceHandle | None = None,
    ) -> None:
        assert lowered.replicas == client.replicas
        super().__init__(lowered)
        self.client, self._device = client, device
        self.executable = client.compile(
            lowered.computation, None, options, callbacks=lowered.callbacks
        )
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
        handles = place(self.client, arguments, shardings, self._device)
        if constants := self.lowered.constants:
            if not self._constants or self.client.is_lost(self._constants[0]):
                rest = self.lowered.parameter_shardings[len(shardings) :]
                self._constants = place(self.client, constants, rest, self._device)
            handles += self._constants
        return handles

    def execute(
        self, handles: Sequence[GlobalData], options: ExecutionOptions | None = None
    ) -> GlobalData:
        """Runs the program on what `place` gave, and returns the tuple of its results."""
        return self.client.execute(self.executable, handles, self._device, options)

    def start(
        self, handles: Sequence[GlobalData], seed: int, timeout: float | None = None
    ) -> Future[GlobalData]:
        """As `execute`, without waiting."""
        options = ExecutionOptions(seed=seed)
        return self.client.execute_async(self.executable, handles, self._device, options, timeout)

    def keep(self, result: GlobalData) -> list[ShardedArray]:
        """The results of a run as arrays that stay on the workers."""
        owner = TupleHandle(self.client, result)
        return [ShardedArray(owner, n, *described) for n, described in enumerate(self._results)]

    def fetch(self, result: GlobalData) -> list[Array]:
        """The results of a run as global arrays on the host, in one transfer from each replica."""
        stacks = cast(tuple[Array, ...], self.client.transfer_from_replicas(result))
        return list(map(Sharding.join, self.lowered.result_shardings, stacks))
