"""What decides that a function is compiled again, and the programs that are kept for it."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from compiler.errors import InvalidArgumentError

MAX_SPECIALIZATIONS = 256  # of one function; the oldest is dropped

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None
Key = int | str  # an argument's position or keyword

Compiled = TypeVar("Compiled")


class Specializations(Generic[Compiled]):
    """What one function was compiled to, for each signature with which it was called."""

    def __init__(self) -> None:
        self._compiled: dict[Hashable, Compiled] = {}
        self._lock = threading.Lock()
        self.get = self._compiled.get

    def add(self, signature: Hashable, compiled: Compiled) -> Compiled:
        with self._lock:
            if signature not in self._compiled and len(self._compiled) >= MAX_SPECIALIZATIONS:
                del self._compiled[next(iter(self._compiled))]
            return self._compiled.setdefault(signature, compiled)


class Chosen:
    """Some of a function's arguments, such as the static ones, however a call passes them."""

    def __init__(self, function: Callable[..., Any], numbers: Numbers, names: Names = None) -> None:
        self._numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
        self._names = {names} if isinstance(names, str) else set(names or ())
        self.is_empty = not self._numbers and not self._names
        parameters = None if self.is_empty else _parameters(function)
        if parameters is not None:
            self._check(getattr(function, "__name__", "the function"), parameters)
        for number, parameter in enumerate(parameters or ()):
            is_chosen = number in self._numbers or parameter.name in self._names
            if is_chosen and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                self._numbers.add(number)
                self._names.add(parameter.name)

    def _check(self, name: str, parameters: Sequence[inspect.Parameter]) -> None:
        kinds = [p.kind for p in parameters]
        count = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
        unknown: list[Key] = []
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            unknown += [n for n in self._numbers if not -count <= n < count]
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            unknown += sorted(self._names - {p.name for p in parameters})
        if unknown:
            listed = ", ".join(p.name for p in parameters)
            raise InvalidArgumentError(f"{name}({listed}) has no argument {unknown[0]!r} to mark")

    def taken_from(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[dict[Key, Any], tuple[Any, ...], dict[str, Any]]:
        """Their values in one call, and the call with None in their places."""
        values: dict[Key, Any] = {}
        positional, named, count = list(arguments), dict(keywords), len(arguments)
        for number in self._numbers:
            if -count <= number < count:
                values[number % count], positional[number] = arguments[number], None
        for name in sorted(self._names & keywords.keys()) if keywords else ():
            values[name], named[name] = keywords[name], None
        return values, tuple(positional), named


def replaced(
    arguments: Sequence[Any], keywords: Mapping[str, Any], values: Mapping[Key, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call with other values for some of its arguments."""
    positional = tuple([values.get(number, x) for number, x in enumerate(arguments)])
    return positional, {name: values.get(name, x) for name, x in keywords.items()}


def _parameters(function: Callable[..., Any]) -> Sequence[inspect.Parameter] | None:
    try:
        return [*inspect.signature(function).parameters.values()]
    except (TypeError, ValueError):  # some built-in functions have no signature
        return None
