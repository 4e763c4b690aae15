"""What `jax_backend.py` measures besides whole scripts. Each case prints its figures as JSON."""

import gc
import json
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Figures = Iterator[tuple[str, float]]


def placements() -> dict[str, Any]:
    split = NamedSharding(Mesh(jax.devices(), ("i",)), PartitionSpec("i"))
    return {"one device": jax.devices()[0], "two devices": split}


def seconds_once(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def seconds_per_step(step: Callable[[Any], Any], state: list[jax.Array], number: int) -> float:
    """Each call takes the results of the one before, as a training loop does, and is waited for."""

    def call() -> None:
        nonlocal state
        state = step(state)
        state[0].block_until_ready()

    return min(timeit.repeat(call, number=number, repeat=7)) / number


def calls() -> Figures:
    increment = jax.jit(lambda arrays: [x + 1 for x in arrays])
    for name, placement in placements().items():
        for count, number in (1, 2000), (600, 30):
            state = jax.device_put([np.zeros((2, 8), np.float32)] * count, placement)
            yield f"{count} array(s) on {name}", 1e6 * seconds_per_step(increment, state, number)
    split = placements()["two devices"]
    add = jax.jit(lambda arrays, batch: [arrays[0] + batch[:, :8]], in_shardings=split)
    for kib in 1, 1024:
        state = [jax.device_put(np.zeros((2, 8), np.float32), split)]
        batch = np.zeros((2, 128 * kib), np.float32)
        seconds = seconds_per_step(lambda arrays, batch=batch: add(arrays, batch), state, 100)
        yield f"{kib:,} KiB from NumPy on two devices", 1e6 * seconds


def explore(x: jax.Array) -> list[jax.Array]:
    """A first look at a table, as in a notebook."""
    x = (x - x.mean(0)) / x.std(0)
    x = jnp.where(jnp.abs(x) > 3, 0, x)
    covariance = x.T @ x / len(x)
    _, vectors = jnp.linalg.eigh(covariance)
    scores = x @ vectors[:, -2:]
    distances = jnp.sqrt((scores**2).sum(1))
    weights = jax.nn.softmax(-distances)
    nearest = x[jnp.argsort(distances)[:5]]
    marked = jnp.concatenate([x, weights[:, None]], axis=1).at[0].set(0)
    return [nearest, marked.max(0), jnp.cumsum(weights), jnp.tanh(x).sum()]


def eager() -> Figures:
    yield "starting the backend, and one addition", 1e3 * seconds_once(lambda: jnp.add(1, 1))
    for rows in 10, 1000, 100_000:
        table = np.random.default_rng(0).normal(size=(rows, 32)).astype(np.float32)
        times = [seconds_once(lambda table=table: explore(jnp.asarray(table))) for _ in range(20)]
        yield f"{rows:,} rows, the first time", 1e3 * times[0]
        yield f"{rows:,} rows, again", 1e3 * min(times[1:])


def sharded() -> Figures:
    import optax

    def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        for w in weights:
            x = jnp.tanh(x @ w)
        return jnp.mean(x**2)

    def step(weights: list[jax.Array], moments: Any, x: jax.Array) -> Any:
        updates, moments = adam.update(jax.grad(loss)(weights, x), moments)
        return optax.apply_updates(weights, updates), moments

    columns = NamedSharding(Mesh(jax.devices(), ("i",)), PartitionSpec(None, "i"))
    draw = jax.jit(lambda key: jax.random.normal(key, (4096, 4096)) / 64, out_shardings=columns)
    adam, weights = optax.adam(1e-3), [draw(jax.random.key(n)) for n in range(8)]
    state, train = (weights, adam.init(weights)), jax.jit(step, donate_argnums=(0, 1))
    times = []
    for _ in range(4):
        start = time.perf_counter()
        state = jax.block_until_ready(train(*state, np.ones((16, 4096), np.float32)))
        times.append(time.perf_counter() - start)
    yield "a step, ms", 1e3 * min(times)
    yield "the caller's own memory at the end, MiB", psutil.Process().memory_full_info().uss / 2**20
    for number, worker in enumerate(psutil.Process().children()):
        yield f"resident in worker {number}, MiB", worker.memory_info().rss / 2**20


def cycles(count: str) -> Figures:
    """Every program differs from all before it, and one in twenty spans two devices."""
    here, split = (jax.device_put(np.ones(8, np.float32), to) for to in placements().values())
    for number in range(1, int(count) + 1):
        result = jax.jit(lambda x, n=number: x * n)(split if number % 20 == 1 else here)
        assert np.asarray(result)[0] == number
        if number % (int(count) // 5) == 0:
            gc.collect()
            tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
            yield f"after {number:,}", sum(each.memory_info().rss for each in tree) / 2**20


def donation() -> Figures:
    write = jax.jit(lambda arrays: [arrays[0].at[:, 7].add(1)], donate_argnums=0)
    for name, placement in placements().items():
        state = [jnp.zeros((2, 16384, 1024), device=placement)]
        yield f"a row of 128 MiB on {name}, µs", 1e6 * seconds_per_step(write, state, 20)


def weights() -> Figures:
    rng, x = np.random.default_rng(0), jnp.ones((1, 2500))
    layers = [jnp.asarray(rng.random((2500, 2500), np.float32)) for _ in range(4)]

    @jax.jit
    def predict(x: jax.Array) -> jax.Array:
        for w in layers:
            x = jnp.tanh(x @ w)
        return x

    yield "the first call with 100 MB of weights, ms", 1e3 * seconds_once(lambda: predict(x))
    yield "a later call, ms", 1e3 * min(seconds_once(lambda: predict(x)) for _ in range(10))


if __name__ == "__main__":
    case, *arguments = sys.argv[1:]
    print(json.dumps(dict(globals()[case](*arguments))))
