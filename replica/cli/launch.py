"""`replica launch`: runs a script on the ranks that mpirun or srun has started."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

from compiler.errors import InvalidArgumentError
from replica.cli.serve import add_topology_option
from replica.machine import ONE_BLAS_THREAD


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "launch",
        help="run a script on a cluster from mpirun or srun",
        description="Every rank hosts a worker. Rank 0 also runs the script, which calls "
        "replica.connect(). The exit status is the script's.",
    )
    parser.add_argument("--replicas", metavar="N", type=int, help="default: one for each rank")
    parser.add_argument("--threads", metavar="N", type=int, default=1, help="for each rank")
    add_topology_option(parser)
    parser.add_argument("script", metavar="SCRIPT.py", help="run once, beside rank 0")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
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
