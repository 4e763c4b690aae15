"""Splits a plan at the edge of a host: local moves, and the bytes traded with other hosts."""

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
    padded,
    spans,
)

STAGE_BYTES = 512 << 10  # what has just arrived is still in the cache when it is reduced


class Extent(NamedTuple):
    """Bytes in one of a member's own buffers."""

    buffer: int
    offset: int
    nbytes: int


class Stage(NamedTuple):
    """Moves that may be made once so many bytes have come from each peer, while more travel."""

    moves: tuple[Move, ...]
    due: dict[int, int]


@dataclass(frozen=True)
class Trade:
    """What crosses the network in one round, by peer. Both ends list it in the same order."""

    sends: dict[int, list[Extent]] = field(default_factory=dict)
    receives: dict[int, list[Extent]] = field(default_factory=dict)
    stages: list[Stage] = field(default_factory=list)


def plan_on_host(
    site: Site, replica: int, hosts: Sequence[Hashable]
) -> tuple[CollectivePlan, list[Trade]]:
    """If other hosts take part, each round has a trade, and its moves are in that trade's stages.

    Either way, no move reads from another host.
    """
    plan = plan_collective(site, replica, hosts)
    remote = [peer for peer in plan.peers if hosts[peer] != hosts[replica]]
    if not remote:
        return plan, []
    landing = _Landing(Location(replica, 2 * len(site.operands), plan.scratch_bytes), set(remote))
    trades = [landing.trade_for(moves) for moves in plan.rounds]
    for peer in remote:
        for trade, moves in zip(trades, plan_collective(site, peer, hosts).rounds, strict=True):
            if wanted := list(_read_from(replica, moves)):
                trade.sends[peer] = wanted
    local = tuple(peer for peer in plan.peers if hosts[peer] == hosts[replica])
    rounds = ((),) * len(trades)
    return replace(plan, peers=local, rounds=rounds, scratch_bytes=landing.free.offset), trades


def _read_from(replica: int, moves: Sequence[Move]) -> Iterator[Extent]:
    for move in _shortened(moves):
        for span in spans(move.source):
            if span.replica == replica:
                yield Extent(span.buffer, span.offset, move.nbytes)


def _shortened(moves: Sequence[Move]) -> Iterator[Move]:
    """The same work, in moves that each fit a stage."""
    for move in moves:
        for start in range(0, move.nbytes, STAGE_BYTES):
            yield move.part(start, min(STAGE_BYTES, move.nbytes - start))


class _Landing:
    """Finds a place for all that arrives: a copy's own target, or else the scratch buffer."""

    def __init__(self, free: Location, remote: set[int]) -> None:
        self.free, self._remote = free, remote

    def trade_for(self, moves: Sequence[Move]) -> Trade:
        self._trade, self._due = Trade(), Counter[int]()
        staged: list[Move] = []
        nbytes = 0
        for move in _shortened(moves):
            staged += self._localised(move)
            nbytes += move.nbytes
            if staged and nbytes >= STAGE_BYTES:
                self._trade.stages.append(Stage(tuple(staged), dict(self._due)))
                staged, nbytes = [], 0
        if staged:
            self._trade.stages.append(Stage(tuple(staged), dict(self._due)))
        return self._trade

    def _localised(self, move: Move) -> list[Move]:
        if isinstance(move.source, Location) and move.source.replica in self._remote:
            self._expect(move.source.replica, move.target, move.nbytes)
            return [Move(to, move.target, move.nbytes, move.operand) for to in move.copies]
        return [replace(move, source=move.source and self._landed(move.source, move.nbytes))]

    def _landed(self, source: Source, nbytes: int) -> Source:
        if isinstance(source, ReductionNode):
            return ReductionNode(
                self._landed(source.left, nbytes), self._landed(source.right, nbytes)
            )
        if source.replica not in self._remote:
            return source
        place, self.free = self.free, self.free.after(padded(nbytes))
        self._expect(source.replica, place, nbytes)
        return place

    def _expect(self, peer: int, place: Location, nbytes: int) -> None:
        self._trade.receives.setdefault(peer, []).append(Extent(place.buffer, place.offset, nbytes))
        self._due[peer] += nbytes
