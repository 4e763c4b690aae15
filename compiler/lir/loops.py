"""Loop nests that routines share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from compiler.lir.function import Function
from compiler.lir.index import Index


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
