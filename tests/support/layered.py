"""A network with enough layers and weights that its gradients are reduced in buckets."""

import json

import numpy as np

import replica

LAYERS, WIDTH, ROWS = 4, 257, 64  # rows for each replica


def weights():
    normal = np.random.default_rng(0).normal
    return [
        tuple(normal(0, WIDTH**-0.5, dims).astype(np.float32) for dims in ((WIDTH, WIDTH), WIDTH))
        for _ in range(LAYERS)
    ]


def rows(*dims):
    return np.random.default_rng(1).standard_normal((*dims, WIDTH), np.float32)


def loss(params, x, tanh=np.tanh):
    for w, b in params:
        x = tanh(x @ w + b)
    return (x * x).mean()


def step(params, x, mask):
    value, grads = replica.pmean(replica.value_and_grad(loss)(params, x))
    return [(w - dw, b - db) for (w, b), (dw, db) in zip(params, grads)], value


def trained(client, steps=3, **options):
    """The bytes of the weights and of the losses."""
    data = replica.Dataset(rows(steps * client.replicas * ROWS), client.replicas * ROWS)
    params, losses = client.run_steps(step, weights(), data, progress=False, **options)
    return b"".join(np.asarray(x).tobytes() for x in (*sum(params, ()), losses))


def traced_spans(client, folder):
    """Trains, and returns replica 0's spans in the timeline: its own, and those of its buckets."""
    trained(client, options=replica.CompileOptions(trace=True))
    client.write_timeline(path := folder / "timeline.json")
    events = json.loads(path.read_text())["traceEvents"]
    tids = {e["args"]["name"]: e["tid"] for e in events if e["name"] == "thread_name"}
    return [
        [e for e in events if e["ph"] == "X" and e["tid"] == tids.get(name)]
        for name in ("replica 0", "replica 0, buckets")
    ]
