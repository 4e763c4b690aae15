"""Orders workers so that neighbouring replicas share a host, and neighbouring hosts a rack.

Collectives add along a fixed tree over replica numbers, so only neighbours that share a host can
combine their values before anything crosses the network.
"""

import bisect
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class WorkerLocation(NamedTuple):
    """The host and rack of a worker."""

    host: str
    rack: str = ""


class _Host(NamedTuple):
    """A host's unplaced workers. Hosts sort by how many those are, and then by name."""

    size: int
    rank: int
    rack: str
    workers: list[int]


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A key by which node2 sorts before node10."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if n % 2 else part for n, part in enumerate(parts)], name


def place(locations: Sequence[WorkerLocation], replicas: int) -> list[int]:
    """For each device ordinal, the index of the worker that should take it.

    The answer depends on the order in which workers are listed only within a host.
    """
    remaining = _group_by_host(locations)
    racks = defaultdict[str, list[_Host]](list)
    for host in remaining:
        racks[host.rack].append(host)
    order: list[int] = []
    current_rack: list[_Host] = []  # of the computation that is being placed
    while remaining:
        wanted = replicas - len(order) % replicas
        host = _best_fit(current_rack if current_rack and wanted < replicas else remaining, wanted)
        order += host.workers[:wanted]
        current_rack, rest = racks[host.rack], host.workers[wanted:]
        for hosts in remaining, current_rack:
            del hosts[bisect.bisect_left(hosts, host)]
            if rest:
                bisect.insort(hosts, host._replace(size=len(rest), workers=rest))
    return order


def _group_by_host(locations: Sequence[WorkerLocation]) -> list[_Host]:
    workers = defaultdict[WorkerLocation, list[int]](list)
    for worker, location in enumerate(locations):
        workers[location].append(worker)
    by_name = sorted(workers, key=lambda at: (natural_order(at.rack), natural_order(at.host)))
    return sorted(_Host(len(workers[at]), n, at.rack, workers[at]) for n, at in enumerate(by_name))


def _best_fit(hosts: Sequence[_Host], wanted: int) -> _Host:
    """The smallest host with `wanted` workers, or else the largest."""
    size = min(wanted, hosts[-1].size)
    return hosts[bisect.bisect_left(hosts, size, key=lambda host: host.size)]
