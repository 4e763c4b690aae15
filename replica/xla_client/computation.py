"""The 2018 client's process-wide cluster, and the feeds, buffers and computations on it."""

from __future__ import annotations

import atexit
import functools
import logging
import operator
import re
import reprlib
import tempfile
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from compiler import options
from compiler.errors import FailedPreconditionError, InvalidArgumentError
from compiler.hlo import shape as hlo
from compiler.hlo.instruction import Computation, Instruction
from compiler.ops.communication.replica_ids import replica_id
from compiler.ops.control import call, conditional
from compiler.ops.elementwise import compared
from compiler.ops.structure import computation_of, full, members, tuple_
from compiler.passes.collectives import bind_replicas
from replica.api import Client
from replica.client.buffers.global_data import GlobalData
from replica.client.running.executable import Executable
from replica.launchers.local.cluster import local_cluster
from replica.xla_client.shapes import LayoutFunction, Shape, from_hlo, to_hlo

log = logging.getLogger(__name__)


class LocalService:
    """A local cluster that starts on first use. Its replica count is fixed by `create`."""

    def __init__(self) -> None:
        self.replicas = 1
        self._exists = False
        self._client: Client | None = None
        self._lock = threading.Lock()

    def set_replicas(self, count: int) -> None:
        with self._lock:
            if count < 1:
                raise InvalidArgumentError(f"Replica count must be >= 1; got {count}.")
            if self._exists:
                raise FailedPreconditionError(
                    f"Attempted to set the replica count to {count}, but a local XLA service was "
                    f"previously created with a replica count of {self.replicas}."
                )
            self.replicas = count

    def create(self) -> None:
        self._exists = True

    def client(self) -> Client:
        with self._lock:
            self.create()
            if self._client is None:
                self._client = local_cluster(self.replicas)
                atexit.register(self.close)
            return self._client

    def close(self) -> None:
        """Stops the workers, and leaves the service as it was before its first use."""
        with self._lock:
            client, self._client, self._exists, self.replicas = self._client, None, False, 1
        if client is not None:
            atexit.unregister(self.close)
            client.close()


# The interface has no client object, so it leaves no other place for this state.
SERVICE = LocalService()


def initialize_replica_count(replica_count: int) -> None:
    """Sets the process's replica count. It must come before any builder, buffer or transfer."""
    SERVICE.set_replicas(operator.index(replica_count))


def get_replica_count() -> int:
    """The process's replica count."""
    return SERVICE.replicas


def transfer_to_infeed(value: Any, replica_number: int | None = None) -> None:
    """Appends an array or a tuple to one replica's infeed queue; by default replica 0's."""
    SERVICE.client().transfer_to_infeed(value, replica=replica_number or 0)


def transfer_from_outfeed(shape: Shape, replica_number: int | None = None) -> Any:
    """Waits for the next value in one replica's outfeed queue; by default replica 0's."""
    return SERVICE.client().transfer_from_outfeed(to_hlo(shape), replica=replica_number or 0)


@dataclass
class CompileOptions:
    """Options of `LocalComputation.Compile`.

    Attributes:
        generate_hlo_graph: A regular expression. A computation whose name it matches is drawn as
            a DOT graph, in a new temporary folder that is logged.
        dump_optimized_hlo_proto_to: A folder for the optimised computation, as text.
        dump_per_pass_hlo_proto_to: A folder for the text after each pass.
        hlo_profile: Log the cycles of each kernel after every execution.
        result_shape: The result's layouts. `Compile` sets it when given a `layout_fn`.
    """

    generate_hlo_graph: str | None = None
    dump_optimized_hlo_proto_to: str | None = None
    dump_per_pass_hlo_proto_to: str | None = None
    hlo_profile: bool = False
    result_shape: Shape | None = None


def _convert_options(given: CompileOptions, name: str) -> options.CompileOptions:
    graph_folder = None
    if given.generate_hlo_graph and re.search(given.generate_hlo_graph, name):
        graph_folder = tempfile.mkdtemp(prefix="hlo-graph-")
        log.warning("the graph of %s goes to %s", name, graph_folder)
    return options.CompileOptions(
        result_layout=None if given.result_shape is None else to_hlo(given.result_shape),
        profile=bool(given.hlo_profile),
        dump_graph_to=graph_folder,
        dump_optimized_to=given.dump_optimized_hlo_proto_to or None,
        dump_passes_to=given.dump_per_pass_hlo_proto_to or None,
    )


def _check_layouts(value: Any, layout_fn: LayoutFunction | None) -> None:
    """Checks that `layout_fn` sets only layouts. The executable decides the ones that are used."""
    if layout_fn is not None:
        shape = Shape.from_numpy(value)
        laid_out = shape.map_leaves(layout_fn)
        if to_hlo(laid_out).without_layout() != to_hlo(shape):
            raise ValueError(f"layout_fn may only set layouts, but turned {shape} into {laid_out}")


