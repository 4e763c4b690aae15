"""Connects a worker to its coordinator's socket."""

from __future__ import annotations

import logging
from collections.abc import Callable

import zmq

from compiler.errors import InvalidArgumentError
from replica import codec
from replica.mailbox import Mailbox
from replica.protocol import Hello, Logged, Message, Shutdown
from replica.worker.core import Worker
from transport.sockets import Dialer

_log = logging.getLogger("replica.worker")

_POLL_MILLISECONDS = 500


class _ForwardedLogs(logging.Handler):
    def __init__(self, send: Callable[[Message], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Logged(record.levelno, record.name, self.format(record)))


def serve(dialer: Dialer, name: str, threads: int, should_end: Callable[[], bool]) -> None:
    """Serves until the coordinator says to stop, or `should_end` does. It owns this process."""
    outbox: Mailbox[Message] = Mailbox()
    logging.getLogger("replica").addHandler(_ForwardedLogs(outbox.put))
    worker = Worker(outbox.put, threads)
    outbox.put(Hello(name, worker.info))
    poller = zmq.Poller()
    poller.register(dialer.socket, zmq.POLLIN)
    poller.register(outbox.fileno(), zmq.POLLIN)
    while not should_end():
        for message in outbox.drain():
            dialer.send(codec.encode(message))
        poller.poll(_POLL_MILLISECONDS)
        if received := dialer.receive(timeout=0):
            try:
                message = codec.decode(received)
            except InvalidArgumentError as error:
                _log.warning("dropped a %s", error)
                continue
            if isinstance(message, Shutdown):
                return
            worker.handle(message)
