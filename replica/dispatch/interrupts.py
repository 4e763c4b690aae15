"""Lets Ctrl-C stop a compiled loop in the calling process.

Python acts on a signal only between bytecodes. So, for the length of a call, a native handler
stands in for Python's: it raises the flag that loops poll, and then passes the signal on.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal.getsignal` takes microseconds
import ctypes
import functools
import signal
import threading
from collections.abc import Callable
from typing import TypeVar

from compiler.hlo.types import S32
from compiler.lir import llvm
from compiler.lir.function import Module
from compiler.lir.memory import Pointer
from compiler.lir.target import native_target
from compiler.lir.value import POINTER

_SYMBOL = "on_interrupt"
_INTERRUPTED = ctypes.c_int32()  # one for the process, as a signal's handler is

_SetHandler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
_set_handler = _SetHandler(("PyOS_setsig", ctypes.pythonapi))

Result = TypeVar("Result")


def run_interruptibly(run: Callable[[ctypes.c_int32 | None], Result]) -> Result:
    """Calls `run` with a flag that Ctrl-C sets, or with None where Ctrl-C would raise nothing."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or _signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        return run(None)
    _INTERRUPTED.value = 0
    previous = _set_handler(signal.SIGINT, _handler()[_SYMBOL])
    try:
        return run(_INTERRUPTED)
    finally:
        _set_handler(signal.SIGINT, previous)


@functools.cache
def _handler() -> llvm.Library:
    """The native signal handler."""
    pass_on = ctypes.cast(ctypes.pythonapi.PyErr_SetInterrupt, ctypes.c_void_p).value
    assert pass_on is not None
    module = Module(native_target())
    with module.function(_SYMBOL, [S32], export=True) as f:
        f.call(f.value(pass_on).bitcast(POINTER))  # documented as safe in a signal handler
        Pointer(f.value(ctypes.addressof(_INTERRUPTED)).bitcast(POINTER), S32)[0] = 1
    return llvm.load(llvm.emit_object(module), [_SYMBOL])
