"""The entry points of `compiler.runtime.abi`. Each records its site, and then does its work."""

from __future__ import annotations

from compiler.lir.function import Function
from compiler.lir.value import Value
from compiler.runtime.abi import Entry
from transport.native import records, rings
from transport.native.collectives import run_schedule
from transport.native.records import Binding
from transport.native.routines import NativeRoutine, Record, call_for_code, check, element, routine
from transport.native.waits import wait


def _enter(binding: Record, number: Value) -> tuple[Record, Record]:
    """Records the visit, with plain stores to a cache line of its own. Returns device and site."""
    device = Record(records.DeviceRecord, binding.device)
    site = element(records.SiteRecord, binding.sites, number)
    status = Record(records.ControlBlock, device.memory).part("status")
    site.visits = site.run.eq(status.run).select(site.visits, 0) + 1
    site.run = status.run
    status.site, status.visits, status.peer = number, site.visits, -1
    status.progress += 1
    return device, site


def _move_value(
    f: Function, move: NativeRoutine, device: Record, site: Record, buffers: Value
) -> None:
    waiter, route = device.part("waiter"), Record(records.RouteRecord, site.route)
    wait(waiter, route.part("ring"), lambda address: address.ne(0), buffers.like(1))
    ring = Record(records.RingHeader, route.counter("ring").atomic_load())
    state = ring.at("state").atomic_load()  # first, or a reset after the fetch would go unseen
    with f.when(route.fetch.ne(0), rarely=True):
        check(call_for_code(f, route.fetch))
    waiter.moved = 0
    check(move(f, ring, waiter, state, site.format, buffers, 1))


def _call_back(f: Function, site: Record, number: Value, buffers: Value) -> None:
    f.return_(call_for_code(f, site.callback, 0, number, buffers))


@routine(Binding, int, int)
def receive(f: Function, binding: Record, number: Value, buffers: Value) -> None:
    device, site = _enter(binding, number)
    _move_value(f, rings.take, device, site, buffers)
    with f.when(site.callback.ne(0), rarely=True):
        _call_back(f, site, number, buffers)


@routine(Binding, int, int)
def send(f: Function, binding: Record, number: Value, buffers: Value) -> None:
    _move_value(f, rings.put, *_enter(binding, number), buffers)


@routine(Binding, int, int)
def collective(f: Function, binding: Record, number: Value, buffers: Value) -> None:
    device, site = _enter(binding, number)
    f.return_(run_schedule(f, device, site.schedule, number, buffers))


@routine(Binding, int, int)
def host_call(f: Function, binding: Record, number: Value, buffers: Value) -> None:
    _call_back(f, _enter(binding, number)[1], number, buffers)


# A feed is a channel whose route is known from the start.
ENTRY_POINTS = {
    Entry.INFEED: receive,
    Entry.OUTFEED: send,
    Entry.COLLECTIVE: collective,
    Entry.SEND: send,
    Entry.RECEIVE: receive,
    Entry.HOST_CALL: host_call,
}
