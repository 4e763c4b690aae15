"""The queue of started buckets, between a device's thread and its progress thread.

The progress thread uses the device's peers, workspace and status, as the device's own thread does
at any other site. The two never do so at once, because every other entry point first waits for the
queue to empty. So the status is the progress thread's while it has work, and that is enough to
prove a deadlock: until its buckets end, a device can do nothing that another is waiting for.
"""

from __future__ import annotations

from compiler.lir.function import Function
from compiler.lir.value import Value
from transport.native import records, routines
from transport.native.collectives import run_schedule
from transport.native.records import BucketQueue, DeviceRecord, SiteRecord
from transport.native.routines import Record, check, return_if, routine, words
from transport.native.waits import advance, wait
from transport.status import Code


def record_visit(device: Record, site: Record, number: Value) -> None:
    """Puts a site in the device's status, with plain stores to a cache line of its own."""
    status = Record(records.ControlBlock, device.memory).part("status")
    site.visits = site.run.eq(status.run).select(site.visits, 0) + 1
    site.run = status.run
    status.site, status.visits, status.peer = number, site.visits, -1
    status.progress += 1


def _slot(queue: Record, ticket: Value) -> Value:
    return queue.sites + (ticket & records.MAX_STARTED_BUCKETS - 1) * 8


@routine(BucketQueue, int)
def await_buckets(f: Function, queue: Record, count: Value) -> None:
    """Waits until so many buckets have ended. Returns the code of the first that failed, if any.

    An abort does not end this wait, but the buckets, which must let go of the run's memory first.
    """
    wait(Record(records.Waiter, queue.waiter), queue.part("ended"), lambda n: n >= count, count)
    f.return_(queue.at("code").atomic_load())


def await_all_buckets(f: Function, device: Record) -> Value:
    """Emits `await_buckets` for all that were started. With no progress thread it is one test."""
    code = f.variable(routines.word(f, int(Code.OK)))
    with f.when(device.buckets.ne(0), rarely=True):
        queue = Record(BucketQueue, device.buckets)
        code.set(await_buckets(f, queue, queue.counter("started").atomic_load()))
    return code.get()


@routine(BucketQueue, SiteRecord, int, int)
def start_bucket(f: Function, queue: Record, site: Record, number: Value, buffers: Value) -> None:
    """Hands a bucket to the progress thread, unless an earlier one has failed."""
    ticket = queue.counter("started").atomic_load() + 1
    check(await_buckets(f, queue, ticket - records.MAX_STARTED_BUCKETS))
    bucket = Record(records.BucketRecord, site.bucket)
    routines.copy(bucket.buffers, buffers, bucket.buffer_count * 8)
    bucket.ticket, bucket.site, bucket.float_mode = ticket, number, f.float_mode()
    words(_slot(queue, ticket))[0] = site.address
    advance(f, queue.part("started"), ticket)


@routine(BucketQueue)
def next_bucket(f: Function, queue: Record) -> None:
    """Returns the `BucketRecord` that was started after the one being reduced, or else 0."""
    ticket = queue.counter("ended").atomic_load() + 2
    return_if(queue.counter("started").atomic_load() < ticket, 0)
    f.return_(Record(SiteRecord, words(_slot(queue, ticket))[0]).bucket)


@routine(DeviceRecord, SiteRecord)
def _reduce_bucket(f: Function, device: Record, site: Record) -> None:
    """Its waits sleep at once, since the core that it would spin on may be computing."""
    bucket, waiter = Record(records.BucketRecord, site.bucket), device.part("waiter")
    spin_ns, yield_ns = waiter.spin_ns, waiter.yield_ns
    waiter.spin_ns = waiter.yield_ns = 0
    f.set_float_mode(bucket.float_mode)
    record_visit(device, site, bucket.site)
    bucket.first_cycle = f.cycles()
    code = run_schedule(f, device, site.schedule, bucket.site, bucket.buffers)
    bucket.last_cycle = f.cycles()
    waiter.spin_ns, waiter.yield_ns = spin_ns, yield_ns
    f.return_(code)


@routine(DeviceRecord, BucketQueue, records.Waiter)
def serve_buckets(f: Function, device: Record, queue: Record, idle_waiter: Record) -> None:
    """Reduces buckets until the waiter is stopped. It skips those that follow a failure."""
    with f.repeat():
        ticket = queue.counter("ended").atomic_load() + 1
        wait(idle_waiter, queue.part("started"), lambda n: n >= ticket, ticket)
        with f.when(queue.at("code").atomic_load().eq(Code.OK)):
            site = words(_slot(queue, ticket))[0]
            queue.at("code").atomic_store(_reduce_bucket(f, device, site))
        advance(f, queue.part("ended"), ticket)
