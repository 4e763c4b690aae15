"""One-round collectives, in which each member reads what it needs from the others' operands."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from compiler.runtime.program import Collective, Site
from transport.collectives import plans
from transport.collectives.plans import CollectivePlan, Export, Location, Move, Traffic

_SCATTERING = Collective.REDUCE_SCATTER, Collective.ALL_TO_ALL


def plan(
    site: Site, group: Sequence[int], hosts: Sequence[Hashable], replica: int
) -> CollectivePlan:
    partners = readers = group
    if site.collective is Collective.PERMUTE:
        pairs = [pair for pair in site.groups if replica in pair]
        partners = sorted({member for pair in pairs for member in pair})
        readers = [target for source, target in pairs if source == replica]
        moves = _copy(site, replica, next((s for s, t in pairs if t == replica), None))
    elif site.collective is Collective.BROADCAST:
        root = group[0] if group else None
        partners, readers = (group, group) if replica == root else (group[:1], ())
        moves = _copy(site, replica, root)
    else:
        moves = _read_from_all(site, replica, group)
    peers = tuple(member for member in partners if member != replica)
    rounds = (tuple(move for move in moves if move.nbytes),)
    return CollectivePlan(peers, rounds, lambda: [_exports(site, replica, readers, hosts)])


def _exports(
    site: Site, replica: int, readers: Sequence[int], hosts: Sequence[Hashable]
) -> Iterator[Export]:
    scatters = site.collective in _SCATTERING
    for operand, shape in enumerate(site.operands):
        block = shape.nbytes // (len(readers) if scatters else 1)
        for position, reader in enumerate(readers):
            if hosts[reader] != hosts[replica]:
                source = Location(replica, operand, block * position * scatters)
                yield Export(reader, [source], block)


def _copy(site: Site, replica: int, source: int | None) -> Iterator[Move]:
    for operand, shape in enumerate(site.operands):
        origin = None if source is None else Location(source, operand)
        yield Move(Location(replica, len(site.operands) + operand), origin, shape.nbytes, operand)


def _read_from_all(site: Site, replica: int, group: Sequence[int]) -> Iterator[Move]:
    scatters = site.collective in _SCATTERING
    for operand, shape in enumerate(site.operands):
        block = shape.nbytes // (len(group) if scatters else 1)
        start = block * group.index(replica) if scatters else 0
        sources = [Location(member, operand, start) for member in group]
        result = Location(replica, len(site.operands) + operand)
        if site.collective in (Collective.ALL_REDUCE, Collective.REDUCE_SCATTER):
            yield Move(result, plans.reduction_tree(sources), block, operand)
        else:
            for position, source in enumerate(sources):
                yield Move(result.after(position * block), source, block, operand)


def traffic(site: Site, group: Sequence[int], hosts: Sequence[int]) -> list[Traffic]:
    nbytes = sum(shape.nbytes for shape in site.operands)
    if site.collective is Collective.PERMUTE:
        sources = np.arange(len(site.groups))
        readers = (sources + 1) % len(group)
    elif site.collective is Collective.BROADCAST:
        readers = np.arange(len(group) if site.groups else 0)
        sources = np.zeros_like(readers)
    else:
        block = nbytes // (len(group) if site.collective in _SCATTERING else 1)
        written = sum(shape.nbytes for shape in site.results)
        return [Traffic([plans.AllPairReads(block)] if block else [], written)]
    reads = plans.PairReads(readers, sources, np.full(len(readers), nbytes))
    return [Traffic([reads] if nbytes else [], nbytes)]
