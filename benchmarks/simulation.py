"""The simulator's speed and memory at size.

python benchmarks/simulation.py [--json]

Each simulation runs in a fresh process with an empty compile cache, start-up included.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

import replica
from replica.cli import demo as digits


def network(widths: tuple[int, ...], rows: int) -> tuple[list[np.ndarray], np.ndarray]:
    normal = np.random.default_rng(0).standard_normal
    weights = [normal((m, n), np.float32) / m**0.5 for m, n in itertools.pairwise(widths)]
    return weights, normal((rows, widths[0]), np.float32)


def sgd_step(weights, x):
    def loss(weights):
        hidden = x
        for w in weights:
            hidden = np.tanh(hidden @ w)
        return np.mean(hidden**2)

    grads = replica.pmean(replica.grad(loss)(weights))
    return [w - 0.01 * g for w, g in zip(weights, grads)]


def predict(hosts: int) -> None:
    racks = {"hosts_per_rack": 32, "oversubscription": 4}
    topology = replica.Topology(hosts=hosts, devices_per_host=1024 // hosts, **racks)
    arguments = network((784, 512, 256, 10), 128)
    print(replica.simulate(sgd_step, *arguments, topology=topology, replicas=1024), file=sys.stderr)


def plan(hosts: int, devices: int) -> None:
    """Over eight host counts, of which this is the largest."""

    def step(weights, x, mask):
        return sgd_step(weights, x), None

    racks = {"hosts_per_rack": 32, "oversubscription": 4}
    topology = replica.Topology(hosts=hosts, devices_per_host=devices, **racks)
    weights, x = network((784, 512, 256, 10), 1 << 15)
    data, counts = replica.Dataset(x, 4096, shuffle=0), [hosts >> power for power in range(8)]
    print(replica.plan(step, weights, data, topology=topology, hosts=counts), file=sys.stderr)


def train(hosts: int) -> None:
    training, test = digits.split()
    topology = replica.Topology(hosts=hosts, devices_per_host=256 // hosts)
    with replica.simulated_cluster(topology) as client:
        params, losses = digits.train(client, *training)
        accuracy = digits.accuracy(params, *test)
        summary = f"{len(losses)} steps, {client.now:.1f} virtual s, test accuracy {accuracy:.3f}"
    print(summary, file=sys.stderr)
    assert accuracy > 0.95


JOBS = {
    "predict 1,024 x 1": lambda: predict(1024),
    "predict 128 x 8": lambda: predict(128),
    "plan up to 128 x 8": lambda: plan(128, 8),
    "plan up to 256 x 8": lambda: plan(256, 8),
    "plan up to 512 x 8": lambda: plan(512, 8),
    "plan up to 128 x 32": lambda: plan(128, 32),
    "plan up to 4,096 x 1": lambda: plan(4096, 1),
    "train the demo on 32 x 8": lambda: train(32),
    "train the demo on 256 x 1": lambda: train(256),
}


def in_a_process(job: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:
        start, environment = time.perf_counter(), {**os.environ, "REPLICA_CACHE_DIR": cache}
        process = subprocess.Popen([sys.executable, __file__, "--job", job], env=environment)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{job} failed")
    seconds, busy = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return {"seconds": seconds, "CPU seconds": busy, "peak MB": usage.ru_maxrss * 1024 / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--job", choices=JOBS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.job:
        return JOBS[arguments.job]()
    results = {job: in_a_process(job) for job in JOBS}
    if arguments.json:
        return print(json.dumps(results))
    for name, figures in results.items():
        print(f"{name:32}", ", ".join(f"{value:.1f} {unit}" for unit, value in figures.items()))


if __name__ == "__main__":
    main()
