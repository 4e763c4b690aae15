"""The arithmetic of sliding windows, shared by pooling, its gradient and convolution."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from compiler.hlo.attributes import WindowDimension
from compiler.hlo.instruction import Op
from compiler.hlo.shape import MAX_ELEMENTS


def dilated(size: int, dilation: int) -> int:
    """The span of `size` elements that lie `dilation` apart."""
    return (size - 1) * dilation + 1 if size else 0


def window_count(size: int, window: WindowDimension) -> int:
    """The number of positions that a window takes along a dimension of this size."""
    room = window.low + dilated(size, window.base_dilation) + window.high
    span = dilated(window.size, window.window_dilation)
    return (room - span) // window.stride + 1 if room >= span else 0


def windowed_dims(
    op: Op, dims: Sequence[int], window: Sequence[WindowDimension]
) -> tuple[int, ...]:
    """Verifies a window, and returns the number of its positions along each dimension."""
    if len(window) != len(dims):
        raise op.error(f"a window over {tuple(dims)} needs rank {len(dims)}, got {len(window)}")
    for axis, (size, w) in enumerate(zip(dims, window)):
        factors = w.size, w.stride, w.base_dilation, w.window_dilation
        if min(factors) < 1:
            raise op.error(
                f"the size, stride and dilations of window dimension {axis} must be positive, "
                f"got {factors}"
            )
        spans = size * w.base_dilation, w.size * w.window_dilation, abs(w.low), abs(w.high)
        if max(*factors, *spans) > MAX_ELEMENTS:
            raise op.error(f"window dimension {axis} spans more than 2**48 elements: {w}")
    return tuple(map(window_count, dims, window))


class Tap(NamedTuple):
    """One offset within a window, at which `result[outputs]` reads `operand[inputs]`.

    At that offset all other outputs read padding, or a hole left by dilation.
    """

    offset: tuple[int, ...]
    outputs: tuple[slice, ...]
    inputs: tuple[slice, ...]


def taps(dims: Sequence[int], window: Sequence[WindowDimension]) -> Iterator[Tap]:
    """Yields every offset within the window, in row-major order."""
    per_axis = [[(k, *_tap_slices(n, w, k)) for k in range(w.size)] for n, w in zip(dims, window)]
    for choice in itertools.product(*per_axis):
        offset, outputs, inputs = zip(*choice) if choice else ((), (), ())
        yield Tap(offset, outputs, inputs)


def real_tap_count(size: int, window: WindowDimension) -> int:
    """Counts the (output, offset) pairs that read an element and not padding, along one axis."""
    outputs = range(window_count(size, window))
    return sum(len(outputs[_tap_slices(size, window, k)[0]]) for k in range(window.size))


def _tap_slices(size: int, window: WindowDimension, offset: int) -> tuple[slice, slice]:
    places = np.arange(window_count(size, window)) * window.stride
    inputs, hole = np.divmod(
        places + offset * window.window_dilation - window.low, window.base_dilation
    )
    [outputs] = np.nonzero((hole == 0) & (inputs >= 0) & (inputs < size))
    if not outputs.size:
        return slice(0, 0), slice(0, 0)
    first, last = outputs[[0, -1]]
    common = math.gcd(window.stride, window.base_dilation)
    return (
        slice(first, last + 1, window.base_dilation // common),
        slice(inputs[first], inputs[last] + 1, window.stride // common),
    )


def transposed_window(size: int, window: WindowDimension) -> WindowDimension:
    """The window of the gradient: it shows each of `size` inputs the outputs that read it."""
    span = dilated(window.size, window.window_dilation)
    low = span - 1 - window.low
    outputs = dilated(window_count(size, window), window.stride)
    return window._replace(
        stride=window.base_dilation,
        low=low,
        high=dilated(size, window.base_dilation) + span - 1 - outputs - low,
        base_dilation=window.stride,
        reversed=not window.reversed,
    )


def same_padding(size: int, span: int, stride: int) -> tuple[int, int]:
    """The (low, high) padding that gives ceil(size / stride) outputs. The odd one goes high."""
    total = max((-(-size // stride) - 1) * stride + span - size, 0)
    return total // 2, total - total // 2
