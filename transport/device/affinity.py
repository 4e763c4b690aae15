"""Chooses the CPUs and the NUMA node of a device's threads, from the machine's layout.

Replicas that fill their CPUs exactly are pinned. The client is then one thread too many, and the
scheduler would often make room for it by moving a replica, for which all the others then wait. With
cores to spare the scheduler does better, so a replica is only kept to a node.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from transport.native import waits
from transport.native.waits import SpinPolicy

SYSTEM = Path("/sys/devices/system")


class Cpu(NamedTuple):
    """A hardware thread. In sorted order, those of one core are adjacent, as are a node's cores."""

    node: int
    core: int  # the lowest number among its core's CPUs
    number: int


class CpuDemand(NamedTuple):
    """A worker's threads, and where its launcher lets them run."""

    threads: int
    cpus: tuple[int, ...]
    cores: int  # how many it may keep busy, which under a quota is fewer than `cpus`


class Pinning(NamedTuple):
    """Where a device's threads run, and how its own thread waits."""

    cpus: list[int]
    node: int | None  # for its memory, if they lie on one node of several
    policy: SpinPolicy


@functools.cache
def read_layout(cpus: tuple[int, ...], system: Path = SYSTEM) -> list[Cpu]:
    """Describes some CPUs, in sorted order. Where a sandbox hides the files, each is a core."""
    nodes = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in system.glob("node/node[0-9]*")
        for cpu in _read_cpu_list(folder / "cpulist")
    }

    def core(cpu: int) -> int:
        siblings = _read_cpu_list(system / f"cpu/cpu{cpu}/topology/thread_siblings_list")
        return min(siblings, default=cpu)

    return sorted(Cpu(nodes.get(cpu, 0), core(cpu), cpu) for cpu in cpus)


def _read_cpu_list(file: Path) -> list[int]:
    """Parses the kernel's "0-3,8"."""
    with contextlib.suppress(OSError):
        ranges = [part.split("-") for part in file.read_text().strip().split(",") if part]
        return [cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)]
    return []


def is_crowded(own: CpuDemand, workers: Iterable[CpuDemand]) -> bool:
    """Whether the workers that may run on a worker's CPUs have more threads than cores."""
    cpus = set(own.cpus)
    rivals = [worker for worker in workers if not cpus.isdisjoint(worker.cpus)]
    return sum(rival.threads for rival in rivals) > max(rival.cores for rival in rivals)


def choose_pinning(
    replicas: Sequence[CpuDemand], own: int, policy: SpinPolicy, system: Path = SYSTEM
) -> Pinning:
    """Places the `own`th of a host's replicas. It waits by `policy`, unless it is pinned.

    The replicas that their launcher bound to the same CPUs share those out among themselves, in
    order, so that neighbours in the reduction tree are neighbours in the machine.
    """
    allowed, threads = replicas[own].cpus, replicas[own].threads
    layout = read_layout(allowed, system)
    cores = [list(cpus) for _, cpus in itertools.groupby(layout, lambda cpu: cpu.core)]
    alike = [number for number, replica in enumerate(replicas) if replica.cpus == allowed]
    counts = [replicas[number].threads for number in alike]
    before, busy, nodes = sum(counts[: alike.index(own)]), sum(counts), {c.node for c in layout}
    is_alone = not any(r.cpus != allowed and set(r.cpus) & set(allowed) for r in replicas)
    if not is_alone:
        chosen = layout
    elif busy == len(cores):
        chosen = list(itertools.chain(*cores[before : before + threads]))
        policy = waits.ON_ITS_OWN_CORE if threads == 1 < len(layout) else policy
    elif busy == len(layout) or (busy % len(layout) == 0 and max(counts) == 1 < len(layout)):
        chosen = layout[before * len(layout) // busy :][:threads]
        if threads == 1:
            policy = waits.ON_ITS_OWN_CORE if busy == len(layout) else waits.ON_A_SHARED_CORE
    elif busy < len(layout) and len(alike) >= len(nodes):
        units = cores if busy < len(cores) else [[cpu] for cpu in layout]
        near = {unit[0].node for unit in units[before * len(units) // busy :][:threads]}
        chosen = [cpu for cpu in layout if cpu.node in near]
    else:
        chosen = layout
    used = {cpu.node for cpu in chosen}
    has_home = len(used) == 1 and any(system.glob("node/node[1-9]*"))
    cpus = sorted(cpu.number for cpu in chosen)
    return Pinning(cpus, min(used) if has_home else None, policy)
