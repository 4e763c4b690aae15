"""The only door to LLVM: text to object code, and object code to addresses."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from compiler.errors import FailedPreconditionError
from compiler.lir.module import Module
from compiler.lir.target import Target


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, opt=2, reloc="pic", codemodel="small"
    )


def _prepared(module: Module) -> Any:
    """The module parsed and verified, with variables in registers.

    The builder has done the middle end's work already, so only these passes repay their time.
    """
    parsed = llvm.parse_assembly(module.text(), llvm.create_context())
    machine = _machine(module.target)
    parsed.data_layout = str(machine.target_data)
    parsed.verify()  # the back end aborts the process on bad IR
    _run(_promotion(), parsed, machine)
    for symbol in module.scalar_functions:
        _run(_shortening(), parsed.get_function(symbol), machine)
    return parsed


@functools.cache
def _promotion() -> Any:
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    return passes


@functools.cache
def _shortening() -> Any:
    passes = llvm.create_new_function_pass_manager()
    passes.add_instruction_combine_pass()
    return passes


def _run(passes: Any, code: Any, machine: Any) -> None:
    """llvmlite never frees a list of passes, so those are kept. It also loses 1.5 KB with each
    builder, but a builder points into the stack of its first run and cannot serve another."""
    passes.run(code, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def emit_object(module: Module) -> bytes:
    code: bytes = _machine(module.target).emit_object(_prepared(module))
    return code


def emit_assembly(module: Module) -> str:
    assembly: str = _machine(module.target).emit_assembly(_prepared(module))
    return assembly


class Library:
    """Loaded object code: `library[symbol]` is an address, valid while the library lives."""

    def __init__(self, linker: Any, tracker: Any) -> None:
        self._tracker = tracker
        # The code is unloaded while its linker still lives. At exit there is no need to.
        weakref.finalize(self, _unload, tracker, linker).atexit = False

    def __getitem__(self, symbol: str) -> int:
        address: int = self._tracker[symbol]
        return address


def _unload(tracker: Any, linker: Any) -> None:
    tracker.close()


class _Linkers:
    """A linker never forgets a library's name, so each serves a fixed number and then retires."""

    LIBRARIES_EACH = 64

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._linker: Any = None
        self._count = 0

    def next(self) -> tuple[Any, str]:
        with self._lock:
            if self._count % self.LIBRARIES_EACH == 0:
                llvm.initialize_native_target()
                llvm.initialize_native_asmprinter()
                # The older linker maps code and data apart, and aborts if they end up 2 GiB so.
                self._linker = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
            self._count += 1
            return self._linker, f"library{self._count}"


_LINKERS = _Linkers()


def load(object_code: bytes, symbols: Iterable[str]) -> Library:
    """Links object code into this process. An undefined symbol is an error here, not a crash."""
    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for symbol in symbols:
        builder.export_symbol(symbol)
    linker, name = _LINKERS.next()
    try:
        return Library(linker, builder.link(linker, name))
    except RuntimeError as error:
        raise FailedPreconditionError(f"cannot load compiled code: {error}") from None
