"""Launches, host calls, the thread pool, and a device's memory."""

import array
import ctypes
import gc
import os
import threading
import time
import weakref

import numpy as np
import pytest
from clusters import eventually
from scripted_devices import Rig, Script, no_host_call, program, queue_site, resident_bytes, view

from compiler.errors import FailedPreconditionError, ReplicaLostError, ResourceExhaustedError
from compiler.hlo.shape import Shape
from compiler.lir import llvm
from compiler.lir.target import TARGETS, native_target
from compiler.runtime import abi
from compiler.runtime.abi import Entry
from compiler.runtime.program import Site
from transport.device import executor as device_module
from transport.device.executor import DeviceExecutor
from transport.native.library import native, write_module
from transport.native.parallel_loops import parallel_for, run_pool_thread
from transport.native.records import PoolRecord, PoolThread, Tables, function_address
from transport.native.waits import IN_A_RUN, HostWaiter
from transport.shm.device_memory import DeviceMemory
from transport.shm.launch_queue import LaunchQueue
from transport.status import Code

VECTOR = Shape(np.int32, (3,))


def vector_at(memory, offset):
    return memory.bytes(offset, VECTOR.nbytes).view(VECTOR.dtype)


def test_a_launch_passes_arguments_results_and_the_seed():
    def body(run):
        x, y = (view(run.arguments[n], VECTOR) for n in range(2))
        view(run.results[1], VECTOR)[:] = x - y + run.replica
        return run.runtime.seed

    with Rig(3) as rig:
        rig.bind([], body)
        for memory in rig.memories:
            vector_at(memory, 0)[:], vector_at(memory, 64)[:] = 1, (10, 20, 30)
        results, arguments = array.array("Q", [256, 384]), array.array("Q", [64, 0])
        rig.launches.run(1, 0, 2**64 - 1, results.tobytes(), arguments.tobytes(), 1)
        assert rig.finish() == [Code.OK] * 3
        assert [vector_at(m, 384)[2] for m in rig.memories] == [29, 30, 31]
        assert rig.scripts[2].result == 2**64 - 1
        assert all(outcome.nanoseconds and outcome.cycles for outcome in rig.launches.outcomes())


def test_a_busy_device_refuses_a_launch_and_an_empty_slot_is_reported():
    with Rig(1) as rig:
        rig.start([queue_site(Entry.INFEED, VECTOR)], lambda run: run.call(0))
        for launch in (rig.launches.start, lambda *request: rig.launches.run(*request, 0)):
            with pytest.raises(FailedPreconditionError, match="previous run"):
                launch(7, 0, 0, b"", b"")
        with pytest.raises(ResourceExhaustedError, match="arrays in and out"):
            rig.launches.run(7, 0, 0, b"", bytes(9 << 20), 0)
        assert not rig.launches.join(0.01)
        assert rig.abort() == [Code.ABORTED]
        rig.devices[0].unbind(0)
        assert rig.launches.run(8, 0, 0, b"", b"", 1) == -1
        assert rig.finish() == [Code.UNBOUND]
        assert rig.memories[0].status().code is Code.UNBOUND


def test_a_new_device_ends_the_run_that_a_dead_one_left():
    memory = DeviceMemory.create()
    launches = LaunchQueue([memory])
    launches.start(1, 0, 0, b"", b"")
    DeviceExecutor(memory).close()
    assert launches.outcomes()[0].code is Code.ABORTED


def test_a_host_call_fills_its_results_or_fails_the_run():
    def host_call(site, operands, results):
        results[0][:] = 6 // operands[0].item()

    sites = [Site(Entry.HOST_CALL, "divide", (Shape(np.int8),), (VECTOR,))]
    with Rig(1) as rig:
        assert rig.run(sites, lambda run: run.call(0, 2)[0].sum(), host_call=host_call) == [9]
        rig.start(sites, lambda run: run.call(0, 0), host_call=host_call)
        assert rig.finish() == [Code.HOST_CALL_FAILED]
        assert isinstance(rig.devices[0].failure, ZeroDivisionError)


