"""`x[mask]` for a traced mask, held as all the rows together with the mask."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Instruction
from compiler.numpy_errors import DomainError
from compiler.ops.structure import parameter, replace_dim
from replica.call_site import user_source
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.checks import require
from replica.frontend.tracer.known import restart_if_known
from replica.frontend.tracer.overrides import call_ufunc
from replica.frontend.tracer.scope import active_scope
from replica.frontend.tracer.storage import Tensor, element_type_of, instruction_of, is_weak

_ELEMENTWISE = {np.where, np.clip, np.round, np.nan_to_num}
_OTHER_MASK = "here two masks differ or lie on different axes, so use the same one for both"
_ALIASES = {np.amin: np.min, np.amax: np.max}
_REDUCTIONS = {np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all, np.min, np.max, *_ALIASES}


def _method(function: Any) -> Callable[..., Any]:
    return lambda self, *arguments, **keywords: function(self, *arguments, **keywords)


class MaskedRows(NDArrayOperatorsMixin):
    """The rows that a traced mask selects. Their number is known only when the program runs.

    They can go through ufuncs and matrix products, be reduced, be assigned under the same mask,
    and index other arrays.
    """

    has_priority_over_traced = True

    def __init__(self, mask: Tensor, rows: Tensor, row_rank: int) -> None:
        self._mask = mask
        self._rows = rows  # one for each element of the mask, selected or not
        self._row_rank = row_rank  # how many axes follow the selected one, as broadcasting counts
        self._source = user_source()

    def unmask(self, mask: Tensor, row_rank: int) -> Tensor:
        """Puts the rows back where `mask` took them from, for an assignment under that mask."""
        if not self._has_same_mask(mask, row_rank):
            self._refuse(_OTHER_MASK)
        return self._rows.reshape(replace_dim(self._rows.shape, self._axis, *mask.shape))

    def all_rows(self) -> Tensor:
        """A row for each element of the mask, with ones in those that it leaves out."""
        rows: Tensor = self._as_operand(self)
        return rows

    def take_from(self, x: Tensor, key: tuple[Any, ...]) -> MaskedRows:
        """`x[key]`, where the key begins with these rows."""
        rows = x[self._fill_key(key, lambda _: 0)]
        return MaskedRows(self._mask, rows, rows.ndim - 1)

    def scatter_arguments(
        self, x: Tensor, key: tuple[Any, ...], value: Any
    ) -> tuple[tuple[Any, ...], Tensor]:
        """The key and value of `x[key] = value` for all rows. Those left out are out of bounds."""
        row = self.take_from(x, key)._rows.shape[1:]  # this checks the indices that count
        values = np.zeros_like(x, shape=(*self._mask.shape, *row))
        values[self._mask] = value
        return self._fill_key(key, lambda axis: x.shape[axis]), values.reshape(
            self._mask.size, *row
        )

    def _fill_key(self, key: tuple[Any, ...], fill: Callable[[int], int]) -> tuple[Any, ...]:
        """A key that begins with selected indices, with `fill(axis)` for those left out."""
        indices = [*itertools.takewhile(lambda item: isinstance(item, MaskedRows), key)]
        others = key[len(indices) :]
        if self._axis or any(x.dtype.kind not in "iu" for x in indices) or not _are_basic(others):
            self.refuse()
        if not all(
            x.ndim == self.ndim and x._has_same_mask(self._mask, self._row_rank) for x in indices
        ):
            self._refuse(_OTHER_MASK)
        wide = (x._rows if x._rows.itemsize == 8 else x._rows.astype(np.int64) for x in indices)
        return (*(np.where(self._row_mask(), x, fill(n)) for n, x in enumerate(wide)), *others)

    @property
    def _axis(self) -> int:
        return int(self.ndim) - self._row_rank - 1

    @property
    def shape(self) -> tuple[Any, ...]:
        count = Traced(instruction_of(self._mask.sum()), is_weak=True)
        return (*self._rows.shape[: self._axis], count, *self._rows.shape[self._axis + 1 :])

    size = property(lambda self: math.prod(self.shape))
    T = property(lambda self: MaskedRows(self._mask, self._rows.T, self._axis))
    dtype = property(lambda self: self._rows.dtype)
    ndim = property(lambda self: self._rows.ndim)
    sum, prod, mean, var, std = map(_method, [np.sum, np.prod, np.mean, np.var, np.std])
    any, all, min, max, dot = map(_method, [np.any, np.all, np.min, np.max, np.dot])

    def astype(self, dtype: Any) -> MaskedRows:
        return self._with_rows(self._rows.astype(dtype))

    def __getitem__(self, key: Any) -> MaskedRows:
        """Picks again by a mask of these rows, or indexes the other axes after a `:`."""
        if isinstance(key, MaskedRows) and key.dtype == bool and key.ndim == 1 and not self._axis:
            both = self._mask & key.unmask(self._mask, 0)
            return MaskedRows(both, self._rows.copy(), self._row_rank)
        items = key if isinstance(key, tuple) else (key,)
        if not _are_basic(items) or items[: self._axis + 1] != (slice(None),) * (self._axis + 1):
            self.refuse()
        rows = self._rows[key]
        return MaskedRows(self._mask, rows, rows.ndim - self._axis - 1)

    def _with_rows(self, rows: Tensor) -> MaskedRows:
        return MaskedRows(self._mask, rows, self._row_rank)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        if ufunc is np.matmul and method == "__call__" and not keywords:
            return self._multiply(*inputs)
        if method == "at":
            return call_ufunc(ufunc, method, inputs, keywords)
        out = keywords.pop("out", None)
        is_elementwise = method == "__call__" and ufunc.signature is None and ufunc.nout == 1
        if not is_elementwise or "where" in keywords or (out and out[0] is not self):
            self.refuse()
        rows = ufunc(*map(self._as_operand, inputs), **keywords)
        if out is None:
            return self._with_rows(rows)
        np.copyto(self._rows, rows)
        return self

    def _as_operand(self, x: Any) -> Any:
        """Replaces unselected rows by ones, since NaN from them would spoil a gradient."""
        if isinstance(x, MaskedRows) and self._has_same_mask(x._mask, x._row_rank):
            return np.where(self._row_mask(), x._rows, x.dtype.type(1))
        if isinstance(x, MaskedRows):
            x._refuse(_OTHER_MASK)
        if math.prod(np.shape(x)[: -self._row_rank or None][-1:]) != 1:
            self.refuse()
        is_array = isinstance(x, Traced) and not is_weak(x)
        return np.where(self._row_mask(), x, x.dtype.type(1)) if is_array else x

    def _multiply(self, a: Any, b: Any) -> Any:
        """A matrix product, which contracts the selected axis of both or keeps that of one."""
        ranks = [x.ndim if isinstance(x, MaskedRows) else np.ndim(x) for x in (a, b)]
        if not set(ranks) <= {1, 2}:
            self.refuse()
        if isinstance(a, MaskedRows) and isinstance(b, MaskedRows):
            if a._row_rank:
                self.refuse()
            if not b._has_same_mask(a._mask, b.ndim - 1):
                self._refuse(_OTHER_MASK)
            left, right = (np.where(x._row_mask(), x._rows, x.dtype.type(0)) for x in (a, b))
            return left @ right
        if self is a and self._row_rank:
            return MaskedRows(self._mask, self._as_operand(a) @ b, ranks[1] - 1)
        if self is b and self._axis:
            return self._with_rows(a @ self._as_operand(b))
        self.refuse()

    def __array_function__(
        self, function: Any, types: Any, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> Any:
        if function is np.dot and len(arguments) == 2 and not keywords:
            return self._multiply(*arguments)
        if function is np.linalg.norm and len(arguments) == 1 and "ord" not in keywords:
            return np.sqrt((abs(self * 1.0) ** 2).sum(**keywords))
        if function in _ELEMENTWISE and not keywords:
            return self._with_rows(function(*map(self._as_operand, arguments)))
        if function not in _REDUCTIONS or arguments[0] is not self or "where" in keywords:
            self.refuse()
        return self._reduce(_ALIASES.get(function, function), *arguments[1:], **keywords)

    def _reduce(self, function: Any, axis: Any = None, *arguments: Any, **keywords: Any) -> Any:
        rows = self._as_operand(self)
        if axis is not None and self._axis not in (axes := normalize_axis_tuple(axis, self.ndim)):
            rows = function(rows, axis, *arguments, **keywords)
            lost = sum(d > self._axis for d in axes) if rows.ndim < self.ndim else 0
            return MaskedRows(self._mask, rows, self._row_rank - lost)
        type = element_type_of(rows)
        if function in (np.min, np.max) and "initial" not in keywords:
            problem = f"the mask picks nothing, so there is no {function.__name__}; pass initial="
            require(self._mask.any(), DomainError, problem)
            keywords["initial"] = type.highest if function is np.min else type.lowest
        return function(rows, axis, *arguments, **keywords, where=self._row_mask())

    def _row_mask(self) -> Tensor:
        return self._mask.reshape(self._mask.size, *[1] * self._row_rank)

    def _has_same_mask(self, mask: Tensor, row_rank: int) -> bool:
        masks = instruction_of(self._mask), instruction_of(mask)
        return row_rank == self._row_rank and _are_equivalent(*masks)

    def refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        self._refuse("keep every element, with np.where(mask, x, 0)")

    __array__ = __bool__ = __iter__ = __setitem__ = refuse

    def __len__(self) -> NoReturn:
        self._refuse("for len() write .shape[0], or drop a test that only skips an empty array")

    def _refuse(self, fix: str) -> NoReturn:
        restart_if_known(self._mask)
        problem = "with a traced mask, the shape of x[mask] depends on the values"
        is_in_call = (scope := active_scope()) and scope.call  # which names its own line
        raise InvalidArgumentError(f"{'' if is_in_call else f'{self._source}: '}{problem}; {fix}")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"x[mask] has no attribute {name!r}")
        self.refuse()


def _are_basic(items: tuple[Any, ...]) -> bool:
    return all(x is None or isinstance(x, int | np.integer | slice) for x in items)


def row_shape(shape: tuple[int, ...], mask: Tensor, axis: int) -> tuple[int, ...]:
    """The shape of one row: the axes after those of a mask that starts at `axis`, and must fit."""
    if mask.shape != shape[axis : axis + mask.ndim]:
        raise InvalidArgumentError(f"a mask of shape {mask.shape} does not fit {shape} at {axis}")
    return shape[axis + mask.ndim :]


def _are_equivalent(a: Instruction, b: Instruction) -> bool:
    """Whether two values are sure to be equal, as the masks in `y[x > 0] = x[x > 0]` are."""
    pending, seen = [(a, b)], set()
    while pending:
        x, y = pair = pending.pop()
        if x is not y and pair not in seen:
            seen.add(pair)
            recipes = [(z.op, z.shape, z.attributes, len(z.operands)) for z in pair]
            if recipes[0] != recipes[1] or x.op is parameter or x.has_effect:
                return False
            pending += zip(x.operands, y.operands)
    return True
