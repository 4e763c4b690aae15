"""Collectives over shared memory, against NumPy and the design's tree."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import scripted_devices
from clusters import eventually
from scripted_devices import (
    Rig,
    check_collective,
    check_every_collective,
    collective_site,
    every_collective,
)

from compiler.hlo.shape import Shape
from compiler.runtime.program import Collective
from transport.collectives import barriers
from transport.native.records import EAGER_PAYLOAD_BYTES
from transport.shm.device_memory import DeviceMemory
from transport.shm.launch_queue import LaunchQueue
from transport.status import Code, ExecutorState, is_stuck


def all_reduce(replicas, count):
    return collective_site(Collective.ALL_REDUCE, [range(replicas)], Shape(np.float32, (count,)))


@pytest.mark.parametrize("replicas", [1, 2, 3, 4, 7])
def test_every_collective_gives_the_reference_bits(replicas):
    sizes = [0, 4, 36, EAGER_PAYLOAD_BYTES, EAGER_PAYLOAD_BYTES + 4, 150_004]
    with Rig(replicas) as rig:
        rig.run(every_collective(replicas, sizes), check_every_collective)


def test_thirty_two_replicas_work():
    with Rig(32) as rig:
        rig.run([all_reduce(32, count) for count in (1, 33, 20_001)], check_every_collective)


@pytest.mark.parametrize("replicas", [3, 5, 10])
def test_barriers_of_two_levels_give_the_reference_bits(replicas, monkeypatch):
    monkeypatch.setattr(barriers, "MAX_FLAT_MEMBERS", 2)
    with Rig(replicas) as rig:
        rig.pretend_each_has_a_core()
        rig.run(every_collective(replicas, [0, 36, 40_004]), check_every_collective)


@pytest.mark.parametrize("count", [1, 5000])
def test_among_96_only_the_first_of_each_eight_signals_more_than_one_peer(count):
    def body(run):
        assert (run.call(0, run.replica)[0] == sum(range(96))).all()

    with Rig(96) as rig:
        rig.pretend_each_has_a_core()
        rig.run([all_reduce(96, count)], body)
        records = [device._peer_records for device in rig.devices]
        signalled = [
            sum(p.sequence != own[r].sequence for p in own[:96]) for r, own in enumerate(records)
        ]
    assert signalled == [7 + 11, *[1] * 7] * 12


def test_a_barrier_of_two_levels_finds_a_mismatch_and_leaves_nothing_behind(monkeypatch):
    monkeypatch.setattr(barriers, "MAX_FLAT_MEMBERS", 2)
    with Rig(6) as rig:
        rig.pretend_each_has_a_core()
        rig.start([all_reduce(6, 4)] * 2, lambda run: run.call(int(run.replica == 3), 1.0))
        status = eventually(lambda: (s := rig.memories[2].status()).code is Code.MISMATCH and s)
        assert (status.site, status.peer, status.peer_site) == (0, 3, 1)
        assert Code.OK not in rig.abort()
        rig.run([all_reduce(6, 4), all_reduce(6, 9000)], check_every_collective)


@pytest.mark.parametrize("replicas", [2, 5])
def test_processes_agree_under_random_delays(replicas):
    memories = [DeviceMemory.create(1 << 12) for _ in range(replicas)]
    script = Path(scripted_devices.__file__).with_name("stressed_replica.py")
    locators = [memory.locator for memory in memories]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [
        subprocess.Popen([sys.executable, script, str(replica), *locators], **pipes)
        for replica in range(replicas)
    ]
    try:
        assert [worker.stdout.readline() for worker in workers] == [b"ready\n"] * replicas
        launches = LaunchQueue(memories)
        for run in (1, 2):
            launches.start(run, 0, run, b"", b"")
            assert launches.join(120), [memory.status() for memory in memories]
            assert [outcome.code for outcome in launches.outcomes()] == [Code.OK] * replicas
    finally:
        for worker in workers:
            worker.communicate(timeout=30)
    assert [worker.returncode for worker in workers] == [0] * replicas


@pytest.mark.parametrize("count", [4, 100_000])
def test_peers_at_different_sites_of_equal_shape_are_told_so(count):
    with Rig(2) as rig:
        rig.start([all_reduce(2, count)] * 2, lambda run: run.call(run.replica, 1.0))
        assert rig.finish() == [Code.MISMATCH] * 2
        status = rig.memories[0].status()
        assert (status.site, status.peer, status.peer_site) == (0, 1, 1)


def test_a_wait_for_a_finished_peer_is_provably_stuck_and_the_next_run_is_clean():
    def uneven(run):
        for step in range(3 - run.replica):
            check_collective(run, 1, step)

    sites = [all_reduce(2, 50_000), all_reduce(2, 4)]
    with Rig(2) as rig:
        rig.start(sites, uneven)
        waiting = rig.memories[0]
        eventually(lambda: (s := waiting.status()).visits == 3 and s.state is ExecutorState.WAITING)
        before = waiting.status()
        assert not is_stuck(before, before)
        eventually(lambda: is_stuck(before, waiting.status()))
        assert (before.site, before.peer, before.visits) == (1, 1, 3)
        assert rig.abort() == [Code.ABORTED, Code.OK]
        rig.run(sites, check_every_collective)


def test_runs_aborted_at_any_moment_leave_nothing_for_the_next():
    def endless(run):
        for step in range(10**9):
            check_collective(run, step % 2, step)

    sites = [all_reduce(3, 7), all_reduce(3, 30_000)]
    with Rig(3) as rig:
        for delay in np.linspace(0, 0.01, 8):
            rig.start(sites, endless)
            time.sleep(delay)
            rig.memories[0].abort()
            assert not rig.launches.join(0.03)  # the others wait for it
            assert rig.abort() == [Code.ABORTED] * 3
            rig.run(sites, check_every_collective)
