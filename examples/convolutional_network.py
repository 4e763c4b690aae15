"""A convolutional network on handwritten digits, with dropout that differs on each replica.

python examples/convolutional_network.py
"""

import numpy as np

import replica
from replica import nn, random
from replica.data import digits

SHAPES = {"first": (3, 3, 1, 16), "second": (3, 3, 16, 32), "dense": (2 * 2 * 32, 10)}
optimizer = nn.Adam(5e-3)


def initial_params():
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(0, np.sqrt(2 / np.prod(dims[:-1])), dims).astype(np.float32)
        for name, dims in SHAPES.items()
    }


def features(params, images):
    x = nn.max_pool(nn.relu(nn.conv(images, params["first"], padding="same")), 2)
    x = nn.max_pool(nn.relu(nn.conv(x, params["second"], padding="same")), 2)
    return x.reshape(len(x), -1)


def loss(params, key, images, labels, mask):
    logits = nn.dropout(key, features(params, images), 0.1) @ params["dense"]
    return np.sum(mask * nn.cross_entropy(logits, labels))


def step(state, batch, mask):
    params, moments, key = state
    key, dropping = random.split(key)
    sums = replica.value_and_grad(loss)(params, random.per_replica(dropping), *batch, mask)
    sums, rows = replica.psum((sums, np.sum(mask, dtype=np.float32)))
    value, grads = replica.tree_map(lambda total: total / rows, sums)
    return (*optimizer.update(params, grads, moments), key), value


@replica.jit
def accuracy(params, images, labels):
    return np.mean(np.argmax(features(params, images) @ params["dense"], axis=1) == labels)


def main():
    images, labels = digits()
    images = images.reshape(-1, 8, 8, 1)
    is_test = np.arange(len(labels)) % 5 == 0
    data = replica.Dataset((images[~is_test], labels[~is_test]), 64, epochs=15, shuffle=0)
    params = initial_params()
    with replica.local_cluster(2) as client:
        state = params, optimizer.init(params), random.key(0)
        (params, _, _), losses = client.run_steps(step, state, data)
    print(f"loss {losses[0, 0]:.3f} -> {losses[-1, 0]:.3f}")
    print(f"test accuracy {accuracy(params, images[is_test], labels[is_test]):.3f}")


if __name__ == "__main__":
    main()
