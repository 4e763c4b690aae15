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

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import namespaces
from by_hand import Commands

import replica
from transport.keys import Keys
from transport.links import CHUNK_BYTES
from transport.sockets import Dialer, Listener
from transport.wire import Message

SIZES = {"4 KiB": 4 << 10, "256 KiB": 256 << 10, "16 MiB": 16 << 20}
STREAM_BYTES = 256 << 20


def with_replica(hosts: list[namespaces.Host]) -> list[float]:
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


def curve_bytes_per_second() -> float:
    """One way over loopback, in the chunks that collectives use. Each end keeps a core busy."""
    keys, chunk, count = (
        Keys.generate(),
        Message({}, [bytes(CHUNK_BYTES)]),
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
            print(json.dumps(collectives.on_client(client, sizes)))
        return
    if reason := namespaces.why_not():
        raise SystemExit(reason)
    # Each of two hosts must send, and receive, as many bytes as the array has.
    times = {"bound": [8 * nbytes / arguments.gbits / 1e3 for nbytes in sizes]}
    with namespaces.hosts(2, rate=f"{arguments.gbits}gbit") as hosts:
        times["replica"] = with_replica(hosts)
        if importlib.util.find_spec("torch"):
            times["gloo"] = collectives.gloo_times([(h.prefix, h.interface) for h in hosts], sizes)
    ceiling = curve_bytes_per_second() / 1e6
    if arguments.json:
        tables = {name: dict(zip(SIZES, each)) for name, each in times.items()}
        print(json.dumps({**tables, "CURVE MB/s": ceiling}))
        return
    print(f"{'us':10}", *(f"{name:>10}" for name in times), "  bound / replica")
    for label, row in zip(SIZES, zip(*times.values())):
        print(f"{label:10}", *(f"{each:10.1f}" for each in row), f"{row[0] / row[1]:10.0%}")
    print(f"CURVE carries {ceiling:.0f} MB/s on one connection")


if __name__ == "__main__":
    main()
