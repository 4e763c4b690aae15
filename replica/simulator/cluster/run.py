"""One run on one simulated device: stretches of real compiled code, and the sites between them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from compiler.errors import ResourceExhaustedError
from compiler.runtime import abi, host_calls
from compiler.runtime.abi import Entry
from compiler.runtime.program import Site
from replica.protocol import packing
from replica.protocol.messages import Callback, CallbackResult, Consumed, RunTiming, StartRun
from replica.simulator.cluster.programs import SharedProgram
from replica.simulator.cluster.recording import RunRecorder
from replica.simulator.cluster.rendezvous import Rendezvous
from replica.simulator.fibers import ENDED, Fiber
from replica.simulator.network.link_load import round_load
from replica.simulator.queues import QueueFastPath, RowFormat, SimulatedQueue
from transport.collectives.plan import PairReads, Traffic
from transport.status import Code, DeviceStatus, ExecutorState

if TYPE_CHECKING:
    from replica.simulator.cluster.device import SimulatedDevice

MAX_STRETCH_SECONDS = 60.0  # of real time, during which the virtual clock cannot move
# A feed that is ready is served up to this much early, which spares most of the turns of a step.
_RUN_AHEAD_PICOSECONDS = 100_000_000


class SimulatedRun:
    """A stretch is computed at once, and its virtual time is spent before its site is entered."""

    def __init__(
        self, worker: SimulatedDevice, start: StartRun, program: SharedProgram, fiber: Fiber
    ) -> None:
        self._worker, self.request, self._launch = worker, start.request, start.launch
        self._program, self._fiber, self.sites = program, fiber, program.program.sites
        self._clock, self._processor = worker.world.clock, worker.processor
        self._activity, self._code = ExecutorState.COMPUTING, Code.OK
        self._site: int | None = None  # the last entered
        self._next = ENDED
        self._visits = [0] * len(self.sites)
        self._progress, self._probed = 0, -1
        self._taps, self._served = (QueueFastPath * len(self.sites))(), 0
        self._tapped: list[SimulatedQueue] = []
        self._meeting: Rendezvous | None = None
        self._is_fetching = self._has_fetched = False
        self._consumed: list[Consumed] = []
        self._began = self._arrived = self._left = self._clock.now
        self._calls, self._paid = fiber.meter(program.picoseconds), 0
        self._recording: RunRecorder | None = None

    def begin(self) -> None:
        launch, heap, runtime = self._launch, self._worker.heap, self._fiber.runtime
        if launch.counters is not None or launch.events >= 0:
            self._recording = RunRecorder(self._program, launch, heap, self._calls)
        runtime.events = self._recording.events_address if self._recording else 0
        base = heap.ctypes.data
        arguments = [base + offset for offset in memoryview(launch.arguments).cast("Q")]
        results = [base + launch.result + offset for offset in self._program.result_offsets]
        self._fiber.start(arguments, results, launch.seed)
        self._tap_feeds()
        self._go_on()

    def stop(self, code: Code = Code.ABORTED) -> None:
        if self._activity is not ExecutorState.IDLE:
            self._worker.log("the run has ended: %s", code.name)
            if self._recording:
                if code is not Code.OK and self._activity is ExecutorState.COMPUTING:
                    self._recording.note_stretch(self._left, self._clock.now, is_whole=False)
                self._recording.close(self._clock.now, code is Code.OK)
            self._activity, self._code = ExecutorState.IDLE, code
            self._processor.abandon()
            if self._meeting:
                self._meeting.leave(self._worker.replica)

    def status(self) -> DeviceStatus:
        site, peer = self._site, self._meeting.absentee() if self._meeting else None
        visits = 0 if site is None else self._visits[site] + self._taps[site].served
        where = site, peer, None, visits, self._progress, 0
        return DeviceStatus(self._launch.number, self._activity, self._code, *where)

    def probe_is_stuck(self) -> bool:
        """Whether it has been in one wait since the last probe, with nothing on its way."""
        before, self._probed = self._probed, self._progress
        is_served = self._is_fetching or (self._meeting and self._meeting.absentee() is None)
        return (
            self._activity is ExecutorState.WAITING and before == self._progress and not is_served
        )

    def interrupt_if_overdue(self, real_seconds: float) -> None:
        """From another thread, while a stretch is being computed."""
        if real_seconds > MAX_STRETCH_SECONDS or self._is_past_its_timeout():
            self.interrupt()

    def interrupt(self) -> None:
        self._fiber.abort()

    def _is_past_its_timeout(self) -> bool:
        deadline = self._worker.world.deadlines.get(self._launch.number, math.inf)
        owed = int(self._program.picoseconds @ self._calls) - self._paid
        return self._left + owed / 1e12 > deadline

    def _go_on(self) -> None:
        now, world = self._clock.now, self._worker.world
        if self._recording and self._site is not None:
            self._recording.note_wait(self._site, now - self._arrived)
        self._activity, self._meeting, self._left = ExecutorState.COMPUTING, None, now
        world.computing = (self, self._progress)
        state = self._fiber.state
        state.horizon = self._paid + _RUN_AHEAD_PICOSECONDS
        self._next = self._fiber.resume()
        world.computing = None
        if state.served != self._served:
            self._note_served(state.served, state.served_site)
        if self._next != ENDED or state.status == abi.OK:
            paid, self._paid = self._paid, state.bill
            self._processor.spend((self._paid - paid) / 1e12, self._arrive)
        elif not self._is_past_its_timeout():  # else it computes until it is stopped
            self.stop()
            self._worker.answer(self.request, _too_long(self._program.program.name))

    def _tap_feeds(self) -> None:
        """What a recorded run takes from its infeed has to pass through `_unpack`."""
        for site, name in self._program.feeds.items():
            if name == "outfeed" or not self._program.load.recorded:
                if (queue := self._worker.queue(name)) not in self._tapped:
                    self._tapped.append(queue)
                self._taps[site] = queue.tap(self._program.forms[site], name == "outfeed")
        self._fiber.install(self._taps)

    def _note_served(self, served: int, site: int) -> None:
        self._progress += served - self._served
        self._served, self._site = served, site
        for queue in self._tapped:
            queue.notify()

    def _arrive(self) -> None:
        now = self._clock.now
        if self._recording:
            self._recording.note_stretch(self._left, now)
        if self._next == ENDED:
            self.stop(Code.OK)
            nanoseconds = max(1, round((now - self._began) * 1e9))
            timed = RunTiming(nanoseconds, nanoseconds, tuple(self._consumed))
            self._worker.answer(self.request, (timed,))
        else:
            self._arrived, self._activity, self._site = now, ExecutorState.WAITING, self._next
            self._visits[self._next] += 1
            self._progress += 1
            site = self.sites[self._next]
            _SERVICES[site.entry](self, site)

    def retry(self) -> None:
        """Looks again at the queue that it waits for, if it does."""
        if self._activity is ExecutorState.WAITING and self._site in self._program.forms:
            site = self.sites[self._next]
            _SERVICES[site.entry](self, site)

    def _fail(self, code: Code, raised: BaseException | None = None) -> None:
        self.stop(code)
        self._worker.report_failure(raised)

    def _meet(self, site: Site) -> None:
        worker = self._worker
        venue = self._program.venue(self._next, self._launch.handle, worker.team_hosts)
        self._meeting = venue.meetings[worker.replica]
        self._meeting.arrive(worker.replica, self._fiber, self._go_on)

    def _put(self, site: Site) -> None:
        queue = self._worker.queue("outfeed" if site.entry is Entry.OUTFEED else site.channel)
        form = self._program.forms[self._next]
        if not queue.room_for(form):
            return queue.watch(self.retry)
        queue.put(form, self._fiber.read(form))
        self._go_on()

    def _take(self, site: Site) -> None:
        is_own = site.entry is Entry.INFEED or site.with_host
        holder = self._worker if is_own else self._worker.senders.get(site.channel)
        if holder is None or self._is_fetching:
            return
        queue = holder.queue("infeed" if site.entry is Entry.INFEED else site.channel)
        form = self._program.forms[self._next]
        if not len(queue):
            return self._fail(Code.CLOSED) if queue.closed else queue.watch(self.retry)
        if not queue.begins_with(form):
            return self._fail(Code.WRONG_SHAPE)
        if holder.host != self._worker.host and not self._has_fetched:
            return self._fetch(holder.host, form)
        self._unpack(queue, form)
        self._has_fetched = False
        self._go_on()

    def _unpack(self, queue: SimulatedQueue, form: RowFormat) -> None:
        [row] = queue.take()
        self._fiber.write(form, row)
        if self._program.load.recorded:
            leaves = tuple(row[part].tobytes() for part in form.parts)
            self._consumed.append(Consumed(self._next, leaves))

    def _fetch(self, source: int, form: RowFormat) -> None:
        """A request goes to the sender, and its value comes back."""

        def fetched() -> None:
            self._is_fetching, self._has_fetched = False, True
            self.retry()

        self._is_fetching = True
        network, hosts = self._worker.world.network, (source, self._worker.host)
        rounds = _message(1, 0, nbytes=0), _message(0, 1, form.nbytes)
        network.carry([round_load(each, hosts, network.fabric) for each in rounds], hosts, fetched)

    def _call(self, site: Site) -> None:
        operands, results = self._fiber.arrays(site)
        if site.callback is not None:
            copies = tuple(operand.copy() for operand in operands)
            place = self._worker.ordinal, self._call_number, self._launch.slot, self._next
            return self._worker.send(Callback(*place, copies))
        self._conclude_call(functools.partial(host_calls.serve, site, operands, results))

    @property
    def _call_number(self) -> int:
        return self._launch.number << 32 | self._progress

    def accept(self, returned: CallbackResult) -> None:
        def fill() -> None:
            if returned.failure:
                raise returned.failure.error()
            site = self.sites[self._next]
            values = packing.arrays_of(returned.results, site.results)
            for result, value in zip(self._fiber.arrays(site)[1], values):
                result[...] = value
            if self._program.load.recorded:
                self._consumed.append(Consumed(self._next, tuple(v.tobytes() for v in values)))

        if self._activity is ExecutorState.WAITING and returned.number == self._call_number:
            self._conclude_call(fill)

    def _conclude_call(self, fill: Callable[[], object]) -> None:
        try:
            fill()
        except Exception as error:
            self._fail(Code.HOST_CALL_FAILED, error)
        else:
            self._go_on()


_SERVICES = {
    Entry.COLLECTIVE: SimulatedRun._meet,
    Entry.OUTFEED: SimulatedRun._put,
    Entry.SEND: SimulatedRun._put,
    Entry.INFEED: SimulatedRun._take,
    Entry.RECEIVE: SimulatedRun._take,
    Entry.HOST_CALL: SimulatedRun._call,
}


def _message(source: int, reader: int, nbytes: int) -> Traffic:
    return Traffic([PairReads(*np.array([[reader], [source], [nbytes]]))], written=0)


def _too_long(name: str) -> ResourceExhaustedError:
    return ResourceExhaustedError(
        f"{name} computed for {MAX_STRETCH_SECONDS:g} s of real time without reaching a feed or a "
        "collective, which is a simulated replica's limit; if its loop never ends, give a timeout"
    )
