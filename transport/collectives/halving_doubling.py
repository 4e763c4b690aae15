"""All-reduce by recursive halving and doubling, whose messages grow as the log of the hosts.

The algorithm's ranks are host groups: subtrees of the reduction tree, of one width, that each lie
on one host. Each member of a host group sums one lane of the bytes for it. Then at level l, rank r
adds its sum to that of rank r ^ 2**l, which follows the reduction tree. While the bytes are many,
the two keep half each (halving), and at the end they exchange the finished halves in the opposite
order (doubling).

Virtual ranks, which have nothing to add, pad the ranks to a power of two. Each is run by the rank
that is its partner at the top level. That level never halves, so from there on the two are one.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from compiler.hlo.types import Array
from compiler.runtime.abi import ALIGNMENT
from compiler.runtime.program import Site
from transport.collectives import plans
from transport.collectives.plans import CollectivePlan, Location, Move, Source, Traffic

MAX_UNHALVED_BYTES = 8 << 10  # exchanging so few whole is quicker than a doubling round


def plan(
    site: Site, group: Sequence[int], hosts: Sequence[Hashable], replica: int
) -> CollectivePlan:
    sizes = [shape.nbytes for shape in site.operands]
    return _Planner(sizes, group, tuple(hosts[member] for member in group)).plan(replica)


def traffic(site: Site, group: Sequence[int], hosts: Sequence[int]) -> Iterator[Traffic]:
    sizes = [shape.nbytes for shape in site.operands]
    return _TrafficCounter(sizes, [hosts[member] for member in group]).rounds()


class _Slot(NamedTuple):
    """One lane of one rank. The member that does its work is its owner."""

    rank: int
    lane: int

    def partner(self, level: int) -> _Slot:
        return _Slot(self.rank ^ 1 << level, self.lane)


class _Part(NamedTuple):
    operand: int
    offset: int
    nbytes: int


@functools.lru_cache(maxsize=16)  # a group's members are planned one after another
def _host_group_width(hosts: tuple[Hashable, ...]) -> int:
    """The largest power of two that divides every position at which the host changes."""
    return min(at & -at for at in range(1, len(hosts)) if hosts[at] != hosts[at - 1])


class _Planner:
    """Makes the plans of a group whose member at position p lives on `hosts[p]`, not all the same.

    Attributes:
        width: The lanes of a rank, and the members of every rank but the last.
        ranks: How many there are, without the virtual ones.
        lane_lines: The cache lines in a lane.
        halvings: At how many of the `levels`, from the lowest, a pair keeps half each.
    """

    def __init__(
        self, sizes: Sequence[int], group: Sequence[int], hosts: tuple[Hashable, ...]
    ) -> None:
        self._sizes, self._group, self._hosts = sizes, group, hosts
        self.width = _host_group_width(hosts)
        self.ranks = -(-len(group) // self.width)
        self.levels = (self.ranks - 1).bit_length()
        self._half = 1 << self.levels - 1
        *self._starts, total = plans.aligned_offsets(sizes)
        self.lane_lines = -(-total // (ALIGNMENT * self.width))
        lines = [-(-self.lane_lines >> level) * ALIGNMENT for level in range(self.levels)]
        self.halvings = sum(nbytes > MAX_UNHALVED_BYTES for nbytes in lines[:-1])
        # A slot's scratch has a row for its sum at each level. A lone member starts from operands.
        rows = [lines[min(level, self.halvings)] for level in range(self.levels)]
        rows[0] *= self.width > 1
        *self._rows, self._slot_bytes = plans.aligned_offsets(rows)

    def plan(self, replica: int) -> CollectivePlan:
        rank, place = divmod(self._group.index(replica), self.width)
        lanes = range(place, self.width, len(self._members(rank)))  # the last rank may be short
        own = [_Slot(rank, lane) for lane in lanes]
        has_virtual_rank = rank < self._half and rank + self._half >= self.ranks
        slots = [*own, _Slot(rank + self._half, place)] if has_virtual_rank else own
        rounds = [[self._reduce_locally(slot) for slot in own]] if self.width > 1 else []
        rounds += [[self._halve(s, level) for s in slots] for level in range(self.levels - 1)]
        rounds += [[self._finish(slot) for slot in own]]
        rounds += [[self._double(s, level) for s in own] for level in range(self.halvings)][::-1]
        partners = {self._owner(s.partner(level)) for s in slots for level in range(self.levels)}
        return CollectivePlan(
            peers=tuple(sorted(partners.union(self._members(rank)) - {replica})),
            rounds=tuple(tuple(itertools.chain(*moves)) for moves in rounds),
            scratch_bytes=self._slot_bytes * len(slots),
            reads_only_operands=False,
        )

    def _reduce_locally(self, slot: _Slot) -> Iterator[Move]:
        if len(members := self._members(slot.rank)) > 1:
            for part in self._parts(slot, 0):
                leaves = [Location(m, part.operand, part.offset) for m in members]
                tree = plans.reduction_tree(leaves)
                yield Move(self._sum(slot, 0, part), tree, part.nbytes, part.operand)

    def _halve(self, slot: _Slot, level: int) -> Iterator[Move]:
        """Adds the partner's sum to the range that this slot keeps at the next level."""
        if self._has_sum(slot.partner(level), level):
            for part in self._parts(slot, level + 1):
                target = self._sum(slot, level + 1, part)
                yield Move(target, self._pair_sum(slot, level, part), part.nbytes, part.operand)

    def _finish(self, slot: _Slot) -> Iterator[Move]:
        """Adds the two sums of the top level, into the results."""
        for part in self._parts(slot, self.levels):
            target, *copies = self._results(slot, part)
            source = self._pair_sum(slot, self.levels - 1, part)
            yield Move(target, source, part.nbytes, part.operand, tuple(copies))

    def _double(self, slot: _Slot, level: int) -> Iterator[Move]:
        """Copies the finished half that the partner kept at this level."""
        partner = slot.partner(level)
        for part in self._parts(partner, level + 1):
            target, *copies = self._results(slot, part)
            source = target._replace(replica=self._owner(partner))
            if self._host(partner) != self._host(slot):
                yield Move(target, source, part.nbytes, part.operand, tuple(copies))
            else:  # only a sum, or what comes from another host, can have copies
                yield from (Move(to, source, part.nbytes, part.operand) for to in (target, *copies))

    def _host(self, slot: _Slot) -> Hashable:
        return self._hosts[self._first(slot.rank)]

    def _first(self, rank: int) -> int:
        return (rank if rank < self.ranks else rank - self._half) * self.width

    def _members(self, rank: int) -> Sequence[int]:
        first = self._first(rank)
        return self._group[first : first + self.width]

    def _owner(self, slot: _Slot) -> int:
        members = self._members(slot.rank)
        return members[slot.lane % len(members)]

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

    def _parts(self, slot: _Slot, level: int) -> Iterator[_Part]:
        start, stop = self._kept_range(slot, level)
        for operand, (base, size) in enumerate(zip(self._starts, self._sizes)):
            first, last = max(start - base, 0), min(stop - base, size)
            if first < last:
                yield _Part(operand, first, last - first)

    def _sum(self, slot: _Slot, level: int, part: _Part) -> Location:
        """Where a slot holds the sum of its subtree of 2**level ranks."""
        while level and not self._has_sum(slot.partner(level - 1), level - 1):
            level -= 1  # there was nothing to add, so it stayed where it was
        owner, member_count = self._owner(slot), len(self._members(slot.rank))
        if level == 0 and member_count == 1:
            return Location(owner, part.operand, part.offset)
        number = slot.lane // member_count if slot.rank < self.ranks else 1  # of the owner's slots
        within = self._starts[part.operand] + part.offset - self._kept_range(slot, level)[0]
        offset = number * self._slot_bytes + self._rows[level] + within
        return Location(owner, 2 * len(self._sizes), offset)

    def _pair_sum(self, slot: _Slot, level: int, part: _Part) -> Source:
        pair = sorted((slot, slot.partner(level)))
        sums = [self._sum(each, level, part) for each in pair if self._has_sum(each, level)]
        return plans.reduction_tree(sums)

    def _results(self, slot: _Slot, part: _Part) -> list[Location]:
        """The owner's result, and then those of the rest of its host group."""
        owner = self._owner(slot)
        members = [owner, *(member for member in self._members(slot.rank) if member != owner)]
        return [Location(m, len(self._sizes) + part.operand, part.offset) for m in members]


