"""Times a cached call of `replica.jax.jit` and `pmap` beside JAX's own, on tiny arrays."""

import os
import timeit
from collections.abc import Callable
from typing import Any

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"

import jax
import numpy as np

import replica.jax


def increment(tree: Any) -> Any:
    return jax.tree.map(lambda x: x + 1, tree)


def microseconds(transform: Callable[..., Any], leaves: int) -> float:
    """Each call takes the results of the one before, as a training loop does."""
    function, state = transform(increment), [np.zeros((2, 8), np.float32)] * leaves

    def call() -> None:
        nonlocal state
        state = function(state)
        state[0].block_until_ready()

    return min(timeit.repeat(call, number=200, repeat=7)) / 200 * 1e6


def main() -> None:
    print(f"{'':6}{'arrays':>8}{'JAX µs':>10}{'replica µs':>12}")
    for name in ("jit", "pmap"):
        for leaves in (1, 10, 100):
            theirs, ours = (microseconds(getattr(m, name), leaves) for m in (jax, replica.jax))
            print(f"{name:6}{leaves:8}{theirs:10.0f}{ours:12.0f}")


if __name__ == "__main__":
    main()
