"""Sorts a call's arguments into static ones, which are traced in, and leaves, which are passed."""

import reprlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core

from compiler.errors import InvalidArgumentError
from replica.frontend.caching.specializations import Chosen, Key, replaced
from replica.jax.internals import Aval, trace_context

_flatten = jax.tree_util.default_registry.flatten


class Signature(NamedTuple):
    """All that decides what a call traces to."""

    statics: tuple[tuple[Key, type, Hashable], ...]  # the type keeps 1, 1.0 and True apart
    tree: Any  # of `(args, kwargs)`, with None for each static argument
    avals: tuple[Aval, ...]
    context: Hashable

    def over_leaves(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def of_leaves(*leaves: Any) -> Any:
            statics = {key: value for key, _, value in self.statics}
            args, kwargs = self.tree.unflatten(leaves)
            args, kwargs = replaced(args, kwargs, statics)
            return function(*args, **kwargs)

        return of_leaves


def flatten_call(
    static: Chosen, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Signature, list[Any]]:
    statics: tuple[tuple[Key, type, Hashable], ...] = ()
    if not static.is_empty:
        values, args, kwargs = static.taken_from(args, kwargs)
        statics = tuple([(key, type(x), _hashable(x, key)) for key, x in values.items()])
    leaves, tree = _flatten((args, kwargs))
    try:
        avals = tuple([getattr(leaf, "aval", None) or jax.typeof(leaf) for leaf in leaves])
    except TypeError:
        refuse_non_arrays([*enumerate(args), *kwargs.items()])
        raise
    return Signature(statics, tree, avals, trace_context()), leaves


def refuse_non_arrays(arguments: Iterable[tuple[Key, Any]]) -> None:
    for key, argument in arguments:
        for path, leaf in jax.tree.leaves_with_path(argument):
            if not jax.extend.core.valid_jaxtype(leaf):
                raise InvalidArgumentError(
                    f"argument {key}{jax.tree_util.keystr(path)} is {reprlib.repr(leaf)}, which "
                    "is no array of numbers: pass one, or mark the argument as static"
                ) from None


def _hashable(value: Hashable, key: Key) -> Hashable:
    try:
        hash(value)
    except TypeError:
        raise InvalidArgumentError(
            f"the static argument {key!r} must be hashable, got a {type(value).__name__}"
        ) from None
    return value


def usable_donations(
    signature: Signature, donated: Chosen, results: Sequence[Aval], arguments: Sequence[Aval]
) -> list[int]:
    """The donated leaves that a result can replace. As in JAX, the others stay valid."""
    given, _, _ = donated.taken_from(*signature.tree.unflatten(range(len(arguments))))
    wanted = Counter((aval.shape, aval.dtype) for aval in results)
    usable = []
    for index in jax.tree.leaves(list(given.values())):
        aval = arguments[index]
        if wanted[aval.shape, aval.dtype]:
            wanted[aval.shape, aval.dtype] -= 1
            usable.append(index)
    return usable
