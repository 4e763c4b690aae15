"""Elementwise functions that are not ufuncs: conversion, selection, rounding and comparison."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from compiler.errors import InvalidArgumentError, UnimplementedError
from compiler.hlo.types import element_type
from compiler.ops import elementwise as ops
from replica.frontend.tracer import operands, storage
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.operands import apply, as_traced, broadcast_together, expand
from replica.frontend.tracer.overrides import implements
from replica.frontend.tracer.promotion import as_weak, promote, promote_inexact, result_type
from replica.frontend.tracer.scope import run_user_code
from replica.frontend.tracer.storage import MaybeArray, Tensor, element_type_of, instruction_of
from replica.frontend.tracer.views import assign, make_view

implements("np.result_type")(
    lambda *given: result_type(*(np.dtype(x) if isinstance(x, str) else x for x in given))
)
implements("np.can_cast")(lambda from_, to, casting="safe": np.can_cast(from_.dtype, to, casting))
implements("np.iscomplexobj")(lambda x: x.dtype.kind == "c")
implements("np.isrealobj")(lambda x: x.dtype.kind != "c")
implements("np.iscomplex")(lambda x: x.imag != 0)
implements("np.isreal")(lambda x: x.imag == 0)
implements("np.isposinf")(lambda x: x == np.inf)
implements("np.isneginf")(lambda x: x == -np.inf)
implements("np.allclose")(lambda *arguments, **keywords: np.isclose(*arguments, **keywords).all())
implements("np.fix")(lambda x: np.trunc(x))
implements("np.copy", order="K", gives_scalars=False)(
    lambda a, order="K", subok=False: Traced(instruction_of(a))
)


@implements("np.astype", gives_views=True, order="K")
def astype(
    x: Tensor, dtype: Any, *, order: str = "K", copy: bool = True, casting: Any = "unsafe"
) -> Tensor:
    if not np.can_cast(x.dtype, dtype, casting):
        raise InvalidArgumentError(
            f"cannot cast {x.dtype} to {np.dtype(dtype)} by the rule {casting!r}"
        )
    converted = operands.cast(x, dtype)
    return Traced(instruction_of(converted)) if copy else converted


@implements("ndarray.view", gives_views=True)
def view(x: Tensor, dtype: Any) -> Tensor:
    type, before = element_type(np.dtype(dtype)), element_type_of(x)
    if type.bytes != x.itemsize:
        raise UnimplementedError(f"the dtype must be as wide as {x.dtype}, got {type.dtype}")
    if type is before:
        return x[...]
    return make_view(
        x,
        functools.partial(apply, ops.bitcast_convert, type=type),
        lambda base, new: apply(ops.bitcast_convert, new, type=before),
        storage.strides_of(x),
    )


def _define_complex_part(
    name: str, op: ops.ScalarOp, otherwise: Callable[[Tensor], Tensor]
) -> None:
    """Registers `real` or `imag`, which is a view. `otherwise` gives it for a real array."""

    def replace_part(z: Tensor, new: Tensor) -> Tensor:
        parts = (new if part is op else apply(part, z) for part in (ops.real, ops.imag))
        return apply(ops.complex_, *parts)

    @implements(f"np.{name}", gives_views=True)
    def get(val: Tensor) -> Tensor:
        if val.dtype.kind != "c":
            return otherwise(val)
        strides = [2 * stride for stride in storage.strides_of(val)]
        return make_view(val, functools.partial(apply, op), replace_part, strides)

    @implements(f"assignment to .{name}")
    def set_(z: Tensor, value: ArrayLike) -> None:
        if z.dtype.kind != "c":
            raise InvalidArgumentError(f"expected a complex array, got {z.dtype}; use x[...] =")
        assign(z, replace_part(z, expand(as_traced(value, z.real.dtype), z.shape)))


_define_complex_part("real", ops.real, lambda x: x[...])
_define_complex_part(
    "imag", ops.imag, lambda x: make_view(x, np.zeros_like, None, storage.strides_of(x))
)


@implements("np.angle")
def angle(z: Tensor, deg: bool = False) -> Tensor:
    radians = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return np.degrees(radians) if deg else radians


@implements("np.where", order="K")
def where(condition: ArrayLike, *choices: Tensor) -> Tensor:
    if len(choices) != 2:
        raise UnimplementedError(
            "with one argument, the shape of its result depends on the values; "
            "write np.where(condition, x, y)"
        )
    return apply(ops.select, *broadcast_together(as_traced(condition, bool), *promote(*choices)))


@implements("np.select")
def select(
    condlist: Sequence[Tensor], choicelist: Sequence[Tensor], default: ArrayLike = 0
) -> Tensor:
    *choices, result = promote(*choicelist, default)
    for condition, choice in reversed(list(zip(condlist, choices, strict=True))):
        result = np.where(condition, choice, result)
    return result


@implements("np.clip", order="K")
def clip(
    a: ArrayLike,
    a_min: MaybeArray = None,
    a_max: MaybeArray = None,
    *,
    min: MaybeArray = None,
    max: MaybeArray = None,
) -> Tensor:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise InvalidArgumentError("give the bounds as a_min and a_max, or as min and max")
    a, low, high = as_traced(a), a_min if min is None else min, a_max if max is None else max
    if a.dtype.kind in "iu":  # Python integers beyond the type's range do not bind
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
        low, high = _limit_bound(np.maximum, low, a), _limit_bound(np.minimum, high, a)
    raised = a if low is None else np.maximum(a, low)
    return raised if high is None else np.minimum(raised, high)


def _limit_bound(limit: np.ufunc, bound: Any, a: Tensor) -> MaybeArray:
    """Clamps a bound that is a traced Python integer to the range of the array's type."""
    if not operands.is_traced_integer(bound):
        return bound
    both = np.iinfo(a.dtype), np.iinfo(bound.dtype)
    end = max(x.min for x in both) if limit is np.maximum else min(x.max for x in both)
    return as_weak(limit(bound, end))


