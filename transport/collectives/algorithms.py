"""Chooses the plan for a collective, and makes the direct ones."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

from compiler.runtime.program import Collective, Site
from transport.collectives.halving_doubling import Butterfly
from transport.collectives.plan import CollectivePlan, Location, Move, reduction_tree
from transport.collectives.reduce_scatter_all_gather import SlicedAllReduce

# While a member reads no more than this from the others, reducing all beats sharing out the work.
MAX_DIRECT_BYTES = 2 << 10
MAX_DIRECT_BYTES_BETWEEN_HOSTS = 64 << 10
# With so many members on each host, a message from each costs more than a round to sum them first.
MIN_SUMMED_ON_HOST = 4
# On more hosts, a message to every member costs more than a butterfly's further rounds,
MAX_HOSTS_ALL_TO_ALL = 8
# unless each member's share fills a message anyway.
MAX_BUTTERFLY_SHARE_BYTES = 128 << 10


def plan_collective(site: Site, replica: int, hosts: Sequence[Hashable]) -> CollectivePlan:
    """What `replica` does at a site, when replica r lives on `hosts[r]`."""
    if site.collective is Collective.PERMUTE:
        source = next((s for s, t in site.groups if t == replica), None)
        partners = {member for pair in site.groups if replica in pair for member in pair}
        return _copy_from(site, replica, source, sorted(partners))
    group = next((group for group in site.groups if replica in group), ())
    if site.collective is Collective.BROADCAST:
        root = group[0] if group else None
        return _copy_from(site, replica, root, group if replica == root else group[:1])
    if takes_butterfly(site, group, hosts):
        sizes = [shape.nbytes for shape in site.operands]
        return Butterfly(sizes, group, tuple(hosts[member] for member in group)).plan(replica)
    if takes_slices(site, group, hosts):
        return SlicedAllReduce(site, group, hosts, replica).plan()
    moves = [
        move
        for operand in range(len(site.operands))
        for move in _direct_moves(site, operand, group, replica)
    ]
    return _one_round(replica, group, moves)


def takes_butterfly(site: Site, group: Sequence[int], hosts: Sequence[Hashable]) -> bool:
    return (
        site.collective is Collective.ALL_REDUCE
        and sum(shape.nbytes for shape in site.operands) < MAX_BUTTERFLY_SHARE_BYTES * len(group)
        and len({hosts[member] for member in group}) > MAX_HOSTS_ALL_TO_ALL
    )


def takes_slices(site: Site, group: Sequence[int], hosts: Sequence[Hashable]) -> bool:
    """Whether an all-reduce that takes no butterfly is shared out."""
    if site.collective is not Collective.ALL_REDUCE:
        return False
    if len(group) == 2 and hosts[group[0]] != hosts[group[1]]:
        return False  # the link would carry as much, in twice the rounds
    spread = len({hosts[member] for member in group})
    if spread == 1:
        limit = MAX_DIRECT_BYTES
    else:
        limit = MAX_DIRECT_BYTES_BETWEEN_HOSTS if len(group) < MIN_SUMMED_ON_HOST * spread else 0
    return sum(shape.nbytes for shape in site.operands) * (len(group) - 1) > limit


def _one_round(replica: int, partners: Sequence[int], moves: Sequence[Move]) -> CollectivePlan:
    peers = tuple(member for member in partners if member != replica)
    return CollectivePlan(peers, (tuple(move for move in moves if move.nbytes),))


def _copy_from(
    site: Site, replica: int, source: int | None, partners: Sequence[int]
) -> CollectivePlan:
    moves = []
    for operand, shape in enumerate(site.operands):
        origin = None if source is None else Location(source, operand)
        result = Location(replica, len(site.operands) + operand)
        moves.append(Move(result, origin, shape.nbytes, operand))
    return _one_round(replica, partners, moves)


def _direct_moves(site: Site, operand: int, group: Sequence[int], replica: int) -> Iterator[Move]:
    """Every member reads what it needs straight from the others' operands."""
    scatters = site.collective in (Collective.REDUCE_SCATTER, Collective.ALL_TO_ALL)
    block = site.operands[operand].nbytes // (len(group) if scatters else 1)
    start = block * group.index(replica) if scatters else 0
    sources = [Location(member, operand, start) for member in group]
    result = len(site.operands) + operand
    if site.collective in (Collective.ALL_REDUCE, Collective.REDUCE_SCATTER):
        yield Move(Location(replica, result), reduction_tree(sources), block, operand)
    else:
        for position, source in enumerate(sources):
            yield Move(Location(replica, result, position * block), source, block, operand)
