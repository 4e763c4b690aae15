"""The client's view of one device handle: its memory, its workers, and how values lie on them."""

from __future__ import annotations

import array
import contextlib
import functools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence

from compiler.errors import DeadlineExceededError, ReplicaError
from compiler.hlo.shape import Shape
from placer.assignment import DeviceAssignment
from replica.client.devices.launch_gate import LaunchGate
from replica.client.devices.message_access import MessageAccess
from replica.client.devices.stale_queues import StaleQueues
from replica.client.session import Session
from replica.coordinator.membership import tabulate
from replica.device_access import DeviceAccess, SharedAccess
from replica.protocol import messages
from replica.protocol.messages import Failure, WorkerInfo
from replica.protocol.packing import EMPTY, packing_of
from transport.shm.device_memory import DeviceMemory
from transport.shm.heap import HeapAllocator
from transport.shm.launch_queue import LaunchQueue

_LEAST_WAIT_SECONDS = 0.5  # for the coordinator to say that the workers are there, even in a poll
_CACHED_LAYOUTS = 256
_CACHED_OFFSETS = 64


class Block:
    """The same range of every replica's heap. It is free again when nothing refers to it."""

    __slots__ = ("__weakref__", "offset")
    offset: int


class _Extent(weakref.ref[Block]):
    """A block's range. When the block dies, C code appends this to the queue of freed ranges.

    A `__del__` would be slower, and would swallow any Ctrl-C that fell within it.
    """

    __slots__ = ("nbytes", "offset")
    offset: int
    nbytes: int


class BlockAllocator:
    """Allocates blocks, from any thread. `release(offset, size)` returns pages to the system."""

    def __init__(self, capacity: int, release: Callable[[int, int], None]) -> None:
        self._lock = threading.Lock()
        self._heap = HeapAllocator(capacity, release)
        self._extents: dict[int, _Extent] = {}  # by offset
        self._freed: deque[_Extent] = deque()

    def allocate(self, nbytes: int) -> Block:
        freed = self._freed
        with self._lock:
            while freed and freed[0].nbytes != nbytes:
                self._free_oldest()
            # A repeated run takes the block that the last one left, and never reaches the heap.
            offset = freed.popleft().offset if freed else self._heap.allocate(nbytes)
            extent = _Extent(block := Block(), freed.append)
            block.offset, extent.offset, extent.nbytes = offset, offset, nbytes
            self._extents[offset] = extent
        return block

    @property
    def used_bytes(self) -> int:
        with self._lock:
            while self._freed:
                self._free_oldest()
            return self._heap.used_bytes

    def trim(self) -> None:
        """Releases the pages that have been free since the last call."""
        with self._lock:
            while self._freed:
                self._free_oldest()
            self._heap.trim()

    def _free_oldest(self) -> None:
        offset = self._freed.popleft().offset
        del self._extents[offset]
        self._heap.free(offset)


class LogicalDevice:
    """One device handle. It tracks its workers itself, and has a part for each other job."""

    def __init__(
        self,
        session: Session,
        assignment: DeviceAssignment,
        handle: int,
        capacity: int,
        stale_queues: StaleQueues,
    ) -> None:
        self.session, self.handle, self._assignment = session, handle, assignment
        self.ordinals = assignment.device_ordinals(handle)
        self.allocator = BlockAllocator(capacity, self._release_pages)
        self.gate = LaunchGate()
        self.stale_queues, self.failures = stale_queues, stale_queues.failure_logs[handle]
        self._lock = threading.Lock()
        self.epoch: DeviceEpoch | None = None  # None from a loss until `await_workers`
        self._last_loss: messages.WorkerLost | None = None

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
                workers = [worker for d in self.ordinals if (worker := membership.workers[d])]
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
        self.launch_queue: LaunchQueue | None = None  # for direct launches
        self.last_run = 0  # an earlier client's direct runs are unknown to the coordinator
        self._layouts: dict[tuple[Shape, ...], ValueLayout] = {}
        self._accesses: Sequence[DeviceAccess]
        if device.session.link.shares_memory:
            memories = [DeviceMemory.attach(worker.locator) for worker in workers]
            self._accesses = [SharedAccess(memory) for memory in memories]
            self.launch_queue = LaunchQueue(memories)
            self.last_run = max(memory.status().run for memory in memories)
        else:
            self._accesses = [MessageAccess(device.session, d) for d in device.ordinals]

    def access(self, replica: int) -> DeviceAccess:
        accesses = self._accesses
        self.check()
        return accesses[replica]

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
        self.launch_queue, self._accesses = None, ()

    def layout(self, shapes: tuple[Shape, ...]) -> ValueLayout:
        """The layout of a value that has `shapes[r]` on replica r."""
        if (layout := self._layouts.get(shapes)) is None:
            if len(self._layouts) >= _CACHED_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[shapes] = ValueLayout(self, shapes)
        return layout


class ValueLayout:
    """How a value lies in one epoch's memory. Handles share it, so each costs little to make."""

    def __init__(self, epoch: DeviceEpoch, shapes: tuple[Shape, ...]) -> None:
        self.epoch, self.shapes = epoch, shapes
        self.data_numbers = epoch.device.session.data_numbers
        self.packings = [packing_of(shape) for shape in shapes]
        self.nbytes = max(packing.nbytes for packing in self.packings)
        self.first_replica = next((r for r, shape in enumerate(shapes) if shape != EMPTY), 0)
        is_uniform = len({packing.name for packing in self.packings}) == 1
        # A handle can be passed as it is to a parameter with the same key.
        self.key = f"{epoch.unique_name} {self.packings[0].name}" if is_uniform else ""
        self.packed_offsets: dict[int, bytes] = {}  # by start; repeated runs reuse a few

    def pack_offsets(self, start: int) -> bytes:
        """The heap offset of each leaf of a value at `start`, as the u64s that a launch takes."""
        if (packed := self.packed_offsets.get(start)) is None:
            if len(self.packed_offsets) >= _CACHED_OFFSETS:
                self.packed_offsets.clear()
            offsets = [start + relative for relative in self.packings[0].offsets]
            packed = self.packed_offsets[start] = array.array("Q", offsets).tobytes()
        return packed

    @functools.cached_property
    def members(self) -> list[tuple[ValueLayout, list[int]]]:
        """A tuple's members, each with its offset on every replica. Any member of `()` is `()`."""
        members, offsets = [], [0] * len(self.shapes)
        for index in range(len(self.shapes[self.first_replica].elements)):
            parts = tuple(s.elements[index] if s.elements else EMPTY for s in self.shapes)
            members.append((layout := self.epoch.layout(parts), offsets))
            offsets = [offset + each.nbytes for offset, each in zip(offsets, layout.packings)]
        return members
