"""Layers and optimisers, against JAX, Flax and Optax."""

import flax.linen
import jax
import numpy as np
import optax
import pytest
from traced_cases import assert_same, sample

import replica
from replica import nn

X = np.concatenate([sample("f4", 3, 7), sample("f4", 1, 7, low=-200, high=200)])
LABELS = np.array([0, 6, 2, 2])
IMAGES = sample("f4", 2, 7, 9, 4)


def test_activations_and_losses_in_and_out_of_jit():
    names = ["relu", "leaky_relu", "elu", "sigmoid", "silu", "softplus", "softmax", "log_softmax"]

    def ours(x, labels):
        others = nn.gelu(x), nn.logsumexp(x, 0), nn.layer_norm(x), nn.one_hot(labels, 7)
        return [getattr(nn, name)(x) for name in names], others, nn.cross_entropy(x, labels)

    theirs = (
        [getattr(jax.nn, name)(X) for name in names],
        (
            jax.nn.gelu(X, False),
            jax.nn.logsumexp(X, 0),
            jax.nn.standardize(X),
            jax.nn.one_hot(LABELS, 7),
        ),
        optax.softmax_cross_entropy_with_integer_labels(X, LABELS),
    )
    assert_same(ours(X, LABELS), theirs)
    assert_same(replica.jit(ours)(X, LABELS), theirs)


@pytest.mark.parametrize(
    ("stride", "padding", "dilation", "groups"),
    [
        ((1, 1), "VALID", (1, 1), 1),
        ((2, 3), "SAME", (1, 1), 2),
        ((1, 2), [(2, 0), (1, 1)], (2, 1), 1),
    ],
)
def test_convolution(stride, padding, dilation, groups):
    kernel, layout = sample("f4", 3, 2, 4 // groups, 6), ("NHWC", "HWIO", "NHWC")
    expected = jax.lax.conv_general_dilated(
        IMAGES, kernel, stride, padding, None, dilation, layout, groups
    )
    assert_same(nn.conv(IMAGES, kernel, stride, padding, dilation, groups), expected)


def test_pooling():
    assert_same(nn.max_pool(IMAGES, 2), flax.linen.max_pool(IMAGES, (2, 2), (2, 2)))
    assert_same(nn.avg_pool(IMAGES[0], 3, 1), flax.linen.avg_pool(IMAGES[0], (3,), (1,)))
    same = flax.linen.avg_pool(IMAGES, (3, 2), (2, 2), "SAME", count_include_pad=False)
    assert_same(nn.avg_pool(IMAGES, (3, 2), 2, "same"), same)


def test_dropout_keeps_the_mean():
    kept = nn.dropout(replica.random.key(0), np.ones(10_000, "f4"), 0.75)
    assert set(kept) == {0, 4} and abs(kept.mean() - 1) < 0.06


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (nn.SGD(0.1), optax.sgd(0.1)),
        (nn.SGD(lambda n: 0.1 / (1 + n), 0.9), optax.sgd(lambda n: 0.1 / (1 + n), 0.9)),
        (nn.Adam(0.1), optax.adam(0.1)),
        (nn.Adam(0.1, weight_decay=0.5), optax.adamw(0.1, weight_decay=0.5)),
    ],
)
def test_optimisers_follow_optax(ours, theirs):
    def step(state, _):
        return ours.update(state[0], replica.tree_map(np.sin, state[0]), state[1]), None

    params = expected = {"w": sample("f4", 3, 2), "b": [sample("f4")]}
    state, plain = theirs.init(params), (params, ours.init(params))
    for _ in range(5):
        updates, state = theirs.update(jax.tree.map(np.sin, expected), state, expected)
        expected, plain = optax.apply_updates(expected, updates), step(plain, None)[0]
    assert_same(plain[0], expected)
    assert_same(replica.scan(step, (params, ours.init(params)), length=5)[0][0], expected)
