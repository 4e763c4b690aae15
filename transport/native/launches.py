"""The native code of a launch: posting a request to devices, and the loop that serves it."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from compiler.lir.function import Function
from compiler.lir.memory import Pointer
from compiler.lir.value import POINTER, Value
from compiler.runtime import abi, events
from transport.native import records, routines
from transport.native.buckets import await_all_buckets
from transport.native.pages import use_huge_pages
from transport.native.records import ControlBlock, DeviceRecord, LaunchGroup, LaunchRequest
from transport.native.routines import Record, check, copy, count, return_if, routine, words
from transport.native.waits import advance, notify, now, wait, wait_for
from transport.status import Code, ExecutorState

# Each run numbers its barriers from a multiple of 2**64 / golden ratio. Those lie far apart, so no
# sequence number that an aborted run left in a slot can pass for a later one.
_SEQUENCE_SPACING = 0x9E3779B97F4A7C15
_SAMPLE_GAP_MICROSECONDS = 200
_REQUEST_BYTES = ctypes.sizeof(LaunchRequest)


@contextmanager
def _each_control(group: Record) -> Iterator[Record]:
    with count(group.address.f, group.count) as number:
        yield Record(ControlBlock, words(group.memories)[number])


@routine(LaunchGroup, LaunchRequest, int)
def post(f: Function, group: Record, request: Record, offsets: Value) -> None:
    """Posts the same request to every device, or to none if one is busy."""
    leaves = request.argument_count + request.result_count
    return_if(leaves > records.MAX_ARGUMENTS, Code.WRONG_SHAPE)
    with _each_control(group) as control:
        posted = control.counter("posted").atomic_load()
        return_if(posted.ne(control.counter("finished").atomic_load()), Code.BUSY)
    with _each_control(group) as control:
        copy(control.part("request").address, request.address, routines.word(f, _REQUEST_BYTES))
        copy(control.address + records.ARGUMENTS_OFFSET, offsets, leaves * 8)
        with f.when(control.abort.ne(0)):  # a needless store would take the line from the device
            control.abort = 0
        control.counter("posted").atomic_update("add", 1)
    with _each_control(group) as control:  # only now, as a device that wakes may take this core
        notify(f, control.part("posted"))


@routine(LaunchGroup)
def await_all(f: Function, group: Record) -> None:
    """Waits for every device. Returns the longest run's nanoseconds, or -1 unless all succeeded."""
    longest, failed = f.variable(routines.word(f, 0)), f.variable(routines.word(f, 0))
    group.cycles = 0
    with _each_control(group) as control:
        posted = control.counter("posted").atomic_load()
        return_if(wait_for(f, group.waiter, control.part("finished"), posted).ne(Code.OK), -1)
        longest.set(longest.get().max(control.nanoseconds))
        failed.set(failed.get() | control.code)
        group.cycles = group.cycles.max(control.cycles)
    f.return_(failed.get().eq(Code.OK).select(longest.get(), -1))


@routine(LaunchGroup, LaunchRequest, int, int)
def post_and_await(
    f: Function, group: Record, request: Record, offsets: Value, timeout_ns: Value
) -> None:
    """Posts a request, and returns what `await_all` does, or minus the code of a refusal.

    The timeout is divided up, as the wait for each device may need a sleep of its own.
    """
    code = post(f, group, request, offsets)
    return_if(code.ne(Code.OK), -code)
    waiter = Record(records.Waiter, group.waiter)
    waiter.sleeps_left = (timeout_ns > 0).select(group.count + 1, 0)
    waiter.sleep_ns, waiter.yield_ns = timeout_ns / (group.count + 1), group.yield_ns
    f.return_(await_all(f, group))


def _fill_aliases(
    f: Function, binding: Record, arguments: Value, results: Value, backoff: Pointer
) -> None:
    """Copies each argument that the program overwrites, unless the request gave it up."""
    with routines.each(records.AliasRecord, binding.aliases, binding.alias_count) as alias:
        source, target = words(arguments)[alias.argument], words(results)[alias.result]
        with f.when(source.ne(target)):
            use_huge_pages(f, target, alias.nbytes, backoff)
            copy(target, source, alias.nbytes)
            words(arguments)[alias.argument] = target


