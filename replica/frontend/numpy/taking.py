"""The functions that index for their caller, such as `take` and `put`, or that make indices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError, UnimplementedError
from compiler.numpy_errors import DomainError, IntegerOverflowError
from compiler.ops.indexing import gather_along
from compiler.ops.structure import replace_dim
from replica.frontend.numpy.creation import positions
from replica.frontend.numpy.index_parsing import (
    check_index,
    from_the_front,
    masked_key,
    selection_of,
)
from replica.frontend.numpy.indexing import fitted, updated
from replica.frontend.tracer.array import Tensor, Traced
from replica.frontend.tracer.checks import require_within
from replica.frontend.tracer.operands import (
    apply,
    as_ints,
    as_traced,
    axis_index,
    contains_traced,
    expand,
    resolve_axis,
    result_type,
)
from replica.frontend.tracer.registry import implements
from replica.frontend.tracer.variables import assign, is_weak

# Narrowing an operand of these changes no bit of a narrow result.
_MODULAR = np.add, np.subtract, np.multiply, np.bitwise_and, np.bitwise_or, np.bitwise_xor


def _assignable(target: Tensor) -> Tensor:
    if not isinstance(target, Traced):
        raise InvalidArgumentError(
            "a NumPy array cannot hold traced values; first wrap it in replica.asarray, or write "
            "a = a + x for a += x, and np.broadcast_to(traced, shape) for np.full(shape, traced)"
        )
    return target


def _within(indices: Tensor, length: int, mode: str) -> Tensor:
    """Integer indices, brought inside an axis as `mode` asks. Bools are 0 and 1, not a mask."""
    if mode not in ("raise", "wrap", "clip"):
        raise InvalidArgumentError(f"the mode must be 'raise', 'wrap' or 'clip', got {mode!r}")
    indices = as_traced(indices) if contains_traced(indices) else np.asarray(indices, int)
    if np.can_cast(indices.dtype, np.int32):
        indices = indices.astype(np.int32)
    if mode == "raise":  # indexing checks those that it knows
        return indices
    return indices % length if mode == "wrap" else np.clip(indices, 0, length - 1)


def _from_zero(indices: Traced, length: int, mode: str) -> Tensor:
    """`_within`, for the functions in which a negative index does not count from the end."""
    indices = _within(indices, length, mode)
    if mode == "raise":
        problem = f"index {{}} is not in range({length}); mode='clip' or 'wrap' brings it inside"
        require_within(indices, 0, length, problem, DomainError)
    return indices


@implements("np.take")
def take(a: Tensor, indices: Tensor, axis: int | None = None, *, mode: str = "raise") -> Tensor:
    x, axis = resolve_axis(a, axis)
    return x[axis_index(axis, _within(indices, x.shape[axis], mode))]


@implements("np.put")
def put(a: Tensor, ind: Tensor, v: Tensor, mode: str = "raise") -> None:
    set_flat(_assignable(a), _within(ind, a.size, mode), v)


@implements("assignment to .flat")
def set_flat(x: Tensor, key: Any, values: Tensor) -> None:
    """Too few values are repeated, and none at all change nothing."""
    values = as_traced(values, x.dtype)
    if values.size:
        if not masked_key(key, 1):
            values = np.resize(values, selection_of(key, (x.size,), checked=False).shape)
        assign(x, updated(x.flatten(), key, values, None).reshape(x.shape))


@implements("np.copyto")
def copyto(dst: Tensor, src: Tensor, casting: str = "same_kind", where: Tensor = True) -> None:
    new = as_traced(src, result_type(dst, src) if is_weak(src) else None)
    new = fitted(new.astype(dst.dtype, casting=casting), dst.shape)
    if where is not True:
        new = as_traced(np.where(expand(where, dst.shape), new, dst))
    assign(_assignable(dst), new)


@implements("np.putmask")
def putmask(a: Tensor, mask: Tensor, values: Tensor) -> None:
    if (values := as_traced(values, a.dtype)).size:
        copyto(a, np.resize(values, a.shape), where=as_traced(mask).reshape(a.shape))


@implements("np.fill_diagonal")
def fill_diagonal(a: Tensor, val: Tensor) -> None:
    if a.ndim != 2 and (a.ndim < 2 or len(set(a.shape)) > 1):
        raise InvalidArgumentError(f"expected a matrix, or more axes of one length, got {a.shape}")
    if (values := as_traced(val)).size:
        count = min(a.shape)
        _assignable(a)[(np.arange(count),) * a.ndim] = np.resize(values, count)


@implements("np.ufunc.at")
def at(ufunc: np.ufunc, a: Tensor, indices: Any, b: Tensor = None) -> None:
    if b is None:
        raise UnimplementedError("only ufuncs of two operands can be applied at indices")
    if isinstance(b, Traced | np.ndarray | np.integer) and ufunc not in _MODULAR:
        _require_kept(as_traced(b), a.dtype)
    assign(_assignable(a), updated(a, indices, b, ufunc))


def _require_kept(values: Traced, dtype: np.dtype[Any]) -> None:
    """NumPy narrows each result, and a scatter narrows the values before using them."""
    if values.dtype.kind in "iu" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        problem = f"the value {{}} does not fit {dtype}; widen the array with astype"
        require_within(values, limits.min, limits.max + 1, problem, IntegerOverflowError)


@implements("np.choose")
def choose(a: Tensor, choices: Sequence[Tensor], *, mode: str = "raise") -> Tensor:
    index = _from_zero(as_traced(a), len(choices), mode)
    return np.select([index == n for n in range(len(choices))], list(choices), False)


def _beside(x: Tensor, indices: Tensor, axis: int) -> tuple[int, ...]:
    """The shape to which the indices of `take_along_axis` and the array's other axes broadcast."""
    if indices.ndim != x.ndim or indices.dtype.kind not in "iu":
        raise InvalidArgumentError(
            f"the indices must be integers with as many axes as {x.shape}, "
            f"got {indices.dtype} of shape {indices.shape}"
        )
    return np.broadcast_shapes(replace_dim(x.shape, axis, 1), indices.shape)


