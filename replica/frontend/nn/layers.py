"""Layers, activations and optimisers. Images have the shape (batch, *spatial, channels).

Every function also takes NumPy arrays outside a traced function.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from compiler.errors import InvalidArgumentError
from compiler.hlo.attributes import ConvolutionDimensions, WindowDimension
from compiler.hlo.types import Array, element_type
from compiler.numpy_errors import DomainError, OutOfRangeError
from compiler.ops.convolution import convolution
from compiler.ops.elementwise import ScalarOp, add, erf, logistic, maximum
from compiler.ops.pooling.records import reduce_window
from compiler.ops.reduction import identity_of
from compiler.ops.structure import reducer
from replica.frontend.nn import random
from replica.frontend.nn.optimizers import SGD, Adam
from replica.frontend.tracer.array import Tensor, Traced
from replica.frontend.tracer.checks import require_each
from replica.frontend.tracer.operands import Axes, apply, as_ints, asarray, promote, promote_inexact
from replica.frontend.tracer.overrides import array_function
from replica.frontend.tracer.variables import element_type_of
from replica.frontend.transforms.gradients import stop_gradient
from replica.frontend.transforms.jit import compiled_when_called_alone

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

Values = Array | np.number[Any] | float
Sizes = int | Sequence[int]
Paddings = str | int | Sequence[int | tuple[int, int]]


@array_function
def relu(x: Values) -> Tensor:
    """max(x, 0), with slope 0 at 0."""
    return np.where(x <= 0, 0, x)


@array_function
def leaky_relu(x: Values, slope: float = 0.01) -> Tensor:
    """x where it is positive, and `slope * x` elsewhere."""
    return np.where(x >= 0, x, slope * x)


@array_function
def elu(x: Values, alpha: float = 1.0) -> Tensor:
    """x where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return np.where(x > 0, x, alpha * np.expm1(np.where(x > 0, 0, x)))


@compiled_when_called_alone()
@array_function
def sigmoid(x: Values) -> Tensor:
    """1 / (1 + exp(-x))."""
    return apply(logistic, *promote_inexact(x))


@array_function
def silu(x: Values) -> Tensor:
    """x * sigmoid(x)."""
    return x * sigmoid(x)


@compiled_when_called_alone()
@array_function
def gelu(x: Values) -> Tensor:
    """x times the normal distribution function of x, without approximation by tanh."""
    x, dtype = _wide(x)
    return (0.5 * x * (1 + apply(erf, x * math.sqrt(0.5)))).astype(dtype)


@array_function
def softplus(x: Values) -> Tensor:
    """log(1 + exp(x)), without overflow."""
    return np.logaddexp(x, 0)


def _wide(x: Tensor) -> tuple[Tensor, np.dtype[Any]]:
    """`x` in the float type in which sums over it are computed, and the dtype of results."""
    x = asarray(x)
    dtype = np.dtype(np.float64) if x.dtype.kind in "biu" else x.dtype
    return asarray(x, element_type(dtype).arithmetic.dtype), dtype


def _shifted(x: Tensor, axis: Axes) -> Tensor:
    return x - stop_gradient(np.max(x, axis, keepdims=True))


@array_function
def softmax(x: Array, axis: Axes = -1) -> Tensor:
    """exp(x), scaled to sum to 1 along `axis`."""
    x, dtype = _wide(x)
    weights = np.exp(_shifted(x, axis))
    return asarray(weights / np.sum(weights, axis, keepdims=True), dtype)


@array_function
def log_softmax(x: Array, axis: Axes = -1) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    x, dtype = _wide(x)
    shifted = _shifted(x, axis)
    return asarray(shifted - np.log(np.sum(np.exp(shifted), axis, keepdims=True)), dtype)


