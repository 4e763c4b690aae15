"""Functions that join, split, repeat and pad arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from compiler.errors import InvalidArgumentError, UnimplementedError
from compiler.hlo.attributes import Padding
from compiler.ops.movement import concatenated, pad
from compiler.ops.structure import replace_dim
from replica.frontend.numpy.indexing import axis_index, get_clamped, slice_axis
from replica.frontend.numpy.shapes import Axes, as_ints, axes_of, resolve_axis
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.operands import apply, as_traced, contains_traced, expand
from replica.frontend.tracer.overrides import implements
from replica.frontend.tracer.promotion import promote
from replica.frontend.tracer.storage import Tensor, instruction_of, strides_of
from replica.frontend.tracer.views import make_view, scatter_back


@implements("np.concatenate")
def concatenate(arrays: Sequence[Tensor], axis: int | None = 0, *, dtype: Any = None) -> Tensor:
    if dtype is not None:
        arrays = [as_traced(x).astype(dtype, casting="same_kind") for x in arrays]
    parts = promote(*arrays)
    _, along = resolve_axis(parts[0], axis)
    parts = [x.ravel() for x in parts] if axis is None else parts
    if len({(x.ndim, replace_dim(x.shape, along)) for x in parts}) > 1:
        shapes = " and ".join(str(shape) for shape in dict.fromkeys(x.shape for x in parts))
        raise InvalidArgumentError(f"the shapes may differ only along axis {axis}, got {shapes}")
    return Traced(concatenated([instruction_of(x) for x in parts], along))


@implements("np.stack")
def stack(arrays: Sequence[Tensor], axis: int = 0, *, dtype: Any = None) -> Tensor:
    parts = [as_traced(x) for x in arrays]
    if len(shapes := dict.fromkeys(x.shape for x in parts)) > 1:
        listed = " and ".join(map(str, shapes))
        raise InvalidArgumentError(f"the shapes must be equal, got {listed}")
    return concatenate([np.expand_dims(x, axis) for x in parts], axis, dtype=dtype)


@implements("np.vstack")
def vstack(tup: Sequence[Tensor], *, dtype: Any = None) -> Tensor:
    return concatenate([np.atleast_2d(as_traced(x)) for x in tup], 0, dtype=dtype)


@implements("np.hstack")
def hstack(tup: Sequence[Tensor], *, dtype: Any = None) -> Tensor:
    parts = [np.atleast_1d(as_traced(x)) for x in tup]
    return concatenate(parts, 0 if parts[0].ndim == 1 else 1, dtype=dtype)


@implements("np.dstack")
def dstack(tup: Sequence[Tensor]) -> Tensor:
    return concatenate([np.atleast_3d(as_traced(x)) for x in tup], 2)


@implements("np.column_stack")
def column_stack(tup: Sequence[Tensor]) -> Tensor:
    return concatenate([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(as_traced, tup)], 1)


@implements("np.block")
def block(arrays: Any) -> Tensor:
    def depth(x: Any) -> int:
        return 1 + depth(x[0]) if isinstance(x, list) else 0

    def rank(x: Any) -> int:
        return max(map(rank, x)) if isinstance(x, list) else as_traced(x).ndim

    def join(x: Any) -> Tensor:
        if isinstance(x, list):
            return concatenate([join(item) for item in x], -depth(x))
        return as_traced(x)[(None,) * (ndim - rank(x))]

    ndim = max(depth(arrays), rank(arrays))
    return join(arrays)


@implements("np.append")
def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Tensor:
    return concatenate([as_traced(arr), as_traced(values)], axis)


@implements("np.delete", order="?")
def delete(arr: ArrayLike, obj: Any, axis: int | None = None) -> Tensor:
    x, axis = resolve_axis(arr, axis)
    kept = np.delete(np.arange(x.shape[axis]), require_constant(obj, "the places"))
    return x[axis_index(axis, kept)]


@implements("np.insert")
def insert(arr: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Tensor:
    x, axis = resolve_axis(arr, axis)
    new, length = as_traced(values, x.dtype), x.shape[axis]
    new = new[(None,) * (x.ndim - new.ndim)]
    if np.ndim(require_constant(obj, "the places")) == 0 and not isinstance(obj, slice):
        new = np.moveaxis(new, 0, axis)
    places = np.arange(length)[obj] if isinstance(obj, slice) else np.ravel(obj)
    if places.dtype == bool or not places.size:
        places = np.flatnonzero(places)
    count = new.shape[axis] if places.size == 1 else places.size
    order = np.insert(np.arange(length), places, length + np.arange(count))
    appended = concatenate([x, expand(new, replace_dim(x.shape, axis, count))], axis)
    return appended[axis_index(axis, order)]


def require_constant(value: Any, what: str) -> Any:
    """Returns an argument that decides the result's shape, and refuses it if it is traced."""
    if contains_traced(value):
        raise InvalidArgumentError(f"{what} decide the result's shape, so they must be constants")
    return value


