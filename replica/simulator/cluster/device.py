"""Answers the coordinator as a worker process does."""

from __future__ import annotations

import contextlib
import functools
import logging
import mmap
from typing import TYPE_CHECKING

import numpy as np

from compiler.errors import InvalidArgumentError, ReplicaError
from compiler.hlo.types import Array
from compiler.lir.target import native_target
from compiler.runtime.abi import Entry
from compiler.runtime.program import Site
from replica.protocol import messages
from replica.protocol.messages import (
    Dequeue,
    Enqueue,
    Failed,
    Failure,
    Message,
    QueueName,
    Succeeded,
    WorkerInfo,
)
from replica.simulator.cluster.processor import VirtualCpu
from replica.simulator.cluster.programs import SharedProgram
from replica.simulator.cluster.queue_calls import QueueCall
from replica.simulator.cluster.run import SimulatedRun
from replica.simulator.fibers import Fiber
from replica.simulator.memory import sparse_memory
from replica.simulator.queues import SimulatedQueue
from replica.worker import reports
from transport.status import Code, DeviceStatus, ExecutorState

if TYPE_CHECKING:
    from replica.simulator.cluster.simulation import Simulation

_log = logging.getLogger("replica.worker")

_NEVER_RUN = DeviceStatus(0, ExecutorState.IDLE, Code.OK, None, None, None, 0, 0, 0)
# Above any that Linux gives, so that a signal meant for a simulated worker reaches no process.
_FIRST_PID = 1 << 24


