"""`replica demo`: trains a classifier of handwritten digits on a local cluster."""

from __future__ import annotations

import argparse
import time
from typing import Any

import replica


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "demo",
        help="train on handwritten digits",
        description="Trains a small network on handwritten digits, with each batch shared among "
        "the replicas of a local cluster, and prints its accuracy on digits that it has not seen.",
    )
    parser.add_argument(
        "--replicas", type=int, default=2, metavar="N", help="worker processes (default: 2)"
    )
    parser.set_defaults(run=demo)


def demo(options: argparse.Namespace) -> None:
    from replica.cli.demo import model  # loads the compiler, which `--help` does without

    training, test = model.split()
    with replica.local_cluster(options.replicas) as client:
        print(
            f"{len(training[0]):,} UCI handwritten digits to learn from, {len(test[0])} held back"
        )
        print(f"{client.replicas} replica(s), in processes", *(d.pid for d in client.devices))
        start = time.perf_counter()
        params, losses = model.train(client, *training)
        seconds = time.perf_counter() - start
    print(f"{len(losses):,} steps in {seconds:.2f} s, compiling included")
    loss = f"loss {losses[0]:.3f} -> {losses[-1]:.3f}"
    print(f"{loss}, test accuracy {model.accuracy(params, *test):.3f}")
