"""Lowers a plan for one device: splits it at the host's boundary, then builds native tables.

`plan_on_host` turns reads from other hosts into sends and receives. `build_schedule` makes the
records that `transport.native.collectives` runs.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from compiler.runtime.abi import align_up
from compiler.runtime.program import Collective, Site
from transport.collectives import barriers, plans, shared_cores
from transport.collectives.algorithms import plan_collective
from transport.collectives.plans import (
    CollectivePlan,
    Export,
    Location,
    Move,
    ReductionNode,
    Source,
)
from transport.native.records import (
    EAGER_PAYLOAD_BYTES,
    ENTRY_HEADER_BYTES,
    MoveRecord,
    Round,
    ScheduleRecord,
    SignalRecord,
    Tables,
    Term,
)

STAGE_BYTES = 512 << 10  # what has just arrived is still in the cache when it is reduced
MAX_STAGES = 256  # for a site's bytes; beyond, stages grow instead, and planning takes no longer
# Over all of a device's barrier slots. Beyond it, a second barrier is cheaper than the copies.
MAX_EAGER_BYTES = 128 << 10

_ELEMENT_ALIGNMENT = 16
_PAIRWISE = Collective.PERMUTE, Collective.BROADCAST  # if direct, not all members are peers


class Extent(NamedTuple):
    """A range of one of a member's own buffers."""

    buffer: int
    offset: int
    nbytes: int


class CoreSharing(NamedTuple):
    """How a host's replicas share its cores. They must all agree on it."""

    is_crowded: bool  # some have to take turns
    core_of: Mapping[int, int]  # by replica, if they are pinned to cores on which they do


class Stage(NamedTuple):
    """Moves that can be made once `due` bytes have come from each peer, while more travel.

    It follows the stage before, and names only the peers from which it needs more than that did.
    """

    moves: tuple[Move, ...]
    due: dict[int, int]


@dataclass(frozen=True)
class SendRecvRound:
    """What crosses the network in one round, by peer. Both ends list it in the same order."""

    sends: dict[int, list[Extent]] = field(default_factory=dict)
    receives: dict[int, list[Extent]] = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)


