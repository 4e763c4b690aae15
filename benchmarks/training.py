"""`run_steps` beside JAX, Open MPI and PyTorch DDP; the cost of feeding; memory in a long run.

python benchmarks/training.py [SECTION ...] [--peers jax jax-scan mpi ddp] [--turns 3]
"""

import argparse
import functools
import importlib.util
import json
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numpy as np
import training_peers
from training_peers import (
    ADAM_RATE,
    BETAS,
    EPSILON,
    PROBLEMS,
    RATE,
    REPLICAS,
    Problem,
    backward,
    seconds_per_step,
)

import replica
from replica import nn

TURNS, SECONDS_PER_TURN = 11, 0.4
TRANSFORMER_ROWS, TRANSFORMER_STEPS, CHECKED_STEPS = 4, 6, 3
PEERS = {  # the name to show, and the module needed
    "jax": ("JAX, a call for each step", "jax"),
    "jax-scan": ("JAX, a scan for each epoch", "jax"),
    "mpi": ("Open MPI + NumPy", "mpi4py"),
    "ddp": ("PyTorch DDP, gloo", "torch"),
}
PEER_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_NUM_CPU_DEVICES": str(REPLICAS),
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "btl", "self,vader"]


def loss(params, x, y, mask):
    for w, b in zip(params[:-2:2], params[1:-2:2]):
        x = nn.relu(x @ w + b)
    return np.sum(mask * nn.cross_entropy(x @ params[-2] + params[-1], y)) / (REPLICAS * len(x))


def step(params, batch, mask):
    value, grads = replica.psum(replica.value_and_grad(loss)(params, *batch, mask))
    return [p - RATE * g for p, g in zip(params, grads)], value


def columns(problem: Problem) -> tuple[np.ndarray, ...]:
    return tuple(array.reshape(-1, *array.shape[3:]) for array in problem.data())


def streamed(client: replica.Client, problem: Problem, shuffle: int | None = None):
    rows, params = columns(problem), problem.params()

    def train(epochs):
        data = replica.Dataset(rows, client.replicas * problem.rows, epochs=epochs, shuffle=shuffle)
        return client.run_steps(step, params, data, progress=False)[0]

    return train


def batch_by_batch(client: replica.Client, problem: Problem):
    """From a list of batches, every byte of which passes through the client on each epoch."""
    batches = list(zip(*(np.split(column, problem.steps) for column in columns(problem))))
    return lambda epochs: client.run_steps(
        step, problem.params(), replica.Dataset(batches, epochs=epochs), progress=False
    )


@functools.cache
def reference(problem: Problem) -> list[np.ndarray]:
    """The weights after one epoch, from one process in float64."""
    params = [p.astype(np.float64) for p in problem.params()]
    grads = [np.empty_like(p) for p in params]
    for x, y in zip(*problem.data()):
        backward(params, x.reshape(y.size, -1).astype(np.float64), y.ravel(), grads, RATE / y.size)
        params = [p - g for p, g in zip(params, grads)]
    return params


def check(name: str, problem: Problem, params) -> None:
    """Against the distance that the weights have moved. A ReLU near zero may go either way."""
    for got, want, start in zip(params, reference(problem), problem.params(), strict=True):
        error = np.linalg.norm(got - want) / np.linalg.norm(want - start)
        if not error < 1e-2:
            sys.exit(f"{name} is wrong on {problem}: its weights are off by {error:.1e}")


def run_peer(peer: str, folder: str) -> None:
    command = [sys.executable, training_peers.__file__, peer, folder]
    if peer == "mpi":
        command = [*MPIRUN, "-n", str(REPLICAS), *command]
    environment = {**os.environ, **PEER_ENVIRONMENT, "RENDEZVOUS": f"file://{folder}/store"}
    ranks = [
        subprocess.Popen(command, env={**environment, "RANK": str(rank)})
        for rank in range(REPLICAS if peer.startswith("ddp") else 1)
    ]
    try:
        if any(rank.wait() for rank in ranks):
            sys.exit(f"{peer} failed")
    finally:
        for rank in ranks:
            rank.terminate()


def time_peer(peer: str) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        run_peer(peer, folder)
        results = [list(np.load(Path(folder, f"{n}.npz")).values()) for n in range(len(PROBLEMS))]
    for problem, (_, *params) in zip(PROBLEMS, results):
        check(peer, problem, params)
    return [float(seconds) for seconds, *_ in results]


