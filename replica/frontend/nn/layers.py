"""Layers, activations and losses. Images have the shape (batch, *spatial, channels).

Every function also takes NumPy arrays outside a traced function.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from compiler.errors import InvalidArgumentError
from compiler.hlo.attributes import ConvolutionDimensions, WindowDimension
from compiler.hlo.types import element_type
from compiler.numpy_errors import DomainError, OutOfRangeError
from compiler.ops.convolution import convolution
from compiler.ops.elementwise import ScalarOp, add, erf, logistic, maximum
from replica.frontend.nn import random
from replica.frontend.nn.optimizers import SGD, Adam
from replica.frontend.numpy.reductions import reduce_windows
from replica.frontend.numpy.shapes import Axes, as_ints
from replica.frontend.tracer.checks import require_each
from replica.frontend.tracer.operands import apply, asarray
from replica.frontend.tracer.overrides import Function, api_call
from replica.frontend.tracer.promotion import promote, promote_inexact
from replica.frontend.tracer.storage import Tensor
from replica.frontend.transforms.gradients import stop_gradient
from replica.frontend.transforms.jit import jit

__all__ = [
    "SGD",
    "Adam",
    "avg_pool",
    "conv",
    "cross_entropy",
    "dropout",
    "elu",
    "gelu",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "logsumexp",
    "max_pool",
    "one_hot",
    "relu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]

Values: TypeAlias = Tensor | np.number[Any] | float
Sizes: TypeAlias = int | Sequence[int]
Paddings: TypeAlias = str | int | Sequence[int | tuple[int, int]]


def _compiled_api_call(*static: str) -> Callable[[Function], Function]:
    """`api_call` for a function that needs `jit` to take NumPy arrays. `static` names settings."""
    return lambda function: cast(Any, jit(api_call(function), static_argnames=static))


@api_call
def relu(x: Values) -> Tensor:
    """The rectifier: max(x, 0), with slope 0 at 0."""
    return np.where(x <= 0, 0, x)


@api_call
def leaky_relu(x: Values, slope: float = 0.01) -> Tensor:
    """The leaky rectifier: x where it is positive, and `slope * x` elsewhere."""
    return np.where(x >= 0, x, slope * x)


@api_call
def elu(x: Values, alpha: float = 1.0) -> Tensor:
    """The exponential linear unit: x where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return np.where(x > 0, x, alpha * np.expm1(np.where(x > 0, 0, x)))


@_compiled_api_call()
def sigmoid(x: Values) -> Tensor:
    """The logistic function: 1 / (1 + exp(-x))."""
    return apply(logistic, *promote_inexact(x))


@api_call
def silu(x: Values) -> Tensor:
    """The sigmoid linear unit, or swish: x * sigmoid(x)."""
    return x * sigmoid(x)


@_compiled_api_call()
def gelu(x: Values) -> Tensor:
    """The exact Gaussian error linear unit: x times the normal distribution function of x."""
    x, dtype = _widen(x)
    return (0.5 * x * (1 + apply(erf, x * math.sqrt(0.5)))).astype(dtype)


@api_call
def softplus(x: Values) -> Tensor:
    """The smooth rectifier: log(1 + exp(x)), without overflow."""
    return np.logaddexp(x, 0)


def _widen(x: ArrayLike) -> tuple[Tensor, np.dtype[Any]]:
    """Returns `x` in the float type in which sums over it are computed, and the result's dtype."""
    x = asarray(x)
    dtype = np.dtype(np.float64) if x.dtype.kind in "biu" else x.dtype
    return asarray(x, element_type(dtype).arithmetic.dtype), dtype


def _subtract_max(x: Tensor, axis: Axes) -> Tensor:
    return x - stop_gradient(np.max(x, axis, keepdims=True))


@api_call
def softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """exp(x), scaled to sum to 1 along `axis`."""
    x, dtype = _widen(x)
    weights = np.exp(_subtract_max(x, axis))
    return asarray(weights / np.sum(weights, axis, keepdims=True), dtype)


@api_call
def log_softmax(x: Tensor, axis: Axes = -1) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    x, dtype = _widen(x)
    shifted = _subtract_max(x, axis)
    return asarray(shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True)), dtype)


