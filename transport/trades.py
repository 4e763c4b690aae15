"""Splits a plan at the edge of a host: local moves, and the bytes traded with other hosts."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from compiler.abi import ALIGNMENT
from compiler.program import Site
from transport.plans import Move, Plan, Reduction, Source, Span, plan_collective, spans


class Extent(NamedTuple):
    """Bytes in one of a member's own buffers."""

    buffer: int
    offset: int
    nbytes: int


@dataclass(frozen=True)
class Trade:
    """What crosses the network before one round, by peer. Both ends list it in the same order."""

    sends: dict[int, list[Extent]] = field(default_factory=dict)
    receives: dict[int, list[Extent]] = field(default_factory=dict)


def plan_on_host(site: Site, replica: int, hosts: Sequence[Hashable]) -> tuple[Plan, list[Trade]]:
    """A plan that reads only from this host, and a trade for each round if it needs any."""
    plan = plan_collective(site, replica, hosts)
    remote = [peer for peer in plan.peers if hosts[peer] != hosts[replica]]
    if not remote:
        return plan, []
    trades = [Trade() for _ in plan.rounds]
    for peer in remote:
        for trade, moves in zip(trades, plan_collective(site, peer, hosts).rounds, strict=True):
            wanted = [
                Extent(span.buffer, span.offset, move.nbytes)
                for move in moves
                for span in spans(move.source)
                if span.replica == replica
            ]
            if wanted:
                trade.sends[peer] = wanted
    landing = _Landing(Span(replica, 2 * len(site.operands), plan.scratch_bytes), set(remote))
    rounds = tuple(landing.localise(moves, trade) for moves, trade in zip(plan.rounds, trades))
    local = tuple(peer for peer in plan.peers if hosts[peer] == hosts[replica])
    return replace(plan, peers=local, rounds=rounds, scratch_bytes=landing.free.offset), trades


@dataclass
class _Landing:
    """Finds a place for all that arrives: a copy's own target, or else the scratch buffer."""

    free: Span
    remote: set[int]

    def localise(self, moves: Sequence[Move], trade: Trade) -> tuple[Move, ...]:
        kept = []
        for move in moves:
            if isinstance(move.source, Span) and move.source.replica in self.remote:
                _expect(trade, move.source.replica, move.target, move.nbytes)
                kept += [Move(to, move.target, move.nbytes, move.operand) for to in move.copies]
            else:
                source = move.source and self._land(move.source, move.nbytes, trade)
                kept.append(replace(move, source=source))
        return tuple(kept)

    def _land(self, source: Source, nbytes: int, trade: Trade) -> Source:
        if isinstance(source, Reduction):
            return Reduction(*(self._land(s, nbytes, trade) for s in (source.left, source.right)))
        if source.replica not in self.remote:
            return source
        place = self.free
        self.free = place._replace(offset=place.offset + -(-nbytes // ALIGNMENT) * ALIGNMENT)
        _expect(trade, source.replica, place, nbytes)
        return place


def _expect(trade: Trade, peer: int, place: Span, nbytes: int) -> None:
    trade.receives.setdefault(peer, []).append(Extent(place.buffer, place.offset, nbytes))
