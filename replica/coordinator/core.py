"""The coordinator's logic: events in, actions out. It has no clock, socket or thread."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

from compiler.errors import InvalidArgumentError, ReplicaLostError
from replica.coordinator import events
from replica.coordinator.events import Action, Event, Kill, Log
from replica.coordinator.failure_detector import FailureDetector
from replica.coordinator.membership import IDLE, Membership, WorkerSlot
from replica.coordinator.restarts import WorkerStarter
from replica.coordinator.scheduler import CANCELLED, Scheduler
from replica.coordinator.timing import Timing
from replica.protocol import messages
from replica.protocol.messages import Failed, Failure, Load, Message, Succeeded, Unload, WorkerInfo


@dataclass
class _Relay:
    """A request of the client that some workers must answer."""

    message: Load | messages.DeviceRequest
    awaited: set[int]


class Coordinator:
    """Call `handle` with each event, and with a `Tick` whenever `next_deadline` has come.

    The driver starts the first workers itself. It must do the actions in order, and keep the order
    of the messages to and from each peer; between peers, any delay or reordering is harmless.
    """

    def __init__(
        self, replicas: int, devices: int, timing: Timing | None = None, now: float = 0.0
    ) -> None:
        self._own_timing = (timing or Timing()).for_cluster(devices)  # unless a client sets it
        self._members = Membership(replicas, devices, self._own_timing)
        self._programs: dict[int, Load] = {}  # by slot
        self._schedule = Scheduler(self._members, self._programs)
        self._watch = FailureDetector(self._members, self._schedule, now)
        self._starts = WorkerStarter(self._members, now)
        self._relays: dict[int, _Relay] = {}  # by the request that the workers know
        self._last_event_at = now
        self._log_level = messages.SetLogLevel(logging.WARNING)

    @property
    def next_deadline(self) -> float:
        return min(part.next_deadline for part in (self._watch, self._schedule, self._starts))

    def device_name(self, device: int) -> str:
        return self._members.name(device)

    def handle(self, event: Event, now: float) -> list[Action]:
        self._discount_suspension(now)
        match event:
            case events.FromClient(message):
                self._serve(message, now)
            case events.FromWorker(device, message) if self._members.seats[device].worker:
                self._hear(device, message, now)
            case events.Joined(device, worker):
                self._seat(device, worker, now)
            case events.Exited(device, reason):
                self._vacate(device, reason, now)
            case events.Busy(device, cpu_seconds):
                self._members.seats[device].note_busy(cpu_seconds, now)
                self._starts.note_busy(device, now)
            case events.ClientLeft():
                self._forget_client(now)
            case events.Tick():
                self._expire(now)
        self._schedule.advance()
        actions, self._members.actions = self._members.actions, []
        return actions

    def _discount_suspension(self, now: float) -> None:
        """Ticks come every second, so a longer gap is time for which this process did not run."""
        gap, self._last_event_at = now - self._last_event_at, now
        if gap > 2 * self._members.timing.idle_probe_seconds:
            self._schedule.postpone(gap)
            self._starts.postpone(gap)

    def _serve(self, message: Message, now: float) -> None:
        handles, devices = range(len(self._schedule.teams)), range(len(self._members.seats))
        match message:
            case messages.SubmitRun() if self._is_well_formed(message):
                for launch in message.launches:
                    self._resume_waiting(launch.handle, now)
                self._schedule.submit(message, now)
            case messages.Cancel(run, failure):
                if job := self._schedule.jobs.get(run):
                    self._schedule.fail(job, failure or CANCELLED, now)
            case messages.Resume(run):
                self._schedule.resume(run)
            case messages.AwaitWorkers(request, handle) if handle in handles:
                self._resume_waiting(handle, now)
                self._schedule.attach(request, handle)
            case messages.Reset(request, handle, kept) if handle in handles:
                self._resume_waiting(handle, now)
                self._schedule.reset(handle, kept, now)
                self._schedule.attach(request, handle)
            case messages.GetStatus(request):
                self._watch.survey(request)
            case Load():
                self._programs[message.slot] = message
                self._relay(message, self._members.present())
            # A client that is closing lets go of programs that still run. They go when it has left.
            case Unload(slot) if not self._schedule.is_running(slot):
                self._unload(slot)
            case messages.DeviceRequest(_, device) if device in devices:
                self._relay(message, self._members.present([device]))
            case messages.CallbackResult(device) if device in devices:
                self._members.tell([device], message)
            case messages.SetLogLevel():
                self._log_level = message
                self._members.tell(devices, message)
            case messages.SetTiming():
                given = {
                    name: value for name, value in vars(message).items() if value and value > 0
                }
                self._set_timing(replace(self._own_timing, **given))
            case _ if hasattr(message, "request"):
                error = InvalidArgumentError(f"the coordinator cannot serve {message!r:.200}")
                self._members.refuse(message.request, Failure.of(error))

    def _set_timing(self, timing: Timing) -> None:
        self._members.timing = timing
        self._members.tell(self._members.present(), messages.SetTiming(timing.heartbeat_seconds))

    def _resume_waiting(self, handle: int, now: float) -> None:
        devices = self._schedule.resume_waiting(handle)
        self._starts.await_again(devices, now)
        self._starts.retry_now(devices, now)

    def _is_well_formed(self, run: messages.SubmitRun) -> bool:
        handles = {launch.handle for launch in run.launches}
        return (
            0 < len(handles) == len(run.launches)
            and handles.issubset(range(len(self._schedule.teams)))
            and run.request not in self._schedule.jobs
        )

    def _relay(self, message: Load | messages.DeviceRequest, devices: set[int]) -> None:
        if devices:
            request = self._members.new_request()
            self._relays[request] = _Relay(message, devices)
            self._members.tell(devices, replace(message, request=request))
        elif isinstance(message, Load):
            self._members.answer(Succeeded(message.request))  # each gets it as it joins
        else:
            error = ReplicaLostError(f"{self._members.name(message.device)} has no worker")
            self._members.refuse(message.request, Failure.of(error))

    def _unload(self, slot: int) -> None:
        if self._programs.pop(slot, None):
            self._members.tell(self._members.present(), Unload(slot))

    def _hear(self, device: int, message: Message, now: float) -> None:
        self._members.seats[device].heard = True
        match message:
            case Succeeded(request) | Failed(request) if request in self._relays:
                self._relay_back(device, message)
            case Succeeded(request):
                if self._schedule.is_preparation(device, request):
                    self._starts.note_ready(device)
                self._watch.hear(device, message, now)
                self._schedule.hear(device, message, now)
            case Failed(request, failure):
                if self._schedule.is_preparation(device, request):
                    self._give_up(device, f"cannot get ready to run: {failure.text}", now)
                else:
                    self._schedule.hear(device, message, now)
            case messages.Callback():
                self._members.answer(replace(message, device=device))
            case messages.LogMessage(level, logger, text):
                self._members.actions.append(
                    Log(level, f"{self._members.name(device)}: {text}", logger)
                )

    def _relay_back(self, device: int, answer: Succeeded | Failed) -> None:
        relay = self._relays[answer.request]
        relay.awaited.discard(device)
        if isinstance(answer, Failed) and isinstance(relay.message, Load):
            self._unload(relay.message.slot)
        if isinstance(answer, Failed) or not relay.awaited:
            del self._relays[answer.request]
            self._members.answer(replace(answer, request=relay.message.request))

    def _seat(self, device: int, worker: WorkerInfo, now: float) -> None:
        if self._members.seats[device].worker:
            self._lose(device, "was displaced by another", now)
        self._members.seats[device] = WorkerSlot(
            worker, activity=IDLE, answered=True, stuck_since=now
        )
        self._starts.note_joined(device)
        if self._members.handle_of(device) is None:  # a spare is never prepared
            self._starts.note_ready(device)
        self._members.tell([device], self._log_level)
        self._members.tell([device], messages.SetTiming(self._members.timing.heartbeat_seconds))
        for program in self._programs.values():
            self._members.tell([device], replace(program, request=self._members.new_request()))
        text = f"{self._members.name(device)} is pid {worker.pid} on {worker.host}"
        self._members.actions.append(Log(logging.INFO, text))

    def _vacate(self, device: int, reason: str, now: float) -> None:
        if self._members.seats[device].worker:
            self._lose(device, reason, now)
        if not self._starts.restart(device, reason, now):
            self._give_up(device, f"cannot be started: it {reason}", now)

    def _kill(self, device: int, reason: str, now: float) -> None:
        self._members.actions.append(Kill(device))
        self._vacate(device, reason, now)

    def _lose(self, device: int, reason: str, now: float) -> None:
        worker = self._members.seats[device].worker
        assert worker
        text = (
            f"{self._members.name(device)} was lost: "
            f"its worker (pid {worker.pid} on {worker.host}) {reason}"
        )
        failure = Failure.of(ReplicaLostError(text))
        self._members.seats[device] = WorkerSlot()
        self._members.actions.append(Log(logging.WARNING, text))
        if (handle := self._members.handle_of(device)) is not None:
            self._starts.await_again(self._members.assignment.device_ordinals(handle), now)
            self._schedule.lose(handle, device, failure, now)
        for request, relay in list(self._relays.items()):
            if device in relay.awaited:
                is_load = isinstance(relay.message, Load)  # its successor will get the program
                self._relay_back(
                    device, Succeeded(request) if is_load else Failed(request, failure)
                )

    def _give_up(self, device: int, reason: str, now: float) -> None:
        error = ReplicaLostError(f"the worker of {self._members.name(device)} {reason}")
        self._schedule.give_up(self._members.handle_of(device), Failure.of(error), now)

    def _expire(self, now: float) -> None:
        timing = self._members.timing
        for device in self._schedule.expire(now):
            self._kill(device, f"did not stop within {timing.stop_seconds:g} s", now)
        for device in self._watch.expire(now):
            self._kill(device, f"answered no heartbeat for {timing.heartbeat_seconds:g} s", now)
        for device, reason in self._starts.expire(now):
            self._give_up(device, reason, now)

    def _forget_client(self, now: float) -> None:
        self._schedule.forget_client(now)
        self._set_timing(self._own_timing)
        spares = [d for d in self._members.present() if self._members.handle_of(d) is None]
        for slot in self._programs:  # the others forget theirs once they have stopped
            self._members.tell(spares, Unload(slot))
        self._programs.clear()
