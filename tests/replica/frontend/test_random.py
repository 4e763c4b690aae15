"""Random numbers: JAX's bits, the right distributions, and the same in and out of `jit`."""

import jax
import numpy as np
import pytest
import scipy.stats
from traced_cases import assert_same

import replica
from replica import random

KEY = random.key(2024)
N = 20_000


def test_keys_and_bits_are_those_of_jax():
    theirs = jax.random.PRNGKey(2024)
    assert_same(KEY, theirs)
    assert_same(random.split(KEY, 3), jax.random.split(theirs, 3))
    assert_same(random.fold_in(KEY, 9), jax.random.fold_in(theirs, 9))
    assert_same(random.bits(KEY, (3, 7)), jax.random.bits(theirs, (3, 7)))
    np.testing.assert_array_equal(random.uniform(KEY, 33), jax.random.uniform(theirs, (33,)))


def test_compiled_draws_are_those_of_plain_numpy():
    def draws(seed, p):
        first, second = random.split(random.fold_in(random.key(seed), seed))
        return [
            random.uniform(first, (2, 9), np.float16, -1, 3),
            random.normal(second),
            random.normal(first, 33, np.float64),
            random.exponential(first, 0),
            random.bernoulli(first, p),
            random.randint(first, 9, -5, seed),
            random.categorical(first, np.log(p)),
            random.permutation(first, p),
            random.choice(first, 4, 9, p=p),
        ]

    arguments = 12, np.float32([0.1, 0.2, 0.3, 0.4])
    assert_same(replica.jit(draws)(*arguments), draws(*arguments))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("draw", "name"),
    [
        (random.uniform, "uniform"),
        (random.normal, "norm"),
        (random.exponential, "expon"),
        (random.gumbel, "gumbel_r"),
    ],
)
def test_continuous_distributions(draw, name, dtype):
    values = draw(KEY, N, dtype)
    assert values.dtype == dtype and scipy.stats.kstest(values, name).pvalue > 0.001


P = np.array([0.5, 0.125, 0.375])


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (lambda: random.bernoulli(KEY, 0.25, N), [0.75, 0.25]),
        (lambda: random.randint(KEY, N, -2, 1) + 2, [1 / 3] * 3),
        (lambda: random.categorical(KEY, np.log(np.tile(P, (N, 1)))), P),
        (lambda: random.choice(KEY, 3, N, p=P), P),
        (lambda: random.choice(KEY, np.arange(4), N), [0.25] * 4),
        (lambda: [random.choice(k, 3, 2, False, P)[0] for k in random.split(KEY, 300)], P),
        (lambda: [random.permutation(k, 4)[0] for k in random.split(KEY, 300)], [0.25] * 4),
    ],
)
def test_discrete_distributions(values, expected):
    counts = np.bincount(values())
    assert scipy.stats.chisquare(counts, np.multiply(expected, counts.sum())).pvalue > 0.001


def test_uniform_never_reaches_its_limit_and_permutations_lose_nothing():
    assert random.uniform(KEY, N, np.float16, 1000, 1002).max() < 1002
    assert (
        sorted(random.permutation(KEY, 33))
        == sorted(random.choice(KEY, 33, 33, False))
        == [*range(33)]
    )


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: random.key(1.5), "one integer"),
        (lambda: random.normal(KEY, 3, int), "floating-point dtype"),
        (lambda: random.normal(KEY, 2.5), "normal: "),
        (lambda: random.randint(KEY, (), 3, 3), "low must be below high"),
        (lambda: random.choice(KEY, 3, 4, replace=False), "without replacement"),
        (lambda: random.bits(KEY, (2**20, 2**20)), r"at most 2\*\*32"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(replica.ReplicaError, match=words):
        call()
