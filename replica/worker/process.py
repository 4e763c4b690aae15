"""Connects a worker to its coordinator's socket."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Any, Protocol

import zmq

from compiler.errors import InvalidArgumentError
from replica.protocol import codec
from replica.protocol.codec import fragment
from replica.protocol.messages import (
    Failed,
    Failure,
    Heartbeat,
    Hello,
    LogMessage,
    Message,
    Shutdown,
)
from replica.thread_queues import PollableQueue
from replica.worker.core import Worker
from transport.messages import wire
from transport.net.network import PeerNetwork

_log = logging.getLogger("replica.worker")

_POLL_MILLISECONDS = 500
_PULSE_SECONDS = 0.9


class CoordinatorConnection(Protocol):
    """What leads to the coordinator: a `Dialer`, or something like one."""

    @property
    def socket(self) -> Any:
        """For a `zmq.Poller` to wait on, once `receive` has given None."""

    def send(self, message: wire.Packet) -> None: ...

    def receive(self, timeout: float | None = None) -> wire.Packet | None: ...

    def close(self) -> None: ...


class _ForwardedLogs(logging.Handler):
    def __init__(self, send: Callable[[Message], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(LogMessage(record.levelno, record.name, self.format(record)))


def serve(
    line: CoordinatorConnection,
    name: str,
    threads: int,
    should_end: Callable[[], bool],
    network: PeerNetwork | None = None,
) -> bool:
    """Serves until the coordinator says to stop, or `should_end` does. It owns this process.

    True means that the coordinator goes on, but has given this worker up.
    """
    outbox: PollableQueue[Message] = PollableQueue()
    logging.getLogger("replica").addHandler(_ForwardedLogs(outbox.put))
    worker = Worker(outbox.put, threads, network)
    try:
        return _relay(line, worker, name, outbox, should_end)
    except BaseException:
        worker.close()  # or a thread that waits on a queue would keep the process from exiting
        raise


def _relay(
    line: CoordinatorConnection,
    worker: Worker,
    name: str,
    outbox: PollableQueue[Message],
    should_end: Callable[[], bool],
) -> bool:
    poller = zmq.Poller()
    poller.register(line.socket, zmq.POLLIN)
    poller.register(outbox.fileno(), zmq.POLLIN)
    # Unlike an answer to a probe, a pulse does not wait behind what this worker is being sent.
    sign_of_life: Message = Hello(name, worker.info)
    due = time.monotonic()
    while not should_end():
        if (now := time.monotonic()) >= due:
            outbox.put(sign_of_life)
            due = now + _PULSE_SECONDS
        for message in outbox.drain():
            for packet in fragment(message):
                line.send(packet)
        match _next_message(line):
            case None:
                poller.poll(_POLL_MILLISECONDS)
            case Failure():
                return True
            case Shutdown():
                worker.close()
                break
            case message:
                sign_of_life = Heartbeat()
                worker.handle(message)
    return False


def _next_message(line: CoordinatorConnection) -> Message | None:
    while received := line.receive(timeout=0):
        try:
            return codec.decode(received)
        except InvalidArgumentError as error:
            if request := codec.request_of(received):
                line.send(codec.encode(Failed(request, Failure.of(error))))
            else:
                _log.warning("dropped a %s", error)
    return None
