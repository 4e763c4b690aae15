"""Single-producer, single-consumer ring buffers of whole values, in shared memory.

A ring has two halves, each followed by sparse memory. A value is never split: the last one of a
half runs on past its end, and counts only as the rest of that half. So values of any size fit, and
one can be written while another is read. The overhang is safe to write, because the end of a half
is free only once its last value of the previous lap has been taken.

The producer publishes a value by moving `tail`, and the consumer frees it by moving `head`. Neither
waits in between, so a timeout or an abort never leaves half a value.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from compiler.hlo.types import U8
from compiler.lir.function import Function
from compiler.lir.index import Index
from compiler.lir.value import Value
from transport.native import records, routines
from transport.native.pages import use_huge_pages
from transport.native.records import CACHE_LINE_BYTES, CLOSED_BIT, RingHeader, Waiter
from transport.native.routines import Record, check, copy, count, return_if, routine, words
from transport.native.waits import advance, notify, wait, wait_for, wake
from transport.status import Code

_ANY_BYTES = (1 << 63) - 1
_WARM_BYTES, _SMALL_BYTES = 1 << 20, 4 << 10
MIN_STREAMED_BYTES = 1 << 20  # the reader gets to these only after they have left the caches


@routine(int, int, int)
def _stream(f: Function, target: Value, source: Value, nbytes: Value) -> None:
    """Copies with non-temporal stores, so lines are not first fetched from their last reader."""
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


def _copy_to_ring(target: Value, source: Value, nbytes: Value) -> None:
    f = target.f
    with f.when(nbytes < MIN_STREAMED_BYTES):
        copy(target, source, nbytes)
    with f.when(nbytes >= MIN_STREAMED_BYTES):
        _stream(f, target, source, nbytes)


def _header(ring: Record, position: Value) -> Record:
    half = ring.capacity >> 1
    start = (position & half).ne(0).select(ring.spacing, 0)
    data = ring.address + records.RING_DATA_OFFSET + start
    return Record(records.ValueHeader, data + (position & half - 1))


def _within_half(ring: Record, position: Value, nbytes: Value) -> Value:
    """The position `nbytes` further on, or the end of its half if that comes first."""
    return (position + nbytes).min((position | (ring.capacity >> 1) - 1) + 1)


def _use_huge_pages_on_crossing(header: Record, format: Record, waiter: Record) -> None:
    """Asks for huge pages when a value reaches into a new one, so a quiet ring stays small."""
    start = header.address & -records.HUGE_PAGE_BYTES
    nbytes = header.address - start + format.stride
    use_huge_pages(start.f, start, nbytes, waiter.at("huge_page_backoff"))


def _position(ring: Record, end: str) -> Value:
    return ring.counter(end).atomic_load("seq_cst")


def _state_since(ring: Record, state: Value) -> Value:
    """The ring's state now. Returns from the function if it was reset since it had `state`."""
    current = ring.at("state").atomic_load()
    return_if((current ^ state) > CLOSED_BIT, Code.RESET)
    return current


class _Transfer(NamedTuple):
    """The parameters of a routine that puts or takes `rows` values."""

    ring: Record
    waiter: Record
    state: Value  # of the ring when the call began
    format: Record
    leaves: Value  # the address of an address for each leaf, where its rows lie
    rows: Value


def _for_leaves(transfer: _Transfer, row: Value, data: Value, move: Callable[..., None]) -> None:
    """Calls `move(in the ring, in the caller's stacked leaves, nbytes)` for one value's leaves."""
    f, format = row.f, transfer.format
    cursor = f.variable(data)
    with count(f, format.leaf_count) as leaf:
        nbytes = words(format.leaf_bytes)[leaf]
        move(cursor.get(), words(transfer.leaves)[leaf] + row * nbytes, nbytes)
        cursor.set(cursor.get() + nbytes)


@routine(RingHeader, Waiter, int, int)
def _await_room(f: Function, ring: Record, waiter: Record, state: Value, end: Value) -> None:
    def has_room(head: Value) -> Value:
        return_if((_state_since(ring, state) & CLOSED_BIT).ne(0), Code.CLOSED)
        return end - head <= ring.capacity

    with f.when(~has_room(_position(ring, "head"))):
        notify(f, ring.part("tail"))
        half_empty = _position(ring, "tail") - (ring.capacity >> 1)
        wait(waiter, ring.part("head"), has_room, half_empty.max(end - ring.capacity))


