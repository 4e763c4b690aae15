"""Both ends of a launch: posting a request to devices, and a device's loop that serves them."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from compiler.lir.function import Function
from compiler.lir.value import POINTER, Value
from compiler.runtime import abi, events
from transport.native import records
from transport.native.pages import enlarge_pages
from transport.native.records import Binding, Control, Crew, DeviceRecord, Peer, Request, Waiter
from transport.native.routines import (
    Record,
    call,
    call_for_code,
    check,
    copy,
    count,
    each,
    return_if,
    routine,
    word,
    words,
)
from transport.native.waits import advance, notify, now, wait, wait_for
from transport.status import Code, ExecutorState

# Each run counts its meetings from a multiple of 2**64 / golden ratio. Those lie far apart, so no
# stamp that an aborted run left in a mailbox can pass for a later one.
_STAMP_SPACING = 0x9E3779B97F4A7C15
_STAMP_GAP_MICROSECONDS = 200


def _value(control: Record, counter: str) -> Value:
    return control.part(counter).at("value").atomic_load()


@contextmanager
def _each_control(crew: Record) -> Iterator[Record]:
    with count(crew.address.f, crew.count) as number:
        yield Record(Control, words(crew.memories)[number])


@routine(Crew, Request, int)
def post(f: Function, crew: Record, request: Record, arguments: Value) -> None:
    """Asks every device for the same run, or none of them if one is busy."""
    return_if(request.argument_count > records.MAX_ARGUMENTS, Code.WRONG_SHAPE)
    with _each_control(crew) as control:
        return_if(_value(control, "posted").ne(_value(control, "finished")), Code.BUSY)
    with _each_control(crew) as control:
        copy(control.part("request").address, request.address, word(f, ctypes.sizeof(Request)))
        copy(control.address + records.ARGUMENTS_OFFSET, arguments, request.argument_count * 8)
        with f.when(control.abort.ne(0)):  # a needless store would take the line from the device
            control.abort = 0
        control.part("posted").at("value").atomic_update("add", 1)
    with _each_control(crew) as control:  # only now, as a device that wakes may take this core
        notify(f, control.part("posted"))


@routine(Crew)
def await_all(f: Function, crew: Record) -> None:
    """Returns the longest run's nanoseconds if all ended well, and otherwise -1."""
    longest, failed = f.variable(word(f, 0)), f.variable(word(f, 0))
    crew.cycles = 0
    with _each_control(crew) as control:
        code = wait_for(f, crew.waiter, control.part("finished"), _value(control, "posted"))
        return_if(code.ne(Code.OK), -1)
        longest.set(longest.get().max(control.nanoseconds))
        failed.set(failed.get() | control.code)
        crew.cycles = crew.cycles.max(control.cycles)
    f.return_(failed.get().eq(Code.OK).select(longest.get(), -1))


@routine(Crew, Request, int, int)
def post_and_await(
    f: Function, crew: Record, request: Record, arguments: Value, timeout_ns: Value
) -> None:
    """As `await_all`, or minus the code of a refusal. Each device may need a nap of its own."""
    code = post(f, crew, request, arguments)
    return_if(code.ne(Code.OK), -code)
    waiter = Record(Waiter, crew.waiter)
    waiter.naps_left = (timeout_ns > 0).select(crew.count + 1, 0)
    waiter.nap_ns, waiter.yield_ns = timeout_ns / (crew.count + 1), crew.yield_ns
    f.return_(await_all(f, crew))


def _resolve(f: Function, pointers: Value, base: Value, offsets: Value, total: Value) -> None:
    with count(f, total) as leaf:
        words(pointers)[leaf] = base + words(offsets)[leaf]


def _prepare_pages(f: Function, device: Record, binding: Record, block: Value) -> None:
    backoff = device.part("waiter").at("backoff")
    enlarge_pages(f, block, binding.result_bytes, backoff)
    with f.when(binding.arena_bytes > device.enlarged_arena_bytes):
        enlarge_pages(f, device.arena, binding.arena_bytes, backoff)
        device.enlarged_arena_bytes = binding.arena_bytes


def _stamp(f: Function, ring: Record) -> None:
    ring.last_ns, ring.last_cycle = now(f), f.cycles()


def _open_ring(f: Function, ring: Record) -> None:
    """Two stamps give the counter's rate at once, since the first run may never end."""
    with f.when(ring.first_ns.eq(0)):
        ring.first_ns, ring.first_cycle = now(f), f.cycles()
        call(f, "usleep", _STAMP_GAP_MICROSECONDS)
        _stamp(f, ring)


@routine(DeviceRecord, Request)
def _execute(f: Function, device: Record, request: Record) -> None:
    address = (words(device.bindings) + (request.slot & records.MAX_SLOTS - 1)).atomic_load()
    return_if(address.eq(0), Code.UNBOUND)
    binding, heap = Record(Binding, address), device.memory + records.HEAP_OFFSET
    # The offsets become pointers where they lie; the next request writes them afresh.
    arguments = device.memory + records.ARGUMENTS_OFFSET
    _resolve(f, arguments, heap, arguments, request.argument_count)
    block = heap + request.result_block
    _resolve(f, binding.results, block, binding.result_offsets, binding.result_count)
    _prepare_pages(f, device, binding, block)
    runtime = Record(abi.Runtime, binding.runtime)
    runtime.seed, runtime.draws = request.seed, 0
    runtime.counters = (request.counters < 0).select(
        binding.spare_counters, heap + request.counters
    )
    runtime.events = (request.events < 0).select(0, heap + request.events)
    with each(Peer, device.peers, device.replica_count) as peer:
        peer.stamp = request.run * _STAMP_SPACING
    parameters = runtime, arguments, binding.results, device.arena, binding.constants
    with f.when(runtime.events.ne(0), rarely=True):
        _open_ring(f, Record(abi.EventRing, runtime.events))
    code = call_for_code(f, binding.function, *parameters)
    with f.when(runtime.events.ne(0), rarely=True):
        closing = code.eq(Code.OK).select(word(f, abi.RUN_ENDED), abi.RUN_STOPPED)
        f.call(events.mark(f.module), runtime.address.bitcast(POINTER), closing)
        _stamp(f, Record(abi.EventRing, runtime.events))
    f.return_(code)


@routine(DeviceRecord)
def _await_request(f: Function, device: Record) -> None:
    control = Record(Control, device.memory)
    finished = _value(control, "finished")
    idler = Record(Waiter, device.idler)
    idler.naps_left = 1
    wait(idler, control.part("posted"), lambda n: n.ne(finished), finished + 1)


@routine(DeviceRecord)
def serve(f: Function, device: Record) -> None:
    """Runs requests until the device is stopped, or has been idle for one long nap."""
    control = Record(Control, device.memory)
    request, whereabouts = control.part("request"), control.part("whereabouts")
    with f.repeat():
        check(_await_request(f, device))
        whereabouts.run, whereabouts.visits = request.run, 0
        whereabouts.site = whereabouts.peer = whereabouts.peer_site = -1
        whereabouts.activity = ExecutorState.COMPUTING
        start, first_cycle = now(f), f.cycles()
        code = _execute(f, device, request)
        cycles, nanoseconds = f.cycles() - first_cycle, now(f) - start
        whereabouts.code, whereabouts.activity = code, ExecutorState.IDLE
        control.code, control.nanoseconds, control.cycles = code, nanoseconds, cycles
        advance(f, control.part("finished"), _value(control, "posted"))
