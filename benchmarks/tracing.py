"""What `CompileOptions(trace=True)` costs real runs, by the caller's clock.

python benchmarks/tracing.py [--json]

The host's speed drifts by far more than the cost. So runs of a few milliseconds are made in
shuffled threes: one traced, and two from separate untraced executables. The cost is the median
ratio within a three, and the control, between the untraced two, shows what the method gives for
no difference at all. An executable's first runs are counted apart, as their events go to pages
that the system has yet to provide.
"""

import argparse
import json
import random
import statistics
import time
from collections.abc import Callable

import numpy as np
from simulation import network, sgd_step

import replica
from replica.frontend.tracer.tracing import trace

SECONDS_A_CASE, FIRST_RUNS = 4.0, 100
CHOICES = [replica.CompileOptions(trace=traced) for traced in (False, False, True)]


def repeated(step: Callable, trips: int) -> Callable:
    def loop(state):
        return replica.while_loop(
            lambda c: c[0] < trips, lambda c: (c[0] + 1, step(c[1])), (0, state)
        )

    return loop


def sgd(state):
    return sgd_step(*state), state[1]


# A step, its state, its trips in one call, and the calls in one timed run.
CASES = {
    "scalar loop": (lambda x: x * 0.5 + 1, np.float32(0), 200_000, 1),
    "all-reduce, 4 KiB": (replica.pmean, np.ones(1024, np.float32), 2000, 1),
    "SGD 8-16-4, 4 rows": (sgd, network((8, 16, 4), 4), 1000, 1),
    "SGD 64-128-10, 32 rows": (sgd, network((64, 128, 10), 32), 40, 1),
    "SGD 256-256-10, 64 rows": (sgd, network((256, 256, 10), 64), 5, 1),
    "SGD 64-128-10, a call a step": (sgd, network((64, 128, 10), 32), 1, 30),
}


def cost(client: replica.Client, step: Callable, state, trips: int, calls: int) -> dict[str, float]:
    computation = trace(repeated(step, trips), state, replicas=client.replicas).computation
    data = [client.transfer_to_server(leaf) for leaf in replica.tree_leaves(state)]
    programs = [client.compile(computation, options=options) for options in CHOICES]
    rounds, chance, end = [], random.Random(0), time.monotonic() + SECONDS_A_CASE
    while time.monotonic() < end:
        rounds.append(seconds := [0.0] * len(programs))
        for number in chance.sample(range(len(programs)), len(programs)):
            start = time.perf_counter()
            for _ in range(calls):
                client.execute(programs[number], data)
            seconds[number] = time.perf_counter() - start
    plain, control, traced = np.transpose(rounds)
    ratios = traced / plain
    return {
        "us a step": statistics.median(plain) / trips / calls * 1e6,
        "% more when traced": 100 * (statistics.median(ratios[len(ratios) // 2 :]) - 1),
        "% in the first runs": 100 * (statistics.median(ratios[:FIRST_RUNS]) - 1),
        "% in the control": 100 * (statistics.median(control / plain) - 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with replica.local_cluster(2) as client:
        results = {name: cost(client, *case) for name, case in CASES.items()}
    if arguments.json:
        return print(json.dumps(results))
    for name, figures in results.items():
        print(f"{name:32}", ", ".join(f"{value:.3g} {unit}" for unit, value in figures.items()))


if __name__ == "__main__":
    main()
