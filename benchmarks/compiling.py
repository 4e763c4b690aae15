"""Times parsing and compiling for ever longer programs, to show that both grow linearly."""

import os
import tempfile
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


def report(client: replica.Client, what: str, text: str) -> None:
    computation = replica.parse_hlo(text)
    count = sum(len(each.instructions) for each in computation.walk())
    parsing = min(timeit.repeat(lambda: replica.parse_hlo(text), "gc.enable()", number=1, repeat=3))
    compiling = timeit.timeit(lambda: client.compile(computation), "gc.enable()", number=1)
    print(f"{what:16}{count:14,}{len(text) / 1e6:8.1f}{parsing * 1e3:10.0f}{compiling * 1e3:12.0f}")


def main() -> None:
    print(f"{'':16}{'instructions':>14}{'MB':>8}{'parse ms':>10}{'compile ms':>12}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["REPLICA_CACHE_DIR"] = cache
        with replica.local_cluster(1) as client:
            client.compile(replica.parse_hlo(unrolled_network(1).as_text("hlo")))
            for layers in (100, 400, 1000):
                report(client, "network", unrolled_network(layers).as_text("hlo", debug_info=True))
            table = np.random.default_rng(0).normal(size=(1000, 1000)).astype(np.float32)
            text = jax.jit(lambda x: x @ table).lower(table[0]).as_text("hlo")
            report(client, "large constant", text)


if __name__ == "__main__":
    main()
