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
from replica.simulator.predict.cost_model import CostModel, Feeds
from replica.simulator.predict.forecast import Prediction
from replica.simulator.predict.single_replica import memory_bytes

_WORKER_BYTES, _CLIENT_BYTES = 100 << 20, 250 << 20  # of processes that hold no job
_CHUNKS_UNDER_WAY = 2
_CHUNK_BYTES, _CHUNK_SECONDS, _TURN_SECONDS = 7 << 20, 0.2, 0.02  # as `run_steps` cuts its input
_CALLS_PER_CHUNK = 3  # to each replica: its header, its batches and its outputs
_CALLS_PER_SEGMENT = 3


class Layout:
    """A job on so many hosts, where each replica has the cores of `threads` devices."""

    def __init__(self, job: Job, topology: Topology, hosts: int, threads: int) -> None:
        self.hosts, self.threads, self._job = hosts, threads, job
        self._topology = replace(topology, devices_per_host=topology.devices_per_host // threads)
        self.replicas = hosts * self._topology.devices_per_host
        self._compiled, self._reading = (
            job.compiled(self.replicas),
            job.input.reading(self.replicas),
        )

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
        feeds = self._feeds()
        first_batch = self.model.transfer_seconds(feeds) + self._reading.opening_seconds
        moving = self._start_seconds() + first_batch + self._fetch_seconds()
        return self._compiled.seconds / self._topology.speed + moving

    def recovery(self, failure_rate: float) -> Recovery:
        """A lost host is silent, so it is missed only when its heartbeats are."""
        write = self._state_bytes() / self._topology.disk_bandwidth
        restart = Timing().heartbeat_seconds + self._start_seconds()
        seconds = self.step.seconds, self._fetch_seconds(), write, restart
        return Recovery(*seconds, self.hosts, failure_rate)

    def bytes_per_host(self, kept_steps: int, *, recovers: bool) -> int:
        """The memory of the client's host, if it keeps the outputs of so many steps."""
        loop, program = self._compiled.loop, self._compiled.program
        steps = min(self._job.input.steps, _CHUNKS_UNDER_WAY * self._chunk_steps(0))
        queued = steps * (loop.infeed.nbytes + loop.outfeed.nbytes)
        reduced = [x.operands for x in program.sites if x.collective is Collective.ALL_REDUCE]
        received = max((sum(x.nbytes for x in each) for each in reduced), default=0)
        scratch = received * (self.hosts > 1) // self._topology.devices_per_host
        worker = _WORKER_BYTES + memory_bytes(program, self.threads) + queued + scratch
        outputs = kept_steps * self.replicas * loop.outfeed.nbytes
        copies = 2 + recovers  # the user's, the result, and the last that was fetched
        client = copies * self._state_bytes() + outputs
        per_host = self._topology.devices_per_host
        data = self._reading.held_bytes * (per_host if self._reading.is_by_workers else 1)
        return per_host * worker + _CLIENT_BYTES + client + data

    def _feeds(self) -> Feeds:
        loop, reading = self._compiled.loop, self._reading
        if reading.is_by_workers:
            return Feeds(received=loop.outfeed.nbytes, worker_reading=reading.timing)
        return Feeds(loop.infeed.nbytes, loop.outfeed.nbytes, client_reading=reading.timing)

    @functools.cached_property
    def _chunked_feeds(self) -> Feeds:
        steps = self._chunk_steps(self.model.seconds(feeds := self._feeds()))
        return replace(feeds, calls=_CALLS_PER_CHUNK / steps)

    def _chunk_steps(self, step_seconds: float) -> int:
        loop = self._compiled.loop
        timely = max(_CHUNK_SECONDS, _TURN_SECONDS * self.replicas) / max(step_seconds, 1e-9)
        return max(
            1, int(min(timely, _CHUNK_BYTES // max(loop.infeed.nbytes, loop.outfeed.nbytes)))
        )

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
        upload = self.model.transfer_seconds(Feeds(each)) + self.model.relay_seconds(
            job.shared_bytes
        )
        return upload + self.model.collectives.seconds(site)

    def _fetch_seconds(self) -> float:
        own = Feeds(received=self._job.own_bytes, calls=_CALLS_PER_SEGMENT)
        return self.model.transfer_seconds(own) + self.model.relay_seconds(self._job.shared_bytes)
