"""Operators on Python numbers alone. They give Python numbers, by Python's rules."""

from __future__ import annotations

from typing import Any

import numpy as np

from compiler.numpy_errors import DomainError, IntegerOverflowError
from compiler.ops.elementwise import negate
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.checks import require
from replica.frontend.tracer.operands import as_traced, as_weak, is_traced_integer
from replica.frontend.tracer.registry import implements
from replica.frontend.tracer.variables import Tensor, instruction_of

_MAX_STEP = 2**16  # a count that goes by such steps takes too long to overflow to be checked
# `~` is among them, unlike Python's, as it has to stand in for `not`.
_LOGICAL = np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert
_FLOORED = np.floor_divide, np.remainder, np.divmod


@implements("Python arithmetic", gives_views=True)
def operate(ufunc: np.ufunc, *operands: Any) -> Any:
    if ufunc not in _LOGICAL:
        operands = tuple(map(_as_number, operands))
    are_integers = all(type(x) is int or is_traced_integer(x) for x in operands)
    if are_integers and ufunc is np.power and _is_negated(operands[1]):
        return as_weak(np.power(as_traced(operands[0]).astype(float), operands[1]))
    result = ufunc(*operands)
    if ufunc is np.divide or (ufunc in _FLOORED and not are_integers):
        problem = "division by zero; test the divisor, or make it a NumPy float for infinity"
        require(operands[1] != 0, DomainError, problem)
    if are_integers and len(operands) == 2:
        _check_integers(ufunc, result, *operands)
    if isinstance(result, tuple):
        return tuple(map(as_weak, result))
    return as_weak(result)


def _as_number(x: Tensor | complex) -> Tensor | complex:
    """Converts a bool to an integer, as Python does in arithmetic: `True + True` is 2."""
    if isinstance(x, Traced):
        return as_weak(x.astype(np.int64)) if x.dtype == bool else x
    return int(x) if isinstance(x, bool) else x


def _is_negated(exponent: Tensor | int) -> bool:
    """Whether the exponent is written negative, as in `10**-k`, which gives a float."""
    return exponent < 0 if isinstance(exponent, int) else instruction_of(exponent).op is negate


def _check_integers(ufunc: np.ufunc, result: Any, x: Tensor | int, y: Tensor | int) -> None:
    """Fails the run where Python would raise, or would need more than 64 bits."""
    if ufunc in _FLOORED:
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