class _TrafficCounter:
    """Counts in arrays with a row for each rank, virtual ones too, and a column for each lane."""

    def __init__(self, sizes: Sequence[int], hosts: Sequence[int]) -> None:
        self._sizes, self._hosts = sizes, np.array(hosts)
        self._planner = planner = _Planner(sizes, range(len(hosts)), tuple(hosts))
        self._ranks, self._lanes = np.arange(1 << planner.levels), np.arange(planner.width)
        self._is_real = (self._ranks < planner.ranks)[:, None]
        virtual_shift = ~self._is_real * (len(self._ranks) // 2)
        self._firsts = (self._ranks[:, None] - virtual_shift) * planner.width
        self._member_counts = np.minimum(planner.width, len(hosts) - self._firsts)
        self._owners = self._firsts + self._lanes % self._member_counts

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
            yield plans.bytes_between(self._sizes, start * ALIGNMENT, stop * ALIGNMENT)
            middle, is_upper = (start + stop) // 2, self._ranks[:, None] >> level & 1
            start, stop = np.where(is_upper, middle, start), np.where(is_upper, stop, middle)

    def _reduce_locally(self, kept: Array) -> Traffic:
        summed = kept * (self._is_real & (self._member_counts > 1))
        places = self._lanes[:, None, None]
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
        written = fetched * self._member_counts
        is_near = self._hosts[sources] == self._hosts[self._owners]
        return self._traffic(sources, np.where(is_near, written, fetched), written)

    def _partners(self, level: int) -> Array:
        return self._ranks ^ 1 << level

    def _traffic(self, sources: Array, nbytes: Array, written: Array) -> Traffic:
        """Adds up the slots of each owner. A slot's several sources lie along a leading axis."""
        count = len(self._hosts)
        pairs, nbytes = np.broadcast_arrays(self._owners * count + sources, nbytes)
        distinct, which = np.unique(pairs[nbytes > 0], return_inverse=True)
        totals = np.bincount(which, nbytes[nbytes > 0]).astype(int)
        reads = plans.PairReads(distinct // count, distinct % count, totals)
        return Traffic([reads], np.bincount(self._owners.ravel(), written.ravel(), count))
