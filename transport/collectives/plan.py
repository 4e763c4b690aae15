"""Collectives as data: what each member copies and reduces, round by round.

A member reads anybody's buffers, and writes its own or the results of members on its host. What it
reads in a round was complete when that round began, and no byte is written twice. Shared memory
puts a barrier before each round; a network turns each read from another host into a message.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from compiler.runtime.abi import ALIGNMENT


class Location(NamedTuple):
    """Where bytes start. Buffers count through a site's operands, its results, then scratch."""

    replica: int
    buffer: int
    offset: int = 0

    def after(self, nbytes: int) -> Location:
        return Location(self.replica, self.buffer, self.offset + nbytes)


@dataclass(frozen=True, slots=True)
class ReductionNode:
    left: Source
    right: Source

    def after(self, nbytes: int) -> ReductionNode:
        return ReductionNode(self.left.after(nbytes), self.right.after(nbytes))


Source: TypeAlias = Location | ReductionNode


@dataclass(frozen=True, slots=True)
class Move:
    target: Location
    source: Source | None  # None gives zeros
    nbytes: int
    operand: int  # whose reducer and element type apply
    copies: tuple[Location, ...] = ()  # of the target, for other members on this host

    def part(self, start: int, nbytes: int) -> Move:
        if nbytes == self.nbytes:
            return self
        source = self.source and self.source.after(start)
        copies = tuple(span.after(start) for span in self.copies)
        return Move(self.target.after(start), source, nbytes, self.operand, copies)


class Shard(NamedTuple):
    """The part of one operand that the member at `position` reduces for everybody."""

    position: int
    operand: int
    offset: int
    nbytes: int


class Shares(NamedTuple):
    """A whole group's work, in a form in which any member can do any other's share."""

    members: Sequence[int]
    position: int  # of this member
    moves: Sequence[Move]  # one for the whole of each operand
    pieces: Sequence[Shard]


@dataclass(frozen=True)
class CollectivePlan:
    """One member's part. Peers list each other, and have equally many rounds."""

    peers: tuple[int, ...]
    rounds: tuple[tuple[Move, ...], ...]
    scratch_bytes: int = 0
    reads_only_operands: bool = True  # and writes only its own results; peers agree on this
    shares: Shares | None = None  # another way to do the rounds; peers agree on this too


def padded(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return -(-nbytes // alignment) * alignment


def aligned_offsets(sizes: Iterable[int], start: int = 0, alignment: int = ALIGNMENT) -> list[int]:
    """Where each block starts, and then where the last one ends."""
    return list(itertools.accumulate((padded(size, alignment) for size in sizes), initial=start))


def spans(source: Source | None) -> Iterator[Location]:
    """What a source reads, from left to right."""
    if isinstance(source, ReductionNode):
        yield from spans(source.left)
        yield from spans(source.right)
    elif source is not None:
        yield source


def reduction_tree(leaves: Sequence[Source]) -> Source:
    """The one order of addition: split at the largest power of two below the count."""
    if len(leaves) == 1:
        return leaves[0]
    half = left_count(len(leaves))
    return ReductionNode(reduction_tree(leaves[:half]), reduction_tree(leaves[half:]))


def left_count(count: int) -> int:
    return 1 << (count - 1).bit_length() - 1
