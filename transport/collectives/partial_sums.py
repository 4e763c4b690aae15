"""The two rounds with which every reduction by host begins.

  1. Each leader reduces the subtrees of the reduction tree that lie wholly on its host, over the
     bytes that its partners want.
  2. Each leader reduces the whole tree over the bytes that it wants, from its neighbours' operands
     and its partners' partial sums.

A broadcast is a reduction whose tree has one leaf, the root.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from compiler.hlo.types import Array
from compiler.runtime.abi import ALIGNMENT, align_up
from compiler.runtime.program import Collective, Site
from transport.collectives import plans
from transport.collectives.placement import Member, MemberArrays, Placement
from transport.collectives.plans import Export, Location, Move, Source, Span, Traffic


def _subtrees(site: Site, placement: Placement) -> list[list[range]]:
    if site.collective is Collective.BROADCAST:
        return [[range(1)], *([] for _ in placement.hosts[1:])]
    return placement.subtrees


class PartialSums:
    """One member's part in the two rounds. `wanted[h]` is what its lane wants on host h.

    A leader's scratch has a row for each of its host's subtrees.
    """

    def __init__(self, site: Site, member: Member, wanted: Sequence[Sequence[Span]]) -> None:
        self._member, self._wanted, self._scratch = member, wanted, 2 * len(site.operands)
        self._subtrees = _subtrees(site, member.placement)
        self._leaves = range(sum(map(len, itertools.chain(*self._subtrees))))
        self._rows = {
            subtree: (host, row)
            for host in member.partners
            for row, subtree in enumerate(self._subtrees[host])
        }
        self._starts = plans.aligned_offsets(shape.nbytes for shape in site.operands)
        ranges = [(self._starts[op] + at, n) for spans in wanted for op, at, n in spans]
        self._base = min((start for start, _ in ranges), default=0) // ALIGNMENT * ALIGNMENT
        self.row_bytes = align_up(max(map(sum, ranges), default=0) - self._base)
        has_rows = member.leads and member.placement.shares_hosts
        self.rows = len(self._subtrees[member.host]) * has_rows

    def place(self, leader: int, row: int, span: Span) -> Location:
        """Where a span lies in a row of the scratch of one of the lane's leaders."""
        within = self._starts[span.operand] + span.offset - self._base
        return Location(leader, self._scratch, row * self.row_bytes + within)

    def reduce_subtrees(self) -> Iterator[Move]:
        """The first round. There is none unless the placement `shares_hosts`."""
        member = self._member
        for span in _union(span for host in member.partners for span in self._wanted[host]):
            for row, subtree in enumerate(self._subtrees[member.host]):
                target = self._partial(member.replica, member.host, row, span)
                if target.buffer == self._scratch:
                    yield Move(target, self._tree(span, subtree), span.nbytes, span.operand)

    def totals(self) -> Iterator[tuple[Span, Source]]:
        """The spans of the second round, each with its reduction."""
        for span in self._wanted[self._member.host] if self._member.leads else ():
            yield span, self._tree(span, self._leaves)

    def exports(self) -> Iterator[Export]:
        """What the partners read in the second round."""
        member, rows = self._member, range(len(self._subtrees[self._member.host]))
        for host, partner in member.partners.items() if rows else ():
            for span in self._wanted[host]:
                partials = [self._partial(member.replica, member.host, row, span) for row in rows]
                yield Export(partner, partials, span.nbytes)

    def _partial(self, leader: int, host: int, row: int, span: Span) -> Location:
        subtree = self._subtrees[host][row]
        if len(subtree) == 1 and self._member.group[subtree.start] == leader:
            return Location(leader, span.operand, span.offset)
        return self.place(leader, row, span)

    def _tree(self, span: Span, members: range) -> Source:
        if elsewhere := self._rows.get(members):
            return self._partial(self._member.partners[elsewhere[0]], *elsewhere, span)
        if len(members) == 1:
            return Location(self._member.group[members.start], span.operand, span.offset)
        half = plans.left_count(len(members))
        left, right = self._tree(span, members[:half]), self._tree(span, members[half:])
        return plans.ReductionNode(left, right)


def _union(spans: Iterable[Span]) -> list[Span]:
    """Joins the spans that touch. Any two are equal or disjoint."""
    joined: list[Span] = []
    for span in sorted(set(spans)):
        last = joined[-1] if joined else None
        if last and (last.operand, last.offset + last.nbytes) == (span.operand, span.offset):
            joined[-1] = Span(last.operand, last.offset, last.nbytes + span.nbytes)
        else:
            joined.append(span)
    return joined


def traffic(
    site: Site,
    placement: Placement,
    arrays: MemberArrays,
    wanted: Array,
    exported: Array,
    copies: Array | int,
) -> Iterator[Traffic]:
    """Counts the two rounds.

    Each member wants `wanted` bytes, which it writes `copies` times, and its partners `exported`.
    """
    subtrees = _subtrees(site, placement)
    rows = np.array([len(own) for own in subtrees])[arrays.host]
    is_leaf, is_lone = np.zeros((2, placement.size), bool)
    for subtree in itertools.chain(*subtrees):
        is_leaf[subtree.start : subtree.stop] = True
        is_lone[subtree.start] = len(subtree) == 1  # so a leader's operand serves as the sum
    if placement.shares_hosts:
        reads = arrays.reads(lambda r, s: exported[r] * (is_leaf[s] & ~(is_lone[s] & (r == s))))
        yield Traffic(reads, exported * (rows - is_lone))
    reads = arrays.reads(lambda r, s: wanted[r] * is_leaf[s], lambda r, s: wanted[r] * rows[s])
    yield Traffic(reads, wanted * copies)
