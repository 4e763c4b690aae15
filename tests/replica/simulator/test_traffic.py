"""The bytes that are counted for a whole group are those of its members' plans."""

import random
from collections import Counter

import numpy as np
import pytest
from scripted_devices import collective_site

from compiler.hlo.shape import Shape
from compiler.runtime.program import Collective
from placer.topology import Topology
from replica.simulator.network.link_load import Fabric, replica_groups, round_load
from transport.collectives import algorithms, halving_doubling, placement
from transport.collectives.algorithms import count_traffic
from transport.collectives.plans import AllPairReads, PairReads, Traffic, locations


def planned(site, members, hosts):
    """For each round, the bytes by reader and source, and those that each member writes."""
    each = [algorithms.plan_collective(site, member, hosts).rounds for member in members]
    for round in zip(*each, strict=True):
        read = Counter()
        for member, moves in zip(members, round):
            for move in moves:
                for location in locations(move.source):
                    read[member, location.replica] += move.nbytes
        written = [sum(move.nbytes * (1 + len(move.copies)) for move in moves) for moves in round]
        yield sorted(read.items()), written


def counted(group, hosts):
    members = group.members
    for blocks, written in count_traffic(*group, hosts):
        read = []
        for block in blocks:
            if isinstance(block, AllPairReads):
                read += [((to, source), block.nbytes) for to in members for source in members]
            else:
                read += [((members[to], members[source]), n) for to, source, n in zip(*block)]
        yield sorted(read), np.broadcast_to(written, len(members)).tolist()


def random_hosts(rng):
    counts = rng.choice([[1], [1], [2], [3], [4], [2, 4], [1, 2, 3], [5, 8]])
    hosts = [h for h in range(rng.randint(1, 20)) for _ in range(rng.choice(counts))]
    hosts += [20] * rng.randrange(4)
    if rng.random() < 0.2:
        rng.shuffle(hosts)
    return hosts


def random_groups(rng, kind, count):
    order = rng.sample(range(count), count) if rng.random() < 0.3 else range(count)
    if kind is Collective.PERMUTE:
        return list(zip(order, rng.sample(order, rng.choice([count, count // 2 + 1]))))
    size = rng.choice([count, rng.choice([n for n in range(1, 99) if count % n == 0])])
    groups = [order[start : start + size] for start in range(0, count, size)]
    return groups[:1] if kind is Collective.BROADCAST else groups


@pytest.mark.parametrize("kind", Collective)
def test_counted_bytes_are_those_of_the_plans(kind, monkeypatch):
    rng = random.Random(0)
    monkeypatch.setattr(placement, "_PAIRS_AT_ONCE", 200)
    for _ in range(80 if kind is Collective.ALL_REDUCE else 12):
        monkeypatch.setattr(halving_doubling, "MAX_UNHALVED_BYTES", rng.choice([0, 128, 8192]))
        monkeypatch.setattr(algorithms, "MAX_HOSTS_ALL_TO_ALL", rng.choice([1, 8, 20]))
        hosts = random_hosts(rng)
        lengths = [rng.randrange(rng.choice([2, 99, 9999])) for _ in range(3)]
        shapes = [Shape(np.float32, (n,)) for n in lengths[: rng.randint(1, 3)]]
        site = collective_site(kind, random_groups(rng, kind, len(hosts)), *shapes)
        found = replica_groups(site, len(hosts))
        assert sorted(m for group in found for m in group.members) == list(range(len(hosts)))
        for group in found:
            assert list(counted(group, hosts)) == list(planned(site, group.members, hosts))


def test_a_permute_links_its_chains_and_rings():
    pairs = (4, 1), (0, 3), (6, 5), (3, 4), (5, 6), (7, 7)
    found = replica_groups(collective_site(Collective.PERMUTE, pairs), 8)
    assert sorted(group.members for group in found) == [(0, 3, 4, 1), (2,), (5, 6), (7,)]


@pytest.mark.parametrize("member_hosts", [[0], [2, 2], [0, 1], [0, 0, 1, 3, 3, 3, 4]])
@pytest.mark.parametrize("nbytes", [1, 5_000_000])
def test_all_pairs_load_the_links_as_their_reads_do_one_by_one(member_hosts, nbytes):
    fabric = Fabric(Topology(hosts=5, hosts_per_rack=2, rack_latency="1ms"), 5)
    readers, sources = np.indices((len(member_hosts),) * 2).reshape(2, -1)
    listed = PairReads(readers, sources, np.full(len(readers), nbytes))
    one, other = (
        round_load(Traffic([each], 7), member_hosts, fabric)
        for each in (AllPairReads(nbytes), listed)
    )
    for name, value in vars(one).items():
        assert value == pytest.approx(getattr(other, name), rel=1e-12), name
