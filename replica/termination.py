"""Holds SIGTERM back, in a client or a worker, until a checkpoint has been written."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

# After this long, a process that waits for another's checkpoint ends without it.
GRACE_SECONDS = 120.0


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
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and self.previous not in (signal.SIG_IGN, None):
            signal.signal(signal.SIGTERM, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        self.is_pending = True
        self._on_signal(frame)

    def release(self) -> None:
        """Puts the previous handler back and gives it any signal, which by default is the end."""
        if signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, self.previous)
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
