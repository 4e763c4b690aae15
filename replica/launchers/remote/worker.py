"""A worker that reaches its coordinator and its peers over TCP."""

from __future__ import annotations

import logging
import os
import secrets
import sys
import threading
import time
import traceback

from replica.coordinator.settings import Timing
from replica.launchers.remote.addresses import address_facing
from replica.worker.process import serve
from transport.messages.keys import Keys
from transport.messages.sockets import Dialer
from transport.net.backend import TcpBackend
from transport.net.network import PeerNetwork

_log = logging.getLogger("replica.worker")

_RETRY_SECONDS = 1.0


def work_for(
    coordinator: str,
    keys: Keys,
    threads: int,
    *,
    listen: str | None = None,
    name: str | None = None,
    outlives_coordinator: bool = True,
) -> bool:
    """Makes this process a worker until it is told to stop. Returns whether it was given up."""
    ack_timeout = Timing.from_environment().heartbeat_seconds
    network = PeerNetwork(TcpBackend(listen or _await_route(coordinator), keys))
    dialer = Dialer(coordinator, keys, ack_timeout_seconds=ack_timeout)
    _log.info("listening for peers on %s, and dialing %s", network.address, coordinator)
    should_end = (lambda: False) if outlives_coordinator else dialer.take_disconnect
    return serve(dialer, name or secrets.token_hex(8), threads, should_end, network)


def _await_route(coordinator: str) -> str:
    """Waits until the coordinator's name resolves, which on Kubernetes may be late."""
    has_warned = False
    while True:
        try:
            return address_facing(coordinator)
        except OSError as error:
            if not has_warned:
                _log.warning("cannot reach %s yet: %s", coordinator, error.strerror)
            has_warned = True
            time.sleep(_RETRY_SECONDS)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":  # under an agent, which sends the keys on standard input
    coordinator, listen, name, threads = sys.argv[1:]
    keys = Keys.from_bytes(sys.stdin.buffer.readline().rstrip(b"\n"))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        work_for(
            coordinator, keys, int(threads), listen=listen, name=name, outlives_coordinator=False
        )
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # a program may still be running, and there is nothing to flush
