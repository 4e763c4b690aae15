"""Kills and pauses real workers and hosts during training, and compares the bits with a calm run.

python tests/chaos.py --faults 100

Half of the faults strike a local cluster. The rest strike one that is started by hand on loopback,
whose hosts are also lost and come back. Each has its own run, in a process of its own.
"""

import argparse
import contextlib
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).with_name("support")))
sys.path.insert(0, str(Path(__file__).parents[1]))  # or tests/replica would be taken for `replica`

from by_hand import Commands

import replica
from replica import nn
from replica.data import digits

# So that a frozen worker is found, and a lost host given up, sooner than by default.
SECONDS = {"REPLICA_HEARTBEAT_SECONDS": "1.5", "REPLICA_SPARE_SECONDS": "0.1"}
STEPS_AFTER_THE_LAST_FAULT = 100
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
    shapes = {"w": (64, 640), "v": (640, 10)}  # large enough to be broadcast between hosts
    params = {name: rng.normal(0, 0.1, dims).astype(np.float32) for name, dims in shapes.items()}
    keys = np.stack([replica.random.key(r) for r in range(client.replicas)])
    label_sums = replica.PerReplica(np.zeros(client.replicas, np.int64))
    state = params, OPTIMIZER.init(params), replica.PerReplica(keys), label_sums
    data = replica.Dataset(digits(), 100, epochs=None, shuffle=1)
    return client.run_steps(step, state, data, callback=callback, keep_outputs=True, **options)


class Saboteur(threading.Thread):
    """Strikes at random moments: once the run has moved on, but also while it recovers."""

    def __init__(self, client, faults, seed):
        super().__init__(daemon=True)
        self._client, self._faults, self._random = client, faults, random.Random(seed)
        self._moved_on = threading.Event()
        self._last_step = None
        self.steps, self.done = [], Counter()

    def watch(self, step, outputs):
        self.steps.append(step)
        self._moved_on.set()
        if self._last_step is None and not self.is_alive():
            self._last_step = step + STEPS_AFTER_THE_LAST_FAULT
        return step == self._last_step

    def repertoire(self):
        return [*[self.kill, self.pause, self.kill, self.kill_while_paused] * 3, self.freeze]

    def after_progress(self):
        pass

    def run(self):
        while (number := self.done.total()) < self._faults:
            if number % 3 == 0:
                self._moved_on.clear()
                self._moved_on.wait()
                self.after_progress()
            time.sleep(self._random.uniform(0, 0.05))
            faults = self.repertoire()
            with contextlib.suppress(ProcessLookupError, replica.ReplicaLostError):  # it had gone
                (fault := faults[number % len(faults)])()
                self.done[fault.__name__.replace("_", " ")] += 1

    @contextlib.contextmanager
    def _victim(self):
        """Through a descriptor, which cannot come to mean another process."""
        worker = os.pidfd_open(self._random.choice(self._client.devices).pid)
        try:
            yield lambda number: signal.pidfd_send_signal(worker, number)
        finally:
            os.close(worker)

    def kill(self):
        with self._victim() as send:
            send(self._random.choice([signal.SIGKILL, signal.SIGTERM]))

    def pause(self, then=signal.SIGCONT):
        with self._victim() as send:
            send(signal.SIGSTOP)
            time.sleep(0.5 * self._random.random() ** 3)
            with contextlib.suppress(ProcessLookupError):  # it was too slow to obey a stop
                send(then)

    def kill_while_paused(self):
        self.pause(signal.SIGKILL)

    def freeze(self):
        with self._victim() as send:
            send(signal.SIGSTOP)


class HostSaboteur(Saboteur):
    """Also takes hosts away, down to the last, and brings them back."""

    def __init__(self, client, faults, seed, hosts):
        super().__init__(client, faults, seed)
        self._hosts = hosts

    def repertoire(self):
        a, b, c, d, *_, freeze = super().repertoire()
        return [a, self.lose_host, b, c, d, self.lose_host, a, b, freeze, c, d, self.freeze_host, a]

    def lose_host(self):
        self._take_host(signal.SIGKILL)

    def freeze_host(self):
        self._take_host(signal.SIGSTOP)

    def _take_host(self, number):
        self._hosts.take(self._random.choice(sorted(self._hosts.present)), number)

    def after_progress(self):
        """A host comes back once the last has trained alone, and sometimes sooner."""
        absent, present = sorted(self._hosts.absent), self._hosts.present
        if absent and self._random.random() < (1 if len(present) == 1 else 0.5):
            self._hosts.bring(self._random.choice(absent))


