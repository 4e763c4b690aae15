"""Adds events to a timeline's ring. Workers need this, so it imports little of the compiler."""

import ctypes

from compiler.hlo.types import S64, U64
from compiler.lir.function import Function
from compiler.lir.memory import Pointer
from compiler.lir.module import Module
from compiler.lir.value import POINTER
from compiler.runtime import abi


def mark(module: Module) -> Function:
    """`mark(runtime, step)` adds an event to the run's `abi.EventRing`, if it has one."""

    def define() -> Function:
        with module.function("mark", [POINTER, S64]) as f:
            ring = Pointer(Pointer(f.parameters[0], POINTER)[abi.word("events")], S64)
            with f.when(ring.address.bitcast(U64).ne(0)):
                mask, count = ring[0], ring[1]
                event = ring + ctypes.sizeof(abi.EventRing) // 8 + (count & mask) * 2
                event[0], event[1] = f.parameters[1], f.cycles().bitcast(S64)
                (ring + 1).atomic_store(count + 1, "release")  # it may be read during the run
        return f

    return module.shared("mark", define)
