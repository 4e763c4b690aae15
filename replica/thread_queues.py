"""Queues that pass work from any thread to the one thread that does it."""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from transport.threads import service_thread

T = TypeVar("T")

_log = logging.getLogger("replica.client")


class PollableQueue(Generic[T]):
    """A queue that a poller can wait for. `put` is safe in finalizers, and after `close`."""

    def __init__(self) -> None:
        self._items: deque[T] = deque()
        self._eventfd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._lock = threading.RLock()  # keeps `put` from writing to a descriptor that was reused
        self._owner: int | None = os.getpid()

    def fileno(self) -> int:
        return self._eventfd

    def put(self, item: T) -> None:
        if self._owner == os.getpid():
            with self._lock:
                if self._owner is not None:
                    self._items.append(item)
                    os.eventfd_write(self._eventfd, 1)

    def drain(self) -> Iterator[T]:
        """Takes the items that are there now. Later ones make the descriptor readable again."""
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._eventfd)
        for _ in range(len(self._items)):
            yield self._items.popleft()

    def close(self) -> None:
        with self._lock:
            if self._owner is not None:
                self._owner = None
                self._items.clear()
                os.close(self._eventfd)


class SerialExecutor:
    """Calls functions in order on a thread of its own, which starts with the first.

    Unlike a `ThreadPoolExecutor`, it never delays exit, and it still runs tasks after `close`.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._queue: queue.SimpleQueue[Callable[[], object] | None] | None = None
        self._lock = threading.Lock()
        self._closed = False

    def submit(self, task: Callable[[], object]) -> None:
        with self._lock:
            if not self._closed:
                if self._queue is None:
                    self._queue = queue.SimpleQueue()
                    service_thread(self._name, _run_all, self._queue).start()
                self._queue.put(task)
                return
        _run(task)

    def close(self) -> None:
        """Lets the thread end after its queued tasks. Later tasks run in `submit` itself."""
        with self._lock:
            self._closed = True
            if self._queue:
                self._queue.put(None)


def _run_all(tasks: queue.SimpleQueue[Callable[[], object] | None]) -> None:
    while task := tasks.get():
        _run(task)
        del task  # it may be all that keeps a buffer alive


def _run(task: Callable[[], object]) -> None:
    try:
        task()
    except Exception:
        _log.exception("a callback failed")
