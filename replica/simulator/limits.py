"""How many replicas can be simulated on a topology."""

from compiler.errors import ResourceExhaustedError
from placer.topology import Topology
from transport.native.records import MAX_REPLICAS


def max_replicas(topology: Topology) -> int:
    return min(topology.devices, MAX_REPLICAS)


def check_replicas(topology: Topology, replicas: int) -> int:
    if (count := topology.check_room("replicas", replicas)) > MAX_REPLICAS:
        raise ResourceExhaustedError(
            f"a cluster has {MAX_REPLICAS:,} replicas at most, not {count:,}"
        )
    return count
