"""Serves a client that cannot map this device's memory."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from compiler.errors import FailedPreconditionError, InvalidArgumentError
from replica.device_access import Check, SharedAccess
from replica.protocol import messages
from replica.protocol.messages import Dequeue, Enqueue, Failed, Failure, Message, Succeeded
from replica.protocol.packing import arrays_of
from transport.shm.device_memory import DeviceMemory


class Operations:
    """Heap operations are done in order, at once. Each wait on a queue gets a thread."""

    def __init__(self, memory: DeviceMemory, send: Callable[[Message], None]) -> None:
        self._access, self._send = SharedAccess(memory), send
        self._threads = ThreadPoolExecutor(sys.maxsize, "replica-queue")
        self._interruptions: dict[int, threading.Event] = {}  # by token

    def serve(self, request: int, operation: Message) -> None:
        if isinstance(operation, Enqueue | Dequeue):
            self._interruptions[operation.token] = threading.Event()
            self._threads.submit(self._serve_queue, request, operation)
        else:
            self._send(Succeeded(request, self._do(operation)))

    def interrupt_all(self) -> None:
        for interruption in list(self._interruptions.values()):
            interruption.set()

    def _do(self, operation: Message) -> tuple[Message, ...]:
        match operation:
            case messages.Read(offset, size):
                return (messages.Write(offset, self._access.read(offset, size)),)
            case messages.Write(offset, data):
                source = np.frombuffer(data, np.uint8)
                self._access.read(offset, len(source))[:] = source
            case messages.Release(offset, size) if offset >= 0:
                self._access.release(offset, size)
            case messages.CloseInfeed():
                self._access.close_infeed()
            case messages.CountQueues(names):
                return tuple(map(self._access.count, names))
            case messages.EmptyQueues(names):
                for name in names:
                    self._access.empty(name)
            case messages.Interrupt(token):
                if interruption := self._interruptions.get(token):
                    interruption.set()
            case _:
                raise InvalidArgumentError(f"a worker cannot serve {operation!r:.200}")
        return ()

    def _serve_queue(self, request: int, operation: Enqueue | Dequeue) -> None:
        def check() -> None:
            if self._interruptions[operation.token].is_set():
                raise FailedPreconditionError("the wait was interrupted")

        try:
            self._send(Succeeded(request, self._use_queue(operation, check)))
        except Exception as error:
            self._send(Failed(request, Failure.of(error)))
        finally:
            del self._interruptions[operation.token]

    def _use_queue(self, operation: Enqueue | Dequeue, check: Check) -> tuple[Message, ...]:
        queue, timeout = operation.queue, operation.timeout
        if isinstance(operation, Dequeue):
            wanted = (operation.shape, operation.at_least, operation.limit)
            taken = self._access.dequeue(queue, *wanted, timeout, check)
            return (taken,) if taken else ()
        values = operation.values
        leaves = arrays_of(values.leaves, list(values.shape.leaves()), values.count)
        count = self._access.enqueue(queue, replace(values, leaves=tuple(leaves)), timeout, check)
        return (replace(values, count=count, leaves=()),)
