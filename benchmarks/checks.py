"""What the run-time checks cost: NumPy programs beside the same with their assertions taken out.

python benchmarks/checks.py
"""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import replica
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.rewrite import rewrite
from compiler.ops.custom_calls.record import ASSERTION, custom_call
from compiler.ops.structure import tuple_
from compiler.pipeline import compile_program
from compiler.runtime.loader import LoadedProgram
from replica import nn
from replica.frontend.tracer.tracing import trace

RANDOM = np.random.default_rng(0)
ROUNDS, ROUND_SECONDS = 101, 0.002


def floats(*shape: int) -> Any:
    return RANDOM.standard_normal(shape, np.float32)


def integers(limit: int, *shape: int) -> Any:
    return RANDOM.integers(limit, size=shape, dtype=np.int32)


def classifier(w1: Any, w2: Any, x: Any, labels: Any) -> Any:
    def loss(w1: Any, w2: Any) -> Any:
        return nn.cross_entropy(nn.relu(x @ w1) @ w2, labels).mean()

    return replica.grad(loss, (0, 1))(w1, w2)


def recommender(users: Any, items: Any, u: Any, i: Any, y: Any) -> Any:
    def loss(users: Any, items: Any) -> Any:
        return np.mean((np.sum(users[u] * items[i], 1) - y) ** 2)

    return replica.grad(loss, (0, 1))(users, items)


def particles(field: Any, position: Any) -> Any:
    cell = position.astype(np.int32)
    share, charge = position - np.floor(position), np.zeros_like(field)
    np.add.at(charge, cell, 1 - share)
    np.add.at(charge, cell + 1, share)
    return charge, field[cell] * (1 - share) + field[cell + 1] * share


def hidden_markov(transition: Any, emission: Any, symbols: Any) -> Any:
    def step(belief: Any, symbol: Any) -> Any:
        belief = (belief @ transition) * emission[symbol]
        return belief / belief.sum(), None

    return replica.scan(step, emission[0], symbols)[0]


def pointer_chase(following: Any) -> Any:
    return replica.scan(lambda at, _: (following[at], None), following[0], length=100_000)[0]


PROGRAMS: dict[str, tuple[Callable[..., Any], tuple[Any, ...]]] = {
    "classifier": (
        classifier,
        (floats(64, 128), floats(128, 10), floats(32, 64), integers(10, 32)),
    ),
    "recommender": (
        recommender,
        (floats(2000, 32), floats(2000, 32), *integers(2000, 2, 4096), floats(4096)),
    ),
    "particles": (particles, (floats(1024), integers(8000, 200_000).astype(np.float32) / 8)),
    "hidden_markov": (
        hidden_markov,
        (abs(floats(16, 16)), abs(floats(50, 16)), integers(50, 9999)),
    ),
    "linear_solves": (np.linalg.solve, (floats(200, 16, 16), floats(200, 16, 4))),
    "pointer_chase": (pointer_chase, (integers(1000, 1000),)),
    "bare_gather": (lambda table, i: table[i], (floats(4096), integers(4096, 200_000))),
}


def unchecked(computation: Computation) -> Computation:
    def dropped(x: Instruction) -> Instruction | None:
        return tuple_() if x.op is custom_call and x["custom_call_target"] == ASSERTION else None

    return rewrite(computation, dropped)


def seconds(program: LoadedProgram, arguments: tuple[Any, ...], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        program.call_unchecked(arguments)
    return (time.perf_counter() - start) / calls


def main() -> None:
    ratios = []
    for name, (function, arguments) in PROGRAMS.items():
        checked = trace(function, *arguments).computation
        pair = [LoadedProgram(compile_program(c)) for c in (checked, unchecked(checked))]
        assert len(pair[0].program.sites) > len(pair[1].program.sites), f"{name} has no checks"
        calls = math.ceil(ROUND_SECONDS / seconds(pair[1], arguments, 10))
        rounds = [[seconds(program, arguments, calls) for program in pair] for _ in range(ROUNDS)]
        ratios.append(statistics.median(a / b for a, b in rounds))
        plain = statistics.median(b for _, b in rounds)
        print(f"{name}: {plain * 1e6:.1f} us, and {ratios[-1] - 1:+.1%} with checks")
    print(f"geometric mean: {statistics.geometric_mean(ratios) - 1:+.1%}")


if __name__ == "__main__":
    main()
