"""Orders workers so that neighbouring replicas share a host, and neighbouring hosts a rack.

Collectives add along a fixed tree over replica numbers, so only neighbours that share a host can
combine their values before anything crosses the network.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Location(NamedTuple):
    """Where a worker is."""

    host: str
    rack: str = ""


def place(locations: Sequence[Location], replicas: int) -> list[int]:
    """For each device ordinal, the index of the worker that should take it.

    The answer depends on the order in which workers are listed only within a host.
    """
    free: dict[Location, list[int]] = defaultdict(list)
    for worker, location in enumerate(locations):
        free[location].append(worker)
    order: list[int] = []
    previous = None
    while free:
        wanted = replicas - len(order) % replicas
        location = _best_host(free, wanted, previous if wanted < replicas else None)
        order += free[location][:wanted]
        del free[location][:wanted]
        if not free[location]:
            del free[location]
        previous = location
    return order


def _best_host(free: dict[Location, list[int]], wanted: int, near: Location | None) -> Location:
    """In the rack begun, if any: the smallest host that holds all the rest, or else the largest."""

    def preference(location: Location) -> tuple[bool, bool, int, str, int, str]:
        size = len(free[location])
        leaves_rack = near is not None and location.rack != near.rack
        # Shorter names first, so that node2 comes before node10.
        by_name = (location.rack, len(location.host), location.host)
        return (leaves_rack, size < wanted, abs(size - wanted), *by_name)

    return min(free, key=preference)
