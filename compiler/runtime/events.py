"""The generated function that records an event of a timeline, for programs and for workers."""

import ctypes

from compiler.hlo.types import S64, U64
from compiler.lir.function import Function, shared_function
from compiler.lir.memory import Pointer
from compiler.lir.value import POINTER, Value
from compiler.runtime import abi


@shared_function("mark", [POINTER, S64])
def mark(f: Function, runtime: Value, step: Value) -> None:
    """Adds the start of a step to the run's `abi.EventRing`, if it has one."""
    ring = Pointer(Pointer(runtime, POINTER)[abi.word("events")], S64)
    with f.when(ring.address.bitcast(U64).ne(0)):
        mask, count = ring[0], ring[1]
        event = ring + ctypes.sizeof(abi.EventRing) // 8 + (count & mask) * 2
        event[0], event[1] = step, f.cycles().bitcast(S64)
        (ring + 1).atomic_store(count + 1, "release")  # it may be read during the run
