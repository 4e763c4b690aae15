"""A training step between two hosts on a limited link, beside its two parts and PyTorch DDP.

python benchmarks/overlap.py [--gbits 1] [--ratios 0.67 1 1.5] [--no-peer]

The hosts are network namespaces, so it needs root, iproute2 and nftables. Each has one replica and
half of the cores. For each ratio, the batch is sized so that compute takes about that many times as
long as communication. Compute is the step without its `psum`, and communication that `psum` alone.
"""

import argparse
import importlib.util
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import collectives
import numpy as np
import training
import training_peers
from training_peers import RATE, REPLICAS, Problem

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))

import namespaces
from by_hand import Commands

import replica

WIDTHS = (*[768] * 9, 10)
TRIAL_ROWS, STEPS, TURNS = 192, 3, 3
DDP_BUCKETS_MIB = None, 2  # its default, and about one layer


def problem_of(rows: int) -> Problem:
    return Problem(WIDTHS, rows, steps=1)


def compute_alone(params, batch, mask):
    value, grads = replica.value_and_grad(training.loss)(params, *batch, mask)
    return [p - RATE * g for p, g in zip(params, grads)], value


def repeater(client: replica.Client, step: Callable, rows: int) -> Callable:
    """A function from a number of steps to the weights after them. All stays on the workers."""

    def repeat(steps, params, x, y, mask):
        return replica.fori_loop(0, steps, lambda _, p: step(p, (x, y), mask)[0], params)

    problem = problem_of(rows)
    [x], [y] = problem.data()
    put = client.pmap(lambda *arrays: arrays, in_axes=(None, 0, 0, 0), keep=True)
    held = put(problem.params(), x, y, np.ones(y.shape, bool))
    run = client.pmap(repeat, keep=True)
    return lambda steps: run(np.full(REPLICAS, steps), *held)


def seconds_per_step(*trainers: Callable) -> list[float]:
    """The medians of several turns, less the time of a call that takes no step."""

    def seconds(train: Callable, steps: int) -> float:
        start = time.perf_counter()
        np.asarray(train(steps)[-1])
        return time.perf_counter() - start

    for train in trainers:
        seconds(train, 1)
    turns = [[seconds(t, STEPS) - seconds(t, 0) for t in trainers] for _ in range(TURNS)]
    return (np.median(turns, 0) / STEPS).tolist()


def on_client(client: replica.Client, ratios: list[float]) -> list[list[float]]:
    """For each ratio: the rows, and the seconds of communication, of compute and of a step."""
    summing = repeater(client, lambda params, *_: (replica.psum(params), None), 1)
    communication, trial = seconds_per_step(summing, repeater(client, compute_alone, TRIAL_ROWS))
    table = []
    for ratio in ratios:
        rows = 24 * max(1, round(TRIAL_ROWS * ratio * communication / trial / 24))
        computing, train = (repeater(client, step, rows) for step in (compute_alone, training.step))
        table.append([rows, communication, *seconds_per_step(computing, train)])
    training.check("replica", problem_of(rows), [np.asarray(p)[1] for p in train(1)])
    return table


def with_replica(hosts: list[namespaces.Host], ratios: list[float]) -> list[list[float]]:
    with tempfile.TemporaryDirectory() as folder, Commands(folder, hosts[0].ip) as commands:
        commands.serve("--replicas", len(hosts), host=hosts[0])
        for host in hosts:
            commands.worker(host)
        client = [__file__, "--client", commands.address, commands.keys, "--ratios", *ratios]
        try:
            return json.loads(hosts[0].run([sys.executable, *client], timeout=600))
        finally:
            for host in hosts:
                host.end_processes()


def as_ddp_rank(all_rows: list[int]) -> list[list[float]]:
    """For each number of rows, the seconds of a step with each size of bucket."""
    table = []
    for problem in map(problem_of, all_rows):
        trainers = [training_peers.with_ddp(problem, mib)[0] for mib in DDP_BUCKETS_MIB]
        for train in trainers:
            train(2)  # it chooses its buckets after the first step
        table.append(seconds_per_step(*trainers))
    training.check("DDP", problem, trainers[-1](1))
    return table


def with_ddp(hosts: list[namespaces.Host], all_rows: list[int]) -> list[list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        rank = [sys.executable, __file__, "--ddp", *map(str, all_rows)]
        shared = f"RENDEZVOUS=file://{folder}/store", f"GLOO_SOCKET_IFNAME={hosts[0].interface}"
        return collectives.first_output(
            [[*host.prefix, "env", *shared, f"RANK={n}", *rank] for n, host in enumerate(hosts)]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gbits", type=float, default=1.0, help="the link's rate, each way")
    parser.add_argument("--ratios", type=float, nargs="+", default=[0.67, 1, 1.5])
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--client", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--ddp", type=int, nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.client:
        with replica.connect(arguments.client[0], keys=arguments.client[1]) as client:
            return print(json.dumps(on_client(client, arguments.ratios)))
    if arguments.ddp:
        return print(json.dumps(as_ddp_rank(arguments.ddp)))
    if reason := namespaces.why_not():
        raise SystemExit(reason)
    with namespaces.hosts(REPLICAS, rate=f"{arguments.gbits}gbit") as hosts:
        for host, cores in zip(hosts, np.array_split(sorted(os.sched_getaffinity(0)), REPLICAS)):
            host.prefix += ["taskset", "--cpu-list", ",".join(map(str, cores))]
        table = with_replica(hosts, arguments.ratios)
        has_peer = not arguments.no_peer and importlib.util.find_spec("torch")
        peer = with_ddp(hosts, [row[0] for row in table]) if has_peer else [[]] * len(table)
    megabytes = sum(p.nbytes for p in problem_of(1).params()) / 1e6
    print(f"Milliseconds for an SGD step with {megabytes:.1f} MB of gradients")
    names = ["rows", "communication", "compute", "step", "/ the longer"]
    names += [f"DDP, {mib} MiB" if mib else "DDP" for mib in DDP_BUCKETS_MIB if has_peer]
    print(*(f"{name:>14}" for name in names))
    for (rows, *parts, step), ddp in zip(table, peer):
        cells = [rows, *(f"{s * 1e3:.1f}" for s in (*parts, step)), f"{step / max(parts):.2f}x"]
        print(*(f"{cell:>14}" for cell in [*cells, *(f"{s * 1e3:.1f}" for s in ddp)]))


if __name__ == "__main__":
    main()
