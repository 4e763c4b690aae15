"""Fourier transforms: `np.fft`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.ops.fft import fft as fft_op
from compiler.ops.movement import padded
from replica.frontend.tracer.operands import Axes, apply, as_ints, axes_of, promote_inexact, widen
from replica.frontend.tracer.registry import implements
from replica.frontend.tracer.variables import Tensor

_MAX_AXES = 3  # of one instruction
# The power of the number of points by which each norm divides a forward transform.
_NORMS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def _transform(
    kind: str, a: Tensor, lengths: Sequence[int | None] | None, axes: Axes, norm: str | None
) -> Tensor:
    if norm not in _NORMS:
        raise InvalidArgumentError(f"norm must be 'backward', 'ortho' or 'forward', got {norm!r}")
    along = axes_of(a, range(-len(lengths), 0) if axes is None and lengths else axes)
    if not along and kind in ("FFT", "IFFT"):
        return a
    x = widen(promote_inexact(a)[0])
    if kind == "RFFT" and x.dtype.kind == "c":
        raise InvalidArgumentError(f"expected real numbers, got {x.dtype}; use np.fft.fft")
    given = [x.shape[d] for d in along]
    if kind == "IRFFT":
        given[-1] = 2 * (given[-1] - 1)
    points = as_ints(
        [m if n in (None, -1) else n for m, n in zip(given, lengths or given, strict=True)]
    )
    if min(points, default=0) < 1:
        raise InvalidArgumentError(f"every axis needs at least one point, got {points}")
    last = range(-len(along), 0)
    x = np.moveaxis(x if kind == "RFFT" else x.astype(np.result_type(x, 1j)), along, last)
    x = _crop_or_pad(x, (*points[:-1], points[-1] // 2 + 1) if kind == "IRFFT" else points)
    x = np.moveaxis(_transform_last_axes(kind, x, points), last, along)
    scale = math.prod(points) ** (_NORMS[norm] if kind.startswith("I") else -_NORMS[norm])
    return x if scale == 1 else x * scale


def _crop_or_pad(x: Tensor, last: Sequence[int]) -> Tensor:
    """Gives the last axes these lengths, by cropping or by padding with zeros."""
    shape = (*x.shape[: x.ndim - len(last)], *last)
    return apply(padded, x, value=0, paddings=[(0, new - old) for old, new in zip(x.shape, shape)])


def _transform_last_axes(kind: str, x: Tensor, points: tuple[int, ...]) -> Tensor:
    if len(points) <= _MAX_AXES:
        return apply(fft_op, x, fft_type=kind, fft_length=points)
    first = [-len(points)]
    if kind.startswith("I"):
        return _transform_last_axes(kind, _transform("IFFT", x, None, first, None), points[1:])
    return _transform("FFT", _transform_last_axes(kind, x, points[1:]), None, first, None)


def _define_transforms(kind: str) -> None:
    """Registers the forms of one transform for one, two and any number of axes."""

    @implements(f"np.fft.{kind.lower()}")
    def one(a: Tensor, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
        if n == -1:  # only `s` takes that for the axis's own length
            raise InvalidArgumentError("n must be at least 1, got -1")
        return _transform(kind, a, [n], axis, norm)

    @implements(f"np.fft.{kind.lower()}2")
    def two(
        a: Tensor, s: Sequence[int] | None = None, axes: Axes = (-2, -1), norm: str | None = None
    ) -> Tensor:
        return _transform(kind, a, s, axes, norm)

    @implements(f"np.fft.{kind.lower()}n")
    def many(
        a: Tensor, s: Sequence[int] | None = None, axes: Axes = None, norm: str | None = None
    ) -> Tensor:
        return _transform(kind, a, s, axes, norm)


for _kind in ("FFT", "IFFT", "RFFT", "IRFFT"):
    _define_transforms(_kind)

_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "forward": "backward"}


@implements("np.fft.hfft")
def hfft(a: Tensor, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    return _transform("IRFFT", a.conj(), [n], axis, _OPPOSITE_NORMS.get(norm, norm))


@implements("np.fft.ihfft")
def ihfft(a: Tensor, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    return _transform("RFFT", a, [n], axis, _OPPOSITE_NORMS.get(norm, norm)).conj()


@implements("np.fft.fftshift")
def fftshift(x: Tensor, axes: Axes = None) -> Tensor:
    return np.roll(x, [x.shape[d] // 2 for d in axes_of(x, axes)], axes_of(x, axes))


@implements("np.fft.ifftshift")
def ifftshift(x: Tensor, axes: Axes = None) -> Tensor:
    return np.roll(x, [-(x.shape[d] // 2) for d in axes_of(x, axes)], axes_of(x, axes))
