"""`Layout`: a job on some hosts, with their cores divided in one way, and what that costs."""

from __future__ import annotations

import functools
from dataclasses import replace

from compiler.hlo.shape import Shape
from compiler.hlo.types import U8
from compiler.runtime.abi import Entry
from compiler.runtime.program import Collective, Site
from placer.topology import Topology
from replica.coordinator.settings import Timing
from replica.simulator.planning.job import Job
from replica.simulator.planning.recovery import Recovery
from replica.simulator.predict.cost_model import CostModel
from replica.simulator.predict.feed_costs import Feeds
from replica.simulator.predict.forecast import Prediction
from replica.simulator.predict.single_replica import memory_bytes
from replica.training.driver import JOURNAL_BYTES
from replica.training.feeder import most_chunk_steps

_WORKER_BYTES, _CLIENT_BYTES = 40 << 20, 200 << 20  # of processes that hold no job
_CHUNKS_UNDER_WAY = 2
_TRIPS_TO_START, _TRIPS_TO_FETCH = 4, 3  # to load, upload, broadcast and run; to end, hash and read


class Layout:
    """A job on so many hosts, where each replica has the cores of `threads` devices."""

    def __init__(self, job: Job, topology: Topology, hosts: int, threads: int) -> None:
        self.hosts, self.threads, self._job = hosts, threads, job
        self._topology = replace(topology, devices_per_host=topology.devices_per_host // threads)
        self.replicas = hosts * self._topology.devices_per_host
        self._compiled = job.compiled(self.replicas)
        self._reading = job.input.reading(self.replicas)
        self._is_copied = hosts == 1 and job.input.repays_a_copy  # into shared memory

    @functools.cached_property
    def model(self) -> CostModel:
        return CostModel(self._topology, self._compiled.measured, self.threads)

    @functools.cached_property
    def step(self) -> Prediction:
        """One step, once the run is under way."""
        return self.model.predict(self._chunked_feeds)

    def least_step_seconds(self) -> float:
        """The time of a step if the resource that bounds it were twice as fast."""
        return self.model.seconds(self._chunked_feeds, doubled=self.step.bound)

    def setup_seconds(self) -> float:
        """The time that a run takes besides its steps: to start, and to return its state."""
        step, feeds = self.step, self._chunked_feeds
        feeding = self.model.feed_costs.client_seconds(feeds, feeds.client_reading.seconds)
        stepping = step.compute_seconds + step.communication_seconds
        steps, chunk = self._job.steps, 1 / feeds.round_trips
        # The first chunk's feeding overlaps no steps, or else the last one's steps no feeding.
        alone = feeding if feeding < stepping else stepping * min(steps, chunk) / 2
        moving = self._start_seconds() + self._reading.opening_seconds + self._fetch_seconds()
        return self._job.input.listing_seconds + self._compiled.seconds + moving + alone

    def recovery(self, failure_rate: float) -> Recovery:
        """A lost host is silent, so it is missed only when its heartbeats are."""
        write = self._state_bytes() / self._topology.disk_bandwidth
        restart = Timing().heartbeat_seconds + self._start_seconds()
        seconds = self.step.seconds, self._fetch_seconds(), write, restart
        most = JOURNAL_BYTES / max(1, self._reading.journal_bytes)
        return Recovery(*seconds, self.hosts, failure_rate, most)

    def bytes_per_host(self, kept_steps: int, *, recovers: bool) -> int:
        """The memory of the client's host, if it keeps the outputs of so many steps."""
        loop, program = self._compiled.loop, self._compiled.program
        steps = int(min(self._job.steps, _CHUNKS_UNDER_WAY * self._chunk_steps(0)))
        queued = steps * (loop.infeed.nbytes + loop.outfeed.nbytes)
        reduced = [x.operands for x in program.sites if x.collective is Collective.ALL_REDUCE]
        received = max((sum(x.nbytes for x in each) for each in reduced), default=0)
        scratch = received * (self.hosts > 1) // self._topology.devices_per_host
        worker = _WORKER_BYTES + memory_bytes(program, self.threads) + queued + scratch
        outputs = kept_steps * self.replicas * loop.outfeed.nbytes
        copies = 2 + recovers  # the user's, the result, and the last that was fetched
        journal = recovers * min(JOURNAL_BYTES, self._job.steps * self._reading.journal_bytes)
        client = copies * self._state_bytes() + outputs + journal
        per_host = self._topology.devices_per_host
        holders = per_host if self._reading.is_by_workers else 1 + self._is_copied
        data = holders * self._reading.held_bytes
        return per_host * worker + _CLIENT_BYTES + client + data

    def _feeds(self) -> Feeds:
        loop, reading = self._compiled.loop, self._reading
        if reading.is_by_workers:
            return Feeds(received=loop.outfeed.nbytes, worker_reading=reading.timing)
        if self._is_copied:
            own, numbers = reading.timing.times(1 / self.replicas), 8 * loop.width
            return Feeds(numbers, loop.outfeed.nbytes, worker_reading=own)
        return Feeds(loop.infeed.nbytes, loop.outfeed.nbytes, client_reading=reading.timing)

    @functools.cached_property
    def _chunked_feeds(self) -> Feeds:
        steps = self._chunk_steps(self.model.seconds(feeds := self._feeds()))
        return replace(feeds, round_trips=1 / steps)

    def _chunk_steps(self, step_seconds: float) -> float:
        loop = self._compiled.loop
        is_left = self._reading.is_by_workers
        most = most_chunk_steps(loop, max(step_seconds, 1e-9), self._is_copied, is_left)
        return min(most, self._reading.most_steps)

    def _state_bytes(self) -> int:
        return self._job.shared_bytes + self.replicas * self._job.own_bytes

    def _start_seconds(self) -> float:
        """The code and each replica's own state go to every one; the shared state is broadcast."""
        program, job = self._compiled.program, self._job
        each = len(program.object_code) + len(program.constants) + job.own_bytes
        state, everybody = (Shape(U8, [job.shared_bytes]),), (tuple(range(self.replicas)),)
        site = Site(
            Entry.COLLECTIVE, "", state, state, collective=Collective.BROADCAST, groups=everybody
        )
        costs = self.model.feed_costs
        shared = costs.relay_seconds(job.shared_bytes) + self.model.collectives.seconds(site)
        return shared + costs.transfer_seconds(Feeds(each, round_trips=_TRIPS_TO_START))

    def _fetch_seconds(self) -> float:
        own = Feeds(received=self._job.own_bytes, round_trips=_TRIPS_TO_FETCH)
        costs = self.model.feed_costs
        return costs.transfer_seconds(own) + costs.relay_seconds(self._job.shared_bytes)
