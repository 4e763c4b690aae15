"""The client's view of all its devices."""

from __future__ import annotations

import os
import reprlib
from collections import Counter
from collections.abc import Sequence

from compiler.errors import FailedPreconditionError, InvalidArgumentError
from compiler.lir.target import Target, common_target, target_named
from placer.assignment import DeviceAssignment
from replica.client.devices.logical_device import LogicalDevice
from replica.client.devices.stale_queues import StaleQueues
from replica.client.handles import Device, DeviceHandle
from replica.client.inspection.status import ClusterStatus, DeviceStatus
from replica.client.session import Session
from replica.coordinator.diagnosis import describe
from replica.protocol import messages
from replica.protocol.link import Link
from replica.protocol.messages import Activity, Failure, MembershipUpdate, WorkerInfo
from transport.native.launches import post_and_await
from transport.native.library import address_of


class Cluster:
    """Making one waits until every worker is ready."""

    def __init__(self, link: Link) -> None:
        self.session = session = Session(link)
        try:
            first_roster = session.ask(messages.AwaitWorkers, 0)
            if link.shares_memory:
                address_of(post_and_await)  # loads the native code while the workers start
            self._assemble(session.result(first_roster)[0])
        except BaseException:
            session.close()
            raise

    def _assemble(self, roster: MembershipUpdate) -> None:
        session, self._workers = self.session, [worker for worker in roster.workers if worker]
        self.replicas, self.size = roster.replicas, len(roster.workers)
        self.threads = min(worker.threads for worker in self._workers)
        self.target = _choose_target(self._workers)
        self._assignment = DeviceAssignment(self.replicas, self.size // self.replicas)
        self.capacity = _capacity(self._workers, self.replicas)
        self.leftovers = StaleQueues(session, self.replicas)
        self.logical = [
            LogicalDevice(session, self._assignment, handle, self.capacity, self.leftovers)
            for handle in range(self._assignment.computations)
        ]
        owner = next(session.numbers)
        self.handles = [DeviceHandle(d.handle, tuple(d.ordinals), owner) for d in self.logical]
        session.listeners[messages.WorkerLost] = lambda lost: self.logical[lost.handle].lose(lost)
        session.listeners[messages.Heartbeat] = self._on_pulse
        session.listeners[Failure] = self._on_end
        self.last_run = max(roster.last_run, *(d.attached().last_run for d in self.logical))

    def device(self, handle: DeviceHandle | None) -> LogicalDevice:
        self.session.check_open()
        if handle is None:
            return self.logical[0]
        if not isinstance(handle, DeviceHandle):
            raise InvalidArgumentError(
                f"expected a DeviceHandle from get_device_handles, got {reprlib.repr(handle)}"
            )
        if handle._owner != self.handles[0]._owner:
            raise InvalidArgumentError(f"device handle {handle.number} belongs to another client")
        return self.logical[handle.number]

    def devices(self) -> tuple[Device, ...]:
        workers = [worker for device in self.logical for worker in device.attached().workers]
        if len(workers) < self.size:
            [roster] = self.session.call(messages.AwaitWorkers, 0)
            workers += roster.workers[len(workers) :]
        return tuple(Device(n, w.host, w.pid) for n, w in enumerate(workers) if w)

    def reset(self, handle: DeviceHandle | None) -> None:
        self.session.check_open()
        answers, devices = [], self.logical if handle is None else [self.device(handle)]
        for device in devices:
            kept = self.leftovers.kept_by_reset(device.handle)
            request, answer = self.session.expect()
            answer.add_done_callback(lambda _, d=device, r=request: d.end_reset(r))  # type: ignore[misc]
            try:
                device.claim(request, cancels=True)
            finally:
                self.session.link.send(messages.Reset(request, device.handle, kept))
            answers.append(answer)
        for answer in answers:
            self.session.result(answer)
        self.leftovers.finish_reset({device.handle for device in devices})

    def status(self) -> ClusterStatus:
        activities = self.session.call(messages.GetStatus)
        devices = tuple(self._device_status(*numbered) for numbered in enumerate(activities))
        return ClusterStatus(devices, tuple(device.used_bytes for device in self.logical))

    def _device_status(self, ordinal: int, activity: Activity) -> DeviceStatus:
        is_spare = ordinal >= len(self.logical) * self.replicas
        name = f"spare device {ordinal}" if is_spare else self._assignment.describe(ordinal)
        return DeviceStatus(
            ordinal,
            activity.state.value,
            activity.instruction,
            activity.step,
            activity.wait.name.lower() if activity.wait else None,
            activity.peer,
            f"{name} {describe(activity)}",
        )

    def _on_pulse(self, pulse: messages.Heartbeat) -> None:
        for device in self.logical:
            if self.session.link.shares_memory:
                self.session.background.submit(device.trim)  # freeing gigabytes takes a while
            else:
                device.trim()

    def _on_end(self, failure: Failure) -> None:
        for device in self.logical:
            device.detach(failure)


def _choose_target(workers: Sequence[WorkerInfo]) -> Target:
    common = common_target(target_named(worker.target) for worker in workers)
    pinned = os.environ.get("REPLICA_TARGET")
    if pinned and not common.runs(target_named(pinned)):
        raise FailedPreconditionError(
            f"REPLICA_TARGET asks for {pinned}, but the workers' CPUs share only {common.name}"
        )
    return target_named(pinned) if pinned else common


def _capacity(workers: Sequence[WorkerInfo], replicas: int) -> int:
    """The bytes that one replica can have, if all of its computation take the same."""
    sharers = Counter(worker.host for worker in workers)
    return min(
        min(worker.heap_bytes, worker.memory_bytes // min(sharers[worker.host], replicas))
        for worker in workers
    )
