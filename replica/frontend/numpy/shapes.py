"""Shapes and axes as arguments, and the functions that change them. Most give views."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from compiler.errors import InvalidArgumentError
from compiler.ops.structure import inverse_permutation, reshaped, transposed
from replica.call_site import user_source
from replica.frontend.tracer import storage
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.operands import apply, as_traced, asarray, broadcast_together, expand
from replica.frontend.tracer.overrides import implements
from replica.frontend.tracer.storage import Tensor, instruction_of, is_layout_known, strides_of
from replica.frontend.tracer.views import make_view, mark_alias

Axes: TypeAlias = int | Sequence[int] | None


def axes_of(x: Tensor, axis: Axes) -> tuple[int, ...]:
    """The axes that a NumPy `axis` argument means; None is all of them."""
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def resolve_axis(value: ArrayLike, axis: int | None) -> tuple[Tensor, int]:
    """Returns the array and its non-negative axis. None means the flattened array."""
    x = as_traced(value)
    return (x.ravel(), 0) if axis is None else (x, axes_of(x, operator.index(axis))[0])


def as_ints(values: Any) -> tuple[int, ...]:
    """Converts one integer or several, such as a shape, to a tuple."""
    is_one = isinstance(values, int) or getattr(values, "ndim", 1) == 0
    return tuple(map(operator.index, [values] if is_one else values))


implements("np.shape")(lambda a: a.shape)
implements("np.ndim")(lambda a: a.ndim)
implements("np.size")(lambda a, axis=None: math.prod(a.shape[d] for d in axes_of(a, axis)))


@implements("np.broadcast_to", gives_views=True)
def broadcast_to(array: Tensor, shape: Any) -> Tensor:
    dims = as_ints(shape)
    strides = (0,) * (len(dims) - array.ndim) + strides_of(array)
    return make_view(array, lambda base: expand(base, dims), None, strides)


@implements("np.broadcast_arrays", gives_views=True)
def broadcast_arrays(*args: Tensor) -> tuple[Tensor, ...]:
    arrays = [asarray(x) for x in args]
    shape = broadcast_together(*arrays)[0].shape
    return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in arrays)


@implements("np.reshape", gives_views=True)
def reshape(a: Tensor, shape: Any, order: str = "C", *, copy: bool | None = None) -> Tensor:
    dims = _resolve_shape(as_ints(shape), a)
    if order == "F":
        return reshape(a.T, dims[::-1], copy=copy).T
    if order != "C":
        raise InvalidArgumentError(f"a traced array has the orders 'C' and 'F', got {order!r}")
    strides = storage.reshape_strides(strides_of(a), a.shape, dims)
    if strides is None and copy is False:
        raise InvalidArgumentError(f"this view of shape {a.shape} needs a copy to become {dims}")
    if copy is None and not is_layout_known(a) and _merges_axes(a.shape, dims):
        return _view_or_copy(a, dims)
    if strides is None or copy:
        return Traced(reshaped(instruction_of(a), dims), strides=storage.row_major(dims))
    return make_view(
        a,
        lambda base: apply(reshaped, base, dims=dims),
        lambda base, new: apply(reshaped, new, dims=base.shape),
        strides,
    )


def _merges_axes(old: Sequence[int], new: Sequence[int]) -> bool:
    """Whether a reshape does more than split axes, and so needs a copy in some layouts."""
    boundaries = {1, *itertools.accumulate(new, operator.mul)}
    return not boundaries.issuperset(itertools.accumulate(old, operator.mul))


def _view_or_copy(a: Tensor, dims: Sequence[int]) -> Tensor:
    """Reshapes an array whose layout, on which NumPy's choice depends, is not known."""
    result = apply(reshaped, a, dims=dims)
    mark_alias(result, a, f"NumPy's reshape at {user_source()} may give a view or a copy")
    return result


