"""Starts runs in order on each device handle, and stops and recovers the handle after a failure.

    READY -> RUNNING -> READY
       any of them -> STOPPING -> STOPPED -> PREPARING -> READY

A run is answered only when no worker can touch its buffers any more, so the client may reuse them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

from compiler.errors import (
    DeadlineExceededError,
    DeadlockError,
    FailedPreconditionError,
    ReplicaLostError,
)
from replica.coordinator.channels import ChannelRouter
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
_RESET = Failure.of(FailedPreconditionError("the run was cancelled by reset_device()"))
_CLIENT_LEFT = Failure.of(FailedPreconditionError("the client has left"))
_KINDS_WITH_ACTIVITY = {DeadlineExceededError.__name__, DeadlockError.__name__}


class Scheduler:
    """The queues of runs. Its methods record events, and `advance` then does what is due."""

    def __init__(self, members: Membership, programs: dict[int, Load]) -> None:
        self._members, self._programs = members, programs
        handles = range(members.assignment.computations)
        self.replica_sets = [ReplicaSet(h, members.assignment.device_ordinals(h)) for h in handles]
        self.jobs: dict[int, Job] = {}  # by the client's request, oldest first
        self._ending: list[Job] = []  # failed, and waiting for their workers to stop
        self._deadlines = Deadlines()
        self._channels = ChannelRouter(members, programs)
        self._all_have_joined = False  # at some time, though not necessarily now

    @property
    def next_deadline(self) -> float:
        stops = (
            replica_set.stop_deadline
            for replica_set in self.replica_sets
            if replica_set.phase is Phase.STOPPING
        )
        return min((self._deadlines.earliest, *stops))

    def submit(self, run: SubmitRun, now: float) -> None:
        replica_sets = [self.replica_sets[launch.handle] for launch in run.launches]
        deadline = math.inf if run.timeout is None else now + run.timeout - run.elapsed
        job = self.jobs[run.request] = Job(run, replica_sets, deadline)
        self._deadlines.add(job)
        for replica_set in replica_sets:
            replica_set.queue[job] = None
        for replica_set, launch in zip(replica_sets, run.launches):
            if failure := replica_set.given_up or (
                launch.epoch != replica_set.epoch and replica_set.last_loss
            ):
                self.fail(job, failure, now)
        if not job.failure and (refusal := self._channels.take_ends(job)):
            self.fail(job, refusal, now)

    def answer_when_ready(self, request: int, handle: int) -> None:
        self.replica_sets[handle].ready_requests.append(request)

    def reset(self, handle: int, kept: tuple[QueueName, ...], now: float) -> None:
        replica_set = self.replica_sets[handle]
        replica_set.empty_queues, replica_set.kept = True, () if replica_set.forget_client else kept
        self._fail_all(replica_set, _RESET, now)

    def resume(self, run: int) -> None:
        for replica_set in self.replica_sets:
            replica_set.pauses.discard(run)

    def forget_client(self, now: float) -> None:
        for job in list(self.jobs.values()):
            job.run = replace(job.run, uses_queues=False)  # nobody would say `Resume`
            self.fail(job, _CLIENT_LEFT, now)
        for replica_set in self.replica_sets:
            replica_set.forget_client, replica_set.pauses = True, set()
            self.reset(replica_set.handle, (), now)

    def on_worker_lost(self, handle: int, device: int, failure: Failure, now: float) -> None:
        replica_set = self.replica_sets[handle]
        replica_set.epoch, replica_set.last_loss, replica_set.given_up = (
            replica_set.epoch + 1,
            failure,
            None,
        )
        replica_set.awaited.discard(device)
        self._members.send_to_client(WorkerLost(handle, replica_set.epoch, failure))
        if replica_set.job:
            replica_set.job.interrupted.setdefault(device, VACANT)
        self._fail_all(replica_set, failure, now)
        for job in self._channels.lose_sender(replica_set, self.jobs.values()):
            self.fail(job, failure, now)

    def give_up(self, device: int, reason: str, now: float) -> None:
        """Fails the calls that wait for a device's worker: all calls, until all have joined."""
        error = ReplicaLostError(f"the worker of {self._members.name(device)} {reason}")
        handle, failure = self._members.handle_of(device), Failure.of(error)
        for replica_set in self.replica_sets:
            if replica_set.handle == handle or not self._all_have_joined:
                replica_set.given_up = failure
                for job in list(replica_set.queue):
                    self.fail(job, failure, now)

    def resume_waiting(self, handle: int) -> Iterable[int]:
        """Undoes `give_up` for a new call, and gives the devices that this call waits for."""
        replica_set = self.replica_sets[handle]
        if not replica_set.given_up:
            return ()
        replica_set.given_up = None
        if replica_set.phase is Phase.PREPARING:
            replica_set.phase, replica_set.request = Phase.STOPPED, 0
        return replica_set.devices if self._all_have_joined else range(len(self._members.records))

    def postpone(self, seconds: float) -> None:
        for replica_set in self.replica_sets:
            replica_set.stop_deadline += seconds

    def is_running(self, slot: int) -> bool:
        jobs = (replica_set.job for replica_set in self.replica_sets if replica_set.job)
        return any(launch.slot == slot for job in jobs for launch in job.run.launches)

    def is_preparation(self, device: int, request: int) -> bool:
        handle = self._members.handle_of(device)
        replica_set = None if handle is None else self.replica_sets[handle]
        return (
            replica_set is not None
            and replica_set.phase is Phase.PREPARING
            and replica_set.request == request
        )

    def fail(self, job: Job, failure: Failure, now: float) -> None:
        """Stops or unqueues a job. The client is told of its first failure only."""
        if job.failure:
            return
        job.failure = failure
        self._deadlines.discard(job)
        self._ending.append(job)
        for replica_set in job.replica_sets:
            if replica_set.job is job:
                self._stop(replica_set, now)
            else:
                del replica_set.queue[job]
        if job.start_request:
            self._channels.discard_between(job)

    def on_answer(self, device: int, answer: Succeeded | Failed, now: float) -> None:
        handle = self._members.handle_of(device)
        if handle is None:
            return
        replica_set = self.replica_sets[handle]
        job = replica_set.job
        if answer.request == replica_set.request and isinstance(answer, Succeeded):
            replica_set.awaited.discard(device)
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
            error = DeadlineExceededError(f"the run did not {what} within {job.run.timeout:g} s")
            self.fail(job, Failure.of(error), now)

    def late_to_stop(self, now: float) -> list[int]:
        """The devices that have not obeyed a stop in time, and are not waiting for the CPU."""
        stopping = (
            replica_set for replica_set in self.replica_sets if replica_set.phase is Phase.STOPPING
        )
        return [
            d
            for replica_set in stopping
            if replica_set.stop_deadline <= now
            for d in self._late_devices(replica_set, now)
        ]

    def _late_devices(self, replica_set: ReplicaSet, now: float) -> list[int]:
        records = self._members.records
        late = sorted(
            d for d in replica_set.awaited if not records[d].is_starved(self._members.timing, now)
        )
        replica_set.stop_deadline = now + self._members.timing.busy_probe_seconds / 2
        if replica_set.job:
            replica_set.job.interrupted |= dict.fromkeys(late, SILENT)
        return late

    def advance(self) -> None:
        self._all_have_joined = self._all_have_joined or all(
            record.worker for record in self._members.records
        )
        for replica_set in self.replica_sets:
            self._end_if_finished(replica_set)
            self._recover(replica_set)
        for job in [job for job in self._ending if self._has_stopped(job)]:
            self._ending.remove(job)
            self._pause_after(job)
            self._end(job, Failed(job.run.request, self._final_failure(job)))
        for replica_set in self.replica_sets:
            self._answer_ready_requests(replica_set)
            if (first := replica_set.next_job) and all(
                t.next_job is first for t in first.replica_sets
            ):
                self._start(first)

    def programs_of(self, job: Job) -> Iterator[tuple[ReplicaSet, Load]]:
        return job.programs(self._programs)

    def _fail_all(self, replica_set: ReplicaSet, failure: Failure, now: float) -> None:
        for job in [*filter(None, [replica_set.job]), *replica_set.queue]:
            self.fail(job, failure, now)
        self._stop(replica_set, now)  # even with no job: the client may have launched one directly

    def _stop(self, replica_set: ReplicaSet, now: float) -> None:
        if replica_set.phase in (Phase.READY, Phase.RUNNING):
            self._begin_phase(replica_set, Phase.STOPPING)
            replica_set.stop_deadline = now + self._members.timing.stop_seconds
            for record in (self._members.records[device] for device in replica_set.devices):
                record.cpu_seconds_at_stop = record.cpu_seconds
            self._members.send_to_workers(replica_set.devices, StopRun(replica_set.request))
        elif replica_set.phase is Phase.PREPARING:
            replica_set.phase, replica_set.request = (
                Phase.STOPPED,
                0,
            )  # nothing runs, so just prepare again

    def _begin_phase(self, replica_set: ReplicaSet, phase: Phase) -> None:
        replica_set.phase, replica_set.request = phase, self._members.new_request()
        replica_set.awaited = self._members.present(replica_set.devices)

    def _end_if_finished(self, replica_set: ReplicaSet) -> None:
        job = replica_set.job
        if (
            job
            and not job.failure
            and len(job.finished) == len(job.replica_sets) * len(replica_set.devices)
        ):
            for member in job.replica_sets:
                member.phase = Phase.READY
            self._end(job, Succeeded(job.run.request, tuple(job.finished[d] for d in job.devices)))

    def _recover(self, replica_set: ReplicaSet) -> None:
        if replica_set.phase is Phase.PREPARING and not replica_set.awaited:
            replica_set.phase, replica_set.empty_channels = Phase.READY, set()
            replica_set.empty_queues = replica_set.forget_client = False
        # A channel may be emptied only when both its ends are at rest.
        partners = replica_set.job.replica_sets if replica_set.job else [replica_set]
        if replica_set.phase is Phase.STOPPING and not any(
            t.awaited for t in partners if t.phase is Phase.STOPPING
        ):
            replica_set.phase = Phase.STOPPED
        if (
            replica_set.phase is Phase.STOPPED
            and self._all_have_joined
            and self._has_all_workers(replica_set)
        ):
            self._prepare(replica_set)

    def _has_all_workers(self, replica_set: ReplicaSet) -> bool:
        return all(self._members.records[device].worker for device in replica_set.devices)

    def _prepare(self, replica_set: ReplicaSet) -> None:
        self._begin_phase(replica_set, Phase.PREPARING)
        replica_set.given_up = None
        update, channels = self._members.update(), tuple(sorted(replica_set.empty_channels))
        for device in replica_set.devices:
            emptying = (
                channels,
                replica_set.empty_queues,
                replica_set.forget_client,
                replica_set.kept,
            )
            self._members.send_to_workers(
                [device], Prepare(replica_set.request, device, update, *emptying)
            )

    def _has_stopped(self, job: Job) -> bool:
        if job.start_request:
            return all(
                replica_set.phase in (Phase.READY, Phase.STOPPED)
                for replica_set in job.replica_sets
            )
        return (
            not job.run.launches[0].already_started
            or job.replica_sets[0].phase is not Phase.STOPPING
        )

    def _pause_after(self, failed: Job) -> None:
        """Holds later runs back while the client looks for values that this one left in queues."""
        run = failed.run
        if run.uses_queues and (failed.start_request or run.launches[0].already_started):
            for replica_set in failed.replica_sets:
                replica_set.pauses.add(run.request)
            self._members.send_to_client(Paused(run.request))

    def _final_failure(self, job: Job) -> Failure:
        """The error for the client: a worker's own if there is one, with where each replica was."""
        assert job.failure
        failure = job.failure
        if job.worker_failures:
            device, failure = min(job.worker_failures.items())
            failure = replace(failure, text=f"{self._members.name(device)}: {failure.text}")
        if failure.kind not in _KINDS_WITH_ACTIVITY:
            return failure
        table = tabulate(self._members.assignment, job.interrupted)
        return replace(failure, text=failure.text + table)

    def _end(self, job: Job, answer: Message) -> None:
        del self.jobs[job.run.request]
        self._deadlines.discard(job)
        self._channels.release_ends(job)
        for replica_set in job.replica_sets:
            if replica_set.job is job:
                replica_set.job = None
        self._members.send_to_client(answer)

    def _answer_ready_requests(self, replica_set: ReplicaSet) -> None:
        while replica_set.ready_requests and (
            replica_set.given_up or replica_set.phase in (Phase.READY, Phase.RUNNING)
        ):
            request = replica_set.ready_requests.pop(0)
            if replica_set.given_up:
                self._members.refuse(request, replica_set.given_up)
            else:
                self._members.send_to_client(
                    Succeeded(request, (self._members.update(replica_set.epoch),))
                )

    def _start(self, job: Job) -> None:
        job.start_request = self._members.new_request()
        for replica_set in job.replica_sets:
            replica_set.phase, replica_set.job = Phase.RUNNING, job
            del replica_set.queue[job]
        self._channels.connect(job, self.replica_sets)
        for replica_set, launch in zip(job.replica_sets, job.run.launches):
            self._members.last_run = max(self._members.last_run, launch.number)
            self._members.send_to_workers(replica_set.devices, StartRun(job.start_request, launch))
