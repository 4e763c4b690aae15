"""`replica worker --devices`: real hosts that are lost and come back."""

import os
import signal
import socket
import subprocess
import sys

import migrating
import namespaces
import numpy as np
import pytest
from by_hand import REPLICA, Commands, free_address
from clusters import eventually, is_running
from needs import need

import replica

pytestmark = pytest.mark.slow

WITH_LITTLE_MEMORY = """
import sys, replica.cli, replica.machine
replica.machine.usable_memory_bytes = lambda: 90 << 20
sys.exit(replica.cli.main())
"""


def connected(commands):
    return replica.connect(commands.address, keys=commands.keys, timeout=120)


@pytest.mark.timeout(600)
def test_three_hosts_lose_one_and_then_another_and_regain_both_with_the_same_bits(tmp_path):
    def await_hosts(numbers):
        """On a busy machine, a host that is slow may be taken for lost in between."""
        expected = " ".join(f"host{number}" for number in numbers) + "\n"
        assert expected in training.stdout, commands.log.read_text()

    need(not namespaces.why_not(), namespaces.why_not())
    with namespaces.hosts(3) as (first, second, third):
        variables = {"REPLICA_ADDRESS": first.ip, "REPLICA_KEYS": str(tmp_path / "keys")}
        seconds = {"REPLICA_HEARTBEAT_SECONDS": "5", "REPLICA_SPARE_SECONDS": "1"}
        commands = Commands(tmp_path, first.ip, **variables, **seconds)
        for host in first, second, third:
            commands.worker(host, "--devices", 2)
        eventually(lambda: commands.log.read_text().count("offering") == 3, 120)
        commands.serve("--replicas", 6, host=first)
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        command = [*migrating.COMMAND, tmp_path / "run"]
        training = first.start(command, env=commands.environment, bufsize=1, **pipes)
        await_hosts("001122")
        second.end_processes()
        await_hosts("000222")
        third.cut()
        await_hosts("000000")
        commands.worker(second, "--devices", 2)
        await_hosts("001101")
        third.heal()
        await_hosts("001122")
        last_step, digest = training.communicate("\n", timeout=120)[0].split()[-2:]
    assert digest == migrating.undisturbed(6, int(last_step))
    log = commands.log.read_text()
    assert "no spare came within 1 s: placing replicas 0-2 on host0; 3-5 on host2" in log
    assert "spreading out: placing replicas 0-1 on host0; 2-3 on host1; 4-5 on host2" in log


def test_survivors_that_cannot_hold_the_job_say_so_and_it_resumes(tmp_path, monkeypatch):
    def lose_host(step, _):
        if step == 25:
            agents[1].kill()

    def stop(step, _):
        resumed.append(step)
        return len(resumed) == 5

    resumed = []
    with Commands(tmp_path, REPLICA_SPARE_SECONDS="0.1") as commands:
        commands.serve("--replicas", 2)
        small = [sys.executable, "-c", WITH_LITTLE_MEMORY]
        agents = [commands.worker(host, "--devices", 1, program=small) for host in "ab"]
        connected(commands).close()
        problem = r"left cannot hold the job: .* room for 1 of its 2 .* resumes from step"
        with monkeypatch.context() as patch:
            patch.setenv("REPLICA_JOIN_SECONDS", "0.5")
            with (
                connected(commands) as client,
                pytest.raises(replica.ReplicaLostError, match=problem),
            ):
                migrating.trained(client, lose_host, tmp_path / "run")
        commands.worker("c", "--devices", 1)
        with connected(commands) as client:
            digest = migrating.trained(client, stop, tmp_path / "run")
    assert resumed[0] >= 20 and digest == migrating.undisturbed(2, resumed[-1])


def test_an_agent_restarts_its_workers_and_they_end_with_it(tmp_path):
    with Commands(tmp_path) as commands:
        server = commands.serve("--replicas", 2)
        agent = commands.worker("a", "--devices", 2, "--listen", listen := free_address())
        with connected(commands) as client:
            ip, port = listen.removeprefix("tcp://").split(":")
            socket.create_connection((ip, int(port) + 1)).close()
            os.kill(pid := client.devices[1].pid, signal.SIGKILL)
            eventually(lambda: client.devices[1].pid != pid, 60)
            assert client.pmap(replica.psum)(np.array([3, 4])).tolist() == [7, 7]
            assert str(client.status()) == "replica 0 on a is idle\nreplica 1 on a is idle"
            pids = [device.pid for device in client.devices]
        agent.kill()
        eventually(lambda: not any(map(is_running, pids)), 60)
        agents = [commands.worker(host, "--devices", 1) for host in "ab"]
        eventually(lambda: commands.log.read_text().count("offers 1 device") == 2, 60)
        agents[0].terminate()
        assert agents[0].wait(60) == 128 + signal.SIGTERM
        server.terminate()
        assert (server.wait(60), agents[1].wait(60)) == (0, 0)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["serve", "--replicas", "200"], "the hard limit is 256; raise it with `ulimit -n 440`"),
        (["serve", "--replicas", "5000"], "4,096 at most, got 5,000; the limit is fixed, so"),
        (["worker", "--devices", "0"], "devices must be an integer of at least 1"),
        (["worker", "--devices", "60000"], "worker processes at most, not 60000; raise"),
    ],
)
def test_a_cluster_past_a_limit_is_refused_at_the_start(tmp_path, arguments, problem):
    commands, where = Commands(tmp_path), "--listen" if "serve" in arguments else "--connect"
    command = [*REPLICA, *arguments, where, commands.address, "--keys", commands.keys]
    limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", *command]
    refused = subprocess.run(limited, capture_output=True, text=True, timeout=60)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert problem in refused.stderr
