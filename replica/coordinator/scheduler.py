"""Starts runs in order on each device handle, and stops and recovers the handle after a failure.

    READY -> RUNNING -> READY
       any of them -> STOPPING -> STOPPED -> PREPARING -> READY

A run is answered only when no worker can touch its buffers any more, so the client may reuse them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

from compiler import errors
from replica.coordinator.jobs import ChannelRouter, Deadlines, DeviceGroup, Job, Phase
from replica.coordinator.membership import SILENT, VACANT, Membership, tabulate
from replica.protocol import messages
from replica.protocol.messages import Activity, Failed, Failure, Load, Message, QueueName, Succeeded
from replica.protocol.roster import Roster

CANCELLED = Failure.of(errors.FailedPreconditionError("the run was cancelled"))
_RESET = Failure.of(errors.FailedPreconditionError("the run was cancelled by reset_device()"))
_CLIENT_LEFT = Failure.of(errors.FailedPreconditionError("the client has left"))
_KINDS_WITH_ACTIVITY = {errors.DeadlineExceededError.__name__, errors.DeadlockError.__name__}


class Scheduler:
    """The queues of runs. Its methods record events, and `advance` then does what is due."""

    def __init__(self, members: Membership, programs: dict[int, Load]) -> None:
        self._members, self._programs = members, programs
        handles = range(members.assignment.computations)
        self.groups = [DeviceGroup(h, members.assignment.device_ordinals(h)) for h in handles]
        self.jobs: dict[int, Job] = {}  # by the client's request, oldest first
        self._changed: set[DeviceGroup] = set()  # the only ones that `advance` need look at
        self._next_stop_deadline = math.inf  # none is earlier
        self._paused: dict[int, list[DeviceGroup]] = {}  # by the failed run
        self._deadlines = Deadlines()
        self._channels = ChannelRouter(members)
        self._all_have_joined = False  # at some time, though not necessarily now
        self._awaits_the_start = True  # some call may be waiting for that

    @property
    def next_deadline(self) -> float:
        return min(self._deadlines.earliest, self._next_stop_deadline)

    def submit(self, run: messages.SubmitRun, now: float) -> None:
        groups = [self.groups[launch.handle] for launch in run.launches]
        deadline = math.inf if run.timeout is None else now + run.timeout - run.elapsed
        loads = [self._programs.get(launch.slot) for launch in run.launches]
        programs = [(group, load) for group, load in zip(groups, loads) if load]
        job = self.jobs[run.request] = Job(run, groups, programs, deadline)
        self._deadlines.add(job)
        self._changed.update(groups)
        for group in groups:
            group.queue[job] = None
        for group, launch in zip(groups, run.launches):
            if failure := group.given_up or (launch.epoch != group.epoch and group.last_loss):
                self.fail(job, failure, now)
        if not job.failure and (refusal := self._channels.take_ends(job)):
            self.fail(job, refusal, now)

    def answer_when_ready(self, request: int, handle: int, lists_all: bool = False) -> None:
        self._changed.add(group := self.groups[handle])
        devices = range(len(self._members.records)) if lists_all else group.devices
        group.ready_requests.append((request, devices))

    def note_joined(self, device: int, all_have_joined: bool) -> None:
        if all_have_joined and not self._all_have_joined:
            self._all_have_joined = True
            self._changed.update(self.groups)
        if (handle := self._members.handle_of(device)) is not None:
            self._changed.add(self.groups[handle])

    def reset(self, handle: int, kept: tuple[QueueName, ...], now: float) -> None:
        group = self.groups[handle]
        group.empty_queues, group.kept = True, () if group.forget_client else kept
        self._fail_all(group, _RESET, now)

    def resume(self, run: int) -> None:
        for group in self._paused.pop(run, ()):
            group.pauses.discard(run)
            self._changed.add(group)

    def forget_client(self, now: float) -> None:
        for job in list(self.jobs.values()):
            job.run = replace(job.run, uses_queues=False)  # nobody would say `Resume`
            self.fail(job, _CLIENT_LEFT, now)
        self._paused.clear()
        for group in self.groups:
            group.forget_client, group.pauses = True, set()
            self.reset(group.handle, (), now)

    def on_worker_lost(self, handle: int, device: int, failure: Failure, now: float) -> None:
        group = self.groups[handle]
        group.given_up = None
        group.awaited.discard(device)
        if not group.is_lost:
            group.epoch, group.last_loss, group.is_lost = group.epoch + 1, failure, True
            self._members.send_to_client(messages.WorkerLost(handle, group.epoch, failure))
        if group.job:
            group.job.interrupted.setdefault(device, VACANT)
        self._fail_all(group, failure, now)
        for job in self._channels.lose_sender(group, self.jobs.values()):
            self.fail(job, failure, now)

    def give_up(self, device: int, reason: str, now: float) -> None:
        """Fails the calls that wait for a device's worker: all calls, until all have joined."""
        error = errors.ReplicaLostError(f"the worker of {self._members.name(device)} {reason}")
        handle, failure = self._members.handle_of(device), Failure.of(error)
        if self._all_have_joined:
            groups = [] if handle is None else [self.groups[handle]]
        else:
            groups = self.groups if self._awaits_the_start else []
            self._awaits_the_start = False
        for group in groups:
            group.given_up = failure
            self._changed.add(group)
            for job in list(group.queue):
                self.fail(job, failure, now)

    def resume_waiting(self, handle: int) -> Iterable[int]:
        """Undoes `give_up` for a new call, and gives the devices that this call waits for."""
        group = self.groups[handle]
        if not group.given_up:
            return ()
        group.given_up, self._awaits_the_start = None, True
        self._changed.add(group)
        if group.phase is Phase.PREPARING:
            group.phase, group.request = Phase.STOPPED, 0
        return group.devices if self._all_have_joined else range(len(self._members.records))

    def postpone(self, seconds: float) -> None:
        for group in self.groups:
            group.stop_deadline += seconds

    def is_running(self, slot: int) -> bool:
        jobs = (group.job for group in self.groups if group.job)
        return any(launch.slot == slot for job in jobs for launch in job.run.launches)

    def is_preparation(self, device: int, request: int) -> bool:
        handle = self._members.handle_of(device)
        group = None if handle is None else self.groups[handle]
        return group is not None and group.phase is Phase.PREPARING and group.request == request

    def fail(self, job: Job, failure: Failure, now: float) -> None:
        """Stops or unqueues a job. The client is told of its first failure only."""
        if job.failure:
            return
        job.failure = failure
        self._deadlines.discard(job)
        job.groups[0].ending.append(job)
        self._changed.update(job.groups)
        for group in job.groups:
            if group.job is job:
                self._stop(group, now)
            else:
                del group.queue[job]
        if job.start_request:
            self._channels.discard_between(job)

    def on_answer(self, device: int, answer: Succeeded | Failed, now: float) -> None:
        if (handle := self._members.handle_of(device)) is None:
            return
        self._changed.add(group := self.groups[handle])
        job = group.job
        if answer.request == group.request and isinstance(answer, Succeeded):
            group.awaited.discard(device)
            if job and answer.results and isinstance(activity := answer.results[0], Activity):
                job.interrupted.setdefault(device, activity)
        elif job and answer.request == job.start_request:
            if isinstance(answer, Succeeded):
                job.finished[device] = answer.results[0]
            elif job.worker_failures or not job.failure:
                job.worker_failures[device] = answer.failure
                self.fail(job, answer.failure, now)

    def fail_overdue(self, now: float) -> None:
        for job in self._deadlines.overdue(now):
            what = "finish" if job.start_request else "start, behind earlier work,"
            text = f"the run did not {what} within {job.run.timeout:g} s"
            self.fail(job, Failure.of(errors.DeadlineExceededError(text)), now)

    def late_to_stop(self, now: float) -> list[int]:
        """The devices that have not obeyed a stop in time, and are not waiting for the CPU."""
        records, timing, late = self._members.records, self._members.timing, []
        for group in self.groups:
            if group.phase is Phase.STOPPING and group.stop_deadline <= now:
                silent = sorted(d for d in group.awaited if not records[d].is_starved(timing, now))
                group.stop_deadline = now + timing.busy_probe_seconds / 2
                if group.job:
                    group.job.interrupted |= dict.fromkeys(silent, SILENT)
                late += silent
        stops = (group.stop_deadline for group in self.groups if group.phase is Phase.STOPPING)
        self._next_stop_deadline = min(stops, default=math.inf)
        return late

    def advance(self) -> None:
        changed, self._changed = self._changed, set()
        changed.update(*(group.job.groups for group in changed if group.job))
        groups = sorted(changed, key=lambda group: group.handle)
        for group in groups:
            self._end_if_finished(group)
            self._recover(group)
        for group in groups:
            stopped = dict.fromkeys(filter(self._has_stopped, group.ending))
            group.ending = [job for job in group.ending if job not in stopped]
            for job in stopped:
                self._pause_after(job)
                self._end(job, Failed(job.run.request, self._final_failure(job)))
        for group in groups:
            self._answer_ready_requests(group)
            if (first := group.next_job) and all(g.next_job is first for g in first.groups):
                self._start(first)

    def _fail_all(self, group: DeviceGroup, failure: Failure, now: float) -> None:
        for job in [*filter(None, [group.job]), *group.queue]:
            self.fail(job, failure, now)
        self._stop(group, now)  # even with no job: the client may have launched one directly

    def _stop(self, group: DeviceGroup, now: float) -> None:
        self._changed.add(group)
        if group.phase in (Phase.READY, Phase.RUNNING):
            self._begin_phase(group, Phase.STOPPING)
            group.stop_deadline = now + self._members.timing.stop_seconds
            self._next_stop_deadline = min(self._next_stop_deadline, group.stop_deadline)
            for record in (self._members.records[device] for device in group.devices):
                record.cpu_seconds_at_stop = record.cpu_seconds
            self._members.send_to_workers(group.devices, messages.StopRun(group.request))
        elif group.phase is Phase.PREPARING:
            group.phase, group.request = Phase.STOPPED, 0  # nothing runs, so just prepare again

    def _begin_phase(self, group: DeviceGroup, phase: Phase) -> None:
        group.phase, group.request = phase, self._members.new_request()
        group.awaited = self._members.present(group.devices)

    def _end_if_finished(self, group: DeviceGroup) -> None:
        job = group.job
        if job and not job.failure and len(job.finished) == len(job.devices):
            for member in job.groups:
                member.phase = Phase.READY
            self._end(job, Succeeded(job.run.request, tuple(job.finished[d] for d in job.devices)))

    def _recover(self, group: DeviceGroup) -> None:
        if group.phase is Phase.PREPARING and not group.awaited:
            group.phase, group.empty_channels = Phase.READY, set()
            group.empty_queues = group.forget_client = group.is_lost = False
        # A channel may be emptied only when both its ends are at rest.
        partners = group.job.groups if group.job else [group]
        stopping = (partner for partner in partners if partner.phase is Phase.STOPPING)
        if group.phase is Phase.STOPPING and not any(partner.awaited for partner in stopping):
            group.phase = Phase.STOPPED
        has_all_workers = self._all_have_joined and not self._members.vacancies[group.handle]
        if group.phase is Phase.STOPPED and has_all_workers:
            self._prepare(group)

    def _prepare(self, group: DeviceGroup) -> None:
        self._begin_phase(group, Phase.PREPARING)
        group.given_up = None
        members = self._members
        workers = [worker for device in group.devices if (worker := members.records[device].worker)]
        roster, channels = Roster.of(workers).to_bytes(), tuple(sorted(group.empty_channels))
        emptying = (channels, group.empty_queues, group.forget_client, group.kept)
        for device, worker in zip(group.devices, workers):
            neighbours = members.neighbours(worker.host)
            prepare = messages.Prepare(group.request, device, roster, neighbours, *emptying)
            members.send_to_workers([device], prepare)

    def _has_stopped(self, job: Job) -> bool:
        if job.start_request:
            return all(group.phase in (Phase.READY, Phase.STOPPED) for group in job.groups)
        return not job.is_promoted or job.groups[0].phase is not Phase.STOPPING

    def _pause_after(self, failed: Job) -> None:
        """Holds later runs back while the client looks for values that this one left in queues."""
        run = failed.run
        if run.uses_queues and (failed.start_request or failed.is_promoted):
            self._paused[run.request] = failed.groups
            for group in failed.groups:
                group.pauses.add(run.request)
            self._members.send_to_client(messages.Paused(run.request))

    def _final_failure(self, job: Job) -> Failure:
        """The error for the client: a worker's own if there is one, with where each replica was."""
        assert job.failure
        failure = job.failure
        if job.worker_failures:
            device, failure = min(job.worker_failures.items())
            failure = replace(failure, text=f"{self._members.name(device)}: {failure.text}")
        if failure.kind not in _KINDS_WITH_ACTIVITY:
            return failure
        stopped = {d: job.interrupted[d] for d in job.devices if d in job.interrupted}
        table = tabulate(self._members.assignment, stopped)
        return replace(failure, text=failure.text + table)

    def _end(self, job: Job, answer: Message) -> None:
        del self.jobs[job.run.request]
        self._deadlines.discard(job)
        self._channels.release_ends(job)
        for group in job.groups:
            if group.job is job:
                group.job = None
        self._members.send_to_client(answer)

    def _answer_ready_requests(self, group: DeviceGroup) -> None:
        is_ready = group.phase in (Phase.READY, Phase.RUNNING)
        while group.ready_requests and (group.given_up or is_ready):
            request, devices = group.ready_requests.pop(0)
            if group.given_up:
                self._members.refuse(request, group.given_up)
            else:
                self._members.answer(request, self._members.update(devices, group.epoch))

    def _start(self, job: Job) -> None:
        job.start_request = self._members.new_request()
        for group in job.groups:
            group.phase, group.job = Phase.RUNNING, job
            del group.queue[job]
        self._channels.connect(job, self.groups)
        for group, launch in zip(job.groups, job.run.launches):
            self._members.last_run = max(self._members.last_run, launch.number)
            start = messages.StartRun(job.start_request, launch)
            self._members.send_to_workers(job.devices_in(group), start)
