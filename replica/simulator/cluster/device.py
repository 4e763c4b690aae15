"""`SimulatedDevice`: runs real compiled code for the worker core, in virtual time."""

from __future__ import annotations

import ctypes
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from compiler.runtime.abi import Entry
from compiler.runtime.program import Program, Site, bytes_at
from replica.protocol.messages import Launch, Load, Prepare, WorkerInfo
from replica.simulator.clock import DeferredCall, ScheduledAction, VirtualClock
from replica.simulator.cluster.programs import RunRecorder, SharedProgram
from replica.simulator.cluster.rendezvous import Rendezvous
from replica.simulator.fibers import ENDED, PREEMPTED, Fiber, QueuePort
from replica.simulator.network.link_load import fetch_loads
from replica.simulator.network.sharing import SimulatedNetwork
from replica.worker.calls import HostCalls, QueueCall
from replica.worker.core import OnRunEnd
from transport.native import rings
from transport.native.library import address_of
from transport.native.records import HEAP_OFFSET, HUGE_PAGE_BYTES
from transport.native.waits import SLEEP_SECONDS
from transport.net.remote_channels import take_ready_values
from transport.shm.device_memory import DeviceMemory
from transport.shm.launch_queue import Outcome
from transport.shm.queues import Queue
from transport.status import Code, ExecutorState, ExecutorStatus

# A feed that is ready is served up to this much early, which saves most switches between fibers.
_RUN_AHEAD_PICOSECONDS = 100_000_000
_TIME_SLICE_PICOSECONDS = 1_000_000_000  # after which a loop that reaches no site is suspended

_NEVER_RUN = ExecutorStatus(0, ExecutorState.IDLE, Code.OK, None, None, None, 0, 0, 0)


class VirtualCpu:
    """A processor that spends virtual time, and that faults can slow or pause during its work."""

    def __init__(self, clock: VirtualClock) -> None:
        self._clock = clock
        self._factors: list[float] = []
        self._slowdown = 1.0
        self._then: DeferredCall | None = None
        self._left = self._since = 0.0
        self._end: ScheduledAction | None = None
        self._deferred: list[DeferredCall] = []

    def spend(self, seconds: float, then: DeferredCall) -> None:
        """Starts the one piece of work that it can do at a time, and calls `then` at its end."""
        self._then, self._left, self._since = then, seconds, self._clock.now
        if self._slowdown < math.inf:
            self._end = self._clock.at(self._since + seconds * self._slowdown, self._finish)

    def cancel(self) -> None:
        self._clock.cancel(self._end)
        self._then = None

    def when_unpaused(self, action: DeferredCall) -> None:
        if self._slowdown < math.inf:
            action()
        else:
            self._deferred.append(action)

    def slow(self, factor: float) -> DeferredCall:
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


