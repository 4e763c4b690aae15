"""Executables: a compiled module, with the record through which native code runs and shows it."""

from __future__ import annotations

import ctypes
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from typing import cast

from compiler.background import Task
from compiler.errors import ReplicaError
from compiler.runtime import host_calls
from compiler.runtime.loader import LoadedProgram
from compiler.runtime.program import Program
from replica.dispatch.in_process import process_pool
from replica.jax.backend import api, internals, records
from replica.jax.backend.api import MEMORY_KINDS, ErrorCode, MemoryStats, Span, Spans
from replica.jax.backend.arrays import array_type
from replica.jax.backend.native.entries import LIBRARY
from replica.jax.backend.native.python import release_later
from replica.jax.backend.records import (
    Answers,
    Parameter,
    Result,
    Run,
    bytes_address,
    read_objects,
)
from replica.jax.backend.routines import PjrtError, new_reference
from replica.jax.compilation.module import CompiledModule

_OPTIMIZED_FORMAT = b"hlo_with_config"
_POINTERS = ctypes.POINTER(ctypes.c_void_p)


class Executable:
    """What jaxlib holds for a compiled module. It lives until native code releases it.

    JAX may have it before its code exists, and goes on tracing while another core writes and loads
    that. Its first run waits.
    """

    def __init__(self, module: CompiledModule, options: bytes, devices: Sequence[int]) -> None:
        """`devices` are the addresses of the module's."""
        self.module, self._answers, program = module, Answers(), module.program
        assert program is not None
        self._optimized_program: bytes | None = None
        has_callbacks = any(site.callback is not None for site in program.sites)
        self.record = records.Executable(
            references=1,
            devices=self._answers.word_span(devices),
            has_callbacks=has_callbacks,
            fails_at_call=has_callbacks,
            is_ordered=len(devices) > 1 or bool(program.aliases),
            nanoseconds=-1,
        )
        self._describe_signature(program)
        self._describe_compilation(options)

    def hand_over(self) -> int:
        """The handle for jaxlib, which now owns this."""
        self.record.owner = new_reference(self)
        return ctypes.addressof(self.record)

    def _describe_signature(self, program: Program) -> None:
        module, answers, record = self.module, self._answers, self.record
        aliases, donated = dict(program.aliases), _consumed_arguments(module, program)
        taken = [array_type(shape, answers) for shape in module.parameters]
        parameters = [Parameter(t.nbytes, t.order, n in donated) for n, t in enumerate(taken)]
        types = [array_type(shape, answers) for shape in module.results]
        kinds = map(MEMORY_KINDS.index, module.result_memory_kinds)
        results = [Result(*pair, aliases.get(n, -1)) for n, pair in enumerate(zip(types, kinds))]
        record.parameters = answers.record_span(parameters)
        record.results = answers.record_span(results)
        record.result_types = Span(answers.ints(t.element_type for t in types), len(types))
        dims = answers.words(size for shape in module.results for size in shape.dims)
        record.result_dims = Spans(len(types), dims, answers.words(t.dims.count for t in types))
        record.parameter_layouts = answers.word_span([t.order for t in taken])
        record.result_layouts = answers.word_span([t.order for t in types])
        record.parameter_memory_kinds = answers.texts(module.parameter_memory_kinds)
        record.result_memory_kinds = answers.texts(module.result_memory_kinds)
        record.parameter_shardings = answers.texts(module.parameter_shardings)
        record.result_shardings = answers.texts(module.result_shardings or None)

    def _describe_compilation(self, options: bytes) -> None:
        module, answers, record = self.module, self._answers, self.record
        record.name = answers.text(module.name)
        record.fingerprint = answers.text(module.fingerprint)
        record.replicas, record.partitions = module.replicas, module.partitions
        count = len(module.devices)
        ids = answers.ints(id for n in range(count) for id in divmod(n, module.partitions))
        record.logical_ids, record.options = Span(ids, count), answers.text(options)
        record.assignment = answers.text(
            internals.device_assignment(module.devices, module.replicas)
        )

    def load(self, finish: Callable[[], CompiledModule], *, waits: bool) -> None:
        """Finishes the module and loads it, now or on a spare core."""

        def load() -> None:
            self.module = module = finish()
            assert module.program is not None
            self.record.memory_stats = _memory_stats(module.program, len(module.parameters))
            self._load(module.program)

        if waits:
            load()
        else:
            self.record.is_draft, self._loading = True, Task(load)

    def _load(self, program: Program) -> None:
        raise NotImplementedError

    def await_code(self) -> None:
        if self.record.is_draft:
            self._loading.result()

    def optimized_program(self) -> bytes:
        self._optimized_program = self._optimized_program or self.module.optimized_program()
        return self._optimized_program

    def cost_analysis(self) -> Span:
        costs = self.module.cost_analysis().items()
        return self._answers.record_span([self._answers.named_value(*cost) for cost in costs])

    def callbacks(self, run: Run) -> Sequence[Callable[..., object]]:
        """The Python functions that came with a run. JAX keeps them alive until it ends."""
        if not run.callbacks:
            return ()
        table = Span.from_address(run.callbacks)  # XLA's own layout: a pointer and a 32-bit count
        return self.module.adapt_callbacks(read_objects(table.start, table.count & 0xFFFFFFFF))


