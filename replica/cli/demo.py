"""`replica demo`: a network with one hidden layer, trained with Adam on handwritten digits."""

from __future__ import annotations

import time
from typing import Any, TypeAlias

import numpy as np

import replica
from compiler.hlo.types import Array
from replica.data import digits
from replica.frontend.nn import layers
from replica.frontend.tracer.storage import Tensor

Rows: TypeAlias = tuple[Array, Array]  # images and labels
Params: TypeAlias = dict[str, Array]
State: TypeAlias = tuple[Params, dict[str, Any]]  # with the optimiser's

HELD_BACK, HIDDEN, BATCH_SIZE, EPOCHS = 360, 128, 64, 40

_OPTIMIZER = layers.Adam(3e-3)


def run_demo(replicas: int) -> None:
    training, test = split()
    with replica.local_cluster(replicas) as client:
        print(
            f"{len(training[0]):,} UCI handwritten digits to learn from, {len(test[0])} held back"
        )
        print(f"{client.replicas} replica(s), in processes", *(d.pid for d in client.devices))
        start = time.perf_counter()
        params, losses = train(client, *training)
        seconds = time.perf_counter() - start
    print(f"{len(losses):,} steps in {seconds:.2f} s, compiling included")
    loss = f"loss {losses[0]:.3f} -> {losses[-1]:.3f}"
    print(f"{loss}, test accuracy {accuracy(params, *test):.3f}")


def split() -> tuple[Rows, Rows]:
    """The rows to learn from, and those held back."""
    images, labels = digits()
    order = np.random.RandomState(0).permutation(len(labels))
    training, test = order[HELD_BACK:], order[:HELD_BACK]
    return (images[training], labels[training]), (images[test], labels[test])


def logits(params: Params, images: Tensor) -> Tensor:
    hidden = np.tanh(images @ params["w1"] + params["b1"])
    scores: Tensor = hidden @ params["w2"] + params["b2"]
    return scores


def total_loss(params: Params, images: Tensor, labels: Tensor, mask: Tensor) -> Any:
    return np.sum(mask * layers.cross_entropy(logits(params, images), labels))


def step(state: State, batch: Rows, mask: Tensor) -> tuple[State, Tensor]:
    (params, moments), (images, labels) = state, batch
    sums = replica.value_and_grad(total_loss)(params, images, labels, mask)
    sums, rows = replica.psum((sums, np.sum(mask, dtype=np.float32)))
    loss, grads = replica.tree_map(lambda total: total / rows, sums)
    return _OPTIMIZER.update(params, grads, moments), loss


def train(
    client: replica.Client, images: Array, labels: Array, epochs: int = EPOCHS
) -> tuple[Params, Array]:
    """The weights, and the loss at each step."""
    random = np.random.RandomState(0)
    params = {
        "w1": random.normal(0, 64**-0.5, (64, HIDDEN)).astype(np.float32),
        "b1": np.zeros(HIDDEN, np.float32),
        "w2": random.normal(0, HIDDEN**-0.5, (HIDDEN, 10)).astype(np.float32),
        "b2": np.zeros(10, np.float32),
    }
    data = replica.Dataset((images, labels), BATCH_SIZE, epochs=epochs, shuffle=0)
    (params, _), losses = client.run_steps(step, (params, _OPTIMIZER.init(params)), data)
    return params, losses[:, 0]


def accuracy(params: Params, images: Array, labels: Array) -> float:
    return float(np.mean(np.argmax(logits(params, images), axis=1) == labels))