def time_replica() -> list[float]:
    with replica.local_cluster(REPLICAS) as client:
        trainers = [streamed(client, problem) for problem in PROBLEMS]
        for problem, train in zip(PROBLEMS, trainers):
            check("replica", problem, train(1))
        return list(map(seconds_per_step, trainers, PROBLEMS))


def is_installed(peer: str) -> bool:
    has_launcher = peer != "mpi" or shutil.which("mpirun")
    return bool(importlib.util.find_spec(PEERS[peer][1]) and has_launcher)


def sgd(options: argparse.Namespace) -> None:
    """Each one's best of several turns, as a shared host has slow spells of many seconds."""
    print("Microseconds for an SGD step on two replicas, and how many times faster replica is")
    print(f"{'':28}", *(f"{problem!s:>32}" for problem in PROBLEMS))
    peers = list(filter(is_installed, options.peers))
    turns = [[time_replica(), *map(time_peer, peers)] for _ in range(options.turns)]
    ours, *theirs = np.min(turns, 0)
    print(f"{'replica, run_steps':28}", *(f"{seconds * 1e6:23,.1f}{'':9}" for seconds in ours))
    for peer, times in zip(peers, theirs):
        cells = (f"{s * 1e6:23,.1f} {s / own:7.2f}x" for s, own in zip(times, ours))
        print(f"{PEERS[peer][0]:28}", *cells)
    for peer in options.peers:
        if peer not in peers:
            print(f"{PEERS[peer][0]:28} is not installed")


def adam_step(state, tokens, axis_name=None):
    import jax
    import models

    count, params, *moments = state
    value, grads = jax.value_and_grad(models.gpt_loss)(params, tokens)
    if axis_name:
        grads = jax.lax.pmean(grads, axis_name)
    first, second = (
        jax.tree.map(lambda m, g, beta=beta, n=n: beta * m + (1 - beta) * g**n, moment, grads)
        for n, (beta, moment) in enumerate(zip(BETAS, moments), 1)
    )
    scales = [1 / (1 - beta ** (count + 1)) for beta in BETAS]

    def update(p, m, v):
        return p - ADAM_RATE * scales[0] * m / ((scales[1] * v) ** 0.5 + EPSILON)

    return (count + 1, jax.tree.map(update, params, first, second), first, second), value


def adam_state(params):
    import jax

    return np.float32(0), params, *[jax.tree.map(np.zeros_like, params)] * 2