@implements("np.take_along_axis")
def take_along_axis(arr: Tensor, indices: Tensor, axis: int | None = -1) -> Tensor:
    (x, axis), indices = resolve_axis(arr, axis), as_traced(indices)
    shape, length = _beside(x, indices, axis), x.shape[axis]
    check_index(indices, axis, length)
    indices = expand(from_the_front(indices, length), shape)
    return apply(gather_along, expand(x, replace_dim(shape, axis, length)), indices, axis=axis)


@implements("np.put_along_axis")
def put_along_axis(arr: Tensor, indices: Tensor, values: Tensor, axis: int) -> None:
    (x, axis), indices = resolve_axis(_assignable(arr), axis), as_traced(indices)
    shape = _beside(x, indices, axis)
    x[tuple(indices if d == axis else positions(shape, d) for d in range(x.ndim))] = values
    if x.shape != arr.shape:  # flattening may have copied it
        arr[...] = x.reshape(arr.shape)


@implements("np.compress")
def compress(condition: Any, a: Tensor, axis: int | None = None) -> Tensor:
    return take(a, np.flatnonzero(condition), axis)


@implements("np.ix_", gives_views=True)
def ix_(*args: Tensor) -> tuple[Tensor, ...]:
    vectors = [as_traced(x) if contains_traced(x) else np.ix_(x)[0] for x in args]
    if any(x.ndim != 1 or x.dtype.kind not in "iu" for x in vectors):
        raise InvalidArgumentError(f"traced indices must be vectors of integers, got {args}")
    return tuple(x.reshape(replace_dim((1,) * len(args), d, len(x))) for d, x in enumerate(vectors))


def _of_the_shape_alone(function: Callable[..., Any]) -> None:
    @implements(f"np.{function.__name__}")
    def implementation(arr: Tensor, *arguments: Any, **keywords: Any) -> Any:
        return function(np.broadcast_to(0, arr.shape), *arguments, **keywords)


_of_the_shape_alone(np.diag_indices_from)
_of_the_shape_alone(np.tril_indices_from)
_of_the_shape_alone(np.triu_indices_from)


@implements("np.unravel_index")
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
        flat = flat * length + _from_zero(index, length, mode)
    return flat
