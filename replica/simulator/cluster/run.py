"""One run on one simulated device: real compiled code, and the sites at which it is suspended."""

from __future__ import annotations

from compiler.runtime.abi import Entry
from compiler.runtime.program import Site
from replica.protocol.messages import Launch
from replica.simulator.clock import Action
from replica.simulator.cluster.hardware import Hardware
from replica.simulator.cluster.programs import SharedProgram
from replica.simulator.cluster.recording import RunRecorder
from replica.simulator.cluster.rendezvous import Rendezvous
from replica.simulator.fibers import ENDED, PREEMPTED, Fiber
from replica.simulator.network.link_load import fetch_loads
from replica.simulator.queues import QueueFastPath, SimulatedQueue
from replica.worker.calls import HostCalls
from replica.worker.core import OnRunEnd
from transport.native.spin_policy import SLEEP_SECONDS
from transport.net.remote_channels import MAX_REPLY_BYTES, MAX_REPLY_VALUES
from transport.shm.launch_queue import Outcome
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
        self._fast_paths, self._served = (QueueFastPath * len(sites))(), 0
        self._feeds: dict[SimulatedQueue, None] = {}  # those with fast paths
        self._rendezvous: Rendezvous | None = None
        self._mismatch: tuple[int, int] | None = None  # a peer, and the other site that it is at
        self._queue_resets: int | None = None  # as the wait on a queue began
        self._is_fetching = False
        self._began = self._arrived = self._resumed = self._clock.now
        self._cost = 0  # in picoseconds, of the bursts so far
        step_calls, self._recorder = fiber.count_costs(program.picoseconds), None
        if launch.counters is not None or launch.events >= 0:
            self._recorder = RunRecorder(program, launch, hardware.memory.heap, step_calls)

    def start(self) -> None:
        launch, program, base = self.launch, self._program, self._hardware.memory.heap.ctypes.data
        arguments = [base + offset for offset in memoryview(launch.arguments).cast("Q")]
        results = [base + launch.result + offset for offset in program.result_offsets]
        self.fiber.runtime.events = self._recorder.events_address if self._recorder else 0
        self.fiber.start(arguments, results, launch.seed)
        for number in program.fast_sites:
            site = self._sites[number]
            self._feeds[queue := self._hardware.memory.queue(site.entry.value)] = None
            is_outfeed = site.entry is Entry.OUTFEED
            self._fast_paths[number] = queue.fast_path(program.formats[number], is_outfeed)
        self.fiber.use_fast_paths(self._fast_paths)
        self.resume()

    def stop(self) -> None:
        self._end(Code.ABORTED)
        if self._rendezvous:  # only now, so that later peers also find a mismatch
            self._rendezvous.leave(self._hardware.replica)
            self._rendezvous = None

    def status(self) -> DeviceStatus:
        site, absent = self._site, self._rendezvous.first_absent() if self._rendezvous else None
        visits = 0 if site is None else self._visits[site] + self._fast_paths[site].served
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
        self._rendezvous = self._queue_resets = None
        state.run_ahead_limit = self._cost + _RUN_AHEAD_PICOSECONDS
        state.preemption_limit = self._cost + _TIME_SLICE_PICOSECONDS
        self._next = self.fiber.resume()
        if (served := state.served) != self._served:
            self._progress += served - self._served
            self._served, self._site = served, state.served_site
            for queue in self._feeds:
                queue.notify()
        before, self._cost = self._cost, state.cost
        self._hardware.cpu.spend((self._cost - before) / 1e12, self._end_burst)

    def retry(self) -> None:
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
        if (queue := self._hardware.queue_at(site)) is None or self._is_fetching:
            return
        format, is_put = (
            self._program.formats[self._next],
            site.entry in (Entry.OUTFEED, Entry.SEND),
        )
        if self._queue_resets not in (None, queue.resets):
            self._end(Code.RESET)
        elif is_put and queue.room_for(format):
            queue.put(format, self.fiber.read(format))
            self.resume()
        elif not is_put and queue.begins_with(format):
            self.fiber.write(format, queue.take()[0])
            if self._program.load.recorded:
                self._calls.record(self._next, self.fiber.arrays(site)[1])
            self.resume()
        elif not is_put and (len(queue) or queue.closed):
            self._end(Code.WRONG_SHAPE if len(queue) else Code.CLOSED)
        else:
            self._queue_resets = queue.resets
            queue.watch(self.retry)
            if site.entry is Entry.RECEIVE and not site.with_host:
                self._fetch(site.channel, queue)

    def _fetch(self, channel: int, target: SimulatedQueue) -> None:
        """Moves a reply's worth of values from a sender on another host, and spends their time."""

        def end_fetch() -> None:
            self._is_fetching = False
            self.retry()

        sender, network = self._hardware.senders[channel], self._hardware.network
        source, nbytes = sender.memory.queue(channel), 0
        if not len(source):
            return source.watch(self.retry)
        while len(source) and nbytes < MAX_REPLY_BYTES and len(target) < MAX_REPLY_VALUES:
            target.put(format := source.next_format, source.take())
            nbytes += format.nbytes
        self._is_fetching, hosts = True, (sender.host, self._hardware.host)
        network.carry(fetch_loads(nbytes, *hosts, network.fabric), hosts, end_fetch)
