"""Compiles traced functions and runs them in the calling process."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation
from compiler.hlo.types import ELEMENT_TYPES, Array
from compiler.hlo.values import as_host_value
from replica.dispatch.in_process import in_this_process
from replica.frontend.caching.programs import Programs
from replica.frontend.caching.specializations import Chosen, Key, replaced
from replica.frontend.tracer.array import Tensor
from replica.frontend.tracer.mutations import copy_edits, nodes_of
from replica.frontend.tracer.operands import as_traced, asarray
from replica.frontend.tracer.python_integers import as_weak
from replica.frontend.tracer.registry import Function, Parameters, Result
from replica.frontend.tracer.scope import active_scope, trace_error
from replica.frontend.tracer.tracing import types_of
from replica.frontend.tracer.variables import is_weak
from replica.trees import Tree, ordered_flatten, sorted_order, tree_map

READY_DTYPES = frozenset(type.dtype for type in ELEMENT_TYPES)
_NUMBERS = float, int, np.generic


def jit(
    function: Callable[Parameters, Result],
    *,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
) -> Callable[Parameters, Result]:
    """`function`, compiled once for each set of argument shapes and run in this process.

    Arguments and results are arrays, numbers and nested containers of them. Static arguments are
    passed to the function as they are, and each new value of one compiles it again. So does a
    change to anything else that the function reads. Its writes into arguments reach the caller.
    """
    if not callable(function):
        raise trace_error(f"jit needs a function, got {function!r}")
    statics = Chosen(function, static_argnums, static_argnames)
    programs = Programs(_in_this_process)

    @functools.wraps(function)
    def compiled(*arguments: Any, **keywords: Any) -> Any:
        static: dict[Key, Any] = {}
        if not statics.is_empty:
            static, arguments, keywords = statics.taken_from(arguments, keywords)
        if active_scope():
            return _inlined(with_static(function, static), arguments, keywords)
        given, structure = ordered_flatten((arguments, keywords) if keywords else arguments)
        if structure.num_nodes > len(given) + 1 and (order := sorted_order(structure)):
            given = [given[number] for number in order]
        signature: list[Any] = [structure, not keywords, _hashable(static) if static else None]
        leaves = given.copy()
        for number, leaf in enumerate(given):
            if type(leaf) is not np.ndarray or leaf.dtype not in READY_DTYPES:
                signature.append(type(leaf))
                leaves[number] = leaf = _as_array(leaf, arguments, keywords)
            signature += leaf.shape, leaf.dtype
        version = programs.find(key := tuple(signature), given)
        if version is None:
            version = programs.add(key, given, with_static(function, static), arguments, keywords)
        version.check(call := (arguments, keywords), given)
        return version.finish(version.compiled(leaves + version.constants), call, given)

    return compiled


def _in_this_process(computation: Computation) -> Callable[[Sequence[Array]], list[Any]]:
    """Results of rank 0 are NumPy's scalars."""
    call = in_this_process(computation)
    scalars = [n for n, shape in enumerate(computation.root.shape.elements) if not shape.rank]

    def with_scalars(leaves: Sequence[Array]) -> list[Any]:
        results = call(leaves)
        for number in scalars:
            results[number] = results[number][()]
        return results

    return with_scalars if scalars else call


def _inlined(function: Callable[..., Any], *arguments: Tree) -> Any:
    """A call within a trace, for which NumPy arrays and numbers become traced ones."""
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


def with_static(function: Callable[..., Any], static: dict[Key, Any]) -> Callable[..., Any]:
    """The function of (arguments, keywords) that puts the static ones back."""

    def bound(arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        arguments, keywords = replaced(arguments, keywords, static)
        return function(*arguments, **keywords)

    bound.__name__ = getattr(function, "__name__", "")
    return bound


def _hashable(static: dict[Key, Any]) -> Hashable:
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
