"""The commands that take a program's file: `run`, `check`, `replay` and `simulate`.

Each imports its work only when it is called, so that `--help` does not load the compiler.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import math
import re
import sys
from pathlib import Path
from typing import Any

from compiler.errors import NotFoundError

_RUN = """Runs an HLO file on a local cluster. The arguments of a pmap or shard_map dump are
split over the replicas and its results are joined. Any argument may instead have a leading axis
with one entry for each replica."""

_CHECK = """Runs an HLO file here and on XLA:CPU, which needs JAX, and compares results and
times. The status is 1 if a result differs."""

_SIMULATE = """Measures one replica's compute on this machine, and adds what the collectives'
plans would take on the topology's links. Each replica's arguments keep their size, so the global
batch grows with the count. A topology file starts from: hosts = 8, and under [link], latency =
"50us" and bandwidth = "10Gbit/s"."""


def add_commands(subparsers: Any) -> None:
    for add in _add_run, _add_check, _add_replay, _add_simulate:
        add(subparsers)


def _add_run(subparsers: Any) -> None:
    parser = subparsers.add_parser("run", help="run an HLO file", description=_RUN)
    _add_program_options(parser)
    parser.add_argument("--out", type=Path, metavar="OUT.npz", help="write out0, out1, ... here")
    parser.add_argument(
        "--join",
        type=_axes,
        metavar="AXES",
        help="the axis along which to join each result, or 'none' for one copy, as in 0,none",
    )
    parser.add_argument(
        "--infeed", type=Path, metavar="FILE", help="shard the rows of a .npy or .npz file"
    )
    parser.add_argument("--timeout", type=_seconds, metavar="SECONDS", help="stop after so long")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    from replica.cli.programs.run import run_file

    run_file(options)


def _add_check(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "check", help="compare an HLO file's result and time with XLA:CPU", description=_CHECK
    )
    _add_program_options(parser)
    parser.add_argument(
        "--tolerance",
        type=_non_negative,
        metavar="SHARE",
        help="the error allowed, as a share of each result's largest magnitude "
        "(default: 1e-9 for f64, 1e-3 for f32, 3e-2 for f16 and bf16; integers must be equal)",
    )
    parser.set_defaults(run=check)


def check(options: argparse.Namespace) -> int:
    from replica.cli.programs.check import check_file

    return 0 if check_file(options) else 1


def _add_replay(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "replay",
        help="run a recorded execution again",
        description="Runs a snapshot again. The exit status is 1 if the result differs in any bit.",
    )
    parser.add_argument("snapshot", metavar="SNAPSHOT", help="a file from Snapshot.save")
    parser.set_defaults(run=replay)


def replay(options: argparse.Namespace) -> int:
    from replica.client.inspection.snapshot import difference, load_snapshot
    from replica.client.replay import replay_target
    from replica.launchers.local.cluster import local_cluster

    snapshot = load_snapshot(options.snapshot)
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


def _add_simulate(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "simulate", help="predict step times on a topology", description=_SIMULATE
    )
    parser.add_argument("file", type=Path, metavar="FILE.hlo", help="HLO text from JAX or XLA")
    parser.add_argument(
        "--topology", type=Path, required=True, metavar="FILE.toml", help="hosts, links and racks"
    )
    parser.add_argument(
        "--replicas",
        type=_numbers,
        dest="counts",
        metavar="2,8,64",
        help="default: what the file was made for, or the powers of two that fit",
    )
    parser.add_argument(
        "--args",
        type=Path,
        metavar="IN.npz",
        help="arg0, arg1, ..., which decide the trips of loops (default: random, from --seed)",
    )
    parser.add_argument(
        "--fed",
        type=_numbers,
        default=[],
        metavar="1,2",
        help="the arguments that the client streams for each step",
    )
    parser.add_argument("--seed", type=_natural, default=0, help="for arguments, rng and jitter")
    parser.add_argument("--json", action="store_true", help="print a list in place of the table")
    parser.add_argument(
        "--plot",
        type=Path,
        nargs="?",
        const=Path("simulation.png"),
        metavar="FILE.png",
        help="also draw it (default name: simulation.png)",
    )
    parser.set_defaults(run=simulate, replicas=None)


def simulate(options: argparse.Namespace) -> None:
    from compiler.validation import check_index
    from replica.cli.programs.loading import load_dump, load_one_replica, note
    from replica.simulator.predict.forecast import new_figure
    from replica.simulator.predict.prediction import forecast
    from replica.simulator.predict.workloads import module_workload
    from replica.topology_files import load_topology

    topology = load_topology(options.topology)
    if options.plot:  # before the work, so that a slip does not cost its results
        new_figure(options.plot)
        if not options.plot.parent.is_dir():
            raise NotFoundError(f"--plot must name a file in a folder that exists: {options.plot}")
    program = load_dump(options).program
    shapes = program.computation.program_shape.parameters
    fed = sum(shapes[check_index("each of --fed", n, len(shapes))].nbytes for n in set(options.fed))
    workload = module_workload(program.module, load_one_replica(options, program), fed)
    result = forecast(workload, topology, options.counts, options.seed)
    for text in result.notes:
        note(text)
    print(result.to_json() if options.json else result.table())
    if options.plot:
        result.plot(options.plot)
        note(f"the plot is in {options.plot}")


def _add_program_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE.hlo", help="HLO text from JAX or XLA")
    parser.add_argument(
        "--replicas", type=_positive, metavar="N", help="default: what the file was made for, or 1"
    )
    parser.add_argument(
        "--threads", type=_positive, default=1, metavar="N", help="for each replica (default: 1)"
    )
    parser.add_argument(
        "--args", type=Path, metavar="IN.npz", help="arg0, arg1, ... (default: random, from --seed)"
    )
    parser.add_argument(
        "--seed", type=_natural, default=0, help="for random arguments and rng (default: 0)"
    )


def _natural(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number from {least}, got {text!r}")
    return int(text)


def _positive(text: str) -> int:
    return _natural(text, least=1)


def _non_negative(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a finite number from 0, got {text!r}")


def _seconds(text: str) -> float:
    if not (seconds := _non_negative(text)):
        raise argparse.ArgumentTypeError("no run ends in 0 seconds; for no limit, leave it out")
    return seconds


def _axes(text: str) -> list[int | None]:
    return [None if word.strip() == "none" else _natural(word.strip()) for word in text.split(",")]


def _numbers(text: str) -> list[int]:
    words = re.split(r"[,\s]+", text.strip(", "))
    if not all(re.fullmatch(r"0|[1-9]\d*", word) for word in words):  # 1,024 is not 1 and 24
        raise argparse.ArgumentTypeError(f"expected a list such as 2,8,1024, got {text!r}")
    return list(map(int, words))
