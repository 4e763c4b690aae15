"""Faults change when things happen, and never what is computed."""

import numpy as np
import pytest
from clusters import VECTOR, assert_same, built, eventually, repeated

import replica
from replica import Crash, Partition, Pause, SlowLink, SlowReplica, Topology

TOPOLOGY = Topology(hosts=3, latency="1ms", bandwidth="10MB/s", jitter="100us")
ROWS = np.random.default_rng(0).standard_normal((500, 7), np.float32)


def step(w, x, mask):
    grads = replica.grad(lambda w: np.sum(mask * (np.tanh(x @ w) - x[:, 0]) ** 2))(w)
    return w - 0.01 * replica.psum(grads), np.sum(w)


def train(client, **options):
    data = replica.Dataset(ROWS, batch_size=16, epochs=2, shuffle=0)
    return client.run_steps(step, np.zeros(7, np.float32), data, **options)


@pytest.fixture(scope="module")
def real():
    with replica.local_cluster(3) as client:
        yield client


@pytest.fixture(scope="module")
def expected(real):
    return train(real)


def simulate_training(folder, faults, seed=0):
    with replica.simulated_cluster(TOPOLOGY, seed=seed, faults=faults) as client:
        before = client.devices
        result = train(client, checkpoint=folder, checkpoint_every=20)
        replaced = [old.ordinal for old, new in zip(before, client.devices) if old != new]
        return result, replaced, client.now


@pytest.mark.parametrize(
    ("faults", "replaced", "least", "most"),
    [
        ([], [], 0.064, 0.5),
        ([Crash(1, at="60ms")], [1], 0.56, 1.2),
        ([Crash(0, at=0.05), Crash(2, at=0.3)], [0, 2], 0.8, 1.5),
        ([Pause(2, at=0.05, seconds=3)], [], 3, 3.6),
        ([Pause(2, at=0.05)], [2], 10, 13),
        ([Partition([1], at=0.05, seconds=2)], [], 2, 2.6),
        ([Partition([1, 2], at=0.05, seconds=20)], [1, 2], 20, 21),
    ],
)
def test_training_gives_a_real_clusters_bits(tmp_path, expected, faults, replaced, least, most):
    result, lost, seconds = simulate_training(tmp_path, faults)
    assert_same(result, expected)
    assert lost == replaced
    assert least < seconds < most


def test_one_seed_gives_one_history(tmp_path):
    faults = [Crash(at=(0.02, 0.08)), Pause(at=(0, 0.02), seconds=(0.1, 1)), SlowLink()]
    first, again, other = (
        simulate_training(tmp_path / str(n), faults, seed)[1:] for n, seed in enumerate((5, 5, 6))
    )
    assert first == again != other


def test_a_crash_has_no_duration():
    with pytest.raises(replica.InvalidArgumentError, match="use Pause or Partition"):
        Crash(0, seconds=5)


def seconds_of(computation, arguments, *faults):
    topology = Topology(hosts=2, latency=0, bandwidth="1MB/s", message_time=0)
    with replica.simulated_cluster(topology, faults=faults) as client:
        return client.execute(computation, arguments).profile.nanoseconds / 1e9


def test_a_straggler_or_a_slow_link_holds_everybody_back():
    counting = repeated(lambda b, trip: None, 100_000)
    alone = seconds_of(counting, [])
    assert seconds_of(counting, [], SlowReplica(1, 3)) == pytest.approx(3 * alone)
    briefly = SlowReplica(1, 2, at=alone / 4, seconds=alone / 2)
    assert seconds_of(counting, [], briefly) == pytest.approx(1.25 * alone, rel=1e-3)
    summing = built(lambda b, x: b.all_reduce(b.broadcast(x, [10_000])), VECTOR), [np.ones(4, "f")]
    assert seconds_of(*summing, SlowLink(1, 4)) == pytest.approx(4 * seconds_of(*summing), rel=0.02)


def test_real_workers_are_paused_and_crashed(real, expected, tmp_path):
    total = real.compile(built(lambda b: b.all_reduce(b.constant(np.int32(1)))))
    with replica.inject_faults(real, [Pause(1)]):
        eventually(lambda: "replica 1 does not answer" in str(real.status()))
    assert real.execute_and_transfer(total) == 3
    pid = real.devices[2].pid
    with replica.inject_faults(real, [Crash(2), SlowReplica(0, seconds=0.2)]):
        eventually(lambda: real.devices[2].pid != pid)
        assert_same(train(real, checkpoint=tmp_path), expected)
    with pytest.raises(replica.InvalidArgumentError, match="no links"):
        with replica.inject_faults(real, [SlowLink()]):
            pass
