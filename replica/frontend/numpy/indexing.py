"""Parses a NumPy index, and reads and writes by it: `x[key]`, and the unchecked `x.at[key]`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.attributes import Range
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.types import S32
from compiler.numpy_errors import DomainError, OutOfRangeError
from compiler.ops.dynamic_slice import dynamic_slice, dynamic_update_slice, overwriter
from compiler.ops.indexing import gather, scatter
from compiler.ops.movement import padded, reversed_along, slice_
from compiler.ops.structure import replace_dim, reshaped, scalar
from replica.frontend.tracer import storage
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.checks import require, require_within
from replica.frontend.tracer.integers import (
    constant_difference,
    interval_of,
    is_integer,
    require_python_agrees,
)
from replica.frontend.tracer.known import restart_if_known
from replica.frontend.tracer.masks import MaskedRows, row_shape
from replica.frontend.tracer.operands import apply, as_traced, contains_traced, expand
from replica.frontend.tracer.overrides import implements
from replica.frontend.tracer.promotion import promote, result_type
from replica.frontend.tracer.scope import current_scope
from replica.frontend.tracer.storage import Tensor, element_type_of
from replica.frontend.tracer.tracing import trace_inner
from replica.frontend.tracer.varying.array import VaryingArray
from replica.frontend.tracer.views import assign, make_view


@dataclass
class Selection:
    """A parsed index, as two steps: a slice by constant `ranges`, then a gather at `starts`.

    Both steps keep every axis. Integers and `None` only change the shape of the result.
    """

    ranges: list[range]  # for each axis
    starts: dict[int, Tensor]  # by axis: index arrays, traced integers and traced slice starts
    lengths: dict[int, int]  # by axis, for the slices among `starts`
    shape: tuple[int, ...] = ()  # of the result
    advanced_shape: tuple[int, ...] = ()  # to which the index arrays broadcast
    position: int = 0  # how many sliced axes come before those dimensions in the result
    dropped: tuple[int, ...] = ()  # the axes that have a constant integer
    is_basic: bool = True  # whether NumPy would give a view
    is_checked: bool = True  # whether a start that is out of bounds fails the run


def parse_index(key: Any, shape: tuple[int, ...], *, checked: bool = True) -> Selection:
    """Parses a key. If `checked`, a traced index or slice that is out of bounds fails the run."""
    items = _expand_items(key, shape)
    selection = Selection([], {}, {}, is_basic=not any(map(_is_array, as_tuple(key))))
    selection.is_checked = checked
    sizes: list[int] = []  # of the result's dimensions, without the advanced ones
    places: list[tuple[int, int, int]] = []  # of each index: in the key, result and slices
    for place, item in enumerate(items):
        axis = len(selection.ranges)
        if item is None:
            sizes.append(1)
        elif isinstance(item, slice):
            sizes.append(_add_slice(selection, item, shape[axis], checked))
        elif item is not ...:
            sliced = axis - len(places)
            places.append((place, len(sizes), sliced))
            _add_index(selection, item, shape[axis], checked)
    shapes = [np.shape(x) for axis, x in selection.starts.items() if axis not in selection.lengths]
    try:
        selection.advanced_shape = np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise InvalidArgumentError(f"index arrays of shapes {listed} do not broadcast") from None
    # NumPy puts the advanced dimensions in place of adjacent indices, and otherwise first.
    adjacent = places and places[-1][0] - places[0][0] == len(places) - 1
    _, at, selection.position = places[0] if adjacent else (0, 0, 0)
    selection.shape = (*sizes[:at], *selection.advanced_shape, *sizes[at:])
    return selection


class MaskedIndex(NamedTuple):
    """An index with one traced mask, as `x[others]` and then the mask on some of its axes."""

    mask: Tensor
    others: tuple[Any, ...] | None = None  # with `:` for each axis of the mask; None if it is alone
    axis: int = 0  # the mask's first, in `x[others]`
    position: int = 0  # of the mask's dimension in the result


def parse_masked_index(key: Any, rank: int) -> MaskedIndex | None:
    """Parses a key that has one traced mask, and no other array. Any other gives None."""
    if _is_traced_mask(key):
        return MaskedIndex(key)
    if not isinstance(key, tuple) or sum(map(_is_traced_mask, key)) != 1:
        return None
    place = [*map(_is_traced_mask, key)].index(True)
    before, mask, after = key[:place], key[place], key[place + 1 :]
    if not mask.ndim or any(getattr(_parse_item(item), "ndim", 0) for item in before + after):
        return None
    skipped = rank - mask.ndim - sum(x is not None and x is not ... for x in before + after)
    axis = sum(skipped if x is ... else x is None or isinstance(x, slice) for x in before)
    indices = [n for n, x in enumerate(key) if not (x is None or x is ... or isinstance(x, slice))]
    adjacent = indices[-1] - indices[0] == len(indices) - 1
    others = (*before, *[slice(None)] * mask.ndim, *after)
    return MaskedIndex(mask, others, axis, axis if adjacent else 0)


def _leading_rows(key: Any) -> tuple[Any, ...]:
    """The key's items if it begins as in `x[i[mask], j[mask]]`, and otherwise none."""
    items = as_tuple(key)
    return items if items and isinstance(items[0], MaskedRows) else ()


