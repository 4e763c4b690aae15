"""Everyday JAX programs. Each entry makes a function and its arguments."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
import optax
from jax import lax
from jax.experimental.ode import odeint

PROGRAMS = {}


def normal(*dims, dtype=np.float32, seed=0):
    rng = np.random.default_rng([seed, *dims])
    values = rng.normal(size=dims)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.normal(size=dims)
    return values.astype(dtype)


def positive_definite(n, dtype=np.float32):
    a = normal(n, n, dtype=dtype)
    return (a @ a.conj().T / n + np.eye(n)).astype(dtype)


def program(*arguments, x64=False):
    def register(function):
        PROGRAMS[function.__name__] = function, arguments, x64
        return function

    return register


def gradient_of(layer, x, **options):
    """Initialising inside the program exercises the random numbers too."""
    variables = layer.init(jax.random.key(0), x, **options)

    def loss(params):
        y, state = layer.apply({**variables, "params": params}, x, mutable=True, **options)
        return jnp.sin(y).sum(), state

    return jax.value_and_grad(loss, has_aux=True)(variables["params"])


@program(normal(2, 9, 16))
def attention(x):
    mask = nn.make_causal_mask(x[..., 0])
    return gradient_of(nn.MultiHeadDotProductAttention(num_heads=2), x, mask=mask)[0]


@program(normal(3, 7, 5))
def lstm(x):
    return gradient_of(nn.RNN(nn.LSTMCell(9, recurrent_kernel_init=nn.initializers.normal())), x)


@program(normal(2, 9, 7, 4))
def mobile_block(x):
    layers = [
        nn.Conv(8, (3, 3), feature_group_count=4, strides=2),
        nn.GroupNorm(2),
        nn.hard_swish,
        nn.ConvTranspose(3, (3, 2), strides=(2, 3)),
        lambda y: nn.max_pool(y, (3, 3), (2, 2), "SAME") + nn.avg_pool(y, (2, 2), (2, 2), "SAME"),
    ]
    return gradient_of(nn.Sequential(layers), x)


@program(normal(33, 17, dtype=jnp.bfloat16), normal(17, 9, dtype=jnp.bfloat16))
def bfloat16_layer(x, w):
    return jax.nn.softmax(jnp.dot(x, w, preferred_element_type=jnp.float32)), jnp.tanh(x @ w)


@program(normal(9, 5), np.arange(9) % 5)
def adamw_update(logits, labels):
    optimiser = optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.1, 9))
    )
    grads = jax.grad(lambda z: optax.softmax_cross_entropy_with_integer_labels(z, labels).mean())
    return optimiser.update(grads(logits), optimiser.init(logits), logits)


@program(normal(12, 15, dtype=np.complex128), x64=True)
def spectral_derivative(u):
    k = jnp.fft.fftfreq(15)
    return jnp.fft.ifft2(1j * k * jnp.fft.fft2(u)), jnp.fft.irfft(jnp.fft.rfft(u.real) ** 2, 15)


@program(positive_definite(7, np.complex128), normal(7, 3, dtype=np.complex128), x64=True)
def complex_linear_algebra(a, b):
    values, vectors = jnp.linalg.eigh(a)
    root = (vectors * jnp.sqrt(values)) @ vectors.conj().T
    return root, jsp.linalg.cho_solve(jsp.linalg.cho_factor(a), b), jnp.linalg.lstsq(a, b)[0]


@program(normal(20, 2, dtype=np.float64), x64=True)
def gaussian_process(x):
    def log_likelihood(scale):
        k = jnp.exp(-jnp.square(x[:, None] - x).sum(-1) / scale) + 0.1 * jnp.eye(20)
        return jsp.stats.multivariate_normal.logpdf(jnp.sin(x[:, 0]), jnp.zeros(20), k)

    return jax.value_and_grad(log_likelihood)(0.7)


@program(np.array([1.0, 0.5]), x64=True)
def pendulum(start):
    def motion(y, _):
        return jnp.stack([y[1], -jnp.sin(y[0])])

    return odeint(motion, start, jnp.linspace(0, 3, 7))


@program(np.abs(normal(33)) + 0.1)
def special_functions(x):
    special = jsp.special
    return special.gammaln(x), special.digamma(x), special.erfinv(x / 5), special.gammainc(x, 1.5)


@program(np.uint32(7))
def sampling(seed):
    a, b, c, d = jax.random.split(jax.random.key(seed), 4)
    return (
        jax.random.gamma(a, 2.0, (9,)),
        jax.random.randint(b, (7,), -5, 1000),
        jax.random.choice(c, 33, (5,), replace=False),
        jax.random.categorical(d, jnp.arange(12.0).reshape(3, 4)),
    )


@program(np.arange(65) * 7919 % 23)
def integer_statistics(x):
    hashed = (x.astype(jnp.uint32) * np.uint32(2654435761)) >> 7
    counts = jnp.bincount(x, length=23)
    return (
        jnp.unique(x, size=9),
        counts,
        jnp.argsort(hashed),
        jnp.gcd(x, 12),
        lax.cummax(x - 9) // 4,
    )