def _prepare_pages(
    f: Function, device: Record, binding: Record, results: Value, backoff: Pointer
) -> None:
    """Asks for huge pages for the arena, and for each run of results that lie side by side."""
    start, end = f.variable(routines.word(f, 0)), f.variable(routines.word(f, 0))
    with count(f, binding.fresh_count) as leaf:
        address, nbytes = words(results)[leaf], words(binding.fresh_bytes)[leaf]
        gap = address - end.get()
        with f.when((gap < 0) | (gap > abi.ALIGNMENT)):
            use_huge_pages(f, start.get(), end.get() - start.get(), backoff)
            start.set(address)
        end.set(address + nbytes)
    use_huge_pages(f, start.get(), end.get() - start.get(), backoff)
    with f.when(binding.arena_bytes > device.huge_arena_bytes):
        use_huge_pages(f, device.arena, binding.arena_bytes, backoff)
        device.huge_arena_bytes = binding.arena_bytes


def _sample_clocks(f: Function, ring: Record) -> None:
    ring.last_ns, ring.last_cycle = now(f), f.cycles()


def _open_ring(f: Function, ring: Record) -> None:
    """Samples both clocks twice to find the cycle counter's rate, as the run may never end."""
    with f.when(ring.first_ns.eq(0)):
        ring.first_ns, ring.first_cycle = now(f), f.cycles()
        routines.call(f, "usleep", _SAMPLE_GAP_MICROSECONDS)
        _sample_clocks(f, ring)


@routine(DeviceRecord, LaunchRequest)
def _execute(f: Function, device: Record, request: Record) -> None:
    address = (words(device.bindings) + (request.slot & records.MAX_SLOTS - 1)).atomic_load()
    return_if(address.eq(0), Code.UNBOUND)
    binding, heap = Record(records.Binding, address), device.memory + records.HEAP_OFFSET
    # The offsets become pointers where they lie; the next request writes them afresh.
    arguments = device.memory + records.ARGUMENTS_OFFSET
    with count(f, request.argument_count + request.result_count) as leaf:
        words(arguments)[leaf] = heap + words(arguments)[leaf]
    results = arguments + request.argument_count * 8
    backoff = device.part("waiter").at("huge_page_backoff")
    _prepare_pages(f, device, binding, results, backoff)
    _fill_aliases(f, binding, arguments, results, backoff)
    runtime = Record(abi.Runtime, binding.runtime)
    runtime.seed, runtime.draws = request.seed, 0
    is_counted = request.counters >= 0
    runtime.counters = is_counted.select(heap + request.counters, binding.spare_counters)
    runtime.events = (request.events < 0).select(0, heap + request.events)
    with routines.each(records.Peer, device.peers, device.replica_count) as peer:
        peer.sequence = request.run * _SEQUENCE_SPACING
    parameters = runtime, arguments, results, device.arena, binding.constants
    with f.when(runtime.events.ne(0), rarely=True):
        _open_ring(f, Record(abi.EventRing, runtime.events))
    code = routines.call_for_code(f, binding.function, *parameters)
    with f.when(await_all_buckets(f, device).ne(Code.OK), rarely=True):  # if the run ended early
        Record(records.BucketQueue, device.buckets).code = Code.OK
    with f.when(runtime.events.ne(0), rarely=True):
        closing = code.eq(Code.OK).select(routines.word(f, abi.RUN_ENDED), abi.RUN_STOPPED)
        f.call(events.mark(f.module), runtime.address.bitcast(POINTER), closing)
        _sample_clocks(f, Record(abi.EventRing, runtime.events))
    f.return_(code)


@routine(DeviceRecord)
def _await_request(f: Function, device: Record) -> None:
    control = Record(ControlBlock, device.memory)
    finished = control.counter("finished").atomic_load()
    idle_waiter = Record(records.Waiter, device.idle_waiter)
    idle_waiter.sleeps_left = 1
    wait(idle_waiter, control.part("posted"), lambda n: n.ne(finished), finished + 1)


@routine(DeviceRecord)
def serve(f: Function, device: Record) -> None:
    """Runs requests until the device is stopped, or has been idle for one long sleep."""
    control = Record(ControlBlock, device.memory)
    request, status = control.part("request"), control.part("status")
    with f.repeat():
        check(_await_request(f, device))
        status.run, status.visits = request.run, 0
        status.site = status.peer = status.peer_site = -1
        status.state = ExecutorState.COMPUTING
        start, first_cycle = now(f), f.cycles()
        code = _execute(f, device, request)
        cycles, nanoseconds = f.cycles() - first_cycle, now(f) - start
        status.code, status.state = code, ExecutorState.IDLE
        control.code, control.nanoseconds, control.cycles = code, nanoseconds, cycles
        advance(f, control.part("finished"), control.counter("posted").atomic_load())