class SimulatedRun:
    """Alternates bursts of computing with waits at sites.

    A burst is computed at once, and its virtual time is then spent before its site is entered.
    """

    def __init__(
        self,
        device: SimulatedDevice,
        program: SharedProgram,
        fiber: Fiber,
        launch: Launch,
        calls: HostCalls,
        on_end: OnRunEnd,
    ) -> None:
        self._device, self._clock, self._program = device, device.clock, program
        self.fiber, self._launch, self._calls, self._on_end = fiber, launch, calls, on_end
        self._sites = sites = program.program.sites
        self._state, self._code = ExecutorState.COMPUTING, Code.OK
        self._site: int | None = None  # the last entered
        self._next = ENDED  # where the fiber is suspended
        self._visits, self._progress = [0] * len(sites), 0
        self._ports, self._served = (QueuePort * len(sites))(), 0
        self._rendezvous: Rendezvous | None = None
        # The buckets that have not ended, with their buffers. The first is at the rendezvous.
        self._buckets = deque[tuple[int, memoryview]]()
        self._bucket_began = 0.0
        self._mismatch: tuple[int, int] | None = None  # a peer, and the other site that it is at
        self._awaited: tuple[Queue, int] | None = None  # and its resets as the wait began
        self._is_fetching = False
        self._began = self._arrived = self._resumed = self._clock.now
        self._cost = 0  # in picoseconds, of the bursts so far
        step_calls, self._recorder = fiber.count_costs(program.picoseconds), None
        if launch.counters is not None or launch.events >= 0:
            self._recorder = RunRecorder(program, launch, device.heap, step_calls)

    def start(self) -> None:
        launch, program, base = self._launch, self._program, self._device.heap.ctypes.data
        arguments = [base + offset for offset in memoryview(launch.arguments).cast("Q")]
        results = [base + offset for offset in memoryview(launch.results).cast("Q")]
        for result, argument in program.program.aliases:
            if arguments[argument] != results[result]:  # the launch has not given it up
                ctypes.memmove(results[result], arguments[argument], program.result_sizes[result])
                arguments[argument] = results[result]
        self.fiber.runtime.events = self._recorder.events_address if self._recorder else 0
        self.fiber.start(arguments, results, launch.seed)
        for number, format in program.formats.items():
            site, port = self._sites[number], self._ports[number]
            is_put = site.entry in (Entry.OUTFEED, Entry.SEND)
            port.move, port.format = address_of(rings.put if is_put else rings.take), format.address
            if number in program.fast_sites:
                port.ring, port.is_fast = self._device.queue(site).address, True
        self.fiber.use_ports(self._ports)
        self.resume()

    def stop(self) -> None:
        self._end(Code.ABORTED)
        if self._rendezvous:  # only now, so that later peers also find a mismatch
            self._rendezvous.leave(self._device.replica)
            self._rendezvous = None

    def status(self) -> ExecutorStatus:
        site, absent = self._site, self._rendezvous.first_absent() if self._rendezvous else None
        visits = 0 if site is None else self._visits[site] + self._ports[site].served
        # A real device would keep waking and finding nothing, unless its data were on the way.
        is_arriving = self._is_fetching or (self._rendezvous and absent is None)
        sleeps = 0 if is_arriving else int(self._clock.now / SLEEP_SECONDS)
        peer, peer_site = self._mismatch or (absent, None)
        where = site, peer, peer_site, visits, self._progress, sleeps
        return ExecutorStatus(self._launch.number, self._state, self._code, *where)

    def resume(self) -> None:
        """Computes the next burst."""
        now, state = self._clock.now, self.fiber.state
        if self._recorder and self._state is ExecutorState.WAITING:
            self._recorder.note_wait(self._next, now - self._arrived)
        self._state, self._resumed = ExecutorState.COMPUTING, now
        self._awaited = None
        state.run_ahead_limit = self._cost + _RUN_AHEAD_PICOSECONDS
        state.preemption_limit = self._cost + _TIME_SLICE_PICOSECONDS
        self._next = self.fiber.resume()
        if (served := state.served) != self._served:
            self._progress += served - self._served
            self._served, self._site = served, state.served_site
            self._device.notify()
        before, self._cost = self._cost, state.cost
        self._device.cpu.spend((self._cost - before) / 1e12, self._end_burst)

    def _retry(self) -> None:
        """Looks again at the queue that it waits on, if it does."""
        if self._state is ExecutorState.WAITING and self._next in self._program.formats:
            self._use_queue(self._sites[self._next])

    def end_collective(self) -> None:
        self._rendezvous = None
        if self._state is ExecutorState.IDLE:
            return
        if not self._buckets:
            return self.resume()
        number, _ = self._buckets.popleft()
        if self._recorder:
            self._recorder.note_bucket(number, self._bucket_began, self._clock.now)
        self._begin_bucket()
        if self._state is ExecutorState.WAITING:
            self._enter()

    def fail_on_mismatch(self, peer: int, peer_site: int) -> None:
        self._mismatch = self._mismatch or (peer, peer_site)
        self._end(Code.MISMATCH)

    def _end(self, code: Code, raised: BaseException | None = None) -> None:
        if self._state is ExecutorState.IDLE:
            return
        now = self._clock.now
        if self._recorder:
            if code is not Code.OK and self._state is ExecutorState.COMPUTING:
                self._recorder.note_burst(self._resumed, now, is_whole=False)
            self._recorder.close(now, code is Code.OK)
        self._state, self._code = ExecutorState.IDLE, code
        self._device.cpu.cancel()
        nanoseconds = max(1, round((now - self._began) * 1e9))
        self._on_end(Outcome(code, nanoseconds, nanoseconds), raised)

    def _end_burst(self) -> None:
        number = self._next
        if self._recorder:
            self._recorder.note_burst(self._resumed, self._clock.now)
        if number == ENDED:
            return self._end(Code.OK)
        if number == PREEMPTED:
            return self.resume()
        self._arrived, self._state = self._clock.now, ExecutorState.WAITING
        self._enter()

    def _enter(self) -> None:
        """Serves the site at which the fiber is suspended, unless it must wait for a bucket."""
        number, device = self._next, self._device
        site = self._sites[number]
        if site.entry is Entry.START:
            self._start_bucket(number, site)
        elif site.entry is Entry.WAIT:
            if all(started != site.start for started, _ in self._buckets):
                self.resume()
        elif site.is_bucketed and site.spans_hosts(device.replica, device.hosts):
            self.resume()
        elif not self._buckets:
            self._serve(number, site)

    def _serve(self, number: int, site: Site) -> None:
        self._record_visit(number)
        if site.entry is Entry.COLLECTIVE:
            self._arrive(number, self._buffers(site))
        elif site.entry is Entry.HOST_CALL:
            buffers = self.fiber.arrays(site)
            self._calls.start(self._program.load, number, site, buffers, self._end_host_call)
        else:
            self._use_queue(site)

    def _record_visit(self, number: int) -> None:
        self._site = number
        self._visits[number] += 1
        self._progress += 1

    def _buffers(self, collective: Site) -> memoryview:
        return self.fiber.addresses(2 * len(collective.operands))

    def _start_bucket(self, number: int, site: Site) -> None:
        was_idle = not self._buckets
        if site.spans_hosts(self._device.replica, self._device.hosts):
            self._buckets.append((number, memoryview(bytes(self._buffers(site))).cast("q")))
        self.resume()
        if was_idle:
            self._begin_bucket()

    def _begin_bucket(self) -> None:
        if self._buckets:
            self._bucket_began = self._clock.now
            self._record_visit(self._buckets[0][0])
            self._arrive(*self._buckets[0])

    def _arrive(self, number: int, buffers: memoryview) -> None:
        device = self._device
        collective = self._program.collective_site(number, self._launch.handle, device.hosts)
        self._rendezvous = collective.rendezvous[device.replica]
        self._rendezvous.arrive(device.replica, self, buffers)

    def _end_host_call(self, write_results: DeferredCall) -> None:
        if self._state is ExecutorState.WAITING:
            try:
                write_results()
            except Exception as error:
                self._end(Code.HOST_CALL_FAILED, error)
            else:
                self.resume()

    def _use_queue(self, site: Site) -> None:
        if self._awaited and self._awaited[0].resets != self._awaited[1]:
            return self._end(Code.RESET)
        if (holder := self._device.holder(site)) is None or self._is_fetching:
            return self._device.watch(self._retry)
        queue, port = holder.queue(site), self._ports[self._next]
        port.ring = queue.address
        if (code := self.fiber.move_value(port)) == Code.OK:
            if self._program.load.recorded and site.entry in (Entry.INFEED, Entry.RECEIVE):
                self._calls.record(self._next, self.fiber.arrays(site)[1])
            queue.release_taken()
            holder.notify()
            self.resume()
        elif code != Code.TIMED_OUT:
            self._end(Code(code))
        else:
            self._awaited = queue, queue.resets
            holder.watch(self._retry)
            if site.entry is Entry.RECEIVE and not site.with_host:
                self._device.watch(self._retry)  # for a new sender
                if (sender := self._device.senders[site.channel]) is not holder:
                    self._fetch(sender, site)

    def _fetch(self, sender: SimulatedDevice, site: Site) -> None:
        """Moves a reply's worth of values from a sender on another host, and spends their time."""

        def end_fetch() -> None:
            self._is_fetching = False
            self._retry()

        if not (values := take_ready_values(source := sender.queue(site))):
            return sender.watch(self._retry)
        for shape, leaves in values:
            self._device.queue(site).put(shape, leaves, timeout=0)
        source.release_taken()
        sender.notify()
        network, hosts = self._device.network, (sender.host, self._device.host)
        loads = fetch_loads(sum(shape.nbytes for shape, _ in values), *hosts, network.fabric)
        self._is_fetching = True
        network.carry(loads, hosts, end_fetch)


