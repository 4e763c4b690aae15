"""Ranges cut into pieces of equal steps, and loops over a thread's share of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from compiler.lir.function import Function
from compiler.lir.index import Index


class Strip(NamedTuple):
    start: int
    trips: int
    width: int  # elements per trip


class Share(NamedTuple):
    """Trips `begin` up to `end`, numbered through all the pieces."""

    begin: Index
    end: Index


def split(start: int, limit: int, width: int) -> list[Strip]:
    """Whole steps, then one shorter step for what remains."""
    trips, rest = divmod(limit - start, width)
    pieces = Strip(start, trips, width), Strip(limit - rest, 1, rest)
    return [piece for piece in pieces if piece.trips and piece.width]


def trips_of(pieces: Sequence[Strip]) -> int:
    return sum(piece.trips for piece in pieces)


def walk(
    f: Function, pieces: Sequence[Strip], share: Share | None = None
) -> Iterator[tuple[Index, int]]:
    """Opens a loop for each piece in turn, and gives a step's start and width inside it."""
    before = 0
    for start, trips, width in pieces:
        begin, end = Index(), Index(trips)
        if share is not None:
            begin, end = (_clamped(f, bound - before, trips) for bound in share)
        with f.loop(begin, end) as trip:
            yield trip * width + start, width
        before += trips


def _clamped(f: Function, index: Index, limit: int) -> Index:
    if index.low >= 0 and index.high <= limit:
        return index
    low, high = (min(max(bound, 0), limit) for bound in (index.low, index.high))
    return Index.of(f.value(index).max(0).min(limit), low, high)
