"""The main loop of a worker process, which relays messages between a socket and a `Worker`."""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import zmq

from compiler.errors import InvalidArgumentError
from replica.protocol import codec, messages
from replica.protocol.messages import Failure, Message
from replica.thread_queues import PollableQueue
from replica.worker.core import LOG, Worker
from replica.worker.native import NativeDevice
from replica.worker.termination import TerminationGuard
from transport.messages import wire
from transport.net.network import PeerNetwork
from transport.threads import service_thread

_POLL_MILLISECONDS = 500
_HEARTBEAT_SECONDS = 1.2  # with nothing sent; a worker that answers its probes need send no more


class CoordinatorConnection(Protocol):
    """A worker's connection to the coordinator: a `Dialer`, or its equivalent over MPI."""

    @property
    def socket(self) -> Any:
        """What a `zmq.Poller` can wait on, once `receive` has returned None."""

    def send(self, message: wire.Packet) -> None: ...

    def receive(self, timeout: float | None = None) -> wire.Packet | None: ...

    def close(self) -> None: ...


class _LogForwarder(logging.Handler):
    def __init__(self, send: Callable[[Message], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(messages.LogMessage(record.levelno, record.name, self.format(record)))


def serve(
    connection: CoordinatorConnection,
    name: str,
    threads: int,
    should_end: Callable[[], bool],
    network: PeerNetwork | None = None,
) -> bool:
    """Runs a worker until the coordinator or `should_end` says to stop. It owns this process.

    Returns True if the coordinator goes on, but has evicted this worker.
    """
    outbox: PollableQueue[Message] = PollableQueue()
    logging.getLogger("replica").addHandler(_LogForwarder(outbox.put))
    device = NativeDevice(threads, network)
    worker, poller = Worker(device, outbox.put), zmq.Poller()
    termination = TerminationGuard(outbox.put)
    poller.register(connection.socket, zmq.POLLIN)
    poller.register(outbox.fileno(), zmq.POLLIN)
    # Unlike an answer to a probe, a heartbeat does not wait behind what this worker is being sent.
    heartbeat: Message = messages.Hello(name, device.info)
    due = time.monotonic()
    try:
        while not should_end():
            termination.poll()
            if (now := time.monotonic()) >= due:
                outbox.put(heartbeat)
            for packet in itertools.chain.from_iterable(map(codec.fragment, outbox.drain())):
                connection.send(packet)
                due = now + _HEARTBEAT_SECONDS
            match _next_message(connection):
                case None:
                    poller.poll(_POLL_MILLISECONDS)
                case Failure():
                    return True
                case messages.Shutdown():
                    worker.close()
                    break
                case message:
                    heartbeat = messages.Heartbeat()
                    _configure_process(message, network)
                    if not termination.handle(message):
                        with _beating_if_slow(message, connection):
                            worker.handle(message)
    except BaseException:
        worker.close()  # or a thread that waits on a queue would keep the process from exiting
        raise
    finally:
        termination.close()
    return False


@contextlib.contextmanager
def _beating_if_slow(message: Message, connection: CoordinatorConnection) -> Iterator[None]:
    """Lends the connection to a thread that sends heartbeats, while programs are being bound."""
    if not isinstance(message, messages.Load | messages.Prepare):
        yield
        return

    def beat() -> None:
        while not is_done.wait(_HEARTBEAT_SECONDS):
            connection.send(codec.encode(messages.Heartbeat()))

    is_done = threading.Event()
    (thread := service_thread("replica-heartbeat", beat)).start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def _configure_process(message: Message, network: PeerNetwork | None) -> None:
    match message:
        case messages.SetLogLevel(level):
            logging.getLogger("replica").setLevel(level)
        case messages.SetTiming(heartbeat_seconds=float(seconds)) if network:
            # Longer than the coordinator's timeout, as that can tell better which worker has gone.
            network.silence_seconds = 2 * seconds


def _next_message(connection: CoordinatorConnection) -> Message | None:
    while received := connection.receive(timeout=0):
        try:
            return codec.decode(received)
        except InvalidArgumentError as error:
            if request := codec.request_of(received):
                connection.send(codec.encode(messages.Failed(request, Failure.of(error))))
            else:
                LOG.warning("dropped a %s", error)
    return None
