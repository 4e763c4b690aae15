"""Collectives as data: what each member copies and reduces, round by round.

A member reads any member's buffers, and writes its own or the results of members on its host. What
it reads in a round was complete when that round began, and no byte is written twice. Shared memory
puts a barrier before each round; a network turns each read from another host into a message.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from compiler.hlo.types import Array
from compiler.runtime.abi import ALIGNMENT, align_up
from compiler.runtime.program import Site


class Location(NamedTuple):
    """A position in a replica's buffer. Buffers are numbered: operands, results, then scratch."""

    replica: int
    buffer: int
    offset: int = 0

    def after(self, nbytes: int) -> Location:
        return Location(self.replica, self.buffer, self.offset + nbytes)


class ReductionNode(NamedTuple):
    """The site's reducer applied to two sources."""

    left: Source
    right: Source

    def after(self, nbytes: int) -> ReductionNode:
        return ReductionNode(self.left.after(nbytes), self.right.after(nbytes))


Source: TypeAlias = Location | ReductionNode


class Move(NamedTuple):
    """One copy, clear or reduction of `nbytes`, into `target`."""

    target: Location
    source: Source | None  # None gives zeros
    nbytes: int
    operand: int  # whose reducer and element type apply
    copies: tuple[Location, ...] = ()  # of the target, for other members on this host

    def part(self, start: int, nbytes: int) -> Move:
        if nbytes == self.nbytes:
            return self
        source = self.source and self.source.after(start)
        copies = tuple(location.after(start) for location in self.copies)
        return Move(self.target.after(start), source, nbytes, self.operand, copies)


class Export(NamedTuple):
    """What one move of a member on another host reads from this one, from left to right."""

    reader: int
    sources: Sequence[Location]
    nbytes: int


Step = TypeVar("Step", Move, Export)


class Span(NamedTuple):
    """A range of the bytes of one operand, or of its result."""

    operand: int
    offset: int
    nbytes: int


class OperandLayout:
    """A site's operands laid end to end, each from the start of a cache line."""

    def __init__(self, site: Site) -> None:
        self.sizes = [shape.nbytes for shape in site.operands]
        *self.starts, self.nbytes = aligned_offsets(self.sizes)

    def spans(self, start: int, stop: int) -> list[Span]:
        """The parts of operands that lie in a range."""
        found, lowest = [], max(bisect.bisect(self.starts, start) - 1, 0)
        for operand in range(lowest, bisect.bisect_left(self.starts, stop)):
            base = self.starts[operand]
            first, last = max(start - base, 0), min(stop - base, self.sizes[operand])
            if first < last:
                found.append(Span(operand, first, last - first))
        return found

    def bytes_between(self, starts: Array, stops: Array) -> Array:
        """Counts the bytes in ranges, without padding."""
        edges = [at + n for at, size in zip(self.starts, self.sizes) for n in (0, size)]
        before = np.repeat(np.cumsum([0, *self.sizes]), 2)[1:-1]
        nbytes: Array = np.interp(stops, edges, before) - np.interp(starts, edges, before)
        return nbytes.round().astype(int)


class StealableShards(NamedTuple):
    """A whole group's all-reduce, in a form in which any member can reduce any shard."""

    members: Sequence[int]
    position: int  # of this member
    moves: Sequence[Move]  # one for the whole of each operand
    shards: Sequence[Sequence[Span]]  # of each member


@dataclass(frozen=True)
class CollectivePlan:
    """One member's part in a collective. Peers list each other, and have equally many rounds.

    `exports` lists, round by round and in their order, the reads that members on other hosts make
    from this one. So a member knows what to send without making their plans.
    """

    peers: tuple[int, ...]
    rounds: tuple[tuple[Move, ...], ...]
    exports: Callable[[], Sequence[Iterable[Export]]]
    scratch_bytes: int = 0
    reads_only_operands: bool = True  # and writes only its own results; peers agree on this
    stealable: StealableShards | None = None  # is run in place of the rounds; peers agree on it too
    works_in_place: bool = False  # so that an operand that is also its result needs no copy


class PairReads(NamedTuple):
    """The bytes that members read from each other. Each pair of positions occurs once a round."""

    readers: Array
    sources: Array
    nbytes: Array


class AllPairReads(NamedTuple):
    """Short for `PairReads` in which every member reads `nbytes` from every member."""

    nbytes: int


class Traffic(NamedTuple):
    """The bytes that a whole group moves in one round. Members are named by their positions."""

    reads: Iterable[PairReads | AllPairReads]
    written: Array | int  # by each member


def aligned_offsets(sizes: Iterable[int], start: int = 0, alignment: int = ALIGNMENT) -> list[int]:
    """Lays blocks end to end. Returns where each starts, and then where the last one ends."""
    return list(itertools.accumulate((align_up(n, alignment) for n in sizes), initial=start))


def result_at(site: Site, replica: int, span: Span) -> Location:
    return Location(replica, len(site.operands) + span.operand, span.offset)


def move_to_results(
    site: Site, replica: int, others: Iterable[int], span: Span, source: Source
) -> Move:
    """A move into a span of a member's result, and of the results of others on its host."""
    _, buffer, offset = target = result_at(site, replica, span)
    copies = tuple([Location(other, buffer, offset) for other in others])
    return Move(target, source, span.nbytes, span.operand, copies)


def locations(source: Source | None) -> Iterator[Location]:
    """The locations that a source reads, from left to right."""
    if isinstance(source, ReductionNode):
        yield from locations(source.left)
        yield from locations(source.right)
    elif source is not None:
        yield source


def reduction_tree(leaves: Sequence[Source]) -> Source:
    """The fixed order of every reduction: split at the largest power of two below the count."""
    if len(leaves) == 1:
        return leaves[0]
    half = left_count(len(leaves))
    return ReductionNode(reduction_tree(leaves[:half]), reduction_tree(leaves[half:]))


def left_count(count: int) -> int:
    """How many of `count` leaves are in the left subtree of `reduction_tree`."""
    return 1 << (count - 1).bit_length() - 1
