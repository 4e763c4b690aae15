"""`InProcessFunction`: runs programs in the calling process, the large ones on all its cores."""

from __future__ import annotations

import atexit
import functools
import os
import threading
from collections.abc import Callable, Sequence

from compiler.hlo.instruction import Computation
from compiler.hlo.types import Array
from compiler.ops.control import while_
from compiler.ops.scan import scan
from compiler.pipeline import compile_program
from compiler.runtime.host_calls import Callback
from compiler.runtime.loader import Flag, LoadedProgram, Pool
from replica.dispatch.compiled_function import CompiledFunction, Lowered, OutputsT
from replica.dispatch.interrupts import run_interruptibly
from replica.machine import usable_cores

# A program whose arrays are all smaller has no loop worth sharing, and starts no threads.
_MIN_SHARED_ELEMENTS = 4096

# Held by the one call that has the pool. The cores are the process's, so the pool is too.
_POOL_IN_USE = threading.Lock()


class InProcessFunction(CompiledFunction[OutputsT]):
    """A program for one replica that runs in the calling process."""

    def __init__(self, lowered: Lowered[OutputsT]) -> None:
        assert lowered.replicas == 1
        super().__init__(lowered)
        self._run = _compile(lowered.computation, lowered.callbacks)

    def call(self, arguments: Sequence[Array]) -> list[Array]:
        constants = self.lowered.constants
        return self._run([*arguments, *constants] if constants else arguments)


def _compile(
    computation: Computation, callbacks: Sequence[Callback]
) -> Callable[[Sequence[Array]], list[Array]]:
    """Compiles a computation into a function of arrays, whose types the caller must check."""
    call = LoadedProgram(compile_program(computation), callbacks).call_unchecked
    instructions = [x for each in computation.walk() for x in each.instructions]
    is_large = any(x.shape.is_array and x.shape.size >= _MIN_SHARED_ELEMENTS for x in instructions)
    run: Callable[..., list[Array]] = functools.partial(_call_on_pool, call) if is_large else call
    if any(x.op in (while_, scan) for x in instructions):
        return lambda leaves: run_interruptibly(functools.partial(run, leaves))
    return run


def _call_on_pool(
    call: Callable[..., list[Array]], leaves: Sequence[Array], abort: Flag | None = None
) -> list[Array]:
    """Runs on the thread pool, or on this thread alone if it is taken. The result is the same."""
    if not _POOL_IN_USE.acquire(blocking=False):
        return call(leaves, abort)
    try:
        return call(leaves, abort, _pool())
    finally:
        _POOL_IN_USE.release()


@functools.cache
def _pool() -> Pool | None:
    if (threads := _thread_count()) == 1:
        return None
    # Imported late, since it generates the transport's native code.
    from transport.device.thread_pool import ThreadPool

    pool = ThreadPool(threads)
    atexit.register(pool.close)  # before the code in which its threads wait is unloaded
    return pool


def _thread_count() -> int:
    """The usable cores, within the `OMP_NUM_THREADS` that launchers set to share out a host."""
    limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(usable_cores(), int(limit)) if limit.isdecimal() and int(limit) else usable_cores()