def _is_traced_mask(item: Any) -> bool:
    return isinstance(item, Traced) and item.dtype == bool


def _is_array(item: Any) -> bool:
    """Whether the item makes NumPy copy, as even an array of rank 0 does."""
    if isinstance(item, Traced):
        return not storage.is_scalar(item)
    return not (item is None or item is ... or isinstance(item, slice | int | np.integer))


def as_tuple(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _expand_items(key: Any, shape: tuple[int, ...]) -> list[Any]:
    """Expands `...` and masks to one item for each axis. None and an empty `...` remain."""
    items = [_parse_item(item) for item in as_tuple(key)]
    if sum(item is ... for item in items) > 1:
        raise InvalidArgumentError("an index can have only one `...`")
    used = sum(x.ndim if _is_mask(x) else x is not None and x is not ... for x in items)
    if used > len(shape):
        raise InvalidArgumentError(f"{used} indices are too many for the shape {shape}")
    result: list[Any] = []
    for item in items if any(item is ... for item in items) else [*items, ...]:
        axis = sum(x is not None and x is not ... for x in result)
        if item is ...:
            result += [..., *[slice(None)] * (len(shape) - used)]
        elif not _is_mask(item):
            result.append(item)
        else:
            row_shape(shape, item, axis)
            result += np.nonzero(item)
    return result


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == bool


def _parse_item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    array = as_traced(item) if contains_traced(item) else np.asarray(item)
    if _is_traced_mask(array):
        restart_if_known(array)
        raise InvalidArgumentError(
            "a traced mask must be the index's only array; index by the others first"
        )
    if isinstance(item, list | tuple) and not array.size:
        return array.astype(int)
    if array.dtype.kind not in ("biu" if array.ndim else "iu"):
        raise InvalidArgumentError(
            f"an index must be an integer, a slice, None, `...` or an array of integers or bools, "
            f"got {item!r}"
        )
    return array


def _add_index(selection: Selection, index: Tensor, length: int, checked: bool) -> None:
    axis = len(selection.ranges)
    if _is_inside(index, 0, length - 1):
        selection.starts[axis] = index
        selection.ranges.append(range(length))
        return
    if checked or not length or not isinstance(index, Traced):
        check_index(index, axis, length)
    if not isinstance(index, Traced) and not index.ndim:
        selection.ranges.append(range(int(index) % length, int(index) % length + 1))
        selection.dropped += (axis,)
        return
    selection.starts[axis] = wrap_negative(index, length)
    selection.ranges.append(range(length))


def check_index(index: Tensor, axis: int, length: int) -> None:
    """Refuses an index outside an axis: a constant now, and a traced one when the program runs."""
    problem = f"index {{}} is outside axis {axis} of length {length}"
    if not isinstance(index, Traced):
        if (outside := index[(index < -length) | (index >= length)]).size:
            raise OutOfRangeError(problem.format(outside[0]))
    elif not length and index.size:
        raise OutOfRangeError(f"axis {axis} is empty, so no index is in bounds")
    else:
        advice = "x.at[index].get() reads the nearest element, and .set() skips it"
        require_within(index, -length, length, f"{problem}; {advice}")


def wrap_negative(index: Tensor, length: int) -> Tensor:
    """Converts negative indices, which count from the end, to those from the start."""
    if index.dtype.kind == "u" and index.itemsize >= 4:
        return np.minimum(index.astype(np.uint64), length).astype(np.int64)
    index = index.astype(np.int32 if index.itemsize <= 4 and length < 2**31 else np.int64)
    return np.where(index < 0, index + length, index)


def _add_slice(selection: Selection, item: slice, length: int, checked: bool) -> int:
    axis = len(selection.ranges)
    if not contains_traced([item.start, item.stop]):
        selection.ranges.append(range(length)[item])
        return len(selection.ranges[-1])
    if (size := _fixed_length(item, length)) is None:
        raise InvalidArgumentError(
            "beside an index array or in .at[], a slice with traced bounds needs a fixed length "
            f"of at most {length} and no step, as in x[i : i + 3]; index in two steps"
        )
    if _is_inside(item.start, 0, length - size):
        selection.starts[axis] = item.start
    else:
        start = wrap_negative(item.start, length)
        selection.starts[axis] = inside = np.clip(start, 0, length - size)
        if checked and size:
            stop = np.where(item.stop > length, -1, wrap_negative(item.stop, length))
            problem = (
                f"the slice {{}}:{{}} is not {size} long on axis {axis} of length {length}; "
                "pad the array, or write x.at[start:stop] to move the slice inside"
            )
            require_python_agrees("a slice may be cut short", item.start)
            is_whole = (start == inside) & (stop == start + size)
            require(is_whole, OutOfRangeError, problem, item.start, item.stop)
    selection.lengths[axis] = size
    selection.ranges.append(range(length))
    return size


def _fixed_length(item: slice, length: int) -> int | None:
    """The length of a slice such as `i : i + 3`, if the axis has room for it."""
    bounds = item.start, item.stop
    if any(not isinstance(x, Traced) or x.ndim or x.dtype.kind not in "iu" for x in bounds):
        return None
    size = constant_difference(*bounds) if item.step in (None, 1) else None
    return size if size is not None and 0 <= size <= length else None


def _is_inside(index: Any, low: int, high: int) -> bool:
    """Whether a traced integer is sure to be from `low` to `high`."""
    if not isinstance(index, Traced) or not is_integer(index):
        return False
    least, greatest = interval_of(index)
    return low <= least and greatest <= high


def _varies(key: Any, shape: tuple[int, ...]) -> bool:
    """Whether a key without arrays selects a number of elements that only the run knows."""
    items = as_tuple(key)
    slices = (x for x in items if isinstance(x, slice))
    if not any(contains_traced([x.start, x.stop]) for x in slices) or any(map(_is_array, items)):
        return False
    indices = (x for x in _expand_items(key, shape) if x is not None and x is not ...)
    for item, length in zip(indices, shape):
        if isinstance(item, slice) and contains_traced([item.start, item.stop]):
            if (size := _fixed_length(item, length)) is None:
                return True
            # In a Python loop, a slice that passes the end is cut short.
            if current_scope().trials and not _is_inside(item.start, 0, length - size):
                return True
    return False


@implements("indexing", gives_views=True)
def getitem(x: Tensor, key: Any) -> Any:
    if isinstance(key, VaryingArray):
        return key.take_from(x)
    if picked := _leading_rows(key):
        return picked[0].take_from(x, picked)
    if _varies(key, x.shape):
        return VaryingArray.view_of(x)[key]
    if masked := parse_masked_index(key, x.ndim):
        x, mask, axis = _view_for_mask(x, masked), masked.mask, masked.position
        row = row_shape(x.shape, mask, axis)
        return MaskedRows(mask.copy(), x.reshape(*x.shape[:axis], mask.size, *row).copy(), len(row))
    selection = parse_index(key, x.shape)
    is_element = not selection.shape and not any(item is ... for item in as_tuple(key))
    if is_element or not selection.is_basic:
        result = _read(x, selection)
        if selection.position and selection.advanced_shape:
            storage.forget_layout(result)  # NumPy's has the indexed axes first in memory
        return result
    return make_view(
        x,
        lambda base: _read(base, selection),
        lambda base, new: _write(base, selection, new, None),
        _view_strides(selection, storage.strides_of(x)),
        key,
    )


@implements("item assignment")
def setitem(x: Tensor, key: Any, value: Tensor) -> None:
    if isinstance(value, VaryingArray) or _varies(key, x.shape):
        VaryingArray.view_of(x)[key] = value
        return
    view = storage.view_link_of(value)
    if not (view and view.base is x and view.key is key):  # the second half of `x[key] += y`
        assign(x, update(x, key, value, None))


@implements(".at[].get")
def get_clamped(x: Tensor, key: Any) -> Tensor:
    """A copy of `x[key]`, with the nearest element for each index that is out of bounds."""
    if parse_masked_index(key, x.ndim):
        return getitem(x, key)
    return _read(x, parse_index(key, x.shape, checked=False))


def update(
    x: Tensor, key: Any, value: Any, combine: np.ufunc | None, *, checked: bool = True
) -> Tensor:
    """Returns a copy of `x` in which `x[key]` is the value, or is combined with it.

    Unless `checked`, an index that is out of bounds writes nothing.
    """
    if combine is not None and x.dtype.kind in "biu":
        # NumPy truncates each result, but a scatter would truncate the operands.
        given = value.dtype if isinstance(value, MaskedRows) else result_type(value)
        if given.kind not in "biu":
            problem = f"an array of {x.dtype} cannot be updated by {given} values"
            raise InvalidArgumentError(f"{problem}; convert one with astype")
    if checked and (picked := _leading_rows(key)):
        key, value = picked[0].scatter_arguments(x, picked, value)
        checked = False
    if masked := parse_masked_index(key, x.ndim):
        result = x.copy()
        part = _view_for_mask(result, masked)
        assign(part, _update_where(part, masked, value, combine))
        return result
    new = as_traced(value, x.dtype)
    if combine is np.subtract:  # the same bits, and a scatter that adds has a gradient
        new, combine = -new, np.add
    selection = parse_index(key, x.shape, checked=checked)
    return _write(x, selection, broadcast_value(new, selection.shape), combine)


implements(".at[]")(functools.partial(update, checked=False))


def axis_index(axis: int, key: Any) -> tuple[Any, ...]:
    """The index that applies `key` to one axis, counted from the front."""
    return (*[slice(None)] * axis, key)


def slice_axis(x: Tensor, axis: int, start: int | None, stop: int | None) -> Tensor:
    return x[axis_index(axis, slice(start, stop))]


def broadcast_value(value: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Broadcasts as assignment does, which also drops leading axes of length 1."""
    extra = max(value.ndim - len(shape), 0)
    if set(value.shape[:extra]) == {1}:
        value = value.reshape(value.shape[extra:])
    return expand(value, shape)


def _view_for_mask(x: Tensor, key: MaskedIndex) -> Tensor:
    """A view of all that the key could select, with the mask's axes at the key's position."""
    if key.others is None:
        return x
    axes = np.arange(key.mask.ndim)
    return np.moveaxis(x[key.others], tuple(axes + key.axis), tuple(axes + key.position))


def _update_where(x: Tensor, key: MaskedIndex, value: Any, combine: np.ufunc | None) -> Tensor:
    mask, rank = key.mask, len(row_shape(x.shape, key.mask, key.position))
    if isinstance(value, MaskedRows):
        value = value.unmask(mask, rank)
    elif (value := as_traced(value, x.dtype)).ndim > rank:
        value = _spread_over_mask(value, value.ndim - rank - 1, mask)
    value = broadcast_value(as_traced(value, x.dtype), x.shape)
    new = value if combine is None else combine(x, value).astype(x.dtype)
    return np.where(mask.reshape(mask.shape + (1,) * rank), new, x)


def _spread_over_mask(value: Tensor, axis: int, mask: Tensor) -> Tensor:
    """Replaces one axis by the mask's, putting the value's n-th row at the n-th true place."""
    count = value.shape[axis]
    if count == 1:
        return value.reshape(replace_dim(value.shape, axis, *[1] * mask.ndim))
    problem = f"{count} values cannot be assigned to the {{}} places where the mask is true"
    require(mask.sum() == count, DomainError, f"{problem}; write np.where(mask, v, x)", mask.sum())
    if not count:
        return np.zeros_like(value, shape=replace_dim(value.shape, axis, *mask.shape))
    return get_clamped(value, axis_index(axis, np.cumsum(mask).reshape(mask.shape) - 1))


def _view_strides(selection: Selection, strides: Sequence[int]) -> list[int]:
    axes = zip(strides, selection.ranges, _window(selection))
    remaining = (stride * taken.step for stride, taken, length in axes if length != 1)
    return [0 if length == 1 else next(remaining) for length in selection.shape]


def _window(selection: Selection) -> tuple[int, ...]:
    """The slice sizes: how much of each axis one set of starts selects."""
    return tuple(
        selection.lengths.get(axis, min(len(r), 1)) if axis in selection.starts else len(r)
        for axis, r in enumerate(selection.ranges)
    )


def _make_ascending(ranges: list[range]) -> tuple[list[Range], list[int]]:
    """The same elements as ranges that count up, and the axes that then need reversing."""
    rising = [r if r.step > 0 else r[::-1] for r in ranges]
    plain = [
        Range(r[0], r[-1] + 1, r.step if len(r) > 1 else 1) if r else Range(0, 0) for r in rising
    ]
    return plain, [axis for axis, r in enumerate(ranges) if r.step < 0 and len(r) > 1]


def _slice(x: Tensor, ranges: list[range]) -> Tensor:
    rising, falling = _make_ascending(ranges)
    if tuple(map(len, ranges)) != x.shape:
        x = apply(slice_, x, slice=tuple(rising))
    return apply(reversed_along, x, axes=falling)


def _update_slice(x: Tensor, ranges: list[range], region: Tensor) -> Tensor:
    rising, falling = _make_ascending(ranges)
    region = apply(reversed_along, region, axes=falling)
    if region.shape == x.shape:
        return region
    if any(r.stride > 1 for r in rising):
        paddings = [(0, 0, r.stride - 1) for r in rising]
        spread = functools.partial(apply, padded, value=0, paddings=paddings)
        between = _slice(x, [range(r.start, r.limit) for r in rising])
        region = np.where(spread(np.ones_like(region, bool)), spread(region), between)
    return apply(dynamic_update_slice, x, region, *(Traced(scalar(S32, r.start)) for r in rising))


def _gather_arguments(
    selection: Selection,
) -> tuple[Tensor, tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    """The start indices, collapsed axes, offset dimensions and result shape of a gather."""
    starts = np.stack([expand(x, selection.advanced_shape) for x in selection.starts.values()], -1)
    single = {*selection.starts, *selection.dropped} - selection.lengths.keys()
    sizes = [n for axis, n in enumerate(_window(selection)) if axis not in single]
    at, rank = selection.position, len(selection.advanced_shape)
    offsets = tuple(d if d < at else d + rank for d in range(len(sizes)))
    shape = (*sizes[:at], *selection.advanced_shape, *sizes[at:])
    return starts, tuple(sorted(single)), offsets, shape


def _corner(selection: Selection) -> list[Tensor] | None:
    """Where the selection starts on each axis, if it is one box at a traced place."""
    ranges = selection.ranges
    if not selection.starts or selection.advanced_shape or any(r.step != 1 for r in ranges):
        return None
    return promote(*(selection.starts.get(axis, r.start) for axis, r in enumerate(ranges)))


def _read(x: Tensor, selection: Selection) -> Tensor:
    if 0 in selection.shape:
        return np.zeros_like(x, shape=selection.shape)
    window = _window(selection)
    if corner := _corner(selection):
        box = apply(dynamic_slice, x, *corner, dynamic_slice_sizes=window)
        return apply(reshaped, box, dims=selection.shape)
    x = _slice(x, selection.ranges)
    if selection.starts and not selection.advanced_shape:
        starts = promote(*(selection.starts.get(axis, 0) for axis in range(x.ndim)))
        x = apply(dynamic_slice, x, *starts, dynamic_slice_sizes=window)
    elif selection.starts:
        indices, single, offsets, _ = _gather_arguments(selection)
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


def _write(x: Tensor, selection: Selection, value: Tensor, combine: np.ufunc | None) -> Tensor:
    if 0 in selection.shape:
        return x
    if selection.is_checked and combine is None and (corner := _corner(selection)):
        return apply(dynamic_update_slice, x, value.reshape(_window(selection)), *corner)
    if selection.starts:
        indices, single, offsets, shape = _gather_arguments(selection)
        region = apply(
            scatter,
            _slice(x, selection.ranges),
            indices,
            value.reshape(shape),
            update_window_dims=offsets,
            inserted_window_dims=single,
            scatter_dims_to_operand_dims=tuple(selection.starts),
            index_vector_dim=indices.ndim - 1,
            unique_indices=not selection.advanced_shape,
            to_apply=_combiner(combine, x),
        )
    else:
        region = value.reshape(_window(selection))
        if combine is not None:
            region = combine(_slice(x, selection.ranges), region).astype(x.dtype)
    return _update_slice(x, selection.ranges, region)


def _combiner(ufunc: np.ufunc | None, like: Tensor) -> Computation:
    """A scatter's computation over two scalars of an array's type. With no ufunc it overwrites."""
    if ufunc is None:
        return overwriter(element_type_of(like))
    shape = Shape(like.dtype)
    function = trace_inner(lambda a, b: ufunc(a, b).astype(like.dtype), shape, shape).computation
    return Computation(ufunc.__name__, function.parameters, function.root.operands[0])
