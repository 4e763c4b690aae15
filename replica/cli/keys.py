"""`replica keys`: makes the key files of a new cluster."""

from __future__ import annotations

import argparse
import os
from typing import Any


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "keys",
        help="make a cluster's key files",
        description="Makes a cluster's key files. Whoever can read them can run code on it.",
    )
    parser.add_argument(
        "directory", metavar="DIR", help="made if need be; keys in it are never replaced"
    )
    parser.set_defaults(run=run)


def add_keys_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--keys", metavar="DIR", required=True, help="from `replica keys`")


def run(arguments: argparse.Namespace) -> None:
    from transport.messages.keys import Keys

    Keys.generate().save(os.path.expanduser(arguments.directory))
    print(f"made keys in {arguments.directory}; copy it to each host, and keep it private")
