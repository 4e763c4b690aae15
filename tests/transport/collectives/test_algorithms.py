"""Plans as data, run by a few lines of NumPy: any placement gives the same bits."""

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
from transport.collectives.algorithms import plan_collective
from transport.collectives.plans import Location, ReductionNode, reduction_tree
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
