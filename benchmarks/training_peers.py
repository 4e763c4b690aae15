"""The problems of training.py, and how JAX, Open MPI with NumPy, and PyTorch DDP solve them.

training.py starts this file once for each peer, or once for each of its ranks.
"""

import itertools
import os
import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

REPLICAS, RATE = 2, 0.05
SECONDS_PER_TIMING, TIMINGS = 1.0, 3
ADAM_RATE, BETAS, EPSILON = 1e-4, (0.9, 0.999), 1e-8


@dataclass(frozen=True)
class Problem:
    """A network with ReLU between its layers, and a mean cross-entropy loss."""

    widths: tuple[int, ...]
    rows: int  # for each replica
    steps: int  # in an epoch

    def __str__(self) -> str:
        return f"{'-'.join(map(str, self.widths))}, {self.rows} rows each"

    def params(self) -> list[np.ndarray]:
        """Each layer's weights and then its bias."""
        rng, params = np.random.default_rng(0), []
        for inputs, outputs in itertools.pairwise(self.widths):
            params += [rng.normal(0, inputs**-0.5, (inputs, outputs)), np.zeros(outputs)]
        return [p.astype(np.float32) for p in params]

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Indexed by step, replica and row."""
        rng, dims = np.random.default_rng(1), (self.steps, REPLICAS, self.rows)
        x = rng.standard_normal((*dims, self.widths[0]), np.float32)
        return x, rng.integers(self.widths[-1], size=dims, dtype=np.int32)


PROBLEMS = [Problem((64, 128, 10), 32, 128), Problem((784, 512, 256, 10), 128, 16)]

Train = Callable[[int], list[np.ndarray]]  # from a number of epochs to the weights after them


def seconds_per_step(train: Train, problem: Problem, agreed: Callable[[int], int] = int) -> float:
    """The extra time of a longer run, so that no one pays for setting up or compiling."""

    def seconds(epochs: int) -> float:
        start = time.perf_counter()
        train(epochs)
        return time.perf_counter() - start

    short, epochs = min(seconds(1) for _ in range(TIMINGS)), 2
    while agreed(seconds(epochs) - short < SECONDS_PER_TIMING / 2):
        epochs *= 3
    return (min(seconds(epochs) for _ in range(TIMINGS)) - short) / ((epochs - 1) * problem.steps)


def backward(params, x, y, grads, scale) -> float:
    """Fills `grads` with those of `scale` times the summed loss, and returns that loss."""
    inputs = [x]
    for w, b in zip(params[:-2:2], params[1:-2:2]):
        hidden = inputs[-1] @ w
        hidden += b
        inputs.append(np.maximum(hidden, 0, out=hidden))
    logits = inputs[-1] @ params[-2] + params[-1]
    slope = np.exp(logits - logits.max(axis=1, keepdims=True))
    slope /= slope.sum(axis=1, keepdims=True)
    labelled = np.arange(len(y)), y
    loss = -np.log(slope[labelled]).sum() * scale
    slope[labelled] -= 1
    slope *= scale
    for layer in reversed(range(len(inputs))):
        np.matmul(inputs[layer].T, slope, out=grads[2 * layer])
        slope.sum(axis=0, out=grads[2 * layer + 1])
        if layer:
            slope = slope @ params[2 * layer].T
            slope *= inputs[layer] > 0
    return loss


def with_mpi(problem: Problem):
    """Weights and gradients each lie in one buffer: one all-reduce and one subtraction a step."""
    from mpi4py import MPI

    world, start = MPI.COMM_WORLD, problem.params()
    x, y = (array[:, world.rank].copy() for array in problem.data())
    edges = np.cumsum([p.size for p in start])
    weights, changes = np.zeros((2, edges[-1] + 1), np.float32)  # the loss rides in the last place
    params, grads = (
        [part.reshape(p.shape) for part, p in zip(np.split(flat, edges), start)]
        for flat in (weights, changes)
    )

    def train(epochs):
        weights[:-1] = np.concatenate([p.ravel() for p in start])
        for _, batch in itertools.product(range(epochs), zip(x, y)):
            changes[-1] = backward(params, *batch, grads, RATE / (REPLICAS * problem.rows))
            world.Allreduce(MPI.IN_PLACE, changes)
            np.subtract(weights, changes, out=weights)
        return [p.copy() for p in params]

    return train, world.rank, world.bcast


def with_jax(problem: Problem, whole_epochs: bool = False):
    """The data is on the devices beforehand, and the weights are donated."""
    import jax
    from jax.sharding import NamedSharding
    from jax.sharding import PartitionSpec as P

    mesh = jax.sharding.Mesh(jax.devices()[:REPLICAS], ("i",))

    def loss(params, x, y):
        for w, b in zip(params[:-2:2], params[1:-2:2]):
            x = jax.nn.relu(x @ w + b)
        scores = jax.nn.log_softmax(x @ params[-2] + params[-1])
        return -(scores * jax.nn.one_hot(y, scores.shape[1])).sum() / (REPLICAS * problem.rows)

    def step(params, batch):
        value, grads = jax.lax.psum(jax.value_and_grad(loss)(params, *batch), "i")
        return [p - RATE * g for p, g in zip(params, grads)], value

    def epoch(params, batches):
        return jax.lax.scan(step, params, batches)

    data = tuple(a.reshape(problem.steps, -1, *a.shape[3:]) for a in problem.data())
    body, rows, feed = (epoch, P(None, "i"), [data]) if whole_epochs else (step, P("i"), zip(*data))
    feed = [jax.device_put(batch, NamedSharding(mesh, rows)) for batch in feed]
    mapped = jax.shard_map(body, mesh=mesh, in_specs=(P(), rows), out_specs=P(), check_vma=False)
    run = jax.jit(mapped, donate_argnums=0)

    def train(epochs):
        params = jax.device_put(problem.params(), NamedSharding(mesh, P()))
        for _ in range(epochs):
            for batch in feed:
                # With several steps in flight, XLA's all-reduce can deadlock on two cores.
                params, value = run(params, batch)
                value.block_until_ready()
        return [np.asarray(p) for p in params]

    return train, 0, int


def join_gloo() -> int:
    import torch
    import torch.distributed as dist

    rank = int(os.environ["RANK"])
    if not dist.is_initialized():
        torch.set_num_threads(1)
        dist.init_process_group("gloo", os.environ["RENDEZVOUS"], rank=rank, world_size=REPLICAS)
    return rank


def with_ddp(problem: Problem, bucket_mib: int | None = None):
    import torch
    import torch.distributed as dist

    rank, layers = join_gloo(), []
    for widths in itertools.pairwise(problem.widths):
        layers += [torch.nn.Linear(*widths), torch.nn.ReLU(inplace=True)]
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(*layers[:-1]),
        bucket_cap_mb=bucket_mib,
        gradient_as_bucket_view=True,
        static_graph=True,
    )
    optimizer = torch.optim.SGD(model.parameters(), RATE, fused=True)
    x, y = (torch.from_numpy(array[:, rank].copy()) for array in problem.data())
    batches = list(zip(x, y.long()))

    def train(epochs):
        for parameter, start in zip(model.parameters(), problem.params()):
            parameter.data.copy_(torch.from_numpy(start.T))
        for _, (images, labels) in itertools.product(range(epochs), batches):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        return [parameter.detach().numpy().T.copy() for parameter in model.parameters()]

    def agreed(value):
        dist.broadcast(shared := torch.tensor(int(value)), 0)
        return int(shared)

    return train, rank, agreed


def transformer_with_ddp(folder: Path) -> None:
    """Adam on the weights and tokens that training.py has left in a folder."""
    import torch
    import torch_models
    from torch.utils import _pytree as pytree

    rank, (start, tokens) = join_gloo(), pickle.loads((folder / "problem").read_bytes())

    class Transformer(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            tensors = torch_models.as_linear(pytree.tree_map(torch.from_numpy, start))
            leaves, self.tree = pytree.tree_flatten(tensors)
            self.leaves = torch.nn.ParameterList(leaves)

        def forward(self, tokens):
            return torch_models.gpt_loss(pytree.tree_unflatten(self.leaves, self.tree), tokens)

    model = torch.nn.parallel.DistributedDataParallel(Transformer(), gradient_as_bucket_view=True)
    optimizer = torch.optim.Adam(model.parameters(), ADAM_RATE, BETAS, EPSILON, fused=True)
    losses, ends = [], []
    for batch in torch.from_numpy(tokens[:, rank]):
        optimizer.zero_grad()
        (loss := model(batch)).backward()
        optimizer.step()
        losses.append(loss.item())
        ends.append(time.perf_counter())
    np.savez(folder / f"{rank}.npz", ends=ends, losses=losses)


PEERS = {
    "jax": with_jax,
    "jax-scan": lambda problem: with_jax(problem, whole_epochs=True),
    "mpi": with_mpi,
    "ddp": with_ddp,
}


def main(peer: str, folder: str) -> None:
    if peer == "ddp-transformer":
        return transformer_with_ddp(Path(folder))
    for number, problem in enumerate(PROBLEMS):
        train, rank, agreed = PEERS[peer](problem)
        params, seconds = train(1), seconds_per_step(train, problem, agreed)
        if rank == 0:
            np.savez(Path(folder, f"{number}.npz"), seconds, *params)


if __name__ == "__main__":
    main(*sys.argv[1:])
