"""Runs the client's tests over shared memory, over the network, and on the simulator."""

import pytest
from by_hand import Commands
from clusters import start

import replica


def pytest_configure(config):
    config.addinivalue_line("markers", "not_simulated(reason): its subject is not simulated")


def pytest_collection_modifyitems(items):
    def is_left_out(item):
        marker = item.get_closest_marker("not_simulated")
        return marker and item.callspec.params["cluster"] == "simulated"

    items[:] = [item for item in items if not is_left_out(item)]


@pytest.fixture(scope="package", params=["shared memory", "network", "simulated"])
def cluster(request, tmp_path_factory):
    if request.param == "shared memory":
        with start(request.param, replicas=2, devices=4) as client:
            yield client
        return
    # With a host for each worker, every collective and channel crosses the network.
    if request.param == "simulated":
        with replica.simulated_cluster(replica.Topology(hosts=4), replicas=2) as client:
            yield client
        return
    with Commands(tmp_path_factory.mktemp("cluster")) as commands:
        commands.serve("--replicas", 2, "--devices", 4)
        for host in "abcd":
            commands.worker(host)
        with replica.connect(commands.address, keys=commands.keys, timeout=150) as client:
            yield client


@pytest.fixture
def client(cluster):
    """Two device handles of two replicas, with empty queues."""
    yield cluster
    cluster.reset_device()