class SimulatedDevice:
    """A `WorkerDevice` that runs programs on fibers, in virtual time.

    Its memory is a real device's, with the same queues, on which nothing may block.

    Args:
        place: Its replica number, and its host's.
        find_hosts: Gives the host of each replica of its device handle, as they now are.
        devices: The latest device of each ordinal, which is also its `locator`.
        share: Gives the one copy of a program that all devices use.
    """

    def __init__(
        self,
        info: WorkerInfo,
        place: tuple[int, int],
        find_hosts: Callable[[], Sequence[int]],
        network: SimulatedNetwork,
        devices: Mapping[int, SimulatedDevice],
        share: Callable[[Load], SharedProgram],
    ) -> None:
        self.info, self.ordinal = info, int(info.locator)
        (self.replica, self.host), self._find_hosts = place, find_hosts
        self.hosts: Sequence[int] = ()  # as they were when it was last prepared
        self.network, self.clock, self.cpu = network, network.clock, VirtualCpu(network.clock)
        # With more address space than its heap needs, a queue can take any value that the heap can.
        self.memory = DeviceMemory.create_private(2 * (info.heap_bytes + HUGE_PAGE_BYTES))
        self.heap = bytes_at(self.memory.address + HEAP_OFFSET, info.heap_bytes)
        self.senders: dict[int, SimulatedDevice] = {}  # by channel
        self._watchers: dict[DeferredCall, None] = {}  # an ordered set
        self._devices, self._share = devices, share
        self._programs: dict[int, tuple[SharedProgram, HostCalls]] = {}  # by slot
        self._fiber: tuple[SharedProgram, Fiber] | None = None  # of the last program run
        self._run: SimulatedRun | None = None

    def prepare(self, prepare: Prepare) -> None:
        self.hosts = self._find_hosts()  # the replicas find each other through their shared program

    def deliver_fetched(self) -> None:
        pass  # they are put in their queue as they are sent

    def load(self, load: Load, calls: HostCalls) -> Program:
        shared = self._share(load)
        for format in shared.formats.values():
            self.memory.infeed.format_for(format.shape)  # refuses a value too large for a queue
        self._programs[load.slot] = shared, calls
        return shared.program

    def unload(self, slot: int) -> None:
        del self._programs[slot]

    def route(self, channel: int, sender: WorkerInfo) -> DeviceMemory:
        source = self.senders[channel] = self._devices[int(sender.locator)]
        return source.memory if source.host == self.host else self.memory

    def start(self, launch: Launch, on_end: OnRunEnd) -> None:
        self.memory.control.request.slot = launch.slot
        program, calls = self._programs[launch.slot]
        if not self._fiber or self._fiber[0] is not program:
            self._fiber = program, program.new_fiber(self.replica)
        self._run = SimulatedRun(self, *self._fiber, launch, calls, on_end)
        self._run.start()

    def stop(self, on_stopped: Callable[[], None]) -> None:
        if self._run:
            self._run.stop()
        on_stopped()

    def status(self) -> ExecutorStatus:
        return self._run.status() if self._run else _NEVER_RUN

    def serve(self, call: QueueCall) -> None:
        def poll() -> None:
            if call.poll():
                call.queue.release_taken()
                self.notify()
            if call.is_over:
                self.clock.cancel(timer)
            else:
                self.watch(poll)

        seconds = call.operation.timeout
        timer = None if seconds is None else self.clock.after(seconds, call.end, is_work=False)
        poll()

    def close(self) -> None:
        self.stop(self._programs.clear)
        self._run = self._fiber = None
        self.senders.clear()

    # What its runs use.

    def holder(self, site: Site) -> SimulatedDevice | None:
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

    def watch(self, action: DeferredCall) -> None:
        """Schedules an action for the next change of this device's queues."""
        self._watchers[action] = None

    def notify(self) -> None:
        for action in self._watchers:
            self.clock.after(0, action)
        self._watchers.clear()
