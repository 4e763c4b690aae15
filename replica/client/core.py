"""`ClientCore`: the parts of a client, put together. The public `Client` wraps one."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from os import getpid
from typing import Any

from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.values import HostValue
from compiler.options import CompileOptions
from compiler.validation import check_index
from replica.client.buffers import transfers
from replica.client.buffers.compaction import TupleCompactor
from replica.client.buffers.global_data import GlobalData
from replica.client.devices.cluster import Cluster
from replica.client.handles import ComputationInstance, DeviceHandle, ExecutionOptions
from replica.client.running.arguments import own_data
from replica.client.running.executable import Executable, HostFunction, Loader
from replica.client.running.execution import Executor
from replica.client.running.preparation import prepare_all
from replica.protocol import packing
from replica.protocol.link import Link


class ClientCore:
    """A connection to a cluster, on which programs are compiled and run and data is kept.

    The layers below the public `Client` work with this. Its methods mean what the `Client`'s of
    the same names do.
    """

    def __init__(self, link: Link) -> None:
        self.cluster = cluster = Cluster(link)
        self.session = cluster.session
        self.replicas, self.threads = cluster.replicas, cluster.threads
        self.target = cluster.target.name
        self.loader = Loader(
            self.session, self.replicas, cluster.target, self.threads, cluster.capacity
        )
        self._executor = Executor(self.session, cluster.last_run)
        self._tuples = TupleCompactor()

    def compile(
        self,
        computation: Computation,
        argument_shapes: Sequence[Shape] | None = None,
        options: CompileOptions | None = None,
        *,
        callbacks: Sequence[HostFunction] = (),
    ) -> Executable:
        self.session.check_open()
        options = options or CompileOptions()
        if options.device_ordinal is not None:
            usable = len(self.cluster.handles) * self.replicas
            check_index("the device ordinal", options.device_ordinal, usable)
        return self.loader.compile(computation, argument_shapes, options, callbacks)

    def execute(
        self,
        program: Executable | Computation,
        arguments: Sequence[Any] = (),
        device: DeviceHandle | None = None,
        options: ExecutionOptions | None = None,
        timeout: float | None = None,
    ) -> GlobalData:
        session, cluster = self.session, self.cluster
        if (
            type(program) is Executable
            and options is None
            and type(arguments) in (list, tuple)
            and program._session is session
            and session.pid == getpid()
        ):
            target = cluster.logical[program._handle] if device is None else cluster.device(device)
            if result := self._executor.run_directly(target, program, arguments, timeout):
                return result
        instance = ComputationInstance(program, arguments, device, options)
        [run] = prepare_all(cluster, self.loader, [instance], timeout)
        return self._executor.run(run, timeout)

    def execute_async(
        self,
        program: Executable | Computation,
        arguments: Sequence[Any] = (),
        device: DeviceHandle | None = None,
        options: ExecutionOptions | None = None,
        timeout: float | None = None,
    ) -> Future[GlobalData]:
        return self.start_all([ComputationInstance(program, arguments, device, options)], timeout)

    def start_all(
        self, instances: Sequence[ComputationInstance], timeout: float | None
    ) -> Future[GlobalData]:
        """Starts instances together. The future gives the first result that is not `()`."""
        runs = prepare_all(self.cluster, self.loader, instances, timeout)
        return self._executor.submit(runs, timeout, _first_with_a_value)

    def execute_parallel(
        self, instances: Sequence[ComputationInstance], timeout: float | None = None
    ) -> list[GlobalData]:
        runs = prepare_all(self.cluster, self.loader, instances, timeout)
        return self._executor.submit(runs, timeout, list).result()

    def transfer_to_replicas(
        self, values: Sequence[object], device: DeviceHandle | None = None
    ) -> GlobalData:
        residence = self.cluster.device(device).attached()
        return transfers.upload(residence, transfers.replica_values(values, self.replicas))

    def transfer(
        self,
        data: GlobalData,
        replica: int | None = None,
        layout: Shape | Sequence[int] | None = None,
    ) -> HostValue:
        return transfers.download(own_data(self.session, data), replica, layout)

    def transfer_from_replicas(self, data: GlobalData) -> HostValue:
        return transfers.download_stacked(own_data(self.session, data))

    def deconstruct_tuple(self, data: GlobalData) -> list[GlobalData]:
        return self._tuples.members(own_data(self.session, data))


def _first_with_a_value(results: list[GlobalData]) -> GlobalData:
    return next((result for result in results if result.shape != packing.EMPTY), results[0])
