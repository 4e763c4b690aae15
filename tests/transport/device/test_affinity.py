"""Where devices' threads run, on made-up machines and on two real cores."""

import ctypes
import os
from pathlib import Path

import numpy as np
import pytest
from clusters import eventually
from scripted_devices import Rig, check_collective, check_every_collective, collective_site

from compiler.hlo.shape import Shape
from compiler.lir import llvm
from compiler.lir.function import Module
from compiler.lir.target import native_target
from compiler.runtime.program import Collective
from transport.device.affinity import CpuDemand, choose_pinning, is_crowded
from transport.native import waits
from transport.native.records import PARTIAL_SUMS_OFFSET
from transport.shm.device_memory import DeviceMemory
from transport.status import Code


def machine(folder, node_of_core, siblings_of_core):
    """Writes the files of /sys/devices/system."""
    for node in set(node_of_core):
        own = [cpus for cpus, at in zip(siblings_of_core, node_of_core) if at == node]
        (folder / f"node/node{node}").mkdir(parents=True)
        listed = ",".join(str(cpu) for cpus in own for cpu in cpus)
        (folder / f"node/node{node}/cpulist").write_text(listed + "\n")
    for cpus in siblings_of_core:
        listed = f"{cpus[0]}-{cpus[-1]}" if isinstance(cpus, range) else ",".join(map(str, cpus))
        for cpu in cpus:
            (topology := folder / f"cpu/cpu{cpu}/topology").mkdir(parents=True)
            (topology / "thread_siblings_list").write_text(listed + "\n")
    return folder


LAYOUTS = {  # of 96 cores on two nodes
    "siblings apart": ([0] * 48 + [1] * 48, [(n, n + 96) for n in range(96)]),
    "siblings adjacent": ([0] * 48 + [1] * 48, [range(2 * n, 2 * n + 2) for n in range(96)]),
    "nodes interleaved": ([0, 1] * 48, [(n, n + 96) for n in range(96)]),
    "no siblings": ([0] * 48 + [1] * 48, [(n,) for n in range(96)]),
}


class Machine:
    def __init__(self, folder, node_of_core, siblings_of_core):
        self.system = machine(folder, node_of_core, siblings_of_core)
        in_order = sorted(zip(node_of_core, map(list, siblings_of_core)))
        self.cores = [cpus for _, cpus in in_order]
        self.nodes = [self.cpus(self.cores[:48]), self.cpus(self.cores[48:])]
        self.all = self.cpus(self.cores)

    def cpus(self, cores):
        return sorted(cpu for core in cores for cpu in core)

    def pin(self, masks, threads=1):
        demands = [CpuDemand(threads, tuple(mask), len(mask)) for mask in masks]
        chosen = [
            choose_pinning(demands, n, waits.IN_A_RUN, self.system) for n in range(len(masks))
        ]
        return [(pinning.cpus, pinning.node) for pinning in chosen]


@pytest.fixture(scope="module", params=LAYOUTS)
def wide(request, tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("system"), *LAYOUTS[request.param])


