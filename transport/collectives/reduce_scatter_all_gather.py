"""All-reduce or broadcast as a reduce-scatter and an all-gather: each leader owns one shard.

A shard crosses to a host only once. After the two rounds of `partial_sums`, in which each leader
reduces its shard into every result on its host, it copies its partners' shards into those too.

Rounds in which no member has work are left out, so one host needs only the second.
No byte of a result is written until its shard has been reduced, so results may be their operands.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence

from compiler.runtime.abi import ALIGNMENT, align_up
from compiler.runtime.program import Site
from transport.collectives import partial_sums, plans
from transport.collectives.placement import Member, MemberArrays, Placement, placement_of
from transport.collectives.plans import CollectivePlan, Export, Location, Move, Span, Traffic


def plan(
    site: Site, group: Sequence[int], hosts: Sequence[Hashable], replica: int
) -> CollectivePlan:
    return _Planner(site, Member(group, hosts, replica)).plan()


def traffic(site: Site, group: Sequence[int], hosts: Sequence[int]) -> Iterator[Traffic]:
    placement = placement_of(group, hosts)
    arrays, layout = MemberArrays(placement), plans.OperandLayout(site)
    shard_bytes = _shard_bytes(layout, placement)
    starts = (arrays.lane * len(placement.hosts) + arrays.host) * shard_bytes
    owned = layout.bytes_between(starts, starts + shard_bytes) * arrays.leads
    others = arrays.lane_sums(owned)
    yield from partial_sums.traffic(site, placement, arrays, owned, others, arrays.neighbours)
    if len(placement.hosts) > 1:
        yield Traffic(arrays.reads(remote=lambda _, s: owned[s]), others * arrays.neighbours)


def _shard_bytes(layout: plans.OperandLayout, placement: Placement) -> int:
    """The bytes that each leader owns, when the operands are split equally by cache lines."""
    leaders = placement.lanes * len(placement.hosts)
    return align_up(layout.nbytes, leaders * ALIGNMENT) // leaders


class _Planner:
    def __init__(self, site: Site, member: Member) -> None:
        self._site, self._member, self._placement = site, member, member.placement
        self._layout = plans.OperandLayout(site)
        self._shard_bytes = _shard_bytes(self._layout, self._placement)
        self._shards = [self._shard(host, member.lane) for host in self._placement.hosts]
        self._sums = partial_sums.PartialSums(site, member, self._shards)

    def plan(self) -> CollectivePlan:
        rounds = self._needed(self._sums.reduce_subtrees(), self._reduce_shard(), self._gather())
        return CollectivePlan(
            self._member.peers,
            tuple(map(tuple, rounds)),
            lambda: self._needed((), self._sums.exports(), self._export_shard()),
            self._sums.rows * self._sums.row_bytes,
            reads_only_operands=False,
            stealable=self._stealable(),
            works_in_place=True,
        )

    def _needed(self, *rounds: Iterable[plans.Step]) -> Sequence[Iterable[plans.Step]]:
        first = 0 if self._placement.shares_hosts else 1
        return rounds[first : 3 if len(self._placement.hosts) > 1 else 2]

    def _shard(self, host: int, lane: int) -> list[Span]:
        """A lane's shards lie side by side, so that its subtrees are reduced in few moves."""
        start = (lane * len(self._placement.hosts) + host) * self._shard_bytes
        return self._layout.spans(start, start + self._shard_bytes)

    def _stealable(self) -> plans.StealableShards | None:
        """Work stealing is for one host. Two members gain nothing by it, as both are running."""
        group = self._member.group
        if len(self._placement.hosts) > 1 or len(group) <= 2:
            return None
        moves = []
        for operand, shape in enumerate(self._site.operands):
            tree = plans.reduction_tree([Location(member, operand) for member in group])
            moves.append(self._move_to_host(Span(operand, 0, shape.nbytes), tree))
        shards = [self._shard(0, position) for position in range(len(group))]
        return plans.StealableShards(group, self._member.position, moves, shards)

    def _reduce_shard(self) -> Iterator[Move]:
        return (self._move_to_host(span, total) for span, total in self._sums.totals())

    def _gather(self) -> Iterator[Move]:
        for host, partner in self._member.partners.items():
            for span in self._shards[host]:
                yield self._move_to_host(span, plans.result_at(self._site, partner, span))

    def _export_shard(self) -> Iterator[Export]:
        for span in self._shards[self._member.host]:
            result = plans.result_at(self._site, self._member.replica, span)
            for partner in self._member.partners.values():
                yield Export(partner, [result], span.nbytes)

    def _move_to_host(self, span: Span, source: plans.Source) -> Move:
        member = self._member
        return plans.move_to_results(self._site, member.replica, member.local_peers, span, source)
