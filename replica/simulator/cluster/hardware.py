"""The parts of a simulated device that a run uses: its processor, its memory and its network."""

from __future__ import annotations

import contextlib
import math
import mmap
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.runtime.abi import Entry
from compiler.runtime.program import Site
from replica.device_access import Check
from replica.protocol.messages import QueueCount, QueueName, Values
from replica.simulator.clock import Action, ScheduledAction, VirtualClock
from replica.simulator.memory import sparse_memory
from replica.simulator.network.sharing import SimulatedNetwork
from replica.simulator.queues import RowFormat, SimulatedQueue
from transport.shm.queues import queue_error
from transport.status import Code


class VirtualCpu:
    """A processor that spends virtual time, and that faults can slow or pause during its work."""

    def __init__(self, clock: VirtualClock) -> None:
        self._clock = clock
        self._factors: list[float] = []
        self._slowdown = 1.0
        self._then: Action | None = None
        self._left = self._since = 0.0
        self._end: ScheduledAction | None = None
        self._deferred: list[Action] = []

    def spend(self, seconds: float, then: Action) -> None:
        """Starts the one piece of work that it can do at a time, and calls `then` at its end."""
        self._then, self._left, self._since = then, seconds, self._clock.now
        if self._slowdown < math.inf:
            self._end = self._clock.at(self._since + seconds * self._slowdown, self._finish)

    def cancel(self) -> None:
        self._clock.cancel(self._end)
        self._then = None

    def when_unpaused(self, action: Action) -> None:
        if self._slowdown < math.inf:
            action()
        else:
            self._deferred.append(action)

    def slow(self, factor: float) -> Action:
        """Slows it by a factor, infinite for a pause. Returns the action that undoes this."""

        def undo() -> None:
            self._factors.remove(factor)
            self._change_speed()

        self._factors.append(factor)
        self._change_speed()
        return undo

    def _change_speed(self) -> None:
        left, then = self._left - (self._clock.now - self._since) / self._slowdown, self._then
        self._slowdown = math.prod(self._factors)
        self.cancel()
        if then:
            self.spend(max(0.0, left), then)
        deferred, self._deferred = self._deferred, []
        for action in deferred:
            self.when_unpaused(action)

    def _finish(self) -> None:
        then, self._then = self._then, None
        assert then
        then()


class SimulatedMemory:
    """A `LocalAccess` to a heap and queues in this process. No call waits, even with a timeout."""

    def __init__(self, heap_bytes: int, clock: VirtualClock) -> None:
        self._pages, self._clock = sparse_memory(heap_bytes), clock
        self.heap = np.frombuffer(self._pages, np.uint8)
        self.queues: dict[QueueName, SimulatedQueue] = {}

    def read(self, offset: int, size: int) -> Array:
        return self.heap[offset : offset + size]

    def writing(self, offset: int, size: int) -> contextlib.nullcontext[Array]:
        return contextlib.nullcontext(self.read(offset, size))

    def release(self, offset: int, size: int) -> None:
        skipped = -offset % mmap.PAGESIZE
        if (whole := (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
            self._pages.madvise(mmap.MADV_DONTNEED, offset + skipped, whole)

    def queue(self, name: QueueName) -> SimulatedQueue:
        if name not in self.queues:
            label = name if isinstance(name, str) else f"channel {name}"
            self.queues[name] = SimulatedQueue(label, self._clock)
        return self.queues[name]

    def enqueue(self, queue: QueueName, values: Values, timeout: float | None, check: Check) -> int:
        target, format = self.queue(queue), RowFormat.of(values.shape)
        if target.closed:
            raise queue_error(Code.CLOSED, target.name, values.shape, target.peek)
        if count := min(values.count, target.room_for(format)):
            target.put(format, format.pack(values.leaves, count))
        return count

    def dequeue(
        self,
        queue: QueueName,
        shape: Shape | None,
        at_least: int,
        limit: int,
        timeout: float | None,
        check: Check,
    ) -> Values | None:
        if not len(source := self.queue(queue)):
            return None
        format, batches = source.next_format, []
        if shape is not None and not source.begins_with(RowFormat.of(shape)):
            raise queue_error(Code.WRONG_SHAPE, source.name, shape, source.peek)
        while limit and source.begins_with(format):
            batches.append(source.take(limit))
            limit -= len(batches[-1])
        return format.unpack(np.concatenate(batches))

    def close_infeed(self) -> None:
        self.queue("infeed").close()

    def count(self, name: QueueName) -> QueueCount:
        return self.queue(name).count()

    def empty(self, names: Iterable[QueueName]) -> None:
        for name in names:
            self.queue(name).reset()

    def empty_all(self, kept: Collection[QueueName]) -> None:
        self.empty([name for name in self.queues if isinstance(name, str) or name not in kept])


class Hardware:
    """One replica's processor and memory, and where it is on the network.

    Attributes:
        hosts: The host of each replica of its device handle.
        senders: The devices that it receives from, by channel.
    """

    def __init__(
        self, replica: int, hosts: Sequence[int], heap_bytes: int, network: SimulatedNetwork
    ) -> None:
        self.replica, self.hosts, self.host = replica, hosts, hosts[replica]
        self.network, self.clock = network, network.clock
        self.cpu, self.memory = VirtualCpu(self.clock), SimulatedMemory(heap_bytes, self.clock)
        self.senders: dict[int, Hardware] = {}

    def queue_at(self, site: Site) -> SimulatedQueue | None:
        """The queue that a site uses, or None for a receive whose sender is not yet known.

        Values wait at their sender, but those from another host are first fetched to the receiver.
        """
        if site.entry in (Entry.INFEED, Entry.OUTFEED):
            return self.memory.queue(site.entry.value)
        is_own = site.entry is Entry.SEND or site.with_host
        if (sender := self if is_own else self.senders.get(site.channel)) is None:
            return None
        return (sender if sender.host == self.host else self).memory.queue(site.channel)
