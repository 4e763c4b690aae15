"""Prepares what a user asks to run: checks it, compiles it, and puts its arguments in place."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation
from compiler.options import CompileOptions
from compiler.validation import check_index
from replica.client.buffers.global_data import GlobalData
from replica.client.devices.cluster import Cluster
from replica.client.devices.logical_device import ValueLayout
from replica.client.handles import DeviceHandle, ExecutionOptions
from replica.client.running.arguments import (
    argument_shape,
    check_arguments,
    computation_of,
    expect,
    place_arguments,
)
from replica.client.running.executable import (
    Executable,
    LaunchSignature,
    LoadedProgram,
    Loader,
    loaded_program,
)
from replica.protocol.packing import EMPTY

_DEFAULT_OPTIONS = ExecutionOptions()
_SEED_MASK = (1 << 64) - 1


@dataclass(frozen=True)
class ComputationInstance:
    """One of the programs that `Client.execute_parallel` starts together.

    Attributes:
        program: An executable, or a computation to compile.
        arguments: A handle or a NumPy value for each parameter.
        device: The device handle to run on. Each instance needs its own.
        options: As for `Client.execute`.
    """

    program: Executable | Computation
    arguments: Sequence[Any] = ()
    device: DeviceHandle | None = None
    options: ExecutionOptions | None = None


Runnable: TypeAlias = Executable | Computation | Sequence[ComputationInstance]


class PreparedLaunch(NamedTuple):
    """A launch that is ready to start, with its arguments on the device and in the right layout."""

    program: LoadedProgram
    signature: LaunchSignature
    arguments: Sequence[GlobalData]
    seed: int
    result_layout: ValueLayout  # has `()` on the replicas that do not keep the result
    donated: Sequence[GlobalData] = ()
    elapsed: float = 0.0  # the seconds of its timeout that are already spent


def as_instances(
    program: Any,
    arguments: Sequence[Any],
    device: DeviceHandle | None,
    options: ExecutionOptions | None,
    instances: Sequence[ComputationInstance] | None,
) -> Sequence[ComputationInstance]:
    """Turns the arguments of either form of `Client.execute` into instances."""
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
    """Prepares instances that are to start together."""
    if not isinstance(instances, list | tuple) or not instances:
        raise InvalidArgumentError(
            f"expected a list of one or more ComputationInstance, got {reprlib.repr(instances)}"
        )
    checked = [expect(ComputationInstance, "an instance", instance) for instance in instances]
    launches: list[PreparedLaunch] = []
    for instance in checked:
        left = timeout and max(0.0, timeout - sum(launch.elapsed for launch in launches))
        launches.append(_prepare(cluster, loader, instance, left))
    handles = [launch.signature.epoch.device.handle for launch in launches]
    for number, handle in enumerate(handles):
        if (first := handles.index(handle)) != number:
            raise InvalidArgumentError(
                f"instances {first} and {number} are both on device handle {handle}; "
                "each needs a device of its own from get_device_handles"
            )
    for handle, launch in zip(handles, launches):
        if launch.program.queue_uses:
            cluster.stale_queues.admit_run(handle, launch.program.queue_uses)
    return launches


def _prepare(
    cluster: Cluster, loader: Loader, instance: ComputationInstance, timeout: float | None
) -> PreparedLaunch:
    session, device = cluster.session, cluster.device(instance.device)
    options = _DEFAULT_OPTIONS if instance.options is None else instance.options
    expect(ExecutionOptions, "options", options)
    arguments = check_arguments(session, computation_of(instance.program), instance.arguments)
    program = _load(loader, instance.program, arguments, options)
    if instance.device is None:
        device = cluster.logical[program.default_handle]
    loader.refuse_reentry(device)
    elapsed = 0.0
    if (epoch := device.epoch) is None:
        began = session.link.now()
        epoch, elapsed = device.await_workers(timeout), session.link.now() - began
    given = [
        arguments[check_index("an argument to donate", n, len(arguments))] for n in options.donate
    ]
    donated = [argument for argument in given if isinstance(argument, GlobalData)]
    signature = program.signature(epoch)
    layout = signature.result if options.keep is None else _keep_on(signature.result, options.keep)
    placed = place_arguments(signature, arguments)
    seed = next(session.seeds) if options.seed is None else int(options.seed) & _SEED_MASK
    return PreparedLaunch(program, signature, placed, seed, layout, donated, elapsed)


def _load(
    loader: Loader,
    program: Executable | Computation,
    arguments: Sequence[Any],
    options: ExecutionOptions,
) -> LoadedProgram:
    if isinstance(program, Computation):
        shapes = [argument_shape(argument) for argument in arguments]
        return loader.compile(program, shapes, CompileOptions(result_layout=options.result_layout))
    if (loaded := loaded_program(program)).loader is not loader:
        raise InvalidArgumentError(f"{program} belongs to another client")
    if options.result_layout is None:
        return loaded
    return loaded.with_result_layout(options.result_layout)


def _keep_on(layout: ValueLayout, replicas: Collection[int]) -> ValueLayout:
    kept = {check_index("a replica to keep", r, len(layout.shapes)) for r in replicas}
    shapes = tuple(shape if r in kept else EMPTY for r, shape in enumerate(layout.shapes))
    return layout.epoch.layout(shapes)
