"""Loop nests that routines share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from compiler.hlo.types import ElementType
from compiler.lir.function import Function
from compiler.lir.index import Index, Point
from compiler.ops.traits import Workspace

_MAX_UNROLLED = 8


@contextmanager
def nested_loops(f: Function, dims: Sequence[int]) -> Iterator[list[Index]]:
    """Every point of a box, one at a time and in row-major order."""
    with ExitStack() as loops:
        yield [loops.enter_context(f.loop(extent)) for extent in dims]


def strips(f: Function, extent: int, length: int) -> Iterator[tuple[Index, int]]:
    """The start and length of each strip of a range: in a loop, then a shorter last one."""
    if extent >= length:
        with f.loop(extent // length) as number:
            yield number * length, length
    if rest := extent % length:
        yield Index(extent - rest), rest


def overlapping_start(f: Function, start: Index, last: int) -> Index:
    """Where a step of a loop starts, if a last one that would stick out overlaps its neighbour."""
    return start if start.high <= last else Index.of(f.value(start).min(last), 0, last)


def long_sweep(work: Workspace, dims: Sequence[int]) -> Iterator[Point]:
    """`Workspace.sweep`, with its vectors along the last dimension that is longer than 1."""
    long = [extent for extent in dims if extent != 1]
    for at in work.sweep(*long or [1]):
        coordinates = iter(at)
        yield [Index() if extent == 1 else next(coordinates) for extent in dims]


def wide_sweep(work: Workspace, dims: Sequence[int], type: ElementType) -> Iterator[Point]:
    """`long_sweep` for a box inside a hot loop: one of a few vectors gets no loop of its own."""
    lanes, length = work.f.target.lanes(type), math.prod(dims)
    if max(dims, default=1) == length <= _MAX_UNROLLED * lanes:
        for first in range(0, length, lanes):
            part = first + Index.lane(min(lanes, length - first))
            yield [Index() if extent == 1 else part for extent in dims]
    else:
        yield from long_sweep(work, dims)