class LocalBuffer:
    """A value on the device. It is freed by `delete`, or when the object is collected."""

    def __init__(self, data: GlobalData) -> None:
        self._data: GlobalData | None = data

    def __repr__(self) -> str:
        return f"<xla_client.LocalBuffer: {self._data.shape if self._data else 'deleted'}>"

    @staticmethod
    def from_py(npval: Any, layout_fn: LayoutFunction | None = None) -> LocalBuffer:
        """Copies an array, or a tuple of them, to the device."""
        _check_layouts(npval, layout_fn)
        return LocalBuffer(SERVICE.client().transfer_to_server(npval))

    @staticmethod
    def from_pyval(pyval: Any, layout_fn: LayoutFunction | None = None) -> LocalBuffer:
        """The same as `from_py`, under the name that XLA later gave it."""
        return LocalBuffer.from_py(pyval, layout_fn)

    def to_py(self) -> Any:
        """Copies the value back."""
        return SERVICE.client().transfer(_data_of(self), replica=0)

    def delete(self) -> None:
        """Frees the value. Deleting twice is harmless."""
        data, self._data = self._data, None
        if data is not None:
            SERVICE.client().unregister(data)

    def is_deleted(self) -> bool:
        """Whether `delete` was called."""
        return self._data is None


class LocalComputation:
    """A computation, which runs once compiled. Uncompiled ones serve as sub-computations."""

    def __init__(
        self,
        computation: Computation,
        executable: Executable | None = None,
        argument_shapes: Sequence[hlo.Shape] = (),
    ) -> None:
        self._computation = computation
        self._executable = executable
        self._argument_shapes = argument_shapes

    def __repr__(self) -> str:
        name, shape = self._computation.name, self._computation.program_shape
        state = "compiled" if self.is_compiled else "uncompiled"
        return f"<xla_client.LocalComputation {name}: {shape}, {state}>"

    @property
    def is_compiled(self) -> bool:
        """Whether it came from `Compile`."""
        return self._executable is not None

    def Compile(
        self,
        argument_shapes: Iterable[Shape] = (),
        compile_options: CompileOptions | None = None,
        layout_fn: LayoutFunction | None = None,
    ) -> LocalComputation:
        """A new, compiled computation. `layout_fn` lays out each argument and result array."""
        if self.is_compiled:
            raise ValueError("Attempt to compile a compiled local XLA computation.")
        compile_options = compile_options or CompileOptions()
        if layout_fn is not None:
            argument_shapes = [shape.map_leaves(layout_fn) for shape in argument_shapes]
            result = from_hlo(self._computation.root.shape)
            compile_options.result_shape = result.map_leaves(layout_fn)
        shapes = [to_hlo(shape) for shape in argument_shapes]
        translated = _convert_options(compile_options, self._computation.name)
        executable = SERVICE.client().compile(self._computation, shapes, translated)
        return LocalComputation(self._computation, executable, shapes)

    def CompileWithExampleArguments(
        self,
        arguments: Iterable[Any] = (),
        compile_options: CompileOptions | None = None,
        layout_fn: LayoutFunction | None = None,
    ) -> LocalComputation:
        """`Compile`, with the shapes of these arguments."""
        return self.Compile(list(map(Shape.from_numpy, arguments)), compile_options, layout_fn)

    def Execute(
        self, arguments: Iterable[Any] = (), layout_fn: LayoutFunction | None = None
    ) -> Any:
        """Runs all replicas on copies of the same arguments, and gives replica 0's result."""
        executable, values = self._compiled(), list(arguments)
        _check_layouts(tuple(values), layout_fn)
        return LocalBuffer(self._run(executable, values)).to_py()

    def ExecuteWithLocalBuffers(self, arguments: Iterable[LocalBuffer] = ()) -> LocalBuffer:
        """Runs once, on replica 0 alone, and leaves the result on the device."""
        executable = self._compiled() if SERVICE.replicas == 1 else self._for_first_replica
        return LocalBuffer(self._run(executable, list(map(_data_of, arguments))))

    def _compiled(self) -> Executable:
        if self._executable is None:
            raise ValueError("Cannot execute an uncompiled local XLA computation.")
        return self._executable

    @functools.cached_property
    def _for_first_replica(self) -> Executable:
        same_options = self._compiled().options
        alone = _on_first_replica(self._computation)
        return SERVICE.client().compile(alone, self._argument_shapes, same_options)

    def _run(self, executable: Executable, arguments: Sequence[Any]) -> GlobalData:
        result = SERVICE.client().execute(executable, arguments)
        if executable.options.profile:
            log.warning("profile of %s:\n%s", self._computation.name, result.profile)
        return result


def hlo_of(computation: LocalComputation) -> Computation:
    if not isinstance(computation, LocalComputation):
        raise InvalidArgumentError(f"expected the result of Build(), got {computation!r}")
    return computation._computation


def _data_of(buffer: LocalBuffer) -> GlobalData:
    if not isinstance(buffer, LocalBuffer):
        raise TypeError(f"expected a LocalBuffer from from_py, got {reprlib.repr(buffer)}")
    if buffer._data is None:
        raise ValueError("this LocalBuffer was deleted")
    return buffer._data


def _on_first_replica(computation: Computation) -> Computation:
    """Wraps a computation so that replica 0 runs it alone, and the others give zeros."""
    alone, name = bind_replicas(computation, 1), computation.name
    packed = tuple_(*alone.parameters)

    def run(arguments: Instruction) -> Instruction:
        return call(*members(arguments), to_apply=alone)

    root = conditional(
        compared(replica_id(), 0, "EQ"),
        packed,
        packed,
        true_computation=computation_of(f"{name}.first", run, packed.shape),
        false_computation=computation_of(
            f"{name}.others", lambda _: full(alone.root.shape, 0), packed.shape
        ),
    )
    return Computation(name, alone.parameters, root)
