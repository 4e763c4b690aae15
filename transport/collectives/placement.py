"""Where a group's members live, in the terms in which a collective is planned by host.

Members are named by their positions in the group. Each host's members are divided into *lanes*, as
many as the smallest host has members. The first member of a lane is its *leader*. Only leaders use
the network, and only to reach the same lane's leaders. So a member has at most one peer on each
other host, however many members that host has.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from compiler.hlo.types import Array
from transport.collectives.plans import PairReads, left_count

BytesOfPairs: TypeAlias = Callable[[Array, Array], "Array | int"]  # of readers and their sources

_PAIRS_AT_ONCE = 1 << 16  # which bounds the memory used to count traffic


class Placement:
    """The hosts of a group, numbered as they first occur. It is shared by all the group's sites.

    Attributes:
        host_of: The host of each member.
        residents: The members of each host.
        rank_of: The place of each member among its host's residents.
        is_even: Whether all hosts have equally many members, so that each leads a lane.
    """

    def __init__(self, hosts: Sequence[Hashable]) -> None:
        numbers: dict[Hashable, int] = {}
        self.host_of = [numbers.setdefault(host, len(numbers)) for host in hosts]
        self.size, self.hosts = len(hosts), range(len(numbers))
        self.residents: list[list[int]] = [[] for _ in numbers]
        self.rank_of: list[int] = []
        for member, host in enumerate(self.host_of):
            self.rank_of.append(len(self.residents[host]))
            self.residents[host].append(member)
        self.lanes = min(map(len, self.residents), default=0)
        self.is_even = self.lanes * len(self.hosts) == self.size

    @property
    def shares_hosts(self) -> bool:
        """Whether there are several hosts, and one of them has several members."""
        return 1 < len(self.hosts) < self.size

    def lane_of(self, member: int) -> int:
        return self.rank_of[member] * self.lanes // len(self.residents[self.host_of[member]])

    def members(self, host: int, lane: int) -> list[int]:
        return self.residents[host][self._first_rank(host, lane) : self._first_rank(host, lane + 1)]

    def leader(self, host: int, lane: int) -> int:
        return self.residents[host][self._first_rank(host, lane)]

    def _first_rank(self, host: int, lane: int) -> int:
        return -(-lane * len(self.residents[host]) // self.lanes)

    @functools.cached_property
    def runs(self) -> list[list[list[range]]]:
        """The members of each lane of each host, as runs of consecutive positions."""
        lanes = range(self.lanes)
        return [[consecutive(self.members(host, lane)) for lane in lanes] for host in self.hosts]

    @functools.cached_property
    def subtrees(self) -> list[list[range]]:
        """For each host, the largest subtrees of the reduction tree that lie wholly on it."""
        run_ends = {m: run.stop for own in self.residents for run in consecutive(own) for m in run}
        found: list[list[range]] = [[] for _ in self.hosts]

        def visit(members: range) -> None:
            if run_ends[members.start] >= members.stop:
                found[self.host_of[members.start]].append(members)
            else:
                half = left_count(len(members))
                visit(members[:half])
                visit(members[half:])

        visit(range(self.size))
        return found


def placement_of(group: Sequence[int], hosts: Sequence[Hashable]) -> Placement:
    return _placement(tuple([hosts[member] for member in group]))


_placement = functools.lru_cache(maxsize=16)(Placement)


def consecutive(members: Sequence[int]) -> list[range]:
    """Divides rising numbers into runs."""
    starts = [at for at, member in enumerate(members) if not at or members[at - 1] != member - 1]
    edges = itertools.pairwise([*starts, len(members)])
    return [range(members[start], members[stop - 1] + 1) for start, stop in edges]


class Member:
    """One member's view of its group.

    Attributes:
        neighbours: The positions of the members on its host, its own among them.
        partners: By host, the other leaders of its lane. It has none unless it leads.
    """

    def __init__(self, group: Sequence[int], hosts: Sequence[Hashable], replica: int) -> None:
        self.group, self.replica, self.position = group, replica, group.index(replica)
        self.placement = placement = placement_of(group, hosts)
        self.host, self.lane = placement.host_of[self.position], placement.lane_of(self.position)
        self.neighbours = placement.residents[self.host]
        self.leads = placement.leader(self.host, self.lane) == self.position
        others = [host for host in placement.hosts if host != self.host] if self.leads else []
        self.partners = {host: group[placement.leader(host, self.lane)] for host in others}
        self.local_peers = [group[other] for other in self.neighbours if other != self.position]

    @property
    def peers(self) -> tuple[int, ...]:
        return (*self.local_peers, *self.partners.values())


class MemberArrays:
    """A placement as arrays with an element for each member, in which traffic is counted."""

    def __init__(self, placement: Placement) -> None:
        members = range(placement.size)
        self.host = np.array(placement.host_of)
        self.lane = np.array([placement.lane_of(member) for member in members])
        slots = self.host * placement.lanes + self.lane
        self.leads = np.isin(members, np.unique(slots, return_index=True)[1])
        self.neighbours = np.bincount(self.host)[self.host]  # itself included
        self.lane_size = np.bincount(slots)[slots]  # on its host

    def lane_sums(self, values: Array) -> Array:
        """For each leader, the sum of its partners' values."""
        totals = np.bincount(self.lane, values * self.leads).astype(int)
        return np.asarray((totals[self.lane] - values) * self.leads)

    def reads(
        self, local: BytesOfPairs | None = None, remote: BytesOfPairs | None = None
    ) -> Iterator[PairReads]:
        """What members read from their neighbours, and what leaders read from their partners."""
        if local:
            for readers, sources in _pairs(np.arange(len(self.host)), self.host):
                yield _nonzero(readers, sources, local(readers, sources))
        if remote:
            for readers, sources in _pairs(np.flatnonzero(self.leads), self.lane[self.leads]):
                yield _nonzero(readers, sources, remote(readers, sources) * (readers != sources))


def _pairs(members: Array, keys: Array) -> Iterator[tuple[Array, Array]]:
    """All the pairs of members whose keys are equal, a block at a time."""
    by_key, sizes = members[np.argsort(keys, kind="stable")], np.bincount(keys)
    starts, length = np.cumsum(sizes) - sizes, -(-_PAIRS_AT_ONCE // sizes.max())
    for first in range(0, len(members), length):
        block = slice(first, first + length)
        counts = sizes[keys[block]]
        shifts = np.repeat(starts[keys[block]] - (np.cumsum(counts) - counts), counts)
        yield np.repeat(members[block], counts), by_key[np.arange(len(shifts)) + shifts]


def _nonzero(readers: Array, sources: Array, nbytes: Array | int) -> PairReads:
    nbytes = np.broadcast_to(nbytes, readers.shape)
    kept = np.flatnonzero(nbytes)
    return PairReads(readers[kept], sources[kept], nbytes[kept])
