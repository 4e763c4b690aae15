"""`parallel_for` over a pool of threads, with work stealing.

Each thread starts on its own range of the iterations, so that it touches the same data from one
loop to the next, and then steals from a few others', at growing distances. Only the caller looks at
every range. It never waits for a thread that has not begun: it does that thread's iterations and
withdraws its offer of the job, which matters when threads outnumber free cores.
"""

from __future__ import annotations

from compiler.lir.function import Function
from compiler.lir.value import Value
from transport.native.records import ACCEPTED, OFFERED, WITHDRAWN, PoolRecord, PoolThread, Waiter
from transport.native.routines import Record, call, count, routine, words
from transport.native.waits import advance, wait, wait_for
from transport.status import Code

_GRAINS_PER_THREAD = 4


def _member(pool: Record, thread: Value) -> Record:
    return Record(PoolThread, words(pool.members)[thread])


@routine(PoolRecord, PoolThread, int)
def _drain(f: Function, pool: Record, owner: Record, thread: Value) -> None:
    """Runs what is left of a range. It reads first, which leaves the line in its owner's cache."""
    cursor = owner.counter("cursor")
    with f.repeat() as taking:
        taking.exit_if(cursor.atomic_load() >= owner.end)
        begin = cursor.atomic_update("add", pool.grain, "monotonic")
        taking.exit_if(begin >= owner.end)
        call(f, pool.task, pool.closure, begin, (begin + pool.grain).min(owner.end), thread)


@routine(PoolRecord, int)
def _work(f: Function, pool: Record, thread: Value) -> None:
    """Drains the ranges at distances 0, 1, 2, 3, 4, 6, 9, 13 and so on: 13 of them among 96."""
    distance = f.variable(thread.like(0))
    with f.repeat() as stealing:
        stealing.exit_if(distance.get() >= pool.active)
        _drain(f, pool, _member(pool, (thread + distance.get()) % pool.active), thread)
        distance.set(distance.get() + (distance.get() >> 1).max(1))


def _claim(member: Record, offer: Value, state: int) -> Value:
    """Accepts or withdraws an offer. Returns whether this side was the first to do either."""
    answer = offer - OFFERED + state
    return member.counter("offer").compare_and_swap(offer, answer).eq(offer)


@routine(PoolRecord, int, int, int)
def parallel_for(f: Function, pool: Record, task: Value, closure: Value, trips: Value) -> None:
    """Shares out a loop, or runs it on this thread alone if another caller has the pool."""
    with f.when(pool.at("in_use").compare_and_swap(0, 1).ne(0), rarely=True):
        call(f, task, closure, 0, trips, 0)
        f.return_(int(Code.OK))
    pool.job += 1
    pool.task, pool.closure, pool.float_mode = task, closure, f.float_mode()
    grains = pool.threads * _GRAINS_PER_THREAD
    pool.grain = (trips + grains - 1) / grains
    pool.active = active = pool.threads.min(trips)
    with count(f, active) as thread:
        member = _member(pool, thread)
        member.part("cursor").value = trips * thread / active
        member.end = trips * (thread + 1) / active
    offer, helpers = pool.job * 4 + OFFERED, active - 1
    with count(f, helpers) as helper:
        advance(f, _member(pool, helper + 1).part("offer"), offer)
    _work(f, pool, 0)
    with count(f, helpers) as helper:
        member = _member(pool, helper + 1)
        with f.when(member.counter("done").atomic_load().ne(pool.job)):
            _drain(f, pool, member, 0)
    waiter = _member(pool, trips.like(0)).waiter
    with count(f, helpers) as helper:
        member = _member(pool, helper + 1)
        with f.when(member.counter("done").atomic_load().ne(pool.job)):
            with f.when(~_claim(member, offer, WITHDRAWN)):
                wait_for(f, waiter, member.part("done"), pool.job)
    pool.at("in_use").atomic_store(0)


@routine(PoolRecord, int)
def run_pool_thread(f: Function, pool: Record, thread: Value) -> None:
    """The main loop of a pool thread. Only its waiter's abort flag ends it."""
    member = _member(pool, thread)
    offers, waiter = member.part("offer"), Record(Waiter, member.waiter)
    last = f.variable(thread.like(0))
    with f.repeat():
        # Even a withdrawn offer ends the wait: more loops are likely, so it is time to spin again.
        wait(waiter, offers, lambda offer: offer > (last.get() | 3), last.get())
        last.set(offers.at("value").atomic_load())
        offer = (last.get() & ~3) + OFFERED
        with f.when(_claim(member, offer, ACCEPTED)):
            f.set_float_mode(pool.float_mode)
            _work(f, pool, thread)
            advance(f, member.part("done"), offer >> 2)
