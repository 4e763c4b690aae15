"""Functions that give an array another shape or order of axes. Most give views, as in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.ops.movement import inverse_permutation, reshaped, transposed
from replica.frontend.array import Tensor, Traced
from replica.frontend.operands import (
    Axes,
    apply,
    axes_of,
    broadcast_together,
    integers,
    stretched,
    traced,
)
from replica.frontend.registry import implements
from replica.frontend.variables import View, instruction_of, sharing_of

implements("np.shape")(lambda a: a.shape)
implements("np.ndim")(lambda a: a.ndim)
implements("np.size")(lambda a, axis=None: math.prod(a.shape[d] for d in axes_of(a, axis)))
implements("np.broadcast_to")(lambda array, shape: stretched(array, integers(shape)))
implements("np.broadcast_arrays")(lambda *arrays: tuple(broadcast_together(*arrays)))


def view_of(
    base: Traced,
    read: Callable[[Traced], Traced],
    write: Callable[[Traced, Traced], Traced],
    *,
    is_contiguous: bool,
    key: object = NotImplemented,
) -> Tensor:
    """`read(base)`, which sees later changes to the base, and passes on its own by `write`."""
    contents = instruction_of(read(base))
    if not base.ndim or not contents.shape.dims:  # these stand for NumPy's immutable scalars
        return Traced(contents)
    return Traced(contents, view=View(base, read, write, is_contiguous and _is_dense(base), key))


def _is_dense(x: Traced) -> bool:
    view = sharing_of(x)
    return view is None or view.is_contiguous


@implements("np.reshape", gives_views=True)
def reshape(a: Tensor, shape: Any, order: str = "C", *, copy: bool | None = None) -> Tensor:
    dims = _with_unknown_filled(integers(shape), a)
    if order == "F":
        return reshape(a.T, dims[::-1], copy=copy).T
    if order != "C":
        raise InvalidArgumentError(f"a traced array has the orders 'C' and 'F', got {order!r}")
    only_adds_ones = [n for n in dims if n != 1] == [n for n in a.shape if n != 1]
    if copy or not (_is_dense(a) or only_adds_ones):
        return apply(reshaped, a, dims=dims)
    return view_of(
        a,
        lambda base: apply(reshaped, base, dims=dims),
        lambda base, new: apply(reshaped, new, dims=base.shape),
        is_contiguous=True,
    )


def _with_unknown_filled(dims: tuple[int, ...], a: Tensor) -> tuple[int, ...]:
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
    return view_of(
        a,
        lambda base: apply(transposed, base, permutation=order),
        lambda base, new: apply(transposed, new, permutation=inverse_permutation(order)),
        is_contiguous=list(order) == sorted(order),
    )


@implements("np.matrix_transpose", "np.linalg.matrix_transpose", gives_views=True)
def matrix_transpose(x: Tensor) -> Tensor:
    return swapaxes(x, -1, -2)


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
    rank = a.ndim + len(integers(axis))
    added, old = np.lib.array_utils.normalize_axis_tuple(integers(axis), rank), iter(a.shape)
    return reshape(a, [1 if d in added else next(old) for d in range(rank)])


@implements("np.squeeze", gives_views=True)
def squeeze(a: Tensor, axis: Axes = None) -> Tensor:
    dropped = [d for d in axes_of(a, axis) if axis is not None or a.shape[d] == 1]
    if any(a.shape[d] != 1 for d in dropped):
        raise InvalidArgumentError(f"only axes of length 1 can go, got axis {axis} of {a.shape}")
    return reshape(a, [n for d, n in enumerate(a.shape) if d not in dropped])


def _at_least(rank: int, *arrays: Tensor) -> Any:
    def raised(x: Tensor) -> Tensor:
        if rank == 3 and x.ndim < 3:
            return _at_least(2, x)[..., None]
        return reshape(x, (1,) * (rank - x.ndim) + x.shape)

    results = tuple(raised(traced(x)) for x in arrays)
    return results[0] if len(results) == 1 else results


implements("np.atleast_1d", gives_views=True)(lambda *arrays: _at_least(1, *arrays))
implements("np.atleast_2d", gives_views=True)(lambda *arrays: _at_least(2, *arrays))
implements("np.atleast_3d", gives_views=True)(lambda *arrays: _at_least(3, *arrays))


@implements("np.flip", gives_views=True)
def flip(m: Tensor, axis: Axes = None) -> Tensor:
    flipped = axes_of(m, axis)
    return m[tuple(slice(None, None, -1 if d in flipped else 1) for d in range(m.ndim))]


@implements("np.rot90", gives_views=True)
def rot90(m: Tensor, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Tensor:
    for _ in range(k % 4):
        m = swapaxes(flip(m, axes[1]), *axes)
    return m[...]


@implements("np.ravel", gives_views=True)
def ravel(a: Tensor, order: str = "C") -> Tensor:
    return reshape(a, -1, order, copy=not _is_dense(a))


implements("np.fliplr", gives_views=True)(lambda m: flip(m, 1))
implements("np.flipud", gives_views=True)(lambda m: flip(m, 0))
