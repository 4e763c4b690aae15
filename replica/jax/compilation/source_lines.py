"""Lets a program serve a module that has moved, as it does when the user's files are edited.

A program's sites name lines of source in their errors. Its code does not depend on those.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from compiler.runtime.program import Program
from replica.jax.compilation.bytecode import Bytecode, Operation, UnreadableError
from replica.jax.compilation.vhlo import Vhlo


def with_moved_lines(program: Program, old: bytes, new: bytes) -> Program | None:
    """The program of the artifact `old` with the lines of `new`, or None if one is in doubt."""
    moves, sites = _match_lines(old, new), []
    for site in program.sites:
        name, has_line, line = site.label.removesuffix(")").partition(" (")
        if has_line and len(moves[line]) != 1:
            return None
        sites.append(replace(site, label=f"{name} ({min(moves[line])})") if has_line else site)
    return replace(program, sites=tuple(sites))


def _match_lines(old: bytes, new: bytes) -> defaultdict[str, set[str]]:
    """The new lines of the operations on each old one. Artifacts that differ have none."""
    moves = defaultdict[str, set[str]](set)
    try:
        for before, after in itertools.zip_longest(_operations(old), _operations(new)):
            if not (before and after and before[1:] == after[1:]):
                return defaultdict(set)
            moves[before[0]].add(after[0])
    except UnreadableError:
        return defaultdict(set)
    return moves


def _operations(code: bytes) -> Iterator[tuple[str, str, list[int]]]:
    """The line, name and operands of each operation in an artifact."""
    bytecode = Bytecode(code)
    vhlo = Vhlo(bytecode)
    pending: list[Operation] = [bytecode.read_module()]
    while pending:
        operation = pending.pop()
        yield str(vhlo.source(operation.location)), operation.name, operation.operands
        for region in operation.regions:
            pending += region.operations
