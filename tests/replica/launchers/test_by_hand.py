"""`replica keys`, `serve`, `worker` and `connect`, on loopback."""

import logging
import os
import platform
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from by_hand import REPLICA, Commands
from clusters import eventually

import replica
from compiler.lir.target import TARGETS, native_target
from replica.cli import main
from replica.launchers.remote.offers import DISMISSED
from replica.protocol import codec
from replica.protocol.messages import DeviceRequest, Heartbeat, Hello, Read
from transport.messages import wire
from transport.messages.keys import Keys
from transport.messages.sockets import Dialer

OLDEST_TARGET = next(t.name for t in TARGETS if t.architecture == platform.machine())
ON_AN_OLD_CPU = """
import sys, llvmlite.binding, replica.cli
llvmlite.binding.get_host_cpu_features = dict
sys.exit(replica.cli.main())
"""
IN_THE_FOREGROUND = """
import signal, sys, replica.cli
signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
sys.exit(replica.cli.main())
"""
TOPOLOGY = """
hosts = ["b", "a"]
link = {latency = "50us", bandwidth = "1Gbit/s"}
rack = {hosts = 1}
"""
ABANDONING_CLIENT = """
import os, sys, numpy as np, replica
client = replica.connect(sys.argv[1], keys=sys.argv[2])
data = client.transfer_to_server(np.ones(16 << 20, np.float32))
client.transfer_to_infeed(np.int32(7), replica=1)
b = replica.Builder("waits")
run = client.execute_async(b.build(b.all_reduce(b.infeed(replica.Shape(np.int32)))))
while client.status().devices[1].waits_for != "collective":
    pass
if os.fork():  # the child outlives it, as a data loader's may
    print("running", flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its first worker starts before the coordinator."""
    with Commands(tmp_path_factory.mktemp("cluster")) as commands:
        commands.workers = [commands.worker("b", program=[sys.executable, "-c", ON_AN_OLD_CPU])]
        topology = commands.keys.with_name("racks.toml")
        topology.write_text(TOPOLOGY)
        commands.serve("--replicas", 2, "--topology", topology)
        commands.workers.append(commands.worker("a"))
        yield commands


def connected(cluster, timeout=120):
    return replica.connect(cluster.address, keys=cluster.keys, timeout=timeout)


def refusal(cluster):
    """Why a first `connect` is refused. On a busy machine, the reason may be slowness."""
    with pytest.raises(replica.DeadlineExceededError) as refusal:
        connected(cluster, timeout=0)
    return str(refusal.value)


def total(client):
    return client.pmap(replica.psum)(np.array([3, 4])).tolist()


def shared_bytes(pid):
    files = [path for path in Path(f"/proc/{pid}/fd").iterdir() if "memfd" in os.readlink(path)]
    return max(path.stat().st_blocks * 512 for path in files)


def test_workers_are_placed_by_the_topology(cluster):
    with connected(cluster) as client:
        assert [device.pid for device in client.devices] == [w.pid for w in cluster.workers]
        assert client.devices[0].host == "b"
    assert "has come; the cluster has 1 of its 2 workers" in cluster.log.read_text()


def test_clients_take_turns(cluster):
    with connected(cluster) as client:
        eventually(lambda: "in use by another client" in refusal(cluster), 60)
        assert total(client) == [7, 7]
    with connected(cluster) as client:
        assert total(client) == [7, 7]


def test_mixed_cpus_get_code_for_the_oldest(cluster):
    with connected(cluster) as client:
        assert client.target == OLDEST_TARGET


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["serve", "--replicas", "0"], "replicas must be an integer of at least 1"),
        (["serve", "--replicas", "1000000000"], "4,096 at most"),
        (["serve", "--replicas", "2", "--devices", "1"], "need 2 devices"),
        (["serve", "--replicas", "2", "--listen", "ADDRESS"], "already in use"),
        (["serve", "--replicas", "3", "--topology", "RACKS"], "the topology has 2"),
        (["worker", "--connect", "ADDRESS", "--listen", "0.0.0.0"], "must name one interface"),
        (["worker", "--connect", "ADDRESS", "--threads", "0"], "threads must be"),
    ],
)
def test_a_bad_option_is_one_line(cluster, arguments, problem):
    connected(cluster).close()
    meanings = {"ADDRESS": cluster.address, "RACKS": cluster.keys.with_name("racks.toml")}
    command = [*REPLICA, *(meanings.get(word, word) for word in arguments), "--keys", cluster.keys]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert problem in refused.stderr


def test_a_client_that_disappears_leaves_nothing_behind(cluster):
    command = [sys.executable, "-c", ABANDONING_CLIENT, cluster.address, cluster.keys]
    pid = cluster.workers[0].pid
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as squatter:
        assert squatter.stdout.readline() == b"running\n"
        assert shared_bytes(pid) >= 64 << 20
        squatter.kill()
        eventually(lambda: shared_bytes(pid) < 16 << 20, 60)
    with connected(cluster) as client:
        assert [device.activity for device in client.status().devices] == ["idle", "idle"]
        assert total(client) == [7, 7]