def transformer_on_replica(params, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """When each step ended, from the run's timeline, and the losses by step and replica."""
    import replica.jax

    _, replicas, rows, width = tokens.shape
    step = replica.jax.step(lambda state, batch, mask: adam_step(state, batch, "replica"))
    data = replica.Dataset(tokens.reshape(-1, width), replicas * rows)
    traced = replica.CompileOptions(trace=True)
    with (
        replica.local_cluster(replicas) as client,
        tempfile.NamedTemporaryFile() as file,
    ):
        _, losses = client.run_steps(step, adam_state(params), data, progress=False, options=traced)
        client.write_timeline(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    ends = sorted(event["ts"] for event in events if event["name"] == "outfeed")
    return np.array(ends[::replicas]) / 1e6, np.asarray(losses)


def transformer_on_ddp(params, tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "problem").write_bytes(pickle.dumps((params, tokens)))
        run_peer("ddp-transformer", folder)
        ranks = [dict(np.load(Path(folder, f"{rank}.npz"))) for rank in range(REPLICAS)]
    return ranks[0]["ends"], np.stack([rank["losses"] for rank in ranks], 1)


def check_transformer(name: str, params, tokens: np.ndarray, losses: np.ndarray) -> None:
    """Against XLA on whole batches. All steps have the same rows, so each loss shows the update."""
    import jax

    state, step = adam_state(params), jax.jit(adam_step)
    for got, batch in zip(losses[:CHECKED_STEPS].mean(1), tokens):
        state, want = step(state, batch.reshape(-1, batch.shape[-1]))
        if not abs(got - want) < 1e-3 * want:
            sys.exit(f"{name} is wrong on the transformer: a loss is {got}, and XLA's is {want}")


def transformer(options: argparse.Namespace) -> None:
    import models

    print(f"Adam on distilgpt2's shape, with {TRANSFORMER_ROWS} rows of 128 tokens for each core")
    _, (params, _) = models.gpt_train(np.float32)
    rows = np.random.default_rng(0).integers(50257, size=(REPLICAS, TRANSFORMER_ROWS, 129))
    tokens = np.stack([rows.astype(np.int32)] * TRANSFORMER_STEPS)
    contenders = [("replica, one replica", transformer_on_replica, tokens[:, :1])]
    contenders += [("replica, two replicas", transformer_on_replica, tokens)]
    if "ddp" in options.peers and importlib.util.find_spec("torch"):
        contenders += [(PEERS["ddp"][0], transformer_on_ddp, tokens)]
    rates = []
    for name, train, fed in contenders:
        ends, losses = train(params, fed)
        check_transformer(name, params, fed, losses)
        rates.append(fed.shape[1] * TRANSFORMER_ROWS / np.median(np.diff(ends)))
        print(f"{name:28}{rates[-1]:7.2f} rows/s {rates[-1] / rates[0]:6.2f}x", flush=True)


def resident(client: replica.Client, problem: Problem):
    """The same steps with no feeds: each replica already holds all its batches."""
    params = [np.stack([p] * REPLICAS) for p in problem.params()]
    x, y = (array.swapaxes(0, 1) for array in problem.data())
    masks = np.ones(y.shape, bool)

    @client.pmap
    def repeat(steps, params, x, y, mask):
        def once(carry):
            left, params, total = carry
            n = left % problem.steps
            params, value = step(params, (x[n], y[n]), mask[n])
            return left - 1, params, total + value

        return replica.while_loop(lambda carry: carry[0] > 0, once, (steps, params, np.float32(0)))

    return lambda epochs: repeat(np.full(REPLICAS, epochs * problem.steps), params, x, y, masks)


def in_turns(problem: Problem, *trainers) -> np.ndarray:
    """Each one's median seconds for a step. Short turns let a slow spell of the host hit all."""

    def seconds(train, epochs: int) -> float:
        return timeit.timeit(lambda: train(epochs), "gc.enable()", number=1)

    set_up = [min(seconds(train, 1) for _ in range(3)) for train in trainers]
    epoch = (seconds(trainers[0], 9) - set_up[0]) / 8
    epochs = max(8, round(SECONDS_PER_TURN / epoch))
    turns = [[seconds(train, 1 + epochs) for train in trainers] for _ in range(TURNS)]
    return (np.median(turns, 0) - set_up) / (epochs * problem.steps)


def feeding(options: argparse.Namespace) -> None:
    print("Microseconds for a step with no feeds, and what feeding adds")
    with replica.local_cluster(REPLICAS) as client:
        for problem in Problem((64, 512, 256, 10), 64, 64), Problem((784, 256, 10), 64, 64):
            fed = streamed(client, problem, shuffle=0), batch_by_batch(client, problem)
            unfed, arrays, batches = in_turns(problem, resident(client, problem), *fed)
            print(
                f"{problem!s:32} {unfed * 1e6:7,.0f}: {arrays / unfed - 1:+.1%} from shuffled "
                f"arrays, {batches / unfed - 1:+.1%} from a list of batches"
            )


def crowding(options: argparse.Namespace) -> None:
    print("Rows per second with eight replicas, as a share of those with two")
    with replica.local_cluster(REPLICAS) as few, replica.local_cluster(8) as many:
        for problem in PROBLEMS:  # an epoch has the same rows whatever the replica count
            two, eight = in_turns(problem, streamed(few, problem), streamed(many, problem))
            print(
                f"{problem!s:32} {two / eight:.0%}: {eight * 1e6:,.0f} us against {two * 1e6:,.0f} "
                f"for {REPLICAS * problem.rows} rows"
            )


def resident_mib(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") / 2**20


def memory(options: argparse.Namespace) -> None:
    print("Resident MiB over five million steps whose outputs go to a callback")
    problem = Problem((64, 16, 10), 8, 128)
    data = replica.Dataset(columns(problem), REPLICAS * problem.rows, epochs=None, shuffle=0)
    with replica.local_cluster(REPLICAS) as client:
        worker, start = client.devices[0].pid, time.perf_counter()

        def watch(number, losses):
            if (done := number + 1) % 1_000_000 == 0:
                sizes = f"client {resident_mib(os.getpid()):.1f}, worker {resident_mib(worker):.1f}"
                print(f"step {done:9,}: {sizes}, after {time.perf_counter() - start:.1f} s")
            return done == 5_000_000

        client.run_steps(step, problem.params(), data, callback=watch, progress=False)


def main() -> None:
    sections = {
        section.__name__: section for section in (sgd, transformer, feeding, crowding, memory)
    }
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--turns", type=int, default=3, help="of each contender in sgd")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no section is called {unknown.pop()}")
    for name in options.sections or sections:
        sections[name](options)
        print()


if __name__ == "__main__":
    main()
