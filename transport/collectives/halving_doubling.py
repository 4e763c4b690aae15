"""All-reduce among many hosts, in a number of messages that grows as their logarithm.

The group is cut into crews: subtrees of one width, each on one host. Each member of a crew sums one
lane of the bytes for it. Then at level l, crew c adds its sum to that of crew c ^ 2**l, which
climbs the one tree of addition. While the bytes are many the two keep half each, and at the end
they hand the finished halves back in the opposite order.

Ghosts, which have nothing to add, bring the crews to a power of two. Each is played by the crew
that it would meet at the top level. That level never halves, so from there on the two are one.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from compiler.runtime.abi import ALIGNMENT
from transport.collectives.plan import (
    CollectivePlan,
    Location,
    Move,
    Source,
    aligned_offsets,
    reduction_tree,
)

MAX_UNHALVED_BYTES = 8 << 10  # to swap so few whole is quicker than a round to hand half back


class _Seat(NamedTuple):
    crew: int
    lane: int

    def across(self, level: int) -> _Seat:
        return _Seat(self.crew ^ 1 << level, self.lane)


class _Part(NamedTuple):
    """Some of one operand."""

    operand: int
    offset: int
    nbytes: int


@functools.lru_cache(maxsize=16)  # a group's members are planned one after another
def _crew_width(homes: tuple[Hashable, ...]) -> int:
    """The largest power of two that divides every position at which the host changes."""
    return min(at & -at for at in range(1, len(homes)) if homes[at] != homes[at - 1])


class Butterfly:
    """The plans of a group whose member at position p lives on `homes[p]`, not all one host.

    Attributes:
        width: The lanes of a crew, and the members of all but the last.
        crews: Without the ghosts.
        lane_lines: The cache lines in a lane.
        halvings: At how many of the `levels`, from the lowest, a pair keeps half each.
    """

    def __init__(
        self, sizes: Sequence[int], group: Sequence[int], homes: tuple[Hashable, ...]
    ) -> None:
        self._sizes, self._group, self._homes = sizes, group, homes
        self.width = _crew_width(homes)
        self.crews = -(-len(group) // self.width)
        self.levels = (self.crews - 1).bit_length()
        self._half = 1 << self.levels - 1
        *self._starts, total = aligned_offsets(sizes)
        self.lane_lines = -(-total // (ALIGNMENT * self.width))
        lines = [-(-self.lane_lines >> level) * ALIGNMENT for level in range(self.levels)]
        self.halvings = sum(nbytes > MAX_UNHALVED_BYTES for nbytes in lines[:-1])
        # A seat's scratch has a row for its sum at each level. A crew of one has its operands.
        rows = [lines[min(level, self.halvings)] for level in range(self.levels)]
        rows[0] *= self.width > 1
        *self._rows, self._seat_bytes = aligned_offsets(rows)

    def plan(self, replica: int) -> CollectivePlan:
        crew, place = divmod(self._group.index(replica), self.width)
        lanes = range(place, self.width, len(self._members(crew)))  # the last crew may be short
        own = [_Seat(crew, lane) for lane in lanes]
        has_ghost = crew < self._half and crew + self._half >= self.crews
        seats = [*own, _Seat(crew + self._half, place)] if has_ghost else own
        rounds = [[self._sum_crew(seat) for seat in own]] if self.width > 1 else []
        rounds += [[self._climb(s, level) for s in seats] for level in range(self.levels - 1)]
        rounds += [[self._finish(seat) for seat in own]]
        rounds += [[self._fetch(s, level) for s in own] for level in range(self.halvings)][::-1]
        partners = {self._player(s.across(level)) for s in seats for level in range(self.levels)}
        return CollectivePlan(
            peers=tuple(sorted(partners.union(self._members(crew)) - {replica})),
            rounds=tuple(tuple(itertools.chain(*moves)) for moves in rounds),
            scratch_bytes=self._seat_bytes * len(seats),
            reads_only_operands=False,
        )

    def _sum_crew(self, seat: _Seat) -> Iterator[Move]:
        if len(members := self._members(seat.crew)) > 1:
            for part in self._parts(seat, 0):
                tree = reduction_tree([Location(m, part.operand, part.offset) for m in members])
                yield Move(self._sum(seat, 0, part), tree, part.nbytes, part.operand)

    def _climb(self, seat: _Seat, level: int) -> Iterator[Move]:
        if self._has_sum(seat.across(level), level):
            for part in self._parts(seat, level + 1):
                target = self._sum(seat, level + 1, part)
                yield Move(target, self._joined(seat, level, part), part.nbytes, part.operand)

    def _finish(self, seat: _Seat) -> Iterator[Move]:
        for part in self._parts(seat, self.levels):
            target, *copies = self._results(seat, part)
            source = self._joined(seat, self.levels - 1, part)
            yield Move(target, source, part.nbytes, part.operand, tuple(copies))

    def _fetch(self, seat: _Seat, level: int) -> Iterator[Move]:
        """Takes the finished half that the partner kept at this level."""
        partner = seat.across(level)
        for part in self._parts(partner, level + 1):
            target, *copies = self._results(seat, part)
            source = target._replace(replica=self._player(partner))
            if self._home(partner) != self._home(seat):
                yield Move(target, source, part.nbytes, part.operand, tuple(copies))
            else:  # only a sum, or what comes from another host, can have copies
                yield from (Move(to, source, part.nbytes, part.operand) for to in (target, *copies))

    def _home(self, seat: _Seat) -> Hashable:
        return self._homes[self._first(seat.crew)]

    def _first(self, crew: int) -> int:
        return (crew if crew < self.crews else crew - self._half) * self.width

    def _members(self, crew: int) -> Sequence[int]:
        first = self._first(crew)
        return self._group[first : first + self.width]

    def _player(self, seat: _Seat) -> int:
        members = self._members(seat.crew)
        return members[seat.lane % len(members)]

    def _has_sum(self, seat: _Seat, level: int) -> bool:
        """Whether the seat's subtree of 2**level crews has any but ghosts."""
        return seat.crew >> level << level < self.crews

    def _stretch(self, seat: _Seat, level: int) -> tuple[int, int]:
        """What a seat keeps on reaching a level, of the operands laid end to end."""
        start, stop = seat.lane * self.lane_lines, (seat.lane + 1) * self.lane_lines
        for bit in range(min(level, self.halvings)):
            middle = (start + stop) // 2
            start, stop = (middle, stop) if seat.crew >> bit & 1 else (start, middle)
        return start * ALIGNMENT, stop * ALIGNMENT

    def _parts(self, seat: _Seat, level: int) -> Iterator[_Part]:
        start, stop = self._stretch(seat, level)
        for operand, (base, size) in enumerate(zip(self._starts, self._sizes)):
            first, last = max(start - base, 0), min(stop - base, size)
            if first < last:
                yield _Part(operand, first, last - first)

    def _sum(self, seat: _Seat, level: int, part: _Part) -> Location:
        """Where a seat holds the sum of its subtree of 2**level crews."""
        while level and not self._has_sum(seat.across(level - 1), level - 1):
            level -= 1  # there was nothing to add, so it stayed where it was
        player, crew_size = self._player(seat), len(self._members(seat.crew))
        if level == 0 and crew_size == 1:
            return Location(player, part.operand, part.offset)
        number = seat.lane // crew_size if seat.crew < self.crews else 1  # of the player's seats
        within = self._starts[part.operand] + part.offset - self._stretch(seat, level)[0]
        offset = number * self._seat_bytes + self._rows[level] + within
        return Location(player, 2 * len(self._sizes), offset)

    def _joined(self, seat: _Seat, level: int, part: _Part) -> Source:
        pair = sorted((seat, seat.across(level)))
        sums = [self._sum(each, level, part) for each in pair if self._has_sum(each, level)]
        return reduction_tree(sums)

    def _results(self, seat: _Seat, part: _Part) -> list[Location]:
        """The player's, and then those of the rest of its crew."""
        player = self._player(seat)
        members = [player, *(member for member in self._members(seat.crew) if member != player)]
        return [
            Location(member, len(self._sizes) + part.operand, part.offset) for member in members
        ]
