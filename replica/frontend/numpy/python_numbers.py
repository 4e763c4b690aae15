"""Operators on Python numbers alone. They give Python numbers, by Python's rules."""

from __future__ import annotations

from typing import Any

import numpy as np

from compiler.numpy_errors import DomainError, IntegerOverflowError
from compiler.ops.elementwise import negate
from replica.frontend.tracer.array import Tensor, Traced
from replica.frontend.tracer.checks import require
from replica.frontend.tracer.operands import as_traced
from replica.frontend.tracer.python_integers import as_weak, is_traced_integer
from replica.frontend.tracer.registry import implements
from replica.frontend.tracer.variables import instruction_of

_MAX_STEP = 2**16  # a count that goes by such steps takes too long to overflow to be checked
# `~` is among them, unlike Python's, as it has to stand in for `not`.
_LOGICAL = np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert


@implements("Python arithmetic", gives_views=True)
def operate(ufunc: np.ufunc, *operands: Tensor) -> Any:
    if ufunc not in _LOGICAL:
        operands = tuple(map(_as_number, operands))
    is_whole = all(type(x) is int or is_traced_integer(x) for x in operands)
    if is_whole and ufunc is np.power and _is_negated(operands[1]):
        return as_weak(np.power(as_traced(operands[0]).astype(float), operands[1]))
    result = ufunc(*operands)
    if is_whole and len(operands) == 2:
        _check(ufunc, result, *operands)
    if isinstance(result, tuple):
        return tuple(map(as_weak, result))
    return as_weak(result)


def _as_number(x: Tensor) -> Tensor:
    """In arithmetic a Python bool is an integer: `True + True` is 2."""
    if isinstance(x, Traced):
        return as_weak(x.astype(np.int64)) if x.dtype == bool else x
    return int(x) if isinstance(x, bool) else x


def _is_negated(exponent: Tensor) -> bool:
    """`10**-k` is a float. Any other power of integers is an integer, or an error."""
    return instruction_of(exponent).op is negate if isinstance(exponent, Traced) else exponent < 0


def _check(ufunc: np.ufunc, result: Any, x: Tensor, y: Tensor) -> None:
    """Fails the run where Python would raise, or would need more than 64 bits."""
    if ufunc in (np.floor_divide, np.remainder, np.divmod):
        require(as_traced(y) != 0, DomainError, "integer division by zero")
    if ufunc in (np.left_shift, np.right_shift):
        require(as_traced(y) >= 0, DomainError, "the shift count {} is negative", as_traced(y))
    is_counting = any(type(operand) is int and abs(operand) <= _MAX_STEP for operand in (x, y))
    if ufunc in (np.multiply, np.power, np.left_shift) or (
        ufunc in (np.add, np.subtract) and not is_counting
    ):
        a, b = (as_traced(operand).astype(float) for operand in (x, y))
        estimate = a * np.exp2(np.minimum(b, 64)) if ufunc is np.left_shift else ufunc(a, b)
        # A result that has wrapped is at least 2**64 from the true one.
        require(
            abs(estimate - result.astype(float)) < 2.0**62,
            IntegerOverflowError,
            "a Python integer grows past 64 bits; make it a float, or an np.int64 if it may wrap",
        )
