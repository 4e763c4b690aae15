"""Chooses the algorithm of a collective, from its kind, its size and where its members live.

Throughout this package, replica r lives on `hosts[r]`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol

from compiler.runtime.program import Collective, Site
from transport.collectives import direct, halving_doubling, reduce_scatter_all_gather
from transport.collectives.plans import CollectivePlan, Traffic

# While a member reads no more than this from the others, reducing everything beats sharding.
MAX_DIRECT_BYTES = 2 << 10
MAX_DIRECT_BYTES_BETWEEN_HOSTS = 64 << 10
# With so many members on each host, a message from each costs more than a round to sum them first.
MIN_SUMMED_ON_HOST = 4
# On more hosts, a message to every member costs more than halving and doubling's further rounds,
MAX_HOSTS_ALL_TO_ALL = 8
# unless each member's shard fills a message anyway.
MIN_FULL_SHARD_BYTES = 128 << 10


class Algorithm(Protocol):
    """A module that implements collectives. All give the same bits."""

    def plan(
        self, site: Site, group: Sequence[int], hosts: Sequence[Hashable], replica: int
    ) -> CollectivePlan:
        """Returns one member's moves."""

    def traffic(self, site: Site, group: Sequence[int], hosts: Sequence[int]) -> Iterable[Traffic]:
        """Counts the bytes of all the members' plans, round by round, without making the plans.

        That would take seconds for a thousand members. A test holds the two equal.
        """


def choose_algorithm(site: Site, group: Sequence[int], hosts: Sequence[Hashable]) -> Algorithm:
    """Returns the algorithm for one replica group of a site. Every member chooses the same."""
    if site.collective is not Collective.ALL_REDUCE:
        return direct
    nbytes = sum(shape.nbytes for shape in site.operands)
    host_count = len({hosts[member] for member in group})
    if host_count > MAX_HOSTS_ALL_TO_ALL and nbytes < MIN_FULL_SHARD_BYTES * len(group):
        return halving_doubling
    if len(group) == host_count == 2:
        return direct  # shards would put as much on the link, in twice the rounds
    if host_count == 1:
        limit = MAX_DIRECT_BYTES
    elif len(group) < MIN_SUMMED_ON_HOST * host_count:
        limit = MAX_DIRECT_BYTES_BETWEEN_HOSTS
    else:
        limit = 0
    return reduce_scatter_all_gather if nbytes * (len(group) - 1) > limit else direct


def plan_collective(site: Site, replica: int, hosts: Sequence[Hashable]) -> CollectivePlan:
    """Returns what `replica` does at a site."""
    group = next((group for group in site.groups if replica in group), ())
    return choose_algorithm(site, group, hosts).plan(site, group, hosts, replica)


def count_traffic(site: Site, group: Sequence[int], hosts: Sequence[int]) -> Iterable[Traffic]:
    """Returns the bytes that a group moves in each round, for the simulator.

    The site lists only this group. For a permute, that is one chain or ring of pairs, in order.
    """
    return choose_algorithm(site, group, hosts).traffic(site, group, hosts)
