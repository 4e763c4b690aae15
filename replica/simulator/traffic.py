"""Who meets at a collective, and what its plans have each member read from each other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from compiler.hlo.types import Array
from compiler.program import Collective, Site
from transport.moves import Move, Plan, spans
from transport.plans import plan_collective, takes_butterfly

Members: TypeAlias = tuple[int, ...]

_PLANNED_IN_FULL = 64  # members; planning all of a party takes the square of its size
_MODELS = 16


class Reads(NamedTuple):
    """One member's part in one round."""

    sources: Array  # replicas, each once
    nbytes: Array  # from each
    touched: int  # bytes of memory read and written


def parties(site: Site, replicas: int) -> list[Members]:
    """The sets of replicas that are linked at a site, directly or through others."""
    party_of = {replica: [replica] for replica in range(replicas)}
    for first, *others in filter(None, site.groups):
        for other in others:
            if party_of[first] is not party_of[other]:
                smaller, larger = sorted((party_of[first], party_of[other]), key=len)
                larger += smaller
                party_of |= dict.fromkeys(smaller, larger)
    return [tuple(sorted(party)) for r, party in party_of.items() if party[0] == r]


def reads_of(plan: Plan) -> list[Reads]:
    return [_reads(moves) for moves in plan.rounds]


def _reads(moves: Sequence[Move]) -> Reads:
    taken, written = Counter[int](), 0
    for move in moves:
        written += move.nbytes * (1 + len(move.copies))
        for span in spans(move.source):
            taken[span.replica] += move.nbytes
    sources, nbytes = (np.array(list(x), np.int64) for x in (taken, taken.values()))
    return Reads(sources, nbytes, taken.total() + written)


def estimated_reads(
    site: Site, members: Members, hosts: Sequence[int]
) -> Iterator[tuple[int, list[Reads]]]:
    """Each member's reads, at a cost that suits parties of thousands.

    In a large party the hosts are cut into stretches, and only the middle one of each is planned.
    The others read what it does, with the two hosts' places exchanged. That holds only where all
    read from all, so plans with few partners are made in full.
    """

    def planned(member: int) -> list[Reads]:
        return reads_of(plan_collective(site, member, hosts))

    is_sparse = site.collective in (Collective.PERMUTE, Collective.BROADCAST)
    if is_sparse or takes_butterfly(site, members, hosts) or len(members) <= _PLANNED_IN_FULL:
        yield from zip(members, map(planned, members))
        return
    residents: dict[int, list[int]] = {}
    for member in members:
        residents.setdefault(hosts[member], []).append(member)
    crews = list(residents.values())
    length = -(-len(crews) // max(2, _MODELS // len(crews[0])))
    for start in range(0, len(crews), length):
        stretch = crews[start : start + length]
        models = stretch[len(stretch) // 2]
        known = list(map(planned, models))
        for crew in stretch:
            if len(crew) != len(models):
                yield from zip(crew, map(planned, crew))
                continue
            swap = np.arange(len(hosts))
            swap[crew], swap[models] = models, crew
            for member, rounds in zip(crew, known):
                yield member, [reads._replace(sources=swap[reads.sources]) for reads in rounds]
