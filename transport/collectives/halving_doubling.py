"""All-reduce by recursive halving and doubling, whose messages grow as the log of the hosts.

The algorithm's ranks are host groups: subtrees of the reduction tree, of one width, that each lie
on one host. Members of a host group each sum one lane of the bytes for it. Then at level l, rank r
adds its sum to that of rank r ^ 2**l, which follows the reduction tree. While the bytes are many,
the two keep half each (halving), and at the end they exchange the finished halves in the opposite
order (doubling).

Virtual ranks, which have nothing to add, pad the ranks to a power of two. Each is run by the rank
that is its partner at the top level. That level never halves, so from there on the two are one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from compiler.hlo.types import Array
from compiler.runtime.abi import ALIGNMENT
from compiler.runtime.program import Site
from transport.collectives import plans
from transport.collectives.placement import Placement, placement_of
from transport.collectives.plans import (
    CollectivePlan,
    Export,
    Location,
    Move,
    Source,
    Span,
    Traffic,
)

MAX_UNHALVED_BYTES = 8 << 10  # exchanging so few whole is quicker than a doubling round


def plan(
    site: Site, group: Sequence[int], hosts: Sequence[Hashable], replica: int
) -> CollectivePlan:
    return _Planner(site, group, placement_of(group, hosts)).plan(replica)


def traffic(site: Site, group: Sequence[int], hosts: Sequence[int]) -> Iterator[Traffic]:
    return _TrafficCounter(site, placement_of(group, hosts)).rounds()


class _Slot(NamedTuple):
    """One lane of one rank. The member that does its work is its owner."""

    rank: int
    lane: int

    def partner(self, level: int) -> _Slot:
        return _Slot(self.rank ^ 1 << level, self.lane)


_Step: TypeAlias = Callable[[_Slot, int], Iterator[Move]]  # a slot's moves at a level


@functools.lru_cache(maxsize=16)  # a group's members are planned one after another
def _host_group_width(placement: Placement) -> int:
    """The largest power of two that divides every position at which the host changes."""
    hosts = placement.host_of
    return min(at & -at for at in range(1, len(hosts)) if hosts[at] != hosts[at - 1])


class _Planner:
    """Makes the plans of a group that spans hosts.

    Attributes:
        width: The members of every rank but the last.
        lanes: The members of the last rank, so that no member has more than one lane.
        ranks: How many there are, without the virtual ones.
        lane_lines: The cache lines in a lane.
        halvings: At how many of the `levels`, from the lowest, a pair keeps half each.
    """

    def __init__(self, site: Site, group: Sequence[int], placement: Placement) -> None:
        self._site, self._group, self._placement = site, group, placement
        self.layout, self.width = plans.OperandLayout(site), _host_group_width(placement)
        self.lanes = len(group) % self.width or self.width
        self.ranks = -(-len(group) // self.width)
        self.levels = (self.ranks - 1).bit_length()
        self._half = 1 << self.levels - 1
        self.lane_lines = -(-self.layout.nbytes // (ALIGNMENT * self.lanes))
        lines = [-(-self.lane_lines >> level) * ALIGNMENT for level in range(self.levels)]
        self.halvings = sum(nbytes > MAX_UNHALVED_BYTES for nbytes in lines[:-1])
        # A slot's scratch has a row for its sum at each level. A lone member starts from operands.
        rows = [lines[min(level, self.halvings)] for level in range(self.levels)]
        rows[0] *= self.width > 1
        *self._rows, self._slot_bytes = plans.aligned_offsets(rows)

    def plan(self, replica: int) -> CollectivePlan:
        position = self._group.index(replica)
        rank, lane = divmod(position, self.width)
        own = [_Slot(rank, lane)] if lane < self.lanes else []
        has_virtual_rank = own and rank < self._half and rank + self._half >= self.ranks
        slots = [*own, _Slot(rank + self._half, lane)] if has_virtual_rank else own
        steps: list[tuple[_Step, list[_Slot], int]] = [
            *((self._halve, slots, level) for level in range(self.levels - 1)),
            (self._finish, own, self.levels - 1),
            *((self._double, own, level) for level in reversed(range(self.halvings))),
        ]
        first = [tuple(m for s in own for m in self._reduce_locally(s))] if self.width > 1 else []
        rounds = [tuple(m for s in each for m in step(s, level)) for step, each, level in steps]
        partners = {self._owner(s.partner(level)) for s in slots for level in range(self.levels)}
        neighbours = self._placement.residents[self._placement.host_of[position]]

        def exports() -> list[Iterable[Export]]:
            later = [self._exports(step, slots, level) for step, _, level in steps]
            return [*(() for _ in first), *later]

        return CollectivePlan(
            peers=tuple(sorted(partners.union(self._group[n] for n in neighbours) - {replica})),
            rounds=(*first, *rounds),
            exports=exports,
            scratch_bytes=self._slot_bytes * len(slots),
            reads_only_operands=False,
        )

    def _exports(self, step: _Step, slots: Sequence[_Slot], level: int) -> Iterator[Export]:
        """At each level, only a slot's partner reads from it."""
        for slot in slots:
            partner, owner = slot.partner(level), self._owner(slot)
            takes_part = partner.rank < self.ranks or step == self._halve
            if takes_part and self._host(partner) != self._host(slot):
                for move in step(partner, level):
                    sources = [at for at in plans.locations(move.source) if at.replica == owner]
                    yield Export(self._owner(partner), sources, move.nbytes)

    def _reduce_locally(self, slot: _Slot) -> Iterator[Move]:
        if len(members := self._members(slot.rank)) > 1:
            place = self._sum(slot, 0)
            for span in self._spans(slot, 0):
                leaves = [Location(m, span.operand, span.offset) for m in members]
                yield Move(place(span), plans.reduction_tree(leaves), span.nbytes, span.operand)

    def _halve(self, slot: _Slot, level: int) -> Iterator[Move]:
        """Adds the partner's sum to the range that this slot keeps at the next level."""
        if self._has_sum(slot.partner(level), level):
            place = self._sum(slot, level + 1)
            for span, source in self._pair_sums(slot, level):
                yield Move(place(span), source, span.nbytes, span.operand)

    def _finish(self, slot: _Slot, level: int) -> Iterator[Move]:
        """Adds the two sums of the top level, into the results."""
        return (self._move_to_rank(slot, *total) for total in self._pair_sums(slot, level))

    def _double(self, slot: _Slot, level: int) -> Iterator[Move]:
        """Copies the finished half that the partner kept at this level."""
        partner = slot.partner(level)
        for span in self._spans(partner, level + 1):
            source = plans.result_at(self._site, self._owner(partner), span)
            yield self._move_to_rank(slot, span, source)

    def _host(self, slot: _Slot) -> int:
        return self._placement.host_of[self._first(slot.rank)]

    def _first(self, rank: int) -> int:
        return (rank if rank < self.ranks else rank - self._half) * self.width

    def _members(self, rank: int) -> Sequence[int]:
        first = self._first(rank)
        return self._group[first : first + self.width]

    def _owner(self, slot: _Slot) -> int:
        return self._group[self._first(slot.rank) + slot.lane]

    def _has_sum(self, slot: _Slot, level: int) -> bool:
        """Whether the slot's subtree of 2**level ranks has any that is not virtual."""
        return slot.rank >> level << level < self.ranks

    def _kept_range(self, slot: _Slot, level: int) -> tuple[int, int]:
        """The range that a slot keeps on reaching a level, of the operands laid end to end."""
        start, stop = slot.lane * self.lane_lines, (slot.lane + 1) * self.lane_lines
        for bit in range(min(level, self.halvings)):
            middle = (start + stop) // 2
            start, stop = (middle, stop) if slot.rank >> bit & 1 else (start, middle)
        return start * ALIGNMENT, stop * ALIGNMENT

    def _spans(self, slot: _Slot, level: int) -> list[Span]:
        return self.layout.spans(*self._kept_range(slot, level))

    def _sum(self, slot: _Slot, level: int) -> Callable[[Span], Location]:
        """Where a slot holds each span of the sum of its subtree of 2**level ranks."""
        while level and not self._has_sum(slot.partner(level - 1), level - 1):
            level -= 1  # there was nothing to add, so it stayed where it was
        owner, starts = self._owner(slot), self.layout.starts
        if level == 0 and len(self._members(slot.rank)) == 1:
            return lambda span: Location(owner, span.operand, span.offset)
        row = (slot.rank >= self.ranks) * self._slot_bytes + self._rows[level]
        origin, scratch = row - self._kept_range(slot, level)[0], 2 * len(starts)
        return lambda span: Location(owner, scratch, origin + starts[span.operand] + span.offset)

    def _pair_sums(self, slot: _Slot, level: int) -> Iterator[tuple[Span, Source]]:
        pair = sorted((slot, slot.partner(level)))
        sums = [self._sum(each, level) for each in pair if self._has_sum(each, level)]
        for span in self._spans(slot, level + 1):
            yield span, plans.reduction_tree([place(span) for place in sums])

    def _move_to_rank(self, slot: _Slot, span: Span, source: Source) -> Move:
        owner = self._owner(slot)
        others = (member for member in self._members(slot.rank) if member != owner)
        return plans.move_to_results(self._site, owner, others, span, source)


