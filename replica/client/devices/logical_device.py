"""The client's view of one device handle: its workers of the moment, and their memory."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from compiler.errors import DeadlineExceededError, ReplicaError
from compiler.hlo.shape import Shape
from placer.assignment import DeviceAssignment
from replica.client.devices.lease import Lease
from replica.client.devices.message_access import MessageAccess
from replica.client.devices.stale_queues import StaleQueues
from replica.client.session import Session
from replica.coordinator.diagnosis import tabulate
from replica.device_access import DeviceAccess, SharedAccess
from replica.protocol import messages
from replica.protocol.messages import Failure, WorkerInfo
from transport.shm.device_memory import DeviceMemory
from transport.shm.heap import HeapAllocator
from transport.shm.launch_queue import LaunchQueue

if TYPE_CHECKING:
    from replica.client.buffers.global_data import GlobalData, ValueLayout

_ASK_SECONDS = 0.5  # that even a poll gives the coordinator to say that the workers are there


class Block:
    """The same range of every replica's heap. It is free again when nothing refers to it."""

    __slots__ = ("__weakref__", "handles", "offset")
    offset: int
    handles: list[weakref.ref[GlobalData]]  # set once it is shared by the members of a large tuple


class _Extent(weakref.ref[Block]):
    """Outlives its block, and is then appended to a queue by C code.

    A `__del__` would be slower, and would swallow any Ctrl-C that fell within it.
    """

    __slots__ = ("nbytes", "offset")
    offset: int
    nbytes: int


class DeviceEpoch:
    """A device handle's workers, from when they are all there until one is lost."""

    def __init__(self, device: LogicalDevice, epoch: int, workers: Sequence[WorkerInfo]) -> None:
        self.device, self.epoch, self.workers = device, epoch, workers
        self.name = str(next(device.session.numbers))
        self.data_numbers = device.session.data_numbers
        self.forms: dict[
            tuple[Shape, ...], ValueLayout
        ] = {}  # a cache, by the shape on each replica
        self.failure: Failure | None = None  # why it has ended
        self.launcher: LaunchQueue | None = None
        self.last_run = 0  # an earlier client's direct runs are unknown to the coordinator
        self._accesses: Sequence[DeviceAccess]
        if device.session.link.shares_memory:
            memories = [DeviceMemory.attach(worker.locator) for worker in workers]
            self._accesses = [SharedAccess(memory) for memory in memories]
            self.launcher = LaunchQueue(memories)
            self.last_run = max(memory.status().run for memory in memories)
        else:
            self._accesses = [MessageAccess(device.session, d) for d in device.ordinals]

    def access(self, replica: int) -> DeviceAccess:
        accesses = self._accesses
        self.check()
        return accesses[replica]

    def check(self) -> None:
        self.device.session.check_open()
        if self.failure:
            self.device.failure_was_raised |= self.failure == self.device.last_failure
            raise self.failure.error()

    def end(self, failure: Failure) -> None:
        """The memory is unmapped as the last thread that is using it lets go."""
        self.failure = self.failure or failure
        self.launcher, self._accesses = None, ()


