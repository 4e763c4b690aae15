"""Reductions and running reductions, and the ufunc methods that implement them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from compiler.errors import InvalidArgumentError
from compiler.hlo.attributes import WindowDimension
from compiler.numpy_errors import DomainError, OutOfRangeError
from compiler.ops import elementwise as ops
from compiler.ops.pooling.records import reduce_window
from compiler.ops.reduction import identity_of, reduced
from compiler.ops.structure import reducer, replace_dim
from replica.frontend.numpy.creation import positions
from replica.frontend.numpy.indexing import axis_index
from replica.frontend.numpy.shapes import Axes, axes_of, resolve_axis
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.checks import require
from replica.frontend.tracer.operands import apply, as_traced, expand
from replica.frontend.tracer.overrides import implements
from replica.frontend.tracer.promotion import widen
from replica.frontend.tracer.storage import MaybeArray, Tensor, element_type_of
from replica.frontend.transforms.control import scan

# The ufuncs that may be applied in any order. The others are applied by a loop.
_ASSOCIATIVE: dict[np.ufunc, ops.ScalarOp] = {
    np.add: ops.add,
    np.multiply: ops.multiply,
    np.maximum: ops.maximum,
    np.minimum: ops.minimum,
    np.logical_and: ops.and_,
    np.logical_or: ops.or_,
    np.logical_xor: ops.xor,
    np.bitwise_and: ops.and_,
    np.bitwise_or: ops.or_,
    np.bitwise_xor: ops.xor,
}


def _as_accumulator(ufunc: np.ufunc, x: ArrayLike, dtype: Any) -> Tensor:
    """Converts `x` to the type in which NumPy reduces it: small integers are summed as int64."""
    x = as_traced(x)
    return as_traced(x, ufunc.reduce(np.ones(1, x.dtype), dtype=dtype).dtype)


def keep_dims(result: Tensor, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    """Gives the result of reducing `x` a 1 for each reduced axis, if `keepdims` is true."""
    if not keepdims:
        return result
    return result.reshape([1 if d in axes else n for d, n in enumerate(x.shape)])


@implements("np.ufunc.reduce")
def reduce(
    ufunc: np.ufunc,
    array: ArrayLike,
    axis: Axes = 0,
    dtype: Any = None,
    *,
    keepdims: bool = False,
    initial: MaybeArray = None,
    where: ArrayLike = True,
) -> Tensor:
    x = _as_accumulator(ufunc, array, dtype)
    axes = () if not x.ndim and axis in (0, -1) else axes_of(x, axis)
    ufunc.reduce(np.ones((1,) * x.ndim, x.dtype), axes)  # some refuse several axes
    needs_start = where is not True or any(x.shape[d] == 0 for d in axes)
    if needs_start and initial is None and ufunc.identity is None:
        raise InvalidArgumentError(
            f"{ufunc.__name__} has no identity, so with where= or over an empty axis (the shape is "
            f"{x.shape}) it needs initial="
        )
    if ufunc in _ASSOCIATIVE:
        op = _ASSOCIATIVE[ufunc]
        if where is not True:
            x = np.where(expand(where, x.shape), x, Traced(identity_of(op, element_type_of(x))))
        result = apply(reduced, x if initial is None else widen(x), op=op, axes=sorted(axes))
        if x.dtype.kind == "c" and x.size and ufunc in (np.maximum, np.minimum):
            result = _prefer_first_nan(merge_axes(x, axes), result)
        if initial is not None:
            result = as_traced(ufunc(widen(as_traced(initial, x.dtype)), result), x.dtype)
    else:
        start = ufunc.identity if initial is None else initial
        rows = merge_axes(_as_loop_type(ufunc, x), axes)
        wanted = merge_axes(expand(where, x.shape), axes)
        result = as_traced(_fold(ufunc, rows, start, wanted), x.dtype)
    return keep_dims(result, x, axes, keepdims)


def _prefer_first_nan(rows: Tensor, others: Tensor) -> Tensor:
    """Makes the first complex NaN the extreme, as in NumPy. The ops order it by its parts."""
    first = np.take_along_axis(rows, np.isnan(rows).argmax(0, keepdims=True), 0)[0]
    return np.where(np.isnan(first), first, others)


def merge_axes(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Moves these axes to the front, and merges them into one."""
    moved = np.moveaxis(x, axes, range(len(axes)))
    return moved.reshape(int(np.prod(moved.shape[: len(axes)])), *moved.shape[len(axes) :])


