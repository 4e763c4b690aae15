"""Plans as data, run by a few lines of NumPy: any placement gives the same bits."""

import random

import numpy as np
import pytest
from scripted_devices import (
    REDUCERS,
    collective_site,
    every_collective,
    expected_results,
    operands_of,
)

from compiler.hlo.shape import Shape
from compiler.runtime.program import Collective
from transport.collectives import algorithms, halving_doubling, schedule
from transport.collectives.algorithms import plan_collective
from transport.collectives.plans import Location, ReductionNode, locations, reduction_tree
from transport.collectives.schedule import plan_on_host

PLACEMENTS = ["a", "ab", "aab", "aabb", "abab", "aaabb", "aaabbb", "aaaabbc", "abbbbbbccd"]
PLACEMENTS += ["aaaabbbb", "abababaaa"]
PLACEMENTS += ["abcdefghijk", "aabbccddeeffgghhiij"]


def interpret(site, hosts):
    """Moves land only at the end of their round, so reading one too early gives wrong bits."""
    plans = [plan_collective(site, replica, hosts) for replica in range(len(hosts))]
    buffers = [
        [operand.view(np.uint8) for operand in operands_of(site, replica, 0)]
        + [np.full(n, 7, np.uint8) for n in (*(s.nbytes for s in site.results), plan.scratch_bytes)]
        for replica, plan in enumerate(plans)
    ]

    def read(source, move):
        shape = site.operands[move.operand]
        if isinstance(source, ReductionNode):
            return REDUCERS[shape.type](read(source.left, move), read(source.right, move))
        assert source.replica in (move.target.replica, *plans[move.target.replica].peers)
        return buffers[source.replica][source.buffer][source.offset :][: move.nbytes].view(
            shape.dtype
        )

    for number in range(max(len(plan.rounds) for plan in plans)):
        moves = [move for plan in plans for moves in plan.rounds[number:][:1] for move in moves]
        values = [read(move.source, move).copy() if move.source else 0 for move in moves]
        for move, value in zip(moves, values):
            for target in (move.target, *move.copies):
                assert hosts[target.replica] == hosts[move.target.replica]
                read(target, move)[:] = value
    for replica, plan in enumerate(plans):
        for peer in plan.peers:
            assert replica in plans[peer].peers and len(plans[peer].rounds) == len(plan.rounds)
    return [own[len(site.operands) : -1] for own in buffers]


@pytest.mark.parametrize("hosts", PLACEMENTS)
def test_every_placement_gives_the_reference_bits(hosts):
    for site in every_collective(len(hosts), [0, 40, 80_004]):
        for replica, results in enumerate(interpret(site, hosts)):
            expected = expected_results(site, replica, 0)
            assert [r.tobytes() for r in results] == [e.tobytes() for e in expected]


def uneven_hosts(chance):
    """Runs of any length, some of which have moved to another host."""
    count = chance.randint(2, 11)
    hosts = [h for h in range(count) for _ in range(chance.choice([1, 2, 3, 4, 4]))]
    return [chance.randrange(count) if chance.random() < 0.1 else host for host in hosts]


@pytest.mark.parametrize("seed", range(3))
def test_uneven_placements_give_the_reference_bits(seed):
    hosts = uneven_hosts(random.Random(seed))
    for site in every_collective(len(hosts), [200], seed):
        for replica, results in enumerate(interpret(site, hosts)):
            expected = expected_results(site, replica, 0)
            assert [r.tobytes() for r in results] == [e.tobytes() for e in expected]


