"""Collectives whose bytes cross the network in one round, between the leaders of each lane.

Rounds in shared memory come before and after it, to bring the bytes to the leaders and back.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence

from compiler.runtime.program import Collective, Site
from transport.collectives import partial_sums, plans
from transport.collectives.placement import Member, MemberArrays, consecutive, placement_of
from transport.collectives.plans import CollectivePlan, Export, Location, Move, Span, Traffic


def plan(
    site: Site, group: Sequence[int], hosts: Sequence[Hashable], replica: int
) -> CollectivePlan:
    member = Member(group, hosts, replica)
    match site.collective:
        case Collective.ALL_REDUCE:
            return _all_reduce(site, member)
        case Collective.REDUCE_SCATTER:
            return _reduce_scatter(site, member)
        case Collective.ALL_GATHER:
            return _all_gather(site, member)
    return _AllToAll(site, member).plan()


def traffic(site: Site, group: Sequence[int], hosts: Sequence[int]) -> Iterator[Traffic]:
    placement = placement_of(group, hosts)
    arrays, nbytes = MemberArrays(placement), sum(shape.nbytes for shape in site.operands)
    block, others = nbytes // len(group), arrays.lane_sums(arrays.lane_size)
    lane, leads, lane_size = arrays.lane, arrays.leads, arrays.lane_size
    match site.collective:
        case Collective.ALL_REDUCE:
            whole = nbytes * (leads & (lane == 0))
            yield from partial_sums.traffic(
                site, placement, arrays, whole, whole, arrays.neighbours
            )
        case Collective.REDUCE_SCATTER:
            wanted = block * lane_size * leads
            yield from partial_sums.traffic(site, placement, arrays, wanted, block * others, 1)
            if not placement.is_even:
                yield Traffic(
                    arrays.reads(lambda r, s: block * leads[s] * (lane[r] == lane[s])), block
                )
        case Collective.ALL_GATHER:
            yield Traffic(arrays.reads(lambda r, s: nbytes), nbytes * arrays.neighbours)
            reads = arrays.reads(remote=lambda _, s: nbytes * lane_size[s])
            yield Traffic(reads, nbytes * others * arrays.neighbours)
        case _:
            if not placement.is_even:
                reads = arrays.reads(
                    lambda r, s: nbytes * leads[r] * (lane[r] == lane[s]) * (r != s)
                )
                yield Traffic(reads, nbytes * leads * (lane_size - 1))
            reads = arrays.reads(remote=lambda r, s: block * lane_size[s] * arrays.neighbours[r])
            yield Traffic(reads, block * others * arrays.neighbours)
            yield Traffic(arrays.reads(lambda _, s: block * (1 + others[s])), nbytes)


def _blocks(sizes: Sequence[int], runs: Iterable[range]) -> list[Span]:
    """The blocks of some members, in arrays that hold a block of each size for every member."""
    return [
        Span(operand, run.start * nbytes, len(run) * nbytes)
        for run in runs
        for operand, nbytes in enumerate(sizes)
        if nbytes
    ]


def _all_reduce(site: Site, member: Member) -> CollectivePlan:
    """The first member on each host reduces everything, so two hosts exchange one message."""
    whole = _blocks([shape.nbytes for shape in site.operands], [] if member.lane else [range(1)])
    sums = partial_sums.PartialSums(site, member, [whole] * len(member.placement.hosts))
    totals = [
        plans.move_to_results(site, member.replica, member.local_peers, span, total)
        for span, total in sums.totals()
    ]
    rounds = tuple(sums.reduce_subtrees()), tuple(totals)
    scratch_bytes = sums.rows * sums.row_bytes
    return CollectivePlan(member.peers, rounds, lambda: [(), sums.exports()], scratch_bytes, False)


def _reduce_scatter(site: Site, member: Member) -> CollectivePlan:
    """A leader reduces its lane's blocks. If lanes are uneven, each member then copies its own."""
    placement, sizes = member.placement, [shape.nbytes for shape in site.results]
    wanted = [_blocks(sizes, runs[member.lane]) for runs in placement.runs]
    sums = partial_sums.PartialSums(site, member, wanted)
    leader = member.group[placement.leader(member.host, member.lane)]
    last_row = len(placement.subtrees[member.host])

    def move(span: Span, source: plans.Source, to_result: bool) -> Move:
        result = Location(member.replica, len(sizes) + span.operand)
        target = result if to_result else sums.place(leader, last_row, span)
        return Move(target, source, span.nbytes, span.operand)

    totals = tuple(move(span, total, placement.is_even) for span, total in sums.totals())
    rounds, rows = [tuple(sums.reduce_subtrees()), totals], sums.rows
    if not placement.is_even:
        own = _blocks(sizes, [range(member.position, member.position + 1)])
        rounds.append(tuple(move(span, sums.place(leader, last_row, span), True) for span in own))
        rows += member.leads
    return CollectivePlan(
        member.peers,
        tuple(rounds),
        lambda: [(), sums.exports(), ()][: len(rounds)],
        rows * sums.row_bytes,
        reads_only_operands=False,
    )


