"""One run on one simulated device: real compiled code, and the sites at which it is suspended."""

from __future__ import annotations

from compiler.runtime.abi import Entry
from compiler.runtime.program import Site
from replica.protocol.messages import Launch
from replica.simulator.clock import Action
from replica.simulator.cluster.hardware import Hardware
from replica.simulator.cluster.programs import RunRecorder, SharedProgram
from replica.simulator.cluster.rendezvous import Rendezvous
from replica.simulator.fibers import ENDED, PREEMPTED, Fiber, QueuePort
from replica.simulator.network.link_load import fetch_loads
from replica.worker.calls import HostCalls
from replica.worker.core import OnRunEnd
from transport.native import rings
from transport.native.library import address_of
from transport.native.waits import SLEEP_SECONDS
from transport.net.remote_channels import take_ready_values
from transport.shm.launch_queue import Outcome
from transport.shm.queues import Queue
from transport.status import Code, DeviceStatus, ExecutorState

# A feed that is ready is served up to this much early, which saves most switches between fibers.
_RUN_AHEAD_PICOSECONDS = 100_000_000
_TIME_SLICE_PICOSECONDS = 1_000_000_000  # after which a loop that reaches no site is suspended


class SimulatedRun:
    """Alternates bursts of computing with waits at sites.

    A burst is computed at once, and its virtual time is then spent before its site is entered.
    """

    def __init__(
        self,
        hardware: Hardware,
        program: SharedProgram,
        fiber: Fiber,
        launch: Launch,
        calls: HostCalls,
        on_end: OnRunEnd,
    ) -> None:
        self._hardware, self._clock, self._program = hardware, hardware.clock, program
        self.fiber, self.launch, self._calls, self._on_end = fiber, launch, calls, on_end
        self._sites = sites = program.program.sites
        self._state, self._code = ExecutorState.COMPUTING, Code.OK
        self._site: int | None = None  # the last entered
        self._next = ENDED  # where the fiber is suspended
        self._visits, self._progress = [0] * len(sites), 0
        self._ports, self._served = (QueuePort * len(sites))(), 0
        self._rendezvous: Rendezvous | None = None
        self._mismatch: tuple[int, int] | None = None  # a peer, and the other site that it is at
        self._awaited: tuple[Queue, int] | None = None  # and its resets as the wait began
        self._is_fetching = False
        self._began = self._arrived = self._resumed = self._clock.now
        self._cost = 0  # in picoseconds, of the bursts so far
        step_calls, self._recorder = fiber.count_costs(program.picoseconds), None
        if launch.counters is not None or launch.events >= 0:
            self._recorder = RunRecorder(program, launch, hardware.heap, step_calls)

    def start(self) -> None:
        launch, program, base = self.launch, self._program, self._hardware.heap.ctypes.data
        arguments = [base + offset for offset in memoryview(launch.arguments).cast("Q")]
        results = [base + launch.result + offset for offset in program.result_offsets]
        self.fiber.runtime.events = self._recorder.events_address if self._recorder else 0
        self.fiber.start(arguments, results, launch.seed)
        for number, format in program.formats.items():
            site, port = self._sites[number], self._ports[number]
            is_put = site.entry in (Entry.OUTFEED, Entry.SEND)
            port.move, port.format = address_of(rings.put if is_put else rings.take), format.address
            if number in program.fast_sites:
                port.ring, port.is_fast = self._hardware.queue(site).address, True
        self.fiber.use_ports(self._ports)
        self.resume()

    def stop(self) -> None:
        self._end(Code.ABORTED)
        if self._rendezvous:  # only now, so that later peers also find a mismatch
            self._rendezvous.leave(self._hardware.replica)
            self._rendezvous = None

    def status(self) -> DeviceStatus:
        site, absent = self._site, self._rendezvous.first_absent() if self._rendezvous else None
        visits = 0 if site is None else self._visits[site] + self._ports[site].served
        # A real device would keep waking and finding nothing, unless its data were on the way.
        is_arriving = self._is_fetching or (self._rendezvous and absent is None)
        sleeps = 0 if is_arriving else int(self._clock.now / SLEEP_SECONDS)
        peer, peer_site = self._mismatch or (absent, None)
        where = site, peer, peer_site, visits, self._progress, sleeps
        return DeviceStatus(self.launch.number, self._state, self._code, *where)

    def resume(self) -> None:
        """Computes the next burst."""
        now, state = self._clock.now, self.fiber.state
        if self._recorder and self._state is ExecutorState.WAITING:
            self._recorder.note_wait(self._next, now - self._arrived)
        self._state, self._resumed = ExecutorState.COMPUTING, now
        self._rendezvous = self._awaited = None
        state.run_ahead_limit = self._cost + _RUN_AHEAD_PICOSECONDS
        state.preemption_limit = self._cost + _TIME_SLICE_PICOSECONDS
        self._next = self.fiber.resume()
        if (served := state.served) != self._served:
            self._progress += served - self._served
            self._served, self._site = served, state.served_site
            self._hardware.notify()
        before, self._cost = self._cost, state.cost
        self._hardware.cpu.spend((self._cost - before) / 1e12, self._end_burst)

    def _retry(self) -> None:
        """Looks again at the queue that it waits on, if it does."""
        if self._state is ExecutorState.WAITING and self._next in self._program.formats:
            self._use_queue(self._sites[self._next])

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
        self._hardware.cpu.cancel()
        nanoseconds = max(1, round((now - self._began) * 1e9))
        self._on_end(Outcome(code, nanoseconds, nanoseconds), raised)

    def _end_burst(self) -> None:
        number, hardware = self._next, self._hardware
        if self._recorder:
            self._recorder.note_burst(self._resumed, self._clock.now)
        if number == ENDED:
            return self._end(Code.OK)
        if number == PREEMPTED:
            return self.resume()
        self._arrived, self._state, self._site = self._clock.now, ExecutorState.WAITING, number
        self._visits[number] += 1
        self._progress += 1
        site = self._sites[number]
        if site.entry is Entry.COLLECTIVE:
            collective = self._program.collective_site(number, self.launch.handle, hardware.hosts)
            self._rendezvous = collective.rendezvous[hardware.replica]
            self._rendezvous.arrive(hardware.replica, self)
        elif site.entry is Entry.HOST_CALL:
            buffers = self.fiber.arrays(site)
            self._calls.start(self._program.load, number, site, buffers, self._end_host_call)
        else:
            self._use_queue(site)

    def _end_host_call(self, write_results: Action) -> None:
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
        if (holder := self._hardware.holder(site)) is None or self._is_fetching:
            return self._hardware.watch(self._retry)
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
                self._hardware.watch(self._retry)  # for a new sender
                if (sender := self._hardware.senders[site.channel]) is not holder:
                    self._fetch(sender, site)

    def _fetch(self, sender: Hardware, site: Site) -> None:
        """Moves a reply's worth of values from a sender on another host, and spends their time."""

        def end_fetch() -> None:
            self._is_fetching = False
            self._retry()

        if not (values := take_ready_values(source := sender.queue(site))):
            return sender.watch(self._retry)
        for shape, leaves in values:
            self._hardware.queue(site).put(shape, leaves, timeout=0)
        source.release_taken()
        sender.notify()
        network, hosts = self._hardware.network, (sender.host, self._hardware.host)
        loads = fetch_loads(sum(shape.nbytes for shape, _ in values), *hosts, network.fabric)
        self._is_fetching = True
        network.carry(loads, hosts, end_fetch)
