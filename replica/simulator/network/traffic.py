"""The bytes that a collective's plans have each member read from each other, round by round.

Making every member's plan takes seconds for a party of a thousand. Here the same bytes are counted
for all members at once, in arrays; a test holds the counts equal to the plans'. Members are named
by their positions in the party.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from compiler.hlo.types import Array
from compiler.runtime.abi import ALIGNMENT
from compiler.runtime.program import Collective
from replica.simulator.network.groups import ReplicaGroup
from transport.collectives.algorithms import takes_butterfly, takes_slices
from transport.collectives.halving_doubling import Butterfly
from transport.collectives.plan import aligned_offsets
from transport.collectives.reduce_scatter_all_gather import local_subtrees, share_bytes

_BLOCK_PAIRS = 1 << 16  # of members, that are held at a time where all may read from all


class PairReads(NamedTuple):
    """No reader and source come together twice in a round."""

    readers: Array
    sources: Array
    nbytes: Array


class AllPairReads(NamedTuple):
    """Every member reads so much from every member."""

    nbytes: int


class Traffic(NamedTuple):
    """One round."""

    reads: Iterable[PairReads | AllPairReads]
    written: Array | int  # bytes, by each member


def traffic_of(party: ReplicaGroup, hosts: Sequence[int]) -> Iterable[Traffic]:
    """Follows `plan_collective`. Replica r lives on `hosts[r]`."""
    site, members = party
    sizes, homes = [shape.nbytes for shape in site.operands], [hosts[m] for m in members]
    if site.collective in (Collective.PERMUTE, Collective.BROADCAST):
        return [_copies(party, sum(sizes))]
    if takes_butterfly(site, members, hosts):
        return _ButterflyTraffic(sizes, homes).rounds()
    if takes_slices(site, members, hosts):
        return _SlicedTraffic(sizes, homes).rounds()
    scatters = site.collective in (Collective.REDUCE_SCATTER, Collective.ALL_TO_ALL)
    block = sum(sizes) // (len(members) if scatters else 1)
    return [
        Traffic([AllPairReads(block)] if block else [], sum(shape.nbytes for shape in site.results))
    ]


def _copies(party: ReplicaGroup, nbytes: int) -> Traffic:
    count, groups = len(party.members), party.site.groups
    if party.site.collective is Collective.PERMUTE:
        sources = np.arange(len(groups))
        readers = (sources + 1) % count
    else:
        readers = np.arange(count if groups else 0)
        sources = np.zeros_like(readers)
    return Traffic(
        [PairReads(readers, sources, np.full(len(readers), nbytes))] * bool(nbytes), nbytes
    )


def _bytes_between(sizes: Sequence[int], starts: Array, stops: Array) -> Array:
    """Of the operands laid end to end, without the padding between them."""
    edges = [at + n for at, size in zip(aligned_offsets(sizes), sizes) for n in (0, size)]
    before = np.repeat(np.cumsum([0, *sizes]), 2)[1:-1]
    nbytes: Array = np.interp(stops, edges, before) - np.interp(starts, edges, before)
    return nbytes.round().astype(int)


class _SlicedTraffic:
    """Each round is a matrix of bytes with a row for each reader and a column for each source."""

    def __init__(self, sizes: Sequence[int], homes: Sequence[int]) -> None:
        self._all = np.arange(len(homes))
        share = share_bytes(sizes, len(homes))
        self._shares = _bytes_between(sizes, self._all * share, (self._all + 1) * share)
        _, self._homes, residents = np.unique(homes, return_inverse=True, return_counts=True)
        self._residents = residents[self._homes]
        self._seats = np.empty_like(self._all)  # among the members on the same host
        self._seats[np.argsort(self._homes, stable=True)] = np.concatenate(
            [np.arange(count) for count in residents]
        )
        self._is_alone = np.ones(len(homes), bool)  # in no subtree that is reduced on its host
        subtrees = np.zeros_like(residents)
        for subtree in local_subtrees(range(len(homes)), homes):
            if 1 < len(subtree) < len(homes):
                self._is_alone[subtree] = False
                subtrees[self._homes[subtree[0]]] += 1
        self._subtrees = subtrees[self._homes]  # on each member's host

    def rounds(self) -> Iterator[Traffic]:
        looked_after = np.concatenate([self._copied(rows).sum(axis=1) for rows in self._blocks()])

        def subtree_reads(readers: Array) -> Array:
            return np.asarray(looked_after[readers] * (self._are_near(readers) & ~self._is_alone))

        if self._subtrees.any():
            yield Traffic(self._reads(subtree_reads), looked_after * self._subtrees)
        yield Traffic(self._reads(self._reduced), self._shares * self._residents)
        if self._homes.any():
            yield Traffic(self._reads(self._copied), looked_after * self._residents)

    def _reduced(self, owners: Array) -> Array:
        partials = (owners % self._residents == self._seats) * self._subtrees
        terms = np.where(self._are_near(owners), 1, self._is_alone + partials)
        return np.asarray(terms * self._shares[owners])

    def _copied(self, delegates: Array) -> Array:
        is_delegate = self._all % self._residents[delegates] == self._seats[delegates]
        return np.asarray((is_delegate & ~self._are_near(delegates)) * self._shares)

    def _are_near(self, readers: Array) -> Array:
        return np.asarray(self._homes[readers] == self._homes)

    def _blocks(self) -> Iterator[Array]:
        """The readers, in columns."""
        length = -(-_BLOCK_PAIRS // len(self._all))
        return (self._all[first : first + length, None] for first in self._all[::length])

    def _reads(self, matrix: Callable[[Array], Array]) -> Iterator[PairReads]:
        for readers in self._blocks():
            rows, sources = np.nonzero(nbytes := matrix(readers))
            yield PairReads(readers[rows, 0], sources, nbytes[rows, sources])


class _ButterflyTraffic:
    """Its arrays have a row for each crew, ghosts too, and a column for each lane."""

    def __init__(self, sizes: Sequence[int], homes: Sequence[int]) -> None:
        self._sizes, self._homes = sizes, np.array(homes)
        self._butterfly = butterfly = Butterfly(sizes, range(len(homes)), tuple(homes))
        self._crews, self._lanes = np.arange(1 << butterfly.levels), np.arange(butterfly.width)
        self._is_real = (self._crews < butterfly.crews)[:, None]
        ghosts_shift = ~self._is_real * (len(self._crews) // 2)
        self._firsts = (self._crews[:, None] - ghosts_shift) * butterfly.width
        self._crew_sizes = np.minimum(butterfly.width, len(homes) - self._firsts)
        self._players = self._firsts + self._lanes % self._crew_sizes

    def rounds(self) -> Iterator[Traffic]:
        butterfly, kept = self._butterfly, list(self._kept_bytes())
        if butterfly.width > 1:
            yield self._sum_crews(kept[0])
        for level in range(butterfly.levels - 1):
            yield self._climb(level, kept[min(level + 1, butterfly.halvings)])
        last = kept[-1] * self._is_real
        sources = self._players, self._players[self._across(butterfly.levels - 1)]
        yield self._traffic(np.stack(sources), last, last * self._crew_sizes)
        for level in reversed(range(butterfly.halvings)):
            yield self._fetch(level, kept[level + 1])

    def _kept_bytes(self) -> Iterator[Array]:
        """By each seat, after no halving, one, and so on."""
        lines = self._butterfly.lane_lines
        start = np.broadcast_to(self._lanes * lines, self._players.shape)
        stop = start + lines
        for level in range(self._butterfly.halvings + 1):
            yield _bytes_between(self._sizes, start * ALIGNMENT, stop * ALIGNMENT)
            middle, is_upper = (start + stop) // 2, self._crews[:, None] >> level & 1
            start, stop = np.where(is_upper, middle, start), np.where(is_upper, stop, middle)

    def _sum_crews(self, kept: Array) -> Traffic:
        summed, places = kept * (self._is_real & (self._crew_sizes > 1)), self._lanes[:, None, None]
        return self._traffic(self._firsts + places, summed * (places < self._crew_sizes), summed)

    def _climb(self, level: int, kept: Array) -> Traffic:
        across = self._across(level)
        has_sum = (self._crews >> level << level < self._butterfly.crews)[:, None]
        added = kept * has_sum[across]
        sources = np.stack([self._players, self._players[across]])
        return self._traffic(sources, np.stack([added * has_sum, added]), added)

    def _fetch(self, level: int, kept: Array) -> Traffic:
        across = self._across(level)
        fetched, sources = kept[across] * self._is_real, self._players[across]
        written = fetched * self._crew_sizes
        is_near = self._homes[sources] == self._homes[self._players]
        return self._traffic(sources, np.where(is_near, written, fetched), written)

    def _across(self, level: int) -> Array:
        return self._crews ^ 1 << level

    def _traffic(self, sources: Array, nbytes: Array, written: Array) -> Traffic:
        """Adds up the seats of each player. A seat's several sources lie along a leading axis."""
        count = len(self._homes)
        pairs, nbytes = np.broadcast_arrays(self._players * count + sources, nbytes)
        distinct, which = np.unique(pairs[nbytes > 0], return_inverse=True)
        totals = np.bincount(which, nbytes[nbytes > 0]).astype(int)
        reads = PairReads(distinct // count, distinct % count, totals)
        return Traffic([reads], np.bincount(self._players.ravel(), written.ravel(), count))
