"""Every use of JAX's private interfaces."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax._src import config, core, dtypes
from jaxlib import _jax

from compiler.hlo.types import Array

Aval = jax.core.ShapedArray


def is_tracing() -> bool:
    """Whether the caller runs under `jit`, `grad`, `vmap` or another transformation."""
    return not core.trace_state_clean()


def trace_context() -> Hashable:
    """The settings that change what a function traces to, such as `jax_enable_x64`."""
    context: Hashable = config.trace_context()
    return context


def host_callbacks(lowered: Any) -> Sequence[Callable[..., Any]]:
    """The Python functions that the lowered text refers to by index."""
    return tuple(lowered._lowering.compile_args["host_callbacks"])


def array_wrapper(aval: Aval) -> Callable[[Array], Any]:
    """A function that wraps NumPy arrays as JAX arrays of one type: a much cheaper `device_put`."""
    sharding, devices = _host_device()
    put, sharing = _jax.batched_device_put, _jax.HostBufferSemantics.ZERO_COPY

    def wrap(array: Array) -> Any:
        array.setflags(write=False)
        # Not committed, copied or narrowed to 32 bits. Keywords would make the call slower.
        result = put(aval, sharding, [array], devices, False, False, sharing, True)
        result._npy_value = array  # where JAX keeps the host's copy once it has fetched one
        return result

    return wrap


def cached_host_value(leaf: Any) -> Any:
    """The host's copy of a JAX array that has one, which is quicker to read; else the leaf."""
    has_copy = type(leaf) is _jax.ArrayImpl and leaf._npy_value is not None
    return leaf._npy_value if has_copy and not leaf.is_deleted() else leaf


@functools.cache
def _host_device() -> tuple[Any, list[Any]]:
    device = jax.local_devices(backend="cpu")[0]
    sharding = jax.sharding.make_single_device_sharding(device)  # type: ignore[no-untyped-call]
    return sharding, [device]


def register_array_type(
    cls: type, aval_of: Callable[[Any], Aval], to_jax: Callable[[Any], jax.Array]
) -> None:
    """Lets JAX's own functions take instances of `cls`."""
    core.pytype_aval_mappings[cls] = aval_of
    dtypes.register_canonicalize_value_handler(cls, to_jax)
