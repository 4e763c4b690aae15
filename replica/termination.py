"""Holds SIGTERM back, in a client or a worker, until a checkpoint has been written."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from transport import forks
from transport.threads import service_thread

# After this long, a process that waits for another's checkpoint ends without it.
GRACE_SECONDS = 120.0

_WAKE_SIGNAL = signal.SIGURG  # which does nothing by default
_WAKE_SECONDS, _WAKE_TRIES = 0.1, 50


class DeferredTermination:
    """Takes the place of SIGTERM's handler, and passes the signal on to that handler later.

    It does nothing if the signal is ignored, or outside the main thread, which alone has handlers.

    Attributes:
        previous: The handler whose place it has taken.
        is_pending: Whether a signal has come, and has not been passed on.
    """

    def __init__(self, on_signal: Callable[[FrameType | None], None]) -> None:
        self._on_signal = on_signal
        self.previous: Any = signal.getsignal(signal.SIGTERM)
        self.is_pending = False
        self._waker: _MainThreadWaker | None = None
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and self.previous not in (signal.SIG_IGN, None):
            self._waker = _MainThreadWaker()
            signal.signal(signal.SIGTERM, self._handle)
            forks.register(self)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.is_pending = True
        if self._waker:
            self._waker.is_awake = True
        self._on_signal(frame)

    def release_in_child(self) -> None:
        """A forked child, such as a pool's, has no checkpoint to wait for."""
        self.is_pending = False
        self._restore()

    def _restore(self) -> None:
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self.previous)
        if waker := self._waker:
            self._waker = None
            waker.close()

    def release(self) -> None:
        """Puts the previous handler back and gives it any signal, which by default is the end."""
        self._restore()
        if not self.is_pending:
            return
        self.is_pending = False
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        is_fatal = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        signal.raise_signal(signal.SIGTERM)
        if is_fatal:  # the first process of a container is not ended by a signal
            raise SystemExit(128 + signal.SIGTERM)


class _MainThreadWaker:
    """Interrupts the main thread's wait if SIGTERM has come and Python has not run its handler.

    That happens if the kernel gave the signal to another thread, or gave it just before the wait.
    """

    def __init__(self) -> None:
        self._receiver, self._sender = os.pipe()
        os.set_blocking(self._sender, False)
        self.is_awake = False
        if signal.getsignal(_WAKE_SIGNAL) is signal.SIG_DFL:
            signal.signal(_WAKE_SIGNAL, _do_nothing)
        self._previous = signal.set_wakeup_fd(self._sender, warn_on_full_buffer=False)
        service_thread("replica-signals", self._watch, threading.get_ident()).start()

    def _watch(self, main: int) -> None:
        with open(self._receiver, "rb", buffering=0) as signals:
            while numbers := signals.read(64):
                with contextlib.suppress(OSError):  # an event loop may count on them too
                    os.write(self._previous, numbers)
                if signal.SIGTERM in numbers:
                    self._wake(main)

    def _wake(self, main: int) -> None:
        for _ in range(_WAKE_TRIES):
            time.sleep(_WAKE_SECONDS)
            if self.is_awake:
                break
            signal.pthread_kill(main, _WAKE_SIGNAL)
        self.is_awake = False

    def close(self) -> None:
        if (latest := signal.set_wakeup_fd(self._previous)) != self._sender:
            signal.set_wakeup_fd(latest)
        if signal.getsignal(_WAKE_SIGNAL) is _do_nothing:
            signal.signal(_WAKE_SIGNAL, signal.SIG_DFL)
        os.close(self._sender)


def _do_nothing(number: int, frame: FrameType | None) -> None:
    pass
