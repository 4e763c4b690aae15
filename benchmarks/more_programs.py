"""Further benchmark programs: other types, layouts and algorithms than those of `programs.py`.

Each factory returns `(function, args)` with seeded arguments, as there.
"""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax
from numpy.random import default_rng


def _normal(rng, *shape, scale=1.0, dtype=np.float32):
    return (scale * rng.standard_normal(shape)).astype(dtype)


def _descend(loss):
    """One gradient step, which also returns the gradients."""

    def step(params, *batch):
        value, grads = jax.value_and_grad(loss)(params, *batch)
        return jax.tree.map(lambda p, g: p - 0.01 * g, params, grads), grads, value

    return step


def separable_conv():
    """A training step of two depthwise-separable blocks on 32x32 images, batch 16."""

    def loss(params, x):
        layout = ("NHWC", "HWIO", "NHWC")
        for depthwise, pointwise in params:
            groups = x.shape[-1]
            x = lax.conv_general_dilated(x, depthwise, (1, 1), "SAME", None, None, layout, groups)
            x = jax.nn.silu(jnp.tanh(x) @ pointwise)
        return jnp.mean(x**2)

    rng = default_rng(1)
    block = lambda m, n: (_normal(rng, 3, 3, 1, m, scale=0.3), _normal(rng, m, n, scale=m**-0.5))  # noqa: E731
    return _descend(loss), ([block(32, 64), block(64, 64)], _normal(rng, 16, 32, 32, 32))


def residual_conv():
    """A training step of strided NCHW convolutions with batch normalisation, batch 16."""

    def normalised(x):
        return (x - x.mean((0, 2, 3), keepdims=True)) * lax.rsqrt(x.var((0, 2, 3), keepdims=True))

    def loss(kernels, x):
        x = jnp.tanh(normalised(lax.conv(x, kernels[0], (1, 1), "SAME")))
        x = jnp.tanh(normalised(lax.conv(x, kernels[1], (2, 2), "SAME")))
        return jnp.mean((x + lax.conv(x, kernels[2], (1, 1), "SAME")) ** 2)

    rng = default_rng(2)
    kernels = [_normal(rng, o, i, 3, 3, scale=0.1) for i, o in [(3, 32), (32, 64), (64, 64)]]
    return _descend(loss), (kernels, _normal(rng, 16, 3, 32, 32))


def attention_bf16():
    """Attention over 8 heads of 256 tokens, in bfloat16."""

    def run(q, k, v):
        scores = jnp.einsum("hqd,hkd->hqk", q, k, preferred_element_type=jnp.float32) / 8
        return jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(scores).astype(v.dtype), v)

    rng = default_rng(3)
    return run, tuple(_normal(rng, 8, 256, 64, dtype=ml_dtypes.bfloat16) for _ in range(3))


def conjugate_gradient():
    """100 iterations on a 256x256 Poisson problem, in float64."""

    def laplacian(u):
        p = jnp.pad(u, 1)
        return 4 * u - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]

    def run(b):
        def step(_, state):
            x, r, p, size = state
            image = laplacian(p)
            rate = size / jnp.vdot(p, image)
            r -= rate * image
            new_size = jnp.vdot(r, r)
            return x + rate * p, r, r + new_size / size * p, new_size

        return lax.fori_loop(0, 100, step, (jnp.zeros_like(b), b, b, jnp.vdot(b, b)))[0]

    return run, (_normal(default_rng(4), 256, 256, dtype=np.float64),)


def shallow_water():
    """40 steps of three periodic 256x256 fields, written with `roll`."""

    def slope(a, axis):
        return jnp.roll(a, -1, axis) - jnp.roll(a, 1, axis)

    def step(_, state):
        h, u, v = state
        u, v = u - 0.05 * slope(h, 0), v - 0.05 * slope(h, 1)
        return h - 0.05 * (slope(h * u, 0) + slope(h * v, 1)), u, v

    rng = default_rng(5)
    fields = [level + _normal(rng, 256, 256, scale=0.05) for level in (1, 0, 0)]
    return lambda *state: lax.fori_loop(0, 40, step, state), tuple(fields)


def split_step():
    """20 split-step Fourier steps of a 128x128 complex wave."""

    def run(wave, kinetic):
        def step(_, wave):
            wave *= jnp.exp(-0.01j * jnp.abs(wave) ** 2)
            return jnp.fft.ifft2(jnp.fft.fft2(wave) * jnp.exp(-1j * kinetic))

        return lax.fori_loop(0, 20, step, wave)

    rng = default_rng(6)
    wave = _normal(rng, 128, 128) + 1j * _normal(rng, 128, 128)
    return run, (wave, _normal(rng, 128, 128, scale=0.1))


def gaussian_process():
    """The posterior mean and variance at 128 points, given 512, in float64."""

    def kernel(a, b):
        return jnp.exp(-0.5 * jnp.sum((a[:, None] - b[None]) ** 2, -1))

    def run(x, y, points):
        factor = jnp.linalg.cholesky(kernel(x, x) + 0.1 * jnp.eye(len(x)))
        seen = jax.scipy.linalg.solve_triangular(factor, kernel(x, points), lower=True)
        weights = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
        return weights @ seen, 1 - jnp.sum(seen**2, 0)

    rng = default_rng(7)
    return run, tuple(_normal(rng, *s, dtype=np.float64) for s in [(512, 6), (512,), (128, 6)])


