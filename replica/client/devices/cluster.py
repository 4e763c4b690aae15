"""`Cluster`, the client's view of all its devices, and the public records that describe them."""

from __future__ import annotations

import os
import reprlib
import textwrap
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from compiler.errors import FailedPreconditionError, InvalidArgumentError
from compiler.lir.target import Target, common_target, target_named
from compiler.validation import check_index
from placer.assignment import DeviceAssignment
from replica.client.devices.logical_device import LogicalDevice, MemoryLimits, claim_devices
from replica.client.devices.stale_queues import StaleQueues
from replica.client.session import Results, Session
from replica.coordinator.membership import describe
from replica.protocol import messages
from replica.protocol.link import Link
from replica.protocol.messages import Activity, Failure, MembershipUpdate, WorkerInfo
from transport.native.launches import post_and_await
from transport.native.library import address_of


@dataclass(frozen=True)
class Device:
    """A physical device: one worker process.

    Attributes:
        ordinal: Its number in the cluster.
        host: The name of its machine.
        pid: Its worker's process id, which changes when the worker is replaced.
    """

    ordinal: int
    host: str
    pid: int


@dataclass(frozen=True)
class DeviceHandle:
    """A logical device: the physical devices on which the replicas of one computation run.

    Attributes:
        number: Its index in what `Client.get_device_handles` returns.
        ordinals: The physical device of each replica.
    """

    number: int
    ordinals: tuple[int, ...]
    _owner: int = field(repr=False)  # tells one client's handles from another's


@dataclass(frozen=True)
class DeviceStatus:
    """What one device was doing when it was asked.

    Attributes:
        ordinal: The number of the physical device.
        activity: "idle", "computing", "waiting", "silent" (no answer) or "vacant" (no worker).
        instruction: The feed, channel or collective that it waits in, or last reached.
        step: How often this run has reached that instruction.
        waits_for: "infeed", "outfeed", "collective", "send", "receive", "host" or None.
        peer: The replica that a collective waits for.
        description: All of that in one line, which is also how it prints.
        host: The name of its worker's machine; None while it has no worker.
    """

    ordinal: int
    activity: str
    instruction: str
    step: int
    waits_for: str | None
    peer: int | None
    description: str
    host: str | None = None

    def __str__(self) -> str:
        return self.description

    def __repr__(self) -> str:
        return f"<DeviceStatus: {self}>"


@dataclass(frozen=True)
class ClusterStatus:
    """What every device is doing. It prints as one line for each.

    Attributes:
        devices: The status of each physical device, by ordinal.
        data_bytes: For each device handle, the bytes that its `GlobalData` take on each replica.
    """

    devices: tuple[DeviceStatus, ...]
    data_bytes: tuple[int, ...]

    def __str__(self) -> str:
        return "\n".join(map(str, self.devices))

    def __repr__(self) -> str:
        return f"<ClusterStatus\n{textwrap.indent(str(self), '  ')}>"


