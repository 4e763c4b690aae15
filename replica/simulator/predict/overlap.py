"""How much of a step's communication is not hidden behind its compute."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from compiler.runtime.abi import Entry
from replica.simulator.predict.measurement import Measurement


class SiteCost(NamedTuple):
    """The time of a collective alone, and two parts of that."""

    seconds: float
    handling: float  # for which its messages need a core
    first_latency: float  # which a bucket saves by sending while the one before still receives


def exposed_seconds(
    measured: Measurement, compute: float, costs: Mapping[int, SiteCost], threads: int
) -> float:
    """The time that collectives add to so much compute. Sites with no cost move no data."""
    sites = measured.program.sites
    if not any(sites[number].entry is Entry.START for number in costs):
        return sum(measured.visits[number] * cost.seconds for number, cost in costs.items())
    queue, exposed = _BucketQueue(threads), 0.0
    for number, share in zip(measured.sites, measured.bursts.tolist()):
        exposed += queue.work_beside(share * compute)
        site, cost = sites[number], costs.get(number)
        if site.entry is Entry.START:
            if cost:
                queue.start(number, cost)
        elif site.entry is Entry.WAIT:
            exposed += queue.wait(site.start)
        elif cost or not site.is_bucketed:
            exposed += queue.wait() + (cost.seconds if cost else 0)
    return exposed


@dataclass
class _Bucket:
    site: int
    left: float  # in seconds, were it alone
    busy: float  # the fraction of a core that it then takes


class _BucketQueue:
    """The all-reduces that a replica has started. They run in order, on the replica's cores."""

    def __init__(self, threads: int) -> None:
        self._threads, self._buckets = threads, deque[_Bucket]()

    def start(self, site: int, cost: SiteCost) -> None:
        if (seconds := cost.seconds - cost.first_latency * bool(self._buckets)) > 0:
            self._buckets.append(_Bucket(site, seconds, cost.handling / seconds))

    def work_beside(self, compute: float) -> float:
        """Goes on during so much compute, and returns the time that this takes from it."""
        taken = 0.0
        while compute > 0 and self._buckets:
            bucket = self._buckets[0]
            share = min(bucket.busy, 0.5)  # of the one core that they both want
            pace = share / bucket.busy if bucket.busy else 1
            compute_pace = 1 - share / self._threads
            seconds = min(to_end := bucket.left / pace, compute / compute_pace)
            taken += seconds * (1 - compute_pace)
            if seconds < to_end:
                bucket.left -= seconds * pace
                break
            compute -= seconds * compute_pace
            self._buckets.popleft()
        return taken

    def wait(self, site: int | None = None) -> float:
        """Returns the time until one site's bucket is done, or all are."""
        seconds = 0.0
        while any(site in (None, bucket.site) for bucket in self._buckets):
            seconds += self._buckets.popleft().left
        return seconds