class LogicalDevice:
    """Runs reach the workers through the coordinator, or straight through shared memory.

    The two ways never overlap. A direct run holds `gate` until it ends or is handed to the
    coordinator, and starts only while `claims` is empty. Anything else first adds a claim, and then
    passes through the gate once.
    """

    def __init__(
        self,
        session: Session,
        assignment: DeviceAssignment,
        handle: int,
        capacity: int,
        leftovers: StaleQueues,
    ) -> None:
        self.session, self.handle, self._assignment = session, handle, assignment
        self.ordinals = assignment.device_ordinals(handle)
        self.leftovers = leftovers
        self.gate = threading.Lock()
        self.moving = threading.RLock()  # held to change, or to read, where a handle's value lies
        self.claims: set[int] = set()
        self.residence: DeviceEpoch | None = None
        self.last_failure: Failure | None = None  # of the latest run, for those who wait on queues
        self.failure_count = 0
        self.has_leftovers = False  # in its queues, since a worker was lost
        self.failure_was_raised = False
        self._epoch = 0
        self._last_loss: Failure | None = None
        self.lease = Lease(self.claims)
        self._attaching = threading.Lock()
        self._heap, self._heap_lock = HeapAllocator(capacity, self._release), threading.Lock()
        self._extents: dict[int, _Extent] = {}  # by offset
        self._freed: deque[_Extent] = deque()

    def attached(self, timeout: float | None = None) -> DeviceEpoch:
        """Waits, if it must, for a lost worker to be replaced."""
        self.session.check_open()
        while (residence := self.residence) is None:
            answer = self.session.ask(messages.AwaitWorkers, self.handle)
            self.session.link.wait(answer, None if timeout is None else max(timeout, _ASK_SECONDS))
            if not answer.done():
                cause = f": {self._last_loss.text}" if self._last_loss else ""
                raise DeadlineExceededError(f"no new worker was ready within {timeout:g} s{cause}")
            self.attach(answer.result()[0])
        return residence

    def attach(self, roster: messages.MembershipUpdate) -> None:
        with self._attaching:
            if self.residence is None and roster.epoch == max(self._epoch, roster.epoch):
                workers = [worker for d in self.ordinals if (worker := roster.workers[d])]
                self.residence = DeviceEpoch(self, roster.epoch, workers)
        if self.session.failure:
            self.detach(self.session.failure)

    def detach(self, failure: Failure, epoch: int = 0) -> None:
        with self._attaching:
            residence, self.residence, self._epoch = self.residence, None, epoch
        if residence:
            residence.end(failure)

    def lose(self, lost: messages.WorkerLost) -> None:
        self._last_loss = lost.failure
        self.note_failure(lost.failure)
        self.leftovers.note_loss(self, lost.failure)
        self.detach(lost.failure, lost.epoch)
        with self.exclusive():
            pass  # a direct run has ended now, or the coordinator has been told of it

    def note_failure(self, failure: Failure) -> None:
        self.failure_was_raised &= failure == self.last_failure  # one loss fails many calls
        self.last_failure = failure
        self.failure_count += 1

    def survey(self) -> str:
        """What each replica is doing, to follow a headline."""
        if not (self.claims or self.gate.locked()):
            return "; no program is running there"
        activities = self.session.call(messages.GetStatus)
        return tabulate(self._assignment, {d: activities[d] for d in self.ordinals})

    def claim(self, request: int, *, cancels: bool = False) -> None:
        """Keeps direct runs out until the claim is discarded, and waits for one under way.

        A streaming run makes way, unless the request `cancels` it from another thread.
        """
        self.claims.add(request)
        if not cancels or self.lease.is_lent_by_this_thread:
            self.lease.evict()
        with self.gate:
            self.last_failure = None

    def end_reset(self, request: int) -> None:
        self.last_failure, self.has_leftovers = None, False
        self.claims.discard(request)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """No direct run goes on during this block, which must not wait for the coordinator."""
        claim = next(self.session.numbers)
        try:
            self.claims.add(claim)
            with self.gate:
                yield
        finally:
            self.claims.discard(claim)

    def allocate(self, nbytes: int) -> Block:
        freed = self._freed
        with self._heap_lock:
            while freed and freed[0].nbytes != nbytes:
                self._free(freed.popleft())
            # A repeated run takes the block that the last one left, and never reaches the heap.
            offset = freed.popleft().offset if freed else self._heap.allocate(nbytes)
            extent = _Extent(block := Block(), freed.append)
            block.offset, extent.offset, extent.nbytes = offset, offset, nbytes
            self._extents[offset] = extent
        return block

    def _free(self, extent: _Extent) -> None:
        del self._extents[extent.offset]
        self._heap.free(extent.offset)

    @property
    def used_bytes(self) -> int:
        with self._settled_heap() as heap:
            return heap.used_bytes

    def trim(self) -> None:
        """Gives back the pages that have been free since the last call."""
        with self._settled_heap() as heap:
            heap.trim()

    @contextlib.contextmanager
    def _settled_heap(self) -> Iterator[HeapAllocator]:
        with self._heap_lock:
            while self._freed:
                self._free(self._freed.popleft())
            yield self._heap

    def _release(self, offset: int, size: int) -> None:
        if residence := self.residence:
            with contextlib.suppress(ReplicaError):  # its memory is going anyway
                for replica in range(len(self.ordinals)):
                    residence.access(replica).release(offset, size)
