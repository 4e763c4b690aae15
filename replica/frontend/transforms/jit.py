"""`jit`: compiles a NumPy function, and runs it in the calling process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import ELEMENT_TYPES
from compiler.hlo.values import as_host_value
from compiler.spmd.sharding import Sharding
from replica.dispatch.compiled_function import ArgumentKey, ArgumentSelector, replace_arguments
from replica.dispatch.in_process import InProcessFunction
from replica.frontend.tracer.mutations import copy_edits, nodes_of
from replica.frontend.tracer.operands import as_traced, as_weak, asarray
from replica.frontend.tracer.overrides import Function, Parameters, Result
from replica.frontend.tracer.scope import active_scope, trace_error
from replica.frontend.tracer.storage import Tensor, is_weak
from replica.frontend.tracer.tracing import types_of
from replica.frontend.transforms.guarded_cache import GuardedCache
from replica.trees import Tree, ordered_flatten, sorted_order, tree_map

READY_DTYPES = frozenset(type.dtype for type in ELEMENT_TYPES)
_NUMBERS = float, int, np.generic


def jit(
    function: Callable[Parameters, Result],
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Callable[Parameters, Result]:
    """Compiles a NumPy function, once for each set of argument shapes, to run in this process.

    Its arguments and results are arrays, numbers and nested containers of them, and its writes
    into arguments reach the caller. A change to anything else that it reads traces it again.

    Args:
        static_argnums: The positions of arguments that are passed to the function as they are,
            rather than traced. Each new value of one compiles it again.
        static_argnames: The same, by name.
    """
    if not callable(function):
        raise trace_error(f"jit needs a function, got {function!r}")
    statics = ArgumentSelector(function, static_argnums, static_argnames)
    versions = GuardedCache(InProcessFunction, Sharding.replicated(1))

    @functools.wraps(function)
    def compiled(*arguments: Any, **keywords: Any) -> Any:
        static: dict[ArgumentKey, Any] = {}
        if not statics.is_empty:
            static, arguments, keywords = statics.extract(arguments, keywords)
        if active_scope():
            return _call_inline(bind_static(function, static), arguments, keywords)
        given, structure = ordered_flatten((arguments, keywords) if keywords else arguments)
        if structure.num_nodes > len(given) + 1 and (order := sorted_order(structure)):
            given = [given[number] for number in order]
        signature: list[Any] = [structure, not keywords, _static_key(static) if static else None]
        leaves = given.copy()
        for number, leaf in enumerate(given):
            if type(leaf) is not np.ndarray or leaf.dtype not in READY_DTYPES:
                signature.append(type(leaf))
                leaves[number] = leaf = _as_array(leaf, arguments, keywords)
            signature += leaf.shape, leaf.dtype
        version = versions.find(key := tuple(signature), given)
        if version is None:
            version = versions.add(key, given, bind_static(function, static), arguments, keywords)
        return version.run((arguments, keywords), given, leaves)

    return compiled


def _call_inline(function: Callable[..., Any], *arguments: Tree) -> Any:
    """Calls a function within a trace, with its NumPy arrays and numbers made traced ones."""
    own = tree_map(_as_traced, arguments)
    pairs = list(zip(nodes_of(arguments), nodes_of(own)))
    result = function(*own)
    copy_edits(pairs)
    return result


def _as_array(leaf: Any, arguments: Tree, keywords: Tree) -> Any:
    if isinstance(leaf, _NUMBERS) and (array := np.asarray(leaf)).dtype in READY_DTYPES:
        return array
    try:
        return as_host_value(leaf)
    except InvalidArgumentError:
        types_of(arguments, "arguments")  # these refuse it by name
        types_of(keywords, "keywords")
        raise


def bind_static(function: Callable[..., Any], static: dict[ArgumentKey, Any]) -> Callable[..., Any]:
    """`function` as a function of (arguments, keywords), with the static ones put back."""

    def bound(arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        arguments, keywords = replace_arguments(arguments, keywords, static)
        return function(*arguments, **keywords)

    bound.__name__ = getattr(function, "__name__", "")
    return bound


def _static_key(static: dict[ArgumentKey, Any]) -> Hashable:
    """The static arguments as part of a cache key."""
    leaves, structure = ordered_flatten(static)
    for leaf in leaves:
        if type(leaf).__hash__ is None:
            raise trace_error(
                f"static arguments must be hashable or containers of what is, got a "
                f"{type(leaf).__name__}; pass arrays as ordinary arguments"
            )
    # 1 and 1.0 are equal and do not trace alike, nor do 0.0 and -0.0.
    return structure, *[(type(x), x.hex() if isinstance(x, float) else x) for x in leaves]


def _as_traced(leaf: Any) -> Tensor:
    return as_weak(as_traced(leaf)) if is_weak(leaf) else asarray(leaf)


def compiled_when_called_alone(*static: str) -> Callable[[Function], Function]:
    """Lets a function of traced arrays take NumPy arrays too. `static` names its settings."""

    def decorate(function: Function) -> Function:
        return cast(Function, jit(function, static_argnames=static))

    return decorate
