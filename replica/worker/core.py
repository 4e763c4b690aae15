"""`Worker`: the handler of the coordinator's messages, over a real or a simulated device."""

from __future__ import annotations

import functools
import hashlib
import logging
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.runtime.abi import Entry
from compiler.runtime.program import Program, Site
from replica.device_access import SharedAccess
from replica.protocol import messages
from replica.protocol.messages import Failed, Failure, Launch, Load, Message, Succeeded, WorkerInfo
from replica.protocol.roster import Roster
from replica.worker import reports
from replica.worker.calls import HostCalls, QueueCall
from replica.worker.sources import Sources
from transport.shm.device_memory import DeviceMemory
from transport.shm.launch_queue import Outcome
from transport.status import Code, ExecutorStatus, is_stuck

LOG = logging.getLogger("replica.worker")

OnRunEnd: TypeAlias = Callable[[Outcome, BaseException | None], None]
_Results: TypeAlias = tuple[Message, ...]  # of a `Succeeded`


class WorkerDevice(Protocol):
    """The memory and the processor that a `Worker` controls. No method waits for a program."""

    memory: DeviceMemory

    def prepare(self, prepare: messages.Prepare) -> None:
        """Connects to the other replicas. No run is going on."""

    def load(self, load: Load, calls: HostCalls) -> Program:
        """Makes a program ready to start. Its host calls go to `calls`."""

    def unload(self, slot: int) -> None: ...

    def route(self, channel: int, sender: WorkerInfo) -> DeviceMemory:
        """Says who sends on a channel, even during a run. Returns where its values will wait."""

    def start(self, launch: Launch, on_end: OnRunEnd) -> None:
        """Starts a run. `on_end` gets its outcome, and what a host call last raised."""

    def stop(self, on_stopped: Callable[[], None]) -> None:
        """Aborts any run, and calls `on_stopped` after that run's `on_end`."""

    def status(self) -> ExecutorStatus: ...

    def serve(self, call: QueueCall) -> None:
        """Carries out a call on a queue in the background."""

    def deliver_fetched(self) -> None:
        """Puts the values that have come from other hosts in their queues."""

    def close(self) -> None: ...


