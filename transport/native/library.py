"""Compiles the native routines once, and makes them callable from Python."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from compiler.loops import llvm
from compiler.loops.module import Module
from compiler.loops.target import Target, native_target
from transport.native import entries, launches, pools, rings, waits
from transport.native.routines import Routine

_EXPORTED = (
    *entries.ENTRY_POINTS.values(),
    launches.post,
    launches.await_all,
    launches.post_and_await,
    launches.serve,
    pools.parallel_for,
    pools.help_out,
    rings.put,
    rings.take,
    rings.await_value,
    rings.set_closed,
    rings.reset,
    rings.trim,
    waits.advance,
    waits.rouse,
)


def write_module(target: Target) -> Module:
    module = Module(target)
    for exported in _EXPORTED:
        exported.define(module)
    return module


@functools.cache
def _library() -> llvm.Library:
    object_code = llvm.emit_object(write_module(native_target()))
    return llvm.load(object_code, {exported.symbol for exported in _EXPORTED})


def address_of(routine: Routine) -> int:
    return _library()[routine.symbol]


@functools.cache
def native(routine: Routine) -> Any:
    """A routine as a Python function of integers or bytes. It runs without the interpreter lock."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * len(routine.parameters))
    return signature(address_of(routine))