@api_call
def logsumexp(x: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    x, dtype = _widen(x)
    top = stop_gradient(np.max(x, axis, keepdims=True))
    top = np.where(np.isfinite(top), top, 0)
    result = asarray(top + np.log(np.sum(np.exp(x - top), axis, keepdims=True)), dtype)
    return result if keepdims else np.squeeze(result, axis)


@api_call
def one_hot(labels: ArrayLike, classes: int, dtype: DTypeLike = np.float32) -> Tensor:
    """Encodes labels in [0, `classes`) along a new last axis: 1 at the label, and 0 elsewhere."""
    labels = asarray(labels)
    is_class = (labels >= 0) & (labels < classes)
    if labels.dtype.kind not in "biu":
        is_class = is_class & (labels == np.rint(labels))
    advice = "number the classes from 0, and give rows that you mask out any valid label"
    message = f"the label {{}} is not one of {classes} classes; {advice}"
    require_each(is_class, labels, OutOfRangeError, message)
    return (labels[..., None] == np.arange(classes, dtype=np.int32)).astype(dtype)


@api_call
def cross_entropy(logits: Tensor, labels: ArrayLike) -> Tensor:
    """The softmax cross-entropy loss of each row, neither masked nor summed.

    Args:
        logits: Unnormalised log-probabilities, with the classes along the last axis.
        labels: The integer class of each row.
    """
    logits, labels = asarray(logits), asarray(labels)
    if labels.shape != logits.shape[:-1] or labels.dtype.kind not in "iu":
        raise InvalidArgumentError(
            f"logits of shape {logits.shape} need integer labels of shape {logits.shape[:-1]}, "
            f"got {labels.dtype} of shape {labels.shape}"
        )
    return -np.sum(log_softmax(logits), -1, where=one_hot(labels, logits.shape[-1], bool))


@api_call
def layer_norm(x: Tensor, axis: Axes = -1, *, epsilon: float = 1e-5) -> Tensor:
    """Normalises x to mean 0 and variance 1 along `axis`. `epsilon` is added to the variance."""
    x, dtype = _widen(x)
    centred = x - np.mean(x, axis, keepdims=True)
    spread = np.sqrt(np.mean(centred * centred, axis, keepdims=True) + epsilon)
    return asarray(centred / spread, dtype)


@api_call
def dropout(key: Tensor, x: Tensor, rate: float) -> Tensor:
    """Zeroes each element with probability `rate`, and scales the rest to keep the mean."""
    require_each((rate >= 0) & (rate < 1), rate, DomainError, "the rate must be in [0, 1), got {}")
    return np.where(random.bernoulli(key, rate, np.shape(x)), 0, x / (1 - rate))


@_compiled_api_call("stride", "padding", "dilation", "groups")
def conv(
    x: Tensor,
    kernel: Tensor,
    stride: Sizes = 1,
    padding: Paddings = "valid",
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Convolves images with a kernel, which is not flipped.

    Args:
        x: Images of shape (batch, *spatial, channels).
        kernel: Weights of shape (*spatial, channels / groups, output channels).
        stride: The step between windows, for all spatial axes or for each.
        padding: "valid", "same" or a number; or a number or (low, high) for each spatial axis.
        dilation: The step between the kernel's elements, for all spatial axes or for each.
        groups: The number of groups of channels, each of which is convolved on its own.
    """
    x, kernel = promote(x, kernel)
    if x.ndim < 3 or kernel.ndim != x.ndim or kernel.shape[-2] * groups != x.shape[-1]:
        raise InvalidArgumentError(
            "expected images (batch, *spatial, channels) and a kernel (*spatial, "
            f"channels / groups, outputs), got {x.shape} and {kernel.shape} with groups={groups}"
        )
    rank = x.ndim - 2
    spatial, taps = tuple(range(1, rank + 1)), tuple(range(rank))
    window = _make_window(x, kernel.shape[:rank], stride, padding, dilation)
    labels = ConvolutionDimensions(0, rank + 1, spatial, rank, rank + 1, taps, 0, rank + 1, spatial)
    return apply(
        convolution, x, kernel, window=window, dim_labels=labels, feature_group_count=groups
    )


@_compiled_api_call("size", "stride", "padding")
def max_pool(
    x: Tensor, size: Sizes, stride: Sizes | None = None, padding: Paddings = "valid"
) -> Tensor:
    """Takes the maximum of each window of images of shape (batch, *spatial, channels).

    Args:
        size: The window's length, for all spatial axes or for each.
        stride: The step between windows, by default `size`.
        padding: As for `conv`.
    """
    return _pool(maximum, x, size, stride, padding)


@_compiled_api_call("size", "stride", "padding")
def avg_pool(
    x: Tensor, size: Sizes, stride: Sizes | None = None, padding: Paddings = "valid"
) -> Tensor:
    """Takes the mean of each window, not counting padding. The arguments are `max_pool`'s."""
    x, dtype = _widen(x)
    totals = _pool(add, x, size, stride, padding)
    if padding == "valid":
        counts = math.prod(_for_each_axis("size", size, x.ndim - 2))
    else:
        counts = _pool(add, np.ones_like(x[:1, ..., :1]), size, stride, padding)
    return asarray(totals / counts, dtype)


def _pool(op: ScalarOp, x: Tensor, size: Sizes, stride: Sizes | None, padding: Paddings) -> Tensor:
    if x.ndim < 3:
        raise InvalidArgumentError(f"expected images (batch, *spatial, channels), got {x.shape}")
    spatial = _make_window(x, size, size if stride is None else stride, padding, 1)
    return reduce_windows(op, x, [WindowDimension(1), *spatial, WindowDimension(1)])


def _make_window(
    x: Tensor, sizes: Sizes, strides: Sizes, padding: Paddings, dilations: Sizes
) -> tuple[WindowDimension, ...]:
    rank = x.ndim - 2
    columns = zip(
        x.shape[1:-1],
        _for_each_axis("size", sizes, rank),
        _for_each_axis("stride", strides, rank),
        _for_each_axis("padding", padding, rank),
        _for_each_axis("dilation", dilations, rank),
    )
    return tuple(
        WindowDimension(size, step, *_padding_widths(edges, n, (size - 1) * gap + 1, step), 1, gap)
        for n, size, step, edges, gap in columns
    )


def _for_each_axis(name: str, value: Any, rank: int) -> Sequence[Any]:
    values = value if isinstance(value, tuple | list) else [value] * rank
    if len(values) != rank:
        raise InvalidArgumentError(
            f"the {name} needs an entry for each of {rank} axes, got {value}"
        )
    if name != "padding" and min(as_ints(values)) < 1:
        raise InvalidArgumentError(f"the {name} must be at least 1, got {value}")
    return values


def _padding_widths(padding: Any, length: int, span: int, stride: int) -> tuple[int, int]:
    if not isinstance(padding, str):
        low, high = as_ints(np.broadcast_to(padding, 2))
        return low, high
    if padding.lower() not in ("same", "valid"):
        raise InvalidArgumentError(
            f"the padding must be 'valid', 'same' or numbers, got {padding!r}"
        )
    total = max((length - 1) // stride * stride + span - length, 0) * (padding.lower() == "same")
    return total // 2, total - total // 2
