"""Cuts each large all-reduce into buckets, which start early and are waited for late.

The all-reduce keeps its place and its buffers, and only calls are added around it. So a group on
one host can ignore those calls, and loses neither time nor memory. See `compiler.runtime.abi`.

A *position* is a gap in a list of thunks, numbered as the thunk that follows it.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from compiler.fusion.kernels import FusedComputation
from compiler.fusion.schedule import hide_latency, is_worth_buckets
from compiler.lir.tuning import Tuning
from compiler.memory.buffers import Buffer, BufferKind, repack
from compiler.memory.plan import (
    CallThunk,
    ConditionalThunk,
    CopyThunk,
    KernelThunk,
    MemoryPlan,
    StartThunk,
    Thunk,
    WaitThunk,
    WhileThunk,
    plan_memory,
    walk_thunks,
    written_buffers,
)
from compiler.ops.communication.collectives import CollectiveOp


class _Window(NamedTuple):
    """The positions between which the program leaves one operand and its result alone."""

    ready: int
    due: int
    operand: int
    nbytes: int


def plan_with_buckets(fused: FusedComputation, tuning: Tuning) -> MemoryPlan:
    """The memory plan, with buckets wherever there is work to hide an all-reduce behind.

    It follows the order that hides most, of those that need no more memory and no more copies.
    """
    plan = plan_memory(fused, tuning)
    if not any(_is_candidate(thunk, tuning) for thunk in walk_thunks(plan.thunks)):
        return plan
    for hastens_operands in True, False:
        hide_latency(fused, hastens_operands=hastens_operands)
        other = plan_memory(fused, tuning)
        nbytes = repack(other.temporaries, plan.arena_bytes)
        if nbytes <= plan.arena_bytes and _copied_bytes(other) <= _copied_bytes(plan):
            plan = replace(other, arena_bytes=nbytes)
            break
    return replace(plan, thunks=_with_buckets(plan.thunks, tuning))


def _copied_bytes(plan: MemoryPlan) -> int:
    return sum(x.source.nbytes for x in walk_thunks(plan.thunks) if isinstance(x, CopyThunk))


def _is_candidate(thunk: Thunk, tuning: Tuning) -> bool:
    return isinstance(thunk, CallThunk) and is_worth_buckets(thunk.instruction, tuning)


def _with_buckets(thunks: Sequence[Thunk], tuning: Tuning) -> list[Thunk]:
    thunks = [_within(thunk, tuning) for thunk in thunks]
    if not (sites := [at for at, thunk in enumerate(thunks) if _is_candidate(thunk, tuning)]):
        return thunks
    uses, added = _Uses(thunks, sites, tuning), defaultdict[int, list[Thunk]](list)
    for at in sites:
        whole = thunks[at]
        assert isinstance(whole, CallThunk)
        if calls := list(_starts_and_waits(whole, uses.buckets(at, whole))):
            thunks[at] = replace(whole, is_bucketed=True)
            for position, call in calls:
                added[position].append(call)
    interleaved = (x for at, thunk in enumerate(thunks) for x in (*added[at], thunk))
    return [*interleaved, *added[len(thunks)]]


def _within(thunk: Thunk, tuning: Tuning) -> Thunk:
    match thunk:
        case WhileThunk():
            return replace(thunk, body=_with_buckets(thunk.body, tuning))
        case ConditionalThunk():
            return replace(thunk, branches=[_with_buckets(each, tuning) for each in thunk.branches])
    return thunk


def _starts_and_waits(
    whole: CallThunk, buckets: Sequence[Sequence[_Window]]
) -> Iterator[tuple[int, Thunk]]:
    """Each call with its position. Buckets end in order, so none is due after a later one."""
    count = len(whole.instruction.operands)
    for number, bucket in enumerate(buckets):
        operands = tuple(window.operand for window in bucket)
        buffers = [whole.buffers[first + n] for first in (0, count) for n in operands]
        start = StartThunk(whole.instruction, buffers, operands=operands)
        due = min(window.due for later in buckets[number:] for window in later)
        yield bucket[-1].ready, start
        yield due, WaitThunk(whole.instruction, (), start=start)


class _Uses:
    """Which thunks of a list touch each buffer, and which no bucket may be in flight across."""

    def __init__(self, thunks: Sequence[Thunk], sites: Sequence[int], tuning: Tuning) -> None:
        self._tuning, self._end, self._sites = tuning, len(thunks), set(sites)
        self._touches: dict[Buffer, list[int]] = defaultdict(list)
        self._writes: dict[Buffer, list[int]] = defaultdict(list)
        self._fences = [at for at, thunk in enumerate(thunks) if _is_fence(thunk)]
        self._cycles = [0, *itertools.accumulate(_cycles(thunk, tuning) for thunk in thunks)]
        for at, thunk in enumerate(thunks):
            touched = list(_touched_buffers(thunk))
            is_simple = isinstance(thunk, KernelThunk | CopyThunk)
            for buffer in touched:
                self._touches[buffer.root.memory].append(at)
            for buffer in written_buffers([thunk]) if is_simple else touched:
                self._writes[buffer.root.memory].append(at)

    def buckets(self, at: int, whole: CallThunk) -> list[list[_Window]]:
        """The operands, in the order in which they are ready. None if there is no work to hide."""
        tuning, count = self._tuning, len(whole.instruction.operands)
        pairs = enumerate(zip(whole.buffers[:count], whole.buffers[count:], strict=True))
        windows = sorted(_Window(*self._window(at, x, y), n, x.nbytes) for n, (x, y) in pairs)
        members = max(map(len, whole.instruction["replica_groups"]))
        # The first is small, to start the link early. The share bounds the number of the others.
        wanted = least = max(tuning.min_bucket_bytes, members * tuning.min_bucket_bytes_per_member)
        share = sum(window.nbytes for window in windows) // tuning.max_buckets
        buckets, nbytes = [[windows[0]]], windows[0].nbytes
        for before, window in itertools.pairwise(windows):
            if nbytes >= wanted and self._has_work(before.ready, window.ready):
                buckets.append([])
                nbytes, wanted = 0, max(least, share)
            buckets[-1].append(window)
            nbytes += window.nbytes
        due = min(window.due for window in windows)
        return buckets if self._has_work(buckets[0][-1].ready, due) else []

    def _has_work(self, start: int, end: int) -> bool:
        return self._cycles[end] - self._cycles[start] >= self._tuning.min_overlapped_cycles

    def _window(self, at: int, operand: Buffer, result: Buffer) -> tuple[int, int]:
        """Beyond its live range a large buffer's memory has other uses; a small one's has none."""
        source, target = operand.root.memory, result.root.memory
        is_small = operand.nbytes < self._tuning.min_bytes_in_result
        if source is not target and not is_small:
            return at, at + 1
        hazards = self._fences, self._writes[source], self._touches[target]
        earlier = [each[n - 1] for each in hazards if (n := bisect_left(each, at))]
        # An earlier all-reduce of the same buffer may be in flight until this one's own site.
        ready = max(earlier, default=-1) + 1 if self._sites.isdisjoint(earlier) else at
        later = (each[n] for each in hazards if (n := bisect_right(each, at)) < len(each))
        is_unread = self._touches[target][-1] == at and target.kind is BufferKind.TEMPORARY
        return ready, at + 1 if is_unread and not is_small else min(later, default=self._end)


def _is_fence(thunk: Thunk) -> bool:
    """Whether a thunk has an effect that another replica, or the client, may be waiting for.

    Such an effect must not be held up by a bucket that the program starts only after it. Every
    replica reaches the collectives of one list in the same order, so those are safe to pass.
    """
    if isinstance(thunk, CallThunk) and isinstance(thunk.instruction.op, CollectiveOp):
        return False
    calls = (each for each in walk_thunks([thunk]) if isinstance(each, CallThunk))
    return any(call.instruction.has_effect for call in calls)


def _touched_buffers(thunk: Thunk) -> Iterator[Buffer]:
    for each in walk_thunks([thunk]):
        match each:
            case KernelThunk():
                yield from each.buffers.values()
            case CallThunk():
                yield from each.buffers
            case CopyThunk():
                yield from (each.source, each.destination)
            case WhileThunk():
                yield from (*each.state, each.predicate)
            case ConditionalThunk():
                yield each.selector
            case _:
                yield from each.call.buffers


def _cycles(thunk: Thunk, tuning: Tuning) -> int:
    """An estimate of its time. A loop is taken to be long."""
    return sum(
        each.group.cycles if isinstance(each, KernelThunk) else tuning.min_overlapped_cycles
        for each in walk_thunks([thunk])
        if isinstance(each, KernelThunk | WhileThunk)
    )
