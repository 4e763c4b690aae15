"""The scheduler: orders fusion groups so that updates happen in place and memory is freed early."""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from compiler.fusion.kernels import FusedComputation, FusionGroup
from compiler.fusion.materialization import Leaf
from compiler.hlo.instruction import Instruction
from compiler.lir.tuning import Tuning
from compiler.ops.communication.collectives import CollectiveOp, all_reduce


class _Urgency(NamedTuple):
    """Where a group stands to the operands of all-reduces. Each is known by its earliest start."""

    last_used: float = 0  # the last operand whose result it needs
    first_fed: float = math.inf  # the first operand that needs it


def is_worth_buckets(x: Instruction, tuning: Tuning) -> bool:
    return x.op is all_reduce and x.shape.nbytes >= tuning.min_bucket_bytes


def schedule(fused: FusedComputation) -> FusedComputation:
    """Puts the groups of a computation, and of those within it, in the order in which they run."""
    groups, replaces, readers = fused.groups, dict(fused.state_changes), fused.readers()
    for group in groups:
        _order_after_readers(group, [r for leaf in group.updates.values() for r in readers[leaf]])
    for group in groups:
        replaced = group.overwrites + [replaces[x] for x in group.outputs if x in replaces]
        _order_after_readers(group, [reader for leaf in replaced for reader in readers[leaf]])
        for callee in group.callees:
            schedule(callee)
    fused.groups = _min_memory_order(groups, set(fused.results), readers, {})
    return fused


def hide_latency(fused: FusedComputation, *, hastens_operands: bool) -> None:
    """Reorders a scheduled computation, so that more work can overlap with its large all-reduces.

    Their results are used in the order in which their operands can be computed. It may also compute
    each operand as early as it can be, ahead of work that comes first in the program.
    """
    for callee in (callee for group in fused.groups for callee in group.callees):
        hide_latency(callee, hastens_operands=hastens_operands)
    if urgencies := _urgencies(fused):
        if not hastens_operands:
            urgencies = {group: _Urgency(each.last_used) for group, each in urgencies.items()}
        groups = sorted(fused.groups, key=lambda group: group.number)
        fused.groups = _min_memory_order(groups, set(fused.results), fused.readers(), urgencies)


def _order_after_readers(writer: FusionGroup, readers: Sequence[FusionGroup]) -> None:
    """Adds the dependencies that let a writer overwrite a value, unless they would form a cycle."""
    for reader in readers:
        if reader is not writer and not writer.may_precede([reader]):
            reader.successors[writer] = None


def _urgencies(fused: FusedComputation) -> dict[FusionGroup, _Urgency]:
    """Of groups that are already in a valid order. Empty unless there is a large all-reduce."""
    order, leaves = fused.groups, fused.materialization.leaves
    sums = {group for group in order if is_worth_buckets(group.leader, group.nests[0].tuning)}
    if not sums:
        return {}
    producers = {leaf: group for group in order for leaf in group.outputs}
    earliest: dict[FusionGroup | None, float] = defaultdict(float)
    needs: dict[Leaf, float] = {}
    follows_a_sum: set[FusionGroup] = set()
    last_used, first_fed = dict[FusionGroup, float](), dict[FusionGroup | None, float]()
    for group in order:
        for successor in group.successors:
            earliest[successor] = max(earliest[successor], earliest[group] + group.cycles + 1)
        last_used[group] = max((needs.get(leaf, 0) for leaf in group.inputs), default=0)
        needs |= dict.fromkeys(group.outputs, last_used[group])
        is_collective = isinstance(group.leader.op, CollectiveOp)
        if group in sums:
            for operand, result in zip(group.leader.operands, group.outputs, strict=True):
                producer = producers.get(leaves(operand)[0])
                needs[result] = first_fed[producer] = earliest[producer]
        elif group.leader.has_effect and not is_collective:  # no bucket is in flight across it
            if group in follows_a_sum:
                last_used[group] = math.inf
            else:
                first_fed[group] = 0
        if group in sums or group in follows_a_sum:
            follows_a_sum.update(group.successors)
    for group in reversed(order):
        fed = (first_fed.get(each, math.inf) for each in (group, *group.successors))
        first_fed[group] = min(fed)
    return {group: _Urgency(last_used[group], first_fed[group]) for group in order}


def _min_memory_order(
    groups: Sequence[FusionGroup],
    results: set[Leaf],
    readers: Mapping[Leaf, list[FusionGroup]],
    urgencies: Mapping[FusionGroup, _Urgency],
) -> list[FusionGroup]:
    """List scheduling: program order, but a group that frees as much as it takes goes first."""
    temporaries = {leaf for group in groups for leaf in group.outputs} - results
    unread = {leaf: len(readers.get(leaf, ())) for leaf in temporaries}
    waiting = Counter(successor for group in groups for successor in group.successors)
    done: dict[FusionGroup, None] = {}
    ready: list[tuple[float, bool, float, int]] = []

    def make_ready(group: FusionGroup) -> None:
        taken = sum(leaf.shape.nbytes for leaf in group.outputs if leaf in temporaries)
        freed = sum(leaf.shape.nbytes for leaf in group.inputs if unread.get(leaf) == 1)
        last_used, first_fed = urgencies.get(group, _Urgency())
        heapq.heappush(ready, (last_used, taken > freed, first_fed, group.number))

    for group in groups:
        if not waiting[group]:
            make_ready(group)
    while ready:
        group = groups[heapq.heappop(ready)[-1]]
        if group in done:
            continue
        done[group] = None
        for leaf in temporaries.intersection(group.inputs):
            unread[leaf] -= 1
            if unread[leaf] == 1:
                last = next(reader for reader in readers[leaf] if reader not in done)
                if not waiting[last]:
                    make_ready(last)
        for successor in group.successors:
            waiting[successor] -= 1
            if not waiting[successor]:
                make_ready(successor)
    assert len(done) == len(groups), "fusion made a cycle"
    return list(done)