def _all_gather(site: Site, member: Member) -> CollectivePlan:
    """Members gather their host's blocks. Leaders then fetch their lanes' for all on the host."""
    runs, sizes = member.placement.runs, [shape.nbytes for shape in site.operands]
    local = tuple(
        Move(plans.result_at(site, member.replica, span), source, span.nbytes, span.operand)
        for other in member.neighbours
        for span in _blocks(sizes, [range(other, other + 1)])
        for source in [Location(member.group[other], span.operand)]
    )
    remote = tuple(
        plans.move_to_results(site, member.replica, member.local_peers, span, source)
        for host, partner in member.partners.items()
        for span in _blocks(sizes, runs[host][member.lane])
        for source in [plans.result_at(site, partner, span)]
    )

    def exports() -> Iterator[Export]:
        for span in _blocks(sizes, runs[member.host][member.lane]):
            sources = [plans.result_at(site, member.replica, span)]
            yield from (Export(to, sources, span.nbytes) for to in member.partners.values())

    return CollectivePlan(member.peers, (local, remote), lambda: [(), exports()], 0, False)


class _AllToAll:
    """A leader fetches what its lane on each other host has for its own host's members.

    For each operand, its scratch holds those blocks by source and target, and then a copy of the
    operand of each other member of its lane.
    """

    def __init__(self, site: Site, member: Member) -> None:
        self._member, self._placement = member, member.placement
        self._sizes = [shape.nbytes // len(member.group) for shape in site.operands]
        *self._starts, self._block_bytes = plans.aligned_offsets(self._sizes)
        placement, self._operands = member.placement, [n for n, b in enumerate(self._sizes) if b]
        self._lanes = [
            [placement.members(host, lane) for host in placement.hosts]
            for lane in range(placement.lanes)
        ]
        self._sources = [sum(map(len, lane)) for lane in self._lanes]  # in each lane

    def plan(self) -> CollectivePlan:
        member, first = self._member, int(self._placement.is_even)
        rounds = [self._collect(), self._fetch(), self._distribute()]
        return CollectivePlan(
            member.peers,
            tuple(map(tuple, rounds[first:])),
            lambda: [(), self._exports(), ()][first:],
            self._capacity(member.host, member.lane) * self._block_bytes * member.leads,
            reads_only_operands=False,
        )

    def _capacity(self, host: int, lane: int) -> int:
        """The blocks of each operand that a leader's scratch has room for."""
        copied = (len(self._lanes[lane][host]) - 1) * self._placement.size
        return self._sources[lane] * len(self._placement.residents[host]) + copied

    def _scratch(self, host: int, lane: int, operand: int, block: int) -> Location:
        offset = self._starts[operand] * self._capacity(host, lane) + block * self._sizes[operand]
        return Location(
            self._member.group[self._lanes[lane][host][0]], 2 * len(self._sizes), offset
        )

    def _outgoing(self, host: int, index: int, operand: int, target: int) -> Location:
        """Where the leader on a host has the block that its lane's `index`th has for `target`."""
        lane, placement = self._member.lane, self._placement
        if index == 0:
            leader = self._member.group[self._lanes[lane][host][0]]
            return Location(leader, operand, target * self._sizes[operand])
        incoming = self._sources[lane] * len(placement.residents[host])
        return self._scratch(host, lane, operand, incoming + (index - 1) * placement.size + target)

    def _collect(self) -> Iterator[Move]:
        member = self._member
        others = self._lanes[member.lane][member.host][1:] if member.leads else []
        for index, other in enumerate(others, 1):
            for operand in self._operands:
                target = self._outgoing(member.host, index, operand, 0)
                nbytes = self._sizes[operand] * self._placement.size
                yield Move(target, Location(member.group[other], operand), nbytes, operand)

    def _remote_sources(self, lane: int) -> Iterator[tuple[int, int, int]]:
        """The host, the index there and the position of each of a lane's members elsewhere."""
        for host, members in enumerate(self._lanes[lane]):
            if host != self._member.host:
                yield from ((host, index, source) for index, source in enumerate(members))

    def _fetch(self) -> Iterator[Move]:
        member, runs = self._member, consecutive(self._member.neighbours)
        sources = self._remote_sources(member.lane) if member.leads else ()
        for row, (host, index, _) in enumerate(sources):
            for run in runs:
                block = row * len(member.neighbours) + self._placement.rank_of[run.start]
                for operand in self._operands:
                    target = self._scratch(member.host, member.lane, operand, block)
                    source = self._outgoing(host, index, operand, run.start)
                    yield Move(target, source, len(run) * self._sizes[operand], operand)

    def _exports(self) -> Iterator[Export]:
        member = self._member
        for host, partner in member.partners.items():
            runs = consecutive(self._placement.residents[host])
            for index in range(len(self._lanes[member.lane][member.host])):
                for run in runs:
                    for operand in self._operands:
                        source = self._outgoing(member.host, index, operand, run.start)
                        yield Export(partner, [source], len(run) * self._sizes[operand])

    def _distribute(self) -> Iterator[Move]:
        member, rank = self._member, self._placement.rank_of[self._member.position]
        for operand in self._operands:
            nbytes = self._sizes[operand]
            result = Location(member.replica, len(self._sizes) + operand)
            for other in member.neighbours:
                source = Location(member.group[other], operand, member.position * nbytes)
                yield Move(result.after(other * nbytes), source, nbytes, operand)
            for lane in range(self._placement.lanes):
                first = self._scratch(member.host, lane, operand, rank)
                for row, (_, _, other) in enumerate(self._remote_sources(lane)):
                    source = first.after(row * len(member.neighbours) * nbytes)
                    yield Move(result.after(other * nbytes), source, nbytes, operand)
