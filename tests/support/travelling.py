"""A user's script, which must give the same bits on every kind of cluster.

python travelling.py [CHECKPOINT] connects, trains, and prints the digest. With a checkpoint, it
prints "paused" and its workers' pids at one step, and goes on when it has read a line.
"""

import functools
import hashlib
import sys
import tempfile

import numpy as np

import replica

COMMAND = [sys.executable, __file__]
PAUSE_STEP = 12


def samples():
    random = np.random.default_rng(0)
    return random.standard_normal((333, 200), np.float32), random.random(333, np.float32)


def loss(params, x, y, mask):
    return np.sum(mask * (np.tanh(x @ params["w"]) @ params["v"] - y) ** 2)


def step(params, batch, mask):
    value, grads = replica.psum(replica.value_and_grad(loss)(params, *batch, mask))
    return replica.tree_map(lambda p, g: p - 1e-4 * g, params, grads), value


def trained(client, checkpoint=None, pause=lambda: None):
    """A digest of the weights and of every loss. The gradient is large enough to be split."""
    random = np.random.default_rng(1)
    params = {
        "w": random.standard_normal((200, 160), np.float32) / 14,
        "v": random.standard_normal(160, np.float32) / 12,
    }
    params, losses = client.run_steps(
        step,
        params,
        replica.Dataset(samples(), batch_size=50, epochs=4, shuffle=0),
        callback=lambda number, _: pause() if number == PAUSE_STEP else None,
        keep_outputs=True,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint and 5,
    )
    assert losses.shape == (28, client.replicas) and 0 < losses[21, 0] < losses[0, 0] / 1.2
    return hashlib.sha256(b"".join(x.tobytes() for x in (*params.values(), losses))).hexdigest()


def doubles_shards(client):
    """Whether rows that the workers read for themselves all come back, in order."""
    import pyarrow.parquet

    x = np.arange(333)
    with tempfile.TemporaryDirectory() as folder:
        for number, part in enumerate(np.array_split(x, 3)):
            pyarrow.parquet.write_table(pyarrow.table({"x": part}), f"{folder}/{number}.parquet")
        data = replica.Dataset(folder, 50, shuffle=0)
        _, rows = client.run_steps(lambda n, b, _: (n, 2 * b["x"]), None, data, input_order=True)
    return np.array_equal(rows, 2 * x)


@functools.cache
def trained_on_one_host(replicas):
    with replica.local_cluster(replicas) as client:
        return trained(client)


def main(checkpoint=None):
    with replica.connect() as client:
        pids = [device.pid for device in client.devices]

        def pause():
            if checkpoint:
                print("paused", *pids, flush=True)
                sys.stdin.readline()

        print(*(device.host for device in client.devices), flush=True)
        print(trained(client, checkpoint, pause), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
