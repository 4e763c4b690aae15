"""A worker that reaches its coordinator and its peers over TCP."""

from __future__ import annotations

import logging
import secrets
import time

from replica.coordinator.timing import Timing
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
    """Serves until told to stop, and says whether that was a dismissal. It owns this process."""
    patience = Timing.from_environment().heartbeat_seconds
    network = PeerNetwork(TcpBackend(listen or _await_route(coordinator), keys))
    dialer = Dialer(coordinator, keys, ack_timeout_seconds=patience)
    _log.info("listening for peers on %s, and dialing %s", network.address, coordinator)
    should_end = (lambda: False) if outlives_coordinator else dialer.take_disconnect
    return serve(dialer, name or secrets.token_hex(8), threads, should_end, network)


def _await_route(coordinator: str) -> str:
    """The coordinator's name may come into being after this worker, as on Kubernetes."""
    has_warned = False
    while True:
        try:
            return address_facing(coordinator)
        except OSError as error:
            if not has_warned:
                _log.warning("cannot reach %s yet: %s", coordinator, error.strerror)
            has_warned = True
            time.sleep(_RETRY_SECONDS)
