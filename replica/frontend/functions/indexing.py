"""Reading and writing by index. One out of bounds reads the nearest element and writes nothing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.attributes import Range
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.types import S32
from compiler.ops.boxes import dynamic_slice, dynamic_update_slice
from compiler.ops.indexing import gather, overwriter, scatter, taken_along
from compiler.ops.movement import padded, reshaped, resized, reversed_along, slice_
from compiler.ops.structure import scalar
from replica.frontend.array import Tensor, Traced
from replica.frontend.functions.creation import positions
from replica.frontend.functions.shapes import view_of
from replica.frontend.keys import Selection, from_the_front, selection_of
from replica.frontend.masks import Picked, row_shape
from replica.frontend.operands import (
    along_one,
    apply,
    holds_traced,
    on_axis,
    promoted,
    stretched,
    traced,
)
from replica.frontend.registry import implements
from replica.frontend.tracing import trace_within
from replica.frontend.variables import assign, element_type_of, is_weak, sharing_of


@implements("indexing", gives_views=True)
def getitem(x: Tensor, key: Any) -> Tensor:
    if _is_traced_mask(key):
        return Picked.of(x, key)
    selection = selection_of(key, x.shape)
    if not selection.is_basic:
        return _read(x, selection)
    return view_of(
        x,
        lambda base: _read(base, selection),
        lambda base, new: _written(base, selection, new, None),
        is_contiguous=_is_contiguous(selection, x.shape),
        key=key,
    )


def _is_traced_mask(key: Any) -> bool:
    return isinstance(key, Traced) and key.dtype == bool


@implements("item assignment")
def setitem(x: Tensor, key: Any, value: Tensor) -> None:
    view = sharing_of(value)
    if not (view and view.base is x and view.key is key):  # the second half of `x[key] += y`
        assign(x, updated(x, key, value, None))


def _assignable(target: Tensor) -> Tensor:
    if not isinstance(target, Traced):
        raise InvalidArgumentError(
            "a NumPy array cannot hold traced values; first wrap it in replica.asarray, or write "
            "a = a + x for a += x, and np.broadcast_to(traced, shape) for np.full(shape, traced)"
        )
    return target


@implements("np.copyto")
def copyto(dst: Tensor, src: Tensor, casting: str = "same_kind", where: Tensor = True) -> None:
    new = traced(src, dst.dtype if is_weak(src) else None).astype(dst.dtype, casting=casting)
    new = new if where is True else np.where(where, new, dst)
    assign(_assignable(dst), stretched(new, dst.shape))


@implements("np.fill_diagonal")
def fill_diagonal(a: Tensor, val: Tensor) -> None:
    count = min(a.shape)
    _assignable(a)[(np.arange(count),) * a.ndim] = np.resize(traced(val), count)


@implements("np.put")
def put(a: Tensor, ind: Any, v: Tensor) -> None:
    flat = _assignable(a).flatten()
    if not _is_traced_mask(ind):
        v = np.resize(traced(v, a.dtype), selection_of(ind, flat.shape).shape)
    assign(a, updated(flat, ind, v, None).reshape(a.shape))


@implements("np.putmask")
def putmask(a: Tensor, mask: Tensor, values: Tensor) -> None:
    new = np.resize(traced(values, a.dtype), a.shape)
    copyto(a, new, where=traced(mask).reshape(a.shape))


@implements("np.ufunc.at")
def at(ufunc: np.ufunc, a: Tensor, indices: Any, b: Tensor) -> None:
    assign(_assignable(a), updated(a, indices, b, ufunc))


@implements(".at[]")
def updated(x: Tensor, key: Any, value: Tensor, combine: np.ufunc | None) -> Tensor:
    if _is_traced_mask(key):
        return _masked(x, key, value, combine)
    new = traced(value, x.dtype)
    if combine is np.subtract:  # the same bits, and a scatter that adds has a gradient
        new, combine = -new, np.add
    selection = selection_of(key, x.shape)
    extra = max(new.ndim - len(selection.shape), 0)
    if set(new.shape[:extra]) == {1}:
        new = new.reshape(new.shape[extra:])
    return _written(x, selection, stretched(new, selection.shape), combine)


def _masked(x: Tensor, mask: Tensor, value: Tensor, combine: np.ufunc | None) -> Tensor:
    rest = row_shape(x, mask)
    if isinstance(value, Picked):
        value = value.spread(mask, x.ndim)
    elif set((shape := traced(value).shape)[: -len(rest) or None]) - {1}:
        raise InvalidArgumentError(
            f"how many values a traced mask takes is unknown, so {shape} cannot be assigned; "
            "write np.where(mask, values, x)"
        )
    value = traced(value, x.dtype)
    new = value if combine is None else combine(x, value).astype(x.dtype)
    return np.where(mask.reshape(mask.shape + (1,) * len(rest)), new, x)


def _is_contiguous(selection: Selection, shape: tuple[int, ...]) -> bool:
    lengths = _window(selection)
    first = next((axis for axis, n in enumerate(lengths) if n > 1), len(shape))
    forward = all(r.step == 1 or len(r) < 2 for r in selection.ranges)
    return forward and lengths[first + 1 :] == shape[first + 1 :]


def _window(selection: Selection) -> tuple[int, ...]:
    """How much of each axis one set of starts selects."""
    return tuple(
        selection.lengths.get(axis, min(len(r), 1)) if axis in selection.starts else len(r)
        for axis, r in enumerate(selection.ranges)
    )


def _ascending(ranges: list[range]) -> tuple[list[Range], list[int]]:
    """The same elements as ranges that count up, and the axes that then need reversing."""
    rising = [r if r.step > 0 else r[::-1] for r in ranges]
    plain = [
        Range(r[0], r[-1] + 1, r.step if len(r) > 1 else 1) if r else Range(0, 0) for r in rising
    ]
    return plain, [axis for axis, r in enumerate(ranges) if r.step < 0 and len(r) > 1]


def _region(x: Tensor, ranges: list[range]) -> Tensor:
    rising, falling = _ascending(ranges)
    if tuple(map(len, ranges)) != x.shape:
        x = apply(slice_, x, slice=tuple(rising))
    return apply(reversed_along, x, axes=falling)


def _with_region(x: Tensor, ranges: list[range], region: Tensor) -> Tensor:
    rising, falling = _ascending(ranges)
    region = apply(reversed_along, region, axes=falling)
    if region.shape == x.shape:
        return region
    if any(r.stride > 1 for r in rising):
        spread = functools.partial(
            apply, padded, value=0, paddings=[(0, 0, r.stride - 1) for r in rising]
        )
        between = _region(x, [range(r.start, r.limit) for r in rising])
        region = np.where(spread(np.ones_like(region, bool)), spread(region), between)
    return apply(dynamic_update_slice, x, region, *(Traced(scalar(S32, r.start)) for r in rising))


def _lookup(
    selection: Selection,
) -> tuple[Tensor, tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """For a gather or scatter: the starts, the axes without a window, the dimensions that the
    windows have in the result, and that result's shape."""
    starts = np.stack([stretched(x, selection.picked) for x in selection.starts.values()], -1)
    single = {*selection.starts, *selection.dropped} - selection.lengths.keys()
    sizes = [n for axis, n in enumerate(_window(selection)) if axis not in single]
    at, rank = selection.position, len(selection.picked)
    offsets = tuple(d if d < at else d + rank for d in range(len(sizes)))
    return starts, tuple(sorted(single)), offsets, (*sizes[:at], *selection.picked, *sizes[at:])


