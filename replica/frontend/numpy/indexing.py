"""`x[key]`, read and written, and `x.at[key]`, which does not check its indices."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.attributes import Range
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.types import S32
from compiler.numpy_errors import DomainError
from compiler.ops.dynamic_slice import dynamic_slice, dynamic_update_slice, overwriter
from compiler.ops.indexing import gather, scatter
from compiler.ops.movement import padded, reversed_along, slice_
from compiler.ops.structure import replace_dim, reshaped, scalar
from replica.frontend.numpy.index_parsing import (
    MaskedIndex,
    Selection,
    as_tuple,
    parse_index,
    parse_masked_index,
)
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.checks import require
from replica.frontend.tracer.masks import MaskedRows, row_shape
from replica.frontend.tracer.operands import (
    apply,
    as_traced,
    axis_index,
    expand,
    promote,
    result_type,
)
from replica.frontend.tracer.overrides import implements
from replica.frontend.tracer.storage import (
    Tensor,
    element_type_of,
    forget_layout,
    strides_of,
    view_link_of,
)
from replica.frontend.tracer.tracing import trace_inner
from replica.frontend.tracer.views import assign, make_view


@implements("indexing", gives_views=True)
def getitem(x: Tensor, key: Any) -> Any:
    if masked := parse_masked_index(key, x.ndim):
        return MaskedRows.of(_view_for_mask(x, masked), masked.mask, masked.position)
    selection = parse_index(key, x.shape)
    is_element = not selection.shape and not any(item is ... for item in as_tuple(key))
    if is_element or not selection.is_basic:
        result = _read(x, selection)
        if (
            selection.position and selection.advanced_shape
        ):  # NumPy's has the indexed axes first in memory
            forget_layout(result)
        return result
    return make_view(
        x,
        lambda base: _read(base, selection),
        lambda base, new: _write(base, selection, new, None),
        _view_strides(selection, strides_of(x)),
        key,
    )


@implements("item assignment")
def setitem(x: Tensor, key: Any, value: Tensor) -> None:
    view = view_link_of(value)
    if not (view and view.base is x and view.key is key):  # the second half of `x[key] += y`
        assign(x, update(x, key, value, None))


@implements(".at[].get")
def get_clamped(x: Tensor, key: Any) -> Tensor:
    """A copy of `x[key]`, with the nearest element for each index that is out of bounds."""
    if parse_masked_index(key, x.ndim):
        return getitem(x, key)
    return _read(x, parse_index(key, x.shape, checked=False))


@implements(".at[]")
def update_in_bounds(x: Tensor, key: Any, value: Tensor, combine: np.ufunc | None) -> Tensor:
    """Like `update`, but an index that is out of bounds writes nothing."""
    return update(x, key, value, combine, checked=False)


def update(
    x: Tensor, key: Any, value: Any, combine: np.ufunc | None, *, checked: bool = True
) -> Tensor:
    """Returns a copy of `x` in which `x[key]` is the value, or is combined with it."""
    if combine is not None and x.dtype.kind in "biu":
        # NumPy truncates each result, but a scatter would truncate the operands.
        given = value.dtype if isinstance(value, MaskedRows) else result_type(value)
        if given.kind not in "biu":
            problem = f"an array of {x.dtype} cannot be updated by {given} values"
            raise InvalidArgumentError(f"{problem}; convert one with astype")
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
    mask, rank = key.mask, len(row_shape(x, key.mask, key.position))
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
    return (
        starts,
        tuple(sorted(single)),
        offsets,
        (*sizes[:at], *selection.advanced_shape, *sizes[at:]),
    )


def _read(x: Tensor, selection: Selection) -> Tensor:
    if 0 in selection.shape:
        return np.zeros_like(x, shape=selection.shape)
    x, window = _slice(x, selection.ranges), _window(selection)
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
            to_apply=overwriter(element_type_of(x))
            if combine is None
            else _trace_combiner(combine, x),
        )
    else:
        region = value.reshape(_window(selection))
        if combine is not None:
            region = combine(_slice(x, selection.ranges), region).astype(x.dtype)
    return _update_slice(x, selection.ranges, region)


def _trace_combiner(ufunc: np.ufunc, like: Tensor) -> Computation:
    """Traces the ufunc as a computation over two scalars of an array's type."""
    shape = Shape(like.dtype)
    function = trace_inner(lambda a, b: ufunc(a, b).astype(like.dtype), shape, shape).computation
    return Computation(ufunc.__name__, function.parameters, function.root.operands[0])
