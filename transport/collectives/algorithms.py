"""Chooses the algorithm of a collective, from its kind, its size and where its members live.

Throughout this package, replica r lives on `hosts[r]`.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol

from compiler.runtime.program import Collective, Site
from transport.collectives import (
    direct,
    direct_by_host,
    halving_doubling,
    reduce_scatter_all_gather,
)
from transport.collectives.placement import placement_of
from transport.collectives.plans import CollectivePlan, Traffic

# While a member reads no more than this from the others, reducing everything beats sharding.
MAX_DIRECT_BYTES = 2 << 10
MAX_DIRECT_BYTES_BETWEEN_HOSTS = 64 << 10
# On more hosts, a message to every host costs more than halving and doubling's further rounds,
MAX_HOSTS_ALL_TO_ALL = 8
# unless each leader's shard fills a message anyway.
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
    if site.collective is Collective.PERMUTE or not group:
        return direct
    placement, nbytes = placement_of(group, hosts), sum(shape.nbytes for shape in site.operands)
    host_count, is_sum = len(placement.hosts), site.collective is Collective.ALL_REDUCE
    if host_count == 1:
        is_large = is_sum and nbytes * (len(group) - 1) > MAX_DIRECT_BYTES
        return reduce_scatter_all_gather if is_large else direct
    one_round: Algorithm = direct_by_host if placement.shares_hosts else direct
    if len(group) == 2 or not (is_sum or site.collective is Collective.BROADCAST):
        return one_round  # shards would put as much on the links, in twice the rounds
    has_full_shards = nbytes >= MIN_FULL_SHARD_BYTES * placement.lanes * host_count
    if is_sum and host_count > MAX_HOSTS_ALL_TO_ALL and not has_full_shards:
        return halving_doubling
    is_small = nbytes * (host_count - 1) <= MAX_DIRECT_BYTES_BETWEEN_HOSTS
    if is_small and (is_sum or not placement.shares_hosts):
        return one_round
    return reduce_scatter_all_gather


def plan_collective(site: Site, replica: int, hosts: Sequence[Hashable]) -> CollectivePlan:
    """Returns what `replica` does at a site."""
    group = next((group for group in site.groups if replica in group), ())
    return choose_algorithm(site, group, hosts).plan(site, group, hosts, replica)


def count_traffic(site: Site, group: Sequence[int], hosts: Sequence[int]) -> Iterable[Traffic]:
    """Returns the bytes that a group moves in each round, for the simulator.

    The site lists only this group. For a permute, that is one chain or ring of pairs, in order.
    """
    return choose_algorithm(site, group, hosts).traffic(site, group, hosts)