@implements("np.array_split", gives_views=True)
def array_split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    x, axis = resolve_axis(ary, axis)
    cuts = require_constant(indices_or_sections, "the cuts")
    pieces = np.array_split(np.arange(x.shape[axis]), cuts)
    return [x[axis_index(axis, slice(p[0], p[-1] + 1) if p.size else slice(0))] for p in pieces]


@implements("np.split", gives_views=True)
def split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    if np.ndim(indices_or_sections) == 0 and ary.shape[axis] % operator.index(indices_or_sections):
        raise InvalidArgumentError(
            f"axis {axis} of {ary.shape} does not divide into {indices_or_sections} equal parts; "
            "np.array_split allows unequal ones"
        )
    return array_split(ary, indices_or_sections, axis)


implements("np.vsplit", gives_views=True)(functools.partial(split, axis=0))
implements("np.dsplit", gives_views=True)(functools.partial(split, axis=2))
implements("np.hsplit", gives_views=True)(
    lambda ary, indices_or_sections: split(ary, indices_or_sections, min(ary.ndim - 1, 1))
)
implements("np.unstack", gives_views=True)(lambda x, *, axis=0: tuple(np.moveaxis(x, axis, 0)))


@implements("np.tile")
def tile(A: ArrayLike, reps: Any) -> Tensor:
    x, counts = as_traced(A), as_ints(reps)
    dims, counts = (1,) * (len(counts) - x.ndim) + x.shape, (1,) * (x.ndim - len(counts)) + counts
    spaced = x.reshape([size for n in dims for size in (1, n)])
    repeated = expand(spaced, [size for pair in zip(counts, dims) for size in pair])
    return repeated.reshape([count * n for count, n in zip(counts, dims)])


@implements("np.repeat")
def repeat(a: ArrayLike, repeats: Any, axis: int | None = None) -> Tensor:
    x, axis = resolve_axis(a, axis)
    length = x.shape[axis]
    if np.ndim(require_constant(repeats, "the counts")):
        return x[axis_index(axis, np.repeat(np.arange(length), repeats))]
    repeated = expand(np.expand_dims(x, axis + 1), replace_dim(x.shape, axis, length, repeats))
    return repeated.reshape(replace_dim(x.shape, axis, length * repeats))


