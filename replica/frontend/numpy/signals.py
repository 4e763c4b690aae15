"""Functions of sampled signals: differences, convolution, interpolation, Fourier transforms."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from compiler.errors import InvalidArgumentError
from compiler.hlo.attributes import ConvolutionDimensions, WindowDimension
from compiler.numpy_errors import DomainError
from compiler.ops.convolution import convolution
from compiler.ops.fft import fft as fft_op
from compiler.ops.movement import padded
from compiler.ops.structure import replace_dim
from replica.frontend.numpy.indexing import get_clamped, slice_axis
from replica.frontend.numpy.shapes import Axes, as_ints, axes_of, resolve_axis
from replica.frontend.tracer.checks import require
from replica.frontend.tracer.operands import apply, as_traced, expand
from replica.frontend.tracer.overrides import implements
from replica.frontend.tracer.promotion import as_real, promote, promote_inexact, result_type, widen
from replica.frontend.tracer.storage import MaybeArray, Tensor


@implements("np.diff", gives_views=True)
def diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: MaybeArray = None, append: MaybeArray = None
) -> Tensor:
    x, axis = resolve_axis(a, axis)
    if n < 0:
        raise InvalidArgumentError(f"the order cannot be negative, got {n}")
    if n:
        parts = [as_traced(part) for part in (prepend, x, append) if part is not None]
        edge = replace_dim(x.shape, axis, 1)
        x = np.concatenate([part if part.ndim else expand(part, edge) for part in parts], axis)
    for _ in range(n):
        before, after = slice_axis(x, axis, 0, -1), slice_axis(x, axis, 1, None)
        x = after != before if x.dtype == bool else after - before
    return x


@implements("np.ediff1d")
def ediff1d(ary: ArrayLike, to_end: MaybeArray = None, to_begin: MaybeArray = None) -> Tensor:
    steps = diff(as_traced(ary).ravel())
    parts = [as_traced(part) for part in (to_begin, steps, to_end) if part is not None]
    if not all(np.can_cast(part.dtype, steps.dtype, "same_kind") for part in parts):
        raise InvalidArgumentError(f"to_begin and to_end must fit the array's type, {steps.dtype}")
    return np.concatenate([as_traced(part, steps.dtype) for part in parts], None)


@implements("np.gradient")
def gradient(f: ArrayLike, *spacings: ArrayLike, axis: Axes = None, edge_order: int = 1) -> Any:
    [y] = promote_inexact(f)
    axes = axes_of(y, axis)
    if edge_order not in (1, 2) or any(y.shape[d] <= edge_order for d in axes):
        raise InvalidArgumentError(
            f"edge_order must be 1 or 2 and below every length, got {edge_order} for {y.shape}"
        )
    spacings = spacings if len(spacings) > 1 else (spacings or (1,)) * len(axes)
    slopes = tuple(
        np.moveaxis(_slope(np.moveaxis(widen(y), d, -1), gaps, edge_order), -1, d).astype(y.dtype)
        for d, gaps in zip(axes, spacings, strict=True)
    )
    return slopes if len(slopes) > 1 else slopes[0]


def _slope(y: Tensor, spacing: ArrayLike, edge_order: int) -> Tensor:
    """The slope of the parabola through each three points along the last axis."""
    spacing = widen(promote_inexact(spacing)[0])
    if spacing.shape not in ((), y.shape[-1:]):
        raise InvalidArgumentError(
            f"a spacing is one number, or a coordinate for each of {y.shape[-1]} points, "
            f"got the shape {spacing.shape}"
        )
    # Coordinates are subtracted in their own precision, which may be greater than that of y.
    gaps = diff(spacing) if spacing.ndim else expand(spacing, [y.shape[-1] - 1])
    gaps = gaps.astype(y.dtype if gaps.dtype.kind == "c" else y.real.dtype)
    slopes = diff(y) / gaps
    bends = diff(slopes) / (gaps[1:] + gaps[:-1])
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * gaps[0], last + bends[..., -1:] * gaps[-1]
    inner = (y[..., 2:] - y[..., :-2]) / (gaps[1:] + gaps[:-1])
    if spacing.ndim:  # between even gaps the middle point has no weight, nor has a NaN there
        uneven = slopes[..., :-1] + bends * gaps[:-1]
        inner = np.where((gaps == gaps[0]).all() & ~np.isfinite(uneven), inner, uneven)
    return np.concatenate([first, inner, last], -1)


@implements("np.trapezoid")
def trapezoid(
    y: ArrayLike, x: MaybeArray = None, dx: Tensor | float = 1.0, axis: int = -1
) -> Tensor:
    if x is not None:
        dx = diff(x) if np.ndim(x) == 1 else np.moveaxis(diff(x, axis=axis), axis, -1)
    y = np.moveaxis(as_traced(y), axis, -1)
    return (dx * (y[..., 1:] + y[..., :-1]) / 2.0).sum(-1)


@implements("np.unwrap")
def unwrap(
    p: ArrayLike,
    discont: Tensor | float | None = None,
    axis: int = -1,
    *,
    period: Tensor | float = 2 * np.pi,
) -> Tensor:
    x, axis = resolve_axis(as_real("angles", p), axis)
    steps, dtype = diff(x, axis=axis), result_type(x, period)
    if dtype.kind == "u":
        raise InvalidArgumentError(f"{dtype} cannot hold a step down; convert it to a signed type")
    half, is_even = (period // 2, period % 2 == 0) if dtype.kind in "iu" else (period / 2, True)
    wrapped = (steps + half) % period - half
    wrapped = np.where(is_even & (wrapped == -half) & (steps > 0), half, wrapped)
    is_small = abs(steps) < (period / 2 if discont is None else discont)
    corrections = np.where(is_small, 0, wrapped - steps)
    return as_traced(x + np.cumulative_sum(corrections, axis=axis, include_initial=True), dtype)


_ONE_CHANNEL = ConvolutionDimensions(0, 1, (2,), 1, 0, (2,), 0, 1, (2,))


@implements("np.convolve")
def convolve(a: Tensor, v: Tensor, mode: str = "full") -> Tensor:
    signal, kernel = sorted(_as_vectors(a, v), key=len, reverse=True)
    return _correlate(signal, kernel[::-1], mode)


@implements("np.correlate")
def correlate(a: Tensor, v: Tensor, mode: str = "valid") -> Tensor:
    a, v = _as_vectors(a, v)
    v = v.conj().astype(v.dtype)
    return _correlate(a, v, mode) if len(a) >= len(v) else _correlate(v, a, mode)[::-1]


def _as_vectors(*arrays: Tensor) -> list[Tensor]:
    vectors = [np.atleast_1d(x) for x in promote(*map(as_traced, arrays))]
    if any(x.ndim != 1 or not x.size for x in vectors):
        shapes = " and ".join(str(x.shape) for x in vectors)
        raise InvalidArgumentError(f"expected vectors with elements, got {shapes}; see nn.conv")
    return vectors


def _correlate(signal: Tensor, kernel: Tensor, mode: str) -> Tensor:
    size = len(kernel)
    edges = {"full": (size - 1, size - 1), "same": (size // 2, (size - 1) // 2), "valid": (0, 0)}
    if mode not in edges:
        raise InvalidArgumentError(f"the mode must be 'full', 'same' or 'valid', got {mode!r}")
    window = (WindowDimension(size, 1, *edges[mode]),)
    operands = signal[None, None], kernel[None, None]
    return apply(convolution, *operands, window=window, dim_labels=_ONE_CHANNEL).ravel()


@implements("np.interp")
def interp(
    x: Tensor,
    xp: Tensor,
    fp: ArrayLike,
    left: MaybeArray = None,
    right: MaybeArray = None,
    period: Any = None,
) -> Tensor:
    x, xp = (as_traced(as_real("points", points), np.float64) for points in (x, xp))
    fp = as_traced(fp, np.result_type(as_traced(fp), np.float64))
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise InvalidArgumentError(
            f"xp and fp must be equal vectors, got {xp.shape} and {fp.shape}"
        )
    if period is not None:
        require(period != 0, DomainError, "the period cannot be 0; leave it out for none")
        period, left, right = abs(period), None, None
        order = np.argsort(xp % period)
        x, xp, fp = x % period, (xp % period)[order], np.pad(fp[order], 1, "wrap")
        xp = np.concatenate([xp[-1:] - period, xp, xp[:1] + period])
    inside = _interpolate(x, xp, fp) if len(xp) > 1 else fp[0]
    ends = fp[0] if left is None else left, fp[-1] if right is None else right
    return np.select([x < xp[0], x > xp[-1], x == xp[-1]], [*ends, fp[-1]], inside)


def _interpolate(x: Tensor, xp: Tensor, fp: Tensor) -> Tensor:
    """Evaluates the line between the two samples around each x."""
    low = np.clip(np.searchsorted(xp, x, side="right") - 1, 0, len(xp) - 2)
    x0, x1, f0, f1 = (get_clamped(table, low + side) for table in (xp, fp) for side in (0, 1))
    slope = (f1 - f0) / np.where(x0 == x1, 1, x1 - x0)
    line = f0 + (x - x0) * slope
    # Beside a sample that is not finite, NumPy tries these in turn.
    rescued = np.where((x == x0) | (f0 == f1), f0, f1 + (x - x1) * slope)
    return np.where(np.isnan(line) & ~np.isnan(x), rescued, line)


@implements("np.polyfit")
def polyfit(x: ArrayLike, y: ArrayLike, deg: int, *, w: MaybeArray = None) -> Tensor:
    if deg < 0:
        raise InvalidArgumentError(f"the degree cannot be negative, got {deg}")
    x, values, _ = promote_inexact(x, y, np.float64(0))
    powers = np.vander(x, deg + 1)
    if w is not None:
        powers, values = (powers.T * w).T, (values.T * w).T
    scale = np.linalg.norm(powers, axis=0)  # columns of one size are far better conditioned
    return (np.linalg.lstsq(powers / scale, values)[0].T / scale).T


@implements("np.polyval")
def polyval(p: ArrayLike, x: ArrayLike) -> Tensor:
    coefficients, x = promote(as_traced(p), as_traced(x))
    result = np.zeros_like(x)
    for coefficient in coefficients:
        result = result * x + coefficient
    return result


_MAX_AXES = 3  # of one instruction
# The power of the number of points by which each norm divides a forward transform.
_NORMS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def _transform(
    kind: str, a: Tensor, s: Any = None, axes: Axes = None, norm: str | None = None
) -> Tensor:
    """The form for any number of axes, whose lengths are `s`."""
    if norm not in _NORMS:
        raise InvalidArgumentError(f"norm must be 'backward', 'ortho' or 'forward', got {norm!r}")
    along = axes_of(a, range(-len(s), 0) if axes is None and s else axes)
    if not along and kind in ("FFT", "IFFT"):
        return a
    x = widen(promote_inexact(a)[0])
    if kind == "RFFT" and x.dtype.kind == "c":
        raise InvalidArgumentError(f"expected real numbers, got {x.dtype}; use np.fft.fft")
    given = [x.shape[d] for d in along]
    if kind == "IRFFT":
        given[-1] = 2 * (given[-1] - 1)
    pairs = zip(given, s or given, strict=True)
    points = as_ints([m if n in (None, -1) else n for m, n in pairs])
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
        return _transform_last_axes(kind, _transform("IFFT", x, axes=first), points[1:])
    return _transform("FFT", _transform_last_axes(kind, x, points[1:]), axes=first)


def _transform_one(
    kind: str, a: Tensor, n: int | None = None, axis: int = -1, norm: str | None = None
) -> Tensor:
    if n == -1:  # only `s` takes that for the axis's own length
        raise InvalidArgumentError("n must be at least 1, got -1")
    return _transform(kind, a, [n], axis, norm)


def _transform_two(
    kind: str, a: Tensor, s: Any = None, axes: Axes = (-2, -1), norm: Any = None
) -> Tensor:
    return _transform(kind, a, s, axes, norm)


for _kind in ("FFT", "IFFT", "RFFT", "IRFFT"):
    for _suffix, _form in {"": _transform_one, "2": _transform_two, "n": _transform}.items():
        implements(f"np.fft.{_kind.lower()}{_suffix}")(functools.partial(_form, _kind))

_OPPOSITE_NORMS = {None: "forward", "backward": "forward", "forward": "backward"}


@implements("np.fft.hfft")
def hfft(a: Tensor, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    return _transform("IRFFT", a.conj(), [n], axis, _OPPOSITE_NORMS.get(norm, norm))


@implements("np.fft.ihfft")
def ihfft(a: Tensor, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tensor:
    return _transform("RFFT", a, [n], axis, _OPPOSITE_NORMS.get(norm, norm)).conj()


def _shift_halfway(sign: int, x: Tensor, axes: Axes = None) -> Tensor:
    return np.roll(x, [sign * (x.shape[d] // 2) for d in axes_of(x, axes)], axes_of(x, axes))


implements("np.fft.fftshift")(functools.partial(_shift_halfway, 1))
implements("np.fft.ifftshift")(functools.partial(_shift_halfway, -1))