@pytest.mark.parametrize("threads", [2, 5])
def test_the_pool_covers_each_trip_once_in_the_callers_rounding_mode(threads):
    libm, upward = ctypes.CDLL("libm.so.6"), 0x800 if native_target().is_x86 else 0x400000
    trips, owners, sums, tiny = [], {}, set(), 1e-30

    @abi.Task
    def task(closure, begin, end, thread):
        trips.extend(range(begin, end))
        owners.setdefault(thread, set()).add(threading.get_ident())
        sums.add(1.0 + tiny)
        time.sleep(1e-4)

    def body(run):
        libm.fesetround(upward)
        for count in (0, 1, 2, 7, 33, 1000) * 10:
            trips.clear()
            share_out = abi.ParallelFor(run.runtime.parallel_for)
            assert share_out(run.runtime.pool, task, None, count) == abi.OK
            assert sorted(trips) == list(range(count))
        libm.fesetround(0)

    with Rig(1, threads=threads) as rig:
        rig.run([], body)
    assert sorted(owners) == list(range(threads))
    assert all(len(idents) == 1 for idents in owners.values())
    assert sums == {np.nextafter(1.0, 2)}


def test_a_thread_steals_from_few_and_the_caller_does_what_none_has_begun():
    """Of 96 threads only one helper exists, and the caller's first trip waits until it is done."""
    waiter = HostWaiter(IN_A_RUN)
    members = [PoolThread(waiter=waiter.address) for _ in range(96)]
    tables, done_by = Tables(), {}
    pool = PoolRecord(96, tables.words(map(ctypes.addressof, members)))

    @abi.Task
    def task(closure, begin, end, thread):
        assert done_by.setdefault(begin, thread) == thread and end == begin + 1
        if begin == 0:
            eventually(lambda: members[1].done.value == 1)

    address = ctypes.addressof(pool)
    helper = threading.Thread(target=native(run_pool_thread), args=(address, 1))
    helper.start()
    native(parallel_for)(address, function_address(task), 0, 96)
    waiter.stop.value = 1
    helper.join()
    assert sorted(done_by) == list(range(96))
    distances = sorted(trip - 1 for trip, thread in done_by.items() if thread)
    assert distances == [0, 1, 2, 3, 4, 6, 9, 13, 19, 28, 42, 63, 94]


def test_a_program_too_large_for_memory_is_refused_when_bound():
    with Rig(1) as rig, pytest.raises(ResourceExhaustedError, match="temporary memory"):
        rig.devices[0].bind(0, program([], 1 << 46), Script([], None), no_host_call)


@pytest.mark.parametrize("unbind", [False, True])
def test_arena_pages_go_back_when_idle_or_unbound(monkeypatch, unbind):
    monkeypatch.setattr(device_module, "IDLE_SECONDS", 600 if unbind else 0.05)

    def body(run):
        run.arena[: 8 << 20] = 1
        return resident_bytes(memory)

    with Rig(1) as rig:
        [memory] = rig.memories
        assert rig.run([queue_site(Entry.INFEED, Shape(np.int8, (9 << 20,)))], body)[0] > 8 << 20
        if unbind:
            rig.devices[0].unbind(0)
        eventually(lambda: resident_bytes(memory) <= 1 << 20)


def test_unbinding_frees_a_program_without_the_garbage_collector():
    class Loaded:
        address = constants_address = 0

    with Rig(1) as rig:
        gc.disable()
        try:
            parts = program([Site(Entry.HOST_CALL, "call")]), Loaded(), lambda *call: None
            references = list(map(weakref.ref, parts))
            rig.devices[0].bind(0, *parts)
            del parts
            assert all(reference() for reference in references)
            rig.devices[0].unbind(0)
            assert not any(reference() for reference in references)
        finally:
            gc.enable()


def test_replicas_are_pinned_only_when_there_is_exactly_a_core_for_each():
    cores = os.sched_getaffinity(0)
    for replicas in (len(cores), len(cores) + 1):
        with Rig(replicas) as rig:
            allowed = rig.run([], lambda run: os.sched_getaffinity(0))
        own = [{core} for core in sorted(cores)]
        assert allowed == (own if replicas == len(cores) else [cores] * replicas)


def test_heap_views_are_shared_and_outlive_the_memory():
    memory = DeviceMemory.create()
    memory.bytes(64, 24)[:] = 5
    seen = DeviceMemory.attach(memory.locator).bytes(64, 24)
    memory.close()
    assert seen.sum() == 120
    with pytest.raises(ReplicaLostError, match="cannot open the shared memory"):
        DeviceMemory.attach(memory.locator)


def test_only_whole_pages_are_released():
    memory = DeviceMemory.create()
    values = memory.bytes(0, 1 << 20)
    values[:] = 1
    memory.release(1, (1 << 20) - 2)
    assert (values[0], values[1 << 19], values[-1]) == (1, 0, 1)


def test_the_native_library_compiles_for_arm():
    assert llvm.emit_object(write_module(TARGETS[-1])).startswith(b"\x7fELF")
