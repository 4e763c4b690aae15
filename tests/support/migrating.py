"""A user's script with per-replica state, which trains for as long as its hosts come and go.

python migrating.py CHECKPOINT connects, and prints its replicas' hosts whenever they have changed.
Once it can read a line, it stops, and prints its last step and a digest.
"""

import hashlib
import select
import sys

import numpy as np
import travelling

import replica

COMMAND = [sys.executable, __file__]


def step(state, batch, mask):
    params, key, noise = state
    key, drawing = replica.random.split(key)
    noise = 0.9 * noise + replica.random.normal(drawing, noise.shape)
    weights = (mask * (20 / replica.psum(np.sum(mask)))).astype(np.float32)
    params, value = travelling.step(params, (batch[0] + 0.01 * noise, batch[1]), weights)
    return (params, key, noise), value


def trained(client, callback, checkpoint=None):
    """A digest of the state and of every loss."""
    random = np.random.default_rng(1)
    shapes = {"w": (200, 400), "v": (400,)}  # large enough to be broadcast
    params = {name: random.standard_normal(dims, np.float32) / 20 for name, dims in shapes.items()}
    keys = np.stack([replica.random.key(r) for r in range(client.replicas)])
    noise = np.zeros((client.replicas, 200), np.float32)
    result = client.run_steps(
        step,
        (params, replica.PerReplica(keys), replica.PerReplica(noise)),
        replica.Dataset(travelling.samples(), max(50, client.replicas), epochs=None, shuffle=0),
        callback=callback,
        keep_outputs=True,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint and 10,
    )
    leaves = replica.tree_leaves(result)
    assert all(np.isfinite(leaf).all() for leaf in leaves)
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in leaves)).hexdigest()


def undisturbed(replicas, last_step):
    with replica.local_cluster(replicas) as client:
        return trained(client, lambda step, _: step == last_step)


class Watch:
    """A callback that tells `on_move` the hosts after a move, and stops when `is_over` says."""

    def __init__(self, client, on_move, is_over):
        self._client, self._on_move, self._is_over = client, on_move, is_over
        self._hosts, self._moved_at, self.step = None, 0, -1

    def __call__(self, step, _):
        assert step == self.step + 1
        self.step, hosts = step, [device.host for device in self._client.devices]
        if hosts != self._hosts:
            self._hosts, self._moved_at = hosts, step
        if step == self._moved_at + 11:  # so that they have trained there, and saved
            self._on_move(hosts)
        return self._is_over()


def main(checkpoint):
    with replica.connect() as client:
        watch = Watch(
            client,
            lambda hosts: print(*hosts, flush=True),
            lambda: bool(select.select([sys.stdin], [], [], 0)[0]),
        )
        digest = trained(client, watch, checkpoint)
        print(watch.step, digest)


if __name__ == "__main__":
    main(*sys.argv[1:])