def _as_loop_type(ufunc: np.ufunc, x: Tensor) -> Tensor:
    """Converts `x` to the type of a loop's total, which for half floats is float32."""
    return x if ufunc is np.nextafter else widen(x)


def _fold(ufunc: np.ufunc, rows: Tensor, start: MaybeArray, wanted: Tensor) -> Tensor:
    def step(total: Tensor, row: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        return np.where(row[1], ufunc(total, row[0]), total), None

    if start is None:
        return scan(step, rows[0], (rows[1:], wanted[1:]))[0]
    return scan(step, expand(as_traced(start, rows.dtype), rows.shape[1:]), (rows, wanted))[0]


@implements("np.ufunc.accumulate")
def accumulate(ufunc: np.ufunc, array: Tensor, axis: int | None = 0, dtype: Any = None) -> Tensor:
    if axis is None and np.ndim(array) > 1:
        raise InvalidArgumentError(f"an array of shape {np.shape(array)} needs axis=")
    x, axis = resolve_axis(_as_accumulator(ufunc, array, dtype), axis)
    length = x.shape[axis]
    if length < 2:
        return x
    # Of the running reductions of floats, only the sum has a gradient as a window.
    if ufunc not in _ASSOCIATIVE or (ufunc is not np.add and x.dtype.kind not in "biu"):
        rows = np.moveaxis(_as_loop_type(ufunc, x), axis, 0)
        _, totals = scan(lambda total, row: (ufunc(total, row),) * 2, rows[0], rows[1:])
        return as_traced(np.moveaxis(np.concatenate([rows[:1], totals]), 0, axis), x.dtype)
    window = [WindowDimension(1)] * x.ndim
    window[axis] = WindowDimension(length, low=length - 1)
    return reduce_windows(_ASSOCIATIVE[ufunc], x, window)


def reduce_windows(op: ops.ScalarOp, x: Tensor, window: list[WindowDimension]) -> Tensor:
    start, combine = Traced(identity_of(op, element_type_of(x))), reducer(op, element_type_of(x))
    return apply(reduce_window, x, start, window=tuple(window), to_apply=combine)


@implements("np.ufunc.outer")
def outer(ufunc: np.ufunc, a: ArrayLike, b: ArrayLike, **keywords: Any) -> Tensor:
    a, b = as_traced(a), as_traced(b)
    return ufunc(a.reshape(a.shape + (1,) * b.ndim), b, **keywords)


@implements("np.ufunc.reduceat")
def reduceat(
    ufunc: np.ufunc, array: ArrayLike, indices: Any, axis: int = 0, dtype: Any = None
) -> Tensor:
    x, axis = resolve_axis(array, axis)
    starts = np.asarray(indices).tolist()
    if not all(0 <= start < x.shape[axis] for start in starts):
        raise OutOfRangeError(f"the indices must be in [0, {x.shape[axis]}), got {starts}")
    pieces = (slice(a, max(b, a + 1)) for a, b in zip(starts, [*starts[1:], x.shape[axis]]))
    return np.stack([reduce(ufunc, x[axis_index(axis, s)], axis, dtype) for s in pieces], axis)


def _replace_nan(x: ArrayLike, value: float | None) -> Tensor:
    x = as_traced(x)
    return x if value is None or x.dtype.kind in "biu" else np.where(np.isnan(x), value, x)


def _make_reduction(ufunc: np.ufunc, nan: float | None = None) -> Callable[..., Tensor]:
    def total(
        a: Tensor,
        axis: Axes = None,
        dtype: Any = None,
        *,
        keepdims: bool = False,
        initial: MaybeArray = None,
        where: ArrayLike = True,
    ) -> Tensor:
        x = _replace_nan(a, nan)
        return reduce(ufunc, x, axis, dtype, keepdims=keepdims, initial=initial, where=where)

    return total


implements("np.sum")(_make_reduction(np.add))
implements("np.prod")(_make_reduction(np.multiply))
implements("np.max", "np.amax")(_make_reduction(np.maximum))
implements("np.min", "np.amin")(_make_reduction(np.minimum))
implements("np.all")(_make_reduction(np.logical_and))
implements("np.any")(_make_reduction(np.logical_or))
implements("np.nansum")(_make_reduction(np.add, nan=0))
implements("np.nanprod")(_make_reduction(np.multiply, nan=1))


def _nan_extreme(
    ufunc: np.ufunc, worst: float, a: Tensor, axis: Any = None, **keywords: Any
) -> Tensor:
    result = reduce(ufunc, _replace_nan(a, worst), axis, **keywords)
    if a.dtype.kind in "biu" or keywords.get("initial") is not None:
        return result
    return np.where(np.isnan(a).all(axis, keepdims=keywords.get("keepdims", False)), np.nan, result)


implements("np.nanmax")(functools.partial(_nan_extreme, np.maximum, -np.inf))
implements("np.nanmin")(functools.partial(_nan_extreme, np.minimum, np.inf))


@implements("np.ptp")
def ptp(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)


@implements("np.count_nonzero")
def count_nonzero(a: Tensor, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return a.astype(bool).sum(axis, keepdims=keepdims)


def _arg_extreme(
    ufunc: np.ufunc, nan: Any, a: Tensor, axis: int | None = None, *, keepdims: bool = False
) -> Tensor:
    """`argmax` or one of its kin, from two plain reductions, which vectorise."""
    x, along = resolve_axis(_replace_nan(a, nan), axis)
    if not x.shape[along]:
        raise InvalidArgumentError(f"an empty axis has no extreme, and the shape is {a.shape}")
    if nan is not None:
        is_number = ~np.isnan(resolve_axis(a, axis)[0])
        message = "All-NaN slice encountered; replace NaN first, with np.nan_to_num"
        require(is_number.any(along), DomainError, message)
    found = (x == reduce(ufunc, x, along, keepdims=True)) | np.isnan(x)
    first = np.where(found, positions(x.shape, along), x.shape[along]).min(along)
    return keep_dims(first.astype(np.intp), a, axes_of(a, axis), keepdims)


implements("np.argmax")(functools.partial(_arg_extreme, np.maximum, None))
implements("np.argmin")(functools.partial(_arg_extreme, np.minimum, None))
implements("np.nanargmax")(functools.partial(_arg_extreme, np.maximum, -np.inf))
implements("np.nanargmin")(functools.partial(_arg_extreme, np.minimum, np.inf))


def _running(ufunc: np.ufunc, nan: Any, a: Tensor, axis: Any = None, dtype: Any = None) -> Tensor:
    return accumulate(ufunc, *resolve_axis(_replace_nan(a, nan), axis), dtype)


def _cumulative(
    ufunc: np.ufunc, x: Tensor, axis: Any = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """A running reduction in the array API's form, which does not flatten."""
    totals, axis = resolve_axis(accumulate(ufunc, x, axis, dtype), axis or 0)
    if not include_initial:
        return totals
    start = np.full_like(totals, ufunc.identity, shape=replace_dim(totals.shape, axis, 1))
    return np.concatenate([start, totals], axis)


implements("np.cumsum")(functools.partial(_running, np.add, None))
implements("np.cumprod")(functools.partial(_running, np.multiply, None))
implements("np.nancumsum")(functools.partial(_running, np.add, 0))
implements("np.nancumprod")(functools.partial(_running, np.multiply, 1))
implements("np.cumulative_sum")(functools.partial(_cumulative, np.add))
implements("np.cumulative_prod")(functools.partial(_cumulative, np.multiply))


@implements("np.apply_along_axis", order="?")
def apply_along_axis(
    func1d: Callable[..., Tensor], axis: int, arr: ArrayLike, *arguments: Any, **keywords: Any
) -> Tensor:
    x, axis = resolve_axis(arr, axis)
    others = replace_dim(x.shape, axis)
    rows = np.moveaxis(x, axis, -1).reshape(int(np.prod(others)), x.shape[axis])
    _, results = scan(
        lambda _, row: (None, as_traced(func1d(row, *arguments, **keywords))), None, rows
    )
    added = range(results.ndim - 1)
    results = results.reshape(others + results.shape[1:])
    return np.moveaxis(results, [len(others) + d for d in added], [axis + d for d in added])
