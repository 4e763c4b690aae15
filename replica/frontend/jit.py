"""Compiles traced functions and runs them in the calling process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np
import optree

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import ELEMENT_TYPES
from compiler.hlo.values import as_host_value
from replica.frontend.array import Traced
from replica.frontend.operands import traced
from replica.frontend.registry import Function, Parameters, Result
from replica.frontend.scope import active_scope, refusal
from replica.frontend.specializations import Chosen, Key, Specializations, replaced
from replica.frontend.tracing import trace, types_of
from replica.frontend.trees import Tree, tree_flatten, tree_map
from replica.frontend.variables import instruction_of, is_weak
from replica.local.calls import Call, in_this_process

_READY_DTYPES = frozenset(type.dtype for type in ELEMENT_TYPES)
_NUMBERS = float, int, np.generic


def jit(
    function: Callable[Parameters, Result],
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Callable[Parameters, Result]:
    """`function`, compiled once for each set of argument shapes and run in this process.

    Arguments and results are arrays, numbers and nested containers of them. Static arguments are
    passed to the function as they are, and each new value of one compiles it again.
    """
    if not callable(function):
        raise refusal(f"jit needs a function, got {function!r}")
    statics = Chosen(function, static_argnums, static_argnames)
    programs: Specializations[tuple[Call, optree.PyTreeSpec]] = Specializations()

    @functools.wraps(function)
    def compiled(*arguments: Any, **keywords: Any) -> Tree:
        static: dict[Key, Any] = {}
        if not statics.is_empty:
            static, arguments, keywords = statics.taken_from(arguments, keywords)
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


def with_static(function: Callable[..., Tree], static: dict[Key, Any]) -> Callable[..., Tree]:
    """The function of (arguments, keywords) that puts the static ones back."""

    @functools.wraps(function)
    def bound(arguments: Sequence[Any], keywords: dict[str, Any]) -> Tree:
        arguments, keywords = replaced(arguments, keywords, static)
        return function(*arguments, **keywords)

    return bound


def _hashable(static: dict[Key, Any]) -> Hashable:
    leaves, structure = tree_flatten(list(static.items()))
    for leaf in leaves:
        if not isinstance(leaf, Hashable):
            raise refusal(
                f"static arguments must be hashable or containers of what is, got a "
                f"{type(leaf).__name__}; pass arrays as ordinary arguments"
            )
    return structure, *leaves, *map(type, leaves)  # 1 and 1.0 are equal, and do not trace alike


def _private_copy(leaf: Any) -> Traced:
    return Traced(instruction_of(traced(leaf)), is_weak=is_weak(leaf))


def compiled_when_called_alone(*static: str) -> Callable[[Function], Function]:
    """Lets a function of traced arrays take NumPy arrays too. `static` names its settings."""

    def decorate(function: Function) -> Function:
        return cast(Function, jit(function, static_argnames=static))

    return decorate
