"""The client's view of one device handle: its memory, its workers, and how values lie on them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.errors import DeadlineExceededError, ReplicaError
from compiler.hlo.shape import Shape
from placer.assignment import DeviceAssignment
from replica.client.devices import message_access
from replica.client.devices.allocator import AllocationPlan, Block, BlockAllocator
from replica.client.devices.launch_gate import LaunchGate
from replica.client.devices.message_access import MessageAccess, Parts
from replica.client.devices.stale_queues import StaleQueues
from replica.client.session import Session
from replica.coordinator.membership import tabulate
from replica.device_access import DeviceAccess, Pairs, SharedAccess
from replica.protocol import messages
from replica.protocol.messages import Failure, WorkerInfo
from replica.protocol.packing import EMPTY, packing_of
from transport.shm.device_memory import DeviceMemory
from transport.shm.launch_queue import LaunchQueue

_LEAST_WAIT_SECONDS = 0.5  # for the coordinator to say that the workers are there, even in a poll
_CACHED_LAYOUTS = 1024


@dataclass(frozen=True)
class MemoryLimits:
    """How much memory the replicas of a device handle can have.

    Attributes:
        capacity: The bytes for one replica, if each other replica on its host takes as many.
        heap_bytes: The size of a heap.
        sharers: How many replicas can use each other's part: all if they have one host, else 1.
    """

    capacity: int
    heap_bytes: int
    sharers: int

    @staticmethod
    def of(workers: Sequence[WorkerInfo], replicas: int) -> MemoryLimits:
        hosts, heap_bytes = Counter(w.host for w in workers), min(w.heap_bytes for w in workers)
        capacity = min(w.memory_bytes // min(hosts[w.host], replicas) for w in workers)
        return MemoryLimits(
            min(capacity, heap_bytes), heap_bytes, replicas if len(hosts) == 1 else 1
        )

    def share(self, holders: int) -> float:
        """What a byte on so many replicas takes of the capacity."""
        return min(1, max(holders / self.sharers, self.capacity / self.heap_bytes))


class LogicalDevice:
    """One device handle. It tracks its workers itself, and has a part for each other job."""

    def __init__(
        self,
        session: Session,
        assignment: DeviceAssignment,
        handle: int,
        memory: MemoryLimits,
        stale_queues: StaleQueues,
    ) -> None:
        self.session, self.handle, self._assignment = session, handle, assignment
        self.ordinals = assignment.device_ordinals(handle)
        self.memory = memory
        self.allocator = BlockAllocator(memory.capacity, memory.heap_bytes, self._release_pages)
        self.gate = LaunchGate()
        self.stale_queues, self.failures = stale_queues, stale_queues.failure_logs[handle]
        self._lock = threading.Lock()
        self.epoch: DeviceEpoch | None = None  # None from a loss until `await_workers`
        self._last_loss: messages.WorkerLost | None = None
        self._lost_blocks = weakref.WeakSet[Block]()  # of earlier epochs

    def await_workers(self, timeout: float | None = None) -> DeviceEpoch:
        """Returns the current epoch, after waiting for any lost worker to be replaced."""
        self.session.check_open()
        while (epoch := self.epoch) is None:
            answer = self.session.ask(messages.AwaitWorkers, self.handle)
            seconds = None if timeout is None else max(timeout, _LEAST_WAIT_SECONDS)
            self.session.link.wait(answer, seconds)
            if not answer.done():
                cause = f": {self._last_loss.failure.text}" if self._last_loss else ""
                raise DeadlineExceededError(f"no new worker was ready within {timeout:g} s{cause}")
            self._begin_epoch(answer.result()[0])
        return epoch

    def spread(self, expendable: Iterable[Block]) -> bool:
        """Lets replicas move from crowded hosts to new ones. Returns whether the epoch has ended.

        The data goes with it, so nothing moves while any but the `expendable` blocks are in use.
        """
        if (epoch := self.epoch) is None:
            return True
        in_use = set(self.allocator.live_blocks()).difference(self._lost_blocks, expendable)
        hindrance = "they hold data other than the run's own" if in_use else ""
        if self.stale_queues.has_used_channels(self.handle):
            hindrance = "their channels may hold values; reset_device() empties them"
        self.session.call(messages.Spread, self.handle, hindrance)
        return epoch.failure is not None

    def end_epoch(self, failure: Failure) -> None:
        with self._lock:
            epoch, self.epoch = self.epoch, None
        if epoch:
            epoch.end(failure)

    def on_worker_lost(self, lost: messages.WorkerLost) -> None:
        self._last_loss = lost
        self.failures.record(lost.failure)
        self.stale_queues.note_loss(self.handle, lost.failure)
        self.end_epoch(lost.failure)
        with self.gate.exclusive():
            pass  # any direct launch has now ended, or been promoted to the coordinator

    def describe_activity(self) -> str:
        """What each replica is doing, as the end of an error message."""
        if self.gate.is_idle:
            return "; no program is running there"
        activities = self.session.call(messages.GetStatus)
        return tabulate(self._assignment, {d: activities[d] for d in self.ordinals})

    def _begin_epoch(self, membership: messages.MembershipUpdate) -> None:
        with self._lock:
            is_outdated = self._last_loss and membership.epoch < self._last_loss.epoch
            if self.epoch is None and not is_outdated:
                workers = [worker for worker in membership.workers if worker]
                if membership.epoch:  # the replicas may have moved
                    self.memory = MemoryLimits.of(workers, len(workers))
                    self.allocator.capacity = self.memory.capacity
                self._lost_blocks = weakref.WeakSet(self.allocator.live_blocks())
                self.epoch = DeviceEpoch(self, membership.epoch, workers)
        if self.session.failure:
            self.end_epoch(self.session.failure)

    def _release_pages(self, offset: int, size: int) -> None:
        if epoch := self.epoch:
            with contextlib.suppress(ReplicaError):  # its memory is going anyway
                for replica in epoch.replicas:
                    epoch.access(replica).release(offset, size)


def claim_devices(
    devices: Sequence[LogicalDevice], request: int, *, cancels_runs: bool = False
) -> None:
    """Claims the devices' launch gates for a request that is about to be sent.

    If that is interrupted, the request is withdrawn, since it might overtake a direct launch.
    """
    try:
        for device in devices:
            device.gate.claim(request, cancels_runs=cancels_runs)
            device.failures.note_new_run()
    except BaseException as error:
        for device in devices:
            device.gate.release(request)
        devices[0].session.refuse(request, Failure.of(error))
        raise


class DeviceEpoch:
    """A device handle's workers, from when all are present until one is lost."""

    def __init__(self, device: LogicalDevice, number: int, workers: Sequence[WorkerInfo]) -> None:
        self.device, self.number, self.workers = device, number, workers
        self.replicas = range(len(workers))
        self.unique_name = str(next(device.session.numbers))
        self.failure: Failure | None = None  # why it has ended, and its data is lost
        self.launch_queues: dict[tuple[int, ...], LaunchQueue] = {}  # by their members
        self.last_run = 0  # an earlier client's direct runs are unknown to the coordinator
        self._layouts: dict[tuple[Shape, ...], ValueLayout] = {}
        self._shard_layouts: dict[Hashable, ValueLayout] = {}
        self._accesses: Sequence[DeviceAccess]
        self._memories: Sequence[DeviceMemory] = ()
        if device.session.link.shares_memory:
            self._memories = memories = [DeviceMemory.attach(worker.locator) for worker in workers]
            self._accesses = [SharedAccess(memory) for memory in memories]
            self.last_run = max(memory.status().run for memory in memories)
        else:
            self._accesses = [MessageAccess(device.session, d) for d in device.ordinals]

    def access(self, replica: int) -> DeviceAccess:
        accesses = self._accesses
        self.check()
        return accesses[replica]

    def scan_each(self, parts: Parts) -> Pairs:
        """As `DeviceAccess.scan`, for each of several replicas."""
        if self.device.session.link.shares_memory:
            return (pair for r, arrays in parts for pair in self.access(r).scan(arrays))
        return message_access.scan_each(self.device.session, self._by_device(parts))

    def store_each(self, parts: Parts) -> None:
        """As `DeviceAccess.store`, for each of several replicas."""
        if self.device.session.link.shares_memory:
            for replica, arrays in parts:
                self.access(replica).store(arrays)
        else:
            message_access.store_each(self.device.session, self._by_device(parts))

    def _by_device(self, parts: Parts) -> Parts:
        for replica, arrays in parts:
            self.check()
            yield self.device.ordinals[replica], arrays

    def open_launch_queue(self, members: tuple[int, ...]) -> LaunchQueue | None:
        """Adds the queue for direct launches on these replicas, if their memory is at hand."""
        queues, memories = self.launch_queues, self._memories  # in this order, for `end`
        if memories:
            queues[members] = LaunchQueue([memories[replica] for replica in members])
        return queues.get(members)

    def check(self) -> None:
        """Raises if the client has closed or the epoch has ended."""
        self.device.session.check_open()
        if self.failure:
            if self.failure == self.device.failures.latest:
                self.device.failures.mark_raised()
            raise self.failure.error()

    def end(self, failure: Failure) -> None:
        """Drops the workers' memory, which is unmapped once no thread is using it."""
        self.failure = self.failure or failure
        self._memories = self._accesses = ()
        self.launch_queues = {}

    def layout(self, shapes: tuple[Shape, ...]) -> ValueLayout:
        """The layout of a value that has `shapes[r]` on replica r."""
        if (layout := self._layouts.get(shapes)) is None:
            if len(self._layouts) >= _CACHED_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[shapes] = ValueLayout(self, shapes)
        return layout

    def layout_on(self, members: Sequence[int], shape: Shape) -> ValueLayout:
        """The layout of a value that has this shape on some replicas, and is `()` on the rest."""
        shapes = [EMPTY] * len(self.replicas)
        for replica in members:
            shapes[replica] = shape
        return self.layout(tuple(shapes))

    def shard_layout(
        self, members: tuple[int, ...], dtype: np.dtype[Any], dims: tuple[int, ...]
    ) -> ValueLayout:
        """`layout_on` for the shape of an array, found without making that shape."""
        if (layout := self._shard_layouts.get(key := (members, dtype, dims))) is None:
            if len(self._shard_layouts) >= _CACHED_LAYOUTS:
                self._shard_layouts.clear()
            layout = self._shard_layouts[key] = self.layout_on(members, Shape(dtype, dims))
        return layout


