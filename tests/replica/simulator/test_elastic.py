"""A lost host's replicas move to the survivors and back, in virtual time, with the same bits."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from clusters import assert_same

import replica
from replica import Partition, Topology

TOPOLOGY = Topology(hosts=3, devices_per_host=2, latency="1ms", bandwidth="100MB/s")
ROWS = np.random.default_rng(0).standard_normal((480, 7), np.float32)


def step(state, x, mask):
    w, own = state
    grads = replica.grad(lambda w: np.sum(mask * (np.tanh(x @ w) - x[:, 0]) ** 2))(w)
    return (w - 0.01 * replica.psum(grads), own + grads), np.sum(own)


def train(client, **options):
    state = np.zeros(7, np.float32), replica.PerReplica(np.zeros((6, 7), np.float32))
    data = replica.Dataset(ROWS, batch_size=24, epochs=2, shuffle=0)
    return client.run_steps(step, state, data, keep_outputs=True, **options)


def hosts_of(client):
    return "".join(device.host[-1] for device in client.status().devices)


@pytest.fixture(scope="module")
def expected():
    with replica.simulated_cluster(TOPOLOGY) as client:
        return train(client)


def travel(client, folder, waits):
    """Trains, and lets time pass after some steps. Also gives the first step in each placement."""
    first_steps = {}

    def watch(step, _):
        first_steps.setdefault(hosts_of(client), step)
        client.sleep(waits.get(step, 0))

    return train(client, callback=watch, checkpoint=folder, checkpoint_every=5), first_steps


def test_two_hosts_are_lost_and_regained_at_checkpoints(tmp_path, expected, caplog):
    faults = [Partition([1], at=5, seconds=60), Partition([2], at=35, seconds=50)]
    caplog.set_level(logging.INFO, "replica.coordinator")
    with replica.simulated_cluster(TOPOLOGY, faults=faults) as client:
        result, first_steps = travel(client, tmp_path, {4: 5, 14: 10, 22: 15, 31: 30})
        assert str(client.status().devices[3]) == "replica 3 on host1 is idle"
    assert_same(result, expected)
    assert first_steps == {"001122": 0, "000222": 5, "000000": 15, "001101": 25}
    assert "no spare came within 10 s: placing replicas 0-2 on host0; 3-5 on host2" in caplog.text
    assert "spreading out: placing replicas 0-1 on host0; 2-3 on host1; 4-5 on" in caplog.text


def test_a_host_that_returns_within_the_wait_is_its_own_spare(tmp_path, expected, caplog):
    with replica.simulated_cluster(TOPOLOGY, faults=[Partition([2], at=5, seconds=19)]) as client:
        result, first_steps = travel(client, tmp_path, {4: 5})
    assert_same(result, expected)
    assert first_steps == {"001122": 0} and "going on from step" in caplog.text


def test_a_crowded_host_computes_more_slowly():
    def seconds():
        before = client.now
        work(np.ones((6, 99, 99), np.float32))
        return client.now - before

    topology = replace(TOPOLOGY, speed=1e-5)
    with replica.simulated_cluster(topology, faults=[Partition([1, 2], at=1000)]) as client:
        work = client.pmap(lambda x: np.sum(x @ x))
        calm = seconds()
        client.sleep(1100 - client.now)
        assert seconds() == pytest.approx(3 * calm, rel=0.05)


def test_nothing_moves_while_the_user_has_data_on_the_workers(tmp_path, expected, caplog):
    with replica.simulated_cluster(TOPOLOGY, faults=[Partition([2], at=1, seconds=30)]) as client:
        _lost = client.transfer_to_server(np.float32(1))
        client.sleep(40)
        kept = client.transfer_to_server(np.float32(7))
        assert_same(train(client, checkpoint=tmp_path, checkpoint_every=5), expected)
        assert (hosts_of(client), client.transfer(kept)) == ("001101", 7)
        assert caplog.text.count("as they hold data other than the run's own") == 1
        del kept
        client.send_to_device(np.float32(7), client.create_host_to_device_channel_handle())
        assert_same(train(client), expected)
        assert hosts_of(client) == "001101" and "their channels may hold values" in caplog.text
        client.reset_device()
        assert_same(train(client), expected)
        assert hosts_of(client) == "001122"


def test_survivors_that_cannot_hold_the_job_say_so_and_leave_its_checkpoint(tmp_path, expected):
    small, faults = replace(TOPOLOGY, host_memory=1000), [Partition([2], at=5, seconds=500)]
    with replica.simulated_cluster(small, faults=faults) as client:
        problem = r"2 host\(s\) left cannot hold the job: .* 4 of its 6 .* resumes from step 10"
        with pytest.raises(replica.ReplicaLostError, match=problem):
            travel(client, tmp_path, {14: 5})
        client.sleep(500)
        result, first_steps = travel(client, tmp_path, {})
    assert_same(result, expected)
    assert first_steps == {"001122": 10}


def test_the_wait_can_be_made_endless(tmp_path, monkeypatch):
    monkeypatch.setenv("REPLICA_SPARE_SECONDS", "inf")
    cluster = replica.simulated_cluster(TOPOLOGY, faults=[Partition([2], at=5)])
    with cluster, pytest.raises(replica.ReplicaLostError, match="did not join within 60 s"):
        travel(cluster, tmp_path, {4: 5})
