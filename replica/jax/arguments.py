"""Sorts a call's arguments into static ones, which are traced in, and leaves, which are passed."""

import inspect
import reprlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core

from compiler.errors import InvalidArgumentError
from replica.jax.internals import Aval, trace_context

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None

_flatten = jax.tree_util.default_registry.flatten


class Selection:
    """Some of a function's arguments. As in JAX, numbers or names alone imply the other."""

    def __init__(self, function: Callable[..., Any], numbers: Numbers, names: Names = None) -> None:
        self._numbers = {numbers} if isinstance(numbers, int) else set(numbers or ())
        self._names = {names} if isinstance(names, str) else set(names or ())
        if bool(self._numbers) != bool(self._names):
            for number, parameter in enumerate(_parameters(function)):
                is_selected = number in self._numbers or parameter.name in self._names
                if is_selected and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                    self._numbers.add(number)
                    self._names.add(parameter.name)

    def among(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[int | str]:
        """The positions and keywords of the selected arguments in one call."""
        if not self._numbers and not self._names:
            return []
        numbers = {n % len(args) for n in self._numbers if -len(args) <= n < len(args)}
        return [*sorted(numbers), *sorted(self._names & kwargs.keys())]

    def mask(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[bool]:
        """For each leaf of `(args, kwargs)`, whether it belongs to a selected argument."""
        chosen = self.among(args, kwargs)
        keyed = [*enumerate(args), *sorted(kwargs.items())]
        return [key in chosen for key, value in keyed for _ in jax.tree.leaves(value)]


def _parameters(function: Callable[..., Any]) -> Iterable[inspect.Parameter]:
    try:
        return inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # some built-in functions have no signature
        return ()


class Signature(NamedTuple):
    """All that decides what a call traces to."""

    statics: tuple[tuple[int | str, type, Hashable], ...]  # the type keeps 1, 1.0 and True apart
    tree: Any  # of `(args, kwargs)`, with None for each static argument
    avals: tuple[Aval, ...]
    context: Hashable

    def over_leaves(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def of_leaves(*leaves: Any) -> Any:
            args, kwargs = self.tree.unflatten(leaves)
            args = list(args)
            for key, _, value in self.statics:
                holder: Any = args if isinstance(key, int) else kwargs
                holder[key] = value
            return function(*args, **kwargs)

        return of_leaves


def flatten_call(
    static: Selection, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Signature, list[Any]]:
    statics = []
    if keys := static.among(args, kwargs):
        positional, kwargs = list(args), dict(kwargs)
        for key in keys:
            holder: Any = positional if isinstance(key, int) else kwargs
            statics.append((key, type(holder[key]), _hashable(holder[key], key)))
            holder[key] = None
        args = tuple(positional)
    leaves, tree = _flatten((args, kwargs))
    try:
        avals = tuple([getattr(leaf, "aval", None) or jax.typeof(leaf) for leaf in leaves])
    except TypeError:
        refuse_non_arrays([*enumerate(args), *kwargs.items()])
        raise
    return Signature(tuple(statics), tree, avals, trace_context()), leaves


def refuse_non_arrays(arguments: Iterable[tuple[int | str, Any]]) -> None:
    for key, argument in arguments:
        for path, leaf in jax.tree.leaves_with_path(argument):
            if not jax.extend.core.valid_jaxtype(leaf):
                raise InvalidArgumentError(
                    f"argument {key}{jax.tree_util.keystr(path)} is {reprlib.repr(leaf)}, which "
                    "is no array of numbers: pass one, or mark the argument as static"
                ) from None


def _hashable(value: Hashable, key: int | str) -> Hashable:
    try:
        hash(value)
    except TypeError:
        raise InvalidArgumentError(
            f"the static argument {key!r} must be hashable, got a {type(value).__name__}"
        ) from None
    return value


def usable_donations(
    signature: Signature, donated: Selection, results: Sequence[Aval], arguments: Sequence[Aval]
) -> list[int]:
    """The donated leaves that a result can replace. As in JAX, the others stay valid."""
    mask = donated.mask(*signature.tree.unflatten(range(len(arguments))))
    wanted = Counter((aval.shape, aval.dtype) for aval in results)
    usable = []
    for index, aval in enumerate(arguments):
        if mask[index] and wanted[aval.shape, aval.dtype]:
            wanted[aval.shape, aval.dtype] -= 1
            usable.append(index)
    return usable
