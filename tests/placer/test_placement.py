import pytest

from compiler.errors import InvalidArgumentError, ResourceExhaustedError
from placer.assignment import DeviceAssignment, assign_devices
from placer.placement import WorkerLocation, place


def test_devices_count_up_through_replicas_then_computations():
    assignment = assign_devices(replicas=3, computations=2, device_count=7)
    assert [list(assignment.device_ordinals(c)) for c in range(2)] == [[0, 1, 2], [3, 4, 5]]
    assert assignment.device_ordinal(replica=1, computation=1) == 4
    assert assignment.locate(5) == (2, 1)
    assert assignment.describe(4) == "replica 1 of device handle 1"
    assert DeviceAssignment(3).describe(1) == "replica 1"


@pytest.mark.parametrize("replica", [-1, 3, 1.0, "0", True, None])
def test_a_replica_out_of_range_names_the_range(replica):
    with pytest.raises(InvalidArgumentError, match=r"replica must be an integer in \[0, 3\), got"):
        DeviceAssignment(3).device_ordinal(replica)


def test_counts_are_checked():
    with pytest.raises(InvalidArgumentError, match="at least 1, got 0"):
        assign_devices(2, 0, 4)
    with pytest.raises(ResourceExhaustedError, match="need 6 devices, but the cluster has 4"):
        assign_devices(2, 3, 4)


def hosts_in_order(hosts, replicas):
    order = place([WorkerLocation(host) for host in hosts], replicas)
    assert sorted(order) == list(range(len(hosts)))
    return "".join(hosts[worker] for worker in order)


def test_neighbours_share_a_host_however_the_workers_arrive():
    assert hosts_in_order("abab", 4) == hosts_in_order("bbaa", 4) == "aabb"


def test_a_computation_is_not_split_when_a_host_can_hold_it():
    assert hosts_in_order("abbbcc", 2) == "ccbbab"
    assert hosts_in_order("abbb", 3) == "bbba"


def test_neighbouring_hosts_share_a_rack():
    locations = [WorkerLocation(f"h{i}", rack="xy"[i % 2]) for i in range(4)]
    assert [locations[w].rack for w in place(locations, 4)] == ["x", "x", "y", "y"]
