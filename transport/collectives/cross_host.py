"""Splits a plan at the boundary of a host: local moves, and bytes sent to and from other hosts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from compiler.runtime.program import Site
from transport.collectives.algorithms import plan_collective
from transport.collectives.plan import (
    CollectivePlan,
    Location,
    Move,
    ReductionNode,
    Source,
    locations,
    padded,
)

STAGE_BYTES = 512 << 10  # what has just arrived is still in the cache when it is reduced


class Extent(NamedTuple):
    """A range of one of a member's own buffers."""

    buffer: int
    offset: int
    nbytes: int


class Stage(NamedTuple):
    """Moves that can be made once `due` bytes have come from each peer, while more travel."""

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
    buffers = _ReceiveBuffers(scratch_end, set(remote))
    exchanges = [buffers.plan_round(moves) for moves in plan.rounds]
    for peer in remote:
        their_rounds = plan_collective(site, peer, hosts).rounds
        for exchange, moves in zip(exchanges, their_rounds, strict=True):
            if wanted := list(_read_from(replica, moves)):
                exchange.sends[peer] = wanted
    local = tuple(peer for peer in plan.peers if hosts[peer] == hosts[replica])
    rounds = ((),) * len(exchanges)
    return replace(plan, peers=local, rounds=rounds, scratch_bytes=buffers.free.offset), exchanges


def _read_from(replica: int, moves: Sequence[Move]) -> Iterator[Extent]:
    for move in _split_moves(moves):
        for location in locations(move.source):
            if location.replica == replica:
                yield Extent(location.buffer, location.offset, move.nbytes)


def _split_moves(moves: Sequence[Move]) -> Iterator[Move]:
    """Splits moves so that each fits in a stage."""
    for move in moves:
        for start in range(0, move.nbytes, STAGE_BYTES):
            yield move.part(start, min(STAGE_BYTES, move.nbytes - start))


class _ReceiveBuffers:
    """Assigns a place to every remote read: a copy's own target, or else the scratch buffer."""

    def __init__(self, free: Location, remote: set[int]) -> None:
        self.free, self._remote = free, remote

    def plan_round(self, moves: Sequence[Move]) -> SendRecvRound:
        self._exchange, self._due = SendRecvRound(), Counter[int]()
        staged: list[Move] = []
        nbytes = 0
        for move in _split_moves(moves):
            staged += self._localise_move(move)
            nbytes += move.nbytes
            if staged and nbytes >= STAGE_BYTES:
                self._exchange.stages.append(Stage(tuple(staged), dict(self._due)))
                staged, nbytes = [], 0
        if staged:
            self._exchange.stages.append(Stage(tuple(staged), dict(self._due)))
        return self._exchange

    def _localise_move(self, move: Move) -> list[Move]:
        if isinstance(move.source, Location) and move.source.replica in self._remote:
            self._expect(move.source.replica, move.target, move.nbytes)
            return [Move(to, move.target, move.nbytes, move.operand) for to in move.copies]
        return [replace(move, source=move.source and self._localise(move.source, move.nbytes))]

    def _localise(self, source: Source, nbytes: int) -> Source:
        if isinstance(source, ReductionNode):
            return ReductionNode(*(self._localise(s, nbytes) for s in (source.left, source.right)))
        if source.replica not in self._remote:
            return source
        place, self.free = self.free, self.free.after(padded(nbytes))
        self._expect(source.replica, place, nbytes)
        return place

    def _expect(self, peer: int, place: Location, nbytes: int) -> None:
        extent = Extent(place.buffer, place.offset, nbytes)
        self._exchange.receives.setdefault(peer, []).append(extent)
        self._due[peer] += nbytes