@array_function
def logsumexp(x: Array, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    x, dtype = _wide(x)
    top = stop_gradient(np.max(x, axis, keepdims=True))
    top = np.where(np.isfinite(top), top, 0)
    result = asarray(top + np.log(np.sum(np.exp(x - top), axis, keepdims=True)), dtype)
    return result if keepdims else np.squeeze(result, axis)


@array_function
def one_hot(labels: Tensor, classes: int, dtype: DTypeLike = np.float32) -> Tensor:
    """A new last axis that is 1 at each label and 0 elsewhere. A label must name a class."""
    labels = asarray(labels)
    is_class = (labels >= 0) & (labels < classes)
    if labels.dtype.kind not in "biu":
        is_class = is_class & (labels == np.rint(labels))
    advice = "number the classes from 0, and give rows that you mask out any valid label"
    message = f"the label {{}} is not one of {classes} classes; {advice}"
    require_each(is_class, labels, OutOfRangeError, message)
    return (labels[..., None] == np.arange(classes, dtype=np.int32)).astype(dtype)


@array_function
def cross_entropy(logits: Array, labels: Tensor) -> Tensor:
    """The loss of each row of logits, for its integer label. Mask and sum it yourself."""
    logits, labels = asarray(logits), asarray(labels)
    if labels.shape != logits.shape[:-1] or labels.dtype.kind not in "iu":
        raise InvalidArgumentError(
            f"logits of shape {logits.shape} need integer labels of shape {logits.shape[:-1]}, "
            f"got {labels.dtype} of shape {labels.shape}"
        )
    return -np.sum(log_softmax(logits), -1, where=one_hot(labels, logits.shape[-1], bool))


@array_function
def layer_norm(x: Array, axis: Axes = -1, *, epsilon: float = 1e-5) -> Tensor:
    """x with mean 0 and variance 1 along `axis`."""
    x, dtype = _wide(x)
    centred = x - np.mean(x, axis, keepdims=True)
    spread = np.sqrt(np.mean(centred * centred, axis, keepdims=True) + epsilon)
    return asarray(centred / spread, dtype)


@array_function
def dropout(key: Array, x: Array, rate: float) -> Tensor:
    """x with each element zeroed with probability `rate`, and the rest scaled to keep the mean."""
    require_each((rate >= 0) & (rate < 1), rate, DomainError, "the rate must be in [0, 1), got {}")
    return np.where(random.bernoulli(key, rate, np.shape(x)), 0, x / (1 - rate))


@compiled_when_called_alone("stride", "padding", "dilation", "groups")
@array_function
def conv(
    x: Array,
    kernel: Array,
    stride: Sizes = 1,
    padding: Paddings = "valid",
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Slides a kernel of shape (*spatial, channels in a group, output channels) over images.

    `padding` is "valid", "same" or a number; or a number or (low, high) for each axis.
    """
    x, kernel = promote(x, kernel)
    if x.ndim < 3 or kernel.ndim != x.ndim or kernel.shape[-2] * groups != x.shape[-1]:
        raise InvalidArgumentError(
            "expected images (batch, *spatial, channels) and a kernel (*spatial, "
            f"channels / groups, outputs), got {x.shape} and {kernel.shape} with groups={groups}"
        )
    rank = x.ndim - 2
    spatial, taps = tuple(range(1, rank + 1)), tuple(range(rank))
    return apply(
        convolution,
        x,
        kernel,
        window=_window(x, kernel.shape[:rank], stride, padding, dilation),
        dim_labels=ConvolutionDimensions(
            0, rank + 1, spatial, rank, rank + 1, taps, 0, rank + 1, spatial
        ),
        feature_group_count=groups,
    )


@compiled_when_called_alone("size", "stride", "padding")
@array_function
def max_pool(
    x: Array, size: Sizes, stride: Sizes | None = None, padding: Paddings = "valid"
) -> Tensor:
    """The maximum of each window. By default the windows touch and do not overlap."""
    return _pooled(maximum, x, size, stride, padding)


@compiled_when_called_alone("size", "stride", "padding")
@array_function
def avg_pool(
    x: Array, size: Sizes, stride: Sizes | None = None, padding: Paddings = "valid"
) -> Tensor:
    """The mean of each window, in which padding does not count."""
    x, dtype = _wide(x)
    totals = _pooled(add, x, size, stride, padding)
    if padding == "valid":
        counts = math.prod(_for_each_axis("size", size, x.ndim - 2))
    else:
        counts = _pooled(add, np.ones_like(x[:1, ..., :1]), size, stride, padding)
    return asarray(totals / counts, dtype)


def _pooled(
    op: ScalarOp, x: Tensor, size: Sizes, stride: Sizes | None, padding: Paddings
) -> Tensor:
    if x.ndim < 3:
        raise InvalidArgumentError(f"expected images (batch, *spatial, channels), got {x.shape}")
    spatial = _window(x, size, size if stride is None else stride, padding, 1)
    window = WindowDimension(1), *spatial, WindowDimension(1)
    start, combine = Traced(identity_of(op, element_type_of(x))), reducer(op, element_type_of(x))
    return apply(reduce_window, x, start, window=window, to_apply=combine)


def _window(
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
        WindowDimension(size, stride, *_edges(edges, length, (size - 1) * gap + 1, stride), 1, gap)
        for length, size, stride, edges, gap in columns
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


def _edges(padding: Any, length: int, span: int, stride: int) -> tuple[int, int]:
    if not isinstance(padding, str):
        low, high = as_ints(np.broadcast_to(padding, 2))
        return low, high
    if padding.lower() not in ("same", "valid"):
        raise InvalidArgumentError(
            f"the padding must be 'valid', 'same' or numbers, got {padding!r}"
        )
    total = max((length - 1) // stride * stride + span - length, 0) * (padding.lower() == "same")
    return total // 2, total - total // 2
