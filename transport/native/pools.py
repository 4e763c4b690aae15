"""`parallel_for` over a pool of threads.

Each thread starts on its own share of the trips, so that it meets the same data from one loop to
the next, and then helps with the others'. The caller never waits for a thread that has not begun:
it withdraws the offer instead, which matters when threads outnumber free cores.
"""

from __future__ import annotations

from compiler.hlo.types import S32, S64, U32
from compiler.lir.function import Function
from compiler.lir.memory import Pointer
from compiler.lir.value import Value
from transport.native.records import ACCEPTED, OFFERED, WITHDRAWN, Hand, Pool, Waiter
from transport.native.routines import Record, call, count, routine, words
from transport.native.waits import advance, wait, wait_for

_PIECES_PER_SHARE = 4


def _hand(pool: Record, thread: Value) -> Record:
    return Record(Hand, words(pool.hands)[thread])


def _float_mode(f: Function) -> Value:
    if not f.target.is_x86:
        return f.call("llvm.aarch64.get.fpcr", returns=S64)
    register = Pointer.on_stack(f, U32, 1)
    f.call("llvm.x86.sse.stmxcsr", register.address)
    return register[0].cast(S64)


def _set_float_mode(f: Function, mode: Value) -> None:
    if not f.target.is_x86:
        f.call("llvm.aarch64.set.fpcr", mode)
        return
    register = Pointer.on_stack(f, S32, 1)
    register[0] = mode.cast(S32)
    f.call("llvm.x86.sse.ldmxcsr", register.address)


@routine(Pool, int)
def _work(f: Function, pool: Record, thread: Value) -> None:
    with count(f, pool.threads) as distance:
        share = _hand(pool, (thread + distance) % pool.threads)
        with f.repeat() as taking:
            begin = share.part("cursor").at("value").atomic_update("add", pool.grain, "monotonic")
            taking.exit_if(begin >= share.end)
            call(f, pool.task, pool.closure, begin, (begin + pool.grain).min(share.end), thread)


def _claim(hand: Record, offer: Value, state: int) -> Value:
    """Whether this side was the first to answer an offer."""
    answer = offer - OFFERED + state
    return hand.part("offer").at("value").compare_and_swap(offer, answer).eq(offer)


@routine(Pool, int, int, int)
def parallel_for(f: Function, pool: Record, task: Value, closure: Value, trips: Value) -> None:
    pool.job += 1
    pool.task, pool.closure, pool.float_mode = task, closure, _float_mode(f)
    pieces = pool.threads * _PIECES_PER_SHARE
    pool.grain = (trips + pieces - 1) / pieces
    with count(f, pool.threads) as thread:
        hand = _hand(pool, thread)
        hand.part("cursor").value = trips * thread / pool.threads
        hand.end = trips * (thread + 1) / pool.threads
    offer, helpers = pool.job * 4 + OFFERED, pool.threads.min(trips) - 1
    with count(f, helpers) as helper:
        advance(f, _hand(pool, helper + 1).part("offer"), offer)
    _work(f, pool, 0)
    waiter = _hand(pool, trips.like(0)).waiter
    with count(f, helpers) as helper:
        hand = _hand(pool, helper + 1)
        with f.when(~_claim(hand, offer, WITHDRAWN)):
            wait_for(f, waiter, hand.part("done"), pool.job)


@routine(Pool, int)
def help_out(f: Function, pool: Record, thread: Value) -> None:
    """The life of a pool thread. Only its waiter's flag ends it."""
    hand = _hand(pool, thread)
    offers, waiter = hand.part("offer"), Record(Waiter, hand.waiter)
    last = f.variable(thread.like(0))
    with f.repeat():
        # Even a withdrawn offer ends the wait: more loops are likely, so it is time to spin again.
        wait(waiter, offers, lambda offer: offer > (last.get() | 3), last.get())
        last.set(offers.at("value").atomic_load())
        offer = (last.get() & ~3) + OFFERED
        with f.when(_claim(hand, offer, ACCEPTED)):
            _set_float_mode(f, pool.float_mode)
            _work(f, pool, thread)
            advance(f, hand.part("done"), offer >> 2)
