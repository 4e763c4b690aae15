"""Rehearses three ways to shard one JAX model, on 256 simulated devices and with real values.

python examples/sharding_layouts.py [TOPOLOGY.toml]

Only `main` knows of replica. Each layout's timeline is written to a file that Perfetto opens.
"""

import json
import sys
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import replica
import replica.jax

TOPOLOGY = replica.Topology(hosts=32, devices_per_host=8, hosts_per_rack=8, oversubscription=4)
BATCH, WIDTH, HIDDEN, STEPS = 2048, 128, 512, 3

# The mesh has a row for each host. A layout shards the batch, the hidden layer and the two weights.
EVERY = "hosts", "cores"
LAYOUTS = {
    "data-parallel": (P(EVERY), P(EVERY), P(), P()),
    "fsdp": (P(EVERY), P(EVERY), P(None, EVERY), P(EVERY)),
    "tensor-parallel": (P("hosts"), P("hosts", "cores"), P(None, "cores"), P("cores")),
}


def problem():
    normal, sizes = np.random.default_rng(0).standard_normal, [(WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    weights = [normal(dims, np.float32) / dims[0] ** 0.5 for dims in sizes]
    return normal((BATCH, WIDTH), np.float32), weights


def trainer(mesh, layout):
    """A step of an autoencoder, and its arguments in that layout."""
    batch, activations, *shardings = (NamedSharding(mesh, spec) for spec in layout)

    def loss(weights, x):
        hidden = jax.lax.with_sharding_constraint(jnp.tanh(x @ weights[0]), activations)
        return jnp.mean((hidden @ weights[1] - x) ** 2)

    def step(weights, x):
        value, grads = jax.value_and_grad(loss)(weights, x)
        return [w - g for w, g in zip(weights, grads)], value

    x, weights = problem()
    arguments = jax.device_put(weights, shardings), jax.device_put(x, batch)
    return jax.jit(step, out_shardings=(shardings, None)), *arguments


def collectives(timeline):
    """How many of each kind of collective the first replica took part in."""
    events = json.loads(timeline.read_text())["traceEvents"]
    events = [event for event in events if event.get("cat") == "collective"]
    return Counter(event["name"] for event in events if event["tid"] == events[0]["tid"])


def main(topology=TOPOLOGY):
    with replica.simulated_cluster(topology) as client:
        replica.jax.install(client)
        hosts = len({device.host for device in client.devices})
        mesh = Mesh(np.reshape(jax.devices(), (hosts, -1)), EVERY)
        for name, layout in LAYOUTS.items():
            step, weights, x = trainer(mesh, layout)
            weights, loss = step(weights, x)  # which also sends the arrays to their devices
            start = client.now
            for _ in range(STEPS - 1):
                weights, loss = step(weights, x)
            seconds = (client.now - start) / (STEPS - 1)
            client.write_timeline(timeline := Path(f"{name}.json"))
            counts = ", ".join(f"{n // STEPS} {kind}" for kind, n in collectives(timeline).items())
            print(f"{name:16} loss {float(loss):.5f}  {seconds * 1e3:7.2f} ms a step  {counts}")


if __name__ == "__main__":
    main(*sys.argv[1:])
