"""The `replica` command.

Each subcommand is a module here with `register(subparsers)`. That adds its parser and sets the
default `run` to a function from the parsed arguments to an exit status, or None for success.
"""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence

import replica
from compiler.errors import ReplicaError

SUBCOMMAND_MODULES: tuple[str, ...] = (
    # In the order of the help text.
    "demo",
    "run",
    "check",
    "replay",
    "simulate",
    "keys",
    "serve",
    "worker",
    "launch",
)

_INTERRUPTED = 130  # what shells report after SIGINT
_BROKEN_PIPE = 141  # and after SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand. An error that the user can mend is one line on standard error."""
    arguments = _parser().parse_args(argv)
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("replica").setLevel(arguments.log_level.upper())
    try:
        return arguments.run(arguments) or 0
    except KeyboardInterrupt:
        print("replica: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes standard output once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except (ReplicaError, OSError) as error:
        print(f"replica: error: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="replica", description=replica.__doc__)
    parser.add_argument("--version", action="version", version=f"replica {replica.__version__}")
    parser.add_argument(
        "--log-level",
        choices=("debug", "info", "warning", "error"),
        default="warning",
        help="how much the client and its workers log (default: %(default)s)",
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in SUBCOMMAND_MODULES:
        importlib.import_module(f"{__name__}.{name}").register(subparsers)
    return parser
