"""A fingerprint of a callback, by which a resumed run knows the one that stopped it."""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import inspect
import itertools
import numbers
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any

_MAX_DEPTH = 4  # of attributes, keys and calls that are followed from a callback
_COMPARISONS = "less", "less_equal", "greater", "greater_equal", "equal", "isclose", "allclose"


def callback_fingerprint(callback: Callable[..., Any]) -> str:
    """Hashes a callback's names and constants, and the numbers that it now compares against.

    Its other variables are left out, since they hold the likes of logs and start times.
    """
    return hashlib.sha256(repr(list(_parts(callback, _MAX_DEPTH))).encode()).hexdigest()


def _parts(callback: Callable[..., Any], depth: int) -> Iterator[object]:
    """What is hashed of a callback, and of the user's functions that it calls to compare."""
    variables: dict[str, Any] = {}
    while isinstance(callback, functools.partial):
        yield from (x for x in callback.args if isinstance(x, numbers.Real))
        variables, callback = callback.keywords | variables, callback.func
    if not inspect.isroutine(callback):
        callback = callback.__call__  # type: ignore[operator]
    if inspect.ismethod(callback):
        variables, callback = _members(callback.__self__) | variables, callback.__func__
    if not inspect.isfunction(function := inspect.unwrap(callback)):
        return
    code, variables = function.__code__, _variables(function) | variables
    named = _resolve(variables, _names_of_used_calls(code), depth)
    helpers = [(name, value) for name, value in named if depth and _has_comparison(value)]
    compared = _compared_names(code, [*_COMPARISONS, *(name for name, _ in helpers)])
    for name, value in _resolve(variables, compared, depth):
        if isinstance(value, numbers.Real):
            yield name, str(value)
    yield from _outline(code)
    for _, helper in helpers:
        yield from _parts(helper, depth - 1)


def _resolve(
    scope: Mapping[str, Any], names: Sequence[str], depth: int
) -> Iterator[tuple[str, Any]]:
    """Looks the names up as variables, and then as attributes or keys of those variables."""
    for name in dict.fromkeys(names):
        if (value := scope.get(name)) is not None:
            yield name, value
            if depth:
                yield from _resolve(_members(value), names, depth - 1)


def _members(value: Any) -> dict[str, Any]:
    """A dict's items, or else an object's attributes and methods."""
    if isinstance(value, dict):
        return value
    members = {k: x for kind in type(value).__mro__[::-1] for k, x in vars(kind).items()}
    for name, member in members.items():
        if inspect.isfunction(member):
            members[name] = member.__get__(value)
        elif inspect.ismemberdescriptor(member):
            members[name] = getattr(value, name, None)
    return {**members, **getattr(value, "__dict__", {})}


def _has_comparison(value: Any) -> bool:
    """Whether it is a function or callable of the user's own, with a comparison in it."""
    function = value if inspect.isroutine(value) else _members(value).get("__call__")
    if not isinstance(code := getattr(function, "__code__", None), CodeType):
        return False
    libraries = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    return not code.co_filename.startswith(libraries) and bool(_compared_names(code, _COMPARISONS))


def _variables(function: Any) -> dict[str, Any]:
    variables: dict[str, Any] = function.__globals__ | dict.fromkeys(function.__code__.co_varnames)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            variables[name] = cell.cell_contents
    parameters = inspect.signature(function).parameters
    return variables | {name: parameter.default for name, parameter in parameters.items()}


def _names_of_used_calls(code: CodeType) -> list[str]:
    """The names in each callee whose result is not thrown away, as a logger's is."""
    instructions = list(dis.get_instructions(code))
    pairs = itertools.pairwise(instructions)
    used = {_span(x)[0] for x, then in pairs if _is_call(x) and then.opname != "POP_TOP"}
    return [str(x.argval) for x in instructions if "LOAD" in x.opname and _span(x)[0] in used]


def _is_call(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith("CALL")


def _compared_names(code: CodeType, comparers: Sequence[str]) -> list[str]:
    """The variables, attributes and keys within a comparison, or a call of one of `comparers`."""
    instructions = list(dis.get_instructions(code))
    loads = [x for x in instructions if "LOAD" in x.opname]
    callees = {_span(x)[0] for x in loads if x.argval in comparers}
    comparisons = [
        _span(x)
        for x in instructions
        if x.opname == "COMPARE_OP" or (_is_call(x) and _span(x)[0] in callees)
    ]
    return [
        str(name)
        for x in loads
        if any(start <= _span(x)[0] and _span(x)[1] <= end for start, end in comparisons)
        for name in (x.argval if isinstance(x.argval, tuple) else [x.argval])
    ]


def _span(instruction: dis.Instruction) -> tuple[tuple[int, int], tuple[int, int]]:
    """The line and column at which its source text starts, and those at which it ends."""
    line, end_line, column, end_column = (n or 0 for n in instruction.positions or [0] * 4)
    return (line, column), (end_line, end_column)


def _outline(code: CodeType) -> Iterator[object]:
    """A function's names, numbers and comparisons, which moving it or rewording it leaves alone."""
    yield code.co_names, code.co_freevars
    for instruction in dis.get_instructions(code):
        if isinstance(value := instruction.argval, CodeType):
            yield from _outline(value)
        elif instruction.opname == "COMPARE_OP" or (
            instruction.opname.endswith(("_CONST", "_INT")) and isinstance(value, numbers.Real)
        ):
            yield value
