"""Runs programs in the calling process, the large ones on all its cores."""

from __future__ import annotations

import atexit
import functools
import os
import threading
from collections.abc import Callable, Sequence

from compiler.hlo.instruction import Computation
from compiler.hlo.types import Array
from compiler.pipeline import compile_program
from compiler.runner import Callback, LoadedProgram, Pool
from replica.local.machine import usable_cores

# A program whose arrays are all smaller has no loop worth sharing, and starts no threads.
_MIN_SHARED_ELEMENTS = 4096

# Held by the one call that has the pool. The cores are the process's, so the pool is too.
_POOL_IN_USE = threading.Lock()

Call = Callable[[Sequence[Array]], list[Array]]


def in_this_process(computation: Computation, callbacks: Sequence[Callback] = ()) -> Call:
    """Compiles a function from leaves to leaves. The caller checks their dtypes and dimensions."""
    loaded = LoadedProgram(compile_program(computation), callbacks)
    shapes = (x.shape for each in computation.walk() for x in each.instructions)
    if any(shape.is_array and shape.size >= _MIN_SHARED_ELEMENTS for shape in shapes):
        return functools.partial(_on_all_cores, loaded)
    return loaded.call_unchecked


def _on_all_cores(loaded: LoadedProgram, leaves: Sequence[Array]) -> list[Array]:
    """A call that finds the pool taken runs on its own thread, with the same result."""
    if not _POOL_IN_USE.acquire(blocking=False):
        return loaded.call_unchecked(leaves)
    try:
        return loaded.call_unchecked(leaves, _pool())
    finally:
        _POOL_IN_USE.release()


@functools.cache
def _pool() -> Pool | None:
    if (threads := _thread_count()) == 1:
        return None
    from transport.pool import ThreadPool  # writes the transport's native code, which takes a while

    pool = ThreadPool(threads)
    atexit.register(pool.close)  # before the code in which its threads wait is unloaded
    return pool


def _thread_count() -> int:
    """Launchers that put several processes on a host set OpenMP's limit, which NumPy obeys too."""
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(usable_cores(), int(limit)) if limit.isdecimal() and int(limit) else usable_cores()
