"""Waiting for another thread or process: spin, yield, then sleep on a futex.

No wake-up is lost. The sleeper sets `asleep` and then reads `value`; the waker sets `value` and
then reads `asleep`. All four are sequentially consistent, so one of the two sees the other's write.
Sleeps are short, so a flag that is set without a wake-up, such as abort, is still seen in time.
"""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from compiler.hlo.types import S32, S64
from compiler.lir.function import Function
from compiler.lir.memory import Pointer
from compiler.lir.value import Value
from transport.native.records import Counter, StatusRecord, Waiter
from transport.native.routines import Record, Word, call, return_if, routine, words
from transport.status import Code, ExecutorState

SLEEP_SECONDS = 0.025  # the longest that a waiter goes without checking for an abort

Check = Callable[[], object]
_FUTEX_CALL = {"x86_64": 202, "aarch64": 98}
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1
_NS_PER_SECOND = 10**9
_SLOW_YIELD_NS = 500_000
_MAX_YIELD_BACKOFF_NS = 128_000_000
_FILL_PER_LOST_NS = 3  # so the bucket fills while over a third of the time is lost
_BUCKET_NS, _UNPINNED_NS = 60_000_000, 2 * _NS_PER_SECOND


@dataclass(frozen=True)
class SpinPolicy:
    """How long a waiting thread spins, and until when it yields, from the start of the wait.

    Waking a sleeper takes tens of microseconds, while a yield takes one and still hands the core to
    any thread that can use it. So the spin is short, and there is none on an oversubscribed host.
    """

    spin_ns: int
    yield_ns: int

    def apply(self, waiter: Waiter) -> None:
        waiter.spin_ns, waiter.yield_ns = self.spin_ns, self.yield_ns

    def waiter(self, abort_address: int, status: StatusRecord, sleep_seconds: float) -> Waiter:
        """Returns a waiter with this policy and no time limit."""
        return Waiter(
            spin_ns=self.spin_ns,
            yield_ns=self.yield_ns,
            sleep_ns=round(sleep_seconds * 1e9),
            sleeps_left=-1,
            abort=abort_address,
            status=ctypes.addressof(status),
        )


IN_A_RUN = SpinPolicy(spin_ns=2_000, yield_ns=1_000_000)
ON_ITS_OWN_CORE = SpinPolicy(spin_ns=10_000, yield_ns=1_000_000)
ON_A_SHARED_CORE = SpinPolicy(spin_ns=0, yield_ns=1_000_000)
OVERSUBSCRIBED = SpinPolicy(spin_ns=0, yield_ns=200_000)
BETWEEN_RUNS = SpinPolicy(spin_ns=0, yield_ns=200_000)
FOR_A_RUN = SpinPolicy(spin_ns=0, yield_ns=100_000)
FOR_A_QUEUE = SpinPolicy(spin_ns=0, yield_ns=20_000)


class HostWaiter:
    """A `Waiter` for a thread that runs no program. Setting `stop` aborts its waits."""

    def __init__(self, policy: SpinPolicy, sleep_seconds: float = SLEEP_SECONDS) -> None:
        self.stop = ctypes.c_int64()
        self._status = StatusRecord()
        self._policy = policy
        self.record = policy.waiter(ctypes.addressof(self.stop), self._status, sleep_seconds)
        self.address = ctypes.addressof(self.record)

    def limit_next_call(self, seconds: float) -> None:
        """Lets the next native call sleep once, for at most `seconds`, or never if that is 0."""
        record = self.record
        record.sleeps_left = seconds > 0
        record.sleep_ns = int((seconds if seconds < SLEEP_SECONDS else SLEEP_SECONDS) * 1e9)
        record.yield_ns = self._policy.yield_ns

    def attempts(self, deadline: float, check: Check | None = None) -> Iterator[None]:
        """Yields before each native call until the deadline, so Python sees signals in between."""
        self.limit_next_call(deadline - time.monotonic())
        yield
        while (left := deadline - time.monotonic()) > 0:
            if check is not None:
                check()
            self.limit_next_call(left)
            self.record.yield_ns = 0  # this wait has already proved long
            yield


def deadline_after(timeout: float | None) -> float:
    return math.inf if timeout is None else time.monotonic() + timeout


@routine()
def now(f: Function) -> None:
    """Returns the monotonic clock in nanoseconds."""
    clock = Pointer.on_stack(f, S64, 2)
    call(f, "clock_gettime", time.CLOCK_MONOTONIC, clock)
    f.return_(clock[0] * _NS_PER_SECOND + clock[1])


def _futex(f: Function, counter: Record, operation: int, timeout: Word) -> None:
    """Calls futex on the low half of `asleep`: both architectures are little-endian."""
    number = _FUTEX_CALL[f.target.architecture]
    call(f, "syscall", number, counter.at("asleep"), operation, 1, timeout)


@routine(Counter)
def wake(f: Function, counter: Record) -> None:
    """Wakes the counter's waiter, if it sleeps, whatever the value."""
    with f.when(counter.at("asleep").atomic_update("xchg", 0).ne(0)):
        _futex(f, counter, _FUTEX_WAKE, 0)


