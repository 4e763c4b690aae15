"""Runs, in order, on device handles; and the way back to order after one goes wrong.

    READY -> RUNNING -> READY
       any of them -> STOPPING -> VACANT -> PREPARING -> READY

A run is answered only when no worker can touch its buffers any more, so the client may reuse them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from compiler.errors import DeadlineExceededError, DeadlockError, FailedPreconditionError
from replica.coordinator.channels import Channels
from replica.coordinator.diagnosis import tabulate
from replica.coordinator.jobs import Deadlines, Job, Phase, ReplicaSet
from replica.coordinator.membership import SILENT, VACANT, Membership
from replica.protocol.messages import (
    Activity,
    Failed,
    Failure,
    Load,
    Message,
    Paused,
    Prepare,
    QueueName,
    StartRun,
    StopRun,
    SubmitRun,
    Succeeded,
    WorkerLost,
)

CANCELLED = Failure.of(FailedPreconditionError("the run was cancelled"))
RESET = Failure.of(FailedPreconditionError("the run was cancelled by reset_device()"))
_CLIENT_LEFT = Failure.of(FailedPreconditionError("the client has left"))
_WANT_A_TABLE = {DeadlineExceededError.__name__, DeadlockError.__name__}


class Scheduler:
    """Its methods note what has happened; `advance` then does all that has become possible."""

    def __init__(self, members: Membership, programs: dict[int, Load]) -> None:
        self._members, self._programs = members, programs
        handles = range(members.assignment.computations)
        self.teams = [ReplicaSet(h, members.assignment.device_ordinals(h)) for h in handles]
        self.jobs: dict[int, Job] = {}  # by the client's request, oldest first
        self._ending: list[Job] = []  # failed, and waiting for their workers to stop
        self._deadlines = Deadlines()
        self._channels = Channels(members, programs)
        self._assembled = False  # every device has had a worker

    @property
    def next_deadline(self) -> float:
        stops = (team.stop_deadline for team in self.teams if team.phase is Phase.STOPPING)
        return min((self._deadlines.earliest, *stops))

    def submit(self, run: SubmitRun, now: float) -> None:
        teams = [self.teams[launch.handle] for launch in run.launches]
        deadline = math.inf if run.timeout is None else now + run.timeout - run.elapsed
        job = self.jobs[run.request] = Job(run, teams, deadline)
        self._deadlines.add(job)
        for team in teams:
            team.queue[job] = None
        for team, launch in zip(teams, run.launches):
            if failure := team.given_up or (launch.epoch != team.epoch and team.last_loss):
                self.fail(job, failure, now)
        if not job.failure and (refusal := self._channels.take_ends(job)):
            self.fail(job, refusal, now)

    def attach(self, request: int, handle: int) -> None:
        self.teams[handle].attaching.append(request)

    def reset(self, handle: int, kept: tuple[QueueName, ...], now: float) -> None:
        team = self.teams[handle]
        team.empty_queues, team.kept = True, () if team.forget_client else kept
        self._fail_all(team, RESET, now)

    def resume(self, run: int) -> None:
        for team in self.teams:
            team.pauses.discard(run)

    def forget_client(self, now: float) -> None:
        for job in list(self.jobs.values()):
            job.run = replace(job.run, uses_queues=False)  # nobody would say `Resume`
            self.fail(job, _CLIENT_LEFT, now)
        for team in self.teams:
            team.forget_client, team.pauses = True, set()
            self.reset(team.handle, (), now)

    def lose(self, handle: int, device: int, failure: Failure, now: float) -> None:
        team = self.teams[handle]
        team.epoch, team.last_loss, team.given_up = team.epoch + 1, failure, None
        team.awaited.discard(device)
        self._members.answer(WorkerLost(handle, team.epoch, failure))
        if team.job:
            team.job.interrupted.setdefault(device, VACANT)
        self._fail_all(team, failure, now)
        for job in self._channels.lose_sender(team, self.jobs.values()):
            self.fail(job, failure, now)

    def give_up(self, handle: int | None, failure: Failure, now: float) -> None:
        """Stops waiting for a worker. Nothing runs until all the first ones have come."""
        for team in self.teams:
            if team.handle == handle or not self._assembled:
                team.given_up = failure
                for job in list(team.queue):
                    self.fail(job, failure, now)

    def resume_waiting(self, handle: int) -> Iterable[int]:
        """Undoes `give_up` for a new call, and gives the devices that this call waits for."""
        team = self.teams[handle]
        if not team.given_up:
            return ()
        team.given_up = None
        if team.phase is Phase.PREPARING:
            team.phase, team.request = Phase.VACANT, 0
        return team.devices if self._assembled else range(len(self._members.seats))

    def postpone(self, seconds: float) -> None:
        for team in self.teams:
            team.stop_deadline += seconds

    def is_running(self, slot: int) -> bool:
        jobs = (team.job for team in self.teams if team.job)
        return any(launch.slot == slot for job in jobs for launch in job.run.launches)

    def is_preparation(self, device: int, request: int) -> bool:
        handle = self._members.handle_of(device)
        team = None if handle is None else self.teams[handle]
        return team is not None and team.phase is Phase.PREPARING and team.request == request

    def fail(self, job: Job, failure: Failure, now: float) -> None:
        """The first failure of a job is the one that the client hears of."""
        if job.failure:
            return
        job.failure = failure
        self._deadlines.discard(job)
        self._ending.append(job)
        for team in job.teams:
            if team.job is job:
                self._stop(team, now)
            else:
                del team.queue[job]
        if job.start_request:
            self._channels.discard_between(job)

    def hear(self, device: int, answer: Succeeded | Failed, now: float) -> None:
        handle = self._members.handle_of(device)
        if handle is None:
            return
        team = self.teams[handle]
        job = team.job
        if answer.request == team.request and isinstance(answer, Succeeded):
            team.awaited.discard(device)
            if job and answer.results and isinstance(activity := answer.results[0], Activity):
                job.interrupted.setdefault(device, activity)
        elif job and answer.request == job.start_request:
            if isinstance(answer, Succeeded):
                job.finished[device] = answer.results[0]
            elif job.worker_failures or not job.failure:
                job.worker_failures[device] = answer.failure
                self.fail(job, answer.failure, now)

    def expire(self, now: float) -> list[int]:
        """Fails the jobs whose time is up, and gives the devices that are late to stop."""
        for job in self._deadlines.overdue(now):
            what = "finish" if job.start_request else "start, behind earlier work,"
            error = DeadlineExceededError(f"the run did not {what} within {job.run.timeout:g} s")
            self.fail(job, Failure.of(error), now)
        stopping = (team for team in self.teams if team.phase is Phase.STOPPING)
        return [d for team in stopping if team.stop_deadline <= now for d in self._late(team, now)]

    def _late(self, team: ReplicaSet, now: float) -> list[int]:
        seats = self._members.seats
        late = sorted(d for d in team.awaited if not seats[d].is_starved(self._members.timing, now))
        team.stop_deadline = now + self._members.timing.busy_probe_seconds / 2
        if team.job:
            team.job.interrupted |= dict.fromkeys(late, SILENT)
        return late

    def advance(self) -> None:
        self._assembled = self._assembled or all(seat.worker for seat in self._members.seats)
        for team in self.teams:
            self._complete(team)
            self._recover(team)
        for job in [job for job in self._ending if self._has_stopped(job)]:
            self._ending.remove(job)
            self._pause_after(job)
            self._end(job, Failed(job.run.request, self._verdict(job)))
        for team in self.teams:
            self._answer_attaching(team)
            if (first := team.next_job) and all(t.next_job is first for t in first.teams):
                self._start(first)

    def programs_of(self, job: Job) -> Iterator[tuple[ReplicaSet, Load]]:
        return job.programs(self._programs)

    def _fail_all(self, team: ReplicaSet, failure: Failure, now: float) -> None:
        for job in [*filter(None, [team.job]), *team.queue]:
            self.fail(job, failure, now)
        self._stop(team, now)  # even with no job: the client may have started one by itself

    def _stop(self, team: ReplicaSet, now: float) -> None:
        if team.phase in (Phase.READY, Phase.RUNNING):
            self._ask(team, Phase.STOPPING)
            team.stop_deadline = now + self._members.timing.stop_seconds
            for seat in (self._members.seats[device] for device in team.devices):
                seat.cpu_seconds_at_stop = seat.cpu_seconds
            self._members.tell(team.devices, StopRun(team.request))
        elif team.phase is Phase.PREPARING:
            team.phase, team.request = Phase.VACANT, 0  # nothing runs, so just prepare again

    def _ask(self, team: ReplicaSet, phase: Phase) -> None:
        team.phase, team.request = phase, self._members.new_request()
        team.awaited = self._members.present(team.devices)

    def _complete(self, team: ReplicaSet) -> None:
        job = team.job
        if job and not job.failure and len(job.finished) == len(job.teams) * len(team.devices):
            for member in job.teams:
                member.phase = Phase.READY
            self._end(job, Succeeded(job.run.request, tuple(job.finished[d] for d in job.devices)))

    def _recover(self, team: ReplicaSet) -> None:
        if team.phase is Phase.PREPARING and not team.awaited:
            team.phase, team.empty_channels = Phase.READY, set()
            team.empty_queues = team.forget_client = False
        # A channel may be emptied only when both its ends are at rest.
        partners = team.job.teams if team.job else [team]
        if team.phase is Phase.STOPPING and not any(
            t.awaited for t in partners if t.phase is Phase.STOPPING
        ):
            team.phase = Phase.VACANT
        if team.phase is Phase.VACANT and self._assembled and self._is_complete(team):
            self._prepare(team)

    def _is_complete(self, team: ReplicaSet) -> bool:
        return all(self._members.seats[device].worker for device in team.devices)

    def _prepare(self, team: ReplicaSet) -> None:
        self._ask(team, Phase.PREPARING)
        team.given_up = None
        roster, channels = self._members.roster(), tuple(sorted(team.empty_channels))
        for device in team.devices:
            emptying = (channels, team.empty_queues, team.forget_client, team.kept)
            self._members.tell([device], Prepare(team.request, device, roster, *emptying))

    def _has_stopped(self, job: Job) -> bool:
        if job.start_request:
            return all(team.phase in (Phase.READY, Phase.VACANT) for team in job.teams)
        return not job.run.launches[0].already_started or job.teams[0].phase is not Phase.STOPPING

    def _pause_after(self, failed: Job) -> None:
        run = failed.run
        if run.uses_queues and (failed.start_request or run.launches[0].already_started):
            for team in failed.teams:
                team.pauses.add(run.request)
            self._members.answer(Paused(run.request))

    def _verdict(self, job: Job) -> Failure:
        assert job.failure
        failure = job.failure
        if job.worker_failures:
            device, failure = min(job.worker_failures.items())
            failure = replace(failure, text=f"{self._members.name(device)}: {failure.text}")
        if failure.kind not in _WANT_A_TABLE:
            return failure
        table = tabulate(self._members.assignment, job.interrupted)
        return replace(failure, text=failure.text + table)

    def _end(self, job: Job, answer: Message) -> None:
        del self.jobs[job.run.request]
        self._deadlines.discard(job)
        self._channels.release_ends(job)
        for team in job.teams:
            if team.job is job:
                team.job = None
        self._members.answer(answer)

    def _answer_attaching(self, team: ReplicaSet) -> None:
        while team.attaching and (team.given_up or team.phase in (Phase.READY, Phase.RUNNING)):
            request = team.attaching.pop(0)
            if team.given_up:
                self._members.refuse(request, team.given_up)
            else:
                self._members.answer(Succeeded(request, (self._members.roster(team.epoch),)))

    def _start(self, job: Job) -> None:
        job.start_request = self._members.new_request()
        for team in job.teams:
            team.phase, team.job = Phase.RUNNING, job
            del team.queue[job]
        self._channels.connect(job, self.teams)
        for team, launch in zip(job.teams, job.run.launches):
            self._members.last_run = max(self._members.last_run, launch.number)
            self._members.tell(team.devices, StartRun(job.start_request, launch))
