"""Indexing functions such as `take` and `put`, and those that make indices."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from compiler.errors import InvalidArgumentError, UnimplementedError
from compiler.numpy_errors import DomainError
from compiler.ops.indexing import gather_along
from compiler.ops.structure import replace_dim
from replica.frontend.numpy import indexing
from replica.frontend.numpy.creation import positions
from replica.frontend.numpy.shapes import as_ints, resolve_axis
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.checks import require_fits, require_within
from replica.frontend.tracer.masks import MaskedRows
from replica.frontend.tracer.operands import apply, as_traced, contains_traced, expand
from replica.frontend.tracer.overrides import implements
from replica.frontend.tracer.promotion import result_type
from replica.frontend.tracer.refusals import fix_for_assignment
from replica.frontend.tracer.storage import MaybeArray, Tensor, is_weak
from replica.frontend.tracer.views import assign

# Narrowing an operand of these changes no bit of a narrow result.
_MODULAR = np.add, np.subtract, np.multiply, np.bitwise_and, np.bitwise_or, np.bitwise_xor


def _require_traced(target: Tensor) -> Tensor:
    if not isinstance(target, Traced):
        raise InvalidArgumentError(
            f"a NumPy array cannot hold traced values; {fix_for_assignment()}"
        )
    return target


def _apply_mode(indices: Tensor, length: int, mode: str) -> Tensor:
    """Brings indices inside an axis as `mode` asks. Bools are 0 and 1, not a mask."""
    if mode not in ("raise", "wrap", "clip"):
        raise InvalidArgumentError(f"the mode must be 'raise', 'wrap' or 'clip', got {mode!r}")
    indices = as_traced(indices) if contains_traced(indices) else np.asarray(indices, int)
    if np.can_cast(indices.dtype, np.int32):
        indices = indices.astype(np.int32)
    if mode == "raise":  # indexing checks those that it knows
        return indices
    return indices % length if mode == "wrap" else np.clip(indices, 0, length - 1)


def _apply_mode_from_zero(indices: Tensor, length: int, mode: str) -> Tensor:
    """Like `_apply_mode`, for functions in which a negative index does not count from the end."""
    indices = _apply_mode(indices, length, mode)
    if mode == "raise":
        problem = f"index {{}} is not in range({length}); mode='clip' or 'wrap' brings it inside"
        require_within(indices, 0, length, problem, DomainError)
    return indices


@implements("np.take")
def take(a: ArrayLike, indices: Tensor, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    x, axis = resolve_axis(a, axis)
    return x[indexing.axis_index(axis, _apply_mode(indices, x.shape[axis], mode))]


@implements("np.put")
def put(a: Tensor, ind: Tensor, v: ArrayLike, mode: str = "raise") -> None:
    set_flat(_require_traced(a), _apply_mode(ind, a.size, mode), v)


@implements("assignment to .flat")
def set_flat(x: Tensor, key: Any, values: ArrayLike) -> None:
    """Assigns by flat index. Too few values are repeated, and none at all change nothing."""
    values = as_traced(values, x.dtype)
    if values.size:
        if not indexing.parse_masked_index(key, 1):
            values = np.resize(values, indexing.parse_index(key, (x.size,), checked=False).shape)
        assign(x, indexing.update(x.flatten(), key, values, None).reshape(x.shape))


@implements("np.copyto")
def copyto(dst: Tensor, src: Tensor, casting: Any = "same_kind", where: ArrayLike = True) -> None:
    new = as_traced(src, result_type(dst, src) if is_weak(src) else None)
    new = indexing.broadcast_value(new.astype(dst.dtype, casting=casting), dst.shape)
    if where is not True:
        new = as_traced(np.where(expand(where, dst.shape), new, dst))
    assign(_require_traced(dst), new)


@implements("np.putmask")
def putmask(a: Tensor, mask: ArrayLike, values: ArrayLike) -> None:
    if (values := as_traced(values, a.dtype)).size:
        copyto(a, np.resize(values, a.shape), where=as_traced(mask).reshape(a.shape))


@implements("np.fill_diagonal")
def fill_diagonal(a: Tensor, val: ArrayLike) -> None:
    if a.ndim != 2 and (a.ndim < 2 or len(set(a.shape)) > 1):
        raise InvalidArgumentError(f"expected a matrix, or more axes of one length, got {a.shape}")
    if (values := as_traced(val)).size:
        count = min(a.shape)
        _require_traced(a)[(np.arange(count),) * a.ndim] = np.resize(values, count)


@implements("np.ufunc.at")
def at(ufunc: np.ufunc, a: Tensor, indices: Any, b: MaybeArray = None) -> None:
    if b is None:
        raise UnimplementedError("only ufuncs of two operands can be applied at indices")
    # NumPy narrows each result, but a scatter narrows the values before using them.
    given = b.all_rows() if isinstance(b, MaskedRows) else b
    is_array = isinstance(given, Traced | np.ndarray | np.integer)
    if is_array and ufunc not in _MODULAR and (values := as_traced(given)).dtype.kind in "iu":
        require_fits(values, a.dtype, "the value")
    assign(_require_traced(a), indexing.update(a, indices, b, ufunc))


@implements("np.choose")
def choose(a: ArrayLike, choices: Sequence[Tensor], *, mode: str = "raise") -> Tensor:
    index = _apply_mode_from_zero(as_traced(a), len(choices), mode)
    return np.select([index == n for n in range(len(choices))], list(choices), False)


def _result_shape(x: Tensor, indices: Tensor, axis: int) -> tuple[int, ...]:
    """The shape to which `take_along_axis` broadcasts its indices and the array's other axes."""
    if indices.ndim != x.ndim or indices.dtype.kind not in "iu":
        raise InvalidArgumentError(
            f"the indices must be integers with as many axes as {x.shape}, "
            f"got {indices.dtype} of shape {indices.shape}"
        )
    return np.broadcast_shapes(replace_dim(x.shape, axis, 1), indices.shape)


