"""`simulated_cluster`: an ordinary client whose workers live in this process, in virtual time."""

from __future__ import annotations

import contextlib
import functools
import math
import queue
import random
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from compiler.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from placer.assignment import assign_devices
from placer.topology import Topology
from replica.api import Client, core_of
from replica.coordinator.settings import checked_timeout
from replica.faults import Fault, check_seed, schedule_faults
from replica.protocol.link import F, Link
from replica.protocol.messages import Failure, Message
from replica.simulator.clock import DeferredCall
from replica.simulator.cluster.simulation import Simulation
from replica.thread_queues import SerialExecutor
from replica.topology_files import TopologySource, load_topology
from transport import threads
from transport.native.records import MAX_REPLICAS
from transport.shm.device_memory import DeviceMemory

_TAKEOVER_SECONDS = 0.002  # between a waiting thread's tries to become the one that simulates
_WATCH_SECONDS = 0.05


class SimulatedLink(Link):
    """A link on which the thread that waits runs the simulation. With one, histories repeat."""

    is_simulated = True

    def __init__(self, simulation: Simulation, seed: int) -> None:
        self._simulation, self._seed = simulation, seed
        self._runs = weakref.WeakKeyDictionary[Future[Any], Callable[[Any], bool]]()
        self._posted = queue.SimpleQueue[DeferredCall]()  # to be done at the present instant
        self._simulating = threading.RLock()  # a posted task may itself wait
        self._closed = threading.Event()

    def open(self, deliver: Callable[[Message], None]) -> None:
        self._simulation.deliver = deliver
        threads.service_thread("replica-simulator", self._watch).start()

    def send(self, message: Message) -> None:
        self._posted.put(functools.partial(self._simulation.from_client, message))

    def close(self) -> None:
        self._closed.set()
        self._posted.put(lambda: None)

    def now(self) -> float:
        return self._simulation.clock.now

    def memory_of(self, device: int) -> DeviceMemory:
        return self._simulation.devices[device].memory

    def first_seed(self) -> int:
        return random.Random(f"runs {self._seed}").getrandbits(56)

    def serial_executor(self, name: str) -> SerialExecutor:
        return _PostingExecutor(name, self._posted.put)

    def track(self, run: F, is_awaited: Callable[[F], bool]) -> None:
        self._runs[run] = is_awaited

    def wait(self, future: Future[Any], timeout: float | None) -> None:
        self._advance(future, math.inf if timeout is None else self.now() + timeout, True)

    def sleep(self, seconds: float) -> None:
        self._advance(Future(), self.now() + seconds, False)

    def _advance(self, future: Future[Any], deadline: float, waits_for_threads: bool) -> None:
        while not future.done() and not self._closed.is_set():
            if self._simulating.acquire(blocking=False):
                try:
                    return self._simulate(future, deadline, waits_for_threads)
                except BaseException as error:
                    self._fail(error)
                    raise
                finally:
                    self._simulating.release()
            if self.now() >= deadline:
                return
            super().wait(future, _TAKEOVER_SECONDS)

    def _simulate(self, future: Future[Any], deadline: float, waits_for_threads: bool) -> None:
        simulation, clock, posted = self._simulation, self._simulation.clock, self._posted
        while not future.done() and not self._closed.is_set():
            if not posted.empty():
                posted.get()()
                continue
            due = simulation.next_time
            if not clock.work and waits_for_threads and self._await_post(min(due, deadline)):
                continue
            if due > deadline:
                clock.now = max(clock.now, deadline)
                return
            simulation.advance(deadline)

    def _await_post(self, until: float) -> bool:
        """With only timeouts ahead, time passes at its real pace if another thread may act."""
        if not threads.other_user_thread_exists():
            return False
        try:
            action = self._posted.get(timeout=max(0, until - self.now()))
        except queue.Empty:
            return False
        action()
        return True

    def _fail(self, error: BaseException) -> None:
        """Breaks the link, since an event that was cut short leaves the simulation inconsistent."""
        cause = f"the simulation was ended by {error!r}; start another cluster"
        self.close()
        self._simulation.deliver(Failure.of(FailedPreconditionError(cause)))

    def _watch(self) -> None:
        while not self._closed.wait(_WATCH_SECONDS):
            with contextlib.suppress(RuntimeError):  # another thread has just added a run
                self._drive_awaited_runs()
        with self._simulating:
            self._simulation.close()

    def _drive_awaited_runs(self) -> None:
        """Starts a thread to call `wait` for each run that is awaited in some other way."""
        for run, is_awaited in list(self._runs.items()):
            if is_awaited(run):
                del self._runs[run]
                threading.Thread(target=self.wait, args=(run, None), daemon=True).start()


