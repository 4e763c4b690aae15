"""Turns a JAX call into a cache key and NumPy arrays, and NumPy results into JAX arrays."""

import functools
import reprlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core
import numpy as np

from compiler.errors import InvalidArgumentError, UnimplementedError
from compiler.hlo.types import Array
from replica.dispatch.trace_cache import ArgumentKey, ArgumentSelector, replace_arguments
from replica.jax.internals import Aval, array_wrapper, cached_host_value, trace_context

_flatten = jax.tree_util.default_registry.flatten


class CallSignature(NamedTuple):
    """The cache key of a call: all that decides what it traces to."""

    statics: tuple[tuple[ArgumentKey, type, Hashable], ...]  # the type keeps 1, 1.0 and True apart
    tree: Any  # of `(args, kwargs)`, with None for each static argument
    avals: tuple[Aval, ...]
    context: Hashable

    def flat_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` as a function of the leaves alone."""

        def of_leaves(*leaves: Any) -> Any:
            statics = {key: value for key, _, value in self.statics}
            args, kwargs = self.tree.unflatten(leaves)
            args, kwargs = replace_arguments(args, kwargs, statics)
            return function(*args, **kwargs)

        return of_leaves


def flatten_call(
    static: ArgumentSelector, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[CallSignature, list[Any]]:
    """The signature of a call, and the leaves of its arguments that are not static."""
    statics: tuple[tuple[ArgumentKey, type, Hashable], ...] = ()
    if not static.is_empty:
        values, args, kwargs = static.extract(args, kwargs)
        statics = tuple([(key, type(x), _check_hashable(x, key)) for key, x in values.items()])
    leaves, tree = _flatten((args, kwargs))
    try:
        avals = tuple([getattr(leaf, "aval", None) or jax.typeof(leaf) for leaf in leaves])
    except TypeError:
        refuse_non_arrays([*enumerate(args), *kwargs.items()])
        raise
    return CallSignature(statics, tree, avals, trace_context()), leaves


def refuse_non_arrays(arguments: Iterable[tuple[ArgumentKey, Any]]) -> None:
    for key, argument in arguments:
        for path, leaf in jax.tree.leaves_with_path(argument):
            if not jax.extend.core.valid_jaxtype(leaf):
                raise InvalidArgumentError(
                    f"argument {key}{jax.tree_util.keystr(path)} is {reprlib.repr(leaf)}, which "
                    "is no array of numbers: pass one, or mark the argument as static"
                ) from None


def _check_hashable(value: Hashable, key: ArgumentKey) -> Hashable:
    try:
        hash(value)
    except TypeError:
        raise InvalidArgumentError(
            f"the static argument {key!r} must be hashable, got a {type(value).__name__}"
        ) from None
    return value


def usable_donations(
    signature: CallSignature,
    donated: ArgumentSelector,
    results: Sequence[Aval],
    arguments: Sequence[Aval],
) -> list[int]:
    """The donated leaves that a result can replace. As in JAX, the others stay valid."""
    given, _, _ = donated.extract(*signature.tree.unflatten(range(len(arguments))))
    wanted = Counter((aval.shape, aval.dtype) for aval in results)
    usable = []
    for index in jax.tree.leaves(list(given.values())):
        aval = arguments[index]
        if wanted[aval.shape, aval.dtype]:
            wanted[aval.shape, aval.dtype] -= 1
            usable.append(index)
    return usable


def plain_aval(aval: Any, shape: Iterable[int] | None = None) -> Aval:
    """A type without its sharding, and perhaps with another shape."""
    if not isinstance(aval, Aval):
        raise UnimplementedError(f"replica.jax passes arrays and keys, not {aval}")
    return Aval(aval.shape if shape is None else tuple(shape), aval.dtype, aval.weak_type)


def is_sharded(aval: Aval) -> bool:
    """Whether the type names mesh axes, as `f32[8@i]` does."""
    return any(axes is not None for axes in aval.sharding.spec)


def to_host(leaf: Any, aval: Aval) -> Array:
    """The array that compiled code takes: a key's data, and 64-bit values as JAX narrows them."""
    dtype = aval.dtype
    if not isinstance(dtype, np.dtype):
        return np.asarray(jax.random.key_data(leaf))
    if not dtype.itemsize:  # float0
        return np.zeros(aval.shape, np.bool_)
    return np.asarray(cached_host_value(leaf), dtype)


def from_host_converter(aval: Aval) -> Callable[[Array], Any]:
    """The inverse of `to_host` for one type. What it returns takes over the array's memory."""
    aval = plain_aval(aval)
    if jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return functools.partial(jax.random.wrap_key_data, dtype=aval.dtype)
    if aval.dtype == jax.dtypes.float0:
        return lambda array: np.zeros(array.shape, jax.dtypes.float0)
    return array_wrapper(aval)
