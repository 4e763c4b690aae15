"""Predicted step times beside those of real workers on rate-limited and delayed links.

python benchmarks/simulation_accuracy.py [--json]

The hosts are network namespaces with one replica each, so it needs root, iproute2, nftables,
vde-switch and vde-wirefilter. Each case is predicted twice: from a topology of the link's set rate,
an echo's latency and the default device; and after `replica.calibrate`, of the device on an
unshaped link and then of each shaped link. Its sizes are none of those that are checked.

A machine's speed drifts, so measuring and predicting take turns, and their medians are compared.
"""

import argparse
import contextlib
import json
import math
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shaping
from simulation import network, sgd_step

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import namespaces
from by_hand import Commands

import replica
from replica.frontend.tracer.tracing import trace

TURNS, RUN_SECONDS, TRIPS = 5, 0.15, 2
ECHO_PORT, ECHOES = 7007, 40


class Rig(NamedTuple):
    replicas: int
    mbits: int | None
    delay_ms: int
    cases: tuple[str, ...] = ()  # a size is in KiB, or else in rows


UNSHAPED = Rig(2, None, 0)
RIGS = (
    Rig(2, 100, 0, ("all-reduce 64", "all-reduce 1024", "all-gather 256", "sgd 64")),
    Rig(2, 400, 0, ("all-reduce 512", "permute 4096", "sgd 8192", "products 768")),
    Rig(2, 50, 5, ("all-reduce 4", "all-reduce 256", "sgd 1024", "products 1024")),
    Rig(4, 50, 0, ("all-reduce 16", "all-reduce 512", "all-gather 128", "all-to-all 512")),
    Rig(4, 20, 10, ("all-reduce 2", "all-reduce 128", "permute 8")),
)


def program(case: str):
    """A function of a number of trips and a state, and a state to start from."""
    kind, size = case.split()
    state = np.ones(int(size) << 8, np.float32)
    if kind == "sgd":
        state = network((256, 256, 10), int(size))
    elif kind == "products":
        state = network((int(size), int(size)), int(size))[0][0]

    def ring():
        return [(r, (r + 1) % replica.replica_count()) for r in range(replica.replica_count())]

    step = {
        "all-reduce": replica.pmean,
        "all-gather": lambda x: replica.all_gather(x).mean(axis=0),
        "all-to-all": lambda x: replica.all_to_all(x),
        "permute": lambda x: replica.ppermute(x, ring()),
        "sgd": lambda state: (sgd_step(*state), state[1]),
        "products": lambda x: np.tanh(x @ x @ x @ x + replica.pmean(x[0])),
    }[kind]

    def trips(count, state):
        return replica.while_loop(
            lambda c: c[0] > 0, lambda c: (c[0] - 1, step(c[1])), (count, state)
        )

    return trips, state


def timer(client: replica.Client, case: str) -> Callable[[], float]:
    """Gives a way to measure the seconds of one step."""
    function, state = program(case)
    traced = trace(function, np.int32(0), state, replicas=client.replicas)
    executable = client.compile(traced.computation)
    data = [client.transfer_to_server(leaf) for leaf in replica.tree_leaves(state)]

    def seconds(trips: int) -> float:
        return client.execute(executable, [np.int32(trips), *data]).profile.nanoseconds / 1e9

    first = min(seconds(1) for _ in range(3))  # includes the wait for the last replica to start
    trips = max(TRIPS, round(RUN_SECONDS / first))
    return lambda: (seconds(1 + trips) - first) / trips


def predicted(case: str, topology: replica.Topology) -> replica.Prediction:
    function, state = program(case)
    arguments = np.int32(TRIPS), state
    return replica.simulate(function, *arguments, topology=topology, replicas=topology.hosts)[0]


