"""Orders workers so that neighbouring replicas share a host, and neighbouring hosts a rack.

Collectives add along a fixed tree over replica numbers, so only neighbours that share a host can
combine their values before anything crosses the network.
"""

import bisect
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Location(NamedTuple):
    """Where a worker is."""

    host: str
    rack: str = ""


class _Host(NamedTuple):
    """Hosts sort by how many workers they have left, and then by name."""

    size: int
    rank: int
    rack: str
    workers: list[int]


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A key by which node2 sorts before node10."""
    parts = re.split(r"([0-9]{1,18})", name)
    return [int(part) if n % 2 else part for n, part in enumerate(parts)], name


def place(locations: Sequence[Location], replicas: int) -> list[int]:
    """For each device ordinal, the index of the worker that should take it.

    The answer depends on the order in which workers are listed only within a host.
    """
    anywhere = _hosts(locations)
    racks = defaultdict[str, list[_Host]](list)
    for host in anywhere:
        racks[host.rack].append(host)
    order: list[int] = []
    begun: list[_Host] = []  # the rack of the computation that is being placed
    while anywhere:
        wanted = replicas - len(order) % replicas
        host = _best_fit(begun if begun and wanted < replicas else anywhere, wanted)
        order += host.workers[:wanted]
        begun, rest = racks[host.rack], host.workers[wanted:]
        for hosts in anywhere, begun:
            del hosts[bisect.bisect_left(hosts, host)]
            if rest:
                bisect.insort(hosts, host._replace(size=len(rest), workers=rest))
    return order


def _hosts(locations: Sequence[Location]) -> list[_Host]:
    workers = defaultdict[Location, list[int]](list)
    for worker, location in enumerate(locations):
        workers[location].append(worker)
    by_name = sorted(workers, key=lambda at: (natural_order(at.rack), natural_order(at.host)))
    return sorted(_Host(len(workers[at]), n, at.rack, workers[at]) for n, at in enumerate(by_name))


def _best_fit(hosts: Sequence[_Host], wanted: int) -> _Host:
    """The smallest that holds all that is wanted, or else the largest."""
    size = min(wanted, hosts[-1].size)
    return hosts[bisect.bisect_left(hosts, size, key=lambda host: host.size)]
