"""`ClientCore`: the parts of a client, put together. The public `Client` wraps one."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.options import CompileOptions
from compiler.validation import check_index
from replica.client.buffers.compaction import TupleCompactor
from replica.client.buffers.global_data import (
    GlobalData,
    download,
    download_stacked,
    upload,
)
from replica.client.buffers.host_values import replica_values
from replica.client.devices.cluster import Cluster
from replica.client.handles import DeviceHandle, ExecutionOptions
from replica.client.inspection.timeline import Timeline
from replica.client.running.arguments import own_data
from replica.client.running.executable import Executable, HostFunction, Loader, loaded_program
from replica.client.running.execution import Executor
from replica.client.running.preparation import ComputationInstance, prepare_all
from replica.protocol import packing
from replica.protocol.link import Link


class ClientCore:
    """A connection to a cluster, on which programs are compiled and run and data is kept.

    The layers below the public `Client` work with this. Its methods mean what the `Client`'s of
    the same names do.
    """

    def __init__(self, link: Link) -> None:
        self.timeline = Timeline(link)
        self.cluster = cluster = Cluster(link)
        self.session = cluster.session
        self.replicas, self.threads = cluster.replicas, cluster.threads
        self.target = cluster.target.name
        self.loader = Loader(cluster, self.timeline)
        self._executor = Executor(self.session, cluster.last_run)
        self._compactor = TupleCompactor(link.shares_memory)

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
        return Executable(self.loader.compile(computation, argument_shapes, options, callbacks))

    def execute(
        self,
        program: Executable | Computation,
        arguments: Sequence[Any] = (),
        device: DeviceHandle | None = None,
        options: ExecutionOptions | None = None,
        timeout: float | None = None,
    ) -> GlobalData:
        cluster = self.cluster
        if type(program) is Executable and options is None and type(arguments) in (list, tuple):
            loaded = loaded_program(program)  # it may need no preparing
            if loaded.loader is self.loader and self.session.failure is None:
                on = (
                    cluster.logical[loaded.default_handle]
                    if device is None
                    else cluster.device(device)
                )
                if result := self._executor.run_direct(on, loaded, arguments, timeout):
                    return result
        instance = ComputationInstance(program, arguments, device, options)
        [launch] = prepare_all(cluster, self.loader, [instance], timeout)
        return self._executor.run(launch, timeout)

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
        launches = prepare_all(self.cluster, self.loader, instances, timeout)
        return self._executor.submit(launches, timeout, _first_with_a_value)

    def execute_parallel(
        self, instances: Sequence[ComputationInstance], timeout: float | None = None
    ) -> list[GlobalData]:
        launches = prepare_all(self.cluster, self.loader, instances, timeout)
        return self._executor.submit(launches, timeout, list).result()

    def transfer_to_replicas(
        self, values: Sequence[object], device: DeviceHandle | None = None
    ) -> GlobalData:
        epoch = self.cluster.device(device).await_workers()
        return upload(epoch, replica_values(values, self.replicas))

    def transfer(
        self,
        data: GlobalData,
        replica: int | None = None,
        layout: Shape | Sequence[int] | None = None,
    ) -> Any:
        return download(own_data(self.session, data), replica, layout)

    def transfer_from_replicas(self, data: GlobalData) -> Any:
        return download_stacked(own_data(self.session, data))

    def deconstruct_tuple(self, data: GlobalData) -> list[GlobalData]:
        return self._compactor.deconstruct(own_data(self.session, data))


def _first_with_a_value(results: list[GlobalData]) -> GlobalData:
    return next((result for result in results if result.shape != packing.EMPTY), results[0])
