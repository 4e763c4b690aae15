"""Links are shared fairly, and large parties are estimated as well as they are planned."""

import random

import numpy as np
import pytest

from compiler.abi import Entry
from compiler.hlo.shape import Shape
from compiler.program import Collective, Site
from placer.topology import Topology
from replica.simulator.clock import Clock
from replica.simulator.demands import Demand, Fabric, demands
from replica.simulator.network import Network
from replica.simulator.traffic import estimated_reads, parties, reads_of
from transport.plans import plan_collective


def ends(*flows):
    """When each (start, links, bytes) is through, on links of one byte a second."""
    clock, times = Clock(), {}
    network = Network(Fabric(Topology(hosts=4, bandwidth=1), 4), clock, random.Random(0))
    for number, (start, links, nbytes) in enumerate(flows):
        demand = Demand(np.array(links), np.full(len(links), float(nbytes)), 1, 0, 0, 0, 0)

        def begin(demand=demand, number=number):
            network.carry([demand], (), lambda: times.update({number: clock.now}))

        clock.at(start, begin)
    clock.run()
    return [times[number] for number in range(len(flows))]


def test_flows_share_a_link_only_while_both_use_it():
    assert ends((0, [0], 4), (0, [1], 4)) == [4, 4]
    assert ends((0, [0], 4), (1, [0], 1)) == pytest.approx([5, 3])


def test_a_flow_gets_what_those_held_back_elsewhere_leave():
    crowd = [(0, [0], 1), (0, [0], 1), (0, [0, 1], 1)]
    assert ends(*crowd, (0, [1], 2)) == pytest.approx([3, 3, 3, 3])


def test_a_permute_links_its_chains():
    site = Site(
        Entry.COLLECTIVE, "", collective=Collective.PERMUTE, groups=((0, 3), (4, 1), (3, 4))
    )
    assert sorted(parties(site, 5)) == [(0, 1, 3, 4), (2,)]


@pytest.mark.parametrize("share", [160, 40_000])
@pytest.mark.parametrize("devices_per_host", [1, 4])
def test_estimated_traffic_is_that_of_the_full_plans(devices_per_host, share):
    members, shape = tuple(range(70)), (Shape(np.float32, (70 * share,)),)
    site = Site(
        Entry.COLLECTIVE, "", shape, shape, collective=Collective.ALL_REDUCE, groups=(members,)
    )
    topology = Topology(hosts=70, devices_per_host=devices_per_host, hosts_per_rack=8)
    hosts = topology.place(70, 70)
    fabric = Fabric(topology, hosts[-1] + 1)
    full = demands(fabric, hosts, ((m, reads_of(plan_collective(site, m, hosts))) for m in members))
    estimated = demands(fabric, hosts, estimated_reads(site, members, hosts))
    for exact, estimate in zip(full, estimated, strict=True):
        busiest = (each.link_bytes.max(initial=0) for each in (exact, estimate))
        assert next(busiest) == pytest.approx(next(busiest), rel=0.05)
        assert estimate.floor == pytest.approx(exact.floor, rel=0.05)
