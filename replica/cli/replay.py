"""`replica replay`: runs a recorded execution again, and compares the bits."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from typing import Any


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "replay",
        help="run a recorded execution again",
        description="Runs a snapshot again. The exit status is 1 if the result differs in any bit.",
    )
    parser.add_argument("snapshot", metavar="SNAPSHOT", help="a file from Snapshot.save")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> int:
    from replica.client.inspection.snapshot import difference, load_snapshot
    from replica.client.replay import replay_target
    from replica.launchers.local.cluster import local_cluster

    snapshot = load_snapshot(arguments.snapshot)
    with local_cluster(snapshot.replicas) as client:
        if replay_target(snapshot, client.target).name != snapshot.target:
            print(
                f"replica: warning: recorded on {snapshot.target} but replayed on "
                f"{client.target}, which may round differently",
                file=sys.stderr,
            )
            snapshot = dataclasses.replace(snapshot, target=client.target)
        result = client.replay(snapshot)
        verdicts = [
            difference(client.transfer(result, replica), record.result)
            for replica, record in enumerate(snapshot.records)
        ]
    print(f"{snapshot.computation.name}: {result.shape}")
    for replica, verdict in enumerate(verdicts):
        print(f"replica {replica}: {verdict or 'matches the recording'}")
    return int(any(verdicts))
