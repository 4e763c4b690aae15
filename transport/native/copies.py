"""Copies into a ring, which another core reads only after the caches have moved on."""

from __future__ import annotations

from compiler.hlo.types import U8
from compiler.lir.function import Function
from compiler.lir.index import Index
from compiler.lir.value import Value
from transport.native.records import CACHE_LINE_BYTES
from transport.native.routines import copy, count, routine, words

MIN_STREAMED_BYTES = 1 << 20


@routine(int, int, int)
def _stream(f: Function, target: Value, source: Value, nbytes: Value) -> None:
    """Writes whole lines past the caches, so they are not first fetched from their last reader."""
    head = -target & CACHE_LINE_BYTES - 1
    end = head + (nbytes - head & -CACHE_LINE_BYTES)
    copy(target, source, head)
    with count(f, (end - head) / CACHE_LINE_BYTES) as line:
        at = head + line * CACHE_LINE_BYTES
        data = words(source + at).cast(U8)[Index.lane(CACHE_LINE_BYTES)]
        place = f"{words(target + at).address}, align {CACHE_LINE_BYTES}"
        f.statement(f"store {data}, {place}, !nontemporal !{{i32 1}}")
    copy(target + end, source + end, nbytes - end)
    if f.target.is_x86:  # where such stores are not ordered before a later release
        f.call("llvm.x86.sse.sfence")


def copy_to_ring(target: Value, source: Value, nbytes: Value) -> None:
    f = target.f
    with f.when(nbytes < MIN_STREAMED_BYTES):
        copy(target, source, nbytes)
    with f.when(nbytes >= MIN_STREAMED_BYTES):
        _stream(f, target, source, nbytes)
