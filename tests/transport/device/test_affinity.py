"""Where devices' threads run, on two cores."""

import ctypes
import os

import pytest
from scripted_devices import Rig

from compiler.lir import llvm
from compiler.lir.function import Module
from compiler.lir.target import native_target
from transport.native import waits


@pytest.fixture
def cores():
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("needs two cores")
    os.sched_setaffinity(0, two := sorted(allowed)[:2])
    yield two
    os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("replicas", "threads", "is_pinned"), [(2, 1, True), (4, 1, True), (3, 1, False), (2, 2, False)]
)
def test_single_threaded_replicas_that_divide_evenly_are_pinned(
    cores, replicas, threads, is_pinned
):
    with Rig(replicas, threads=threads) as rig:
        seen = rig.run([], lambda run: sorted(os.sched_getaffinity(0)))
    assert seen == [[cores[r % 2]] if is_pinned else cores for r in range(replicas)]


def compiled(*routines):
    module = Module(native_target())
    for routine in routines:
        routine.define(module)
    return llvm.load(llvm.emit_object(module), {routine.symbol for routine in routines})


def test_a_replica_leaves_a_shared_core_while_it_loses_over_a_third_of_its_time(cores, monkeypatch):
    """The times are made up, so nothing depends on what the scheduler does."""
    monkeypatch.setattr(waits, "_SLOW_YIELD_NS", -1)  # every yield counts as slow
    library, word = compiled(waits._yield, waits._note_slow_yield), ctypes.c_int64
    yield_ = ctypes.CFUNCTYPE(word, word)(library[waits._yield.symbol])
    note = ctypes.CFUNCTYPE(word, word, word, word)(library[waits._note_slow_yield.symbol])

    def body(run):
        waiter = rig.devices[run.replica]._record.waiter
        address, clock, seen = ctypes.addressof(waiter), 0, []
        for count, lost_ms, period_ms in ((1, 19, 100), (1000, 3, 10), (100, 4, 10)):
            for _ in range(count):
                note(address, clock, clock + lost_ms * 10**6)
                clock += period_ms * 10**6
            seen.append(len(os.sched_getaffinity(0)))
        waiter.unpinned_until_ns = 1  # long ago
        yield_(address)
        seen.append(len(os.sched_getaffinity(0)))
        waiter.no_yield_until_ns, waiter.bucket_empty_ns = 0, 1 << 62
        yield_(address)
        return [*seen, len(os.sched_getaffinity(0))]

    with Rig(4) as rig:
        assert rig.run([], body) == [[1, 1, 2, 1, 2]] * 4
