"""The scheduler's state: the unanswered runs, and the devices and channels that they use."""

from __future__ import annotations

import bisect
import enum
import functools
import math
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from compiler.errors import FailedPreconditionError
from replica.coordinator.membership import Membership
from replica.protocol import messages
from replica.protocol.messages import Activity, Failure, Load, Message, QueueName


class Phase(enum.Enum):
    """The state of a `DeviceGroup`."""

    READY = enum.auto()
    RUNNING = enum.auto()
    STOPPING = enum.auto()
    STOPPED = enum.auto()  # it stays so while it is short of a worker
    PREPARING = enum.auto()


@dataclass(eq=False)
class Job:
    """A `SubmitRun` that has not been answered."""

    run: messages.SubmitRun
    groups: list[DeviceGroup]
    programs: list[tuple[DeviceGroup, Load]]
    deadline: float
    start_request: int = 0  # of its `StartRun`; 0 while it is queued
    finished: dict[int, Message] = field(default_factory=dict)  # by device
    failure: Failure | None = None
    worker_failures: dict[int, Failure] = field(default_factory=dict)
    interrupted: dict[int, Activity] = field(default_factory=dict)  # where each device was stopped

    @property
    def is_promoted(self) -> bool:
        """Whether the client had already launched it directly."""
        return self.run.launches[0].already_started

    @functools.cached_property
    def devices(self) -> list[int]:
        return [device for group in self.groups for device in self.devices_in(group)]

    def devices_in(self, group: DeviceGroup) -> Sequence[int]:
        """The devices that run its program there, in the order of the program's replicas."""
        members = next((load.members for other, load in self.programs if other is group), ())
        return [group.devices[replica] for replica in members] or group.devices


@dataclass(eq=False)
class DeviceGroup:
    """The devices of one device handle, and the jobs that are queued on them."""

    handle: int
    devices: range
    phase: Phase = Phase.STOPPED
    epoch: int = 0  # how often it has lost its data
    is_lost: bool = False  # from a loss until it is READY, during which it has no more to lose
    last_loss: Failure | None = None
    given_up: Failure | None = None  # why no worker is to be expected
    job: Job | None = None
    queue: OrderedDict[Job, None] = field(default_factory=OrderedDict)  # a set, oldest first
    ending: list[Job] = field(default_factory=list)  # failed, and yet to stop; it is their first
    # The requests that wait for READY, each with the devices whose workers its answer lists.
    ready_requests: list[tuple[int, range]] = field(default_factory=list)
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
        return job if job.is_promoted or not self.pauses else None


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


class ChannelRouter:
    """Keeps each channel to one sender and one receiver, and tells receivers where senders are."""

    def __init__(self, members: Membership) -> None:
        self._members = members
        self._senders: dict[int, DeviceGroup] = {}  # by channel; values wait on their devices
        self._ends: dict[tuple[int, str], tuple[Job, DeviceGroup]] = {}  # each one's latest user

    def take_ends(self, job: Job) -> Failure | None:
        """Reserves a job's channel ends, or returns why it cannot have them.

        A second sender's values would never be read, and two receivers would race for them.
        """
        taken: dict[tuple[int, str], tuple[Job, DeviceGroup]] = {}
        for group, program in job.programs:
            sending = [(channel, "sender") for channel in program.sends]
            for end in sending + [(channel, "receiver") for channel in program.receives]:
                holder, other = taken.get(end) or self._ends.get(end) or (job, group)
                if other is not group and not holder.failure:
                    return _shared_end(*end, other, group)
                taken[end] = job, group
        self._ends |= taken
        return None

    def release_ends(self, job: Job) -> None:
        self._ends = {end: held for end, held in self._ends.items() if held[0] is not job}

    def connect(self, started: Job, groups: Iterable[DeviceGroup]) -> None:
        """Routes each of the job's channels, whichever of its two ends has started first."""
        for group, program in started.programs:
            self._senders |= dict.fromkeys(program.sends, group)
        has_channels = any(program.sends or program.receives for _, program in started.programs)
        for group in groups if has_channels else ():
            for receiver, program in group.job.programs if group.job else ():
                for channel in program.receives if receiver is group else ():
                    sender = self._senders.get(channel)
                    if sender and started in (sender.job, group.job):
                        self._route(channel, sender, group)

    def _route(self, channel: int, sender: DeviceGroup, receiver: DeviceGroup) -> None:
        for source, target in zip(sender.devices, receiver.devices):
            if worker := self._members.records[source].worker:
                self._members.send_to_workers([target], messages.RouteChannel(channel, worker))

    def discard_between(self, failed: Job) -> None:
        """Schedules the emptying of the channels between the programs of a failed job.

        That is done at both ends, since a receiver on another host fetches values ahead.
        """
        between = {channel for _, program in failed.programs for channel in program.receives}
        between &= {channel for _, program in failed.programs for channel in program.sends}
        for group, program in failed.programs:
            group.empty_channels |= between & {*program.sends, *program.receives}

    def lose_sender(self, group: DeviceGroup, jobs: Iterable[Job]) -> list[Job]:
        """Forgets a group whose queues were lost, and returns the jobs that would wait for them."""
        sent = {channel for channel, sender in self._senders.items() if sender is group}
        if not sent:
            return []
        self._senders = {c: sender for c, sender in self._senders.items() if c not in sent}
        return [job for job in jobs if any(sent.intersection(p.receives) for _, p in job.programs)]


def _shared_end(channel: int, role: str, first: DeviceGroup, second: DeviceGroup) -> Failure:
    error = FailedPreconditionError(
        f"channel {channel} can have one {role} at a time, but has one on device handle "
        f"{first.handle} and another on device handle {second.handle}; give each its own channel"
    )
    return Failure.of(error)
