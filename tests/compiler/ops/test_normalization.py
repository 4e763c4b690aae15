"""The batch-norm opcodes, against their definition and JAX's gradient of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from routines import built, check, normal

from compiler.errors import InvalidArgumentError
from compiler.ops.normalization import batch_norm_grad, batch_norm_inference, batch_norm_training

OPTIONS = {"epsilon": 1e-3, "feature_index": 1}


def normalised(x, scale, offset):
    mean, variance = x.mean((0, 2), keepdims=True), x.var((0, 2), keepdims=True)
    return (x - mean) / jnp.sqrt(variance + 1e-3) * scale[:, None] + offset[:, None]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_all_three_agree_with_the_definition(dtype):
    x, gradient = normal(dtype, 7, 3, 9) + 2, normal(dtype, 7, 3, 9, seed=1)
    scale, offset = normal(dtype, 3), normal(dtype, 3, seed=1)
    wide = [a.astype(np.float32) for a in (x, scale, offset)]
    mean, variance = wide[0].mean((0, 2)), wide[0].var((0, 2))
    y, pullback = jax.vjp(normalised, *wide)

    def uses(x, scale, offset, mean, variance, gradient):
        return [
            batch_norm_training(x, scale, offset, **OPTIONS),
            batch_norm_inference(x, scale, offset, mean, variance, **OPTIONS),
            batch_norm_grad(x, scale, mean, variance, gradient, **OPTIONS),
        ]

    arguments = x, scale, offset, mean, variance, gradient
    expected = [(y, mean, variance), y, pullback(gradient.astype(np.float32))]
    check(built(uses, *arguments), arguments, expected, ulps=16 if dtype is np.float32 else 1)


def test_vectors_must_have_one_element_a_feature():
    with pytest.raises(InvalidArgumentError, match="for the 3 features"):
        built(lambda x, v: batch_norm_training(x, v, v, **OPTIONS), np.zeros((2, 3)), np.zeros(2))
