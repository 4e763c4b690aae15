"""`replica replay`: runs a recorded execution again, and compares the bits."""

from __future__ import annotations

import argparse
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
    from replica.client.replay import replay_target
    from replica.client.snapshot import load_snapshot
    from replica.local.cluster import local_cluster

    snapshot = load_snapshot(arguments.snapshot)
    with local_cluster(snapshot.replicas) as client:
        if replay_target(snapshot, client.target).name != snapshot.target:
            print(
                f"replica: warning: recorded on {snapshot.target} but replayed on "
                f"{client.target}, which may round differently",
                file=sys.stderr,
            )
        result = client.replay(snapshot)
        verdicts = [
            _difference(client.transfer(result, replica), record.result)
            for replica, record in enumerate(snapshot.records)
        ]
    print(f"{snapshot.computation.name}: {result.shape}")
    for replica, difference in enumerate(verdicts):
        print(f"replica {replica}: {difference or 'matches the recording'}")
    return int(any(verdicts))


def _difference(replayed: Any, recorded: Any) -> str | None:
    from compiler.hlo.values import flatten

    for number, (got, want) in enumerate(zip(flatten(replayed), flatten(recorded))):
        if got.tobytes() != want.tobytes():
            pairs = enumerate(zip(got.flat, want.flat))
            index = next((i for i, (a, b) in pairs if a.tobytes() != b.tobytes()), None)
            if index is None:
                return f"result array {number} differs in shape from the recording"
            return (
                f"result array {number} differs: element {index} is {got.flat[index]}, "
                f"but {want.flat[index]} was recorded"
            )
    return None
