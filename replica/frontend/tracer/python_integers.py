"""Traced values that stand for Python integers, which have no width and so never wrap."""

from __future__ import annotations

from typing import Any

import numpy as np

from compiler.numpy_errors import IntegerOverflowError
from replica.frontend.tracer.array import Tensor, Traced
from replica.frontend.tracer.checks import require_within
from replica.frontend.tracer.variables import instruction_of, is_weak


def is_traced_integer(x: object) -> bool:
    return isinstance(x, Traced) and is_weak(x) and x.dtype.kind in "iu"


def as_weak(x: Traced) -> Tensor:
    """The same value, as a Python number."""
    return Traced(instruction_of(x), is_weak=True)


def require_fits(x: Traced, dtype: np.dtype[Any]) -> None:
    """Fails the run where NumPy would refuse to give the integer this type."""
    if dtype.kind in "iu":
        problem = f"the Python integer {{}} does not fit {dtype}; widen the array with astype"
        limits = np.iinfo(dtype)
        require_within(x, limits.min, limits.max + 1, problem, IntegerOverflowError)
