"""A host's agent: it offers devices to a coordinator, and starts the workers that this asks for."""

from __future__ import annotations

import contextlib
import itertools
import logging
import secrets
import signal
import time

import zmq

from compiler.errors import InvalidArgumentError
from compiler.lir.target import native_target
from replica import machine
from replica.coordinator.settings import Timing
from replica.launchers import limits
from replica.launchers.local.cluster import WorkerProcess, describe_exit, worker_environment
from replica.launchers.remote.addresses import later_port
from replica.protocol import codec, messages
from replica.protocol.messages import Message
from transport.messages.descriptors import raise_descriptor_limit
from transport.messages.keys import Keys
from transport.messages.sockets import Dialer

_log = logging.getLogger("replica.worker")

_HEARTBEAT_SECONDS = 0.5


class Agent:
    """Runs workers as child processes, which end when this one does.

    Args:
        listen: Where the workers listen for their peers. With a port, each takes one from there on.
        host: The name under which they appear; by default, this machine's.
    """

    def __init__(
        self,
        coordinator: str,
        keys: Keys,
        devices: int,
        threads: int,
        listen: str | None = None,
        host: str | None = None,
    ) -> None:
        limits.check_host(devices)
        raise_descriptor_limit()  # it may be asked for more workers than that
        self._coordinator, self._keys, self._threads = coordinator, keys, threads
        self._listen, host = listen, host or machine.host_name()
        self._environment = worker_environment() | {"REPLICA_HOST": host}
        resources = native_target().name, machine.usable_memory_bytes(), limits.WORKER_BYTES
        self._offer = messages.Offer(secrets.token_hex(8), host, devices, *resources)
        self._workers: dict[int, WorkerProcess] = {}  # by their port's distance from the first
        self.is_terminating = False

    def terminate(self) -> None:
        """Has `run` pass SIGTERM on, and return when the workers have ended. Safe in a handler."""
        self.is_terminating = True

    def run(self) -> None:
        """Serves one coordinator after another at its address, until one says to shut down."""
        ack_timeout = Timing.from_environment().heartbeat_seconds
        self._dialer = Dialer(self._coordinator, self._keys, ack_timeout_seconds=ack_timeout)
        try:
            while not self.is_terminating:
                if not self._serve():
                    return
            for worker in self._workers.values():
                worker.process.terminate()
                worker.process.send_signal(signal.SIGCONT)
            while self._workers and self._serve():
                pass
        finally:
            self._kill()
            self._dialer.close()

    def _serve(self) -> bool:
        """Sends a heartbeat, and works until the next is due. Returns False on `Shutdown`."""
        due = time.monotonic() + _HEARTBEAT_SECONDS
        self._send(self._offer)
        if busy := tuple(worker.name for worker in self._workers.values() if worker.is_busy()):
            self._send(messages.WorkersBusy(busy))
        while (seconds := due - time.monotonic()) > 0:
            match self._receive():
                case None:
                    self._reap(seconds)
                case messages.StartWorker(name) if not self.is_terminating:
                    self._start(name)
                case messages.KillWorkers(name):
                    self._kill(name)
                case messages.Shutdown():
                    return False
        return True

    def _receive(self) -> Message | None:
        while packet := self._dialer.receive(timeout=0):
            with contextlib.suppress(InvalidArgumentError):
                return codec.decode(packet)
        return None

    def _send(self, message: Message) -> None:
        self._dialer.send(codec.encode(message))

    def _start(self, name: str) -> None:
        number = next(n for n in itertools.count() if n not in self._workers)
        try:
            listen = later_port(self._listen, number) if self._listen else ""
            module = "replica.launchers.remote.worker"
            arguments = [module, self._coordinator, listen, name, str(self._threads)]
            keys = self._keys.to_bytes() + b"\n"
            self._workers[number] = worker = WorkerProcess(name, arguments, self._environment, keys)
        except (OSError, InvalidArgumentError) as error:
            self._send(messages.WorkerExited(name, f"was not launched: {error}"))
        else:
            _log.info("started a worker as pid %d", worker.process.pid)

    def _reap(self, seconds: float) -> None:
        """Waits for a message or an exit, and reports any exits."""
        poller = zmq.Poller()
        for source in self._dialer.socket, *(each.sentinel for each in self._workers.values()):
            poller.register(source, zmq.POLLIN)
        ready = dict(poller.poll(int(seconds * 1000) + 1))
        for number, worker in list(self._workers.items()):
            if worker.sentinel in ready and worker.has_exited():
                reason = describe_exit(self._workers.pop(number).reap())
                self._send(messages.WorkerExited(worker.name, reason))

    def _kill(self, name: str = "") -> None:
        doomed = [number for number, worker in self._workers.items() if name in ("", worker.name)]
        for number in doomed:
            self._workers[number].process.kill()
        for number in doomed:
            self._workers.pop(number).reap()
