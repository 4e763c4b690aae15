"""The coordinator's logic: events in, actions out. It has no clock, socket or thread."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

from compiler.errors import InvalidArgumentError, ReplicaLostError
from replica.coordinator import events
from replica.coordinator.events import Action, Event
from replica.coordinator.failure_detector import FailureDetector
from replica.coordinator.hosts import HostPool, Locate, in_one_rack
from replica.coordinator.membership import IDLE, Membership, WorkerRecord
from replica.coordinator.restarts import WorkerStarter
from replica.coordinator.scheduler import CANCELLED, Scheduler
from replica.coordinator.settings import Timing
from replica.protocol import messages
from replica.protocol.messages import Failed, Failure, Load, Message, Succeeded, Unload, WorkerInfo


@dataclass
class _Relay:
    """A request of the client that was passed on to workers, and the devices yet to answer."""

    message: Load | messages.DeviceRequest
    awaited: set[int]


class Coordinator:
    """The state machine that orders a client's runs, and watches and replaces its workers.

    A driver calls `handle` with each event, and with a `Tick` whenever `next_deadline` has come.
    It either starts the first workers itself, or reports offers and is told which to use. It must
    do the actions in order, and keep the order of the messages to and from each peer; between
    peers, any delay or reordering is harmless.
    """

    def __init__(
        self,
        replicas: int,
        devices: int,
        timing: Timing | None = None,
        now: float = 0.0,
        locate: Locate = in_one_rack,
    ) -> None:
        self._own_timing = (timing or Timing()).for_cluster(devices)  # unless a client sets it
        self._members = Membership(replicas, devices, self._own_timing)
        self._programs: dict[int, Load] = {}  # by slot
        self._scheduler = Scheduler(self._members, self._programs)
        self._starter = WorkerStarter(self._members, now)
        self._hosts = HostPool(self._members, self._programs, locate)
        self._failure_detector = FailureDetector(
            self._members, self._scheduler, self._starter, self._hosts, self._end_relays, now
        )
        self._relays: dict[int, _Relay] = {}  # by the request that the workers know
        self._relayed = [dict[int, None]() for _ in range(devices)]  # those that each is to answer
        self._last_event_at, self._has_client = now, False
        self._log_level = messages.SetLogLevel(logging.WARNING)

    @property
    def next_deadline(self) -> float:
        parts = self._failure_detector, self._scheduler, self._starter, self._hosts
        return min(part.next_deadline for part in parts)

    @property
    def timing(self) -> Timing:
        return self._members.timing

    @property
    def hosts(self) -> list[str]:
        """The hosts that have a worker."""
        return sorted(self._members.by_host)

    def shortage(self) -> str:
        """Such as "has 1 of its 2 workers"; empty if every device has its worker."""
        devices, joined = len(self._members.records), sum(map(len, self._members.by_host.values()))
        if joined == devices:
            return ""
        if (offered := self._hosts.offered) >= devices or all(self._members.homes):
            return f"is starting its workers, and has {joined} of {devices}"
        obstacle = self._hosts.obstacle and f"; {self._hosts.obstacle}"
        return f"has {max(joined, offered)} of its {devices} workers{obstacle}"

    def device_name(self, device: int) -> str:
        return self._members.name(device)

    def handle(self, event: Event, now: float) -> list[Action]:
        self._discount_suspension(now)
        match event:
            case events.FromClient(message):
                self._has_client = True
                self._on_client_message(message, now)
            case events.FromWorker(device, message) if self._members.records[device].worker:
                self._on_worker_message(device, message, now)
            case events.Joined(device, worker):
                self._on_join(device, worker, now)
            case events.Exited(device, reason):
                self._failure_detector.on_exit(device, reason, now)
            case events.Busy(device, cpu_seconds):
                self._members.records[device].note_busy(cpu_seconds, now)
                self._starter.note_busy(device, now)
            case events.OfferMade(offer):
                self._hosts.add(offer, now)
            case events.OfferEnded(name, reason):
                self._failure_detector.on_offer_ended(name, reason, now)
            case events.ClientLeft():
                self._forget_client(now)
            case events.Tick():
                self._scheduler.fail_overdue(now)
                self._failure_detector.on_tick(now)
                for device, reason in self._starter.on_tick(now):
                    obstacle = self._hosts.obstacle and f", and {self._hosts.obstacle}"
                    self._scheduler.give_up(device, reason + obstacle, now)
        if not self._has_client and isinstance(event, events.Tick):
            self._spread(range(len(self._members.records)), "", now)
        for device in self._hosts.advance(now):
            self._starter.start_at_new_home(device, now)
        self._scheduler.advance()
        actions, self._members.actions = self._members.actions, []
        return actions

    def _discount_suspension(self, now: float) -> None:
        """Extends deadlines by time for which this process did not run. Ticks come every second."""
        gap, self._last_event_at = now - self._last_event_at, now
        if gap > 2 * self._members.timing.idle_probe_seconds:
            self._scheduler.postpone(gap)
            self._starter.postpone(gap)
            self._hosts.postpone(gap)

    def _spread(self, devices: range, hindrance: str, now: float) -> None:
        for device in self._hosts.spread(devices, hindrance):
            self._failure_detector.end_for_move(device, now)

    def _on_client_message(self, message: Message, now: float) -> None:
        handles, devices = range(len(self._scheduler.groups)), range(len(self._members.records))
        match message:
            case messages.SubmitRun() if self._is_well_formed(message):
                for launch in message.launches:
                    self._resume_waiting(launch.handle, now)
                self._scheduler.submit(message, now)
            case messages.Cancel(run, failure):
                if job := self._scheduler.jobs.get(run):
                    self._scheduler.fail(job, failure or CANCELLED, now)
            case messages.Resume(run):
                self._scheduler.resume(run)
            case messages.AwaitWorkers(request, handle, lists_all) if handle in handles:
                self._resume_waiting(handle, now)
                self._scheduler.answer_when_ready(request, handle, lists_all)
            case messages.Spread(request, handle, hindrance) if handle in handles:
                if (group := self._scheduler.groups[handle]).job or group.queue:
                    hindrance = "another run is using them"
                self._spread(group.devices, hindrance, now)
                self._members.answer(request)
            case messages.Reset(request, handle, kept) if handle in handles:
                self._resume_waiting(handle, now)
                self._scheduler.reset(handle, kept, now)
                self._scheduler.answer_when_ready(request, handle)
            case messages.GetStatus(request):
                self._failure_detector.request_status(request)
            case Load() if all(0 <= r < self._members.assignment.replicas for r in message.members):
                self._programs[message.slot] = message
                self._relay(message, self._holders(message))
            # A client that is closing lets go of programs that still run. They go when it has left.
            case Unload(slot) if not self._scheduler.is_running(slot):
                self._unload(slot)
            case messages.DeviceRequest(_, device) if device in devices:
                self._relay(message, self._members.present([device]))
            case messages.CallbackResult(device) if device in devices:
                self._members.send_to_workers([device], message)
            case messages.SetLogLevel():
                self._log_level = message
                self._members.send_to_workers(devices, message)
            case messages.SetTiming():
                given = {key: value for key, value in vars(message).items() if value and value > 0}
                self._set_timing(replace(self._own_timing, **given))
            case _ if hasattr(message, "request"):
                error = InvalidArgumentError(f"the coordinator cannot serve {message!r:.200}")
                self._members.refuse(message.request, Failure.of(error))

    def _set_timing(self, timing: Timing) -> None:
        self._members.timing = timing
        heartbeat = messages.SetTiming(timing.heartbeat_seconds)
        self._members.send_to_workers(self._members.present(), heartbeat)

    def _resume_waiting(self, handle: int, now: float) -> None:
        devices = self._scheduler.resume_waiting(handle)
        self._starter.await_again(devices, now)
        self._starter.retry_now(devices, now)

    def _is_well_formed(self, run: messages.SubmitRun) -> bool:
        handles = {launch.handle for launch in run.launches}
        return (
            0 < len(handles) == len(run.launches)
            and handles.issubset(range(len(self._scheduler.groups)))
            and run.request not in self._scheduler.jobs
        )

    def _relay(self, message: Load | messages.DeviceRequest, devices: set[int]) -> None:
        if devices:
            request = self._members.new_request()
            self._relays[request] = _Relay(message, devices)
            for device in devices:
                self._relayed[device][request] = None
            self._members.send_to_workers(devices, replace(message, request=request))
        elif isinstance(message, Load):
            self._members.answer(message.request)  # each gets it as it joins
        else:
            error = ReplicaLostError(f"{self._members.name(message.device)} has no worker")
            self._members.refuse(message.request, Failure.of(error))

    def _unload(self, slot: int) -> None:
        if program := self._programs.pop(slot, None):
            self._members.send_to_workers(self._holders(program), Unload(slot))

    def _holders(self, program: Load) -> set[int]:
        replicas, members = self._members.assignment.replicas, set(program.members)
        return {d for d in self._members.present() if not members or d % replicas in members}

    def _on_worker_message(self, device: int, message: Message, now: float) -> None:
        self._members.records[device].heard = True
        match message:
            case Succeeded(request) | Failed(request) if request in self._relays:
                self._relay_back(device, message)
            case Succeeded(request):
                if self._scheduler.is_preparation(device, request):
                    self._starter.note_ready(device)
                self._failure_detector.on_answer(device, message, now)
                self._scheduler.on_answer(device, message, now)
            case Failed(request, failure) if self._scheduler.is_preparation(device, request):
                self._scheduler.give_up(device, f"cannot get ready to run: {failure.text}", now)
            case Failed():
                self._scheduler.on_answer(device, message, now)
            case messages.Callback():
                self._members.send_to_client(replace(message, device=device))
            case messages.LogMessage(level, logger, text):
                self._members.log(level, f"{self._members.name(device)}: {text}", logger)

    def _relay_back(self, device: int, answer: Succeeded | Failed) -> None:
        relay = self._relays[answer.request]
        relay.awaited.discard(device)
        self._relayed[device].pop(answer.request, None)
        if isinstance(answer, Failed) and isinstance(relay.message, Load):
            self._unload(relay.message.slot)
        if isinstance(answer, Failed) or not relay.awaited:
            del self._relays[answer.request]
            for other in relay.awaited:
                del self._relayed[other][answer.request]
            self._members.send_to_client(replace(answer, request=relay.message.request))

    def _on_join(self, device: int, worker: WorkerInfo, now: float) -> None:
        members = self._members
        self._failure_detector.declare_dead(device, "was displaced by another", now)
        record = WorkerRecord(worker, activity=IDLE, answered=True, stuck_since=now)
        members.replace_record(device, record)
        self._scheduler.note_joined(device, self._starter.note_joined(device))
        if members.handle_of(device) is None:  # a spare is never prepared
            self._starter.note_ready(device)
        members.send_to_workers([device], self._log_level)
        members.send_to_workers([device], messages.SetTiming(members.timing.heartbeat_seconds))
        for program in self._programs.values():
            if program.runs_on(device % members.assignment.replicas):
                members.send_to_workers([device], replace(program, request=members.new_request()))
        members.log(logging.INFO, f"{members.name(device)} is pid {worker.pid} on {worker.host}")

    def _end_relays(self, device: int, failure: Failure) -> None:
        """Answers for a dead worker. A `Load` succeeds, as its replacement will get the program."""
        for request in list(self._relayed[device]):
            is_load = isinstance(self._relays[request].message, Load)
            self._relay_back(device, Succeeded(request) if is_load else Failed(request, failure))

    def _forget_client(self, now: float) -> None:
        self._has_client = False
        self._scheduler.forget_client(now)
        self._set_timing(self._own_timing)
        spares = [d for d in self._members.present() if self._members.handle_of(d) is None]
        for slot in self._programs:  # the others forget theirs once they have stopped
            self._members.send_to_workers(spares, Unload(slot))
        self._programs.clear()