def plan_on_host(
    site: Site, replica: int, hosts: Sequence[Hashable]
) -> tuple[CollectivePlan, list[SendRecvRound]]:
    """Returns a replica's plan, in which no move reads from another host, and its exchanges.

    If other hosts take part, each round has an exchange, whose stages hold its moves.
    """
    plan = plan_collective(site, replica, hosts)
    remote = [peer for peer in plan.peers if hosts[peer] != hosts[replica]]
    if not remote:
        return plan, []
    scratch_end = Location(replica, 2 * len(site.operands), plan.scratch_bytes)
    nbytes = max(sum(shape.nbytes for shape in side) for side in (site.operands, site.results))
    stage_bytes = STAGE_BYTES * max(1, nbytes // (STAGE_BYTES * MAX_STAGES))
    buffers = _ReceiveBuffers(scratch_end, set(remote), stage_bytes)
    exchanges = [buffers.plan_round(moves) for moves in plan.rounds]
    for exchange, exports in zip(exchanges, plan.exports(), strict=True):
        for reader, extent in _sent_extents(exports, stage_bytes):
            exchange.sends.setdefault(reader, []).append(extent)
    local = tuple(peer for peer in plan.peers if hosts[peer] == hosts[replica])
    rounds = ((),) * len(exchanges)
    is_swap = plan.reads_only_operands and len(plan.peers) == 1
    if is_swap and site.collective is Collective.ALL_REDUCE:
        plan = replace(plan, works_in_place=True)  # a stage overwrites only what has been sent
    return replace(plan, peers=local, rounds=rounds, scratch_bytes=buffers.free.offset), exchanges


def _sent_extents(exports: Iterable[Export], stage_bytes: int) -> Iterator[tuple[int, Extent]]:
    """Readers and what they read, in the order in which their stages need it."""
    for reader, sources, nbytes in exports:
        for start, length in _parts(nbytes, stage_bytes):
            for _, buffer, offset in sources:
                yield reader, Extent(buffer, offset + start, length)


def _parts(nbytes: int, length: int) -> list[tuple[int, int]]:
    return [(start, min(length, nbytes - start)) for start in range(0, nbytes, length)]


class _ReceiveBuffers:
    """Assigns a place to every remote read: a copy's own target, or else the scratch buffer."""

    def __init__(self, free: Location, remote: set[int], stage_bytes: int) -> None:
        self.free, self._remote, self._stage_bytes = free, remote, stage_bytes

    def plan_round(self, moves: Sequence[Move]) -> SendRecvRound:
        self._exchange, self._received = SendRecvRound(), Counter[int]()
        self._due: dict[int, int] = {}
        staged: list[Move] = []
        nbytes = 0
        for move, length in self._localise_moves(moves):
            staged += [move] if move else []
            nbytes += length
            if staged and nbytes >= self._stage_bytes:
                self._exchange.stages.append(Stage(tuple(staged), self._due))
                staged, nbytes, self._due = [], 0, {}
        if staged:
            self._exchange.stages.append(Stage(tuple(staged), self._due))
        return self._exchange

    def _localise_moves(self, moves: Sequence[Move]) -> Iterator[tuple[Move | None, int]]:
        """What is left to do of each part of the moves once it has come, and its length."""
        for move in moves:
            if any(source.replica in self._remote for source in plans.locations(move.source)):
                for start, nbytes in _parts(move.nbytes, self._stage_bytes):
                    yield self._localise_move(move.part(start, nbytes)), nbytes
            else:
                yield move, 0

    def _localise_move(self, move: Move) -> Move | None:
        target, source, nbytes, operand, copies = move
        if isinstance(source, ReductionNode):
            return Move(target, self._localise(source, nbytes), nbytes, operand, copies)
        assert source
        self._expect(source.replica, target, nbytes)
        return Move(copies[0], target, nbytes, operand, copies[1:]) if copies else None

    def _localise(self, source: Source, nbytes: int) -> Source:
        if isinstance(source, ReductionNode):
            left = self._localise(source.left, nbytes)
            return ReductionNode(left, self._localise(source.right, nbytes))
        if source.replica not in self._remote:
            return source
        place, self.free = self.free, self.free.after(align_up(nbytes))
        self._expect(source.replica, place, nbytes)
        return place

    def _expect(self, peer: int, place: Location, nbytes: int) -> None:
        extent = Extent(place.buffer, place.offset, nbytes)
        self._exchange.receives.setdefault(peer, []).append(extent)
        self._due[peer] = self._received[peer] = self._received[peer] + nbytes


def build_schedule(
    site: Site,
    plan: CollectivePlan,
    combiners: Sequence[int],
    workspace: int,
    tables: Tables,
    replica: int,
    sharing: CoreSharing,
) -> tuple[ScheduleRecord, int]:
    """Returns the schedule, and the end of the shared memory that it uses from `workspace` on.

    On a crowded host each hop of a barrier would wait for a core. So there it has one level, and a
    member that is running steals the work of those that are not.
    """
    sizes = [shape.nbytes for shape in (*site.operands, *site.results)]
    operand_sizes = sizes[: len(site.operands)]
    *packed, packed_bytes = plans.aligned_offsets(operand_sizes, 0, _ELEMENT_ALIGNMENT)
    fan_out = max(map(len, site.groups), default=1) - 1  # the same for all peers, who must agree
    fits = packed_bytes <= EAGER_PAYLOAD_BYTES and packed_bytes * fan_out <= MAX_EAGER_BYTES
    eager = (fits and plan.reads_only_operands) or not plan.peers  # alone, it needs no staging
    table_bytes = 8 * (len(sizes) + 1 + shared_cores.MAX_PARTIAL_SUMS)
    blocks = [table_bytes, plan.scratch_bytes, *sizes]
    table, scratch, *staging, end = plans.aligned_offsets(blocks, workspace)
    members, entry_bytes = sorted((*plan.peers, replica)), ENTRY_HEADER_BYTES + packed_bytes * eager
    is_sparse = site.collective in _PAIRWISE and plan.reads_only_operands
    is_wide = barriers.MAX_FLAT_MEMBERS < len(members) <= EAGER_PAYLOAD_BYTES // entry_bytes
    has_levels = is_wide and not (is_sparse or sharing.is_crowded)
    stealable = None if has_levels else plan.stealable
    by_core = stealable and shared_cores.plan(site, stealable.members, sharing.core_of, replica)
    if by_core:
        steps = by_core.reduce_core, by_core.reduce_all
        rounds = [round_record(site, moves, combiners, tables) for moves in steps]
    elif stealable:
        rounds = _shard_records(site, stealable, combiners, tables)
    else:
        rounds = [round_record(site, moves, combiners, tables) for moves in plan.rounds]
    schedule = ScheduleRecord(
        peer_count=len(plan.peers),
        peers=tables.words(plan.peers),
        round_count=len(rounds),
        rounds=tables.records(rounds),
        members=tables.words(stealable.members) if stealable else 0,
        position=stealable.position if stealable else 0,
        operand_count=len(site.operands),
        sizes=tables.words(sizes),
        eager=eager,
        works_in_place=plan.works_in_place,
        places=tables.words(packed),
        staging=tables.words(staging),
        table=table,
        scratch=scratch,
    )
    if by_core:
        schedule.core_count, schedule.members = len(by_core.holders), tables.words(by_core.holders)
        schedule.position = by_core.core
    if has_levels:
        _set_signals(schedule, members, replica, entry_bytes, tables)
    return schedule, end


def _set_signals(
    schedule: ScheduleRecord, members: list[int], replica: int, entry_bytes: int, tables: Tables
) -> None:
    signals = [
        SignalRecord(peer, sends, entries.start * entry_bytes, len(entries) * entry_bytes)
        for peer, sends, entries in barriers.two_level_barrier(members, replica)
    ]
    schedule.signal_count, schedule.signals = len(signals), tables.records(signals)
    schedule.peer_count, schedule.peers = len(members), tables.words(members)
    schedule.entry_bytes, schedule.own_entry = entry_bytes, members.index(replica) * entry_bytes


def _shard_records(
    site: Site, stealable: plans.StealableShards, combiners: Sequence[int], tables: Tables
) -> list[Round]:
    """One round for each member's shards. They share terms, so tables grow only as the group."""
    wholes = [move_record(site, move, combiners, tables) for move in stealable.moves]

    def part(span: plans.Span) -> MoveRecord:
        record = MoveRecord.from_buffer_copy(wholes[span.operand])
        record.start, record.nbytes = span.offset, span.nbytes
        return record

    return [Round(len(shard), tables.records(map(part, shard))) for shard in stealable.shards]


def round_record(
    site: Site, moves: Sequence[Move], combiners: Sequence[int], tables: Tables
) -> Round:
    return Round(len(moves), tables.records(move_record(site, m, combiners, tables) for m in moves))


def move_record(site: Site, move: Move, combiners: Sequence[int], tables: Tables) -> MoveRecord:
    terms = [] if move.source is None else _postfix(move.source)
    return MoveRecord(
        target=Term(*move.target),
        copy_count=len(move.copies),
        copies=tables.records(Term(*location) for location in move.copies),
        nbytes=move.nbytes,
        element_bytes=site.operands[move.operand].type.bytes,
        combine=combiners[move.operand] if len(terms) > 1 else 0,
        term_count=len(terms),
        terms=tables.records(terms),
    )


def _postfix(source: Source) -> list[Term]:
    if not isinstance(source, ReductionNode):
        return [Term(*source)]
    terms = _postfix(source.left) + _postfix(source.right)
    terms[-1].merges += 1
    return terms