@routine(Counter)
def notify(f: Function, counter: Record) -> None:
    """Wakes the waiter if `value` has reached `wanted`. It must follow a seq_cst write."""
    with f.when(counter.at("asleep").atomic_load("seq_cst").ne(0)):
        with f.when(counter.at("value").atomic_load() - counter.at("wanted").atomic_load() >= 0):
            wake(f, counter)


@routine(Counter, int)
def advance(f: Function, counter: Record, value: Value) -> None:
    """Sets the counter and notifies. Whoever sees this value also sees all earlier writes."""
    counter.at("value").atomic_store(value, "seq_cst")
    notify(f, counter)


@routine(Counter, int, int, int)
def _sleep(f: Function, counter: Record, seen: Value, wanted: Value, nanoseconds: Value) -> None:
    counter.at("wanted").atomic_store(wanted)
    counter.at("asleep").atomic_store(1, "seq_cst")
    with f.when(counter.at("value").atomic_load("seq_cst").eq(seen)):
        timeout = Pointer.on_stack(f, S64, 2)
        timeout[0], timeout[1] = nanoseconds / _NS_PER_SECOND, nanoseconds % _NS_PER_SECOND
        _futex(f, counter, _FUTEX_WAIT, timeout)
    counter.at("asleep").atomic_store(0)


def _set_affinity(f: Function, waiter: Record, mask: Value, unpinned_until_ns: Word) -> None:
    call(f, "sched_setaffinity", 0, waiter.mask_bytes, mask)
    waiter.unpinned_until_ns = unpinned_until_ns


@routine(Waiter, int, int)
def _note_slow_yield(f: Function, waiter: Record, before: Value, after: Value) -> None:
    """Unpins the thread for a while if another process keeps taking its core.

    The lost time goes into a leaky bucket, so that a short burst, such as the client's, is ignored.
    """
    bucket_empty_ns = waiter.bucket_empty_ns.max(before) + (after - before) * _FILL_PER_LOST_NS
    waiter.bucket_empty_ns = bucket_empty_ns
    with f.when(bucket_empty_ns - after > _BUCKET_NS):
        _set_affinity(f, waiter, waiter.unpinned_mask, after + _UNPINNED_NS)


@routine(Waiter)
def _yield(f: Function, waiter: Record) -> None:
    """Yields the core, or returns BUSY while backing off from slow yields.

    Another process that is given the core keeps it for a whole time slice, while a sleeper gets it
    back when woken. So a slow yield suspends yielding, for twice as long each time it recurs at
    once.
    """
    before = now(f)
    return_if(before < waiter.no_yield_until_ns, Code.BUSY)
    call(f, "sched_yield")
    after = now(f)
    is_unpinned = waiter.unpinned_until_ns.ne(0)
    with f.when(is_unpinned & (before > waiter.unpinned_until_ns), rarely=True):
        _set_affinity(f, waiter, waiter.pinned_mask, 0)
    with f.when(after - before > _SLOW_YIELD_NS, rarely=True):
        with f.when(waiter.pinned_mask.ne(0) & ~is_unpinned):
            f.return_(_note_slow_yield(f, waiter, before, after))
        recurs = before - waiter.no_yield_until_ns < waiter.yield_backoff_ns
        backoff_ns = recurs.select(waiter.yield_backoff_ns * 2, _SLOW_YIELD_NS * 2)
        waiter.yield_backoff_ns = backoff_ns.min(_MAX_YIELD_BACKOFF_NS)
        waiter.no_yield_until_ns = after + waiter.yield_backoff_ns


@routine(Waiter, Counter, int, int, int)
def _pause(
    f: Function, waiter: Record, counter: Record, seen: Value, wanted: Value, waited_ns: Value
) -> None:
    """Spins, yields or sleeps between two reads of a counter, or returns why the wait must end."""
    return_if(words(waiter.abort).cast(S32).atomic_load().ne(0), Code.ABORTED)
    return_if(waiter.sleeps_left.eq(0), Code.TIMED_OUT)
    with f.when(waited_ns < waiter.spin_ns):
        f.relax()
        f.return_(int(Code.OK))
    with f.when(waited_ns < waiter.yield_ns):
        return_if(_yield(f, waiter).eq(Code.OK), Code.OK)
    status = Record(StatusRecord, waiter.status)
    status.at("state").atomic_store(int(ExecutorState.WAITING))
    status.at("sleeps").atomic_store(status.sleeps + 1)
    waiter.sleeps_left -= 1
    _sleep(f, counter, seen, wanted, waiter.sleep_ns)


def wait(
    waiter: Record, counter: Record, is_ready: Callable[[Value], Value], wanted: Value
) -> None:
    """Emits a wait until `is_ready(value)`. On abort or timeout the enclosing routine returns.

    A sleeper is woken at `wanted`, which may lie beyond the first ready value, so that one wake-up
    serves many values.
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
        status = Record(StatusRecord, waiter.status)
        with f.when(status.state.eq(ExecutorState.WAITING)):
            status.at("progress").atomic_store(status.progress + 1)
            status.at("state").atomic_store(int(ExecutorState.COMPUTING))


@routine(Waiter, Counter, int)
def wait_for(f: Function, waiter: Record, counter: Record, value: Value) -> None:
    """Waits until the counter equals `value`."""
    wait(waiter, counter, lambda seen: seen.eq(value), value)
