"""Each host's share of the workers, against a search of all shares."""

import itertools
import random

import pytest

from placer.apportionment import HostCapacity, apportion, describe_placement


def crowding(hosts, shares):
    return max(1, *(share / host.devices for host, share in zip(hosts, shares)))


@pytest.mark.parametrize("may_move", [False, True])
def test_no_other_shares_crowd_less(may_move):
    choose = random.Random(0).randint
    for _ in range(200):
        sizes = [(devices := choose(1, 3), devices + choose(0, 4)) for _ in range(choose(1, 3))]
        hosts = [HostCapacity(devices, choose(0, limit), limit) for devices, limit in sizes]
        count = sum(host.workers for host in hosts) + choose(0, 4)
        ranges = [range(0 if may_move else host.workers, host.limit + 1) for host in hosts]
        possible = [shares for shares in itertools.product(*ranges) if sum(shares) == count]
        shares = tuple(apportion(hosts, count, may_move=may_move))
        if possible:
            assert shares in possible
            assert crowding(hosts, shares) == min(crowding(hosts, each) for each in possible)
        else:
            assert shares == tuple(host.limit for host in hosts)


def test_no_worker_moves_for_nothing():
    hosts = [HostCapacity(2, 2, 9), HostCapacity(2, 3, 9)]
    assert apportion(hosts, 5, may_move=True) == [2, 3]
    assert apportion([HostCapacity(4, 0, 9), HostCapacity(2, 2, 9)], 2, may_move=True) == [0, 2]


def test_a_placement_is_described_by_host():
    assert describe_placement("aabbbac") == "0-1, 5 on a; 2-4 on b; 6 on c"
