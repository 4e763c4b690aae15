"""How the costs of a cluster grow with its size.

python benchmarks/scale.py [--replicas 128,512,2048] [--json]
python benchmarks/scale.py --real 256 [--hosts 16]

The first drives `replica serve` and a real client over encrypted loopback connections, one for each
worker and agent. Those are stand-ins that answer at once, 32 to a host. It counts the CPU time of
all the coordinator's threads, which include ZeroMQ's for handshakes and encryption, and that of the
busiest, which bounds the delay where each has a core.

The second has real workers in network namespaces train, lose a host and regain it. It needs root,
iproute2 and nftables.
"""

import argparse
import contextlib
import json
import logging
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import zmq

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import migrating
import namespaces
from by_hand import Commands
from clusters import built, eventually

import replica
from compiler.lir.target import native_target
from replica.api import core_of
from replica.protocol import codec, messages
from replica.protocol.messages import Activity, DeviceState, Message, Succeeded
from transport.messages import wire
from transport.messages.keys import Keys

PER_HOST = 32
MEMORY_BYTES = 1 << 38
IDLE_SECONDS = 2
PATIENT = {"REPLICA_HEARTBEAT_SECONDS": "120", "REPLICA_JOIN_SECONDS": "900"}


class StandIns(threading.Thread):
    """Agents and their workers, each with a connection of its own, all served by one thread."""

    def __init__(self, address: str, keys: Keys) -> None:
        super().__init__(daemon=True)
        self._address, self._keys = address, keys
        self._context, self._poller = zmq.Context(), zmq.Poller()
        self._context.max_sockets = 1 << 14
        self._peers: dict[zmq.Socket, int] = {}  # each one's host
        self._offers: dict[zmq.Socket, Message] = {}  # of the agents, which repeat them
        self._present: frozenset[int] = frozenset()
        self.hosts, self.is_over, self.received_bytes = self._present, False, 0

    def run(self) -> None:
        due = 0.0
        while not self.is_over:
            self._follow(self.hosts)
            if time.monotonic() >= due:
                due = time.monotonic() + 0.5
                for agent, offer in self._offers.items():
                    _send(agent, offer)
            for socket, _ in self._poller.poll(20):
                while socket in self._peers and socket.get(zmq.EVENTS) & zmq.POLLIN:
                    parts = socket.recv_multipart()
                    self.received_bytes += sum(map(len, parts))
                    self._serve(socket, codec.decode(wire.decode(parts)))
        self._context.destroy(linger=0)

    def _follow(self, hosts: frozenset[int]) -> None:
        for host in sorted(hosts - self._present):
            name, target = f"{host} at {time.monotonic()}", native_target().name
            offer = messages.Offer(name, f"node{host}", PER_HOST, target, MEMORY_BYTES)
            self._offers[self._connect(host, offer)] = offer
        if self._present - hosts:
            for socket in [socket for socket, host in self._peers.items() if host not in hosts]:
                self._disconnect(socket)
        self._present = hosts

    def _connect(self, host: int, greeting: Message) -> zmq.Socket:
        socket, keys = self._context.socket(zmq.DEALER), self._keys
        socket.curve_serverkey, socket.curve_publickey = keys.listener_public, keys.dialer_public
        socket.curve_secretkey = keys.dialer_secret
        socket.connect(self._address)
        self._poller.register(socket, zmq.POLLIN)
        self._peers[socket] = host
        _send(socket, greeting)
        return socket

    def _disconnect(self, socket: zmq.Socket) -> None:
        self._poller.unregister(socket)
        del self._peers[socket]
        self._offers.pop(socket, None)
        socket.close(linger=0)

    def _serve(self, socket: zmq.Socket, message: Message) -> None:
        match message:
            case messages.StartWorker(name):
                host = self._peers[socket]
                self._connect(host, messages.Hello(name, _worker_on(host)))
            case messages.Failure():
                self._disconnect(socket)
            case messages.ProbeWorker(request) | messages.StopRun(request):
                _send(socket, Succeeded(request, (Activity(DeviceState.IDLE),)))
            case messages.StartRun(request):
                _send(socket, Succeeded(request, (messages.RunTiming(1, 1),)))
            case _ if hasattr(message, "request"):
                _send(socket, Succeeded(message.request))


def _send(socket: zmq.Socket, message: Message) -> None:
    socket.send_multipart(wire.encode(codec.encode(message)))


def _worker_on(host: int) -> messages.WorkerInfo:
    """With an address that compresses as a real one does. Nothing dials it."""
    pid, port = map(int, np.random.default_rng().integers(32768, 61000, 2))
    sizes = 1, PER_HOST, MEMORY_BYTES, MEMORY_BYTES
    where = f"/proc/{pid}/fd/9#{pid * port:016x}", f"tcp://127.0.{host}.1:{port}"
    return messages.WorkerInfo(f"node{host}", pid, native_target().name, *sizes, *where)


def cpu_seconds(pid: int) -> Counter[str]:
    """That of each of a process's threads."""
    files = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return Counter({file.parent.name: int(file.read_text().split()[0]) / 1e9 for file in files})


