"""The public `Client`: checks and documents what a user can ask of a cluster."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from os import PathLike
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, Self, TypeAlias, TypeVar

from compiler.errors import InvalidArgumentError
from compiler.hlo.channel import ChannelHandle, ChannelKind
from compiler.hlo.instruction import Computation, Instruction, computation_cost
from compiler.hlo.shape import ProgramShape, Shape
from compiler.hlo.values import flatten, shape_of, unflatten
from compiler.options import CompileOptions
from compiler.validation import check_count, check_index
from placer.assignment import assign_devices
from replica.client.buffers import global_data
from replica.client.buffers.global_data import GlobalData
from replica.client.buffers.host_values import exact_host_value
from replica.client.core import ClientCore
from replica.client.devices.cluster import ClusterStatus, Device, DeviceHandle
from replica.client.inspection.profile import ComputationStats, ExecutionProfile, describe_run
from replica.client.inspection.snapshot import Snapshot, load_snapshot
from replica.client.replay import Replayer
from replica.client.running.executable import Executable, HostFunction, computation_of
from replica.client.running.execution import first_value
from replica.client.running.host_queues import HostQueue
from replica.client.running.preparation import ComputationInstance, ExecutionOptions, expect
from replica.coordinator.settings import checked_timeout
from replica.protocol import packing
from replica.protocol.link import Link

if TYPE_CHECKING:
    from replica.data.dataset import Dataset
    from replica.training.step_loop import StepFunction

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Runnable: TypeAlias = Executable | Computation | Sequence[ComputationInstance]

_PROGRAMS = (Executable, Computation)


class Client:
    """Runs computations on every replica of a cluster. Any number of threads may share it.

    `local_cluster`, `connect`, `ray_cluster` and `simulated_cluster` make one. In every method,
    `device` is a handle from `get_device_handles`, by default the first, and `replica` is a number
    within it. `timeout` is in seconds, by default unlimited, and raises `DeadlineExceededError`.

    Attributes:
        replicas: How many copies of each program run together.
        threads: How many threads each replica has.
        target: The CPU level that all code is generated for, such as "x86-64-v3".
    """

    def __init__(self, link: Link) -> None:
        self._core = core = ClientCore(link)
        self._cluster, self._session, self._executor = core.cluster, core.session, core.executor
        self.replicas, self.threads, self.target = core.replicas, core.threads, core.target
        self._channel_numbers = itertools.count(1)
        self._replayer = Replayer(core)

    def close(self) -> None:
        """Ends all runs and frees everything. Calls that are waiting raise an error."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Client of {self.replicas} replica(s){', closed' if self.closed else ''}>"

    def __reduce__(self) -> NoReturn:
        raise InvalidArgumentError(f"{self} cannot be copied or pickled; start another")

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return self._session.closed

    # Devices.

    @property
    def devices(self) -> tuple[Device, ...]:
        """Every physical device. If a worker is being replaced, this waits for the new one."""
        return self._cluster.devices()

    def get_device_handles(self, n: int) -> list[DeviceHandle]:
        """The first `n` logical devices, each of `replicas` physical ones."""
        self._session.check_open()
        assign_devices(self.replicas, check_count("the device handle count", n), self._cluster.size)
        return self._cluster.handles[:n]

    def replica_number_to_device_ordinal(self, r: int, device: DeviceHandle | None = None) -> int:
        """The physical device on which replica `r` of a device handle runs."""
        return self._cluster.device(device).ordinals[check_index("replica", r, self.replicas)]

    def reset_device(self, device: DeviceHandle | None = None) -> None:
        """Cancels runs, empties and reopens the queues, and ends the calls that wait on them.

        With no handle, it resets every device. Data and executables stay.
        """
        self._cluster.reset(device)

    def status(self) -> ClusterStatus:
        """Asks what each device is doing now. It works at any time, from any thread."""
        return self._cluster.status()

    # Running.

    def compile(
        self,
        computation: Computation,
        argument_shapes: Sequence[Shape] | None = None,
        options: CompileOptions | None = None,
        *,
        callbacks: Sequence[HostFunction] = (),
    ) -> Executable:
        """Compiles a computation, and loads the code on every worker.

        Args:
            computation: From `Builder.build` or `parse_hlo`.
            argument_shapes: Checked against the parameters. Their layouts are honoured.
            options: Such as a result layout, profiling or dumps.
            callbacks: The Python functions that the program calls, by index. They take and return
                NumPy arrays, and run in this process.
        """
        self._session.check_open()
        expect(Computation, "the computation", computation)
        if options is not None:
            expect(CompileOptions, "options", options)
        if argument_shapes is not None and not _is_list_of(Shape, argument_shapes):
            raise InvalidArgumentError(
                "argument_shapes must be a list or tuple with a Shape for each parameter, "
                f"got {reprlib.repr(argument_shapes)}"
            )
        if not _is_list_of(Callable, callbacks):
            raise InvalidArgumentError(
                f"callbacks must be a list of functions, got {reprlib.repr(callbacks)}"
            )
        return self._core.loader.compile(computation, argument_shapes, options, callbacks)

    def execute(
        self,
        program: Runnable | None = None,
        arguments: Sequence[Any] = (),
        *,
        device: DeviceHandle | None = None,
        options: ExecutionOptions | None = None,
        timeout: float | None = None,
        instances: Sequence[ComputationInstance] | None = None,
    ) -> GlobalData:
        """Runs a program on every replica, waits for it, and returns a handle to its result.

        Args:
            program: An executable, or a computation, which is compiled for this call.
            arguments: For each parameter, a handle, or a NumPy value to copy to every replica.
            options: Such as a seed, or the arguments to donate.
            instances: Several programs to start together, given here or as `program`. The result
                is the first that is not an empty tuple, or the first if all are.
        """
        if timeout is not None:
            timeout = checked_timeout(timeout)
        if instances is None and isinstance(program, _PROGRAMS):
            return self._executor.execute(program, arguments, device, options, timeout)
        instances = _as_instances(program, arguments, device, options, instances)
        return self._executor.submit(instances, timeout, first_value).result()

    def execute_async(
        self,
        program: Runnable | None = None,
        arguments: Sequence[Any] = (),
        *,
        device: DeviceHandle | None = None,
        options: ExecutionOptions | None = None,
        timeout: float | None = None,
        instances: Sequence[ComputationInstance] | None = None,
    ) -> Future[GlobalData]:
        """As `execute`, but returns a future at once. Its `cancel` also stops a running program."""
        timeout = checked_timeout(timeout)
        instances = _as_instances(program, arguments, device, options, instances)
        return self._executor.submit(instances, timeout, first_value)

    def execute_and_transfer(
        self,
        program: Runnable | None = None,
        arguments: Sequence[Any] = (),
        *,
        device: DeviceHandle | None = None,
        options: ExecutionOptions | None = None,
        timeout: float | None = None,
        instances: Sequence[ComputationInstance] | None = None,
    ) -> Any:
        """As `execute`, but returns the result as NumPy, as `transfer` does."""
        result = self.execute(
            program, arguments, device=device, options=options, timeout=timeout, instances=instances
        )
        return self.transfer(result)

    def execute_parallel(
        self, instances: Sequence[ComputationInstance], *, timeout: float | None = None
    ) -> list[GlobalData]:
        """Runs the instances together, and returns a result for each. Any failure fails all."""
        return self._executor.submit(instances, checked_timeout(timeout), list).result()

    def run_steps(
        self,
        step: StepFunction | Computation,
        state: Any,  # JAX has kinds of tree of its own, and `PerReplica` marks come back as arrays
        data: Dataset | int,
        *,
        callback: Callable[[int, Any], Any] | None = None,
        on_epoch: Callable[[int, Any], Any] | None = None,
        keep_outputs: bool | None = None,
        input_order: bool = False,
        write_to: str | PathLike[str] | None = None,
        progress: bool | None = None,
        checkpoint: str | PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        resume: bool = False,
        max_failures: int | None = None,
        device: DeviceHandle | None = None,
        options: CompileOptions | None = None,
    ) -> tuple[Any, Any]:
        """`for batch, mask in data: state, outputs = step(state, batch, mask)` on every replica.

        Returns the final state, and the outputs stacked as `[step, replica, ...]`. If the run
        was resumed on another number of replicas, the outputs are a list of `Stretch`.

        Args:
            step: A NumPy function, a `replica.jax.step`, or a computation whose parameters are the
                arrays of the state, those of the batch, and perhaps the mask.
            state: Nested containers of arrays. A part in `PerReplica` has a leading replica axis;
                the rest must stay the same on every replica.
            data: A `Dataset`, or a number of steps, for which the batch and the mask are None.
            callback: Called on this thread with each step's number and its outputs, as
                `[replica, ...]`. Returning a true boolean makes that step the last.
            on_epoch: Called on this thread after each epoch, with its number and a copy of the
                state. It returns None to go on, a state to go on from, or `Stop(state)`.
            keep_outputs: If false, None is returned for them. By default they are kept unless
                there is a callback or `write_to`.
            input_order: Return outputs that have a row for each sample as `[row, ...]`, in the
                order of the source and without padding.
            write_to: A `.npy` or `.parquet` file for the outputs, in that order. A dict of outputs
                names its columns. It appears only once it is whole.
            progress: Whether to show a bar; by default, if standard error is a terminal.
            checkpoint: A folder in which to save the run, and from which to resume it.
            checkpoint_every: Steps between checkpoints; by default, there is one every minute.
            resume: Take the checkpoint's state whatever `state` holds. Otherwise that must be the
                one that the run began with, or the checkpoint's own with steps still to come.
            max_failures: How many lost workers in a row, with no progress between, to recover from.
                By default 5 with a checkpoint, and none without.
            device: The device handle to run on.
            options: For compiling the loop, such as `trace` or a dump.
        """
        from replica.training.steps import run_steps  # on first use, to keep start-up short

        return run_steps(
            self._core,
            step,
            state,
            data,
            callback=callback,
            on_epoch=on_epoch,
            keep_outputs=keep_outputs,
            input_order=input_order,
            write_to=write_to,
            progress=progress,
            checkpoint=checkpoint,
            checkpoint_every=checkpoint_every,
            resume=resume,
            max_failures=max_failures,
            device=device,
            options=options,
        )

    def pmap(
        self,
        function: Callable[Parameters, Result],
        in_axes: Any = 0,
        out_axes: Any = 0,
        static_argnums: int | Sequence[int] = (),
        keep: bool = False,
    ) -> Callable[Parameters, Result]:
        """Makes `function` run on all replicas: replica r takes and gives row r of every array.

        It is compiled, and writes into its arguments, as under `jit`.

        Args:
            in_axes: The axis that counts the replicas, for all positional arguments or for each.
                None gives every replica the whole argument.
            out_axes: The same for the results. None gives one copy, on which all must agree.
            static_argnums: As for `jit`.
            keep: Whether the results stay on the workers, as `ShardedArray`s.
        """
        from replica.frontend.pmap import pmap  # on first use, as above

        return pmap(self._core, function, in_axes, out_axes, static_argnums, keep)

    # Data.

    def transfer_to_server(self, value: object, device: DeviceHandle | None = None) -> GlobalData:
        """Copies an array, or nested tuples of arrays, to every replica."""
        epoch = self._cluster.device(device).await_workers()
        return global_data.upload(epoch, [exact_host_value(value)] * self.replicas)

    def transfer_to_replicas(
        self, values: Sequence[object], device: DeviceHandle | None = None
    ) -> GlobalData:
        """Copies `values[r]` to replica r. `()` leaves a replica empty."""
        return self._core.transfer_to_replicas(values, device)

    def transfer(
        self,
        data: GlobalData,
        replica: int | None = None,
        layout: Shape | Sequence[int] | None = None,
    ) -> Any:
        """Copies one replica's value to NumPy: by default, the first that is not `()`.

        Its strides follow `layout` (a shape, or dimensions from minor to major) or else its own.
        """
        return self._core.transfer(data, replica, layout)

    def transfer_from_replicas(self, data: GlobalData) -> Any:
        """Copies every replica's value to NumPy, with the arrays stacked on a new leading axis."""
        return self._core.transfer_from_replicas(data)

    def get_shape(self, data: GlobalData, replica: int | None = None) -> Shape:
        """The shape, with its layout, of the value that `transfer` would give."""
        return global_data.replica_shape(global_data.own_data(self._session, data), replica)

    def deconstruct_tuple(self, data: GlobalData) -> list[GlobalData]:
        """A handle for each member of a tuple. They share its memory, and can be freed apart."""
        return self._core.deconstruct_tuple(data)

    def unregister(self, data: GlobalData) -> None:
        """Frees a handle now, rather than when it is dropped."""
        global_data.unregister(global_data.own_data(self._session, data))

    # Feeds and channels.

    def transfer_to_infeed(
        self,
        value: object,
        replica: int = 0,
        *,
        device: DeviceHandle | None = None,
        timeout: float | None = None,
    ) -> None:
        """Copies a value into one replica's infeed queue, waiting only while that is full."""
        HostQueue(self._cluster.device(device), replica, "infeed", timeout).put(value)

    def transfer_many_to_infeed(
        self,
        values: object,
        replica: int = 0,
        *,
        device: DeviceHandle | None = None,
        timeout: float | None = None,
    ) -> int:
        """Feeds one replica a value for each index of the arrays' leading axis.

        Returns how many went in, which is fewer than all only if the timeout ran out.
        """
        return HostQueue(self._cluster.device(device), replica, "infeed", timeout).put_many(values)

    def close_infeed(
        self, replica: int | None = None, *, device: DeviceHandle | None = None
    ) -> None:
        """Closes one replica's infeed, or all, until `reset_device`. What is in it can be read."""
        epoch = self._cluster.device(device).await_workers()
        for each in range(self.replicas) if replica is None else [replica]:
            epoch.access(check_index("replica", each, self.replicas)).close_infeed()

    def transfer_from_outfeed(
        self,
        shape: Shape | None = None,
        replica: int = 0,
        *,
        device: DeviceHandle | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Takes the next value from a replica's outfeed. One that does not fit `shape` stays."""
        return HostQueue(self._cluster.device(device), replica, "outfeed", timeout).get(shape)

    def transfer_many_from_outfeed(
        self,
        shape: Shape,
        limit: int,
        replica: int = 0,
        *,
        at_least: int = 1,
        device: DeviceHandle | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Takes up to `limit` values, stacked: `at_least` of them, unless the wait is cut short."""
        outfeed = HostQueue(self._cluster.device(device), replica, "outfeed", timeout)
        shape, limit = expect(Shape, "the shape", shape), check_count("limit", limit)
        return outfeed.get_many(shape, check_index("at_least", at_least, limit + 1), limit)

    def create_channel_handle(self) -> ChannelHandle:
        """Makes a channel from one computation to another."""
        return self._new_channel(ChannelKind.DEVICE_TO_DEVICE)

    def create_host_to_device_channel_handle(self) -> ChannelHandle:
        """Makes a channel from `send_to_device` to a computation."""
        return self._new_channel(ChannelKind.HOST_TO_DEVICE)

    def create_device_to_host_channel_handle(self) -> ChannelHandle:
        """Makes a channel from a computation to `receive_from_device`."""
        return self._new_channel(ChannelKind.DEVICE_TO_HOST)

    def _new_channel(self, kind: ChannelKind) -> ChannelHandle:
        self._session.check_open()
        return ChannelHandle(next(self._channel_numbers), kind)

    def send_to_device(
        self,
        value: object,
        channel: ChannelHandle,
        replica: int = 0,
        *,
        device: DeviceHandle | None = None,
        timeout: float | None = None,
    ) -> None:
        """Like `transfer_to_infeed`, on a host-to-device channel."""
        number = _channel_number(channel, ChannelKind.HOST_TO_DEVICE)
        HostQueue(self._cluster.device(device), replica, number, timeout).put(value)

    def receive_from_device(
        self,
        channel: ChannelHandle,
        shape: Shape | None = None,
        replica: int = 0,
        *,
        device: DeviceHandle | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Like `transfer_from_outfeed`, on a device-to-host channel."""
        number = _channel_number(channel, ChannelKind.DEVICE_TO_HOST)
        return HostQueue(self._cluster.device(device), replica, number, timeout).get(shape)

    # Inspection.

    def compute_constant(
        self, source: Computation | Instruction, layout: Shape | Sequence[int] | None = None
    ) -> Any:
        """Evaluates, in this process, a value that depends on nothing outside its program."""
        from compiler.evaluator import compute_constant  # on first use, to keep start-up short

        self._session.check_open()
        root = source if isinstance(source, Instruction) else computation_of(source)
        value = compute_constant(root)
        shape = packing.apply_layout(shape_of(value), layout)
        return unflatten(shape, map(packing.copy_in_layout, flatten(value), shape.leaves()))

    def get_computation_shape(self, program: Computation | Executable) -> ProgramShape:
        """The shapes of a program's parameters and result."""
        self._session.check_open()
        source = program if isinstance(program, Executable) else computation_of(program)
        return source.program_shape

    def get_computation_stats(self, program: Computation | Executable) -> ComputationStats:
        """The work in a computation as it was given, counted as XLA does."""
        self._session.check_open()
        cost = computation_cost(computation_of(program))
        return ComputationStats(cost.flop_count, cost.transcendental_count)

    def execution_stats_as_string(
        self, program: Computation | Executable, profile: ExecutionProfile | None
    ) -> str:
        """One line with the work in a program, and the rate at which a run did it."""
        if profile is not None:
            expect(ExecutionProfile, "the profile", profile)
        from compiler.ops.control import while_  # on first use, to keep start-up short
        from compiler.ops.scan import scan

        stats, nested = self.get_computation_stats(program), computation_of(program).walk()
        has_loops = any(i.op in (while_, scan) for each in nested for i in each.instructions)
        return describe_run(stats, profile, has_loops)

    def write_timeline(self, path: str | PathLike[str]) -> None:
        """Writes the traced runs since the last call as a Chrome trace, which Perfetto opens."""
        self._core.loader.timeline.write(path)

    def load_snapshot(self, path: str | PathLike[str]) -> Snapshot:
        """Reads the snapshot that `Snapshot.save` wrote to `path`."""
        self._session.check_open()
        return load_snapshot(path)

    def replay(self, snapshot: Snapshot, *, device: DeviceHandle | None = None) -> GlobalData:
        """Runs a snapshot again on its recorded inputs. What it outfeeds or sends is dropped."""
        return self._replayer.replay(expect(Snapshot, "the snapshot", snapshot), device)


def core_of(client: Client) -> ClientCore:
    """The inner object of a client, for the layers below this one."""
    return client._core


def _as_instances(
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


def _is_list_of(kind: Any, values: object) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, kind) for value in values)


def _channel_number(channel: ChannelHandle, kind: ChannelKind) -> int:
    if expect(ChannelHandle, "the channel", channel).kind is not kind:
        raise InvalidArgumentError(f"expected a {kind.value} channel, got {channel}")
    return channel.number
