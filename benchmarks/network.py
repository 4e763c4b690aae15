"""All-reduce between two hosts on a limited link, beside gloo; and the most that CURVE carries.

python benchmarks/network.py [--gbits 1] [--json]

The hosts are network namespaces, so it needs root, iproute2 and nftables. Each has one replica.
"""

import argparse
import importlib.util
import json
import sys
import tempfile
import time
from pathlib import Path

import collectives
import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import namespaces
from by_hand import Commands
from clusters import eventually

import replica
from transport.messages.keys import Keys
from transport.messages.sockets import Dialer, Listener
from transport.messages.wire import Packet
from transport.net.flow_control import CHUNK_BYTES

SIZES = {"4 KiB": 4 << 10, "256 KiB": 256 << 10, "16 MiB": 16 << 20}
STREAM_BYTES = STALLED_BYTES = 256 << 20
STALL_SECONDS = 3.0


def with_replica(hosts: list[namespaces.Host]) -> tuple[list[float], float]:
    with tempfile.TemporaryDirectory() as folder, Commands(folder, hosts[0].ip) as commands:
        commands.serve("--replicas", len(hosts), host=hosts[0])
        for host in hosts:
            commands.worker(host)
        client = [sys.executable, __file__, "--client", commands.address, commands.keys]
        try:
            return json.loads(hosts[0].run(client, timeout=600))
        finally:
            for host in hosts:
                host.end_processes()


def private_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) << 10


def stalled_peer_bytes(client: replica.Client) -> int:
    """How much two workers grow while one is in a large all-reduce and the other stays away."""
    b = replica.Builder("late")
    x = b.broadcast(b.infeed(replica.Shape(np.float32)), (STALLED_BYTES // 4,))
    program, pids = client.compile(b.build(b.all_reduce(x))), [d.pid for d in client.devices]
    before = sum(map(private_bytes, pids))
    run = client.execute_async(program)
    client.transfer_to_infeed(np.float32(1), replica=0)
    eventually(lambda: client.status().devices[0].waits_for == "collective", seconds=60)
    time.sleep(STALL_SECONDS)
    grown = sum(map(private_bytes, pids)) - before
    run.cancel()
    client.reset_device()
    return grown


def curve_bytes_per_second() -> float:
    """One way over loopback, in the chunks that collectives use. Each end keeps a core busy."""
    keys, chunk, count = (
        Keys.generate(),
        Packet({}, [bytes(CHUNK_BYTES)]),
        STREAM_BYTES // CHUNK_BYTES,
    )
    listener = Listener("tcp://127.0.0.1:*", keys)
    dialer = Dialer(listener.address, keys)
    dialer.send(chunk)
    listener.receive()
    start = time.perf_counter()
    for _ in range(count):
        dialer.send(chunk)
    for _ in range(count):
        listener.receive()
    seconds = time.perf_counter() - start
    dialer.close()
    listener.close()
    return STREAM_BYTES / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gbits", type=float, default=1.0, help="the link's rate, each way")
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--client", nargs=2, help=argparse.SUPPRESS)
    arguments, sizes = parser.parse_args(), list(SIZES.values())
    if arguments.client:
        with replica.connect(arguments.client[0], keys=arguments.client[1]) as client:
            stalled_mib = stalled_peer_bytes(client) / (1 << 20)
            print(json.dumps([collectives.on_client(client, sizes), stalled_mib]))
        return
    if reason := namespaces.why_not():
        raise SystemExit(reason)
    # Each of two hosts must send, and receive, as many bytes as the array has.
    times = {"bound": [8 * nbytes / arguments.gbits / 1e3 for nbytes in sizes]}
    with namespaces.hosts(2, rate=f"{arguments.gbits}gbit") as hosts:
        times["replica"], stalled_mib = with_replica(hosts)
        if importlib.util.find_spec("torch"):
            times["gloo"] = collectives.gloo_times([(h.prefix, h.interface) for h in hosts], sizes)
    ceiling = curve_bytes_per_second() / 1e6
    if arguments.json:
        tables = {name: dict(zip(SIZES, each)) for name, each in times.items()}
        print(json.dumps({**tables, "stalled peer MiB": stalled_mib, "CURVE MB/s": ceiling}))
        return
    print(f"{'us':10}", *(f"{name:>10}" for name in times), "  bound / replica")
    for label, row in zip(SIZES, zip(*times.values())):
        print(f"{label:10}", *(f"{each:10.1f}" for each in row), f"{row[0] / row[1]:10.0%}")
    print(f"a peer that stalls a {STALLED_BYTES >> 20} MiB all-reduce costs {stalled_mib:.1f} MiB")
    print(f"CURVE carries {ceiling:.0f} MB/s on one connection")


if __name__ == "__main__":
    main()
