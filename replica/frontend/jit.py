"""Compiles traced functions and runs them in the calling process."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import optree

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import ELEMENT_TYPES
from compiler.hlo.values import as_host_value
from replica.frontend.array import Traced, is_weak
from replica.frontend.operands import traced
from replica.frontend.registry import Function
from replica.frontend.scope import active_scope, refusal
from replica.frontend.tracing import trace, types_of
from replica.frontend.trees import Tree, tree_flatten, tree_map
from replica.local.calls import Call, in_this_process

MAX_SPECIALIZATIONS = 256  # of one function; the oldest is dropped

_READY_DTYPES = frozenset(type.dtype for type in ELEMENT_TYPES)
_NUMBERS = float, int, np.generic

Compiled = TypeVar("Compiled")


class Specializations(Generic[Compiled]):
    """What one function was compiled to, for each signature with which it was called."""

    def __init__(self) -> None:
        self._compiled: dict[Hashable, Compiled] = {}
        self._lock = threading.Lock()
        self.get = self._compiled.get

    def add(self, signature: Hashable, compiled: Compiled) -> Compiled:
        with self._lock:
            if len(self._compiled) >= MAX_SPECIALIZATIONS:
                del self._compiled[next(iter(self._compiled))]
            return self._compiled.setdefault(signature, compiled)


def jit(
    function: Callable[..., Tree],
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Callable[..., Tree]:
    """`function`, compiled once for each set of argument shapes and run in this process.

    Arguments and results are arrays, numbers and nested containers of them. Static arguments are
    passed to the function as they are, and each new value of one compiles it again.
    """
    numbers, names = _static_parameters(function, static_argnums, static_argnames)
    programs: Specializations[tuple[Call, optree.PyTreeSpec]] = Specializations()

    @functools.wraps(function)
    def compiled(*arguments: Any, **keywords: Any) -> Tree:
        static: dict[int | str, Any] = {}
        if numbers or names:
            static = {n: x for n, x in enumerate(arguments) if n in numbers}
            static |= {name: keywords.pop(name) for name in names if name in keywords}
            arguments = tuple(None if n in numbers else x for n, x in enumerate(arguments))
        if active_scope():
            return with_static(function, static)(*tree_map(_private_copy, (arguments, keywords)))
        leaves, structure = tree_flatten((arguments, keywords) if keywords else arguments)
        signature: list[Any] = [structure, not keywords, _hashable(static) if static else None]
        for number, leaf in enumerate(leaves):
            if type(leaf) is not np.ndarray or leaf.dtype not in _READY_DTYPES:
                signature.append(type(leaf))
                leaves[number] = leaf = _as_array(leaf, arguments, keywords)
            signature += leaf.shape, leaf.dtype
        found = programs.get(key := tuple(signature))
        if found is None:
            result = trace(with_static(function, static), arguments, keywords)
            found = programs.add(key, (in_this_process(result.computation), result.structure))
        call, result_structure = found
        return result_structure.unflatten(call(leaves))

    return compiled


def _as_array(leaf: Any, arguments: Tree, keywords: Tree) -> Any:
    if isinstance(leaf, _NUMBERS) and (array := np.asarray(leaf)).dtype in _READY_DTYPES:
        return array
    try:
        return as_host_value(leaf)
    except InvalidArgumentError:
        types_of(arguments, "arguments")  # these refuse it by name
        types_of(keywords, "keywords")
        raise


def with_static(function: Callable[..., Tree], static: dict[int | str, Any]) -> Callable[..., Tree]:
    """The function of (arguments, keywords) that puts the static ones back."""

    @functools.wraps(function)
    def bound(arguments: Sequence[Any], keywords: dict[str, Any]) -> Tree:
        named = {name: x for name, x in static.items() if isinstance(name, str)}
        return function(*(static.get(n, x) for n, x in enumerate(arguments)), **keywords, **named)

    return bound


def _static_parameters(
    function: Callable[..., Tree], numbers: int | Sequence[int], names: str | Sequence[str]
) -> tuple[set[int], list[str]]:
    """The static parameters both by position and by name, since callers may use either."""
    if not callable(function):
        raise refusal(f"jit needs a function, got {function!r}")
    positions = {numbers} if isinstance(numbers, int) else set(numbers)
    named = {names} if isinstance(names, str) else set(names)
    if positions or named:
        for number, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
            is_static = number in positions or name in named
            if is_static and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                positions.add(number)
                named.add(name)
    return positions, sorted(named)


def _hashable(static: dict[int | str, Any]) -> Hashable:
    leaves, structure = tree_flatten(list(static.items()))
    for leaf in leaves:
        if not isinstance(leaf, Hashable):
            raise refusal(
                f"static arguments must be hashable or containers of what is, got a "
                f"{type(leaf).__name__}; pass arrays as ordinary arguments"
            )
    return structure, *leaves, *map(type, leaves)  # 1 and 1.0 are equal, and do not trace alike


def _private_copy(leaf: Any) -> Traced:
    return Traced(traced(leaf).instruction, is_weak=is_weak(leaf))


def compiled_when_called_alone(*static: str) -> Callable[[Function], Function]:
    """Lets a function of traced arrays take NumPy arrays too. `static` names its settings."""

    def decorate(function: Function) -> Function:
        return jit(function, static_argnames=static)  # type: ignore[return-value]

    return decorate