@implements("np.take_along_axis")
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Tensor:
    (x, axis), indices = resolve_axis(arr, axis), as_traced(indices)
    shape, length = _result_shape(x, indices, axis), x.shape[axis]
    indexing.check_index(indices, axis, length)
    indices = expand(indexing.wrap_negative(indices, length), shape)
    return apply(gather_along, expand(x, replace_dim(shape, axis, length)), indices, axis=axis)


@implements("np.put_along_axis")
def put_along_axis(arr: Tensor, indices: ArrayLike, values: Tensor, axis: int | None) -> None:
    target = _require_traced(arr).flatten() if axis is None else _require_traced(arr)
    (x, axis), indices = resolve_axis(target, axis), as_traced(indices)
    shape = _result_shape(x, indices, axis)
    x[tuple(indices if d == axis else positions(shape, d) for d in range(x.ndim))] = values
    if target is not arr:
        arr[...] = x.reshape(arr.shape)


@implements("np.compress")
def compress(condition: Any, a: ArrayLike, axis: int | None = None) -> Tensor:
    return take(a, np.flatnonzero(condition), axis)


@implements("np.ix_", gives_views=True)
def ix_(*args: Tensor) -> tuple[Tensor, ...]:
    vectors = [as_traced(x) if contains_traced(x) else np.ix_(x)[0] for x in args]
    if any(x.ndim != 1 or x.dtype.kind not in "iu" for x in vectors):
        raise InvalidArgumentError(f"traced indices must be vectors of integers, got {args}")
    return tuple(x.reshape(replace_dim((1,) * len(args), d, len(x))) for d, x in enumerate(vectors))


def _call_on_shape(function: Callable[..., Any], arr: Tensor, *given: Any, **keywords: Any) -> Any:
    """Runs in NumPy a function that reads only its array's shape."""
    return function(np.broadcast_to(0, arr.shape), *given, **keywords)


for _function in np.diag_indices_from, np.tril_indices_from, np.triu_indices_from:
    implements(f"np.{_function.__name__}")(functools.partial(_call_on_shape, _function))


@implements("np.unravel_index", order="?")
def unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    rest, coordinates = indices.astype(np.int64, casting="same_kind"), []
    problem = f"the index {{}} is outside an array of shape {shape}; clip it first"
    require_within(indices, 0, math.prod(as_ints(shape)), problem, DomainError)
    for length in reversed(as_ints(shape)):
        rest, coordinate = divmod(rest, length)
        coordinates.append(coordinate)
    return tuple(reversed(coordinates))


@implements("np.ravel_multi_index")
def ravel_multi_index(multi_index: Any, dims: Any, mode: Any = "raise") -> Tensor:
    flat, lengths = as_traced(0, np.int64), as_ints(dims)
    modes = [mode] * len(lengths) if isinstance(mode, str) else mode
    for index, length, mode in zip(multi_index, lengths, modes, strict=True):
        index = as_traced(index).astype(np.int64, casting="same_kind")
        flat = flat * length + _apply_mode_from_zero(index, length, mode)
    return flat
