"""Compiles traced functions and runs them in the calling process."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np
import optree

from replica.frontend.array import Traced, is_weak
from replica.frontend.operands import traced
from replica.frontend.registry import Function
from replica.frontend.scope import active_scope, refusal
from replica.frontend.tracing import host_arrays, trace, types_of
from replica.frontend.trees import Tree, tree_map

if TYPE_CHECKING:
    from compiler.runner import LoadedProgram

MAX_SPECIALIZATIONS = 256  # of one function; the oldest is dropped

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
    programs: Specializations[tuple[LoadedProgram, optree.PyTreeSpec]] = Specializations()

    @functools.wraps(function)
    def compiled(*arguments: Any, **keywords: Any) -> Tree:
        static: dict[int | str, Any] = {}
        if numbers or names:
            static = {n: x for n, x in enumerate(arguments) if n in numbers}
            static |= {name: keywords.pop(name) for name in names if name in keywords}
            arguments = tuple(None if n in numbers else x for n, x in enumerate(arguments))
        if active_scope():
            return _bound(function, static)(*tree_map(_private_copy, (arguments, keywords)))
        leaves, structure = optree.tree_flatten((arguments, keywords) if keywords else arguments)
        signature: list[Any] = [structure, _hashable(static) if static else None]
        for leaf in leaves:
            if type(leaf) is np.ndarray and leaf.dtype.isbuiltin == 1:
                signature += leaf.shape, leaf.dtype
            else:
                leaves, signature[2:] = _converted(leaves, arguments, keywords)
                break
        found = programs.get(key := tuple(signature))
        if found is None:
            found = programs.add(key, _compiled(_bound(function, static), arguments, keywords))
        return found[1].unflatten(found[0].call(*leaves))

    return compiled


def _converted(leaves: list[Any], arguments: Tree, keywords: Tree) -> tuple[list[Any], list[Any]]:
    """The leaves as arrays and their part of the signature, where some are not plain arrays."""
    arrays, signature = [], []
    for leaf in leaves:
        array = np.asarray(leaf) if not isinstance(leaf, Traced) else leaf.instruction
        if (
            not isinstance(array, np.ndarray)
            or array.dtype.kind not in "biufc"
            or (not array.dtype.isnative)
        ):
            types_of(arguments, "arguments"), types_of(keywords, "keywords")
            [array] = host_arrays([leaf])
        arrays.append(array)
        signature += None if is_weak(leaf) else array.shape, array.dtype
    return arrays, signature


def _compiled(
    function: Callable[..., Tree], arguments: Tree, keywords: Tree
) -> tuple[LoadedProgram, optree.PyTreeSpec]:
    from compiler.pipeline import compile_program
    from compiler.runner import LoadedProgram

    types_of(arguments, "arguments"), types_of(keywords, "keywords")
    result = trace(function, arguments, keywords)
    return LoadedProgram(compile_program(result.computation)), result.structure


def _bound(function: Callable[..., Tree], static: dict[int | str, Any]) -> Callable[..., Tree]:
    """The function of (arguments, keywords) that puts the static ones back."""

    @functools.wraps(function)
    def bound(arguments: Sequence[Any], keywords: dict[str, Any]) -> Tree:
        named = {name: x for name, x in static.items() if isinstance(name, str)}
        return function(*(static.get(n, x) for n, x in enumerate(arguments)), **keywords, **named)

    return bound


def _static_parameters(
    function: Callable[..., Tree], numbers: int | Sequence[int], names: str | Sequence[str]
) -> tuple[set[int], list[str]]:
    """Each static parameter by both its position and its name, so that it can be passed either way."""
    if not callable(function):
        raise refusal(f"jit needs a function, got {function!r}")
    positions = {numbers} if isinstance(numbers, int) else set(numbers)
    named = {names} if isinstance(names, str) else set(names)
    if positions or named:
        for number, parameter in enumerate(inspect.signature(function).parameters.values()):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                if number in positions or parameter.name in named:
                    positions.add(number)
                    named.add(parameter.name)
    return positions, sorted(named)


def _hashable(static: dict[int | str, Any]) -> Hashable:
    for name, value in static.items():
        try:
            hash(value)
        except TypeError:
            raise refusal(
                f"the static argument {name!r} must be hashable, got a {type(value).__name__}; "
                "pass a tuple for a list, and pass arrays as ordinary arguments"
            ) from None
    # 1, 1.0 and True are equal, and do not trace alike.
    return tuple((name, type(value), value) for name, value in static.items())


def _private_copy(leaf: Any) -> Traced:
    return Traced(traced(leaf).instruction, is_weak=is_weak(leaf))


def compiled_when_called_alone(*static: str) -> Callable[[Function], Function]:
    """Lets a function of traced arrays take NumPy arrays too. `static` names its settings."""

    def decorate(function: Function) -> Function:
        return jit(function, static_argnames=static)  # type: ignore[return-value]

    return decorate
