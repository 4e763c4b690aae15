"""`CostModel`: the time of one step, from its measured compute, its collectives and its feeds."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from compiler.hlo.types import Array
from compiler.runtime.abi import Entry
from compiler.runtime.program import Site
from placer.topology import Topology
from replica.simulator.predict.collective_costs import AS_STATED, CollectiveCosts, NetworkFactors
from replica.simulator.predict.feed_costs import FeedCosts, Feeds
from replica.simulator.predict.forecast import Prediction
from replica.simulator.predict.measurement import Measurement, Timing
from replica.simulator.predict.overlap import SiteCost, exposed_seconds
from replica.simulator.predict.single_replica import memory_bytes

_MODEL_ERROR = 0.15  # either way, of every time that is modelled and not measured
_CACHE_BYTES = 4 << 20  # for each core


class _Factors(NamedTuple):
    """What the time spent on each resource is multiplied by."""

    compute: float = 1.0
    reading: float = 1.0
    feeding: float = 1.0
    network: NetworkFactors = AS_STATED


_DOUBLED = {
    "compute": _Factors(compute=0.5),
    "input": _Factors(reading=0.5, feeding=0.5),
    **{name: _Factors(network=NetworkFactors(**{name: 0.5})) for name in NetworkFactors._fields},
}


class _Step(NamedTuple):
    compute_seconds: float
    communication_seconds: float
    input_wait_seconds: float


class CostModel:
    """Predicts the steps of a measured program, whose replicas fill the topology's first hosts."""

    def __init__(
        self, topology: Topology, measured: Measurement, threads: int = 1, seed: int = 0
    ) -> None:
        program, self._topology, self._measured = measured.program, topology, measured
        self._hosts = topology.place(program.replicas, program.replicas)
        self._per_host, self._threads = min(program.replicas, topology.devices_per_host), threads
        self.collectives = CollectiveCosts(topology, self._hosts, seed)
        self._visits = [(program.sites[number], n) for number, n in measured.visits.items()]
        self._collectives = {
            number: site
            for number in measured.visits
            if _is_reduced_here(site := program.sites[number], self._hosts)
        }
        self._link_bytes = sum(
            measured.visits[number] * self.collectives.link_bytes(site)
            for number, site in self._collectives.items()
        )
        shares_links = bool(np.any(self._link_bytes))
        self.feed_costs = FeedCosts(self.collectives.fabric, self._hosts, shares_links)
        self._costs = functools.cache(self._site_costs)
        self._timing = measured.on_threads(threads).times(1 / topology.speed)

    def queued_bytes(self, entry: Entry) -> int:
        """The bytes that one step takes from its infeed, or gives to its outfeed."""
        return sum(n * s.shape.nbytes for s, n in self._visits if s.entry is entry and s.shape)

    def seconds(self, feeds: Feeds, doubled: str | None = None) -> float:
        """The time of a step, perhaps with one resource at twice its speed."""
        return sum(self._step(feeds, _DOUBLED[doubled] if doubled else _Factors()))

    def predict(self, feeds: Feeds) -> Prediction:
        step = self._step(feeds, _Factors())
        bound = min(_DOUBLED, key=lambda name: self.seconds(feeds, name))
        cases = [Prediction(len(self._hosts), *x, bound) for x in (step, *self._extremes(feeds))]
        ranges = {
            name: (min(values := [getattr(case, name) for case in cases]), max(values))
            for name in ("seconds", *_Step._fields, "efficiency")
        }
        return Prediction(len(self._hosts), *step, bound, ranges)

    def _extremes(self, feeds: Feeds) -> Iterator[_Step]:
        """The step with what was measured, and what is modelled, at each end of their ranges."""
        reading = max(feeds.client_reading, feeds.worker_reading)
        errors = 1 - _MODEL_ERROR, 1 + _MODEL_ERROR
        ends = _relative_range(self._timing), _relative_range(reading), errors, errors
        for compute, read, feeding, error in itertools.product(*ends):
            network = NetworkFactors(error, error, error, error)
            yield self._step(feeds, _Factors(compute, read, feeding, network))

    def _step(self, feeds: Feeds, factors: _Factors) -> _Step:
        compute = self._compute_seconds(factors)
        costs = self._costs(factors.network)
        communication = exposed_seconds(self._measured, compute, costs, self._threads)
        wait = self._input_wait(feeds, factors, compute, compute + communication)
        return _Step(compute, communication, wait)

    def _site_costs(self, factors: NetworkFactors) -> dict[int, SiteCost]:
        costs = self.collectives
        return {
            number: SiteCost(
                costs.seconds(site, factors),
                costs.handling_seconds(site) * factors.messages,
                costs.first_latency(site) * factors.latency,
            )
            for number, site in self._collectives.items()
        }

    def _compute_seconds(self, factors: _Factors) -> float:
        """The slowest replica's time, with its neighbours drawing on the same memory."""
        measured, topology, timing = self._measured, self._topology, self._timing
        alone = timing.seconds * factors.compute
        footprint = max(1, memory_bytes(measured.program))
        missed = measured.kernel_bytes * max(0, 1 - self._threads * _CACHE_BYTES / footprint)
        # A kernel such as a gather reads only a part of its buffers, at most as much as it can.
        moved = np.minimum(
            missed, measured.kernels * measured.timing.seconds * topology.memory_bandwidth
        )
        least = moved * self._per_host / topology.host_memory_bandwidth * factors.network.memory
        stalls = float(np.maximum(0, least - measured.kernels * alone).sum())
        lag = timing.deviation * _expected_maximum(len(self._hosts)) if self._collectives else 0
        return alone + stalls + lag * factors.compute

    def _input_wait(self, feeds: Feeds, factors: _Factors, compute: float, step: float) -> float:
        """What the feeds add to a step. They work ahead of it, but on the same links and cores."""
        topology, costs = self._topology, self.feed_costs
        on_links = self._link_bytes * factors.network.bandwidth / self.collectives.fabric.bandwidths
        links = _delay(costs.link_seconds(feeds) * factors.feeding, on_links, step)

        reading = feeds.worker_reading.seconds * factors.reading
        on_worker = reading + costs.worker_seconds(feeds) * factors.feeding
        cores = max(_delay(on_worker / self._threads, compute, step), on_worker - step)

        reading = feeds.client_reading.seconds * factors.reading
        client = costs.client_seconds(feeds, reading / factors.feeding) * factors.feeding

        queued = self.queued_bytes(Entry.INFEED) + self.queued_bytes(Entry.OUTFEED)
        copying = 2 * queued / topology.memory_bandwidth * factors.feeding  # by the step itself
        return max(copying + max(links, cores), client - step)


def _is_reduced_here(site: Site, hosts: Sequence[int]) -> bool:
    """Whether a site moves data. A large all-reduce does so in buckets only between hosts."""
    if site.entry is Entry.START:
        return site.spans_hosts(0, hosts)
    return site.entry is Entry.COLLECTIVE and not (site.is_bucketed and site.spans_hosts(0, hosts))


def _delay(feed: Array | float, own: Array | float, step: float) -> float:
    """What a feed adds to a step, if it needs a resource for so long, and the step for `own`.

    They share it equally while both want it. So the step's own use takes twice as long, for the
    part of the time in which the feed is at work; and a feed that never rests sets the pace.
    """
    if not step:
        return float(np.max(feed))
    return float(np.max(own * np.minimum(1, feed / step) + np.maximum(0, feed - step)))


def _expected_maximum(draws: int) -> float:
    """Of so many standard normal draws, by Blom's approximation."""
    return statistics.NormalDist().inv_cdf((draws - 0.375) / (draws + 0.25))


def _relative_range(timing: Timing) -> tuple[float, ...]:
    return (timing.low / timing.seconds, timing.high / timing.seconds) if timing.seconds else (1,)