class Worker:
    """Answers the coordinator's messages for one device.

    `handle` never waits for a program or a queue, so probes and stops are always answered. Answers
    go to `send`, which the device's threads call too.
    """

    def __init__(
        self,
        device: WorkerDevice,
        send: Callable[[Message], None],
        log: logging.Logger | logging.LoggerAdapter[logging.Logger] = LOG,
    ) -> None:
        self._device, self._send, self._log = device, send, log
        self._memory, self._access = device.memory, SharedAccess(device.memory)
        self._host_calls: HostCalls | None = None  # set while the device is prepared
        self._deferred: dict[int, Load] = {}  # by slot, until the device is prepared
        self._sites: dict[int, Sequence[Site]] = {}  # by slot
        self._queue_calls: dict[int, QueueCall] = {}  # by token
        self._roster = Roster().to_bytes()
        self._data = Sources()
        self._senders: dict[int, WorkerInfo] = {}  # by channel; they may have joined since
        self._sources = weakref.WeakValueDictionary[int, DeviceMemory]()  # by channel
        self._last_probe = device.status()

    def handle(self, message: Message) -> None:
        self._answer(getattr(message, "request", 0), self._dispatch, message)

    def close(self) -> None:
        self._interrupt_queue_calls()
        self._data.close_all()
        self._device.close()

    def _answer(
        self, request: int, act: Callable[..., _Results | None], *arguments: object
    ) -> None:
        """Answers a request with what `act` returns, unless that is None, or with what it raises.

        Even a bug must be answered, or the client would wait for ever.
        """
        try:
            if (results := act(*arguments)) is not None:
                self._send(Succeeded(request, results))
        except Exception as error:
            if request:
                self._log.debug("a request failed", exc_info=True)
                self._send(Failed(request, Failure.of(error)))
            else:
                self._log.warning("%s failed: %s", type(arguments[0]).__name__, error)

    def _dispatch(self, message: Message) -> _Results | None:
        """Acts on a message. Returns the results of its answer, if that is to be sent now."""
        device = self._device
        match message:
            case messages.ProbeWorker():
                before, self._last_probe = self._last_probe, (status := device.status())
                return (reports.activity(status, self._current_sites(), is_stuck(before, status)),)
            case messages.DeviceRequest(request, _, operation):
                return self._operate(request, operation)
            case messages.StartRun(request, launch):
                verb = "watching" if launch.already_started else "starting"
                self._log.debug("%s run %d", verb, launch.number)
                device.start(launch, functools.partial(self._answer, request, self._end_run))
            case messages.StopRun(request):
                activity = reports.final_activity(device.status(), self._current_sites())
                device.stop(functools.partial(self._send, Succeeded(request, (activity,))))
            case messages.Load():
                self._load(message)
                return ()
            case messages.Unload(slot):
                self._unload(slot)
            case messages.Prepare():
                self._prepare(message)
                return ()
            case messages.RouteChannel(channel, sender) if self._host_calls:
                self._senders[channel] = sender
                self._sources[channel] = device.route(channel, sender)
            case messages.CallbackResult() if self._host_calls:
                self._host_calls.accept(message)
        return None

    def _operate(self, request: int, operation: Message) -> _Results | None:
        """Serves a client that cannot map this device's memory."""
        access = self._access
        match operation:
            case messages.Enqueue() | messages.Dequeue():
                self._start_queue_call(request, operation)
                return None
            case messages.Feed(token, header):
                enqueue = messages.Enqueue(token, "infeed", header, None)
                self._start_queue_call(request, enqueue, self._data.batches(operation))
                return None
            case messages.OpenSource():
                self._data.open(operation)
            case messages.CloseSource(key):
                self._data.close(key)
            case messages.Interrupt(token):
                if interrupted := self._queue_calls.get(token):
                    interrupted.interrupt()
            case messages.Read(ranges):
                parts = [access.read(*each) for each in ranges]
                stream = parts[0] if len(parts) == 1 else np.concatenate(parts)
                return (messages.Write(ranges, stream),)
            case messages.Write(ranges, data):
                source = np.frombuffer(data, np.uint8)
                for offset, size in ranges:
                    access.read(offset, size).data[:], source = source[:size].data, source[size:]
            case messages.Hash(packed):
                hashed, numbers = hashlib.sha256(), memoryview(packed).cast("Q")
                for offset, size in zip(numbers[::2], numbers[1::2]):
                    hashed.update(access.read(offset, size).data)
                return (messages.Digest(hashed.digest()),)
            case messages.Release(offset, size) if offset >= 0:
                access.release(offset, size)
            case messages.CloseInfeed():
                access.close_infeed()
            case messages.CountQueues(names):
                self._device.deliver_fetched()
                return tuple(map(access.count, names))
            case messages.EmptyQueues(names):
                access.empty(names)
            case _:
                raise InvalidArgumentError(f"a worker cannot serve {operation!r:.200}")
        return ()

    def _start_queue_call(
        self,
        request: int,
        operation: messages.Enqueue | messages.Dequeue,
        later: Iterable[messages.Values] = (),
    ) -> None:
        on_end = functools.partial(self._answer, request, self._end_queue_call, operation.token)
        call = self._queue_calls[operation.token] = QueueCall(
            operation, self._access, on_end, later
        )
        self._device.serve(call)

    def _end_queue_call(self, token: int) -> _Results:
        return self._queue_calls.pop(token).results()

    def _interrupt_queue_calls(self) -> None:
        for call in list(self._queue_calls.values()):
            call.interrupt()

    def _prepare(self, prepare: messages.Prepare) -> None:
        if prepare.forget_client:
            self._interrupt_queue_calls()
            self._data.close_all()
            for slot in [*self._deferred, *self._sites]:
                self._unload(slot)
            self._access.release(0, self._memory.heap_bytes)
            self._host_calls = None
        if prepare.empty_queues:
            self._memory.reset(name for name in prepare.kept if isinstance(name, int))
        self._access.empty(prepare.empty_channels)
        self._device.prepare(prepare)
        self._host_calls = self._host_calls or HostCalls(prepare.device, self._send)
        for slot, load in list(self._deferred.items()):
            self._load(load)
            del self._deferred[slot]
        self._roster = prepare.roster

    def _load(self, load: Load) -> None:
        if self._host_calls is None:
            self._deferred[load.slot] = load
            return
        program = self._device.load(load, self._host_calls)
        self._sites[load.slot] = program.sites
        self._log.debug("loaded %s into slot %d", program.name, load.slot)

    def _unload(self, slot: int) -> None:
        self._deferred.pop(slot, None)
        if (sites := self._sites.pop(slot, None)) is not None:
            self._device.unload(slot)
            self._drop_unused_channels(sites)
            self._log.debug("unloaded slot %d", slot)

    def _drop_unused_channels(self, sites: Sequence[Site]) -> None:
        """A channel to or from the host stays, as the client may be using it at any time."""
        if sent := {s.channel for s in sites if s.entry is Entry.SEND and not s.with_host}:
            used = {site.channel for others in self._sites.values() for site in others}
            for channel in sent - used:
                if not len(self._memory.channel(channel)):
                    self._memory.drop_channel(channel)

    def _current_sites(self) -> Sequence[Site]:
        return self._sites.get(self._memory.control.request.slot, ())

    def _peek(self, site: Site) -> Shape | None:
        if site.entry is Entry.INFEED:
            return self._memory.infeed.peek()
        source = None if site.with_host else self._sources.get(site.channel)
        return (source or self._memory).channel(site.channel).peek()

    def _end_run(self, outcome: Outcome, raised: BaseException | None) -> _Results | None:
        """The answer to a `StartRun`: none if the run was stopped, and an error if it failed."""
        self._log.debug("the run has ended: %s after %d ns", outcome.code.name, outcome.nanoseconds)
        consumed = self._host_calls.take_consumed() if self._host_calls else ()
        if outcome.code is Code.ABORTED:
            return None
        if outcome.code is not Code.OK:
            status, sites = self._device.status(), self._current_sites()
            roster = Roster.from_bytes(self._roster)
            hosts = dict(zip(roster.addresses, roster.hosts))
            hosts |= {sender.address: sender.host for sender in self._senders.values()}
            raise reports.run_error(status, sites, raised, self._peek, hosts)
        return (messages.RunTiming(outcome.nanoseconds, outcome.cycles, consumed),)
