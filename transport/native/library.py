"""Compiles native routines once, and makes them callable from Python."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any

import llvmlite

import compiler
import transport
from compiler.collector import collector_paused
from compiler.lir import llvm
from compiler.lir.function import Module
from compiler.lir.target import Target, native_target
from compiler.runtime.cache import Cache, source_digest
from transport.native import (
    buckets,
    collectives,
    entries,
    launches,
    pages,
    parallel_loops,
    rings,
    waits,
)
from transport.native.routines import NativeRoutine


class NativeLibrary:
    """Native routines that are compiled together, and loaded when the first is needed.

    `packages` hold all the source that decides their code.
    """

    def __init__(self, routines: Iterable[NativeRoutine], packages: Sequence[ModuleType]) -> None:
        self._routines, self._packages = dict.fromkeys(routines), packages
        self._loading = threading.Lock()
        self._loaded: llvm.Library | None = None

    def write_module(self, target: Target) -> Module:
        module = Module(target)
        for routine in self._routines:
            routine.define(module)
        return module

    def load(self, while_compiling: Callable[[], object] = lambda: None) -> llvm.Library:
        """Loads it once. If it is not in the cache, the caller may have work to do meanwhile."""
        with self._loading:  # a second copy would be unloaded while its addresses were in use
            self._loaded = self._loaded or self._load(while_compiling)
        return self._loaded

    def address_of(self, routine: NativeRoutine) -> int:
        return self.load()[routine.symbol]

    def function(self, routine: NativeRoutine, *, keeps_gil: bool = False) -> Any:
        """A routine as a Python function of integers or bytes."""
        convention = ctypes.PYFUNCTYPE if keeps_gil else ctypes.CFUNCTYPE
        signature = convention(ctypes.c_int64, *[ctypes.c_void_p] * len(routine.parameters))
        return signature(self.address_of(routine))

    def _load(self, while_compiling: Callable[[], object]) -> llvm.Library:
        target, symbols = native_target(), sorted({each.symbol for each in self._routines})
        # Generating the LLVM text is slow, so the key has the sources' digests instead, if known.
        sources = list(map(source_digest, self._packages))
        contents = sources if all(sources) else self.write_module(target).text()
        key = repr((llvmlite.__version__, target.name, symbols, contents)).encode()
        build = functools.partial(self._build, target, while_compiling)
        return llvm.load(
            Cache.default().get_or_build(hashlib.sha256(key).hexdigest(), build), symbols
        )

    @collector_paused()
    def _build(self, target: Target, while_compiling: Callable[[], object]) -> bytes:
        writer = llvm.ObjectWriter(target)
        for routine in self._routines:
            routine.define(writer.module)
        await_code = writer.finish()
        while_compiling()
        return await_code()


def public_routines(*modules: ModuleType) -> list[NativeRoutine]:
    return [
        routine
        for module in modules
        for name, routine in vars(module).items()
        if isinstance(routine, NativeRoutine) and not name.startswith("_")
    ]


_TRANSPORT = NativeLibrary(
    public_routines(buckets, collectives, entries, launches, pages, rings, parallel_loops, waits),
    [compiler, transport],
)
write_module, address_of = _TRANSPORT.write_module, _TRANSPORT.address_of
native = functools.cache(_TRANSPORT.function)  # what it gives runs without the interpreter lock
