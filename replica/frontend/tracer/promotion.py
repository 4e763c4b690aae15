"""NumPy's rules for the type in which an operation is computed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from compiler.errors import InvalidArgumentError
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.operands import as_traced
from replica.frontend.tracer.storage import Tensor, element_type_of, instruction_of, is_weak


def as_weak(x: Tensor) -> Tensor:
    """The same value, standing for a Python number."""
    return Traced(instruction_of(x), is_weak=True)


def result_type(*values: Any) -> np.dtype[Any]:
    """Like `np.result_type`, with weak traced values counted as Python numbers."""
    return np.result_type(*map(_promotion_operand, values))


def _promotion_operand(value: Any) -> Any:
    if isinstance(value, Traced):
        return value.dtype.type(0).item() if is_weak(value) else value.dtype
    if is_weak(value) or isinstance(value, np.ndarray | np.generic | np.dtype | type):
        return value
    return as_traced(value).dtype


def promote(*values: ArrayLike) -> list[Tensor]:
    """Converts the values to traced arrays of their common type."""
    dtype = result_type(*values)
    return [as_traced(value, dtype) for value in values]


def promote_inexact(*values: ArrayLike) -> list[Tensor]:
    """Converts the values to one floating or complex type, which for integers is float64."""
    dtype = result_type(*values)
    return [as_traced(value, np.float64 if dtype.kind in "biu" else dtype) for value in values]


def as_real(name: str, value: ArrayLike) -> Tensor:
    """Converts the value to a traced array, and refuses a complex one as "the `name`"."""
    if (x := as_traced(value)).dtype.kind == "c":
        raise InvalidArgumentError(f"the {name} must be real, got {x.dtype}; take .real or abs")
    return x


def widen(x: Tensor) -> Tensor:
    """Converts half floats to float32, in which formulas of several steps are computed."""
    return as_traced(x, element_type_of(x).arithmetic.dtype)


def loop_dtypes(ufunc: np.ufunc, inputs: Sequence[ArrayLike], dtype: Any = None) -> Sequence[Any]:
    """The dtypes of the inputs and then the outputs of the loop that NumPy would choose."""
    given: list[Any] = [_promotion_operand(x) for x in inputs]
    weak_types = () if all(map(is_weak, inputs)) else (int, float, complex)
    given = [type(x) if type(x) in weak_types else np.result_type(x) for x in given]
    signature = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),) * ufunc.nout
    return ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), signature=signature)
