"""Real-size models with random weights, in the shapes of distilgpt2, MiniLM-L6 and ResNet-18.

Each factory returns `(function, args)`, as in `programs.py`. `torch_models.py` has their twins.
"""

from functools import partial

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax
from numpy.random import default_rng

HEADS = 12
GROUP = 64  # of int4 weights that share a scale
F32, BF16 = np.float32, ml_dtypes.bfloat16


def _random(rng, *shape, scale=1.0):
    """Uniform, with a standard deviation of `scale`."""
    return (rng.random(shape, F32) - F32(0.5)) * F32(scale * 12**0.5)


def _cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype == F32 else x, tree)


def _cross_entropy(logits, labels):
    logs = jax.nn.log_softmax(logits.astype(F32))
    return -jnp.take_along_axis(logs, labels[..., None], -1).mean()


def _new_norm(rng, width):
    return {"scale": 1 + _random(rng, width, scale=0.1), "bias": _random(rng, width, scale=0.1)}


def _new_dense(rng, inputs, outputs):
    return {"w": _random(rng, inputs, outputs, scale=0.02), "b": _random(rng, outputs, scale=0.02)}


def _new_transformer(rng, vocabulary, width):
    def layer():
        sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        dense = {name: _new_dense(rng, m * width, n * width) for name, (m, n) in sizes.items()}
        return dense | {"norm1": _new_norm(rng, width), "norm2": _new_norm(rng, width)}

    return {
        "tokens": _random(rng, vocabulary, width, scale=0.02),
        "positions": _random(rng, 1024, width, scale=0.02),
        "layers": [layer() for _ in range(6)],
        "norm": _new_norm(rng, width),
    }


def _quantized(w, bits):
    """int8 with a scale for each column, or nibbles with one for each group of its rows."""
    if bits == 8:
        scale = np.abs(w).max(0) / F32(127)
        return {"int8": np.rint(w / scale).astype(np.int8), "scale": scale}
    groups = w.reshape(-1, GROUP, w.shape[1])
    scale = np.abs(groups).max(1, keepdims=True) / F32(7)
    nibbles = (np.rint(groups / scale) + 8).astype(np.uint8)
    return {"int4": nibbles[:, 0::2] | nibbles[:, 1::2] << 4, "scale": scale}


def _times(x, w):
    if not isinstance(w, dict):
        return x @ w
    if "int8" in w:
        return x @ w["int8"].astype(x.dtype) * w["scale"]
    groups, _, outputs = w["int4"].shape
    nibbles = jnp.stack([w["int4"] & 15, w["int4"] >> 4], 2).reshape(groups, GROUP, outputs)
    return x @ ((nibbles.astype(x.dtype) - 8) * w["scale"]).reshape(-1, outputs)


def _dense(p, x):
    return _times(x, p["w"]) + p["b"]


def _layer_norm(p, x):
    wide = x.astype(F32)
    normal = (wide - wide.mean(-1, keepdims=True)) * lax.rsqrt(wide.var(-1, keepdims=True) + 1e-5)
    return (normal * p["scale"] + p["bias"]).astype(x.dtype)


def _heads(p, x):
    return [y.reshape(*x.shape[:2], HEADS, -1) for y in jnp.split(_dense(p["qkv"], x), 3, -1)]


def _attend(p, q, k, v, mask):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q * q.shape[-1] ** -0.5, k)
    weights = jax.nn.softmax(jnp.where(mask, scores.astype(F32), jnp.finfo(F32).min))
    mixed = jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)
    return _dense(p["out"], mixed.reshape(*q.shape[:2], -1))


def _feed_forward(p, x, approximate=True):
    return _dense(p["down"], jax.nn.gelu(_dense(p["up"], x), approximate))


def _gpt(params, tokens):
    length = tokens.shape[1]
    x = params["tokens"][tokens] + params["positions"][:length]
    for p in params["layers"]:
        x += _attend(p, *_heads(p, _layer_norm(p["norm1"], x)), jnp.tri(length, dtype=bool))
        x += _feed_forward(p, _layer_norm(p["norm2"], x))
    return _layer_norm(params["norm"], x)


def _new_gpt(dtype, *tokens):
    rng = default_rng(1)
    params = _cast(_new_transformer(rng, 50257, 768), dtype)
    return params, rng.integers(0, 50257, tokens, np.int32)


def gpt_prefill(dtype):
    """The logits of all 256 tokens of a prompt."""
    return lambda p, tokens: _gpt(p, tokens) @ p["tokens"].T, _new_gpt(dtype, 1, 256)


def gpt_long_prefill(dtype):
    """The logits that follow a prompt of 1,024 tokens."""
    return lambda p, tokens: _gpt(p, tokens)[:, -1] @ p["tokens"].T, _new_gpt(dtype, 1, 1024)


def gpt_loss(params, tokens):
    return _cross_entropy(_gpt(params, tokens[:, :-1]) @ params["tokens"].T, tokens[:, 1:])


def gpt_train(dtype):
    """The loss and its gradient, for 2 sequences of 128 tokens."""
    return jax.value_and_grad(gpt_loss), _new_gpt(dtype, 2, 129)


