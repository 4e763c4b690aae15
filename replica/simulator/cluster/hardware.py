"""The parts of a simulated device that a run uses: its processor, its memory and its network."""

from __future__ import annotations

import math
from collections.abc import Sequence

from compiler.runtime.abi import Entry
from compiler.runtime.program import Site
from replica.simulator.clock import Action, ScheduledAction, VirtualClock
from replica.simulator.network.sharing import SimulatedNetwork
from transport.native.records import HEAP_OFFSET, HUGE_PAGE_BYTES
from transport.shm.device_memory import DeviceMemory
from transport.shm.queues import Queue
from transport.shm.segments import bytes_at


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


class Hardware:
    """One replica's processor and memory, and where it is on the network.

    The memory is a real device's, with the same queues, on which nothing may block.

    Attributes:
        hosts: The host of each replica of its device handle.
        senders: The devices that it receives from, by channel.
    """

    def __init__(
        self, replica: int, hosts: Sequence[int], heap_bytes: int, network: SimulatedNetwork
    ) -> None:
        self.replica, self.hosts, self.host = replica, hosts, hosts[replica]
        self.network, self.clock = network, network.clock
        self.cpu = VirtualCpu(self.clock)
        # With more address space than its heap needs, a queue can take any value that the heap can.
        self.memory = DeviceMemory.create_private(2 * (heap_bytes + HUGE_PAGE_BYTES))
        self.heap = bytes_at(self.memory.address + HEAP_OFFSET, heap_bytes)
        self.senders: dict[int, Hardware] = {}
        self._watchers: dict[Action, None] = {}  # an ordered set

    def holder(self, site: Site) -> Hardware | None:
        """The device with the queue that a site uses, unless that is a sender not yet known.

        Values wait at their sender, but those from another host are first fetched to the receiver.
        """
        if site.entry is not Entry.RECEIVE or site.with_host:
            return self
        sender = self.senders.get(site.channel)
        return self if sender and sender.host != self.host else sender

    def queue(self, site: Site) -> Queue:
        if site.entry in (Entry.INFEED, Entry.OUTFEED):
            return self.memory.infeed if site.entry is Entry.INFEED else self.memory.outfeed
        return self.memory.channel(site.channel)

    def watch(self, action: Action) -> None:
        """Schedules an action for the next change of this device's queues."""
        self._watchers[action] = None

    def notify(self) -> None:
        for action in self._watchers:
            self.clock.after(0, action)
        self._watchers.clear()
