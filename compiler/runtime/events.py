"""The generated functions that record the events of a timeline, for programs and for workers."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from compiler.hlo.types import S64, U64
from compiler.lir.function import Function, shared_function
from compiler.lir.memory import Pointer
from compiler.lir.value import POINTER, Value
from compiler.runtime import abi


@shared_function("mark", [POINTER, S64])
def mark(f: Function, runtime: Value, step: Value) -> None:
    """Adds the start of a step to the run's `abi.EventRing`, if it has one."""
    with _event_ring(f, runtime) as ring:
        _append(ring, (step, f.cycles().bitcast(S64)))


@shared_function("mark_bucket", [POINTER, S64, S64, S64])
def mark_bucket(f: Function, runtime: Value, site: Value, began: Value, ended: Value) -> None:
    """Likewise adds the cycles between which the bucket of a start site was reduced."""
    with _event_ring(f, runtime) as ring:
        first = site * -2 + abi.BUCKET_BEGAN
        _append(ring, (first, began), (first - 1, ended))


@contextmanager
def _event_ring(f: Function, runtime: Value) -> Iterator[Pointer]:
    ring = Pointer(Pointer(runtime, POINTER)[abi.word("events")], S64)
    with f.when(ring.address.bitcast(U64).ne(0)):
        yield ring


def _append(ring: Pointer, *events: tuple[Value, Value]) -> None:
    mask, count = ring[0], ring[1]
    for step, cycle in events:
        event = ring + ctypes.sizeof(abi.EventRing) // 8 + (count & mask) * 2
        event[0], event[1], count = step, cycle, count + 1
        (ring + 1).atomic_store(count, "release")  # it may be read during the run
