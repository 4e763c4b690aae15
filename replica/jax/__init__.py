"""JAX's `jit` and `pmap`, and a step for `run_steps`: JAX traces, replica compiles and runs."""

import importlib.util

if importlib.util.find_spec("jax") is None:
    raise ModuleNotFoundError(
        "replica.jax needs JAX: pip install 'replica-runtime[jax]'", name="jax"
    )

from replica.jax.sharded import ShardedArray
from replica.jax.steps import step
from replica.jax.transforms import jit, pmap

__all__ = ["ShardedArray", "jit", "pmap", "step"]


def __dir__() -> list[str]:
    return __all__
