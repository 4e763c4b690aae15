"""Data-parallel training of a Flax model with Optax, written as for JAX but for one import.

python examples/flax_optax.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

from replica.jax import jit, pmap

REPLICAS, ROWS_EACH, CLASSES, STEPS = 2, 64, 3, 400


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x, *, training=False):
        x = nn.gelu(nn.LayerNorm()(nn.Dense(64)(x)))
        x = nn.Dropout(0.05, deterministic=not training)(x)
        return nn.Dense(CLASSES)(nn.gelu(nn.Dense(64)(x)))


def spirals(rng, *dims):
    """Points on three interleaved spiral arms, and the arm of each."""
    arm, radius = rng.integers(CLASSES, size=dims), rng.uniform(0.2, 2, dims)
    angle = 2 * np.pi * arm / CLASSES + 3 * radius + rng.normal(0, 0.2, dims)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=-1), arm


model = Classifier()
optimiser = optax.adamw(optax.cosine_decay_schedule(1e-2, STEPS))


def initial_state(key):
    params = model.init(key, jnp.zeros((1, 2)))["params"]
    return TrainState.create(apply_fn=model.apply, params=params, tx=optimiser)


def train_step(state, key, x, y):
    def loss(params):
        rngs = {"dropout": jax.random.fold_in(key, state.step)}
        logits = state.apply_fn({"params": params}, x, training=True, rngs=rngs)
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    value, grads = jax.lax.pmean(jax.value_and_grad(loss)(state.params), "batch")
    return state.apply_gradients(grads=grads), value


@jit
def accuracy(params, x, y):
    return jnp.mean(model.apply({"params": params}, x).argmax(-1) == y)


def main():
    rng = np.random.default_rng(0)
    state = pmap(initial_state, in_axes=None, axis_size=REPLICAS)(jax.random.key(0))
    dropout_keys = jax.random.split(jax.random.key(1), REPLICAS)
    step = pmap(train_step, "batch", donate_argnums=0)
    for number in range(1, STEPS + 1):
        # The state stays on the workers; only the batch travels.
        state, loss = step(state, dropout_keys, *spirals(rng, REPLICAS, ROWS_EACH))
        if number % 100 == 0:
            print(f"step {number}: loss {loss[0]:.4f}")
    params = jax.tree.map(lambda leaf: leaf[0], state.params)
    print(f"test accuracy {accuracy(params, *spirals(rng, 1000)):.3f}")


if __name__ == "__main__":
    main()
