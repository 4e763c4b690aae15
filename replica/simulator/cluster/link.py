"""`SimulatedLink`: joins a client to a `Simulation`, whose time passes while a thread waits."""

from __future__ import annotations

import contextlib
import functools
import math
import queue
import random
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from compiler.errors import FailedPreconditionError
from replica.device_access import SharedAccess
from replica.protocol.link import F, HeapAccess, Link
from replica.protocol.messages import Failure, Message
from replica.simulator.clock import Action
from replica.simulator.cluster.simulation import Simulation
from replica.thread_queues import SerialExecutor
from transport import threads

_TAKEOVER_SECONDS = 0.002  # between a waiting thread's tries to become the one that simulates
_WATCH_SECONDS = 0.05


class SimulatedLink(Link):
    """A link on which the thread that waits runs the simulation. With one, histories repeat."""

    is_simulated = True

    def __init__(self, simulation: Simulation, seed: int) -> None:
        self._simulation, self._seed = simulation, seed
        self._runs = weakref.WeakKeyDictionary[Future[Any], Callable[[Any], bool]]()
        self._posted = queue.SimpleQueue[Action]()  # to be done at the present instant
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

    def heap_of(self, device: int) -> HeapAccess:
        return SharedAccess(self._simulation.devices[device].memory)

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

    def __init__(self, name: str, post: Callable[[Action], None]) -> None:
        super().__init__(name)
        self._post, self._pending = post, deque[Action]()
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
