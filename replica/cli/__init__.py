"""The `replica` command: its parser, and how it reports errors."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import replica
from compiler.errors import ReplicaError
from replica.cli import commands

# The name of each function in `commands`, with the examples in its help.
COMMANDS = {
    "demo": ("replica demo", "replica demo --replicas 4"),
    "run": (
        "replica run step.hlo --args in.npz --out out.npz",
        "replica run reader.hlo --replicas 4 --infeed rows.npy",
    ),
    "check": ("replica check step.hlo", "replica check step.hlo --args in.npz --tolerance 1e-5"),
    "replay": ("replica replay step.snapshot",),
    "simulate": ("replica simulate step.hlo --topology rack.toml --replicas 2,8,64 --json",),
    "keys": ("replica keys ~/cluster-keys",),
    "serve": ("replica serve --listen 10.0.0.1:7420 --keys ~/cluster-keys --replicas 8",),
    "worker": ("replica worker --connect 10.0.0.1:7420 --keys ~/cluster-keys --devices 4",),
    "launch": ("mpirun -n 8 replica launch train.py", "srun replica launch train.py --epochs 3"),
}

_MISUSED = 2
_INTERRUPTED = 130  # what shells report after SIGINT
_BROKEN_PIPE = 141  # and after SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one subcommand. An error that the user can mend is one line on standard error."""
    arguments = (parser := _parser()).parse_args(argv)
    if "run" not in arguments:
        parser.exit(_MISUSED, parser.format_help())
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("replica").setLevel((arguments.log_level or "warning").upper())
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
    except MemoryError as error:
        print(f"replica: error: out of memory. {error}".strip(), file=sys.stderr)
        return 1


class _Formatter(argparse.HelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        """Examples keep their lines, and all else is wrapped."""
        return text if text.startswith("example") else super()._fill_text(text, width, indent)


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_MISUSED, f"{self.prog}: error: {message}; see `{self.prog} --help`\n")

    def show_examples(self, examples: Sequence[str]) -> None:
        self.formatter_class = _Formatter
        self.epilog = "\n  ".join(["examples:" if examples[1:] else "example:", *examples])


def _parser() -> _ArgumentParser:
    parser = _ArgumentParser(prog="replica", description=replica.__doc__)
    parser.show_examples([COMMANDS["demo"][0], COMMANDS["run"][0], "replica run --help"])
    parser.add_argument("--version", action="version", version=f"replica {replica.__version__}")
    parser.add_argument(
        "--log-level",
        choices=("debug", "info", "warning", "error"),
        help="how much the client and its workers log (default: warning)",
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, examples in COMMANDS.items():
        run, summary, options = getattr(commands, name)
        subparser = subparsers.add_parser(name, help=summary, description=run.__doc__)
        subparser.show_examples(examples)
        subparser.set_defaults(run=run)
        for add_option in options:
            add_option(subparser)
    return parser