class InProcessExecutable(Executable):
    """A program for one device. Whichever device that is, it runs here, on all cores."""

    def __init__(self, module: CompiledModule, options: bytes, devices: Sequence[int]) -> None:
        super().__init__(module, options, devices)
        addresses = [array.ctypes.data for array in module.constants]
        self.record.code.lifted_constants = self._answers.word_span(addresses)  # a call counts them

    def _load(self, program: Program) -> None:
        self._loaded, pool = LoadedProgram(program), process_pool()
        threads = pool.threads if pool else 1
        code = self.record.code
        code.function, code.constants = self._loaded.address, self._loaded.constants_address
        code.arena_bytes, code.threads = program.arena_bytes(threads), threads
        if pool:
            code.pool, code.parallel_for = pool.address, pool.parallel_for

    def serve_host_call(self, run: Run) -> None:
        site = self._loaded.program.sites[run.site]
        operands, results = site.arrays(ctypes.cast(run.site_buffers, _POINTERS))
        try:
            host_calls.serve(site, operands, results, self.callbacks(run))
        except Exception as error:
            if site.callback is None and isinstance(error, ReplicaError):
                raise type(error)(f"{site.label}: {error}") from None
            trace = "".join(traceback.format_exception(error)).rstrip()
            raise PjrtError(ErrorCode.INTERNAL, f"{site.label} failed: {trace}") from None


def _consumed_arguments(module: CompiledModule, program: Program) -> set[int]:
    """The donated arguments that a call deletes. As in XLA, each needs a result of its size."""
    aliases = dict(program.aliases)
    consumed = set(aliases.values())
    spare = Counter(shape.nbytes for n, shape in enumerate(module.results) if n not in aliases)
    for number in module.donated:
        if number not in consumed and spare[nbytes := module.parameters[number].nbytes]:
            spare[nbytes] -= 1
            consumed.add(number)
    return consumed


def _memory_stats(program: Program, parameter_count: int) -> MemoryStats:
    arguments = [shape.nbytes for shape in program.parameters]
    stats = MemoryStats(
        code=len(program.object_code) + len(program.constants) + sum(arguments[parameter_count:]),
        arguments=sum(arguments[:parameter_count]),
        results=program.result.nbytes,
        aliases=sum(arguments[number] for _, number in program.aliases),
        temporaries=program.arena_bytes(),
    )
    stats.peak = stats.total = stats.arguments + stats.results - stats.aliases + stats.temporaries
    return stats


def executable_at(address: int) -> Executable:
    """The `Executable` whose handle this is."""
    return cast(Executable, records.read_object(address, records.Executable.owner))


def serialize(args: api.SerializeArgs) -> None:
    (executable := executable_at(args.executable)).await_code()
    data = executable.module.to_bytes()
    args.serialized = Span(bytes_address(data), len(data))
    args.owner, args.deleter = new_reference(data), LIBRARY.address_of(release_later)


def optimized_program(args: api.Args) -> None:
    """Is called twice: for the size, and then with room for the bytes."""
    data = executable_at(args.handle).optimized_program()
    text = api.ProgramText.from_address(args.answer)
    text.format = Span(bytes_address(_OPTIMIZED_FORMAT), len(_OPTIMIZED_FORMAT))
    if text.code.start:
        ctypes.memmove(text.code.start, data, min(len(data), text.code.count))
    text.code.count = len(data)


def cost_analysis(args: api.CostAnalysisArgs) -> None:
    properties = executable_at(args.executable).cost_analysis()
    args.count, args.properties = properties.count, properties.start


def await_code(record: records.Executable) -> None:
    executable_at(ctypes.addressof(record)).await_code()


def host_call(run: Run) -> None:
    cast(InProcessExecutable, executable_at(run.executable)).serve_host_call(run)
