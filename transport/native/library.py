"""Compiles the native routines once, and makes them callable from Python."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import threading
from typing import Any

import llvmlite

import compiler
import transport
from compiler.lir import llvm
from compiler.lir.function import Module
from compiler.lir.target import Target, native_target
from compiler.runtime.cache import Cache, source_digest
from transport.native import collectives, entries, launches, pages, parallel_loops, rings, waits
from transport.native.routines import NativeRoutine

_EXPORTED = dict.fromkeys(
    routine
    for module in (collectives, entries, launches, pages, rings, parallel_loops, waits)
    for name, routine in vars(module).items()
    if isinstance(routine, NativeRoutine) and not name.startswith("_")
)
_LOADING = threading.Lock()


def write_module(target: Target) -> Module:
    module = Module(target)
    for exported in _EXPORTED:
        exported.define(module)
    return module


@functools.cache
def _load() -> llvm.Library:
    target = native_target()
    module = functools.cache(lambda: write_module(target))
    # Generating the LLVM text is slow, so the key has the sources' digests instead, if known.
    sources = [source_digest(compiler), source_digest(transport)]
    key = repr((llvmlite.__version__, target.name, sources if all(sources) else module().text()))
    digest = hashlib.sha256(key.encode()).hexdigest()
    object_code = Cache.default().get_or_build(digest, lambda: llvm.emit_object(module()))
    return llvm.load(object_code, {exported.symbol for exported in _EXPORTED})


def address_of(routine: NativeRoutine) -> int:
    with _LOADING:  # a second copy would be unloaded while its addresses were in use
        return _load()[routine.symbol]


@functools.cache
def native(routine: NativeRoutine) -> Any:
    """A routine as a Python function of integers or bytes. It runs without the interpreter lock."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * len(routine.parameters))
    return signature(address_of(routine))
