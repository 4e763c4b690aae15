"""An all-reduce that fits the caches, among replicas that take turns on a few cores.

Shards would carry every operand and every result between the cores' caches. Here the last member
to arrive on each core reduces the subtrees that lie on that core. Each member, when its turn comes,
adds those few partial sums into its own result, which is then in the cache for its next use.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compiler.runtime.program import Site
from transport.collectives import plans
from transport.collectives.placement import Placement
from transport.collectives.plans import Location, Move, Source
from transport.native.records import PARTIAL_SUMS_BYTES

MAX_PARTIAL_SUMS = 4  # each member reads them all


class CorePlan(NamedTuple):
    """One member's moves. It numbers each core's partial sums as a buffer after its scratch."""

    holders: list[int]  # for each core, the member in whose memory they lie
    core: int  # this member's
    reduce_core: list[Move]  # made by one member of the core
    reduce_all: list[Move]


def plan(
    site: Site, group: Sequence[int], core_of: Mapping[int, int], replica: int
) -> CorePlan | None:
    """Returns None unless it pays, and the group is all the replicas that have these cores."""
    if core_of.keys() != set(group):
        return None
    placement, layout = Placement([core_of[member] for member in group]), plans.OperandLayout(site)
    rows = {
        s: (core, row) for core, own in enumerate(placement.subtrees) for row, s in enumerate(own)
    }
    fits = max(map(len, placement.subtrees)) * layout.nbytes <= PARTIAL_SUMS_BYTES
    if not fits or len(rows) > MAX_PARTIAL_SUMS or len(rows) == len(group):
        return None

    def partial(subtree: range, operand: int) -> Location:
        core, row = rows[subtree]
        offset = row * layout.nbytes + layout.starts[operand]
        return Location(replica, 2 * len(layout.sizes) + 1 + core, offset)

    def total(members: range, operand: int) -> Source:
        if members in rows:
            return partial(members, operand)
        half = plans.left_count(len(members))
        return plans.ReductionNode(total(members[:half], operand), total(members[half:], operand))

    core = placement.host_of[group.index(replica)]
    found = CorePlan([group[own[0]] for own in placement.residents], core, [], [])
    for operand, nbytes in enumerate(layout.sizes):
        for subtree in placement.subtrees[core]:
            tree = plans.reduction_tree([Location(group[at], operand) for at in subtree])
            found.reduce_core.append(Move(partial(subtree, operand), tree, nbytes, operand))
        result = Location(replica, len(layout.sizes) + operand)
        found.reduce_all.append(Move(result, total(range(len(group)), operand), nbytes, operand))
    return found