def _read(x: Tensor, selection: Selection) -> Tensor:
    if 0 in selection.shape:
        return np.zeros_like(x, shape=selection.shape)
    x, window = _region(x, selection.ranges), _window(selection)
    if selection.starts and not selection.picked:
        starts = promoted(*(selection.starts.get(axis, 0) for axis in range(x.ndim)))
        x = apply(dynamic_slice, x, *starts, dynamic_slice_sizes=window)
    elif selection.starts:
        indices, single, offsets, _ = _lookup(selection)
        x = apply(
            gather,
            x,
            indices,
            offset_dims=offsets,
            collapsed_slice_dims=single,
            start_index_map=tuple(selection.starts),
            index_vector_dim=indices.ndim - 1,
            slice_sizes=window,
        )
    return apply(reshaped, x, dims=selection.shape)


def _written(x: Tensor, selection: Selection, value: Tensor, combine: np.ufunc | None) -> Tensor:
    if 0 in selection.shape:
        return x
    if selection.starts:
        indices, single, offsets, shape = _lookup(selection)
        region = apply(
            scatter,
            _region(x, selection.ranges),
            indices,
            value.reshape(shape),
            update_window_dims=offsets,
            inserted_window_dims=single,
            scatter_dims_to_operand_dims=tuple(selection.starts),
            index_vector_dim=indices.ndim - 1,
            unique_indices=not selection.picked,
            to_apply=overwriter(element_type_of(x)) if combine is None else combiner(combine, x),
        )
    else:
        region = value.reshape(_window(selection))
        if combine is not None:
            region = combine(_region(x, selection.ranges), region).astype(x.dtype)
    return _with_region(x, selection.ranges, region)


