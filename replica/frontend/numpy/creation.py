"""Functions that make an array from a shape, a pattern or another array's diagonal."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import S32, S64
from compiler.numpy_errors import DomainError
from compiler.ops.movement import iota_along, padded
from replica.frontend.numpy.shapes import as_ints, axes_of
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.checks import require
from replica.frontend.tracer.operands import apply, as_traced, asarray, broadcast_together, expand
from replica.frontend.tracer.overrides import implements
from replica.frontend.tracer.promotion import promote_inexact
from replica.frontend.tracer.storage import Tensor, strides_of
from replica.frontend.tracer.views import make_view


def positions(shape: Sequence[int], axis: int = 0) -> Tensor:
    """An iota: each element's index along one axis, as int32 if that holds it."""
    type = S32 if shape[axis] < S32.highest else S64
    return Traced(iota_along(Shape(type, shape), axis % len(shape)))


def _make_constant(name: str, *arguments: Any, **keywords: Any) -> Tensor:
    return as_traced(getattr(np, name)(*arguments, **keywords))


# These come here only when called with `like=traced`.
for _name in ("arange", "empty", "eye", "identity", "ones", "tri", "zeros"):
    implements(f"np.{_name}", order="C", gives_scalars=False)(
        functools.partial(_make_constant, _name.replace("empty", "zeros"))
    )
implements("np.array", order="K", gives_scalars=False)(
    lambda a, dtype=None, *, copy=None: as_traced(a, dtype)
)
implements("np.asarray", gives_views=True)(
    lambda a, dtype=None, *, copy=None: as_traced(a, dtype).copy() if copy else asarray(a, dtype)
)


@implements("np.full", order="C", gives_scalars=False)
def full(shape: Any, fill_value: ArrayLike, dtype: Any = None, order: str = "C") -> Tensor:
    return expand(as_traced(fill_value, dtype), as_ints(shape))


@implements("np.full_like", order="K", gives_scalars=False)
def full_like(
    a: ArrayLike, fill_value: ArrayLike, dtype: Any = None, order: str = "K", *, shape: Any = None
) -> Tensor:
    a = as_traced(a)
    dtype = a.dtype if dtype is None else dtype
    return full(a.shape if shape is None else shape, fill_value, dtype)


def _fill_like(value: int, a: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    return full_like(a, value, *arguments, **keywords)


for _name, _value in {"np.zeros_like": 0, "np.empty_like": 0, "np.ones_like": 1}.items():
    implements(_name, order="K", gives_scalars=False)(functools.partial(_fill_like, _value))


@implements("np.linspace", order="?")
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    start, stop = broadcast_together(*promote_inexact(start, stop))
    count = positions((operator.index(num), *start.shape))
    intervals = num - 1 if endpoint else num
    step = (stop - start) / max(intervals, 1)
    points = start + count.astype(start.dtype) * step
    if endpoint and num > 1:
        points = np.where(count == intervals, stop, points)
    if dtype is not None:
        points = (np.floor(points) if np.dtype(dtype).kind in "iu" else points).astype(dtype)
    points = np.moveaxis(points, 0, axis)
    return (points, step if intervals > 0 else np.nan) if retstep else points


@implements("np.logspace")
def logspace(
    start: ArrayLike,
    stop: ArrayLike,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10.0,
    dtype: Any = None,
) -> Tensor:
    start, stop, _ = broadcast_together(*promote_inexact(start, stop), base)
    return as_traced(np.power(base, linspace(start, stop, num, endpoint)), dtype)


@implements("np.geomspace")
def geomspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True, dtype: Any = None
) -> Tensor:
    start, stop, _ = broadcast_together(*promote_inexact(start, stop, np.float64(0)))
    require((start != 0) & (stop != 0), DomainError, "a geometric sequence cannot include zero")
    sign = np.sign(start)
    points = sign * logspace(np.log10(start / sign), np.log10(stop / sign), num, endpoint)
    points[:1] = start  # the ends are exact
    if endpoint and num > 1:
        points[-1] = stop
    return as_traced(points, dtype)


@implements("np.meshgrid", gives_views=True)
def meshgrid(*xi: Tensor, copy: bool = True, sparse: bool = False, indexing: str = "xy") -> Any:
    if indexing not in ("xy", "ij"):
        raise InvalidArgumentError(f"indexing must be 'xy' or 'ij', got {indexing!r}")
    axes = list(range(len(xi)))
    if indexing == "xy" and len(xi) > 1:
        axes[:2] = 1, 0
    lines = [
        asarray(x).reshape([-1 if d == axis else 1 for d in range(len(xi))])
        for x, axis in zip(xi, axes)
    ]
    grids = lines if sparse else np.broadcast_arrays(*lines)
    return tuple(x.copy() if copy else x for x in grids)


def _diagonal_offsets(shape: Sequence[int]) -> Tensor:
    """The diagonal that each element is on: its column less its row."""
    return positions(shape, -1) - positions(shape, -2)


def _triangle(is_kept: np.ufunc, m: Tensor, k: int = 0) -> Tensor:
    m = m if m.ndim > 1 else expand(m, m.shape * 2)
    return np.where(is_kept(_diagonal_offsets(m.shape), k), m, np.zeros_like(m))


implements("np.tril")(functools.partial(_triangle, np.less_equal))
implements("np.triu")(functools.partial(_triangle, np.greater_equal))


@implements("np.diagonal", gives_views=True)
def diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    matrices = np.moveaxis(a, axes_of(a, (axis1, axis2)), (-2, -1))
    *batch, down, across = strides_of(matrices)
    return make_view(matrices, lambda x: _read_diagonals(x, offset), None, [*batch, down + across])


def _read_diagonals(matrices: Tensor, offset: int) -> Tensor:
    *batch, rows, columns = matrices.shape
    row, column = max(-offset, 0), max(offset, 0)
    count = max(min(rows - row, columns - column), 0)
    flat = matrices.reshape(*batch, rows * columns)
    return flat[..., row * columns + column :: columns + 1][..., :count]


@implements("np.diag", gives_views=True)
def diag(v: Tensor, k: int = 0) -> Tensor:
    if v.ndim not in (1, 2):
        raise InvalidArgumentError(f"expected a vector or a matrix, got the shape {v.shape}")
    return diagonal(v, k) if v.ndim == 2 else diagflat(v, k).copy()


@implements("np.diagflat")
def diagflat(v: Tensor, k: int = 0) -> Tensor:
    rows = expand(v.ravel(), (v.size, v.size))
    square = np.where(_diagonal_offsets(rows.shape) == 0, rows, np.zeros_like(rows))
    above, below = max(k, 0), max(-k, 0)
    return apply(padded, square, value=0, paddings=[(below, above), (above, below)])


@implements("np.vander")
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    x = x.astype(np.promote_types(x.dtype, int))
    exponents = np.arange(len(x) if N is None else N).astype(x.dtype)
    return x[:, None] ** (exponents if increasing else exponents[::-1])