def echo(ip: str, serves: bool) -> float:
    """Half the median round trip of a datagram."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as line:
        if serves:
            line.bind((ip, ECHO_PORT))
            print(flush=True)
            while True:
                line.sendto(*line.recvfrom(64))
        line.settimeout(10)
        seconds = []
        for _ in range(ECHOES):
            start = time.perf_counter()
            line.sendto(b"?", (ip, ECHO_PORT))
            line.recv(64)
            seconds.append(time.perf_counter() - start)
        return statistics.median(seconds) / 2


@contextlib.contextmanager
def shaped(rig: Rig) -> Iterator[list[namespaces.Host]]:
    with namespaces.hosts(rig.replicas) as hosts, contextlib.ExitStack() as delays:
        if rig.delay_ms:  # a packet between two delayed hosts is delayed twice
            for host in hosts[:1] if len(hosts) == 2 else hosts:
                delays.enter_context(shaping.delayed(host, rig.delay_ms // (len(hosts) // 2)))
        if rig.mbits:
            for host in hosts:
                shaping.limit(host, rig.mbits)
        yield hosts


def on_shared_cores(topology: replica.Topology) -> replica.Topology:
    """Devices that outnumber this machine's cores each handle messages with a part of one."""
    share = min(1, len(os.sched_getaffinity(0)) / topology.devices)
    message_time, encryption = topology.message_time / share, topology.encryption * share
    return replace(topology, message_time=message_time, encryption=encryption)


def compared(client: replica.Client, rig: Rig, latency: float, device: dict) -> dict:
    """On the first host. The unshaped rig gives the `device` that the others are given."""
    bandwidth = f"{rig.mbits or 100_000}Mbit/s"
    stated = replica.Topology(hosts=rig.replicas, latency=latency, bandwidth=bandwidth)
    if not device:
        found = replica.calibrate(client, stated, "device")
        return {"message_time": found.message_time, "encryption": found.encryption}
    calibrated = replica.calibrate(client, on_shared_cores(replace(stated, **device)))
    rows = []
    for case in rig.cases:
        measure, topologies = timer(client, case), (on_shared_cores(stated), calibrated)
        turns = [(measure(), *(predicted(case, t) for t in topologies)) for _ in range(TURNS)]
        measured, *predictions = zip(*turns)
        seconds = statistics.median(measured)
        plain, fitted = (sorted(each, key=lambda p: p.seconds)[TURNS // 2] for each in predictions)
        rows.append(
            {
                "case": case,
                "replicas": rig.replicas,
                "Mbit/s": rig.mbits,
                "delay ms": rig.delay_ms,
                "bound": plain.bound,
                "measured ms": seconds * 1e3,
                "predicted ms": plain.seconds / TRIPS * 1e3,
                "error %": 100 * (plain.seconds / TRIPS / seconds - 1),
                "calibrated %": 100 * (fitted.seconds / TRIPS / seconds - 1),
            }
        )
    return {"cases": rows}


def on_hosts(rig: Rig, device: dict) -> dict:
    with (
        shaped(rig) as hosts,
        tempfile.TemporaryDirectory() as folder,
        Commands(folder, f"tcp://{hosts[0].ip}:7000") as commands,
    ):
        commands.serve("--replicas", len(hosts), host=hosts[0])
        for host in hosts:
            commands.worker(host)
        script = [sys.executable, __file__]
        hosts[1].start([*script, "--echo", hosts[1].ip], stdout=subprocess.PIPE).stdout.readline()
        job = json.dumps([commands.address, str(commands.keys), hosts[1].ip, rig, device])
        return json.loads(hosts[0].run([*script, "--client", job], timeout=600))


def summary(rows: list[dict]) -> Iterator[tuple[str, float]]:
    """The mean is of the factors by which predictions miss, so one lucky case cannot lower it."""
    for column in "error %", "calibrated %":
        errors = [row[column] for row in rows]
        misses = [abs(math.log1p(error / 100)) for error in errors]
        yield f"geometric-mean {column}", 100 * math.expm1(statistics.fmean(misses))
        yield f"worst {column}", max(errors, key=abs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--client", type=json.loads, help=argparse.SUPPRESS)
    parser.add_argument("--echo", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.echo:
        echo(arguments.echo, serves=True)
    if arguments.client:
        address, keys, peer, rig, device = arguments.client
        with replica.connect(address, keys=keys) as client:
            latency = echo(peer, serves=False)
            return print(json.dumps(compared(client, Rig(*rig), latency, device)))
    if reason := namespaces.why_not():
        raise SystemExit(reason)
    costs = on_hosts(UNSHAPED, {})
    rows = [row for rig in RIGS for row in on_hosts(rig, costs)["cases"]]
    if arguments.json:
        return print(json.dumps({"calibration": costs, "cases": rows, **dict(summary(rows))}))
    for row in [rows[0].keys(), *(row.values() for row in rows)]:
        print(*(f"{cell:15.2f}" if isinstance(cell, float) else f"{cell:>15}" for cell in row))
    for name, value in (costs | dict(summary(rows))).items():
        print(f"{name}: {value:.3g}")


if __name__ == "__main__":
    main()