def oscillators():
    """2,000 Runge-Kutta steps of one damped pendulum, and 200 of 4,096."""

    def integrate(state, steps):
        def rate(s):
            return jnp.stack([s[..., 1], -jnp.sin(s[..., 0]) - 0.1 * s[..., 1]], -1)

        def step(s, _):
            a = rate(s)
            b = rate(s + 0.005 * a)
            c = rate(s + 0.005 * b)
            s += 0.01 / 6 * (a + 2 * b + 2 * c + rate(s + 0.01 * c))
            return s, s.reshape(-1)[0]

        return lax.scan(step, state, length=steps)

    rng = default_rng(8)
    states = _normal(rng, 2), _normal(rng, 4096, 2)
    return lambda one, many: (integrate(one, 2000), integrate(many, 200)), states


def graph_network():
    """A training step of message passing over 4,096 nodes and 32,768 edges."""

    def loss(weights, x, senders, receivers):
        for w in weights:
            x = jnp.tanh((x + jax.ops.segment_sum(x[senders], receivers, len(x)) / 8) @ w)
        return jnp.mean(x**2)

    rng = default_rng(9)
    weights = [_normal(rng, 64, 64, scale=0.12) for _ in range(2)]
    edges = rng.integers(4096, size=(2, 32_768), dtype=np.int32)
    return _descend(loss), (weights, _normal(rng, 4096, 64), *edges)


def viterbi():
    """The likeliest path through 64 hidden states over 1,000 observations."""

    def run(transitions, emissions):
        def forward(scores, emitted):
            moves = scores[:, None] + transitions
            return moves.max(0) + emitted, moves.argmax(0)

        scores, origins = lax.scan(forward, emissions[0], emissions[1:])
        back = lambda state, origin: (origin[state], state)  # noqa: E731
        return lax.scan(back, scores.argmax(), origins, reverse=True)[1], scores

    rng = default_rng(10)
    return run, (_normal(rng, 64, 64), _normal(rng, 1000, 64))


def life():
    """30 generations of Conway's game on a 512x512 torus of bytes."""

    def step(_, cells):
        rows = cells + jnp.roll(cells, 1, 0) + jnp.roll(cells, -1, 0)
        count = rows + jnp.roll(rows, 1, 1) + jnp.roll(rows, -1, 1) - cells
        return ((count == 3) | (cells == 1) & (count == 2)).astype(cells.dtype)

    cells = default_rng(11).integers(2, size=(512, 512), dtype=np.uint8)
    return lambda cells: lax.fori_loop(0, 30, step, cells), (cells,)


def mixture():
    """One EM step for 16 diagonal Gaussians on 20,000 points in 8 dimensions."""

    def step(x, means, variances):
        terms = (x[:, None] - means) ** 2 / variances + jnp.log(variances)
        log_joint = -0.5 * terms.sum(-1)
        evidence = jax.nn.logsumexp(log_joint, 1, keepdims=True)
        shares = jnp.exp(log_joint - evidence)
        counts = shares.sum(0)[:, None]
        means = shares.T @ x / counts
        return means, shares.T @ x**2 / counts - means**2, evidence.mean()

    rng = default_rng(12)
    return step, (_normal(rng, 20_000, 8), _normal(rng, 16, 8), np.ones((16, 8), np.float32))


def decoder():
    """Greedy decoding of 64 tokens with a key-value cache: width 256, vocabulary 2,048."""

    def run(embedding, projections, up, down):
        def step(state, position):
            token, keys, values = state
            x = embedding[token]
            q, k, v = (x @ projections).reshape(3, 8, 32)
            keys, values = keys.at[:, position].set(k), values.at[:, position].set(v)
            scores = jnp.where(jnp.arange(64) <= position, jnp.einsum("hd,htd->ht", q, keys), -1e9)
            x += jnp.einsum("ht,htd->hd", jax.nn.softmax(scores), values).reshape(-1)
            token = jnp.argmax(embedding @ (jax.nn.gelu(x @ up) @ down))
            return (token, keys, values), x

        cache = jnp.zeros((8, 64, 32))
        return lax.scan(step, (jnp.int32(1), cache, cache), jnp.arange(64))[1]

    rng = default_rng(13)
    shapes = (2048, 256), (256, 768), (256, 1024), (1024, 256)
    return run, tuple(_normal(rng, *shape, scale=0.06) for shape in shapes)


def matmul_f64():
    """A 768x768 float64 product with a transposed operand."""
    rng = default_rng(14)
    return lambda a, b: a @ b.T, tuple(_normal(rng, 768, 768, dtype=np.float64) for _ in range(2))


PROGRAMS = {
    factory.__name__: factory
    for factory in (
        separable_conv,
        residual_conv,
        attention_bf16,
        conjugate_gradient,
        shallow_water,
        split_step,
        gaussian_process,
        oscillators,
        graph_network,
        viterbi,
        life,
        mixture,
        decoder,
        matmul_f64,
    )
}
NEEDS_X64 = {"conjugate_gradient", "gaussian_process", "matmul_f64"}
TOLERANCE = {"attention_bf16": 2**-7}  # one rounding step of the result's type
