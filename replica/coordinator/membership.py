"""Which worker holds each device, and what its heartbeats say."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from placer.assignment import DeviceAssignment
from replica.coordinator.events import Action, ToClient, ToWorker
from replica.coordinator.timing import Timing
from replica.protocol.messages import (
    Activity,
    DeviceState,
    Failed,
    Failure,
    MembershipUpdate,
    Message,
    WorkerInfo,
)

VACANT = Activity(DeviceState.VACANT)
SILENT = Activity(DeviceState.SILENT)
IDLE = Activity(DeviceState.IDLE)


@dataclass
class WorkerSlot:
    """A device, and its worker if it has one."""

    worker: WorkerInfo | None = None
    heard: bool = True  # since the last probe went out
    silent_seconds: float = 0.0
    answered: bool = False  # the last probe
    activity: Activity = VACANT
    stuck_probes: int = 0  # in a row, each answered before the next went out
    stuck_since: float = 0.0
    warned: bool = False  # about the present wait
    busy_at: float = -math.inf
    cpu_seconds: float = 0.0
    cpu_seconds_at_stop: float = 0.0

    def note_busy(self, cpu_seconds: float, now: float) -> None:
        self.heard, self.busy_at, self.cpu_seconds = True, now, cpu_seconds

    def is_starved(self, timing: Timing, now: float) -> bool:
        """Whether a crowded machine has yet to give it a fair chance to obey its last stop."""
        has_had = self.cpu_seconds - self.cpu_seconds_at_stop
        return now - self.busy_at < timing.busy_probe_seconds and has_had < timing.stop_cpu_seconds

    def record(self, activity: Activity, now: float) -> None:
        self.answered, self.activity = True, activity
        if not activity.stuck:
            self.forget_wait(now)
        else:
            self.stuck_probes += 1

    def forget_wait(self, now: float) -> None:
        self.stuck_probes, self.stuck_since, self.warned = 0, now, False

    @property
    def known_activity(self) -> Activity:
        return SILENT if self.worker and not self.answered else self.activity


class Membership:
    """The seats, and the actions that the present event has given rise to so far."""

    def __init__(self, replicas: int, devices: int, timing: Timing) -> None:
        self.timing = timing
        self.assignment = DeviceAssignment(replicas, devices // replicas)
        self.seats = [WorkerSlot() for _ in range(devices)]
        self.last_run = 0
        self.actions: list[Action] = []
        self._requests = itertools.count(1)

    def new_request(self) -> int:
        return next(self._requests)

    def present(self, devices: Iterable[int] | None = None) -> set[int]:
        devices = range(len(self.seats)) if devices is None else devices
        return {device for device in devices if self.seats[device].worker}

    def handle_of(self, device: int) -> int | None:
        """None for a spare device: one of too few to make up another device handle."""
        handle = device // self.assignment.replicas
        return handle if handle < self.assignment.computations else None

    def name(self, device: int) -> str:
        spare = self.handle_of(device) is None
        return f"device {device}" if spare else self.assignment.describe(device)

    def roster(self, epoch: int = 0) -> MembershipUpdate:
        workers = tuple(seat.worker for seat in self.seats)
        return MembershipUpdate(self.assignment.replicas, workers, epoch, self.last_run)

    def tell(self, devices: Iterable[int], message: Message) -> None:
        self.actions += [ToWorker(device, message) for device in sorted(self.present(devices))]

    def answer(self, message: Message) -> None:
        self.actions.append(ToClient(message))

    def refuse(self, request: int, failure: Failure) -> None:
        self.answer(Failed(request, failure))
