"""Notices that the client or a worker has been told to end, and delays that for a checkpoint."""

from __future__ import annotations

import contextlib
import logging
import signal
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial
from types import FrameType
from typing import Any

from compiler.errors import ReplicaError
from replica.client.devices.logical_device import DeviceEpoch, LogicalDevice
from replica.protocol.messages import AllowTermination, DeferTermination, DeviceRequest
from replica.termination import DeferredTermination

_log = logging.getLogger("replica.training")


class Terminated(BaseException):
    """Cuts short a wait that may have no end, since the process is about to end."""


class TerminationWatch:
    """Holds SIGTERM back on the client and on a run's workers, from `start` to its block's end."""

    def __init__(self, device: LogicalDevice) -> None:
        self._device = device
        self._own: DeferredTermination | None = None
        self._workers: _WorkerDeferral | None = None
        self._is_interruptible = False
        self._was_handled = False  # by the program's own handler, during an interruptible block
        self._raised: BaseException | None = None  # by that handler

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self.is_ending and isinstance(error, Exception):  # nobody else will see it
            _log.error("%s: %s", type(error).__name__, error)
        if self._workers:
            self._workers.allow(list(self._device.ordinals))
        self._release()

    @property
    def is_requested(self) -> bool:
        """Whether some process waits for a checkpoint."""
        return self.is_ending or self._was_handled or bool(self._workers and self._workers.notified)

    @property
    def is_ending(self) -> bool:
        """Whether this process does."""
        return bool(self._own and self._own.is_pending) or self._raised is not None

    def start(self) -> None:
        self._own = DeferredTermination(self._on_signal)

    def cover(self, epoch: DeviceEpoch) -> None:
        """Extends it to these workers."""
        earlier = self._workers
        is_new = not earlier or earlier.epoch is not epoch
        if self._own and is_new and not self._device.session.link.is_simulated:
            self._workers = _WorkerDeferral(epoch)
            if earlier:
                earlier.allow(list(self._device.ordinals))

    def proceed(self) -> None:
        """Passes the signals on. It returns unless that ends this process."""
        if self._workers:
            self._workers.allow(self._workers.notified)
        self._release()
        self.start()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """A block that a signal does not wait for. It raises `Terminated` if the process ends."""
        try:
            self._is_interruptible = True
            if self.is_ending:
                self._on_signal(None)
            yield
        finally:
            self._is_interruptible = False

    def _on_signal(self, frame: FrameType | None) -> None:
        assert self._own
        is_fatal = not callable(self._own.previous)
        if is_fatal and callable(signal.getsignal(signal.SIGCHLD)):
            # A DataLoader's handler would raise as its processes end, whatever this one is doing.
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if not self._is_interruptible:
            return
        if not is_fatal and not self._raised:
            self._own.is_pending, self._was_handled = False, True
            try:
                self._own.previous(signal.SIGTERM, frame)  # it may be what ends the wait
                return
            except BaseException as error:
                self._raised = error
        self._is_interruptible = False  # a repeated signal must not disturb the cleaning up
        raise Terminated

    def _release(self) -> None:
        own, raised = self._own, self._raised
        self._own, self._raised, self._was_handled = None, None, False
        if own:
            own.release()
        if raised:
            raise raised


class _WorkerDeferral:
    """A `DeferTermination` on each worker of one epoch.

    Attributes:
        notified: The devices that have had the signal, and wait to be allowed to end.
    """

    def __init__(self, epoch: DeviceEpoch) -> None:
        self.epoch, self._session = epoch, epoch.device.session
        self._token, self._held = next(self._session.numbers), set(epoch.device.ordinals)
        self.notified: list[int] = []
        for device in epoch.device.ordinals:
            answer = self._session.ask(DeviceRequest, device, DeferTermination(self._token))
            answer.add_done_callback(partial(self._on_answer, device))

    def _on_answer(self, device: int, answer: Future[Any]) -> None:
        if device in self._held and not answer.exception():
            self.notified.append(device)

    def allow(self, devices: list[int]) -> None:
        """Empties the list."""
        with contextlib.suppress(ReplicaError):  # a closed client's workers have forgotten it
            while devices:
                self._held.discard(device := devices.pop())
                self._session.ask(DeviceRequest, device, AllowTermination(self._token))
