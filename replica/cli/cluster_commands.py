"""The commands that make a cluster of several hosts: `keys`, `serve`, `worker` and `launch`.

Each imports its work only when it is called, so that `--help` stays quick.
"""

from __future__ import annotations

import argparse
import logging
import os
import queue
import signal
import sys
from typing import Any

from compiler.errors import InvalidArgumentError
from replica.machine import ONE_BLAS_THREAD, host_name


def add_commands(subparsers: Any) -> None:
    for add in _add_keys, _add_serve, _add_worker, _add_launch:
        add(subparsers)


def _add_keys(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "keys",
        help="make a cluster's key files",
        description="Makes a cluster's key files. Whoever can read them can run code on it.",
    )
    parser.add_argument(
        "directory", metavar="DIR", help="made if need be; keys in it are never replaced"
    )
    parser.set_defaults(run=make_keys)


def make_keys(arguments: argparse.Namespace) -> None:
    from transport.messages.keys import Keys

    Keys.generate().save(os.path.expanduser(arguments.directory))
    print(f"made keys in {arguments.directory}; copy it to each host, and keep it private")


def _add_serve(subparsers: Any) -> None:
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
    _add_keys_option(parser)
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
    _add_topology_option(parser)
    parser.set_defaults(run=serve)


def serve(arguments: argparse.Namespace) -> None:
    from replica.coordinator.settings import checked_size
    from replica.launchers.remote.addresses import listening_address, load_keys
    from replica.launchers.remote.server import Admission, CoordinatorServer, network_timing
    from replica.protocol.messages import Failure
    from replica.topology_files import load_topology
    from transport.messages.sockets import Listener

    replicas, devices = checked_size(arguments.replicas, arguments.devices)
    topology = load_topology(arguments.topology) if arguments.topology is not None else None
    admission = Admission(replicas, devices, topology)
    timing, address = network_timing(), listening_address(arguments.listen)
    listener = Listener(address, load_keys(arguments.keys), timing.heartbeat_seconds)
    server = CoordinatorServer(listener, admission, timing)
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


def _add_worker(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "worker",
        help="be one device of a cluster that is started by hand",
        description="Works for `replica serve` until that ends. If the coordinator gives it up, "
        "as after a cut link, it starts afresh and joins again.",
    )
    parser.add_argument(
        "--connect",
        metavar="ADDRESS",
        default="127.0.0.1",
        help="where `replica serve` listens (default: %(default)s, port 7420)",
    )
    _add_keys_option(parser)
    parser.add_argument(
        "--threads", metavar="N", type=int, default=1, help="for its replica (default: %(default)s)"
    )
    parser.add_argument(
        "--listen",
        metavar="ADDRESS",
        help="for workers on other hosts (default: a free port on the interface that leads to "
        "the coordinator)",
    )
    parser.set_defaults(run=worker)


def worker(arguments: argparse.Namespace) -> None:
    os.environ.update(ONE_BLAS_THREAD)  # before NumPy loads
    from replica.coordinator.settings import checked_threads
    from replica.launchers.remote.addresses import dialing_address, load_keys, peer_address
    from replica.launchers.remote.worker import work_for

    coordinator, keys = dialing_address(arguments.connect), load_keys(arguments.keys)
    listen = None if arguments.listen is None else peer_address(arguments.listen)
    threads = checked_threads(arguments.threads)
    if arguments.log_level:  # or they would follow the client's level once this worker has joined
        for name in "replica.worker", "replica.transport":
            logging.getLogger(name).setLevel(arguments.log_level.upper())
    print(f"offering a device on {host_name()} to {coordinator}", flush=True)
    if work_for(coordinator, keys, threads, listen=listen):
        print("replica: the coordinator gave this worker up; joining again", file=sys.stderr)
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])  # this ends any run


def _add_launch(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "launch",
        help="run a script on a cluster from mpirun or srun",
        description="Every rank hosts a worker. Rank 0 also runs the script, which calls "
        "replica.connect(). The exit status is the script's.",
    )
    parser.add_argument("--replicas", metavar="N", type=int, help="default: one for each rank")
    parser.add_argument("--threads", metavar="N", type=int, default=1, help="for each rank")
    _add_topology_option(parser)
    parser.add_argument("script", metavar="SCRIPT.py", help="run once, beside rank 0")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    parser.set_defaults(run=launch)


def launch(arguments: argparse.Namespace) -> int:
    if arguments.log_level:
        raise InvalidArgumentError(
            "--log-level does not go with launch, whose logs go to the script; there, call "
            f'logging.getLogger("replica").setLevel("{arguments.log_level.upper()}")'
        )
    environment = dict(os.environ)
    os.environ.update(ONE_BLAS_THREAD)  # before NumPy loads
    from replica.launchers.remote.on_mpi import run_rank
    from replica.topology_files import load_topology

    topology = load_topology(arguments.topology) if arguments.topology is not None else None
    command = [sys.executable, arguments.script, *arguments.arguments]
    return run_rank(command, environment, arguments.replicas, arguments.threads, topology)


def _add_keys_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--keys", metavar="DIR", required=True, help="from `replica keys`")


def _add_topology_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--topology",
        metavar="FILE.toml",
        help="as for `replica simulate`; hosts of one rack get neighbouring replicas",
    )
