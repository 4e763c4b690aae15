"""A cluster by hand on two test hosts, whose link is cut and healed."""

import subprocess
import sys

import namespaces
import pytest
import travelling
from by_hand import Commands
from needs import need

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


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    need(not namespaces.why_not(), namespaces.why_not())
    with namespaces.hosts(2) as (near, far):
        folder, address = tmp_path_factory.mktemp("cluster"), f"{near.ip}:{PORT}"
        variables = {"REPLICA_ADDRESS": address, "REPLICA_KEYS": str(folder / "keys")}
        commands = Commands(folder, address, REPLICA_HEARTBEAT_SECONDS="4", **variables)
        commands.near, commands.far = near, far
        for host in (far, near, far, near):
            commands.worker(host)
        commands.serve("--replicas", 4, host=near)
        yield commands


def script(cluster, command):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return cluster.near.start(command, env=cluster.environment, bufsize=1, **pipes)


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
