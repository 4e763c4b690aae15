"""Decides how many workers each host gets, when the hosts may offer too few devices."""

import heapq
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class HostCapacity(NamedTuple):
    """The devices that a host offers, the workers that it has, and the most that it can hold."""

    devices: int
    workers: int
    limit: int


def apportion(hosts: Sequence[HostCapacity], count: int, *, may_move: bool) -> list[int]:
    """Each host's share of `count` workers. The shares add up to less if the hosts are full.

    The offered devices are used first. Beyond those, the most crowded host is as little crowded as
    it can be, since every step waits for it. No worker moves for nothing, or without `may_move`.
    """
    shares = [0 if may_move else host.workers for host in hosts]

    def next_place(number: int) -> list[tuple[float, bool, int]]:
        host, share = hosts[number], shares[number] + 1
        fits = share <= max(host.limit, host.workers)
        return [(max(share / host.devices, 1), share > host.workers, number)] if fits else []

    places = sorted(place for number in range(len(hosts)) for place in next_place(number))
    for _ in range(count - sum(shares)):
        if not places:
            break
        *_, number = heapq.heappop(places)
        shares[number] += 1
        for place in next_place(number):
            heapq.heappush(places, place)
    return shares


def describe_placement(hosts: Iterable[str]) -> str:
    """Such as "0-1, 4 on a; 2-3 on b", given the host of each number in turn."""
    runs: dict[str, list[str]] = {}
    for host, run in itertools.groupby(enumerate(hosts), lambda pair: pair[1]):
        first, *rest = (number for number, _ in run)
        runs.setdefault(host, []).append(f"{first}-{rest[-1]}" if rest else str(first))
    return "; ".join(f"{', '.join(each)} on {host}" for host, each in runs.items())
