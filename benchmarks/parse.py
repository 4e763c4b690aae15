"""Times `parse_hlo` on JAX's text for ever longer programs, to show that it grows linearly."""

import os
import timeit

os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import jax.numpy as jnp
import numpy as np

import replica


def unrolled_network(layers: int) -> jax.stages.Lowered:
    def loss(w: jax.Array, x: jax.Array) -> jax.Array:
        for _ in range(layers):
            x = jnp.tanh(x @ w) - x.mean(axis=1, keepdims=True)
        return x.sum()

    return jax.jit(jax.grad(loss)).lower(np.ones((8, 8), np.float32), np.ones((4, 8), np.float32))


def report(what: str, text: str) -> None:
    count = sum(len(computation.instructions) for computation in replica.parse_hlo(text).walk())
    seconds = min(timeit.repeat(lambda: replica.parse_hlo(text), "gc.enable()", number=1, repeat=3))
    print(f"{what:16}{count:14,}{len(text) / 1e6:8.1f}{seconds * 1e3:10.0f}")


def main() -> None:
    print(f"{'':16}{'instructions':>14}{'MB':>8}{'ms':>10}")
    for layers in (200, 800, 1600):
        lowered = unrolled_network(layers)
        report("short", lowered.as_text("hlo"))
        report("with metadata", lowered.as_text("hlo", debug_info=True))
    table = np.random.default_rng(0).normal(size=(1000, 1000)).astype(np.float32)
    report("large constant", jax.jit(lambda x: x @ table).lower(table[0]).as_text("hlo"))


if __name__ == "__main__":
    main()
