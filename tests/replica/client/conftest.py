import pytest
from clusters import start


@pytest.fixture(scope="package", params=["shared memory", "messages"])
def cluster(request):
    with start(request.param, replicas=2, devices=4) as client:
        yield client


@pytest.fixture
def client(cluster):
    """Two device handles of two replicas, with empty queues."""
    yield cluster
    cluster.reset_device()