@implements("np.resize")
def resize(a: Tensor, new_shape: Any) -> Tensor:
    size = int(np.prod(as_ints(new_shape)))
    if not a.size:
        return np.zeros_like(a, shape=new_shape)
    return tile(a.ravel(), -(-size // a.size))[:size].reshape(new_shape)


@implements("np.roll")
def roll(a: ArrayLike, shift: Any, axis: Axes = None) -> Tensor:
    x = as_traced(a)
    if axis is None:
        return roll(x.ravel(), shift, 0).reshape(x.shape)
    shifts = list(shift) if isinstance(shift, list | tuple) or np.ndim(shift) else [shift]
    axes = as_ints(axis)
    count = np.broadcast_shapes(len(shifts), len(axes))[0]
    for n in range(count if x.size else 0):
        x = _roll_axis(x, shifts[n % len(shifts)], axes_of(x, axes[n % len(axes)])[0])
    return x


def _roll_axis(x: Tensor, shift: Tensor, axis: int) -> Tensor:
    length = x.shape[axis]
    if isinstance(shift, Traced):
        start = length - shift.astype(np.int64) % length
        doubled = concatenate([x, x], axis)
        return get_clamped(doubled, axis_index(axis, slice(start, start + length)))
    cut = -operator.index(shift) % length
    return concatenate([slice_axis(x, axis, cut, None), slice_axis(x, axis, 0, cut)], axis)


@implements("np.lib.stride_tricks.sliding_window_view", gives_views=True)
def sliding_window_view(
    x: Tensor, window_shape: Any, axis: Axes = None, *, writeable: bool = False
) -> Tensor:
    axes = range(x.ndim) if axis is None else [axes_of(x, d)[0] for d in as_ints(axis)]

    def windows(x: Tensor) -> Tensor:
        for d, size in zip(axes, as_ints(window_shape), strict=True):
            count = x.shape[d] - size + 1
            if not 0 < count <= x.shape[d]:
                raise InvalidArgumentError(f"a window of {size} does not fit axis {d} of {x.shape}")
            places = np.arange(count)[:, None] + np.arange(size)
            x = np.moveaxis(x[axis_index(d, places)], d + 1, -1)
        return x

    strides = [strides_of(x)[d] for d in (*range(x.ndim), *axes)]
    return make_view(x, windows, scatter_back(windows) if writeable else None, strides)


# borders(x, axis, widths, setting) gives what goes before and after `x`, or what broadcasts to it.
Borders = Callable[[Tensor, int, Sequence[int], Any], Sequence[Tensor]]


@implements("np.pad")
def pad_(array: Tensor, pad_width: Any, mode: str = "constant", **options: Any) -> Tensor:
    widths = _widths(array, pad_width)
    if mode not in _MODES:
        raise UnimplementedError(f"the mode must be one of {', '.join(_MODES)}, got {mode!r}")
    borders, option, default = _MODES[mode]
    setting = options.pop(option, default)
    if options:
        raise InvalidArgumentError(f"the mode {mode!r} does not take {min(options)}=")
    if mode in ("constant", "empty") and not as_traced(setting).ndim:
        value = as_traced(setting, array.dtype)
        return apply(pad, array, value, padding=tuple(Padding(*pair) for pair in widths))
    for axis, pair in enumerate(widths):
        parts = zip(borders(array, axis, pair, setting), pair)
        before, after = (expand(x, replace_dim(array.shape, axis, n)) for x, n in parts)
        array = np.concatenate([before, array, after], axis)
    return array


def _widths(array: Tensor, given: Any) -> list[list[int]]:
    if isinstance(given, dict):
        by_axis = {axes_of(array, axis)[0]: pair for axis, pair in given.items()}
        given = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(array.ndim)]
    widths = np.broadcast_to(require_constant(given, "the widths"), (array.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise InvalidArgumentError(f"the widths must be integers from 0 up, got {given}")
    return list(widths.tolist())


def _constant_borders(x: Tensor, axis: int, widths: Sequence[int], values: Any) -> list[Tensor]:
    return list(expand(as_traced(values, x.dtype), (x.ndim, 2))[axis])


def _ramp_borders(x: Tensor, axis: int, widths: Sequence[int], ends: Any) -> list[Tensor]:
    ramps = []
    for end, width, edge in zip(expand(ends, (x.ndim, 2))[axis], widths, (0, -1)):
        ramp = np.linspace(end, np.take(x, edge, axis), width, endpoint=False, axis=axis)
        ramps.append((np.floor(ramp) if x.dtype.kind in "iu" else ramp).astype(x.dtype))
    return [ramps[0], np.flip(ramps[1], axis)]


def _statistic_borders(
    statistic: Callable[..., Tensor], x: Tensor, axis: int, widths: Sequence[int], lengths: Any
) -> list[Tensor]:
    length = x.shape[axis]
    first, last = np.broadcast_to(length if lengths is None else lengths, (x.ndim, 2))[axis]
    ends = (slice_axis(x, axis, 0, first), slice_axis(x, axis, max(length - last, 0), None))
    values = [statistic(end, axis, keepdims=True) for end in ends]
    return [(np.rint(v) if x.dtype.kind in "iu" else v).astype(x.dtype) for v in values]


def _copied_borders(
    mode: Any, x: Tensor, axis: int, widths: Sequence[int], parity: str
) -> list[Tensor]:
    length = x.shape[axis]
    sources = np.pad(np.arange(length), widths, mode)
    sides = sources[: widths[0]], sources[widths[0] + length :]
    copies = [x[axis_index(axis, _as_slice(side))] for side in sides]
    if parity != "odd":
        return copies
    if max(widths) > length - (mode == "reflect"):
        raise UnimplementedError(
            f"an odd reflection cannot be wider than axis {axis} of {x.shape}; pad in several steps"
        )
    edges = slice_axis(x, axis, 0, 1), slice_axis(x, axis, -1, None)
    return [(2 * edge - copy).astype(x.dtype) for edge, copy in zip(edges, copies)]


def _as_slice(places: Any) -> Any:
    """Converts indices to a slice, which needs no gather, if they are evenly spaced or equal."""
    steps = set(np.diff(places).tolist())
    if not places.size or steps <= {0}:
        return slice(places[0], places[0] + 1) if places.size else slice(0)
    if steps == {1}:
        return slice(places[0], places[-1] + 1)
    return slice(places[0], places[-1] - 1 if places[-1] else None, -1) if steps == {-1} else places


# For each mode, its borders, and the name and default of the option that they take.
_MODES: dict[str, tuple[Borders, str, Any]] = {
    "constant": (_constant_borders, "constant_values", 0),
    "empty": (_constant_borders, "", 0),
    "linear_ramp": (_ramp_borders, "end_values", 0),
    "edge": (functools.partial(_copied_borders, "edge"), "", "even"),
    "wrap": (functools.partial(_copied_borders, "wrap"), "", "even"),
    "reflect": (functools.partial(_copied_borders, "reflect"), "reflect_type", "even"),
    "symmetric": (functools.partial(_copied_borders, "symmetric"), "reflect_type", "even"),
    "maximum": (functools.partial(_statistic_borders, np.max), "stat_length", None),
    "minimum": (functools.partial(_statistic_borders, np.min), "stat_length", None),
    "mean": (functools.partial(_statistic_borders, np.mean), "stat_length", None),
    "median": (functools.partial(_statistic_borders, np.median), "stat_length", None),
}
