"""Halving and doubling follows the reduction tree, in few messages, and works on real workers."""

import random

import numpy as np
import pytest
from by_hand import Commands
from scripted_devices import collective_site

import replica
from compiler.hlo.shape import Shape
from compiler.runtime.abi import ALIGNMENT
from compiler.runtime.program import Collective
from transport.collectives import halving_doubling, reduce_scatter_all_gather
from transport.collectives.algorithms import choose_algorithm, plan_collective
from transport.collectives.plans import Location, ReductionNode, locations, reduction_tree
from transport.collectives.schedule import plan_on_host


def all_reduce(group, *sizes):
    shapes = [Shape(np.float32, (nbytes // 4,)) for nbytes in sizes]
    return collective_site(Collective.ALL_REDUCE, [group], *shapes)


def lines(location, nbytes):
    return [location.after(start) for start in range(0, nbytes, ALIGNMENT)]


def expressions(site, plans, hosts):
    """What each cache line ends up holding, as a tree of the operands' lines."""
    held = {
        line: line
        for member in plans
        for operand, shape in enumerate(site.operands)
        for line in lines(Location(member, operand), shape.nbytes)
    }

    def read(source):
        if isinstance(source, ReductionNode):
            return ReductionNode(read(source.left), read(source.right))
        return held[source]

    for round in zip(*(plan.rounds for plan in plans.values()), strict=True):
        written = []
        for (member, plan), moves in zip(plans.items(), round):
            for move in moves:
                targets = (move.target, *move.copies)
                assert {s.replica for s in (*targets, *locations(move.source))} <= {
                    member,
                    *plan.peers,
                }
                for target in targets:
                    assert hosts[target.replica] == hosts[member]
                    if target.buffer == 2 * len(site.operands):
                        assert target.offset + move.nbytes <= plan.scratch_bytes
                    written += zip(
                        lines(target, move.nbytes), map(read, lines(move.source, move.nbytes))
                    )
        before = len(held)
        held.update(written)
        assert len(held) == before + len(written), "a line was written twice"
    return held


@pytest.mark.parametrize("seed", range(40))
def test_any_group_on_any_hosts_adds_in_the_order_of_the_tree(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(halving_doubling, "MAX_UNHALVED_BYTES", chance.choice([0, 128, 8192]))
    counts = chance.choice([[1], [1], [2], [3], [4], [2, 4], [1, 2, 3]])
    homes = [h for h in range(chance.randint(9, 20)) for _ in range(chance.choice(counts))]
    homes += [-1] * chance.randrange(4)
    if seed % 5 == 0:
        chance.shuffle(homes)
    group = chance.sample(range(len(homes)), len(homes))
    hosts = [homes[group.index(member)] for member in range(len(group))]
    sizes = [4 * chance.randrange(200) for _ in range(chance.randint(1, 3))]
    site = all_reduce(group, *sizes)
    assert choose_algorithm(site, group, hosts) is halving_doubling
    plans = {member: plan_collective(site, member, hosts) for member in group}
    assert all(member in plans[peer].peers for member in group for peer in plans[member].peers)
    held = expressions(site, plans, hosts)
    for operand, nbytes in enumerate(sizes):
        for offset in range(0, nbytes, ALIGNMENT):
            tree = reduction_tree([Location(member, operand, offset) for member in group])
            assert all(held[Location(m, len(sizes) + operand, offset)] == tree for m in group)


@pytest.mark.parametrize(("count", "most"), [(16, 7), (256, 15), (257, 34), (1000, 38)])
def test_messages_grow_as_the_logarithm(count, most):
    site = all_reduce(range(count), 1 << 20)
    for member in (0, 1, count // 2 - 1, count - 1):
        exchanges = plan_on_host(site, member, range(count))[1]
        assert 0 < sum(len(exchange.sends) for exchange in exchanges) <= most
        assert 0 < sum(len(exchange.receives) for exchange in exchanges) <= most


def test_eight_hosts_and_shards_that_fill_a_message_are_reduce_scattered_instead():
    for hosts, nbytes in ((list(range(8)) * 4, 40_960), (range(9), 9 << 17)):
        group = range(len(hosts))
        chosen = choose_algorithm(all_reduce(group, nbytes), group, hosts)
        assert chosen is reduce_scatter_all_gather


def test_workers_on_nine_hosts_and_their_simulation_give_the_bits_of_the_tree(tmp_path):
    x = np.random.default_rng(0).standard_normal((9, 10_001), np.float32)
    expected = (((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]))) + x[8]
    with Commands(tmp_path) as commands:
        commands.serve("--replicas", 9)
        for host in range(9):
            commands.worker(f"host{host}")
        with replica.connect(commands.address, keys=commands.keys) as client:
            assert len({device.host for device in client.devices}) == 9
            assert np.asarray(client.pmap(replica.psum)(x)).tobytes() == expected.tobytes() * 9
    with replica.simulated_cluster(replica.Topology(hosts=9)) as client:
        assert np.asarray(client.pmap(replica.psum)(x)).tobytes() == expected.tobytes() * 9
