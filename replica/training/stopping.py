"""A callback's request to stop, and how a later call knows the callback that made it."""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import inspect
import numbers
import reprlib
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError


def asks_to_stop(answer: Any) -> bool:
    """Whether a callback returned a true boolean, of any array library. Other values go on."""
    if answer is None or isinstance(answer, bool | np.bool_):
        return bool(answer)
    if not _is_boolean(getattr(answer, "dtype", getattr(answer, "type", None))):
        return False
    truths = np.asarray(answer).astype(bool)
    if truths.any() and not truths.all():
        raise InvalidArgumentError(
            f"the callback returned {reprlib.repr(answer)}, which is partly true; return one "
            "boolean, as from .any() or .all()"
        )
    return bool(truths.any())


def _is_boolean(dtype: Any) -> bool:
    if isinstance(dtype, np.dtype):  # which is slow to print
        return dtype.kind == "b"
    return "bool" in str(dtype).lower()


def callback_fingerprint(callback: Callable[..., Any]) -> str:
    """Stands for a callback's names and constants, and the numbers that it compares against now.

    Its other variables are left out, since they hold the likes of logs and start times.
    """
    variables: dict[str, Any] = {}
    parts: list[object] = []
    while isinstance(callback, functools.partial):
        parts += [x for x in callback.args if isinstance(x, numbers.Real)]
        variables, callback = callback.keywords | variables, callback.func
    if not inspect.isroutine(callback):
        callback = callback.__call__  # type: ignore[operator]
    if inspect.ismethod(callback):
        variables, callback = (
            getattr(callback.__self__, "__dict__", {}) | variables,
            callback.__func__,
        )
    if inspect.isfunction(function := inspect.unwrap(callback)):
        variables = _variables(function) | variables
        compared = {name: variables.get(name) for name in _compared_names(function.__code__)}
        parts += [(k, str(x)) for k, x in compared.items() if isinstance(x, numbers.Real)]
        parts += _outline(function.__code__)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _variables(function: Any) -> dict[str, Any]:
    variables: dict[str, Any] = function.__globals__ | dict.fromkeys(function.__code__.co_varnames)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            variables[name] = cell.cell_contents
    parameters = inspect.signature(function).parameters
    return variables | {name: parameter.default for name, parameter in parameters.items()}


def _compared_names(code: CodeType) -> Iterator[str]:
    """The variables and attributes that are written within a comparison."""
    instructions = list(dis.get_instructions(code))
    comparisons = [_span(x) for x in instructions if x.opname == "COMPARE_OP"]
    for instruction in instructions:
        start, end = _span(instruction)
        if "LOAD" in instruction.opname and any(a <= start and end <= b for a, b in comparisons):
            names = instruction.argval
            yield from map(str, names if isinstance(names, tuple) else [names])


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    line, end_line, column, end_column = (n or 0 for n in instruction.positions or [0] * 4)
    return (line, column), (end_line, end_column)


def _outline(code: CodeType) -> Iterator[object]:
    """What stays the same when a function is moved, or its messages are reworded."""
    yield code.co_names, code.co_freevars
    for instruction in dis.get_instructions(code):
        if isinstance(value := instruction.argval, CodeType):
            yield from _outline(value)
        elif instruction.opname == "COMPARE_OP" or (
            instruction.opname.endswith(("_CONST", "_INT")) and isinstance(value, numbers.Real)
        ):
            yield value
