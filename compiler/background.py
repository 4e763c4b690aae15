"""`Task`: work that spare cores do while the thread that made it goes on.

It pays only for work that is mostly outside the GIL, as LLVM's is. The helper threads end soon
after the last task. They are not daemons, since the process must not exit in the midst of LLVM.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# To start a thread is to wait until it is scheduled, so a helper stays for a script's next program.
# It looks often for the script's end, which waits for it.
_LINGER_POLLS, _POLL_SECONDS = 10, 0.005


class Task(Generic[T]):
    """A call that is made once, by a helper or by whoever needs its result first.

    On one core it is made at once. It may ask for the results of earlier tasks.
    """

    _result: T

    def __init__(self, call: Callable[[], T]) -> None:
        self._call: Callable[[], T] | None = call
        self._running = threading.RLock()
        if not _helpers.offer(self):
            self.result()

    def result(self) -> T:
        """Waits for the call, or makes it. One that has failed is made again, to raise here."""
        with self._running:
            if self._call:
                self._result, self._call = self._call(), None
        return self._result

    def attempt(self) -> None:
        """Makes the call unless another thread is making it, and keeps quiet if it fails."""
        if self._running.acquire(blocking=False):
            try:
                with contextlib.suppress(Exception):
                    self.result()
            finally:
                self._running.release()


class Helper(threading.Thread):
    """A thread that does tasks, and none of the user's code."""


class _Helpers:
    """At most one for each spare core, and the tasks that wait for them."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._waiting = deque[Task[Any]]()
        self._threads, self._idle = set[threading.Thread](), 0
        self._changed = threading.Condition()

    def offer(self, task: Task[Any]) -> bool:
        """Returns whether there is a helper to take it."""
        with self._changed:
            has_spare_core = len(self._threads) < len(os.sched_getaffinity(0)) - 1
            if has_spare_core and self._idle <= len(self._waiting):
                helper = Helper(target=self._serve, name="replica-compiler", daemon=False)
                with contextlib.suppress(RuntimeError):  # none starts at exit, or beyond a limit
                    helper.start()
                    self._threads.add(helper)
            if self._threads:
                self._waiting.append(task)
                self._changed.notify()
            return bool(self._threads)

    def _serve(self) -> None:
        while task := self._take():
            task.attempt()
            del task  # and with it what it refers to

    def _take(self) -> Task[Any] | None:
        with self._changed:
            self._idle += 1
            for _ in range(_LINGER_POLLS):
                if not self._waiting and threading.main_thread().is_alive():
                    self._changed.wait(_POLL_SECONDS)
            self._idle -= 1
            if self._waiting:
                return self._waiting.popleft()
            self._threads.discard(threading.current_thread())
            return None

    def join(self) -> None:
        for helper in self._threads.copy():
            helper.join()


_helpers = _Helpers()
# A child would wait for ever for a task that one of its parent's helpers had begun.
os.register_at_fork(before=_helpers.join, after_in_child=_helpers.forget)
