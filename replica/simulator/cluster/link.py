"""Joins a client to a simulated world, whose time passes only while somebody waits."""

from __future__ import annotations

import contextlib
import functools
import math
import queue
import random
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from compiler.errors import FailedPreconditionError
from replica.protocol.link import Link
from replica.protocol.messages import Failure, Message
from replica.simulator.clock import Action
from replica.simulator.cluster.device import SimulatedDevice
from replica.simulator.cluster.simulation import Simulation
from replica.thread_queues import SerialExecutor

_TURN_SECONDS = 0.002  # between a thread's tries to take over from the one that moves the clock
_WATCH_SECONDS = 0.05


class SimulatedLink(Link):
    """The thread that waits does the simulating. With one such thread, runs repeat exactly."""

    is_simulated = True

    def __init__(self, world: Simulation, seed: int) -> None:
        self.world, self._seed = world, seed
        self.runs = weakref.WeakSet[Future[Any]]()  # the futures that the user has been given
        self._mail = queue.SimpleQueue[Action]()
        self._turn = threading.RLock()  # an task may itself wait
        self._closed = threading.Event()

    def open(self, deliver: Callable[[Message], None]) -> None:
        self.world.deliver = deliver
        threading.Thread(target=self._watch, name="replica-simulator", daemon=True).start()

    def send(self, message: Message) -> None:
        self.post(functools.partial(self.world.from_client, message))

    def post(self, action: Action) -> None:
        """Has something done in the world at the present instant."""
        self._mail.put(action)

    def close(self) -> None:
        self._closed.set()
        self.post(lambda: None)
        if computing := self.world.computing:
            computing[0].interrupt()

    def now(self) -> float:
        return self.world.clock.now

    def heap_of(self, device: int) -> SimulatedDevice:
        return self.world.workers[device]

    def first_seed(self) -> int:
        return random.Random(f"runs {self._seed}").getrandbits(56)

    def serial_executor(self, name: str) -> SerialExecutor:
        return _PostedErrands(name, self.post)

    def wait(self, future: Future[Any], timeout: float | None) -> None:
        self._advance(future, math.inf if timeout is None else self.now() + timeout, True)

    def sleep(self, seconds: float) -> None:
        self._advance(Future(), self.now() + seconds, False)

    def _advance(self, future: Future[Any], deadline: float, may_be_helped: bool) -> None:
        while not future.done() and not self._closed.is_set():
            if self._turn.acquire(blocking=False):
                try:
                    return self._simulate(future, deadline, may_be_helped)
                except BaseException as error:
                    self._break(error)
                    raise
                finally:
                    self._turn.release()
            if self.now() >= deadline:
                return
            super().wait(future, _TURN_SECONDS)

    def _simulate(self, future: Future[Any], deadline: float, may_be_helped: bool) -> None:
        world, clock, mail = self.world, self.world.clock, self._mail
        while not future.done() and not self._closed.is_set():
            if not mail.empty():
                mail.get()()
                continue
            due = world.next_time
            if not clock.work and may_be_helped and self._await_help(min(due, deadline)):
                continue
            if due > deadline:
                clock.now = max(clock.now, deadline)
                return
            world.advance(deadline)

    def _await_help(self, until: float) -> bool:
        """With only timeouts ahead, time passes at its real pace, since another thread may act."""
        if any(map(_may_act, threading.enumerate())):
            try:
                action = self._mail.get(timeout=max(0, until - self.now()))
            except queue.Empty:
                return False
            action()
            return True
        return False

    def _break(self, error: BaseException) -> None:
        """An event that was cut short has left the world in no state to go on."""
        cause = f"the simulation was ended by {error!r}; start another cluster"
        self.close()
        self.world.deliver(Failure.of(FailedPreconditionError(cause)))

    def _watch(self) -> None:
        """Sees to what no waiting thread can: endless loops, and waits that bypass the link."""
        stretch, since, escorted = None, 0.0, weakref.WeakSet[Future[Any]]()
        while not self._closed.wait(_WATCH_SECONDS):
            before, stretch = stretch, self.world.computing
            if stretch is None or stretch is not before:
                since = time.monotonic()
            else:
                stretch[0].interrupt_if_overdue(time.monotonic() - since)
            with contextlib.suppress(RuntimeError):  # another thread has just added a run
                self._escort(escorted)
        with self._turn:
            self.world.close()

    def _escort(self, escorted: weakref.WeakSet[Future[Any]]) -> None:
        """`concurrent.futures.wait` and asyncio leave no other sign that they are waiting."""
        for run in list(self.runs):
            is_awaited = run._waiters or run._done_callbacks  # type: ignore[attr-defined]
            if is_awaited and not run.done() and run not in escorted:
                escorted.add(run)
                threading.Thread(target=self.wait, args=(run, None), daemon=True).start()


def _may_act(thread: threading.Thread) -> bool:
    return thread is not threading.current_thread() and not thread.name.startswith("replica-")


class _PostedErrands(SerialExecutor):
    """Done by the simulating thread, so that they take no virtual time and keep their order."""

    def __init__(self, name: str, post: Callable[[Action], None]) -> None:
        super().__init__(name)
        self._post, self._pending = post, deque[Action]()

    def submit(self, task: Callable[[], object]) -> None:
        self._pending.append(task)
        self._post(self._do_pending)

    def close(self) -> None:
        self._do_pending()

    def _do_pending(self) -> None:
        while self._pending:
            self._pending.popleft()()
