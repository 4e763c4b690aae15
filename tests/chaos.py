"""Kills and pauses real workers during one training run, and compares the bits with a calm run.

python tests/chaos.py --faults 100
"""

import argparse
import contextlib
import logging
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # or tests/replica would be taken for `replica`

import replica
from replica import nn
from replica.data import digits

HEARTBEAT_SECONDS = 2  # so that a worker which is never woken is found sooner than by default
STEPS_AFTER_THE_LAST_FAULT = 500
OPTIMIZER = nn.Adam(1e-3)


def loss(params, key, images, labels, mask):
    hidden = nn.dropout(key, nn.relu(images @ params["w"]), 0.2)
    return np.sum(mask * nn.cross_entropy(hidden @ params["v"], labels))


def step(state, batch, mask):
    """Each replica has a key of its own, and counts its own labels."""
    params, moments, key, label_sum = state
    key, dropping = replica.random.split(key)
    value, grads = replica.value_and_grad(loss)(params, dropping, *batch, mask)
    params, moments = OPTIMIZER.update(params, replica.psum(grads), moments)
    label_sum = label_sum + np.sum(batch[1] * mask)
    return (params, moments, key, label_sum), (value, label_sum)


def train(client, callback, **options):
    rng = np.random.default_rng(0)
    shapes = {"w": (64, 256), "v": (256, 10)}
    params = {name: rng.normal(0, 0.1, dims).astype(np.float32) for name, dims in shapes.items()}
    keys = np.stack([replica.random.key(r) for r in range(client.replicas)])
    label_sums = replica.PerReplica(np.zeros(client.replicas, np.int64))
    state = params, OPTIMIZER.init(params), replica.PerReplica(keys), label_sums
    data = replica.Dataset(digits(), 100, epochs=None, shuffle=1)
    return client.run_steps(step, state, data, callback=callback, keep_outputs=True, **options)


class Saboteur(threading.Thread):
    """Strikes at random moments: mostly once the run has moved on, but also while it recovers."""

    def __init__(self, client, faults, seed):
        super().__init__(daemon=True)
        self._client, self._faults, self._random = client, faults, random.Random(seed)
        self._moved_on = threading.Event()
        self._last_step = None
        self.steps, self.done = [], Counter()

    def watch(self, step, outputs):
        self.steps.append(step)
        self._moved_on.set()
        if self._last_step is None and self.done.total() == self._faults:
            self._last_step = step + STEPS_AFTER_THE_LAST_FAULT
        return step == self._last_step

    def run(self):
        faults = [self.kill, self.pause, self.kill, self.kill_while_paused, self.kill, self.freeze]
        for number in range(self._faults):
            if number % 3 != 2:
                self._moved_on.clear()
                self._moved_on.wait()
            time.sleep(self._random.uniform(0, 0.1))
            fault = faults[number % len(faults)]
            while not self._strike(fault):
                time.sleep(0.05)
            self.done[fault.__name__.replace("_", " ")] += 1

    def _strike(self, fault):
        """Through a descriptor, which cannot come to mean another process."""
        try:
            worker = os.pidfd_open(self._random.choice(self._client.devices).pid)
        except (ProcessLookupError, replica.ReplicaLostError):
            return False
        try:
            fault(lambda number: signal.pidfd_send_signal(worker, number))
        except ProcessLookupError:
            return False
        finally:
            os.close(worker)
        return True

    def kill(self, send):
        send(self._random.choice([signal.SIGKILL, signal.SIGTERM]))

    def pause(self, send):
        send(signal.SIGSTOP)
        time.sleep(self._random.uniform(0.01, 0.5))
        with contextlib.suppress(ProcessLookupError):  # it was too slow to obey a stop
            send(signal.SIGCONT)

    def kill_while_paused(self, send):
        self.pause(lambda number: send(signal.SIGKILL if number == signal.SIGCONT else number))

    def freeze(self, send):
        send(signal.SIGSTOP)


class Recoveries(logging.Handler):
    count = 0

    def emit(self, record):
        self.count += record.name == "replica.training"


def bits(tree):
    return [(leaf.dtype, leaf.shape, leaf.tobytes()) for leaf in replica.tree_leaves(tree)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--replicas", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    os.environ["REPLICA_HEARTBEAT_SECONDS"] = str(HEARTBEAT_SECONDS)
    logging.getLogger("replica").addHandler(recoveries := Recoveries(logging.WARNING))

    with replica.local_cluster(options.replicas) as client, tempfile.TemporaryDirectory() as folder:
        saboteur = Saboteur(client, options.faults, options.seed)
        saboteur.start()
        disturbed = train(client, saboteur.watch, checkpoint=folder, checkpoint_every=200)
    steps = len(saboteur.steps)
    with replica.local_cluster(options.replicas) as client:
        calm = train(client, lambda step, outputs: step == steps - 1)

    done = ", ".join(f"{count} x {fault}" for fault, count in saboteur.done.items())
    print(f"{steps:,} steps on {options.replicas} replicas; {done}; {recoveries.count} recoveries")
    checks = {
        "the run recovered": recoveries.count > 0,
        "the callback saw each step once": saboteur.steps == list(range(steps)),
        "the state has the same bits": bits(disturbed[0]) == bits(calm[0]),
        "the outputs have the same bits": bits(disturbed[1]) == bits(calm[1]),
    }
    for claim, holds in checks.items():
        print(f"{'ok' if holds else 'FAILED'}: {claim}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
