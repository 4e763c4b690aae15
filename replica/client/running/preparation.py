"""Turns what a user asks to run into launches: code loaded, arguments placed, room set aside."""

from __future__ import annotations

import reprlib
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from compiler.errors import FailedPreconditionError, InvalidArgumentError
from compiler.hlo.instruction import Computation
from compiler.hlo.values import HostValue
from compiler.options import CompileOptions
from compiler.validation import check_index
from replica.client.buffers.global_data import GlobalData, ValueLayout, form_of
from replica.client.buffers.transfers import download
from replica.client.devices.cluster import Cluster
from replica.client.devices.logical_device import Block, DeviceEpoch, LogicalDevice
from replica.client.handles import ComputationInstance, DeviceHandle, ExecutionOptions
from replica.client.running.arguments import (
    argument_shape,
    checked_arguments,
    computation_of,
    expect,
    placed_arguments,
)
from replica.client.running.executable import Executable, Loader
from replica.client.running.pending_launch import zeroed_counters
from replica.protocol.messages import Launch
from replica.protocol.packing import EMPTY

Runnable: TypeAlias = Executable | Computation | Sequence[ComputationInstance]

_DEFAULT_OPTIONS = ExecutionOptions()
_SEED_MASK = (1 << 64) - 1


@dataclass
class PreparedLaunch:
    """A launch, and all that must stay alive until it ends."""

    executable: Executable
    residence: DeviceEpoch
    launch: Launch
    result: GlobalData
    blocks: list[Block | None]
    arguments: Sequence[GlobalData] = ()  # as they lie on the device
    donated: Sequence[GlobalData] = ()
    recorded_arguments: Sequence[Sequence[HostValue]] = ()  # by replica
    elapsed: float = 0.0  # of its timeout

    def donate(self) -> None:
        """From here on only the run holds their memory."""
        for data in self.donated:
            if not data.freed:
                data._free("donated to a run")


def as_instances(
    program: Any,
    arguments: Sequence[Any],
    device: DeviceHandle | None,
    options: ExecutionOptions | None,
    instances: Sequence[ComputationInstance] | None,
) -> Sequence[ComputationInstance]:
    """What either form of `execute` asks for."""
    if instances is None:
        if not isinstance(program, list | tuple):
            return [ComputationInstance(program, arguments, device, options)]
        program, instances = None, program
    has_arguments = not isinstance(arguments, list | tuple) or len(arguments) > 0
    if has_arguments or any(given is not None for given in (program, device, options)):
        raise InvalidArgumentError(
            "each instance has its own program, arguments, device and options; pass no others"
        )
    return instances


def prepare_all(
    cluster: Cluster,
    loader: Loader,
    instances: Sequence[ComputationInstance],
    timeout: float | None,
) -> list[PreparedLaunch]:
    if not isinstance(instances, list | tuple) or not instances:
        raise InvalidArgumentError(
            f"expected a list of one or more ComputationInstance, got {reprlib.repr(instances)}"
        )
    checked = [expect(ComputationInstance, "an instance", instance) for instance in instances]
    runs: list[PreparedLaunch] = []
    for instance in checked:
        left = timeout and max(0.0, timeout - sum(run.elapsed for run in runs))
        runs.append(_prepare(cluster, loader, instance, left))
    handles = [run.launch.handle for run in runs]
    for number, handle in enumerate(handles):
        if (first := handles.index(handle)) != number:
            raise InvalidArgumentError(
                f"instances {first} and {number} are both on device handle {handle}; "
                "each needs a device of its own from get_device_handles"
            )
    for run in runs:
        if run.executable._queues:
            cluster.leftovers.admit_run(run.residence.device, run.executable._queues)
    return runs


def _prepare(
    cluster: Cluster, loader: Loader, instance: ComputationInstance, timeout: float | None
) -> PreparedLaunch:
    program, options = instance.program, instance.options
    options = expect(ExecutionOptions, "options", _DEFAULT_OPTIONS if options is None else options)
    device = cluster.device(instance.device)
    arguments = checked_arguments(cluster.session, computation_of(program), instance.arguments)
    if isinstance(program, Computation):
        shapes = [argument_shape(argument) for argument in arguments]
        program = loader.compile(
            program, shapes, CompileOptions(result_layout=options.result_layout), ()
        )
    elif program._session is not cluster.session:
        raise InvalidArgumentError(f"{program} belongs to another client")
    elif options.result_layout is not None:
        program = loader.with_result_layout(program, options.result_layout)
    if instance.device is None:
        device = cluster.logical[program._handle]
    refuse_reentry(device)
    if residence := device.residence:
        return _placed(residence, program, arguments, options)
    began = device.session.link.now()
    run = _placed(device.attached(timeout), program, arguments, options)
    run.elapsed = device.session.link.now() - began
    return run


def _placed(
    residence: DeviceEpoch,
    executable: Executable,
    arguments: Sequence[GlobalData | HostValue],
    options: ExecutionOptions,
) -> PreparedLaunch:
    device, replicas = residence.device, range(len(residence.workers))
    numbers = [check_index("an argument to donate", n, len(arguments)) for n in options.donate]
    signature = executable._signature(residence)
    whole = signature.result
    kept = whole if options.keep is None else _kept_on(whole, options.keep)
    placed = placed_arguments(residence, executable, arguments)
    result, counters = device.allocate(whole.nbytes), zeroed_counters(residence, executable)
    places = [data._place() for data in placed]
    launch = Launch(
        device.handle,
        residence.epoch,
        0,  # numbered as it is sent
        executable._slot,
        next(device.session.seeds) if options.seed is None else int(options.seed) & _SEED_MASK,
        result.offset,
        b"".join([place.words for place in places]),
        counters.offset if counters else None,
        signature.events,
    )
    blocks = [result, counters, *(place.block for place in places)]
    donated = [arguments[n] for n in numbers if isinstance(arguments[n], GlobalData)]
    run = PreparedLaunch(
        executable, residence, launch, GlobalData(kept, result), blocks, placed, donated
    )
    if executable.options.snapshot:
        run.recorded_arguments = [[download(data, r) for data in placed] for r in replicas]
    return run


def _kept_on(form: ValueLayout, replicas: Collection[int]) -> ValueLayout:
    kept = {check_index("a replica to keep", r, len(form.shapes)) for r in replicas}
    shapes = tuple(shape if r in kept else EMPTY for r, shape in enumerate(form.shapes))
    return form_of(form.residence, shapes)


def refuse_reentry(device: LogicalDevice) -> None:
    thread, ordinal = device.session.called_back or (None, -1)
    if thread == threading.get_ident() and ordinal in device.ordinals:
        raise FailedPreconditionError(
            f"a callback cannot start a run on device handle {device.handle}, "
            "whose program is waiting for that callback"
        )