def _resolve_shape(dims: tuple[int, ...], a: Tensor) -> tuple[int, ...]:
    """Replaces a -1 by the length that gives the array's size."""
    known = math.prod(n for n in dims if n != -1)
    filled = tuple(a.size // known if n == -1 and known else n for n in dims)
    if dims.count(-1) > 1 or math.prod(filled) != a.size or min(filled, default=0) < 0:
        raise InvalidArgumentError(f"cannot reshape {a.shape}, of {a.size} elements, to {dims}")
    return filled


@implements("np.transpose", gives_views=True)
def transpose(a: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    order = axes_of(a, axes)[:: -1 if axes is None else 1]
    if len(order) != a.ndim:
        raise InvalidArgumentError(f"the axes {axes} must name each axis of the shape {a.shape}")
    return make_view(
        a,
        lambda base: apply(transposed, base, permutation=order),
        lambda base, new: apply(transposed, new, permutation=inverse_permutation(order)),
        [strides_of(a)[axis] for axis in order],
    )


@implements("np.swapaxes", gives_views=True)
def swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    [first], [second], order = axes_of(a, axis1), axes_of(a, axis2), list(range(a.ndim))
    order[first], order[second] = second, first
    return transpose(a, order)


@implements("np.moveaxis", gives_views=True)
def moveaxis(a: Tensor, source: Axes, destination: Axes) -> Tensor:
    moved = dict(zip(axes_of(a, destination), axes_of(a, source), strict=True))
    others = (d for d in range(a.ndim) if d not in moved.values())
    return transpose(a, [moved[d] if d in moved else next(others) for d in range(a.ndim)])


@implements("np.expand_dims", gives_views=True)
def expand_dims(a: Tensor, axis: int | Sequence[int]) -> Tensor:
    rank = a.ndim + len(as_ints(axis))
    added, old = np.lib.array_utils.normalize_axis_tuple(as_ints(axis), rank), iter(a.shape)
    return reshape(a, [1 if d in added else next(old) for d in range(rank)])


@implements("np.squeeze", gives_views=True)
def squeeze(a: Tensor, axis: Axes = None) -> Tensor:
    dropped = [d for d in axes_of(a, axis) if axis is not None or a.shape[d] == 1]
    if any(a.shape[d] != 1 for d in dropped):
        raise InvalidArgumentError(f"only axes of length 1 can go, got axis {axis} of {a.shape}")
    return reshape(a, [n for d, n in enumerate(a.shape) if d not in dropped])


def _at_least(rank: int, *arrays: Tensor) -> Any:
    def add_axes(x: Tensor) -> Tensor:
        if rank == 3 and x.ndim < 3:
            return _at_least(2, x)[..., None]
        return reshape(x, (1,) * (rank - x.ndim) + x.shape)

    results = tuple(add_axes(as_traced(x)) for x in arrays)
    return results[0] if len(results) == 1 else results


for _rank in 1, 2, 3:
    implements(f"np.atleast_{_rank}d", gives_views=True)(functools.partial(_at_least, _rank))


@implements("np.flip", gives_views=True)
def flip(m: Tensor, axis: Axes = None) -> Tensor:
    flipped = axes_of(m, axis)
    return m[tuple(slice(None, None, -1 if d in flipped else 1) for d in range(m.ndim))]


@implements("np.rot90", gives_views=True)
def rot90(m: Tensor, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Tensor:
    axes_of(m, axes)  # refuses an axis that is given twice
    for _ in range(k % 4):
        m = swapaxes(flip(m, axes[1]), *axes)
    return m[...]


@implements("np.ravel", gives_views=True)
def ravel(a: Tensor, order: str = "C") -> Tensor:
    x = a.T if order == "F" else a
    if order in ("C", "F") and not is_layout_known(a):
        return _view_or_copy(x, [x.size])
    return reshape(a, -1, order, copy=strides_of(x) != storage.row_major(x.shape))


for _name in "np.matrix_transpose", "np.linalg.matrix_transpose":
    implements(_name, gives_views=True)(lambda x: swapaxes(x, -1, -2))
implements("np.fliplr", gives_views=True)(lambda m: flip(m, 1))
implements("np.flipud", gives_views=True)(lambda m: flip(m, 0))