class SimulatedDevice:
    def __init__(self, world: Simulation, ordinal: int, serial: int) -> None:
        self.world, self.ordinal, self.host = world, ordinal, world.hosts[ordinal]
        self.replica = ordinal % world.replicas
        self.team_hosts = world.hosts[ordinal - self.replica :][: world.replicas]
        self.processor = VirtualCpu(world.clock)
        self._pages = sparse_memory(world.heap_bytes)
        self.heap = np.frombuffer(self._pages, np.uint8)
        self.senders: dict[int, SimulatedDevice] = {}  # by channel
        self._queues: dict[QueueName, SimulatedQueue] = {}
        self._calls: dict[int, QueueCall] = {}  # by token
        self._programs: dict[int, SharedProgram] = {}  # by slot
        self._fiber: tuple[SharedProgram, Fiber] | None = None  # of the last program run
        self._run: SimulatedRun | None = None
        self.info = WorkerInfo(
            host=f"host{self.host}",
            pid=_FIRST_PID + serial,
            target=native_target().name,
            threads=1,
            cores=world.topology.devices_per_host,
            memory_bytes=world.heap_bytes * world.topology.devices_per_host,
            heap_bytes=world.heap_bytes,
            locator=str(ordinal),
        )

    def queue(self, name: QueueName) -> SimulatedQueue:
        if name not in self._queues:
            spelled = name if isinstance(name, str) else f"channel {name}"
            self._queues[name] = SimulatedQueue(spelled, self.world.clock)
        return self._queues[name]

    def source(self, site: Site) -> SimulatedQueue:
        if site.entry is Entry.INFEED:
            return self.queue("infeed")
        return (self if site.with_host else self.senders[site.channel]).queue(site.channel)

    def read(self, offset: int, size: int) -> Array:
        return self.heap[offset : offset + size]

    def writing(self, offset: int, size: int) -> contextlib.nullcontext[Array]:
        return contextlib.nullcontext(self.read(offset, size))

    def status(self) -> DeviceStatus:
        return self._run.status() if self._run else _NEVER_RUN

    def log(self, text: str, *arguments: object) -> None:
        _log.debug("at %.6f s: device %d: " + text, self.world.clock.now, self.ordinal, *arguments)

    def send(self, message: Message) -> None:
        self.processor.when_awake(functools.partial(self.world.from_worker, self, message))

    def answer(self, request: int, outcome: tuple[Message, ...] | Exception) -> None:
        failed = isinstance(outcome, Exception)
        self.send(Failed(request, Failure.of(outcome)) if failed else Succeeded(request, outcome))  # type: ignore[arg-type]

    def report_failure(self, raised: BaseException | None) -> None:
        assert self._run
        self.answer(self._run.request, reports.explain(self, self._run.sites, raised, {}))

    def end(self) -> None:
        if self._run:
            self._run.stop()
        self._run = self._fiber = None
        self._programs.clear()
        self._queues.clear()

    def handle(self, message: Message) -> None:
        try:
            if (results := self._dispatch(message)) is not None:
                self.answer(message.request, results)  # type: ignore[attr-defined]
        except (ReplicaError, MemoryError) as error:
            self.answer(message.request, error)  # type: ignore[attr-defined]

    def _dispatch(self, message: Message) -> tuple[Message, ...] | None:
        """The results, if the message is to be answered now."""
        run, sites = self._run, self._run.sites if self._run else ()
        match message:
            case messages.ProbeWorker():
                return (reports.activity(self.status(), sites, bool(run and run.probe_is_stuck())),)
            case messages.DeviceRequest(request, _, Enqueue() | Dequeue() as operation):
                self._use_queue(request, operation)
            case messages.DeviceRequest(_, _, operation):
                return self._do(operation)
            case messages.StartRun():
                self._start(message)
            case messages.StopRun():
                activity = reports.interrupted(self.status(), sites)
                if run:
                    run.stop()
                return (activity,)
            case messages.Load(_, slot):
                self._programs[slot] = shared = self.world.shared(message)
                self.log("loaded %s into slot %d", shared.program.name, slot)
                return ()
            case messages.Unload(slot) if slot in self._programs:
                del self._programs[slot]
                self.log("unloaded slot %d", slot)
            case messages.Prepare(empty_channels=channels, empty_queues=empties_all):
                for name in list(self._queues) if empties_all else channels:
                    self.queue(name).reset()
                return ()
            case messages.RouteChannel(channel, sender):
                self.senders[channel] = self.world.workers[int(sender.locator)]
                if run:
                    run.retry()
            case messages.CallbackResult() if run:
                run.accept(message)
        return None

    def _start(self, start: messages.StartRun) -> None:
        self.log("starting run %d", start.launch.number)
        program = self._programs[start.launch.slot]
        if not self._fiber or self._fiber[0] is not program:
            self._fiber = program, program.new_fiber(self.replica)
        self._run = SimulatedRun(self, start, *self._fiber)
        self._run.begin()

    def _do(self, operation: Message) -> tuple[Message, ...]:
        match operation:
            case messages.Read(offset, size):
                return (messages.Write(offset, self.read(offset, size).copy()),)
            case messages.Write(offset, data):
                source = np.frombuffer(data, np.uint8)
                self.heap[offset : offset + len(source)] = source
            case messages.CloseInfeed():
                self.queue("infeed").close()
            case messages.CountQueues(names):
                return tuple(self.queue(name).count() for name in names)
            case messages.EmptyQueues(names):
                for name in names:
                    self.queue(name).reset()
            case messages.Interrupt(token) if token in self._calls:
                self._calls[token].interrupt()
            case messages.Interrupt():
                pass  # the call has ended by itself
            case messages.Release(offset, size):
                skipped = -offset % mmap.PAGESIZE
                if (whole := (size - skipped) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
                    self._pages.madvise(mmap.MADV_DONTNEED, offset + skipped, whole)
            case _:
                raise InvalidArgumentError(f"a worker cannot serve {operation!r:.200}")
        return ()

    def _use_queue(self, request: int, operation: Enqueue | Dequeue) -> None:
        def answer(outcome: tuple[Message, ...] | ReplicaError) -> None:
            del self._calls[operation.token]
            self.answer(request, outcome)

        if isinstance(operation, Enqueue) and operation.values.files:
            from replica.data.worker_files import read_rows

            values = read_rows(operation.values)
            operation = Enqueue(operation.token, operation.queue, values, operation.timeout)
        call = QueueCall(operation, self.queue(operation.queue), self.world.clock, answer)
        self._calls[operation.token] = call
        call.attempt()