@pytest.mark.parametrize("threads", [1, 4, 48])
def test_replicas_that_fill_the_cores_get_whole_ones_on_one_node(wide, threads):
    firsts = range(0, 96, threads)
    expected = [(wide.cpus(wide.cores[n : n + threads]), n // 48) for n in firsts]
    assert wide.pin([wide.all] * len(firsts), threads) == expected


def test_ranks_that_mpirun_bound_to_alternate_sockets_use_every_core(wide):
    pinned = wide.pin(wide.nodes * 48)
    assert pinned == [(wide.cores[n // 2 + n % 2 * 48], n % 2) for n in range(96)]


@pytest.mark.parametrize("laps", [1, 2])
def test_replicas_that_fill_every_cpu_share_them_evenly(wide, laps):
    pinned = wide.pin([wide.all] * laps * len(wide.all))
    assert sorted(cpus for cpus, _ in pinned) == sorted([[cpu] for cpu in wide.all] * laps)
    assert all(cpus[0] in wide.nodes[node] for cpus, node in pinned)


@pytest.mark.parametrize(("replicas", "threads"), [(2, 1), (10, 8), (94, 1)])
def test_with_cores_to_spare_replicas_only_keep_to_a_node(wide, replicas, threads):
    halves = [(wide.nodes[node], node) for node in (0, 1) for _ in range(replicas // 2)]
    assert wide.pin([wide.all] * replicas, threads) == halves


@pytest.mark.parametrize(("replicas", "threads"), [(1, 1), (1, 8), (1, 96), (193, 1), (5, 48)])
def test_a_lone_replica_and_an_uneven_crowd_are_left_to_the_scheduler(wide, replicas, threads):
    assert wide.pin([wide.all] * replicas, threads) == [(wide.all, None)] * replicas


def test_a_machine_that_hides_its_layout_has_a_core_for_each_cpu(tmp_path):
    demands = [CpuDemand(1, (3, 70), 2)] * 2
    assert choose_pinning(demands, 1, waits.IN_A_RUN, tmp_path) == (
        [70],
        None,
        waits.ON_ITS_OWN_CORE,
    )


def test_tasks_that_srun_bound_to_a_core_each_are_not_crowded_but_those_under_a_quota_are():
    bound = [CpuDemand(1, (cpu,), 1) for cpu in range(32)]
    assert not any(is_crowded(own, bound) for own in bound)
    assert is_crowded(bound[0], [*bound, bound[0]])
    limited = CpuDemand(1, tuple(range(96)), 4)
    assert not is_crowded(limited, [limited] * 4) and is_crowded(limited, [limited] * 5)


def test_a_devices_pages_come_from_its_node_even_through_the_clients_mapping():
    def policies():
        lines = Path("/proc/self/numa_maps").read_text().splitlines()
        found = {int(line.split()[0], 16): line.split()[1] for line in lines}
        return [found[part.address] for part in parts]

    if (
        not Path("/proc/self/numa_maps").exists()
        or "Seccomp:\t2" in Path("/proc/self/status").read_text()
    ):
        pytest.skip("needs a kernel with NUMA, and no sandbox")
    device = DeviceMemory.create()
    client = DeviceMemory.attach(device.locator)
    parts = client, client.infeed, client.outfeed
    device.prefer_node(0)
    assert policies() == ["prefer:0"] * 3
    device.prefer_node(None)
    assert policies() == ["default"] * 3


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
    assert seen == [[cores[2 * r // replicas]] if is_pinned else cores for r in range(replicas)]


def all_reduces(replicas):
    """Of everyone, in two orders, and of halves that each span the cores."""
    shapes = Shape(np.int8, (1001,)), Shape(np.float64, (0,)), Shape(np.float32, (9001,))
    everyone = range(replicas)
    groupings = [everyone], [everyone[::-1]], [everyone[::2], everyone[1::2]]
    return [collective_site(Collective.ALL_REDUCE, groups, *shapes) for groups in groupings]


@pytest.mark.parametrize("replicas", [4, 6, 8])
def test_sums_by_core_give_the_reference_bits(cores, replicas):
    with Rig(replicas) as rig:
        rig.run(all_reduces(replicas), check_every_collective)
        has_sums = [each.mapping.bytes()[PARTIAL_SUMS_OFFSET:][:64].any() for each in rig.memories]
    assert np.flatnonzero(has_sums).tolist() == [0, replicas // 2 - 1, replicas // 2, replicas - 1]


def test_sums_by_core_find_a_mismatch_and_leave_nothing_of_an_aborted_run(cores):
    def uneven(run):
        for step in range(3 + (run.replica != 2)):
            check_collective(run, 0, step)

    with Rig(4) as rig:
        rig.start(all_reduces(4)[:1] * 2, lambda run: check_collective(run, run.replica // 2, 0))
        assert rig.finish() == [Code.MISMATCH] * 4
        rig.start(all_reduces(4), uneven)
        eventually(lambda: [m.status().visits for m in rig.memories] == [4, 4, 3, 4])
        eventually(lambda: rig.launches.outcomes()[2])
        assert rig.abort() == [Code.ABORTED, Code.ABORTED, Code.OK, Code.ABORTED]
        rig.run(all_reduces(4), check_every_collective)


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
