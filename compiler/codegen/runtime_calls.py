"""The small functions through which a program uses threads and entry points."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from compiler.codegen.elements import Reader
from compiler.codegen.frame import RUNTIME_SLOT, SCRATCH_BYTES_SLOT, SCRATCH_SLOT
from compiler.hlo.instruction import Computation
from compiler.hlo.types import S32, S64, U8, U32, U64
from compiler.lir.function import Function, Module
from compiler.lir.index import Index
from compiler.lir.memory import Pointer
from compiler.lir.value import POINTER
from compiler.runtime import abi

_X86_FLUSH_BITS = 1 << 15 | 1 << 6  # of results, and of operands
_ARM_FLUSH_BIT = 1 << 24


def launch(module: Module) -> Function:
    """`launch(frame, slots, kernel, trips)` shares a kernel's trips among the replica's threads."""

    def define() -> Function:
        with module.function("task", [POINTER, S64, S64, S64]) as task:
            closure, (begin, end, thread) = (
                Pointer(task.parameters[0], POINTER),
                task.parameters[1:],
            )
            frame = Pointer(closure[0], POINTER)
            scratch = (
                Pointer(frame[SCRATCH_SLOT], U8) + frame.cast(S64)[SCRATCH_BYTES_SLOT] * thread
            )
            with task.when(begin < end):
                task.call(closure[2], frame.address, closure[1], begin, end, scratch.address)
        with module.function("launch", [POINTER, POINTER, POINTER, S64], S32) as f:
            closure, trips = Pointer.on_stack(f, POINTER, 3), f.parameters[3]
            closure[0], closure[1], closure[2] = f.parameters[:3]
            runtime = Pointer(Pointer(f.parameters[0], POINTER)[RUNTIME_SLOT], POINTER)
            with f.when(runtime.cast(S64)[abi.word("threads")] <= 1):
                f.call(task, closure.address, f.value(0), trips, f.value(0))
                f.return_(abi.OK)
            parallel_for, pool = runtime[abi.word("parallel_for")], runtime[abi.word("pool")]
            arguments = pool, f.address_of(task.symbol), closure.address, trips
            f.return_(f.call(parallel_for, *arguments, returns=S32))
        return f

    return module.shared("launch", define)


def enter(module: Module) -> Function:
    """`enter(frame, slots, count, entry, site)` calls the entry point in a word of the table."""

    def define() -> Function:
        with module.function("enter", [POINTER, POINTER, S64, S64, S64], S32) as f:
            frame, slots = map(Pointer, f.parameters, (POINTER, S32))
            count, entry, site = f.parameters[2:]
            buffers = Pointer(f.emit_here(POINTER, 1, f"alloca ptr, {count}"), POINTER)
            with f.loop(count) as n:
                buffers[n] = frame[slots[n]]
            runtime = Pointer(frame[RUNTIME_SLOT], POINTER)
            context = runtime[abi.word("context")]
            f.return_(f.call(runtime[entry], context, site, buffers.address, returns=S32))
        return f

    return module.shared("enter", define)


def copy(module: Module) -> Function:
    """`copy(frame, source, destination, nbytes)` copies between the buffers in two slots."""

    def define() -> Function:
        with module.function("copy", [POINTER, S64, S64, S64]) as f:
            frame, (source, destination, nbytes) = (
                Pointer(f.parameters[0], POINTER),
                f.parameters[1:],
            )
            Pointer(frame[destination], U8).copy_from(Pointer(frame[source], U8), nbytes)
        return f

    return module.shared("copy", define)


def record(module: Module) -> Function:
    """`record(runtime, step, start)` counts a step that has just ended."""

    def define() -> Function:
        with module.function("record", [POINTER, S64, U64]) as f:
            runtime, step, start = Pointer(f.parameters[0], POINTER), *f.parameters[1:]
            end, counters = f.cycles(), Pointer(runtime[abi.word("counters")], U64)
            with f.when(counters.address.bitcast(U64).ne(0)):
                counters[2 * step] += end - start
                counters[2 * step + 1] += 1
        return f

    return module.shared("record", define)


def combiner(module: Module, reducer: Computation) -> Function:
    """The exported `abi.Combine` for a reducer."""

    def define() -> Function:
        type, name = reducer.root.shape.type, module.fresh_name("combine")
        lanes = 4 * module.target.lanes(type) if type.bytes >= 2 else module.target.vector_bytes
        with module.function(name, [POINTER, POINTER, POINTER, S64], export=True) as f:
            out, left, right = (Pointer(address, type) for address in f.parameters[:3])
            count = f.parameters[3]
            for start, limit, width in (0, count & -lanes, lanes), (count & -lanes, count, 1):
                with f.loop(start, limit, width) as first:
                    at = first + Index.lane(width)
                    [out[at]] = Reader(f, lambda _: None).apply(reducer, left[at], right[at])
        return f

    return module.shared(reducer, define)


@contextmanager
def flushing_subnormals(f: Function, enabled: bool) -> Iterator[None]:
    """Treats subnormal floats as zero within the block."""
    if not enabled:
        yield
    elif f.target.is_x86:
        mode = Pointer.on_stack(f, U32, 2)
        f.call("llvm.x86.sse.stmxcsr", mode.address)
        mode[1] = mode[0] | _X86_FLUSH_BITS
        f.call("llvm.x86.sse.ldmxcsr", (mode + 1).address)
        yield
        f.call("llvm.x86.sse.ldmxcsr", mode.address)
    else:
        before = f.call("llvm.aarch64.get.fpcr", returns=U64)
        f.call("llvm.aarch64.set.fpcr", before | _ARM_FLUSH_BIT)
        yield
        f.call("llvm.aarch64.set.fpcr", before)
