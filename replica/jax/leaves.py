"""The leaves of JAX's trees as plain NumPy arrays, and back."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from compiler.errors import UnimplementedError
from compiler.hlo.types import Array
from replica.jax.internals import Aval, adopter, on_host


def plain_aval(aval: Any, shape: Iterable[int] | None = None) -> Aval:
    """The type with no trace of where the value lives, and perhaps another shape."""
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
    return np.asarray(on_host(leaf), dtype)


def restorer(aval: Aval) -> Callable[[Array], Any]:
    """The inverse of `to_host`. It takes over the array's memory."""
    aval = plain_aval(aval)
    if jax.numpy.issubdtype(aval.dtype, jax.dtypes.prng_key):
        return functools.partial(jax.random.wrap_key_data, dtype=aval.dtype)
    if aval.dtype == jax.dtypes.float0:
        return lambda array: np.zeros(array.shape, jax.dtypes.float0)
    return adopter(aval)