class _TrafficCounter:
    """Counts in arrays with a row for each rank, virtual ones too, and a column for each lane."""

    def __init__(self, site: Site, placement: Placement) -> None:
        self._size = placement.size
        self._planner = planner = _Planner(site, range(placement.size), placement)
        self._ranks, self._lanes = np.arange(1 << planner.levels), np.arange(planner.lanes)
        self._is_real = (self._ranks < planner.ranks)[:, None]
        virtual_shift = ~self._is_real * (len(self._ranks) // 2)
        self._firsts = (self._ranks[:, None] - virtual_shift) * planner.width
        self._member_counts = np.minimum(planner.width, self._size - self._firsts)
        self._owners = self._firsts + self._lanes

    def rounds(self) -> Iterator[Traffic]:
        planner, kept = self._planner, list(self._kept_bytes())
        if planner.width > 1:
            yield self._reduce_locally(kept[0])
        for level in range(planner.levels - 1):
            yield self._halve(level, kept[min(level + 1, planner.halvings)])
        last = kept[-1] * self._is_real
        sources = self._owners, self._owners[self._partners(planner.levels - 1)]
        yield self._traffic(np.stack(sources), last, last * self._member_counts)
        for level in reversed(range(planner.halvings)):
            yield self._double(level, kept[level + 1])

    def _kept_bytes(self) -> Iterator[Array]:
        """The bytes that each slot keeps after no halving, after one, and so on."""
        lines = self._planner.lane_lines
        start = np.broadcast_to(self._lanes * lines, self._owners.shape)
        stop = start + lines
        for level in range(self._planner.halvings + 1):
            yield self._planner.layout.bytes_between(start * ALIGNMENT, stop * ALIGNMENT)
            middle, is_upper = (start + stop) // 2, self._ranks[:, None] >> level & 1
            start, stop = np.where(is_upper, middle, start), np.where(is_upper, stop, middle)

    def _reduce_locally(self, kept: Array) -> Traffic:
        summed = kept * (self._is_real & (self._member_counts > 1))
        places = np.arange(self._planner.width)[:, None, None]
        return self._traffic(self._firsts + places, summed * (places < self._member_counts), summed)

    def _halve(self, level: int, kept: Array) -> Traffic:
        partner = self._partners(level)
        has_sum = (self._ranks >> level << level < self._planner.ranks)[:, None]
        added = kept * has_sum[partner]
        sources = np.stack([self._owners, self._owners[partner]])
        return self._traffic(sources, np.stack([added * has_sum, added]), added)

    def _double(self, level: int, kept: Array) -> Traffic:
        partner = self._partners(level)
        fetched, sources = kept[partner] * self._is_real, self._owners[partner]
        return self._traffic(sources, fetched, fetched * self._member_counts)

    def _partners(self, level: int) -> Array:
        return self._ranks ^ 1 << level

    def _traffic(self, sources: Array, nbytes: Array, written: Array) -> Traffic:
        """Adds up the slots of each owner. A slot's several sources lie along a leading axis."""
        count = self._size
        pairs, nbytes = np.broadcast_arrays(self._owners * count + sources, nbytes)
        distinct, which = np.unique(pairs[nbytes > 0], return_inverse=True)
        totals = np.bincount(which, nbytes[nbytes > 0]).astype(int)
        reads = plans.PairReads(distinct // count, distinct % count, totals)
        return Traffic([reads], np.bincount(self._owners.ravel(), written.ravel(), count))