def combiner(ufunc: np.ufunc, like: Tensor) -> Computation:
    """The ufunc as a computation over two scalars of an array's type."""
    shape = Shape(like.dtype)
    function = trace_within(lambda a, b: ufunc(a, b).astype(like.dtype), shape, shape).computation
    return Computation(ufunc.__name__, function.parameters, function.root.operands[0])


@implements("np.take")
def take(a: Tensor, indices: Tensor, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    x, axis = along_one(a, axis)
    indices = traced(indices) if holds_traced(indices) else np.asarray(indices, int)
    if mode == "wrap":
        indices = indices % x.shape[axis]
    elif mode == "clip":
        indices = np.clip(indices, 0, x.shape[axis] - 1)
    return x[on_axis(axis, indices)]


def _beside(x: Tensor, indices: Tensor, axis: int) -> tuple[int, ...]:
    """The shape to which the indices of `take_along_axis` and the array's other axes broadcast."""
    if indices.ndim != x.ndim or indices.dtype.kind not in "iu":
        raise InvalidArgumentError(
            f"the indices must be integers with as many axes as {x.shape}, "
            f"got {indices.dtype} of shape {indices.shape}"
        )
    return np.broadcast_shapes(resized(x.shape, axis, 1), indices.shape)


@implements("np.take_along_axis")
def take_along_axis(arr: Tensor, indices: Tensor, axis: int | None = -1) -> Tensor:
    (x, axis), indices = along_one(arr, axis), traced(indices)
    shape, length = _beside(x, indices, axis), x.shape[axis]
    indices = stretched(from_the_front(indices, length), shape)
    return apply(taken_along, stretched(x, resized(shape, axis, length)), indices, axis=axis)


@implements("np.put_along_axis")
def put_along_axis(arr: Tensor, indices: Tensor, values: Tensor, axis: int) -> None:
    (x, axis), indices = along_one(_assignable(arr), axis), traced(indices)
    shape = _beside(x, indices, axis)
    x[tuple(indices if d == axis else positions(shape, d) for d in range(x.ndim))] = values


@implements("np.compress")
def compress(condition: Any, a: Tensor, axis: int | None = None) -> Tensor:
    return take(a, np.flatnonzero(condition), axis)


@implements("np.ix_")
def ix_(*args: Tensor) -> tuple[Tensor, ...]:
    vectors = [traced(x) if holds_traced(x) else np.ix_(x)[0] for x in args]
    if any(x.ndim != 1 or x.dtype.kind not in "iu" for x in vectors):
        raise InvalidArgumentError(f"traced indices must be vectors of integers, got {args}")
    return tuple(x.reshape(resized((1,) * len(args), d, len(x))) for d, x in enumerate(vectors))


def _of_the_shape_alone(function: Callable[..., Any]) -> None:
    @implements(f"np.{function.__name__}")
    def implementation(arr: Tensor, *arguments: Any, **keywords: Any) -> Any:
        return function(np.broadcast_to(0, arr.shape), *arguments, **keywords)


_of_the_shape_alone(np.diag_indices_from)
_of_the_shape_alone(np.tril_indices_from)
_of_the_shape_alone(np.triu_indices_from)


@implements("np.unravel_index")
def unravel_index(indices: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, ...]:
    rest, coordinates = indices.astype(np.int64), []
    for length in reversed(shape):
        rest, coordinate = divmod(rest, length)
        coordinates.append(coordinate)
    return tuple(reversed(coordinates))


@implements("np.ravel_multi_index")
def ravel_multi_index(multi_index: Any, dims: tuple[int, ...]) -> Tensor:
    flat = traced(0, np.int64)
    for index, length in zip(multi_index, dims, strict=True):
        flat = flat * length + np.clip(traced(index, np.int64), 0, length - 1)
    return flat