def gpt_decode(dtype, bits=None):
    """The logits of 8 tokens in turn, after 120 that are in the cache."""

    def decode(params, caches, tokens):
        def step(caches, token_and_position):
            (token, at), updated = token_and_position, []
            x = (params["tokens"][token] + params["positions"][at])[None, None]
            for p, cache in zip(params["layers"], caches):
                q, *new = _heads(p, _layer_norm(p["norm1"], x))
                updated.append([old.at[:, at].set(row[:, 0]) for old, row in zip(cache, new)])
                x += _attend(p, q, *updated[-1], jnp.arange(128) <= at)
                x += _feed_forward(p, _layer_norm(p["norm2"], x))
            head = params["head"] if bits else params["tokens"].T
            return updated, _times(_layer_norm(params["norm"], x)[0, 0], head)

        return lax.scan(step, caches, (tokens, jnp.arange(120, 128)))[1]

    params, tokens = _new_gpt(dtype, 8)
    if bits:
        params["head"] = _quantized(np.ascontiguousarray(params["tokens"].T), bits)
        for p in (p for layer in params["layers"] for p in layer.values() if "w" in p):
            p["w"] = _quantized(p["w"], bits)
    rng = default_rng(2)
    caches = [[_random(rng, 1, 128, HEADS, 64, scale=0.5) for _ in "kv"] for _ in range(6)]
    return decode, (params, _cast(caches, dtype), tokens)


def encoder(dtype):
    """The embeddings of 8 sentences, padded to 128 tokens."""

    def embed(params, tokens, mask):
        x = _layer_norm(params["norm"], params["tokens"][tokens] + params["positions"][:128])
        for p in params["layers"]:
            x = _layer_norm(p["norm1"], x + _attend(p, *_heads(p, x), mask[:, None, None]))
            x = _layer_norm(p["norm2"], x + _feed_forward(p, x, approximate=False))
        return x.astype(F32).mean(1, where=mask[..., None])

    rng = default_rng(3)
    params = _cast(_new_transformer(rng, 30522, 384), dtype)
    mask = np.arange(128) < rng.integers(64, 129, (8, 1))
    return embed, (params, rng.integers(0, 30522, (8, 128), np.int32), mask)


def _new_resnet(dtype, batch):
    rng = default_rng(4)

    def conv(size, inputs, outputs):
        w = _random(rng, size, size, inputs, outputs, scale=inputs**-0.5 / size)
        running = {"mean": _random(rng, outputs, scale=0.1), "var": np.ones(outputs, F32)}
        return {"w": w, **running, **_new_norm(rng, outputs)}

    def block(inputs, outputs):
        shortcut = {"shortcut": conv(1, inputs, outputs)} if inputs != outputs else {}
        return {"first": conv(3, inputs, outputs), "second": conv(3, outputs, outputs), **shortcut}

    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [*map(block, widths, widths[1:])]
    params = {"stem": conv(7, 3, 64), "blocks": blocks, "head": _new_dense(rng, 512, 1000)}
    return _cast((params, _random(rng, batch, 224, 224, 3)), dtype)


def _resnet(params, x, is_training):
    def conv(p, x, stride):
        padding, layout = [(len(p["w"]) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, p["w"], (stride,) * 2, padding, None, None, layout)
        y = y.astype(F32)
        mean, var = (y.mean((0, 1, 2)), y.var((0, 1, 2))) if is_training else (p["mean"], p["var"])
        return ((y - mean) * (lax.rsqrt(var + 1e-5) * p["scale"]) + p["bias"]).astype(x.dtype)

    x, edges = jax.nn.relu(conv(params["stem"], x, 2)), [(0, 0), (1, 1), (1, 1), (0, 0)]
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), edges)
    for p in params["blocks"]:
        stride, shortcut = (2, conv(p["shortcut"], x, 2)) if "shortcut" in p else (1, x)
        x = jax.nn.relu(conv(p["second"], jax.nn.relu(conv(p["first"], x, stride)), 1) + shortcut)
    return _dense(params["head"], x.mean((1, 2)))


def resnet_infer(dtype):
    """The logits of 4 images of 224x224."""
    return partial(_resnet, is_training=False), _new_resnet(dtype, 4)


def resnet_train(dtype):
    """The loss and its gradient, for 8 such images, with batch statistics."""

    def loss(params, x, labels):
        return _cross_entropy(_resnet(params, x, is_training=True), labels)

    return jax.value_and_grad(loss), (*_new_resnet(dtype, 8), np.arange(8, dtype=np.int32) * 99)


_MODELS = gpt_prefill, gpt_long_prefill, gpt_decode, gpt_train, encoder, resnet_infer, resnet_train
PROGRAMS = {
    **{model.__name__: partial(model, F32) for model in _MODELS},
    **{f"{model.__name__}_bf16": partial(model, BF16) for model in _MODELS},
    **{f"gpt_decode_int{bits}": partial(gpt_decode, F32, bits) for bits in (8, 4)},
}
# Engines round bf16 at different places. A ReLU near zero may go either way, even in f32, which
# moves a few elements of a gradient far, so the errors are measured in the 2-norm.
TOLERANCE = {name: 5e-2 for name in PROGRAMS if name.endswith("bf16")}
# Inputs that differ by a share d flip under d of the ReLUs that are on, so after ResNet's 17 layers
# a gradient is off by under sqrt(17 d). In bf16, d is a random walk of two roundings a layer on
# each engine. That allows 0.74, which catches only gross faults: XLA's own is 0.46 from f32's.
TOLERANCE |= {"resnet_train": 2e-2, "resnet_train_bf16": (17 * 2**-8 * (4 * 17) ** 0.5) ** 0.5}
NORM = 2
TORCH = "torch_models.py"
