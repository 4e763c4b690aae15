"""Predicted step times beside those of real workers on rate-limited and delayed links.

python benchmarks/simulation_accuracy.py [--json]

The hosts are network namespaces with one replica each, so it needs root, iproute2, nftables,
vde-switch and vde-wirefilter. Two all-reduces on an unshaped link calibrate `message_time` and
`encryption`, and two on each shaped link its `latency` and `bandwidth`. The nominal error is that
of the link's set rate and an echo's latency instead.
"""

import argparse
import contextlib
import json
import math
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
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
from replica.frontend.tracing import trace

RUNS, RUN_SECONDS, PREDICTED_TRIPS = 5, 0.2, 4
ECHO_PORT, ECHOES = 7007, 40


class Rig(NamedTuple):
    replicas: int
    mbits: int | None
    delay_ms: int
    cases: tuple[str, ...]


def checking(replicas: int, mbits: int | None, delay_ms: int, kibibytes: int, *cases: str) -> Rig:
    """Its first two cases calibrate. A size is in KiB, or else in rows."""
    return Rig(replicas, mbits, delay_ms, ("all-reduce 1", f"all-reduce {kibibytes}", *cases))


UNSHAPED = checking(2, None, 0, 2048)
RIGS = (
    checking(2, 100, 0, 384, "all-reduce 64", "all-reduce 1024", "all-gather 256", "sgd 64"),
    checking(2, 400, 0, 1536, "all-reduce 512", "permute 4096", "sgd 8192", "products 768"),
    checking(2, 50, 5, 384, "all-reduce 4", "all-reduce 256", "sgd 1024", "products 1024"),
    checking(4, 50, 0, 256, "all-reduce 16", "all-reduce 512", "all-gather 128", "all-to-all 512"),
    checking(4, 20, 10, 192, "all-reduce 2", "all-reduce 128", "permute 8"),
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


def step_seconds(client: replica.Client, case: str) -> float:
    function, state = program(case)
    traced = trace(function, np.int32(0), state, replicas=client.replicas)
    executable = client.compile(traced.computation)
    data = [client.transfer_to_server(leaf) for leaf in replica.tree_leaves(state)]

    def timed(trips: int) -> float:
        return (
            client.execute(executable, [np.int32(trips), *data]).profile.nanoseconds / 1e9 / trips
        )

    trips = max(PREDICTED_TRIPS, round(RUN_SECONDS / timed(3)))
    return statistics.median(timed(trips) for _ in range(RUNS))


def predicted(case: str, topology: replica.Topology) -> replica.Prediction:
    function, state = program(case)
    arguments = np.int32(PREDICTED_TRIPS), state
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


def measured(rig: Rig) -> tuple[replica.Topology, list[float]]:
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
        client = [*script, "--client", commands.address, commands.keys, hosts[1].ip, *rig.cases]
        latency, seconds = json.loads(hosts[0].run(client, timeout=600))
    bandwidth = f"{rig.mbits or 100_000}Mbit/s"
    return replica.Topology(hosts=rig.replicas, latency=latency, bandwidth=bandwidth), seconds


def fitted(topology: replica.Topology, fields: tuple[str, str], cases, seconds) -> dict[str, float]:
    """The time and the rate with which the model gives two cases their measured times.

    It is linear in the time and in the rate's inverse.
    """

    def costs(delay: float, byte_time: float) -> dict[str, float]:
        return dict(zip(fields, (max(0.0, float(delay)), float(1 / byte_time))))

    def model(unknowns: np.ndarray) -> np.ndarray:
        trial = replace(topology, **costs(*unknowns))
        return np.array([predicted(case, trial).seconds for case in cases]) / PREDICTED_TRIPS

    guess = np.array([getattr(topology, fields[0]), 1 / getattr(topology, fields[1])])
    base, steps = model(guess), np.diag([1e-3, guess[1]])
    slopes = np.transpose([model(guess + step) - base for step in steps])
    return costs(*guess + np.linalg.solve(slopes, seconds - base) @ steps)


def compared(rig: Rig, device: dict[str, float]) -> Iterator[dict]:
    nominal, times = measured(rig)
    nominal = replace(nominal, **device)
    link = fitted(nominal, ("latency", "bandwidth"), rig.cases[:2], times[:2])
    for case, seconds in zip(rig.cases[2:], times[2:]):
        prediction, unfitted = (predicted(case, t) for t in (replace(nominal, **link), nominal))
        yield {
            "case": case,
            "replicas": rig.replicas,
            "Mbit/s": rig.mbits,
            "delay ms": rig.delay_ms,
            "bound": prediction.bound,
            "measured ms": seconds * 1e3,
            "predicted ms": prediction.seconds / PREDICTED_TRIPS * 1e3,
            "error %": 100 * (prediction.seconds / PREDICTED_TRIPS / seconds - 1),
            "nominal error %": 100 * (unfitted.seconds / PREDICTED_TRIPS / seconds - 1),
        }


def summary(rows: list[dict]) -> Iterator[tuple[str, float]]:
    """The mean is of the factors by which predictions miss, so one lucky case cannot lower it."""
    for column in "error %", "nominal error %":
        errors = [row[column] for row in rows]
        misses = [abs(math.log1p(error / 100)) for error in errors]
        yield f"geometric-mean {column}", 100 * math.expm1(statistics.fmean(misses))
        yield f"worst {column}", max(errors, key=abs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--client", nargs="+", help=argparse.SUPPRESS)
    parser.add_argument("--echo", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.echo:
        echo(arguments.echo, serves=True)
    if arguments.client:
        address, keys, peer, *cases = arguments.client
        with replica.connect(address, keys=keys) as client:
            latency = echo(peer, serves=False)
            return print(json.dumps([latency, [step_seconds(client, case) for case in cases]]))
    if reason := namespaces.why_not():
        raise SystemExit(reason)
    topology, times = measured(UNSHAPED)
    costs = fitted(topology, ("message_time", "encryption"), UNSHAPED.cases, times)
    rows = [row for rig in RIGS for row in compared(rig, costs)]
    if arguments.json:
        return print(json.dumps({"calibration": costs, "cases": rows, **dict(summary(rows))}))
    for row in [rows[0].keys(), *(row.values() for row in rows)]:
        print(*(f"{cell:15.2f}" if isinstance(cell, float) else f"{cell:>15}" for cell in row))
    for name, value in (costs | dict(summary(rows))).items():
        print(f"{name}: {value:.3g}")


if __name__ == "__main__":
    main()
