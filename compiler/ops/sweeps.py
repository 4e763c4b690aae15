"""Loop nests that routines share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from compiler.loops.function import Function
from compiler.loops.index import Index, Point
from compiler.ops.lowering import Workspace


@contextmanager
def nested_loops(f: Function, dims: Sequence[int]) -> Iterator[list[Index]]:
    """Every point of a box, one at a time and in row-major order."""
    with ExitStack() as loops:
        yield [loops.enter_context(f.loop(extent)) for extent in dims]


def long_sweep(work: Workspace, dims: Sequence[int]) -> Iterator[Point]:
    """`Workspace.sweep`, with its vectors along the last dimension that is longer than 1."""
    long = [extent for extent in dims if extent != 1]
    for at in work.sweep(*long or [1]):
        coordinates = iter(at)
        yield [Index() if extent == 1 else next(coordinates) for extent in dims]
