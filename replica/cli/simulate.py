"""`replica simulate`: predicts an HLO file's step time on a cluster that need not exist."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from compiler.errors import InvalidArgumentError, NotFoundError

if TYPE_CHECKING:
    from replica.simulator.predict.workloads import Subject

_DESCRIPTION = """Measures one replica's compute on this machine, and adds what the collectives'
plans would take on the topology's links. Each replica's arguments keep their size, so the global
batch grows with the count. A topology file starts from: hosts = 8, and under [link], latency =
"50us" and bandwidth = "10Gbit/s"."""


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "simulate", help="predict step times on a topology", description=_DESCRIPTION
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
    parser.add_argument("--seed", type=_number, default=0, help="for arguments, rng and jitter")
    parser.add_argument("--json", action="store_true", help="print a list in place of the table")
    parser.add_argument(
        "--plot",
        type=Path,
        nargs="?",
        const=Path("simulation.png"),
        metavar="FILE.png",
        help="also draw it (default name: simulation.png)",
    )
    parser.set_defaults(run=run, replicas=None)


def _number(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def _numbers(text: str) -> list[int]:
    words = re.split(r"[,\s]+", text.strip(", "))
    if not all(re.fullmatch(r"0|[1-9]\d*", word) for word in words):  # 1,024 is not 1 and 24
        raise argparse.ArgumentTypeError(f"expected a list such as 2,8,1024, got {text!r}")
    return list(map(int, words))


def run(options: argparse.Namespace) -> None:
    from replica.cli.dumps import note  # these load the compiler, which `--help` does without
    from replica.simulator.predict.forecast import new_figure
    from replica.simulator.predict.prediction import forecast
    from replica.topology_files import load_topology

    topology = load_topology(options.topology)
    if options.plot:  # before the work, so that a slip does not cost its results
        new_figure(options.plot)
        if not options.plot.parent.is_dir():
            raise NotFoundError(f"--plot must name a file in a folder that exists: {options.plot}")
    result = forecast(_subject(options), topology, options.counts, options.seed)
    for text in result.notes:
        note(text)
    print(result.to_json() if options.json else result.table())
    if options.plot:
        result.plot(options.plot)
        note(f"the plot is in {options.plot}")


def _subject(options: argparse.Namespace) -> Subject:
    from compiler.validation import check_index
    from replica.cli.dumps import load_arguments, load_dump
    from replica.dispatch.partitioned import split_arguments
    from replica.simulator.predict.workloads import of_module

    program = load_dump(options).program
    shapes = program.computation.program_shape.parameters
    fed = sum(shapes[check_index("each of --fed", n, len(shapes))].nbytes for n in set(options.fed))
    arguments = split_arguments(program, load_arguments(options, program, len(shapes)))
    if arguments.is_per_replica:
        raise InvalidArgumentError(
            f"{options.args} has an argument for each replica, but only one replica is measured; "
            "leave out the leading replica axis"
        )
    return of_module(program.module, [blocks[0] for blocks in arguments.blocks], fed)