def _bytes_to_take(ring: Record, tail: Value, format: Record) -> Value:
    """A small value that is being waited for takes the rest of a half whose start has been used.

    It is about to be freed, so that costs no room, and a ring that often runs empty keeps to its
    first pages.
    """
    is_far = ((tail & (ring.capacity >> 1) - 1) >= _WARM_BYTES) & (format.stride < _SMALL_BYTES)
    nbytes = tail.f.variable(format.stride)
    with tail.f.when(is_far & ring.part("tail").at("asleep").atomic_load().ne(0), rarely=True):
        nbytes.set(_position(ring, "head").eq(tail).select(ring.capacity, format.stride))
    return nbytes.get()


@contextmanager
def _appending(f: Function, transfer: _Transfer) -> Iterator[Value]:
    """Gives the address at which to write the next value's leaves, and then publishes it."""
    ring, waiter, state, format, *_ = transfer
    tail = _position(ring, "tail")
    end = _within_half(ring, tail, _bytes_to_take(ring, tail, format))
    check(_await_room(f, ring, waiter, state, end))
    ring.at("writing").atomic_store(1, "seq_cst")  # see `trim`
    with f.when(_position(ring, "trimming").ne(0), rarely=True):
        check(wait_for(f, waiter, ring.part("trimming"), 0))
    header = _header(ring, tail)
    _use_huge_pages_on_crossing(header, format, waiter)
    header.next, header.fingerprint = end, format.fingerprint
    described, has_references = format.description_bytes, format.has_references
    header.description_bytes, header.has_references = described, has_references
    copy(header.end_address, format.description, format.description_bytes)
    yield header.end_address + format.description_bytes
    ring.put_count += 1
    ring.counter("tail").atomic_store(end, "seq_cst")
    ring.at("writing").atomic_store(0)


def _for_each_row(wakes: str) -> Callable[[Callable[..., None]], routines.NativeRoutine]:
    """Turns `body(f, transfer, row)` into a routine that moves the rows from `waiter.moved` on.

    It wakes the other end, which waits on the position `wakes`, only once.
    """
    parameters = RingHeader, Waiter, int, records.FormatRecord, int, int

    def decorate(body: Callable[..., None]) -> routines.NativeRoutine:
        def write_row(f: Function, ring: Record, waiter: Record, *rest: Any) -> None:
            body(f, _Transfer(ring, waiter, *rest), waiter.moved)

        def write_rows(f: Function, ring: Record, waiter: Record, *rest: Value) -> None:
            rows = rest[-1]
            code = f.variable(rows.like(int(Code.OK)))
            with f.repeat() as moving:
                moving.exit_if(waiter.moved >= rows)
                code.set(move_row(f, ring, waiter, *rest))
                moving.exit_if(code.get().ne(Code.OK))
                waiter.moved += 1
            notify(f, ring.part(wakes))
            f.return_(code.get())

        move_row = routines.NativeRoutine(body.__name__, write_row, parameters)
        return routines.NativeRoutine(f"{body.__name__}_rows", write_rows, parameters)

    return decorate


@_for_each_row(wakes="tail")
def put(f: Function, transfer: _Transfer, row: Value) -> None:
    """Enqueues values from the stacked leaves."""
    with _appending(f, transfer) as data:
        _for_leaves(transfer, row, data, _copy_to_ring)


@routine(int, int, int, int, int, int)
def _gather(
    f: Function, out: Value, table: Value, limit: Value, numbers: Value, rows: Value, nbytes: Value
) -> None:
    """Copies numbered rows of `nbytes` each. One that starts outside [0, limit] gives zeros."""
    with count(f, rows) as row:
        offset = words(numbers)[row] * nbytes
        is_inside = (offset >= 0) & (offset <= limit)
        with f.when(is_inside):
            copy(out + row * nbytes, table + offset, nbytes)
        with f.when(~is_inside, rarely=True):
            routines.call(f, "memset", out + row * nbytes, 0, nbytes)


@_for_each_row(wakes="tail")
def put_gathered(f: Function, transfer: _Transfer, row: Value) -> None:
    """Like `put`, but gathers each leaf from numbered rows of a table.

    `leaves` has four words for each leaf: the addresses of the table and of the numbers, the table
    rows in a value, and the bytes in each. A negative number stands for zeros.
    """
    with _appending(f, transfer) as data:
        cursor = f.variable(data)
        with count(f, transfer.format.leaf_count) as leaf:
            table, numbers, picks, nbytes = (words(transfer.leaves)[leaf * 4 + n] for n in range(4))
            _gather(f, cursor.get(), table, _ANY_BYTES, numbers + row * picks * 8, picks, nbytes)
            cursor.set(cursor.get() + picks * nbytes)


