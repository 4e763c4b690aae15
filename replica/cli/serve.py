"""`replica serve`: the coordinator of a cluster that is started by hand."""

from __future__ import annotations

import argparse
import logging
import queue
import signal
from typing import Any

from replica.cli.keys import add_keys_option


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "serve",
        help="coordinate a cluster that is started by hand",
        description="Coordinates workers from `replica worker`, for one client at a time. "
        "Ctrl-C or SIGTERM ends it, and its workers too.",
    )
    parser.add_argument(
        "--listen",
        metavar="ADDRESS",
        default="127.0.0.1",
        help="HOST, HOST:PORT or tcp://HOST:PORT (default: %(default)s, port 7420)",
    )
    add_keys_option(parser)
    parser.add_argument(
        "--replicas",
        metavar="N",
        type=int,
        required=True,
        help="how many copies of each program run together",
    )
    parser.add_argument(
        "--devices", metavar="N", type=int, help="the workers to wait for (default: the replicas)"
    )
    add_topology_option(parser)
    parser.set_defaults(run=run)


def add_topology_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--topology",
        metavar="FILE.toml",
        help="as for `replica simulate`; hosts of one rack get neighbouring replicas",
    )


def run(arguments: argparse.Namespace) -> None:
    from replica.coordinator.sizes import checked_size
    from replica.launchers.remote.addresses import listening_address, load_keys
    from replica.launchers.remote.admission import Admission
    from replica.launchers.remote.server import CoordinatorServer, network_timing
    from replica.protocol.messages import Failure
    from replica.topology_files import load_topology
    from transport.messages.sockets import Listener

    replicas, devices = checked_size(arguments.replicas, arguments.devices)
    topology = load_topology(arguments.topology) if arguments.topology is not None else None
    seating = Admission(replicas, devices, topology)
    timing, address = network_timing(), listening_address(arguments.listen)
    listener = Listener(address, load_keys(arguments.keys), timing.heartbeat_seconds)
    server = CoordinatorServer(listener, seating, timing)
    if arguments.log_level is None:
        logging.getLogger("replica.coordinator").setLevel(logging.INFO)  # who comes and goes
    endings = queue.SimpleQueue[object]()
    signal.signal(signal.SIGTERM, lambda *_: endings.put(None))
    server.open(endings.put)
    try:
        print(f"listening on {listener.address} for {devices} worker(s)", flush=True)
        if isinstance(failure := endings.get(), Failure):
            raise failure.error()
    finally:
        server.close()