@pytest.mark.parametrize("seed", range(8))
def test_a_member_sends_what_its_peers_read_in_the_order_in_which_they_do(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(schedule, "STAGE_BYTES", 256)
    monkeypatch.setattr(schedule, "MAX_STAGES", 1 << 20)
    monkeypatch.setattr(halving_doubling, "MAX_UNHALVED_BYTES", 128)
    monkeypatch.setattr(algorithms, "MAX_HOSTS_ALL_TO_ALL", chance.choice([2, 20]))
    monkeypatch.setattr(algorithms, "MAX_DIRECT_BYTES_BETWEEN_HOSTS", chance.choice([0, 1 << 16]))
    hosts = uneven_hosts(chance) if seed % 3 else sorted([*range(3 + seed)] * (1 + seed % 2))
    for site in every_collective(len(hosts), [600], seed):
        read, sent = {}, {}
        for member, host in enumerate(hosts):
            for number, moves in enumerate(plan_collective(site, member, hosts).rounds):
                parts = [
                    (at.after(start), min(256, move.nbytes - start))
                    for move in moves
                    for start in range(0, move.nbytes, 256)
                    for at in locations(move.source)
                    if hosts[at.replica] != host
                ]
                for (source, *place), nbytes in parts:
                    read.setdefault((number, source, member), []).append((*place, nbytes))
            for number, exchange in enumerate(plan_on_host(site, member, hosts)[1]):
                sent |= {(number, member, to): extents for to, extents in exchange.sends.items()}
        assert sent == read


def network_work(kind, nbytes, hosts, member):
    """The peers that a member sends to or receives from, and the extents that it lists for them."""
    site = collective_site(kind, [range(len(hosts))], Shape(np.float32, (nbytes // 4,)))
    lists = [each for e in plan_on_host(site, member, hosts)[1] for each in (e.sends, e.receives)]
    return set().union(*lists), sum(len(extents) for each in lists for extents in each.values())


@pytest.mark.parametrize("kind", sorted(set(Collective) - {Collective.PERMUTE}, key=str))
@pytest.mark.parametrize("nbytes", [4, 100_000])
def test_a_member_has_one_peer_on_each_host_however_many_members_that_has(kind, nbytes):
    for others in (2, 7, 64):
        hosts = [0, 0, *sorted([1, 2, 3] * others)]
        for member in (0, 1, 2, len(hosts) - 1):
            peers, _ = network_work(kind, nbytes, hosts, member)
            assert len({hosts[peer] for peer in peers}) == len(peers) <= 3


@pytest.mark.parametrize("kind", [Collective.ALL_REDUCE, Collective.ALL_GATHER])
def test_a_plan_is_no_longer_for_more_members_on_other_hosts(kind):
    few, many = ([0] * count + [1] * count + [2] for count in (2, 512))
    assert network_work(kind, 400, few, 4)[1] == network_work(kind, 400, many, 1024)[1]


def test_a_short_last_host_has_as_few_partners_as_any_in_halving_and_doubling():
    hosts = [*sorted([*range(15)] * 32), 15]
    assert len(network_work(Collective.ALL_REDUCE, 100_000, hosts, len(hosts) - 1)[0]) == 4


def test_the_tree_splits_at_the_largest_power_of_two():
    a, b, c, d, e, f = locations = [Location(n, 0) for n in range(6)]
    assert reduction_tree(locations[:3]) == ReductionNode(ReductionNode(a, b), c)
    assert reduction_tree(locations) == ReductionNode(
        ReductionNode(ReductionNode(a, b), ReductionNode(c, d)), ReductionNode(e, f)
    )


@pytest.mark.parametrize("hosts", ["ab", "aabb", "aaaabbbb", "abcd", "aabbccdd"])
def test_a_large_all_reduce_sends_the_least_that_a_host_must(hosts):
    shape, count = Shape(np.float32, (1 << 20,)), len(set(hosts))
    site = collective_site(Collective.ALL_REDUCE, [range(len(hosts))], shape)
    exchanges = [t for r in range(hosts.count("a")) for t in plan_on_host(site, r, hosts)[1]]
    sent = sum(
        e.nbytes for exchange in exchanges for extents in exchange.sends.values() for e in extents
    )
    assert sent == 2 * shape.nbytes * (count - 1) // count


def test_a_scalar_crosses_between_two_crowded_hosts_once_each_way():
    hosts = "a" * 8 + "b" * 8
    site = collective_site(Collective.ALL_REDUCE, [range(16)], Shape(np.float32, (1,)))
    exchanges = [exchange for r in range(16) for exchange in plan_on_host(site, r, hosts)[1]]
    assert sum(len(exchange.sends) for exchange in exchanges) == 2
