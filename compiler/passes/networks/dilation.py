"""Rewrites a dilated convolution, or its kernel's gradient, as a dense one of sub-sampled images.

With a dilation of d, the pixels whose positions are equal modulo d are a *phase*, and never meet
those of another.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from compiler.hlo.attributes import WindowDimension
from compiler.hlo.instruction import Instruction
from compiler.ops.convolution import labelled, orders
from compiler.ops.movement import padded, sliced
from compiler.ops.structure import inverse_permutation, reshaped, transposed

_CHANNELS_LAST = 0, 3, 1, 2  # as (batch, feature, *spatial)
_BATCH_LAST = 3, 0, 1, 2


def split_dilation(x: Instruction) -> Instruction | None:
    """The same 2-D convolution without groups, as one with no stride or dilation."""
    window = x["window"]
    if all(w.stride == w.base_dilation == 1 for w in window):
        return _phases_as_batch(x)
    # Padding this kernel with zeros would spread the images' infinities.
    is_even = all(w.size % w.stride == 0 and w.size > w.stride for w in window)
    is_dense = all(w.window_dilation == w.base_dilation == 1 for w in window)
    return _phases_as_features(x) if is_even and is_dense else None


def padding_ratio(x: Instruction) -> float:
    """How many more outputs `split_dilation` computes than it keeps."""
    sizes = (x.shape.dims[d] for d in orders(x["dim_labels"])[2][2:])
    return math.prod(1 + -n % w.window_dilation / n for n, w in zip(sizes, x["window"]))


def _phases_as_batch(x: Instruction) -> Instruction:
    (lhs, rhs), ((batch, feature, *places), kernel, output) = x.operands, orders(x["dim_labels"])
    order, periods = (output[0], *output[2:], output[1]), [w.window_dilation for w in x["window"]]
    count, *sizes, features = (x.shape.dims[d] for d in order)
    shares = [-(-n // period) for n, period in zip(sizes, periods)]
    dense = [w._replace(window_dilation=1) for w in x["window"]]
    images, window = _split(transposed(lhs, (batch, *places, feature)), dense, periods, shares)
    labels = labelled(_CHANNELS_LAST, kernel, _CHANNELS_LAST)
    phases = x.clone([images, rhs], window=window, dim_labels=labels)
    joined = transposed(reshaped(phases, (count, *periods, *shares, features)), (0, 3, 1, 4, 2, 5))
    whole = reshaped(joined, (count, shares[0] * periods[0], shares[1] * periods[1], features))
    kept = sliced(sliced(whole, 1, 0, sizes[0]), 2, 0, sizes[1])
    return transposed(kept, inverse_permutation(order))


def _phases_as_features(x: Instruction) -> Instruction:
    (lhs, rhs), (image, (inner, outer, *taps), output) = x.operands, orders(x["dim_labels"])
    periods, sizes = [w.stride for w in x["window"]], [x.shape.dims[d] for d in output[2:]]
    dense = [w._replace(size=w.size // w.stride, stride=1) for w in x["window"]]
    images, window = _split(transposed(lhs, (*image[1:], image[0])), dense, periods, sizes)
    kernel = _by_phase(transposed(rhs, (inner, *taps, outer)), periods)
    labels = labelled(_BATCH_LAST, _CHANNELS_LAST, output)
    return x.clone([images, kernel], window=window, dim_labels=labels)


def _split(
    images: Instruction,
    window: Sequence[WindowDimension],
    periods: Sequence[int],
    outputs: Sequence[int],
) -> tuple[Instruction, tuple[WindowDimension, ...]]:
    """The phases of images, and the window with the padding that gives so many outputs of each."""
    amounts, moved = [], []
    for n, w, period, count in zip(images.shape.dims[1:], window, periods, outputs):
        low, before = divmod(w.low, period)
        length = -(-(before + n) // period)
        amounts.append((before, length * period - before - n))
        moved.append(w._replace(low=low, high=count + w.size - 1 - length - low))
    return _by_phase(padded(images, 0, [(0, 0), *amounts, (0, 0)]), periods), tuple(moved)


def _by_phase(images: Instruction, periods: Sequence[int]) -> Instruction:
    """[n, h, w, c] as [n * phases, h / period, w / period, c]."""
    (count, height, width, channels), (down, across) = images.shape.dims, periods
    rows, columns = height // down, width // across
    cut = reshaped(images, (count, rows, down, columns, across, channels))
    phases = transposed(cut, (0, 2, 4, 1, 3, 5))
    return reshaped(phases, (count * down * across, rows, columns, channels))