@implements("np.round", "np.around")
def round_(a: Tensor, decimals: int = 0) -> Tensor:
    if a.dtype.kind in "iu":
        return a if decimals >= 0 else round_(a.astype(np.float64), decimals).astype(a.dtype)
    if a.dtype.kind == "c":
        return apply(ops.complex_, round_(a.real, decimals), round_(a.imag, decimals))
    if not decimals:
        return np.rint(a)
    scale = 10.0 ** abs(decimals)
    return np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale


@implements("np.nan_to_num", gives_views=True)
def nan_to_num(
    x: Tensor,
    copy: bool = True,
    nan: Tensor | float = 0.0,
    posinf: MaybeArray = None,
    neginf: MaybeArray = None,
) -> Tensor:
    result = _make_finite(as_traced(x), nan, posinf, neginf)
    if copy or storage.is_scalar(x):
        return result.copy()
    np.copyto(x, result)
    return x


def _make_finite(x: Tensor, nan: ArrayLike, posinf: MaybeArray, neginf: MaybeArray) -> Tensor:
    if x.dtype.kind == "c":
        parts = (_make_finite(part, nan, posinf, neginf) for part in (x.real, x.imag))
        return apply(ops.complex_, *parts)
    if not element_type_of(x).is_float:
        return x
    largest = np.nextafter(x.dtype.type(np.inf), x.dtype.type(0))
    values = nan, largest if posinf is None else posinf, -largest if neginf is None else neginf
    conditions = [np.isnan(x), x == np.inf, x == -np.inf]
    return select(conditions, [as_traced(value, x.dtype) for value in values], x)


@implements("np.sinc")
def sinc(x: ArrayLike) -> Tensor:
    [x] = promote_inexact(x)
    # Near 0 the derivatives of the quotient cancel, so there it is a Taylor series.
    is_small = abs(x) < 1 / 32
    small, angle = math.pi * np.where(is_small, x, 0), math.pi * np.where(is_small, 1, x)
    series = np.ones_like(small)
    for n in (10, 8, 6, 4, 2):
        series = 1 - series * small * small / (n * (n + 1))
    return np.where(is_small, series, np.sin(angle) / angle)


@implements("np.isclose")
def isclose(
    a: ArrayLike,
    b: ArrayLike,
    rtol: Tensor | float = 1e-5,
    atol: Tensor | float = 1e-8,
    equal_nan: bool = False,
) -> Tensor:
    a, b = promote_inexact(a, b)
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | np.isnan(a) & np.isnan(b) if equal_nan else close


@implements("np.array_equal")
def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> Any:
    a, b = as_traced(a1), as_traced(a2)
    if a.shape != b.shape:
        return as_traced(False)
    return np.all((a == b) | np.isnan(a) & np.isnan(b) if equal_nan else a == b)


@implements("np.piecewise")
def piecewise(
    x: ArrayLike, condlist: Any, funclist: Any, *arguments: Any, **keywords: Any
) -> Tensor:
    x = as_traced(x)
    conditions = [condlist] if as_traced(condlist).ndim == x.ndim else list(condlist)
    conditions = [as_traced(condition, bool) for condition in conditions]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~np.any(as_traced(conditions), 0))
    result = np.zeros_like(x, shape=x.size)
    for condition, piece in zip(conditions, funclist, strict=True):
        mask = expand(condition, x.shape).reshape(-1)
        with run_user_code():
            value = piece(x.ravel()[mask], *arguments, **keywords) if callable(piece) else piece
        result[mask] = value
    return result.reshape(x.shape)
