"""`Plugin`: the table of entries that jaxlib loads, and the services behind them."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

import compiler
import replica
from compiler.background import Task
from compiler.collector import collector_paused
from compiler.errors import ReplicaError, UnimplementedError
from compiler.lir.target import host_target
from compiler.runtime.cache import source_digest
from replica.dispatch.in_process import process_pool
from replica.jax.backend import api, arrays, executables, internals, records
from replica.jax.backend.devices import Devices
from replica.jax.backend.executables import Executable, InProcessExecutable
from replica.jax.backend.float_mode import keeping_subnormals
from replica.jax.backend.native import buffers, events
from replica.jax.backend.native.entries import ENTRIES, LIBRARY
from replica.jax.backend.records import Answers, Buffer, Run, read_bytes
from replica.jax.backend.routines import new_reference, plugin_state, service
from replica.jax.backend.stream import Stream
from replica.jax.compilation.module import CompiledModule
from replica.jax.compilation.options import BuildOptions
from replica.jax.compilation.pipeline import ModuleDraft, draft_module
from transport.threads import service_thread

if TYPE_CHECKING:
    from replica.client.core import ClientCore
    from replica.jax.backend.workers import Workers

# The threads that finish programs and start runs need the GIL for moments. By default a busy main
# thread would keep it, and so keep them or the workers idle, for 5 ms each time.
_SWITCH_SECONDS = 0.0002
_MAX_RECYCLED_BYTES = 16 << 20


class Plugin:
    """The process's PJRT plugin. It is never freed, as jaxlib calls it until the very end.

    Attributes:
        table: The address of its `PJRT_Api`.
        compiled: How many programs it has compiled or loaded.
    """

    def __init__(
        self, device_count: int, connect: Callable[[], ClientCore], *, is_like_host: bool
    ) -> None:
        """`connect` gives the cluster, and is called when a program first spans devices.

        If its workers run the same code as this host, programs need not wait for it to compile.
        """
        new_reference(self)
        # A cache that lacks the library lacks the programs too, so they will need the compiler.
        self._library = LIBRARY.load(_import_compiler)
        Task(process_pool)  # its code is compiled while JAX lowers the first program
        self._answers = Answers()
        self._devices, self._connect = Devices(device_count, _platform_version()), connect
        self._workers: Workers | None = None
        self._connecting, self._is_like_host = threading.Lock(), is_like_host
        self.compiled, self._is_starting = 0, False
        self.state = state = plugin_state()
        state.client, state.error_vtable = ctypes.addressof(self._devices.client), self._vtable()
        orders = (tuple(range(rank))[::-1] for rank in range(api.MAX_RANK + 1))
        state.row_major = self._answers.words(map(arrays.layout_address, orders))
        state.ready = records.Event(references=2, is_ready=1)
        state.drained = ctypes.addressof(state.ready)
        # Without this attribute, jaxlib converts each program to an older StableHLO first.
        version = self._answers.named_value(
            "stablehlo_current_version", internals.stablehlo_version()
        )
        state.attributes = self._answers.record_span([version])
        state.services = self._services()
        self.table = self._table()
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))
        _recycle_large_buffers()
        self._stream = Stream(lambda: self._workers.cancel_aborted() if self._workers else None)

    @property
    def workers(self) -> Workers:
        if self._workers is None:
            with self._connecting:
                client = self._connect()
                from replica.jax.backend.workers import Workers

                self._workers = self._workers or Workers(client)
        return self._workers

    def _start_workers(self) -> None:
        """Has the workers start while the first programs for them are compiled."""

        def connect() -> None:
            with contextlib.suppress(ReplicaError):  # that program's own attempt will report it
                self._connect()

        self._is_starting = True
        service_thread("replica-start", connect).start()

    def _table(self) -> int:
        def struct(*fields: int) -> int:
            return self._answers.words([8 * (1 + len(fields)), *fields])

        def entries(names: list[str]) -> list[int]:
            return [LIBRARY.address_of(ENTRIES[name]) for name in names]

        extension = 0
        for type, names in api.EXTENSIONS.items():
            extension = struct(type, extension, *entries(names))
        version = 24, 0, api.MAJOR_VERSION | api.MINOR_VERSION << 32
        return struct(extension, *version, *entries(api.SLOTS))

    def _vtable(self) -> int:
        methods = events.release_error, events.error_message, events.error_code, buffers.do_nothing
        header = 8 * (3 + len(methods)), ctypes.sizeof(records.Error), 0
        return self._answers.words([*header, *map(LIBRARY.address_of, methods)])

    def _services(self) -> records.Services:
        services = {
            "compile": service(api.CompileArgs, self._compile),
            "await_code": service(records.Executable, executables.await_code),
            "deserialize": service(api.DeserializeArgs, self._deserialize),
            "serialize": service(api.SerializeArgs, executables.serialize),
            "optimized_program": service(api.Args, executables.optimized_program),
            "cost_analysis": service(api.CostAnalysisArgs, executables.cost_analysis),
            "find_layout": service(records.ArrayType, arrays.find_layout),
            "copy_across_layouts": service(Run, arrays.copy_across_layouts),
            "copy_strided": service(api.FromHostArgs, arrays.copy_strided),
            "host_call": service(Run, executables.host_call),
            "fetch": service(Buffer, lambda buffer: self.workers.shards.fetch(buffer)),
            "fill": service(Buffer, lambda buffer: self.workers.shards.fill(buffer)),
            "place_arguments": service(Run, lambda run: self.workers.place_arguments(run)),
            "allocate_results": service(Run, lambda run: self.workers.allocate_results(run)),
            "run_on_workers": service(Run, lambda run: self.workers.run(run)),
        }
        return records.Services(**{name: new_reference(each) for name, each in services.items()})

    @keeping_subnormals()
    def _compile(self, args: api.CompileArgs) -> None:
        text, options = api.ProgramText.from_address(args.program), read_bytes(args.options)
        if (format := read_bytes(text.format)) != b"mlir":
            raise UnimplementedError(f"replica's JAX backend compiles StableHLO, not {format!r}")
        if not self._is_starting and len(BuildOptions.parse(options).devices) > 1:
            self._start_workers()
        draft = draft_module(read_bytes(text.code), options, for_workers=self._is_like_host)
        args.executable = self._load(draft, options)

    @keeping_subnormals()
    def _deserialize(self, args: api.DeserializeArgs) -> None:
        options = read_bytes(args.options)
        module = CompiledModule.from_bytes(read_bytes(args.serialized), options or None)
        args.executable = self._load(ModuleDraft.finished(module), options)

    def _load(self, draft: ModuleDraft, options: bytes) -> int:
        module, finish = draft
        devices = [self._devices.addresses[number] for number in module.devices]
        if len(devices) == 1:
            executable: Executable = InProcessExecutable(module, options, devices)
            executable.load(finish, waits=bool(module.program and module.program.object_code))
        else:
            from replica.jax.backend.workers import ClusterExecutable  # most scripts never need it

            if is_foreign := not (self._is_like_host and module.program):
                module, finish = ModuleDraft.finished(self.workers.compile(finish()))
            executable = ClusterExecutable(module, options, devices, lambda: self.workers)
            executable.load(finish, waits=is_foreign)
        self.compiled += 1
        return executable.hand_over()


@collector_paused()
def _import_compiler() -> None:
    for module in "compiler.pipeline", "replica.jax.compilation.importing":
        importlib.import_module(module)


def _recycle_large_buffers() -> None:
    """Has glibc reuse the pages of a call's arrays, as faulting them in costs more than a copy.

    Once it has freed a block, it keeps smaller ones in its heap, and up to twice that much free.
    """
    np.empty(_MAX_RECYCLED_BYTES, np.uint8)


def _platform_version() -> str:
    """JAX's persistent cache has this in its keys, so it names all that decides the code."""
    source = (source_digest(compiler) or b"").hex()[:16]
    return f"replica {replica.__version__} ({source}) for {host_target().name}"
