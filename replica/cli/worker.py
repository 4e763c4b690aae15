"""`replica worker`: one device of a cluster that is started by hand."""

from __future__ import annotations

import argparse
import logging
import os
import sys
from typing import Any

from replica.cli.keys import add_keys_option
from replica.machine import ONE_BLAS_THREAD, host_name


def register(subparsers: Any) -> None:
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
    add_keys_option(parser)
    parser.add_argument(
        "--threads", metavar="N", type=int, default=1, help="for its replica (default: %(default)s)"
    )
    parser.add_argument(
        "--listen",
        metavar="ADDRESS",
        help="for workers on other hosts (default: a free port on the interface that leads to "
        "the coordinator)",
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    os.environ.update(ONE_BLAS_THREAD)  # before NumPy loads
    from replica.coordinator.sizes import checked_threads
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
