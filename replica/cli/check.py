"""`replica check`: compares the result and time of an HLO file with XLA:CPU's."""

from __future__ import annotations

import argparse
from typing import Any

from replica.cli.run import add_program_options, real_number

_DESCRIPTION = """Runs an HLO file here and on XLA:CPU, which needs JAX, and compares results and
times. The status is 1 if a result differs."""


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "check", help="compare an HLO file's result and time with XLA:CPU", description=_DESCRIPTION
    )
    add_program_options(parser)
    parser.add_argument(
        "--tolerance",
        type=real_number,
        metavar="SHARE",
        help="the error allowed, as a share of each result's largest magnitude "
        "(default: 1e-9 for f64, 1e-3 for f32, 3e-2 for f16 and bf16; integers must be equal)",
    )
    parser.set_defaults(run=check)


def check(options: argparse.Namespace) -> int:
    from replica.cli.checking import check_file  # loads the compiler, which `--help` does without

    return 0 if check_file(options) else 1
