"""`replica run`: runs an HLO file on a local cluster."""

from __future__ import annotations

import argparse
import contextlib
import math
from pathlib import Path
from typing import Any

_DESCRIPTION = """Runs an HLO file on a local cluster. The arguments of a pmap or shard_map dump are
split over the replicas and its results are joined. Any argument may instead have a leading axis
with one entry for each replica."""


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser("run", help="run an HLO file", description=_DESCRIPTION)
    add_program_options(parser)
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


def add_program_options(parser: argparse.ArgumentParser) -> None:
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


def real_number(text: str) -> float:
    """One that is finite and not negative."""
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a finite number from 0, got {text!r}")


def _seconds(text: str) -> float:
    if not (seconds := real_number(text)):
        raise argparse.ArgumentTypeError("no run ends in 0 seconds; for no limit, leave it out")
    return seconds


def _axes(text: str) -> list[int | None]:
    return [None if word.strip() == "none" else _natural(word.strip()) for word in text.split(",")]


def run(options: argparse.Namespace) -> None:
    from replica.cli.running import run_file  # loads the compiler, which `--help` does without

    run_file(options)
