"""`Simulation`: the real coordinator core and worker cores, joined by a simulated network."""

from __future__ import annotations

import functools
import itertools
import logging
import math
import mmap
import random
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from compiler.lir.target import native_target
from placer.placement import WorkerLocation
from placer.topology import Topology
from replica.coordinator import events
from replica.coordinator.core import Coordinator
from replica.coordinator.settings import Timing
from replica.faults import Crash, Partition, ScheduledFault, SlowLink
from replica.machine import usable_memory_bytes
from replica.protocol import messages
from replica.protocol.messages import Load, Message, Offer
from replica.simulator.clock import DeferredCall, VirtualClock
from replica.simulator.cluster.device import SimulatedDevice
from replica.simulator.cluster.programs import SharedProgram
from replica.simulator.network.link_load import Fabric
from replica.simulator.network.sharing import SimulatedNetwork
from replica.worker.core import LOG, Worker

_RESTART_SECONDS = 0.5  # from a worker's end until its successor says hello
_STEPS_PER_ADVANCE = 64  # of the clock, between looks at what other threads want
# Above any that Linux gives, so that a signal meant for a simulated worker reaches no process.
_FIRST_PID = 1 << 24


class Simulation:
    """A whole simulated cluster. The coordinator and the client are on the first host.

    Nothing here reads a real clock or starts a thread, so its history follows from its seed.

    Attributes:
        hosts: The latest host of each device ordinal.
        devices: The latest device of each ordinal, living or not.
        deliver: Gives a message to the client.
    """

    def __init__(self, topology: Topology, replicas: int, devices: int, seed: int) -> None:
        self._topology, self._replicas = topology, replicas
        self.hosts = topology.place(replicas, devices)
        self._heap_bytes = usable_memory_bytes() // devices // mmap.PAGESIZE * mmap.PAGESIZE
        self.clock = VirtualClock()
        fabric = Fabric(topology, max(self.hosts) + 1)
        self._network = SimulatedNetwork(fabric, self.clock, random.Random(f"jitter {seed}"))
        self._latencies = [fabric.latency(0, host) for host in range(fabric.hosts)]
        self.deliver: Callable[[Message], None] = lambda _: None
        self.devices: dict[int, SimulatedDevice] = {}
        self._workers: dict[SimulatedDevice, Worker] = {}  # the living
        self._pids = itertools.count(_FIRST_PID)
        self._coordinator = Coordinator(
            replicas, devices, Timing.from_environment(), 0, self._locate
        )
        self._deadline: float | None = 0.0  # the coordinator's, if it is known
        self._has_delivered = False
        self._programs = weakref.WeakValueDictionary[int, SharedProgram]()  # by their bytes' id
        self._last_arrivals = defaultdict[tuple[int, bool], float](float)  # by device and direction
        self._busy_until = {True: 0.0, False: 0.0}  # the first host's link, by direction
        self._offered = Counter(self.hosts)  # the devices of each host
        self._loads = Counter(self.hosts)  # and its workers
        self._handle_hosts: dict[int, tuple[int, ...]] = {}
        self._uncrowd: dict[SimulatedDevice, DeferredCall] = {}
        self._absent: set[int] = set()  # the hosts whose offers have ended
        self._killed = weakref.WeakSet[SimulatedDevice]()
        self._start_seconds = 0.0
        for host in sorted(self._offered):
            self._offer(host)
        self._start_seconds = _RESTART_SECONDS

    @property
    def _tick_at(self) -> float:
        """The coordinator's deadline. Finding it takes a look at each handle and each vacancy."""
        if self._deadline is None:
            self._deadline = self._coordinator.next_deadline
        return self._deadline

    @property
    def next_time(self) -> float:
        return min(self.clock.next_time, max(self._tick_at, self.clock.now))

    def advance(self, limit: float) -> None:
        """Does what is due at `next_time`, and more up to `limit` while the client gets nothing."""
        clock, self._has_delivered = self.clock, False
        if clock.next_time > self._tick_at:
            clock.now = max(self._tick_at, clock.now)
            return self._handle(events.Tick())
        for _ in range(_STEPS_PER_ADVANCE):
            clock.step()
            if self._has_delivered or not clock.work or clock.next_time > min(limit, self._tick_at):
                return

    def from_client(self, message: Message) -> None:
        self._handle(events.FromClient(message))

    def schedule(self, fault: ScheduledFault) -> None:
        """Has a fault happen, with its times counted from now."""

        def begin() -> None:
            if (undo := self._apply(fault)) and fault.end < math.inf:
                self.clock.after(fault.end - fault.start, undo)

        self.clock.after(fault.start, begin, is_work=False)

    def close(self) -> None:
        for device in list(self._workers):
            self._kill(device)
        self.devices.clear()
        self.clock.clear()

    def _apply(self, fault: ScheduledFault) -> DeferredCall | None:
        """Starts a fault. Returns the action that ends it, if there is one."""
        if issubclass(fault.kind, Partition):
            return self._network.partition(frozenset(fault.targets))
        [target] = fault.targets
        if issubclass(fault.kind, SlowLink):
            return self._network.slow(target, fault.factor)
        device = self.devices[target]
        if not issubclass(fault.kind, Crash):
            return device.cpu.slow(fault.factor)
        if device in self._workers:
            self._kill(device)
            self._to_coordinator(device, events.Exited(target, "was killed by a simulated crash"))
        return None

    def _handle(self, event: events.Event) -> None:
        actions = self._coordinator.handle(event, self.clock.now)
        self._deadline = None
        for action in actions:
            match action:
                case events.ToWorker(ordinal, message):
                    self._to_worker(self.devices[ordinal], message)
                case events.ToClient(message):
                    self._has_delivered = True
                    self.deliver(message)
                case events.Kill(ordinal):
                    self._kill(self.devices[ordinal])
                    self.clock.after(0, functools.partial(self._check_host, self.hosts[ordinal]))
                case events.Spawn(ordinal, offer) if offer:
                    self._spawn(ordinal, int(offer))
                case events.Log(level, text, logger):
                    logging.getLogger(logger).log(level, "at %.6f s: %s", self.clock.now, text)

    def _locate(self, hosts: Sequence[str]) -> list[WorkerLocation]:
        rack_of = self._topology.rack_of
        return [WorkerLocation(h, f"rack{rack_of(int(h.removeprefix('host')))}") for h in hosts]

    def _offer(self, host: int) -> None:
        self._absent.discard(host)
        memory = int(self._topology.host_memory or sys.maxsize)
        offer = Offer(str(host), f"host{host}", self._offered[host], native_target().name, memory)
        self._handle(events.OfferMade(offer))

    def _check_host(self, host: int) -> None:
        """A host that is cut off when one of its workers is given up has fallen silent with it."""
        if host not in self._absent and self._network.is_divided((0, host)):
            self._absent.add(host)
            self._handle(events.OfferEnded(str(host), "went with its host, which is cut off"))
            self._network.when_connected((0, host), functools.partial(self._offer, host))

    def _hosts_of(self, handle: int) -> tuple[int, ...]:
        if handle not in self._handle_hosts:
            first = handle * self._replicas
            self._handle_hosts[handle] = tuple(self.hosts[first : first + self._replicas])
        return self._handle_hosts[handle]

    def _move(self, ordinal: int, host: int) -> None:
        """The workers of a host that has more of them than devices share its devices' time."""
        before, self.hosts[ordinal] = self.hosts[ordinal], host
        self._handle_hosts.pop(ordinal // self._replicas, None)
        self._loads[before] -= 1
        self._loads[host] += 1
        for device in self._workers:
            if device.host in (before, host):
                self._share_time(device)

    def _share_time(self, device: SimulatedDevice) -> None:
        if undo := self._uncrowd.pop(device, None):
            undo()
        if (factor := self._loads[device.host] / self._topology.devices_per_host) > 1:
            self._uncrowd[device] = device.cpu.slow(factor)

    def _spawn(self, ordinal: int, host: int) -> None:
        def start() -> None:
            self._check_host(host)
            if self.devices[ordinal] is device and device not in self._killed:
                self._share_time(device)
                log = _WorkerLog(self.clock, self._coordinator.device_name(ordinal))
                self._workers[device] = Worker(device, send, log)
                self._to_coordinator(device, events.Joined(ordinal, device.info))

        def send(message: Message) -> None:
            device.cpu.when_unpaused(functools.partial(self._from_worker, device, message))

        if host != self.hosts[ordinal]:
            self._move(ordinal, host)
        device = self.devices[ordinal] = self._new_device(ordinal)
        self.clock.after(self._start_seconds, start)

    def _new_device(self, ordinal: int) -> SimulatedDevice:
        handle, replica = divmod(ordinal, self._replicas)
        info = messages.WorkerInfo(
            host=f"host{self.hosts[ordinal]}",
            pid=next(self._pids),
            target=native_target().name,
            threads=1,
            cores=self._topology.devices_per_host,
            memory_bytes=self._heap_bytes * len(self.hosts),  # all heaps lie on this machine
            heap_bytes=self._heap_bytes,
            locator=str(ordinal),
        )
        where = (replica, self.hosts[ordinal]), functools.partial(self._hosts_of, handle)
        return SimulatedDevice(info, *where, self._network, self.devices, self._share_program)

    def _share_program(self, load: Load) -> SharedProgram:
        program = self._programs.get(id(load.program)) or SharedProgram(load, self._network)
        self._programs[id(load.program)] = program
        return program

    def _kill(self, device: SimulatedDevice) -> None:
        self._killed.add(device)
        self._uncrowd.pop(device, None)
        if worker := self._workers.pop(device, None):
            worker.close()

    def _to_worker(self, device: SimulatedDevice, message: Message) -> None:
        def handle() -> None:
            if worker := self._workers.get(device):
                worker.handle(message)
                if not isinstance(message, messages.ProbeWorker):
                    device.notify()  # it may have reset, closed or rerouted a queue

        arrive = functools.partial(device.cpu.when_unpaused, handle)
        self._carry(device, True, _payload_bytes(message), arrive)

    def _from_worker(self, device: SimulatedDevice, message: Message) -> None:
        if device in self._workers:
            self._to_coordinator(device, events.FromWorker(device.ordinal, message))

    def _to_coordinator(self, device: SimulatedDevice, event: events.Event) -> None:
        def arrive() -> None:
            is_void = device in self._killed and isinstance(event, events.Joined)
            if self.devices[device.ordinal] is device and not is_void:
                self._handle(event)

        nbytes = _payload_bytes(event.message) if isinstance(event, events.FromWorker) else 0
        self._carry(device, False, nbytes, arrive)

    def _carry(
        self, device: SimulatedDevice, to_worker: bool, nbytes: int, arrive: DeferredCall
    ) -> None:
        """Delivers in order for each worker. Payloads take turns on the first host's link."""
        network, host, sent = self._network, device.host, self.clock.now
        if nbytes and host:
            rate = min(network.bandwidth_between(0, host), self._topology.encryption)
            sent = max(sent, self._busy_until[to_worker]) + nbytes / rate
            self._busy_until[to_worker] = sent
        stream = device.ordinal, to_worker
        time = max(self._last_arrivals[stream], sent + self._latencies[host])
        self._last_arrivals[stream] = time
        self.clock.at(time, functools.partial(network.when_connected, (0, host), arrive))


class _WorkerLog(logging.LoggerAdapter[logging.Logger]):
    """Starts each line with the virtual time and the device."""

    def __init__(self, clock: VirtualClock, device_name: str) -> None:
        super().__init__(LOG)
        self._clock, self._device_name = clock, device_name

    def process(self, msg: str, kwargs: Any) -> tuple[str, Any]:
        return f"at {self._clock.now:.6f} s: {self._device_name}: {msg}", kwargs


def _payload_bytes(message: Message) -> int:
    """The size of the arrays that a transfer or a feed carries."""
    match message:
        case messages.DeviceRequest(operation=inner) | messages.Enqueue(values=inner):
            return _payload_bytes(inner)
        case messages.Succeeded(results=[inner]):
            return _payload_bytes(inner)
        case messages.Write(data=data):
            return len(data)
        case messages.Values(leaves=leaves):
            return sum(leaf.nbytes for leaf in leaves)
    return 0