class _PostingExecutor(SerialExecutor):
    """Has the simulating thread do its tasks, so they take no virtual time and keep their order."""

    def __init__(self, name: str, post: Callable[[DeferredCall], None]) -> None:
        super().__init__(name)
        self._post, self._pending = post, deque[DeferredCall]()
        self._busy = threading.Lock()

    def submit(self, task: Callable[[], object]) -> None:
        self._pending.append(task)
        self._post(self._do_pending)

    def close(self) -> None:
        self._do_pending()

    def _do_pending(self) -> None:
        # A task that waits simulates meanwhile, and must not start the next one.
        while self._pending and self._busy.acquire(blocking=False):
            try:
                self._pending.popleft()()
            finally:
                self._busy.release()


class SimulatedClient(Client):
    """The client of a simulated cluster, as `simulated_cluster` returns it.

    It has every method of `Client`. Its timeouts, profiles and timelines are in virtual time, which
    passes only while a call waits, and in `sleep`.
    """

    def __init__(self, link: SimulatedLink) -> None:
        super().__init__(link)
        self._link = link

    @property
    def now(self) -> float:
        """The virtual seconds since the cluster started."""
        return self._link.now()

    def sleep(self, seconds: float) -> None:
        """Lets `seconds` of virtual time pass, during which runs and faults go on."""
        core_of(self).session.check_open()
        if (checked := checked_timeout(seconds)) is None:
            raise InvalidArgumentError(f"sleep needs a finite number of seconds, got {seconds!r}")
        self._link.sleep(checked)


def simulated_cluster(
    topology: TopologySource,
    *,
    replicas: int | None = None,
    seed: int = 0,
    faults: Iterable[Fault] = (),
    devices: int | None = None,
) -> SimulatedClient:
    """Starts a simulated cluster in this process, and returns its client.

    It runs the real compiled code, coordinator, workers and collective plans in virtual time, so it
    computes the same values as a real cluster of that topology.

    Args:
        topology: The path of a topology file, or a `Topology`.
        replicas: How many replicas each program has; by default, one on each device.
        seed: Decides the jitter, the faults' random times and targets, and runs' random numbers.
        faults: The faults to inject. Their times count from when the cluster is ready.
        devices: How many of the topology's devices get a worker; by default, all.
    """
    topology, seed = load_topology(topology), check_seed(seed)
    if devices is not None:
        devices = topology.check_room("devices", devices)
    if replicas is None:
        replicas = devices or topology.devices
    replicas = check_replicas(topology, replicas)
    devices = devices or max_replicas(topology)
    assign_devices(replicas, 1, check_replicas(topology, devices))
    simulation = Simulation(topology, replicas, devices, seed)
    scheduled = schedule_faults(faults, seed, replicas, simulation.hosts)
    client = SimulatedClient(SimulatedLink(simulation, seed))
    for fault in scheduled:
        simulation.schedule(fault)
    return client


def max_replicas(topology: Topology) -> int:
    return min(topology.devices, MAX_REPLICAS)


def check_replicas(topology: Topology, replicas: int) -> int:
    if (count := topology.check_room("replicas", replicas)) > MAX_REPLICAS:
        raise ResourceExhaustedError(
            f"a cluster has {MAX_REPLICAS:,} replicas at most, not {count:,}"
        )
    return count