def coordinator_costs(replicas: int) -> dict[str, float]:
    costs, everybody = {}, frozenset(range(replicas // PER_HOST))

    @contextlib.contextmanager
    def counting(label: str, times: float = 1) -> Iterator[None]:
        before = cpu_seconds(server.pid)
        yield
        spent = cpu_seconds(server.pid) - before
        costs[f"{label}, s"] = spent.total() / times
        costs[f"{label}, busiest thread's s"] = max(spent.values()) / times

    def hosts_in_use() -> int:
        return len({device.host for device in client.devices})

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        commands = stack.enter_context(Commands(folder, REPLICA_SPARE_SECONDS="0.1", **PATIENT))
        server = commands.serve("--replicas", replicas)
        eventually(lambda: "listening" in commands.log.read_text(), 60)
        (fleet := StandIns(commands.address, Keys.load(commands.keys))).start()
        stack.callback(fleet.join)
        stack.callback(setattr, fleet, "is_over", True)
        with counting("start"):
            fleet.hosts = everybody
            client = stack.enter_context(replica.connect(commands.address, keys=commands.keys))
        costs["start, kB sent to a worker"] = fleet.received_bytes / replicas / 1e3
        program = built(lambda b: b.all_reduce(b.replica_id()))
        client.compile(program)  # into the cache
        with counting("load a program"):
            loaded = client.compile(program)
        with counting("run it", times=3):
            for _ in range(3):
                client.execute(loaded)
        with counting("heartbeats for a second", times=IDLE_SECONDS):
            time.sleep(IDLE_SECONDS)
        with counting("recover from a lost host"):
            fleet.hosts = everybody - {1}
            eventually(lambda: hosts_in_use() < len(everybody), 120)
        with counting("spread out to a new host"):
            fleet.hosts = everybody
            eventually(lambda: core_of(client).cluster.device(None).spread(()), 120)
            assert hosts_in_use() == len(everybody)
    return costs


def print_growth(table: dict[int, dict[str, float]]) -> None:
    """The last column is the power of the replica count by which the last step has grown."""
    sizes = sorted(table)
    print(f"{'replicas':46}", *(f"{size:>9,}" for size in sizes), "   growth")
    for label in table[sizes[0]]:
        row = [table[size][label] for size in sizes]
        powers = np.diff(np.log(row)) / np.diff(np.log(sizes))
        print(f"{label:46}", *(f"{x:9.3f}" for x in row), *(f"   n^{x:.2f}" for x in powers[-1:]))


def proportional_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("\nPss:")[1].split()[0]) << 10


def with_real_workers(replicas: int, host_count: int) -> dict[str, float]:
    """Each stage ends when the replicas have done 11 steps in their places, and so have saved."""
    costs, each = {}, replicas // host_count

    @contextlib.contextmanager
    def stage(label: str, expected_hosts: int) -> Iterator[None]:
        began, before = time.monotonic(), cpu_seconds(server.pid)
        yield
        while len(set(line := training.stdout.readline().split())) != expected_hosts:
            assert line, commands.log.read_text()[-4000:]
        costs[f"{label}, s"] = time.monotonic() - began
        costs[f"{label}, coordinator's s"] = (cpu_seconds(server.pid) - before).total()

    with tempfile.TemporaryDirectory() as folder, namespaces.hosts(host_count) as hosts:
        where = {"REPLICA_ADDRESS": hosts[0].ip, "REPLICA_KEYS": f"{folder}/keys"}
        commands = Commands(folder, hosts[0].ip, **where, **PATIENT)
        server = commands.serve("--replicas", replicas, host=hosts[0])
        with stage("start and train", host_count):
            agents = [commands.worker(host, "--devices", each) for host in hosts]
            pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
            command = [*migrating.COMMAND, f"{folder}/run"]
            training = hosts[0].start(command, env=commands.environment, bufsize=1, **pipes)
        lists = (Path(f"/proc/{agent.pid}/task/{agent.pid}/children") for agent in agents)
        workers = [int(pid) for children in lists for pid in children.read_text().split()]
        costs["a worker's memory, MB"] = np.mean(list(map(proportional_bytes, workers))) / 1e6
        descriptors = (len(list(Path(f"/proc/{pid}/fd").iterdir())) for pid in workers)
        costs["a worker's descriptors, at most"] = max(descriptors)
        with stage("lose a host and train", host_count - 1):
            hosts[-1].end_processes()
        with stage("regain it and train", host_count):
            commands.worker(hosts[-1], "--devices", each)
        last_step, digest = training.communicate("\n", timeout=900)[0].split()[-2:]
    with replica.simulated_cluster(replica.Topology(devices_per_host=replicas, hosts=1)) as client:
        if digest != migrating.trained(client, lambda step, _: step == int(last_step)):
            raise SystemExit("the bits differ from those of an undisturbed, simulated run")
    return costs | {"steps, with an undisturbed run's bits": int(last_step) + 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--replicas", default="128,512,2048", help=f"multiples of {PER_HOST}, from 64"
    )
    parser.add_argument("--real", type=int, metavar="N", help="run so many real workers instead")
    parser.add_argument("--hosts", type=int, default=16, help="for the real workers")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    logging.getLogger("replica").setLevel(logging.ERROR)
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    if arguments.real:
        if arguments.hosts < 2 or arguments.real % arguments.hosts:
            parser.error("--real must be a multiple of --hosts, which must be at least 2")
        if reason := namespaces.why_not():
            raise SystemExit(reason)
        table = {arguments.real: with_real_workers(arguments.real, arguments.hosts)}
    else:
        table = {size: coordinator_costs(size) for size in map(int, arguments.replicas.split(","))}
    if arguments.json:
        print(json.dumps(table))
    else:
        print_growth(table)


if __name__ == "__main__":
    main()
