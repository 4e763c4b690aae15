"""The entry points of `compiler.runtime.abi`. Each records its site, and then does its work."""

from __future__ import annotations

from compiler.lir.function import Function
from compiler.lir.value import POINTER, Value
from compiler.runtime import events
from compiler.runtime.abi import Entry
from transport.native import buckets, records, rings
from transport.native.collectives import run_schedule
from transport.native.records import Binding
from transport.native.routines import (
    NativeRoutine,
    Record,
    call_for_code,
    check,
    element,
    return_if,
    routine,
)
from transport.native.waits import wait
from transport.status import Code


def _site(binding: Record, number: Value) -> Record:
    return element(records.SiteRecord, binding.sites, number)


def _bucket_queue(binding: Record) -> Record:
    return Record(records.BucketQueue, Record(records.DeviceRecord, binding.device).buckets)


def _enter(binding: Record, number: Value) -> tuple[Record, Record]:
    """Waits for the buckets that were started, and records the visit. Returns device and site."""
    device, site = Record(records.DeviceRecord, binding.device), _site(binding, number)
    check(buckets.await_all_buckets(number.f, device))
    buckets.record_visit(device, site, number)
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
    return_if(_site(binding, number).schedule.eq(0), Code.OK)  # its buckets do the work
    device, site = _enter(binding, number)
    f.return_(run_schedule(f, device, site.schedule, number, buffers))


@routine(Binding, int, int)
def collective_start(f: Function, binding: Record, number: Value, buffers: Value) -> None:
    site = _site(binding, number)
    return_if(site.bucket.eq(0), Code.OK)
    f.return_(buckets.start_bucket(f, _bucket_queue(binding), site, number, buffers))


@routine(Binding, int, int)
def collective_wait(f: Function, binding: Record, number: Value, buffers: Value) -> None:
    site = _site(binding, number)
    return_if(site.bucket.eq(0), Code.OK)
    bucket = Record(records.BucketRecord, site.bucket)
    check(buckets.await_buckets(f, _bucket_queue(binding), bucket.ticket))
    runtime = binding.runtime.bitcast(POINTER)
    f.call(
        events.mark_bucket(f.module), runtime, bucket.site, bucket.first_cycle, bucket.last_cycle
    )


@routine(Binding, int, int)
def host_call(f: Function, binding: Record, number: Value, buffers: Value) -> None:
    _call_back(f, _enter(binding, number)[1], number, buffers)


# A feed is a channel whose route is known from the start.
ENTRY_POINTS = {
    Entry.INFEED: receive,
    Entry.OUTFEED: send,
    Entry.COLLECTIVE: collective,
    Entry.START: collective_start,
    Entry.WAIT: collective_wait,
    Entry.SEND: send,
    Entry.RECEIVE: receive,
    Entry.HOST_CALL: host_call,
}
