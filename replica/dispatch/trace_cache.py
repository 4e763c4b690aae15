"""The cache of a function's compiled programs, and the static arguments that are in its keys."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from compiler.errors import InvalidArgumentError

MAX_SIGNATURES = 256  # of one function; the oldest is dropped

Argnums = int | Iterable[int] | None
Argnames = str | Iterable[str] | None
ArgumentKey = int | str  # an argument's position or keyword

Entry = TypeVar("Entry")


class TraceCache(Generic[Entry]):
    """One function's compiled programs, by the signature of the calls that they serve."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Entry] = {}
        self._lock = threading.Lock()
        self.get = self._entries.get

    def add(self, signature: Hashable, entry: Entry) -> Entry:
        """Stores an entry and returns it, or the one that another thread has stored first."""
        with self._lock:
            if signature not in self._entries and len(self._entries) >= MAX_SIGNATURES:
                del self._entries[next(iter(self._entries))]
            return self._entries.setdefault(signature, entry)


class ArgumentSelector:
    """Picks out the static or donated arguments of a call, whether by position or by keyword."""

    def __init__(
        self, function: Callable[..., Any], numbers: Argnums, names: Argnames = None
    ) -> None:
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
        unknown: list[ArgumentKey] = []
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            unknown += [n for n in self._numbers if not -count <= n < count]
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            unknown += sorted(self._names - {p.name for p in parameters})
        if unknown:
            listed = ", ".join(p.name for p in parameters)
            raise InvalidArgumentError(f"{name}({listed}) has no argument {unknown[0]!r} to mark")

    def extract(
        self, arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[dict[ArgumentKey, Any], tuple[Any, ...], dict[str, Any]]:
        """The selected arguments of a call, and the call with None in their places."""
        values: dict[ArgumentKey, Any] = {}
        positional, named, count = list(arguments), dict(keywords), len(arguments)
        for number in self._numbers:
            if -count <= number < count:
                values[number % count], positional[number] = arguments[number], None
        for name in sorted(self._names & keywords.keys()) if keywords else ():
            values[name], named[name] = keywords[name], None
        return values, tuple(positional), named


def replace_arguments(
    arguments: Sequence[Any], keywords: Mapping[str, Any], values: Mapping[ArgumentKey, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A call with other values for some of its arguments."""
    positional = tuple([values.get(number, x) for number, x in enumerate(arguments)])
    return positional, {name: values.get(name, x) for name, x in keywords.items()}


def _parameters(function: Callable[..., Any]) -> Sequence[inspect.Parameter] | None:
    try:
        return [*inspect.signature(function).parameters.values()]
    except (TypeError, ValueError):  # some built-in functions have no signature
        return None
