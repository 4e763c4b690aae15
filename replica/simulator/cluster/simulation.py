"""The real coordinator core among simulated workers. It and the client live on the first host."""

from __future__ import annotations

import functools
import itertools
import logging
import mmap
import random
import weakref
from collections import defaultdict
from collections.abc import Callable

from placer.topology import Topology
from replica.coordinator import events
from replica.coordinator.core import Coordinator
from replica.coordinator.timing import Timing
from replica.machine import usable_memory_bytes
from replica.protocol import messages
from replica.protocol.messages import Load, Message
from replica.simulator.clock import Action, VirtualClock
from replica.simulator.cluster.device import SimulatedDevice
from replica.simulator.cluster.programs import SharedProgram
from replica.simulator.cluster.run import SimulatedRun
from replica.simulator.network.link_load import Fabric
from replica.simulator.network.sharing import SimulatedNetwork

RESTART_SECONDS = 0.5  # from a worker's end until its successor says hello
_BURST = 64  # events between looks at what other threads want


class Simulation:
    """Nothing here reads a real clock or starts a thread, so its history follows from its seed.

    Attributes:
        workers: The present or last worker of each device.
        deadlines: Of the runs with a timeout, by number.
        computing: The run, and its stretch, whose native code has the thread just now.
    """

    def __init__(self, topology: Topology, replicas: int, devices: int, seed: int) -> None:
        self.topology, self.replicas = topology, replicas
        self.hosts = topology.place(replicas, devices)
        self.heap_bytes = usable_memory_bytes() // devices // mmap.PAGESIZE * mmap.PAGESIZE
        self.clock = VirtualClock()
        fabric = Fabric(topology, max(self.hosts) + 1)
        self.network = SimulatedNetwork(fabric, self.clock, random.Random(f"jitter {seed}"))
        self._latencies = [fabric.latency(0, host) for host in range(fabric.hosts)]
        self.deliver: Callable[[Message], None] = lambda _: None
        self.workers: dict[int, SimulatedDevice] = {}
        self.deadlines: dict[int, float] = {}
        self.computing: tuple[SimulatedRun, int] | None = None
        self._living: set[SimulatedDevice] = set()
        self._serials = itertools.count()
        self._core = Coordinator(replicas, devices, Timing.from_environment())
        self._tick_at, self._has_delivered = 0.0, False
        self._programs = weakref.WeakValueDictionary[int, SharedProgram]()  # by their bytes' id
        self._last_arrivals = defaultdict[tuple[int, bool], float](float)  # by device and direction
        self._busy_until = {True: 0.0, False: 0.0}  # the first host's link, by direction
        for device in range(devices):
            self._spawn(device)

    @property
    def next_time(self) -> float:
        return min(self.clock.next_time, max(self._tick_at, self.clock.now))

    def advance(self, limit: float) -> None:
        """Does what is due at `next_time`, and goes on up to `limit` while nobody need be told."""
        clock, self._has_delivered = self.clock, False
        if clock.next_time > self._tick_at:
            clock.now = max(self._tick_at, clock.now)
            return self._handle(events.Tick())
        for _ in range(_BURST):
            clock.step()
            if self._has_delivered or not clock.work or clock.next_time > min(limit, self._tick_at):
                return

    def from_client(self, message: Message) -> None:
        if isinstance(message, messages.SubmitRun) and message.timeout is not None:
            number = message.launches[0].number
            self.deadlines[number] = deadline = self.clock.now + message.timeout
            self.clock.at(deadline, lambda: self.deadlines.pop(number), is_work=False)
        self._handle(events.FromClient(message))

    def from_worker(self, worker: SimulatedDevice, message: Message) -> None:
        if worker in self._living:
            event = events.FromWorker(worker.ordinal, message)
            self._report(worker, event, _payload_bytes(message))

    def shared(self, load: Load) -> SharedProgram:
        program = self._programs.get(id(load.program)) or SharedProgram(load, self.network)
        self._programs[id(load.program)] = program
        return program

    def crash(self, device: int) -> None:
        if (worker := self.workers[device]) in self._living:
            self._kill(worker)
            self._report(worker, events.Exited(device, "was killed by a simulated crash"))

    def close(self) -> None:
        for worker in list(self._living):
            self._kill(worker)
        self.workers.clear()
        self.clock.clear()

    def _handle(self, event: events.Event) -> None:
        actions = self._core.handle(event, self.clock.now)
        self._tick_at = self._core.next_deadline
        for action in actions:
            match action:
                case events.ToWorker(device, message):
                    self._to_worker(self.workers[device], message)
                case events.ToClient(message):
                    self._has_delivered = True
                    self.deliver(message)
                case events.Kill(device):
                    self._kill(self.workers[device])
                case events.Spawn(device):
                    self._spawn(device, RESTART_SECONDS)
                case events.Log(level, text, logger):
                    logging.getLogger(logger).log(level, "at %.6f s: %s", self.clock.now, text)

    def _spawn(self, device: int, seconds: float = 0.0) -> None:
        def start() -> None:
            if self.workers[device] is worker:
                self._living.add(worker)
                self._report(worker, events.Joined(device, worker.info))

        worker = self.workers[device] = SimulatedDevice(self, device, next(self._serials))
        self.clock.after(seconds, start)

    def _kill(self, worker: SimulatedDevice) -> None:
        self._living.discard(worker)
        worker.end()

    def _to_worker(self, worker: SimulatedDevice, message: Message) -> None:
        def handle() -> None:
            if worker in self._living:
                worker.handle(message)

        hear = functools.partial(worker.processor.when_awake, handle)
        self._carry(worker, True, _payload_bytes(message), hear)

    def _report(self, worker: SimulatedDevice, event: events.Event, nbytes: int = 0) -> None:
        def hear() -> None:
            if self.workers[worker.ordinal] is worker:
                self._handle(event)

        self._carry(worker, False, nbytes, hear)

    def _carry(
        self, worker: SimulatedDevice, is_outward: bool, nbytes: int, arrive: Action
    ) -> None:
        """In order for each worker. Payloads take turns on the first host's link."""
        network, host, sent = self.network, worker.host, self.clock.now
        if nbytes and host:
            rate = min(network.bandwidth_between(0, host), self.topology.encryption)
            sent = max(sent, self._busy_until[is_outward]) + nbytes / rate
            self._busy_until[is_outward] = sent
        lane = worker.ordinal, is_outward
        time = max(self._last_arrivals[lane], sent + self._latencies[host])
        self._last_arrivals[lane] = time
        self.clock.at(time, functools.partial(network.when_connected, (0, host), arrive))


def _payload_bytes(message: Message) -> int:
    """Of the arrays that a transfer or feed carries."""
    match message:
        case messages.DeviceRequest(operation=inner) | messages.Enqueue(values=inner):
            return _payload_bytes(inner)
        case messages.Succeeded(results=[inner]):
            return _payload_bytes(inner)
        case messages.Write(data=data):
            return len(data)
        case messages.Values(leaves=leaves):
            return sum(len(leaf) if isinstance(leaf, bytes) else leaf.nbytes for leaf in leaves)
    return 0
