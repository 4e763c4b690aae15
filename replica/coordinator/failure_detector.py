"""Declares workers dead. This is the only place that does.

A worker is dead when its process exits or its connection closes, when another takes its device,
when it answers no heartbeat, when it does not obey a stop in time, or when its agent has gone. In
the last three cases it is killed first, so a worker that is declared dead never acts again.

The heartbeat is a round of probes. Their answers also serve `GetStatus` and the deadlock detector.
"""

from __future__ import annotations

import logging
from collections.abc import Callable

from compiler.errors import ReplicaLostError
from replica.coordinator.deadlock_detector import DeadlockDetector
from replica.coordinator.events import Kill
from replica.coordinator.hosts import HostPool
from replica.coordinator.membership import Membership, WorkerRecord
from replica.coordinator.restarts import WorkerStarter
from replica.coordinator.scheduler import Scheduler
from replica.protocol.messages import Activity, Failure, Heartbeat, ProbeWorker, Succeeded


class FailureDetector:
    """Tells the scheduler, the starter and then `on_death(device, failure)` of each death."""

    def __init__(
        self,
        members: Membership,
        scheduler: Scheduler,
        starter: WorkerStarter,
        hosts: HostPool,
        on_death: Callable[[int, Failure], None],
        now: float,
    ) -> None:
        self._members, self._scheduler, self._starter = members, scheduler, starter
        self._hosts, self._on_death = hosts, on_death
        self._deadlocks = DeadlockDetector(members, scheduler)
        self._request = 0  # of the current round
        self._probed_at = self._client_heartbeat_at = now
        self._unanswered: set[int] = set()
        self._next_status_requests: list[int] = []  # for the next round
        self._status_requests: list[int] = []  # for the current one

    @property
    def next_deadline(self) -> float:
        """When the next round of probes is due."""
        timing = self._members.timing
        if self._next_status_requests:
            return self._probed_at + timing.busy_probe_seconds / 2
        is_busy = self._scheduler.jobs or self._status_requests
        interval = timing.busy_probe_seconds if is_busy else timing.idle_probe_seconds
        return self._probed_at + interval

    def declare_dead(
        self, device: int, reason: str, now: float, level: int = logging.WARNING
    ) -> None:
        """Fails all that depends on a device's worker, if it has one."""
        if (worker := self._members.records[device].worker) is None:
            return
        name = self._members.name(device)
        text = f"{name} was lost: its worker (pid {worker.pid} on {worker.host}) {reason}"
        failure = Failure.of(ReplicaLostError(text))
        self._members.replace_record(device, WorkerRecord())
        self._members.log(level, text)
        if (handle := self._members.handle_of(device)) is not None:
            if (group := self._scheduler.groups[handle]).given_up:
                self._starter.await_again(group.devices, now)
            self._scheduler.on_worker_lost(handle, device, failure, now)
        self._on_death(device, failure)

    def on_exit(self, device: int, reason: str, now: float) -> None:
        """Replaces a worker that is gone, whether or not it had joined."""
        self.declare_dead(device, reason, now)
        self._hosts.note_exit(device, now)
        if not self._starter.restart(device, reason, now):
            self._scheduler.give_up(device, f"cannot be started: it {reason}", now)

    def on_offer_ended(self, name: str, reason: str, now: float) -> None:
        for device in self._hosts.remove(name, now):
            self._members.actions.append(Kill(device))
            if self._members.records[device].worker:
                self.on_exit(device, reason, now)

    def end_for_move(self, device: int, now: float) -> None:
        self._members.actions.append(Kill(device))
        self.declare_dead(device, "was ended, to be moved to another host", now, logging.DEBUG)

    def on_tick(self, now: float) -> None:
        timing = self._members.timing
        for device in self._scheduler.late_to_stop(now):
            self._kill(device, f"did not stop within {timing.stop_seconds:g} s", now)
        if now >= self.next_deadline:
            self._begin_round(now)
            for device in sorted(self._unanswered):
                if self._members.records[device].silent_seconds >= timing.heartbeat_seconds:
                    reason = f"answered no heartbeat for {timing.heartbeat_seconds:g} s"
                    self._kill(device, reason, now)

    def on_answer(self, device: int, answer: Succeeded, now: float) -> None:
        if answer.request == self._request and device in self._unanswered:
            self._unanswered.remove(device)
            if answer.results and isinstance(activity := answer.results[0], Activity):
                self._members.records[device].record_answer(activity, now)
            if not self._unanswered:
                self._end_round(now)

    def request_status(self, request: int) -> None:
        """Has the client's `GetStatus` answered at the end of the next round."""
        self._next_status_requests.append(request)

    def _kill(self, device: int, reason: str, now: float) -> None:
        self._members.actions.append(Kill(device))
        self.on_exit(device, reason, now)

    def _begin_round(self, now: float) -> None:
        if self._unanswered:
            self._end_round(now)
        # If this process was itself held up, as by Ctrl-Z, the workers are not to blame.
        elapsed = min(now - self._probed_at, 2 * self._members.timing.idle_probe_seconds)
        self._request, self._probed_at = self._members.new_request(), now
        self._unanswered = self._members.present()
        self._status_requests, self._next_status_requests = self._next_status_requests, []
        self._deadlocks.begin_round()
        for device in self._unanswered:
            self._members.records[device].begin_round(elapsed, now)
        self._members.send_to_workers(self._unanswered, ProbeWorker(self._request))
        if not self._unanswered:
            self._end_round(now)
        if now >= self._client_heartbeat_at + self._members.timing.client_heartbeat_seconds:
            self._client_heartbeat_at = now
            self._members.send_to_client(Heartbeat())

    def _end_round(self, now: float) -> None:
        for request in self._status_requests:
            self._members.answer(request, *(record.status for record in self._members.records))
        self._status_requests = []
        self._deadlocks.end_round(now)
