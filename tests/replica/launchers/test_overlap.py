"""Gradients that are reduced in buckets between hosts, on real workers and on simulated ones."""

import layered
import numpy as np
import pytest
from by_hand import Commands

import replica
from replica.frontend.tracer.tracing import trace
from replica.trees import tree_leaves

HOSTS = "near", "near", "far"


@pytest.fixture(scope="module", params=["by hand", "simulated"])
def client(request, tmp_path_factory):
    if request.param == "simulated":
        topology = replica.Topology(hosts=2, devices_per_host=2)
        with replica.simulated_cluster(topology, devices=3) as client:
            yield client
        return
    with Commands(tmp_path_factory.mktemp("cluster")) as commands:
        commands.serve("--replicas", len(HOSTS))
        for host in HOSTS:
            commands.worker(host)
        with replica.connect(commands.address, keys=commands.keys, timeout=120) as client:
            yield client


@pytest.fixture(scope="module")
def on_one_host():
    with replica.simulated_cluster(replica.Topology(hosts=1, devices_per_host=3)) as client:
        return layered.trained(client)


def gradients(params, x):
    return replica.psum(replica.grad(layered.loss)(params, x))


def test_training_gives_the_bits_of_one_host(client, on_one_host):
    assert layered.trained(client) == on_one_host


def test_a_timeline_shows_each_bucket_between_its_start_and_the_end_of_its_wait(client, tmp_path):
    own, buckets = layered.traced_spans(client, tmp_path)
    starts, waits = ([e for e in own if e["name"] == f"all-reduce-{x}"] for x in ("start", "done"))
    assert len(buckets) == 3 * layered.LAYERS
    for start, bucket, wait in zip(starts, buckets, waits, strict=True):
        assert start["ts"] <= bucket["ts"] + 1
        assert bucket["ts"] + bucket["dur"] <= wait["ts"] + wait["dur"] + 1


def test_a_replica_that_skips_the_buckets_is_a_proved_deadlock(client, on_one_host):
    def skipping(params, x):
        return replica.cond(replica.replica_id() < 2, gradients, lambda p, x: p, params, x)

    with pytest.raises(replica.DeadlockError, match=r"all-reduce.*test_overlap\.py"):
        client.pmap(skipping, in_axes=(None, 0))(layered.weights(), layered.rows(3, layered.ROWS))
    assert layered.trained(client) == on_one_host


def test_an_error_between_two_buckets_is_raised_as_itself(client, on_one_host):
    def checked(x, index):
        first = x.T @ x
        second = np.tanh(x @ first)
        return replica.psum((first * 2, x.T @ (second * second[index + (second[0, 0] > 2)])))

    x = layered.rows(3, 200)
    with pytest.raises(IndexError, match="999"):
        client.pmap(checked)(x, np.array([0, 999, 0]))
    assert layered.trained(client) == on_one_host


def test_a_run_that_is_stopped_among_its_buckets_leaves_nothing_behind(client, on_one_host):
    def endless(params, x):
        return replica.while_loop(
            lambda p: p[0][1][0] < 1e30, lambda p: layered.step(p, x, 1)[0], params
        )

    arguments = layered.weights(), layered.rows(layered.ROWS)
    program = client.compile(trace(endless, *arguments, replicas=3).computation)
    with pytest.raises(replica.DeadlineExceededError):
        client.execute(program, tree_leaves(arguments), timeout=0.05)
    assert layered.trained(client) == on_one_host


def test_buckets_flush_subnormals_when_the_program_does(client):
    def sums(tiny, x):
        return replica.psum((tiny.T.copy(), np.tanh(x @ x) @ x))

    tiny, x = np.full((257, 257), 1e-40, np.float32), layered.rows(257)
    computation = trace(sums, tiny, x, replicas=3).computation
    flushing = client.compile(computation, options=replica.CompileOptions(flush_subnormals=True))
    assert not client.execute_and_transfer(flushing, [tiny, x])[0].any()
    assert (client.execute_and_transfer(computation, [tiny, x])[0] == tiny + tiny + tiny).all()


def test_a_simulated_step_takes_less_than_its_compute_and_communication_together(tmp_path):
    topology = replica.Topology(
        hosts=2, devices_per_host=1, bandwidth="20Gbit/s", latency="1us", speed=0.1
    )
    with replica.simulated_cluster(topology) as client:
        own, buckets = layered.traced_spans(client, tmp_path)
    waited = sum(e["dur"] for e in own if e["cat"] == "collective")
    assert waited < 0.6 * sum(e["dur"] for e in buckets)
