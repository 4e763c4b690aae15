"""Links are shared fairly."""

import random

import numpy as np
import pytest

from placer.topology import Topology
from replica.simulator.clock import VirtualClock
from replica.simulator.network.link_load import Fabric, LinkLoad
from replica.simulator.network.sharing import SimulatedNetwork


def ends(*flows):
    """When each (start, links, bytes) is through, on links of one byte a second."""
    clock, times = VirtualClock(), {}
    network = SimulatedNetwork(Fabric(Topology(hosts=4, bandwidth=1), 4), clock, random.Random(0))
    for number, (start, links, nbytes) in enumerate(flows):
        load = LinkLoad(np.array(links), np.full(len(links), float(nbytes)), 1, 0, 0, 0, 0)

        def begin(load=load, number=number):
            network.carry([load], (), lambda: times.update({number: clock.now}))

        clock.at(start, begin)
    clock.run()
    return [times[number] for number in range(len(flows))]


def test_flows_share_a_link_only_while_both_use_it():
    assert ends((0, [0], 4), (0, [1], 4)) == [4, 4]
    assert ends((0, [0], 4), (1, [0], 1)) == pytest.approx([5, 3])


def test_a_flow_gets_what_those_held_back_elsewhere_leave():
    crowd = [(0, [0], 1), (0, [0], 1), (0, [0, 1], 1)]
    assert ends(*crowd, (0, [1], 2)) == pytest.approx([3, 3, 3, 3])
