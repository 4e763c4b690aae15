"""`ClusterFunction`: runs programs on the workers, placing arguments and joining results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from typing import Self, cast

from compiler.hlo.types import Array
from compiler.options import CompileOptions
from compiler.spmd.sharding import Sharding
from replica.client.buffers.global_data import GlobalData, layout_of
from replica.client.core import ClientCore
from replica.client.handles import DeviceHandle, ExecutionOptions
from replica.client.running.executable import loaded_program
from replica.dispatch.compiled_function import CompiledFunction, Lowered, OutputsT
from replica.dispatch.sharded_array import ShardedArray, TupleHandle, place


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
        self.executable = client.compile(
            lowered.computation, None, options, callbacks=lowered.callbacks
        )
        default = client.cluster.handles[loaded_program(self.executable).default_handle]
        self.device = device or default
        self._other_device = None if self.device == default else device  # None saves a check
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
        handles = place(self.client, arguments, shardings, self.device)
        if constants := self.lowered.constants:
            # They are sent on the first call, and again if a worker was lost.
            if not self._constants or layout_of(self._constants[0]).epoch.failure:
                rest = self.lowered.parameter_shardings[len(shardings) :]
                self._constants = place(self.client, constants, rest, self.device)
            handles += self._constants
        return handles

    def execute(
        self, handles: Sequence[GlobalData], options: ExecutionOptions | None = None
    ) -> GlobalData:
        """Runs the program on what `place` gave, and returns the tuple of its results."""
        return self.client.execute(self.executable, handles, self._other_device, options)

    def start(
        self, handles: Sequence[GlobalData], seed: int, timeout: float | None = None
    ) -> Future[GlobalData]:
        """As `execute`, without waiting."""
        options = ExecutionOptions(seed=seed)
        return self.client.execute_async(
            self.executable, handles, self._other_device, options, timeout
        )

    def keep(self, result: GlobalData) -> list[ShardedArray]:
        """The results of a run as arrays that stay on the workers."""
        client, owner = self.client, TupleHandle(self.client, result)
        return [
            ShardedArray(client, (owner, number), sharding, shape)
            for number, (sharding, shape) in enumerate(self._results)
        ]

    def fetch(self, result: GlobalData) -> list[Array]:
        """The results of a run as global arrays on the host, in one transfer from each replica."""
        stacks = cast(tuple[Array, ...], self.client.transfer_from_replicas(result))
        return list(map(Sharding.join, self.lowered.result_shardings, stacks))