class ValueLayout:
    """How a value lies in one epoch's memory. Handles share it, so each costs little to make.

    A value has a row of slots, each at the same heap offset on every replica, with a leaf in each.
    Where replicas differ, a slot has room for the largest of their leaves.

    Attributes:
        holders: The replicas that hold anything but `()`, or all if none does.
        share: What each of its bytes takes of the capacity.
        key: A handle can be passed as it is to a parameter with the same key.
        sizes: The bytes of each slot.
    """

    def __init__(self, epoch: DeviceEpoch, shapes: tuple[Shape, ...]) -> None:
        self.epoch, self.shapes = epoch, shapes
        self.data_numbers = epoch.device.session.data_numbers
        self.packings = [packing_of(shape) for shape in shapes]
        holders = [r for r, shape in enumerate(shapes) if shape != EMPTY] or list(epoch.replicas)
        self.holders, self.first_replica = frozenset(holders), holders[0]
        self.share = epoch.device.memory.share(len(holders))
        held = {self.packings[r].name: self.packings[r] for r in holders}
        self._format = f"{epoch.unique_name} {next(iter(held))}" if len(held) == 1 else ""
        mask = sum(1 << replica for replica in holders)
        self.key = self._format and f"{self._format} on {mask:x}"
        if len(held) > 1 and self.has_members:
            self.sizes: list[int] = [size for member, _ in self.members for size in member.sizes]
        else:
            by_slot = itertools.zip_longest(*(each.sizes for each in held.values()), fillvalue=0)
            self.sizes = list(map(max, by_slot))
        self.allocation = AllocationPlan(self.sizes, shares=True)

    def covers(self, parameter: ValueLayout) -> bool:
        """Whether it is the parameter's layout on each replica that takes the parameter."""
        return self._format == parameter._format and self.holders >= parameter.holders

    def slots_on(self, replica: int) -> Sequence[int]:
        """The slot of each of a replica's leaves."""
        count = len(self.packings[replica].sizes)
        if count in (0, len(self.sizes)) or not self.has_members:
            return range(count)
        return [first + n for member, first in self.members for n in member.slots_on(replica)]

    @functools.cached_property
    def has_members(self) -> bool:
        """Whether the holders have tuples of one length."""
        held = [self.shapes[replica] for replica in self.holders]
        return all(s.is_tuple and len(s.elements) == len(held[0].elements) for s in held)

    @functools.cached_property
    def member_layouts(self) -> list[ValueLayout]:
        return [layout for layout, _ in self.members]

    @functools.cached_property
    def members(self) -> list[tuple[ValueLayout, int]]:
        """A tuple's members, each with its first slot. Any member of `()` is `()`."""
        members, first = [], 0
        for index in range(len(self.shapes[self.first_replica].elements)):
            parts = tuple(s.elements[index] if s.elements else EMPTY for s in self.shapes)
            members.append((layout := self.epoch.layout(parts), first))
            first += len(layout.sizes)
        return members
