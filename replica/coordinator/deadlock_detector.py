"""Proves from the workers' probes that replicas are deadlocked, and warns of long waits."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Mapping

from compiler.errors import DeadlockError
from replica.coordinator.jobs import Job
from replica.coordinator.membership import Membership, tabulate
from replica.coordinator.scheduler import Scheduler
from replica.protocol.messages import Activity, Failure, Wait

_DEADLOCK = Failure.of(DeadlockError("deadlock: these replicas wait for what can never come"))

# Over the first interval between probes all waiters are known to be in place together. Over the
# second, each has looked again since then, and still found nothing.
_PROBES_FOR_PROOF = 2


class DeadlockDetector:
    """Examines the running jobs after each round of probes."""

    def __init__(self, members: Membership, scheduler: Scheduler) -> None:
        self._members, self._scheduler = members, scheduler
        # The running jobs and their finished devices, as the last round and this one began.
        self._finished_before: dict[Job, set[int]] = {}
        self._finished: dict[Job, set[int]] = {}

    def begin_round(self) -> None:
        self._finished_before = self._finished
        self._finished = {job: set(job.finished) for job in self._running_jobs()}

    def end_round(self, now: float) -> None:
        # What the probes say may be about the run before, if this one is newer than they are.
        jobs = [job for job in self._running_jobs() if job in self._finished_before]
        waits_for = {
            device: others
            for job in jobs
            for device in job.devices
            if (others := self._possible_releasers(job, device, now)) is not None
        }
        for job in jobs:
            for group in job.groups:
                everybody = set(job.devices_in(group)) - self._finished_before[job]
                waits_for[_any_device_of(group.handle)] = everybody
        stuck = deadlocked(waits_for)
        for job in jobs:
            if stuck.intersection(job.devices):
                self._scheduler.fail(job, _DEADLOCK, now)
            else:
                self._warn_of_stall(job, now)

    def _running_jobs(self) -> list[Job]:
        jobs = (group.job for group in self._scheduler.groups)
        return list(dict.fromkeys(job for job in jobs if job and not job.failure))

    def _possible_releasers(self, job: Job, device: int, now: float) -> set[int] | None:
        """Who might end a device's wait. None if it may not be waiting, or the client might."""
        members = self._members
        is_settled = self._seconds_stuck(device, now) >= members.timing.settle_seconds
        if device in job.finished or not is_settled:
            return None
        activity, replicas = members.records[device].activity, members.assignment.replicas
        replica = device % replicas
        if activity.wait is Wait.COLLECTIVE:
            if activity.peer is None:
                others = {_any_device_of(device // replicas)}
            else:
                others = {device - replica + activity.peer}
        else:
            others = {first + replica for first in self._other_ends(activity)}
        # One that has finished its part can do nothing more until the whole job ends. But its last
        # act may have been to release this device, which must therefore have looked again since.
        return others - self._finished_before[job] if others else None

    def _other_ends(self, activity: Activity) -> list[int]:
        """The first device of each group that runs, or is to run, the other end of a channel."""
        if activity.wait not in (Wait.SEND, Wait.RECEIVE):
            return []
        return [
            group.devices[0]
            for job in self._scheduler.jobs.values()
            for group, program in job.programs
            if activity.channel
            in (program.receives if activity.wait is Wait.SEND else program.sends)
        ]

    def _seconds_stuck(self, device: int, now: float) -> float:
        record = self._members.records[device]
        certain = record.answered and record.stuck_probes >= _PROBES_FOR_PROOF
        return now - record.stuck_since if certain else -math.inf

    def _warn_of_stall(self, job: Job, now: float) -> None:
        records, limit = self._members.records, self._members.timing.stall_seconds
        stalled = [device for device in job.devices if self._seconds_stuck(device, now) >= limit]
        if stalled and not any(records[device].warned for device in stalled):
            for device in stalled:
                records[device].warned = True
            activities = {device: records[device].known_activity for device in job.devices}
            table = tabulate(self._members.assignment, activities)
            headline = f"{self._members.name(stalled[0])} has been waiting for {limit:g} s"
            self._members.log(logging.WARNING, headline + table)


def _any_device_of(handle: int) -> int:
    """A stand-in that waits for all of a handle's devices, so that each need not list the rest."""
    return -1 - handle


def deadlocked(waits_for: Mapping[int, Collection[int]]) -> set[int]:
    """The largest set of waiters in which all who could release any member are members too.

    `waits_for` maps each device that is certainly blocked to those that might yet release it.
    """
    waited_for_by: dict[int, list[int]] = {}
    for device, others in waits_for.items():
        for other in others:
            waited_for_by.setdefault(other, []).append(device)
    members = set(waits_for)
    moving = [device for device in waited_for_by if device not in members]
    while moving:
        released = members.intersection(waited_for_by.get(moving.pop(), ()))
        members -= released
        moving += released
    return members
