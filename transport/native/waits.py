"""The one way to wait for another thread or process: spin, yield, then nap on a futex.

No wake-up is lost. The sleeper sets `asleep` and then reads `value`; the waker sets `value` and
then reads `asleep`. All four are sequentially consistent, so one of the two sees the other's write.
Naps are short, so a flag that nobody announces, such as abort, is still seen in time.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from compiler.hlo.types import S32, S64
from compiler.lir.function import Function
from compiler.lir.memory import Pointer
from compiler.lir.value import Value
from transport.native.records import Counter, Waiter, Whereabouts
from transport.native.routines import Record, Word, call, return_if, routine, words
from transport.status import Code, ExecutorState

_FUTEX_CALL = {"x86_64": 202, "aarch64": 98}
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_NS_PER_SECOND = 10**9
_SLOW_YIELD_NS = 500_000
_LONGEST_SHY_NS = 128_000_000
_DEBT_PER_LOSS = 3  # so the debt grows while over a third of the time is lost
_MOST_DEBT_NS, _ROAMING_NS = 60_000_000, 2 * _NS_PER_SECOND


@routine()
def now(f: Function) -> None:
    """Monotonic nanoseconds."""
    clock = Pointer.on_stack(f, S64, 2)
    call(f, "clock_gettime", time.CLOCK_MONOTONIC, clock)
    f.return_(clock[0] * _NS_PER_SECOND + clock[1])


def _futex(f: Function, counter: Record, operation: int, timeout: Word) -> None:
    """The kernel sees the low half of `asleep`, as both architectures are little-endian."""
    number = _FUTEX_CALL[f.target.architecture]
    call(f, "syscall", number, counter.at("asleep"), operation, 1, timeout)


@routine(Counter)
def rouse(f: Function, counter: Record) -> None:
    """Makes a counter's waiter look again."""
    with f.when(counter.at("asleep").atomic_update("xchg", 0).ne(0)):
        _futex(f, counter, _FUTEX_WAKE, 0)


@routine(Counter)
def notify(f: Function, counter: Record) -> None:
    """Wakes the waiter if what it wants has come. It follows a sequentially consistent write."""
    with f.when(counter.at("asleep").atomic_load("seq_cst").ne(0)):
        with f.when(counter.at("value").atomic_load() - counter.at("wanted").atomic_load() >= 0):
            rouse(f, counter)


@routine(Counter, int)
def advance(f: Function, counter: Record, value: Value) -> None:
    """Publishes everything written so far to whoever sees this value."""
    counter.at("value").atomic_store(value, "seq_cst")
    notify(f, counter)


@routine(Counter, int, int, int)
def _nap(f: Function, counter: Record, seen: Value, wanted: Value, nanoseconds: Value) -> None:
    counter.at("wanted").atomic_store(wanted)
    counter.at("asleep").atomic_store(1, "seq_cst")
    with f.when(counter.at("value").atomic_load("seq_cst").eq(seen)):
        timeout = Pointer.on_stack(f, S64, 2)
        timeout[0], timeout[1] = nanoseconds / _NS_PER_SECOND, nanoseconds % _NS_PER_SECOND
        _futex(f, counter, _FUTEX_WAIT, timeout)
    counter.at("asleep").atomic_store(0)


def _move(f: Function, waiter: Record, mask: Value, roams_until_ns: Word) -> None:
    call(f, "sched_setaffinity", 0, waiter.mask_bytes, mask)
    waiter.roams_until_ns = roams_until_ns


@routine(Waiter, int, int)
def _note_loss(f: Function, waiter: Record, before: Value, after: Value) -> None:
    """At home, a burst of the client's work is borne, but a stranger that stays is left alone."""
    debt_until_ns = waiter.debt_until_ns.max(before) + (after - before) * _DEBT_PER_LOSS
    waiter.debt_until_ns = debt_until_ns
    with f.when(debt_until_ns - after > _MOST_DEBT_NS):
        _move(f, waiter, waiter.range, after + _ROAMING_NS)


@routine(Waiter)
def _yield(f: Function, waiter: Record) -> None:
    """Offers the core to others, or returns BUSY if that has lately proved dear.

    A stranger that is given the core keeps it for a whole time slice, while a sleeper gets it back
    when woken. So a slow yield suspends yielding, for twice as long each time it recurs at once.
    """
    before = now(f)
    return_if(before < waiter.shy_until_ns, Code.BUSY)
    call(f, "sched_yield")
    after = now(f)
    is_roaming = waiter.roams_until_ns.ne(0)
    with f.when(is_roaming & (before > waiter.roams_until_ns), rarely=True):
        _move(f, waiter, waiter.home, 0)
    with f.when(after - before > _SLOW_YIELD_NS, rarely=True):
        with f.when(waiter.home.ne(0) & ~is_roaming):
            f.return_(_note_loss(f, waiter, before, after))
        recurs = before - waiter.shy_until_ns < waiter.shy_ns
        waiter.shy_ns = recurs.select(waiter.shy_ns * 2, _SLOW_YIELD_NS * 2).min(_LONGEST_SHY_NS)
        waiter.shy_until_ns = after + waiter.shy_ns


@routine(Waiter, Counter, int, int, int)
def _pause(
    f: Function, waiter: Record, counter: Record, seen: Value, wanted: Value, waited_ns: Value
) -> None:
    """Passes the time between two looks at a counter, or says why the wait must end."""
    return_if(words(waiter.abort).cast(S32).atomic_load().ne(0), Code.ABORTED)
    return_if(waiter.naps_left.eq(0), Code.TIMED_OUT)
    with f.when(waited_ns < waiter.spin_ns):
        f.relax()
        f.return_(int(Code.OK))
    with f.when(waited_ns < waiter.yield_ns):
        return_if(_yield(f, waiter).eq(Code.OK), Code.OK)
    whereabouts = Record(Whereabouts, waiter.whereabouts)
    whereabouts.at("activity").atomic_store(int(ExecutorState.WAITING))
    whereabouts.at("sleeps").atomic_store(whereabouts.sleeps + 1)
    waiter.naps_left -= 1
    _nap(f, counter, seen, wanted, waiter.nap_ns)


def wait(
    waiter: Record, counter: Record, is_ready: Callable[[Value], Value], wanted: Value
) -> None:
    """Goes on once `is_ready(value)` holds, or returns from the function with the reason why not.

    `wanted` may lie beyond the first ready value, so that one wake-up serves many.
    """
    f = waiter.address.f
    value = counter.at("value")
    with f.when(~is_ready(value.atomic_load())):
        start = now(f)
        with f.repeat() as looking:
            seen = value.atomic_load()
            looking.exit_if(is_ready(seen))
            code = _pause(f, waiter, counter, seen, wanted, now(f) - start)
            return_if(code.ne(Code.OK), code)
        whereabouts = Record(Whereabouts, waiter.whereabouts)
        with f.when(whereabouts.activity.eq(ExecutorState.WAITING)):
            whereabouts.at("progress").atomic_store(whereabouts.progress + 1)
            whereabouts.at("activity").atomic_store(int(ExecutorState.COMPUTING))


@routine(Waiter, Counter, int)
def wait_for(f: Function, waiter: Record, counter: Record, value: Value) -> None:
    wait(waiter, counter, lambda seen: seen.eq(value), value)
