"""The scheduler's state: the runs that are not yet answered, and the devices that they run on."""

from __future__ import annotations

import bisect
import enum
import math
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from replica.protocol.messages import Activity, Failure, Load, Message, QueueName, SubmitRun


class Phase(enum.Enum):
    """The state of a `ReplicaSet`."""

    READY = enum.auto()
    RUNNING = enum.auto()
    STOPPING = enum.auto()
    STOPPED = enum.auto()  # it stays so while it is short of a worker
    PREPARING = enum.auto()


@dataclass(eq=False)
class Job:
    """A `SubmitRun` that has not been answered."""

    run: SubmitRun
    replica_sets: list[ReplicaSet]
    deadline: float
    start_request: int = 0  # of its `StartRun`; 0 while it is queued
    finished: dict[int, Message] = field(default_factory=dict)  # by device
    failure: Failure | None = None
    worker_failures: dict[int, Failure] = field(default_factory=dict)
    interrupted: dict[int, Activity] = field(default_factory=dict)  # where each device was stopped

    @property
    def devices(self) -> list[int]:
        return [device for replica_set in self.replica_sets for device in replica_set.devices]

    def programs(self, loaded: Mapping[int, Load]) -> Iterator[tuple[ReplicaSet, Load]]:
        for replica_set, launch in zip(self.replica_sets, self.run.launches):
            if program := loaded.get(launch.slot):
                yield replica_set, program


@dataclass(eq=False)
class ReplicaSet:
    """The devices of one device handle, and the jobs that are queued on them."""

    handle: int
    devices: range
    phase: Phase = Phase.STOPPED
    epoch: int = 0  # how many workers it has lost
    last_loss: Failure | None = None
    given_up: Failure | None = None  # why no worker is to be expected
    job: Job | None = None
    queue: OrderedDict[Job, None] = field(default_factory=OrderedDict)  # a set, oldest first
    ready_requests: list[int] = field(default_factory=list)  # requests that wait for READY
    pauses: set[int] = field(default_factory=set)  # the failed runs that await a `Resume`
    # While STOPPING or PREPARING.
    request: int = 0
    awaited: set[int] = field(default_factory=set)
    stop_deadline: float = math.inf
    # For the next `Prepare`.
    empty_queues: bool = False
    kept: tuple[QueueName, ...] = ()
    forget_client: bool = False
    empty_channels: set[int] = field(default_factory=set)

    @property
    def next_job(self) -> Job | None:
        """The job that it could start now. A pause cannot hold back one that is already running."""
        if self.phase is not Phase.READY or self.job or not self.queue:
            return None
        job = next(iter(self.queue))
        return job if job.run.launches[0].already_started or not self.pauses else None


class Deadlines:
    """The jobs that can still time out, kept sorted because every event asks for the earliest."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []

    @property
    def earliest(self) -> float:
        return self._jobs[0].deadline if self._jobs else math.inf

    def add(self, job: Job) -> None:
        if job.deadline < math.inf:
            bisect.insort(self._jobs, job, key=_deadline_order)

    def discard(self, job: Job) -> None:
        place = bisect.bisect_left(self._jobs, _deadline_order(job), key=_deadline_order)
        if self._jobs[place : place + 1] == [job]:
            del self._jobs[place]

    def overdue(self, now: float) -> list[Job]:
        return self._jobs[: bisect.bisect_right(self._jobs, (now, math.inf), key=_deadline_order)]


def _deadline_order(job: Job) -> tuple[float, float]:
    return job.deadline, job.run.request
