"""NumPy's `axis` and `shape` arguments, and indexing along one axis."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike

from replica.frontend.tracer.operands import as_traced
from replica.frontend.tracer.storage import Tensor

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
