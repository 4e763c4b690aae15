"""Who meets at a collective."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import NamedTuple

from compiler.runtime.program import Collective, Site


class ReplicaGroup(NamedTuple):
    """Replicas that are linked at a site, directly or through others."""

    site: Site  # with their groups alone
    members: tuple[int, ...]  # in the order of their group, or of their chain of pairs


def replica_groups(site: Site, replicas: int) -> list[ReplicaGroup]:
    """Every replica is in one."""
    if site.collective is Collective.PERMUTE:
        found = _chains(site)
    else:
        found = [
            ReplicaGroup(replace(site, groups=(group,)), group) for group in site.groups if group
        ]
    outsiders = set(range(replicas)).difference(*(party.members for party in found))
    return found + [
        ReplicaGroup(replace(site, groups=()), (replica,)) for replica in sorted(outsiders)
    ]


def _chains(site: Site) -> list[ReplicaGroup]:
    """Open chains are followed from their heads. All that is then left lies on rings."""
    unfollowed = {pair[0]: pair[1] for pair in site.groups}
    heads = sorted(unfollowed.keys() - unfollowed.values())
    chains = []
    for first in *heads, *sorted(unfollowed):
        path = [first]
        while path[-1] in unfollowed:
            path.append(unfollowed.pop(path[-1]))
        if pairs := tuple(itertools.pairwise(path)):
            chains.append(ReplicaGroup(replace(site, groups=pairs), tuple(dict.fromkeys(path))))
    return chains
