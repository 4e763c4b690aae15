"""Turns a collective's plan into the tables that native code runs."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.runtime.program import Site
from transport.collectives.plan import (
    CollectivePlan,
    Move,
    ReductionNode,
    Source,
    StealableShards,
    aligned_offsets,
)
from transport.native.records import (
    EAGER_PAYLOAD_BYTES,
    MoveRecord,
    Round,
    ScheduleRecord,
    Tables,
    Term,
)

# Over all of a device's barrier slots. Beyond it, a second barrier is cheaper than the copies.
MAX_EAGER_BYTES = 128 << 10

_ELEMENT_ALIGNMENT = 16


def build_schedule(
    site: Site, plan: CollectivePlan, combiners: Sequence[int], workspace: int, tables: Tables
) -> tuple[ScheduleRecord, int]:
    """Returns the schedule, and the end of the shared memory that it uses from `workspace` on."""
    sizes = [shape.nbytes for shape in (*site.operands, *site.results)]
    *packed, packed_bytes = aligned_offsets(sizes[: len(site.operands)], 0, _ELEMENT_ALIGNMENT)
    fan_out = max(map(len, site.groups), default=1) - 1  # the same for all peers, who must agree
    fits = packed_bytes <= EAGER_PAYLOAD_BYTES and packed_bytes * fan_out <= MAX_EAGER_BYTES
    eager = (fits and plan.reads_only_operands) or not plan.peers  # alone, it needs no staging
    table_bytes = 8 * (len(sizes) + 1)
    table, scratch, *staging, end = aligned_offsets(
        [table_bytes, plan.scratch_bytes, *sizes], workspace
    )
    if plan.stealable:
        rounds = _shard_records(site, plan.stealable, combiners, tables)
    else:
        rounds = [round_record(site, moves, combiners, tables) for moves in plan.rounds]
    schedule = ScheduleRecord(
        peer_count=len(plan.peers),
        peers=tables.words(plan.peers),
        round_count=len(rounds),
        rounds=tables.records(rounds),
        members=tables.words(plan.stealable.members) if plan.stealable else 0,
        position=plan.stealable.position if plan.stealable else 0,
        operand_count=len(site.operands),
        sizes=tables.words(sizes),
        eager=eager,
        places=tables.words(packed if eager else staging),
        table=table,
        scratch=scratch,
    )
    return schedule, end


def _shard_records(
    site: Site, stealable: StealableShards, combiners: Sequence[int], tables: Tables
) -> list[Round]:
    """One round for each member's shards. They share terms, so tables grow only as the group."""
    wholes = [move_record(site, move, combiners, tables) for move in stealable.moves]
    by_member: list[list[MoveRecord]] = [[] for _ in stealable.members]
    for shard in stealable.shards:
        part = MoveRecord.from_buffer_copy(wholes[shard.operand])
        part.start, part.nbytes = shard.offset, shard.nbytes
        by_member[shard.position].append(part)
    return [Round(len(parts), tables.records(parts)) for parts in by_member]


def round_record(
    site: Site, moves: Sequence[Move], combiners: Sequence[int], tables: Tables
) -> Round:
    records = (move_record(site, move, combiners, tables) for move in moves)
    return Round(len(moves), tables.records(records))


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
