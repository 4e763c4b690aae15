"""What the front end costs: a cached `jit` call, and tracing a training step.

python benchmarks/frontend.py
"""

import timeit
from collections.abc import Callable
from typing import Any

import numpy as np

import replica
from replica.frontend.tracer.tracing import trace

X = np.ones(8, np.float32)
PARAMS = {"w": np.ones((8, 8), np.float32), "b": X}
CALLS: dict[str, tuple[Callable[..., Any], tuple[Any, ...]]] = {
    "one array": (lambda x: x + 1, (X,)),
    "two arrays": (lambda x, y: x * y, (X, X)),
    "an array and a Python number": (lambda x, rate: x * rate, (X, 0.5)),
    "a dict of parameters and an array": (lambda p, x: np.tanh(x @ p["w"] + p["b"]), (PARAMS, X)),
    "an array that it writes": (lambda x: x.fill(1), (X.copy(),)),
    "a closed-over dict of parameters": (lambda x: np.tanh(x @ PARAMS["w"] + PARAMS["b"]), (X,)),
    "ten arrays in and ten out": (lambda xs: [x + 1 for x in xs], ([X] * 10,)),
}


def microseconds(function: Callable[..., Any], arguments: tuple[Any, ...], calls: int) -> float:
    """The best of several rounds, after a first call that compiles."""
    function(*arguments)
    return min(timeit.repeat(lambda: function(*arguments), number=calls, repeat=7)) / calls * 1e6


def loss(layers: list[Any], x: Any, labels: Any) -> Any:
    for layer in layers:
        x = replica.nn.relu(x @ layer["w"] + layer["b"])
    return replica.nn.cross_entropy(x, labels).mean()


def main() -> None:
    for name, (function, arguments) in CALLS.items():
        cost = microseconds(replica.jit(function), arguments, 5000)
        print(f"cached jit call, {name}: {cost:.1f} us")
    step = replica.grad(loss), [PARAMS] * 10, np.ones((32, 8), np.float32), np.zeros(32, int)
    print(f"tracing the gradient of 10 layers: {microseconds(trace, step, 5) / 1000:.1f} ms")


if __name__ == "__main__":
    main()
