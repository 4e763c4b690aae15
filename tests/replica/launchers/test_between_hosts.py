"""A cluster by hand on two test hosts, whose link is cut and healed."""

import signal
import subprocess
import sys

import namespaces
import pytest
import travelling
from by_hand import Commands
from clusters import eventually
from needs import need

pytestmark = pytest.mark.slow

PORT = 7420
SUMS = """
import numpy as np, replica
with replica.connect() as client:
    total = client.pmap(replica.psum)
    print(total(np.arange(4)), flush=True)
    input()
    try:
        total(np.arange(4))
    except replica.ReplicaLostError as error:
        print(error, flush=True)
    input()
    print(total(np.arange(4)))
"""
IDLER = """
import replica
client = replica.connect()
print("connected", flush=True)
client.transfer_from_outfeed()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    need(not namespaces.why_not(), namespaces.why_not())
    with namespaces.hosts(3) as (near, far, laptop):
        folder, address = tmp_path_factory.mktemp("cluster"), f"{near.ip}:{PORT}"
        variables = {"REPLICA_ADDRESS": address, "REPLICA_KEYS": str(folder / "keys")}
        commands = Commands(folder, address, REPLICA_HEARTBEAT_SECONDS="4", **variables)
        commands.near, commands.far, commands.laptop = near, far, laptop
        for host in (far, near, far, near):
            commands.worker(host)
        commands.serve("--replicas", 4, host=near)
        yield commands


def script(cluster, command, host=None):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return (host or cluster.near).start(command, env=cluster.environment, bufsize=1, **pipes)


def test_training_outlasts_a_cut_link_with_the_bits_of_one_host(cluster, tmp_path):
    training = script(cluster, [*travelling.COMMAND, tmp_path])
    assert training.stdout.readline().split() == ["host0", "host0", "host1", "host1"]
    assert training.stdout.readline().startswith("paused"), training.stderr.read()
    cluster.far.cut()
    print(file=training.stdin)
    try:
        warning = next(line for line in training.stderr if "going on from step" in line)
    finally:
        cluster.far.heal()
    assert "was lost" in warning and "on host1" in warning
    output, errors = training.communicate(timeout=150)
    assert output.strip() == travelling.trained_on_one_host(4), errors


def test_workers_that_reach_the_coordinator_but_not_each_other_name_the_host(cluster):
    sums = script(cluster, [sys.executable, "-c", SUMS])
    assert sums.stdout.readline() == "[6 6 6 6]\n", sums.stderr.read()
    cluster.far.cut(spared_port=PORT)
    try:
        print(file=sums.stdin)
        error = sums.stdout.readline()
    finally:
        cluster.far.heal()
    assert "cannot reach replica" in error
    assert f"host0: tcp://{cluster.near.ip}" in error or f"host1: tcp://{cluster.far.ip}" in error
    output, errors = sums.communicate("\n", timeout=150)
    assert output == "[6 6 6 6]\n", errors


def test_a_client_that_is_suspended_or_cut_off_loses_the_cluster_and_is_told(cluster):
    suspended = script(cluster, [sys.executable, "-c", IDLER])
    assert suspended.stdout.readline() == "connected\n", suspended.stderr.read()
    suspended.send_signal(signal.SIGSTOP)
    remote = script(cluster, [sys.executable, "-c", IDLER], cluster.laptop)
    assert remote.stdout.readline() == "connected\n", remote.stderr.read()
    suspended.send_signal(signal.SIGCONT)
    assert "given it up" in suspended.communicate(timeout=60)[1]

    before = cluster.log.read_text().count("has disappeared")
    cluster.laptop.cut()
    assert "is no longer connected" in remote.communicate(timeout=60)[1]
    eventually(lambda: cluster.log.read_text().count("has disappeared") > before, 60)


def test_a_worker_on_loopback_among_remote_ones_is_explained(cluster, tmp_path):
    commands = Commands(tmp_path, f"{cluster.near.ip}:{PORT + 1}")
    commands.serve("--replicas", 2, host=cluster.near)
    commands.worker(cluster.near, "--listen", "127.0.0.1")
    commands.worker(cluster.far)
    code = f"import replica; replica.connect({commands.address!r}, keys={str(commands.keys)!r})"
    errors = script(cluster, [sys.executable, "-c", code]).communicate(timeout=150)[1]
    assert "which host1 cannot reach; give it --listen" in errors
