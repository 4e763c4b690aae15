"""What a worker does with each message. Runs themselves stay in native code."""

from __future__ import annotations

import contextlib
import logging
import os
import weakref
from collections.abc import Callable, Iterator

from compiler.errors import FailedPreconditionError
from compiler.lir.target import native_target
from compiler.runtime.abi import Entry
from compiler.runtime.program import Site
from replica import machine
from replica.protocol import messages
from replica.protocol.messages import (
    Activity,
    DeviceState,
    Failed,
    Failure,
    Message,
    RunTiming,
    Succeeded,
    WorkerInfo,
)
from replica.thread_queues import SerialExecutor
from replica.worker import reports
from replica.worker.operations import Operations
from replica.worker.programs import Programs
from transport.device.executor import DeviceExecutor
from transport.net.network import PeerNetwork
from transport.shm.device_memory import DeviceMemory
from transport.shm.launch_queue import LaunchQueue
from transport.shm.queues import Queue
from transport.status import Code, DeviceStatus, is_stuck

_log = logging.getLogger("replica.worker")

_ABORT_AGAIN_SECONDS = 0.02
_LOOPBACK = ("tcp://127.", "tcp://[::1]")


class Worker:
    """`handle` never waits for a program or a queue, so probes and stops are always heard.

    Answers go to `send`, which other threads call too.
    """

    def __init__(
        self, send: Callable[[Message], None], threads: int = 1, network: PeerNetwork | None = None
    ) -> None:
        self._send, self._network = send, network
        self._hosts: dict[str, str] = {}  # by network address
        self._memory = DeviceMemory.create()
        self._launcher = LaunchQueue([self._memory])
        self._device: DeviceExecutor | None = None  # made once it is known which replica this is
        self._programs = Programs(self._memory, send)
        self._operations = Operations(self._memory, send)
        self._peers = {self._memory.locator: self._memory}
        self._holders = weakref.WeakValueDictionary[int, DeviceMemory]()  # of each channel's queue
        self._waits = SerialExecutor("replica-run")  # in order, so a stop is answered after its run
        self._probed = self._memory.status()
        self.info = WorkerInfo(
            host=machine.host_name(),
            pid=os.getpid(),
            target=native_target().name,
            threads=threads,
            cores=machine.usable_cores(),
            memory_bytes=machine.usable_memory_bytes(),
            heap_bytes=self._memory.heap_bytes,
            locator=self._memory.locator,
            address=network.address if network else "",
        )

    def handle(self, message: Message) -> None:
        with self._answering_errors(message):
            self._dispatch(message)

    @contextlib.contextmanager
    def _answering_errors(self, message: Message) -> Iterator[None]:
        """Even a fault of our own must be answered, or somebody would wait for ever."""
        try:
            yield
        except Exception as error:
            if request := getattr(message, "request", None):
                _log.debug("%s failed", type(message).__name__, exc_info=True)
                self._send(Failed(request, Failure.of(error)))
            else:
                _log.warning("%s failed: %s", type(message).__name__, error)

    def close(self) -> None:
        self._waits.close()
        self._operations.interrupt_all()
        if self._device:
            self._device.close()
        self._memory.close()

    def _dispatch(self, message: Message) -> None:
        match message:
            case messages.ProbeWorker(request):
                self._send(Succeeded(request, (self._probe(),)))
            case messages.StartRun():
                self._start(message)
            case messages.StopRun(request):
                self._stop(request)
            case messages.DeviceRequest(request, _, operation):
                if isinstance(operation, messages.CountQueues) and self._network and self._device:
                    self._network.deliver_fetched()
                self._operations.serve(request, operation)
            case messages.Load(request):
                self._programs.load(message)
                self._send(Succeeded(request))
            case messages.Unload(slot):
                self._programs.unload(slot)
            case messages.Prepare(request):
                self._prepare(message)
                self._send(Succeeded(request))
            case messages.RouteChannel(channel, sender) if self._device:
                self._route(channel, sender)
            case messages.CallbackResult():
                self._programs.accept(message)
            case messages.SetLogLevel(level):
                logging.getLogger("replica").setLevel(level)
            case messages.SetTiming(heartbeat_seconds=float(seconds)) if self._network:
                # Its patience outlasts the coordinator's, which can tell better who has gone.
                self._network.silence_seconds = 2 * seconds

    def _prepare(self, prepare: messages.Prepare) -> None:
        roster = prepare.membership
        replica = prepare.device % roster.replicas
        if prepare.forget_client:
            self._forget_client()
        if prepare.empty_queues:
            self._memory.reset(name for name in prepare.kept if isinstance(name, int))
        for channel in filter(self._memory.has_channel, prepare.empty_channels):
            self._memory.channel(channel).reset()
        workers = [worker for worker in roster.workers if worker]
        if self._device is None:
            busy = sum(worker.threads for worker in workers if worker.host == self.info.host)
            crowded = busy > self.info.cores
            self._device = DeviceExecutor(
                self._memory, replica, self.info.threads, crowded, self._network
            )
        living = {self.info.locator, *(worker.locator for worker in workers)}
        self._peers = {key: memory for key, memory in self._peers.items() if key in living}
        team = roster.workers[prepare.device - replica :][: roster.replicas]
        members = [worker for worker in team if worker]
        self._device.connect(list(map(self._reach, members)), [worker.host for worker in members])
        self._programs.bind_to(self._device, prepare.device)

    def _forget_client(self) -> None:
        self._operations.interrupt_all()
        self._programs.forget()
        self._memory.release(0, self._memory.heap_bytes)
        if self._device:
            self._device.close()  # with its routes
            self._device = None

    def _reach(self, worker: WorkerInfo) -> DeviceMemory | str:
        if worker.host != self.info.host:
            _check_reachable(worker, self.info)
            self._hosts[worker.address] = worker.host
            return worker.address
        if worker.locator not in self._peers:
            self._peers[worker.locator] = DeviceMemory.attach(worker.locator)
        return self._peers[worker.locator]

    def _route(self, channel: int, sender: WorkerInfo) -> None:
        assert self._device
        source = self._reach(sender)
        # Values from another host are fetched into this device's own queue.
        self._holders[channel] = self._memory if isinstance(source, str) else source
        self._device.route(channel, source)

    def source(self, site: Site) -> Queue:
        if site.entry is Entry.INFEED:
            return self._memory.infeed
        holder = self._memory if site.with_host else self._holders.get(site.channel, self._memory)
        return holder.channel(site.channel)

    def status(self) -> DeviceStatus:
        return self._memory.status()

    def _start(self, start: messages.StartRun) -> None:
        launch = start.launch
        _log.debug("%s run %d", "watching" if launch.already_started else "starting", launch.number)
        if not launch.already_started:
            request = (launch.number, launch.slot, launch.seed, launch.result, launch.arguments)
            self._launcher.start(*request, launch.counters, launch.events)

        def report_end() -> None:
            with self._answering_errors(start):
                if timed := self._await_end():
                    self._send(Succeeded(start.request, (timed,)))

        self._waits.submit(report_end)

    def _await_end(self) -> RunTiming | None:
        """None if the run was stopped. It raises the reason if the run failed."""
        self._launcher.join()
        [outcome] = self._launcher.outcomes()
        assert outcome and self._device
        _log.debug("the run has ended: %s after %d ns", outcome.code.name, outcome.nanoseconds)
        consumed, self._programs.consumed = tuple(self._programs.consumed), []
        if outcome.code is Code.ABORTED:
            return None
        if outcome.code is not Code.OK:
            sites, raised = self._programs.sites(), self._device.failure
            raise reports.explain(self, sites, raised, self._hosts)
        return RunTiming(outcome.nanoseconds, outcome.cycles, consumed)

    def _stop(self, request: int) -> None:
        activity = reports.interrupted(self._memory.status(), self._programs.sites())
        if activity.state is DeviceState.IDLE and not all(self._launcher.outcomes()):
            activity = Activity(DeviceState.COMPUTING)  # it has yet to take up the run
        self._memory.abort()

        def report_stop() -> None:
            while not self._launcher.join(_ABORT_AGAIN_SECONDS):
                self._memory.abort()
            self._send(Succeeded(request, (activity,)))

        self._waits.submit(report_stop)

    def _probe(self) -> Activity:
        before, self._probed = self._probed, self._memory.status()
        return reports.activity(
            self._probed, self._programs.sites(), is_stuck(before, self._probed)
        )


def _check_reachable(peer: WorkerInfo, here: WorkerInfo) -> None:
    if peer.address.startswith(_LOOPBACK) and not here.address.startswith(_LOOPBACK):
        raise FailedPreconditionError(
            f"a worker on {peer.host} listens on {peer.address}, which {here.host} cannot reach; "
            "give it --listen, or --connect with an address that other hosts share"
        )
