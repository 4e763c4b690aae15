"""The queues through which evaluated replicas reach each other and the host."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

from compiler.errors import DeadlockError
from compiler.hlo.values import HostValue


class Mailboxes:
    """Unbounded FIFO queues by address. A wait that nobody is left to end is an error.

    The addresses are `("infeed", replica)`, `("outfeed", replica)`, `("channel", number, replica)`
    and `("collective", sender, receiver)`.
    """

    def __init__(self) -> None:
        self._queues: defaultdict[Hashable, deque[HostValue]] = defaultdict(deque)
        self._changed = threading.Condition()
        self._running = 1
        self._awaited: list[Hashable] = []

    def put(self, address: Hashable, value: HostValue) -> None:
        with self._changed:
            self._queues[address].append(value)
            self._changed.notify_all()

    def take(self, address: Hashable, waiter: str) -> HostValue:
        with self._changed:
            self._awaited.append(address)
            try:
                self._changed.wait_for(lambda: self._queues[address] or self._is_stuck())
            finally:
                self._awaited.remove(address)
            if not self._queues[address]:
                raise DeadlockError(f"{waiter} waits for a value that nobody is left to send")
            return self._queues[address].popleft()

    def drain(self, address: Hashable) -> list[HostValue]:
        with self._changed:
            return list(self._queues.pop(address, ()))

    def run_together(self, tasks: Sequence[Callable[[], HostValue]]) -> list[HostValue]:
        """Runs each task on a thread of its own. A failure outranks the deadlocks it causes."""
        self._running = len(tasks)
        with ThreadPoolExecutor(len(tasks)) as threads:
            futures = [threads.submit(self._run, task) for task in tasks]
        self._running = 1
        for future in futures:
            if not isinstance(future.exception(), DeadlockError):
                future.result()
        return [future.result() for future in futures]

    def _run(self, task: Callable[[], HostValue]) -> HostValue:
        try:
            return task()
        finally:
            with self._changed:
                self._running -= 1
                self._changed.notify_all()

    def _is_stuck(self) -> bool:
        everyone_waits = len(self._awaited) >= self._running
        return everyone_waits and not any(self._queues[address] for address in self._awaited)
