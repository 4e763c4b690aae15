"""Which worker holds each device, what its heartbeats say, and how to put that into words."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from placer.assignment import DeviceAssignment
from replica.coordinator.events import Action, Log, ToClient, ToWorker
from replica.coordinator.settings import Timing
from replica.protocol import messages
from replica.protocol.messages import Activity, DeviceState, Failure, Message, Wait, WorkerInfo
from replica.protocol.roster import encode_neighbours

VACANT = Activity(DeviceState.VACANT)
SILENT = Activity(DeviceState.SILENT)
IDLE = Activity(DeviceState.IDLE)


@dataclass
class WorkerRecord:
    """What the coordinator knows of one device's worker. It is replaced along with the worker."""

    worker: WorkerInfo | None = None
    heard: bool = True  # it has shown any sign of life since the last probe went out
    silent_seconds: float = 0.0
    answered: bool = False  # it has answered the last probe
    activity: Activity = VACANT
    stuck_probes: int = 0  # in a row, each answered before the next went out
    stuck_since: float = 0.0
    warned: bool = False  # the user has been warned of the current wait
    busy_at: float = -math.inf
    cpu_seconds: float = 0.0
    cpu_seconds_at_stop: float = 0.0

    def note_busy(self, cpu_seconds: float, now: float) -> None:
        self.heard, self.busy_at, self.cpu_seconds = True, now, cpu_seconds

    def is_starved(self, timing: Timing, now: float) -> bool:
        """Whether a crowded machine has yet to give it a fair chance to obey its last stop."""
        has_had = self.cpu_seconds - self.cpu_seconds_at_stop
        return now - self.busy_at < timing.busy_probe_seconds and has_had < timing.stop_cpu_seconds

    def begin_round(self, elapsed: float, now: float) -> None:
        """Accounts for the `elapsed` seconds since the last probe, as the next goes out."""
        self.silent_seconds = 0.0 if self.heard else self.silent_seconds + elapsed
        if not self.answered:
            self._forget_wait(now)
        self.heard = self.answered = False

    def record_answer(self, activity: Activity, now: float) -> None:
        self.answered, self.activity = True, activity
        if activity.stuck:
            self.stuck_probes += 1
        else:
            self._forget_wait(now)

    def _forget_wait(self, now: float) -> None:
        self.stuck_probes, self.stuck_since, self.warned = 0, now, False

    @property
    def known_activity(self) -> Activity:
        return SILENT if self.worker and not self.answered else self.activity

    @property
    def status(self) -> Activity:
        return replace(self.known_activity, host=self.worker.host) if self.worker else VACANT


class Membership:
    """Every device's worker, and the outbox of actions that the current event has caused."""

    def __init__(self, replicas: int, devices: int, timing: Timing) -> None:
        self.timing = timing
        self.assignment = DeviceAssignment(replicas, devices // replicas)
        self.records = [WorkerRecord() for _ in range(devices)]
        self.homes = [""] * devices  # the name of the offer that each device has been given
        self.vacancies = [replicas] * self.assignment.computations  # of each device handle
        self.by_host: dict[str, dict[int, WorkerInfo]] = {}  # the workers, by device
        self._neighbours: dict[str, bytes] = {}  # the same, encoded
        self.last_run = 0
        self.actions: list[Action] = []
        self._requests = itertools.count(1)

    def new_request(self) -> int:
        return next(self._requests)

    def replace_record(self, device: int, record: WorkerRecord) -> None:
        old, new, self.records[device] = self.records[device].worker, record.worker, record
        if old:
            self._neighbours.pop(old.host, None)
            del self.by_host[old.host][device]
            if not self.by_host[old.host]:
                del self.by_host[old.host]
        if new:
            self._neighbours.pop(new.host, None)
            self.by_host.setdefault(new.host, {})[device] = new
        if (handle := self.handle_of(device)) is not None:
            self.vacancies[handle] += (new is None) - (old is None)

    def neighbours(self, host: str) -> bytes:
        if host not in self._neighbours:
            self._neighbours[host] = encode_neighbours(self.by_host[host])
        return self._neighbours[host]

    def present(self, devices: Iterable[int] | None = None) -> set[int]:
        """Those of these devices, or of all, that have a worker."""
        devices = range(len(self.records)) if devices is None else devices
        return {device for device in devices if self.records[device].worker}

    def handle_of(self, device: int) -> int | None:
        """The device's handle, or None for a spare: one of too few to make up another handle."""
        handle = device // self.assignment.replicas
        return handle if handle < self.assignment.computations else None

    def name(self, device: int) -> str:
        spare = self.handle_of(device) is None
        return f"device {device}" if spare else self.assignment.describe(device)

    def update(self, devices: Iterable[int], epoch: int) -> messages.MembershipUpdate:
        workers = tuple(self.records[device].worker for device in devices)
        return messages.MembershipUpdate(self.assignment.replicas, workers, epoch, self.last_run)

    def send_to_workers(self, devices: Iterable[int], message: Message) -> None:
        self.actions += [ToWorker(device, message) for device in sorted(self.present(devices))]

    def send_to_client(self, message: Message) -> None:
        self.actions.append(ToClient(message))

    def answer(self, request: int, *results: Message) -> None:
        self.send_to_client(messages.Succeeded(request, results))

    def refuse(self, request: int, failure: Failure) -> None:
        self.send_to_client(messages.Failed(request, failure))

    def log(self, level: int, text: str, logger: str = "replica.coordinator") -> None:
        self.actions.append(Log(level, text, logger))


def describe(activity: Activity, *, idle: str = "is idle") -> str:
    """The rest of a sentence that begins with a replica's name."""
    place = f"{activity.instruction}, step {activity.step}"
    if activity.state is DeviceState.WAITING and activity.wait:
        return f"waits for {_awaited(activity, activity.wait)} in {place}"
    doing = {
        DeviceState.IDLE: idle,
        DeviceState.SILENT: "does not answer",
        DeviceState.VACANT: "has no worker",
    }.get(activity.state, "is computing")
    return f"{doing}; it last reached {place}" if activity.instruction else doing


def _awaited(activity: Activity, wait: Wait) -> str:
    if wait is Wait.COLLECTIVE:
        return "its peers" if activity.peer is None else f"replica {activity.peer}"
    if wait is Wait.HOST and activity.channel:
        return f"the client on channel {activity.channel}"
    return str(wait.value).replace("a channel", f"channel {activity.channel}")


def tabulate(assignment: DeviceAssignment, activities: Mapping[int, Activity]) -> str:
    """A line for each device of a run, to follow a headline."""
    return "".join(
        f"\n  {assignment.describe(device)} {describe(activity, idle='has finished')}"
        for device, activity in sorted(activities.items())
    )