def test_other_keys_and_other_versions_are_refused_and_told_so(cluster, tmp_path, monkeypatch):
    connected(cluster).close()
    assert main(["keys", str(tmp_path)]) == 0
    with pytest.raises(replica.FailedPreconditionError, match="does not accept these keys"):
        replica.connect(cluster.address, keys=tmp_path)
    command = [*REPLICA, "worker", "--connect", cluster.address, "--keys", tmp_path]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert refused.returncode == 1
    assert refused.stderr.count("\n") == 1 and "does not accept these keys" in refused.stderr
    monkeypatch.setattr(wire, "VERSION", 99)
    monkeypatch.setattr(wire, "PREAMBLE", wire.MAGIC + bytes([99]))
    with pytest.raises(replica.FailedPreconditionError, match="protocol version"):
        connected(cluster)


def test_what_an_unknown_peer_sends_does_no_harm(cluster):
    with connected(cluster) as client:
        peer = Dialer(cluster.address, Keys.load(cluster.keys))
        cluster.callback(peer.close)
        peer.socket.send(b"nonsense")
        peer.send(wire.Packet({Hello.__name__: [1, 2]}))
        peer.send(codec.encode(DeviceRequest(1, 0, Read(((0, 8),)))))
        peer.send(codec.encode(Heartbeat()))
        assert codec.decode(peer.receive(60)) == DISMISSED
        assert total(client) == [7, 7]


def test_a_killed_worker_is_named_and_another_takes_its_place(cluster, caplog):
    with connected(cluster) as client, caplog.at_level(logging.WARNING):
        data = client.transfer_to_server(np.float32(1))
        cluster.workers[1].kill()
        eventually(lambda: "on a) is no longer connected" in caplog.text, 60)
        with pytest.raises(replica.ReplicaLostError, match="replica 1 was lost"):
            client.transfer(data)
        cluster.workers[1] = cluster.worker("c")
        assert total(client) == [7, 7]
        assert [device.host for device in client.devices] == ["b", "c"]
    with connected(cluster):
        eventually(lambda: "the topology does not list c" in caplog.text, 60)


def test_closing_a_client_while_its_program_runs_spares_the_workers(cluster):
    b = replica.Builder("waits")
    with connected(cluster) as client:
        devices = client.devices
        client.execute_async(b.build(b.infeed(replica.Shape(np.int32))))
        eventually(lambda: client.status().devices[1].waits_for == "infeed")
    with connected(cluster) as client:
        assert total(client) == [7, 7] and client.devices == devices


def test_a_clients_settings_reach_the_coordinator_and_leave_with_it(cluster, monkeypatch, caplog):
    b = replica.Builder("waits")
    waits = b.build(b.infeed(replica.Shape(np.int32)))
    with monkeypatch.context() as patch:
        patch.setenv("REPLICA_STALL_SECONDS", "0.25")
        with connected(cluster) as client:
            client.execute_async(waits)
            eventually(lambda: "replica 0 has been waiting for 0.25 s" in caplog.text)
    caplog.clear()
    with connected(cluster) as client, pytest.raises(replica.DeadlineExceededError):
        client.execute(waits, timeout=1)
    assert "has been waiting" not in caplog.text


def test_no_key_is_logged(cluster):
    connected(cluster).close()
    keys, log = Keys.load(cluster.keys), cluster.log.read_bytes()
    assert b"a client has connected" in log
    for key in (keys.listener_secret, keys.dialer_secret, keys.listener_public, keys.dialer_public):
        assert key not in log


def test_workers_outlive_a_crashed_coordinator_and_end_with_one_that_is_stopped(tmp_path):
    with Commands(tmp_path) as commands:
        assert "does not answer" in refusal(commands)
        server = commands.serve("--replicas", 1)
        eventually(lambda: "has 0 of its 1 workers" in refusal(commands), 60)
        worker = commands.worker("a")
        with connected(commands) as client:
            server.kill()
            with pytest.raises(replica.FailedPreconditionError, match="no longer connected"):
                client.transfer_from_outfeed()
        server = commands.serve("--replicas", 1)
        with connected(commands) as client:
            assert client.devices[0].pid == worker.pid
        server.send_signal(signal.SIGTERM)
        assert (server.wait(60), worker.wait(60)) == (0, 0)


def test_ctrl_c_ends_a_worker_that_the_client_is_waiting_on(tmp_path):
    with Commands(tmp_path) as commands, ThreadPoolExecutor() as threads:
        commands.serve("--replicas", 1)
        worker = commands.worker("a", program=[sys.executable, "-c", IN_THE_FOREGROUND])
        with connected(commands) as client:
            waiting = threads.submit(client.transfer_from_outfeed)
            eventually(waiting.running, 60)
            client.transfer_to_server(np.float32(1))  # by now the worker has both requests
            worker.send_signal(signal.SIGINT)
            assert worker.wait(60) == 130
            assert isinstance(waiting.exception(60), replica.ReplicaLostError)


@pytest.mark.skipif(native_target().name == OLDEST_TARGET, reason="no CPU is older than this one")
def test_a_replacement_too_old_for_one_clients_code_serves_the_next(tmp_path):
    with Commands(tmp_path) as commands:
        commands.serve("--replicas", 1)
        worker = commands.worker("a")
        with connected(commands) as client:
            double = client.pmap(lambda x: 2 * x)
            assert double(np.array([3])) == 6
            worker.kill()
            eventually(lambda: "was lost" in commands.log.read_text(), 60)
            commands.worker("b", program=[sys.executable, "-c", ON_AN_OLD_CPU])
            eventually(lambda: " on b\n" in commands.log.read_text(), 60)
            with pytest.raises(replica.ReplicaLostError, match=f"this {OLDEST_TARGET} machine"):
                double(np.array([3]))
        with connected(commands) as client:
            assert client.pmap(lambda x: 2 * x)(np.array([4])) == 8