class Cluster:
    """All device handles of one client. The constructor waits until every worker is ready."""

    def __init__(self, link: Link) -> None:
        self.session = session = Session(link)
        try:
            answer = session.ask(messages.AwaitWorkers, 0, True)
            if link.shares_memory:
                address_of(post_and_await)  # loads the native code while the workers start
            self._assemble(session.result(answer)[0])
        except BaseException:
            session.close()
            raise

    def _assemble(self, membership: MembershipUpdate) -> None:
        session, workers = self.session, [worker for worker in membership.workers if worker]
        self.replicas, self.size = membership.replicas, len(membership.workers)
        self.everybody = tuple(range(self.replicas))
        self.threads = min(worker.threads for worker in workers)
        self.target = _choose_target(workers)
        memory = MemoryLimits.of(workers, self.replicas)
        self.assignment = DeviceAssignment(self.replicas, self.size // self.replicas)
        numbers = range(self.assignment.computations)
        self.stale_queues = StaleQueues(session, self.replicas, len(numbers))
        self.logical = [
            LogicalDevice(session, self.assignment, handle, memory, self.stale_queues)
            for handle in numbers
        ]
        owner = next(session.numbers)
        self.handles = [DeviceHandle(d.handle, tuple(d.ordinals), owner) for d in self.logical]
        session.listeners[messages.WorkerLost] = self._on_worker_lost
        session.listeners[messages.Heartbeat] = self._on_heartbeat
        session.listeners[Failure] = self._on_link_failure
        epochs = [device.await_workers() for device in self.logical]
        self.last_run = max(membership.last_run, *(epoch.last_run for epoch in epochs))

    @property
    def memory(self) -> MemoryLimits:
        return self.logical[0].memory

    def device(self, handle: DeviceHandle | None) -> LogicalDevice:
        """The state of a device handle that a user gave. None means handle 0."""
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

    def check_members(self, members: Sequence[int] | None) -> tuple[int, ...]:
        """Returns distinct replicas as a tuple, in their order. None means all."""
        if members is None or members == self.everybody:
            return self.everybody
        checked = tuple(check_index("a member", replica, self.replicas) for replica in members)
        if not 0 < len(checked) == len(set(checked)):
            raise InvalidArgumentError(f"expected one or more distinct replicas, got {checked}")
        return checked

    def devices(self) -> tuple[Device, ...]:
        workers = [worker for device in self.logical for worker in device.await_workers().workers]
        if len(workers) < self.size:
            [membership] = self.session.call(messages.AwaitWorkers, 0, True)
            workers += membership.workers[len(workers) :]
        return tuple(Device(n, w.host, w.pid) for n, w in enumerate(workers) if w)

    def reset(self, handle: DeviceHandle | None) -> None:
        """Cancels the runs and empties the queues of one device handle, or of all."""
        self.session.check_open()
        devices = self.logical if handle is None else [self.device(handle)]
        for answer in [self._request_reset(device) for device in devices]:
            self.session.result(answer)
        self.stale_queues.finish_reset({device.handle for device in devices})

    def status(self) -> ClusterStatus:
        activities = self.session.call(messages.GetStatus)
        devices = tuple(self._device_status(*numbered) for numbered in enumerate(activities))
        return ClusterStatus(devices, tuple(device.allocator.used_bytes for device in self.logical))

    def _device_status(self, ordinal: int, activity: Activity) -> DeviceStatus:
        is_spare = ordinal >= len(self.logical) * self.replicas
        name = f"spare device {ordinal}" if is_spare else self.assignment.describe(ordinal)
        if activity.host and not self.session.link.shares_memory:
            name += f" on {activity.host}"
        return DeviceStatus(
            ordinal,
            activity.state.value,
            activity.instruction,
            activity.step,
            activity.wait.name.lower() if activity.wait else None,
            activity.peer,
            f"{name} {describe(activity)}",
            activity.host or None,
        )

    def _request_reset(self, device: LogicalDevice) -> Future[Results]:
        kept = self.stale_queues.kept_by_reset(device.handle)
        request, answer = self.session.new_request()

        def on_answer(_: object) -> None:
            device.failures.note_reset()
            device.gate.release(request)

        claim_devices([device], request, cancels_runs=True)
        answer.add_done_callback(on_answer)
        self.session.link.send(messages.Reset(request, device.handle, kept))
        return answer

    def _on_worker_lost(self, lost: messages.WorkerLost) -> None:
        self.logical[lost.handle].on_worker_lost(lost)

    def _on_heartbeat(self, _: messages.Heartbeat) -> None:
        for device in self.logical:
            if self.session.link.shares_memory:
                self.session.background.submit(device.allocator.trim)  # gigabytes take a while
            else:
                device.allocator.trim()

    def _on_link_failure(self, failure: Failure) -> None:
        for device in self.logical:
            device.end_epoch(failure)


def _choose_target(workers: Sequence[WorkerInfo]) -> Target:
    common = common_target(target_named(worker.target) for worker in workers)
    pinned = os.environ.get("REPLICA_TARGET")
    if pinned and not common.runs(target_named(pinned)):
        raise FailedPreconditionError(
            f"REPLICA_TARGET asks for {pinned}, but the workers' CPUs share only {common.name}"
        )
    return target_named(pinned) if pinned else common
