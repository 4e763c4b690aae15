"""The one module that calls LLVM: it compiles text to object code, and loads object code."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import llvmlite.binding as llvm

from compiler.errors import FailedPreconditionError
from compiler.lir.function import Module
from compiler.lir.target import Target


@functools.cache
def _target_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, opt=2, reloc="pic", codemodel="small"
    )


def _optimize(module: Module) -> Any:
    """Parses and verifies a module, and promotes its variables to registers.

    The builder has done the middle end's work already, so only these passes repay their time.
    """
    parsed = llvm.parse_assembly(module.text(), llvm.create_context())
    machine = _target_machine(module.target)
    parsed.data_layout = str(machine.target_data)
    parsed.verify()  # the back end aborts the process on bad IR
    _run(_module_passes(), parsed, machine)
    for symbol in module.scalar_functions:
        _run(_scalar_passes(), parsed.get_function(symbol), machine)
    return parsed


@functools.cache
def _module_passes() -> Any:
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    return passes


@functools.cache
def _scalar_passes() -> Any:
    passes = llvm.create_new_function_pass_manager()
    passes.add_instruction_combine_pass()
    return passes


def _run(passes: Any, code: Any, machine: Any) -> None:
    """Runs a pass manager, with a new pass builder.

    llvmlite never frees a pass manager, so those are cached. It also leaks 1.5 KB for each builder,
    but a builder points into the stack of its first run and cannot be used again.
    """
    passes.run(code, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))


def emit_object(module: Module) -> bytes:
    code: bytes = _target_machine(module.target).emit_object(_optimize(module))
    return code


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


class _LinkerPool:
    """Hands out JIT linkers. One never forgets a library's name, so each is used only so often."""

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
                # The older linker maps code and data separately, and aborts if 2 GiB apart.
                self._linker = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
            self._count += 1
            return self._linker, f"library{self._count}"


_LINKERS = _LinkerPool()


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