@routine(RingHeader, Waiter, int, int)
def await_value(f: Function, ring: Record, waiter: Record, state: Value, nbytes: Value) -> None:
    """Waits until the ring holds a value. Asleep, it asks to be woken once `nbytes` have come."""
    head = _position(ring, "head")

    def has_value(tail: Value) -> Value:
        with f.when((_state_since(ring, state) & CLOSED_BIT).ne(0), rarely=True):
            # Read again, as `tail` may be from before the last value that preceded the close.
            return_if(_position(ring, "tail").eq(head), Code.CLOSED)
        return tail.ne(head)

    with f.when(~has_value(_position(ring, "tail"))):
        notify(f, ring.part("head"))
        wanted = _within_half(ring, head, nbytes)
        wait(waiter, ring.part("tail"), has_value, wanted)


@routine(records.ControlBlock, records.FormatRecord, int, int, int)
def _gather_references(
    f: Function, memory: Record, format: Record, leaves: Value, row: Value, data: Value
) -> None:
    """Copies out a value whose leaves refer to shared tables. It trusts no number; see `take`."""
    cursor = f.variable(data)
    with count(f, format.leaf_count) as leaf:
        prefix = Record(records.TableReference, cursor.get())
        nbytes = words(format.leaf_bytes)[leaf]
        out, table = words(leaves)[leaf] + row * nbytes, prefix.table.min(memory.heap_bytes)
        with f.when(table < 0):
            copy(out, prefix.end_address, nbytes)
            cursor.set(prefix.end_address + nbytes)
        with f.when(table >= 0):
            rows = prefix.row_count.min(nbytes).max(1)
            start, limit = memory.address + records.HEAP_OFFSET + table, memory.heap_bytes - table
            _gather(f, out, start, limit - nbytes / rows, prefix.end_address, rows, nbytes / rows)
            cursor.set(prefix.end_address + rows * 8)


@_for_each_row(wakes="head")
def take(f: Function, transfer: _Transfer, row: Value) -> None:
    """Dequeues values into the stacked leaves: the inverse of `put`."""
    ring, waiter, state, format, leaves, rows = transfer
    head = _position(ring, "head")
    check(await_value(f, ring, waiter, state, (rows - row - 1) * format.stride + 1))
    header = _header(ring, head)
    return_if(header.fingerprint.ne(format.fingerprint), Code.WRONG_SHAPE)
    # After a reset the header may hold anything; the swap below then fails.
    data = header.end_address + header.description_bytes.max(0).min(records.MAX_DESCRIPTION_BYTES)
    has_references = header.has_references.ne(0)
    with f.when(has_references):
        return_if(waiter.table_memory.eq(0), Code.WRONG_SHAPE)
        _gather_references(f, waiter.table_memory, format, leaves, row, data)
    with f.when(~has_references):
        _use_huge_pages_on_crossing(header, format, waiter)
        _for_leaves(transfer, row, data, lambda ours, theirs, n: copy(theirs, ours, n))
    freed = ring.counter("head").compare_and_swap(head, header.next)
    return_if(freed.ne(head), Code.RESET)
    ring.taken_count += 1


def _wake_both_ends(f: Function, ring: Record) -> None:
    wake(f, ring.part("head"))
    wake(f, ring.part("tail"))


@routine(RingHeader)
def close(f: Function, ring: Record) -> None:
    ring.at("state").atomic_update("or", CLOSED_BIT)
    _wake_both_ends(f, ring)


@routine(RingHeader)
def reset(f: Function, ring: Record) -> None:
    """Empties and reopens a ring. `head` only grows, so a consumer in mid-value fails its swap."""
    ring.at("state").atomic_update("add", 2)  # first, or a blocked producer would use the room
    ring.counter("head").atomic_update("max", _position(ring, "tail"))
    ring.put_count = ring.taken_count = 0
    ring.at("state").atomic_update("and", ~CLOSED_BIT)
    _wake_both_ends(f, ring)


@routine(RingHeader, int)
def trim(f: Function, ring: Record, data_bytes: Value) -> None:
    """Releases an empty ring's pages, or returns BUSY.

    This and the producer each raise a flag and then read the other's, so they never both go on.
    """
    ring.counter("trimming").atomic_store(1, "seq_cst")
    quiet = ring.at("writing").atomic_load("seq_cst").eq(0)
    unused = quiet & _position(ring, "tail").eq(_position(ring, "head"))
    with f.when(unused):
        routines.call(
            f, "madvise", ring.address + records.RING_PAGES_OFFSET, data_bytes, mmap.MADV_REMOVE
        )
    advance(f, ring.part("trimming"), 0)
    return_if(~unused, Code.BUSY)