class Hosts:
    """An agent with one device for each replica, each under a host name of its own."""

    def __init__(self, commands, count):
        self._commands = commands
        self.present, self.absent = {}, dict.fromkeys(f"host{number}" for number in range(count))
        for name in list(self.absent):
            self.bring(name)

    def take(self, name, number):
        self.absent[name] = agent = self.present.pop(name)
        agent.send_signal(number)
        if number == signal.SIGKILL:
            agent.wait()

    def bring(self, name):
        if (agent := self.absent.pop(name)) and agent.returncode is None:
            agent.send_signal(signal.SIGCONT)
        else:
            agent = self._commands.worker(name, "--devices", 1)
        self.present[name] = agent


class Tally(logging.Handler):
    """Counts the recoveries, and the moves to and from crowded hosts."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def emit(self, record):
        signs = {"going on from": "recoveries", "no spare": "moves", "spreading out": "spreads"}
        self.counts.update(kind for sign, kind in signs.items() if sign in record.getMessage())


def bits(tree):
    return [(leaf.dtype, leaf.shape, leaf.tobytes()) for leaf in replica.tree_leaves(tree)]


def disturb(options, folder):
    with contextlib.ExitStack() as stack:
        if options.cluster == "local":
            client = stack.enter_context(replica.local_cluster(options.replicas))
            saboteur = Saboteur(client, options.faults, options.seed)
        else:
            commands = stack.enter_context(Commands(folder))
            commands.serve("--replicas", options.replicas)
            hosts = Hosts(commands, options.replicas)
            client = stack.enter_context(replica.connect(commands.address, keys=commands.keys))
            saboteur = HostSaboteur(client, options.faults, options.seed, hosts)
        saboteur.start()
        saving = {"checkpoint": Path(folder, "run"), "checkpoint_every": 50, "max_failures": 20}
        return train(client, saboteur.watch, **saving), saboteur


def compare(options):
    os.environ.update(SECONDS)
    logging.getLogger("replica").addHandler(tally := Tally())
    logging.getLogger("replica").setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as folder:
        disturbed, saboteur = disturb(options, folder)
    steps = len(saboteur.steps)
    with replica.local_cluster(options.replicas) as client:
        calm = train(client, lambda step, outputs: step == steps - 1)

    done = ", ".join(f"{count} x {fault}" for fault, count in saboteur.done.items())
    outcomes = ", ".join(f"{count} {kind}" for kind, count in tally.counts.items())
    lines = [f"{options.cluster}: {steps:,} steps; {done}; {outcomes}"]
    checks = {
        f"all {options.faults} faults struck": saboteur.done.total() == options.faults,
        "the run recovered": tally.counts["recoveries"] > 0,
        "the callback saw each step once": saboteur.steps == list(range(steps)),
        "the state has the same bits": bits(disturbed[0]) == bits(calm[0]),
        "the outputs have the same bits": bits(disturbed[1]) == bits(calm[1]),
    }
    lines += (f"{'ok' if holds else 'FAILED'}: {claim}" for claim, holds in checks.items())
    print("\n".join(lines))
    return 0 if all(checks.values()) else 1


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--replicas", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cluster", choices=("local", "hosts"), help="strike only this kind")
    options = parser.parse_args()
    if options.cluster:
        return compare(options)
    shares = {"local": options.faults // 2, "hosts": options.faults - options.faults // 2}
    commands = ([*sys.argv, f"--cluster={kind}", f"--faults={n}"] for kind, n in shares.items())
    runs = [subprocess.Popen([sys.executable, *command]) for command in commands]
    return max(abs(run.wait()) for run in runs)


if __name__ == "__main__":
    sys.exit(main())
