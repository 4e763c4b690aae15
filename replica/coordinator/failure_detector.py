"""Probes the workers in rounds, and finds the silent, the stalled and the deadlocked."""

from __future__ import annotations

import logging
import math

from compiler.errors import DeadlockError
from replica.coordinator.diagnosis import deadlocked, tabulate
from replica.coordinator.events import Log
from replica.coordinator.jobs import Job
from replica.coordinator.membership import Membership
from replica.coordinator.scheduler import Scheduler
from replica.protocol.messages import Activity, Failure, Heartbeat, ProbeWorker, Succeeded, Wait

DEADLOCK = Failure.of(DeadlockError("deadlock: these replicas wait for what can never come"))

# Over the first interval between probes all waiters are known to be in place together. Over the
# second, each has looked again since then, and still found nothing.
_PROBES_FOR_PROOF = 2


class FailureDetector:
    def __init__(self, members: Membership, schedule: Scheduler, now: float) -> None:
        self._members, self._schedule = members, schedule
        self._request = 0  # of the present round
        self._sent = self._pulsed = now
        self._unanswered: set[int] = set()
        self._surveys: list[int] = []  # for the next round
        self._surveys_under_way: list[int] = []
        # The running jobs and their finished devices, as the last round and this one began.
        self._finished_before: dict[Job, set[int]] = {}
        self._finished: dict[Job, set[int]] = {}

    @property
    def next_deadline(self) -> float:
        if self._surveys:
            return self._sent + self._members.timing.busy_probe_seconds / 2
        if self._schedule.jobs or self._surveys_under_way:
            return self._sent + self._members.timing.busy_probe_seconds
        return self._sent + self._members.timing.idle_probe_seconds

    def survey(self, request: int) -> None:
        self._surveys.append(request)

    def hear(self, device: int, answer: Succeeded, now: float) -> None:
        if answer.request == self._request and device in self._unanswered:
            self._unanswered.remove(device)
            if answer.results and isinstance(activity := answer.results[0], Activity):
                self._members.seats[device].record(activity, now)
            if not self._unanswered:
                self._conclude(now)

    def expire(self, now: float) -> list[int]:
        """Begins the next round if it is due, and gives the devices silent for too long."""
        if now < self.next_deadline:
            return []
        if self._unanswered:
            self._conclude(now)
        # If this process was itself held up, as by Ctrl-Z, the workers are not to blame.
        elapsed = min(now - self._sent, 2 * self._members.timing.idle_probe_seconds)
        self._request, self._sent = self._members.new_request(), now
        self._unanswered = self._members.present()
        self._surveys_under_way, self._surveys = self._surveys, []
        self._finished_before = self._finished
        self._finished = {job: set(job.finished) for job in self._running_jobs()}
        for device in self._unanswered:
            seat = self._members.seats[device]
            seat.silent_seconds = 0.0 if seat.heard else seat.silent_seconds + elapsed
            if not seat.answered:
                seat.forget_wait(now)
            seat.heard = seat.answered = False
        self._members.tell(self._unanswered, ProbeWorker(self._request))
        if not self._unanswered:
            self._conclude(now)
        if now >= self._pulsed + self._members.timing.pulse_seconds:
            self._pulsed = now
            self._members.answer(Heartbeat())
        limit = self._members.timing.heartbeat_seconds
        return sorted(d for d in self._unanswered if self._members.seats[d].silent_seconds >= limit)

    def _running_jobs(self) -> list[Job]:
        jobs = (team.job for team in self._schedule.teams)
        return list(dict.fromkeys(job for job in jobs if job and not job.failure))

    def _conclude(self, now: float) -> None:
        activities = tuple(seat.known_activity for seat in self._members.seats)
        for request in self._surveys_under_way:
            self._members.answer(Succeeded(request, activities))
        self._surveys_under_way = []
        # What the probes say may be about the run before, if this one is newer than they are.
        jobs = [job for job in self._running_jobs() if job in self._finished_before]
        waits_for = {
            device: others
            for job in jobs
            for device in job.devices
            if (others := self._possible_releasers(job, device, now)) is not None
        }
        doomed = deadlocked(waits_for)
        for job in jobs:
            if doomed.intersection(job.devices):
                self._schedule.fail(job, DEADLOCK, now)
            else:
                self._warn_of_stall(job, now)

    def _possible_releasers(self, job: Job, device: int, now: float) -> set[int] | None:
        """Who might end a device's wait. None if it may not be waiting, or the client might."""
        seat = self._members.seats[device]
        if (
            device in job.finished
            or self._seconds_stuck(device, now) < self._members.timing.settle_seconds
        ):
            return None
        activity, replicas = seat.activity, self._members.assignment.replicas
        replica = device % replicas
        if activity.wait is Wait.COLLECTIVE:
            peers = range(replicas) if activity.peer is None else [activity.peer]
            others = {device - replica + peer for peer in peers}
        else:
            others = {first + replica for first in self._other_ends(activity)}
        # One that has finished its part can do nothing more until the whole job ends. But its last
        # act may have been to release this device, which must therefore have looked again since.
        return others - self._finished_before[job] if others else None

    def _other_ends(self, activity: Activity) -> list[int]:
        """The first device of each team that runs, or is to run, the other end of a channel."""
        if activity.wait not in (Wait.SEND, Wait.RECEIVE):
            return []
        return [
            team.devices[0]
            for job in self._schedule.jobs.values()
            for team, program in self._schedule.programs_of(job)
            if activity.channel
            in (program.receives if activity.wait is Wait.SEND else program.sends)
        ]

    def _seconds_stuck(self, device: int, now: float) -> float:
        seat = self._members.seats[device]
        certain = seat.answered and seat.stuck_probes >= _PROBES_FOR_PROOF
        return now - seat.stuck_since if certain else -math.inf

    def _warn_of_stall(self, job: Job, now: float) -> None:
        seats, limit = self._members.seats, self._members.timing.stall_seconds
        stalled = [device for device in job.devices if self._seconds_stuck(device, now) >= limit]
        if stalled and not any(seats[device].warned for device in stalled):
            for device in stalled:
                seats[device].warned = True
            activities = {device: seats[device].known_activity for device in job.devices}
            table = tabulate(self._members.assignment, activities)
            headline = f"{self._members.name(stalled[0])} has been waiting for {limit:g} s"
            self._members.actions.append(Log(logging.WARNING, headline + table))
