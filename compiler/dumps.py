"""Writes the stages of one compilation to the folders that its options name."""

from __future__ import annotations

from collections.abc import Callable
from os import PathLike
from pathlib import Path

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation
from compiler.lir.function import Module
from compiler.options import CompileOptions
from compiler.text.graph import print_graph
from compiler.text.names import sanitize


class Dumps:
    """Files are named after the computation: `train.2.simplify.hlo`, `train.optimized.hlo`."""

    def __init__(self, computation: Computation, options: CompileOptions) -> None:
        self._stem = sanitize(computation.name)[:100]
        self._options = options
        self._passes = 0
        self.after_pass("given", computation)

    def after_pass(self, name: str, computation: Computation) -> None:
        suffix = f"{self._passes}.{name}.hlo"
        self._write(self._options.dump_passes_to, suffix, computation.as_hlo_text)
        self._passes += 1

    def finished(self, computation: Computation, module: Module) -> None:
        self._write(self._options.dump_optimized_to, "optimized.hlo", computation.as_hlo_text)
        self._write(self._options.dump_graph_to, "dot", lambda: print_graph(computation))
        self._write(self._options.dump_passes_to, "ll", module.text)

    def _write(
        self, folder: str | PathLike[str] | None, suffix: str, text: Callable[[], str]
    ) -> None:
        if folder is None:
            return
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            Path(folder, f"{self._stem}.{suffix}").write_text(text(), encoding="utf-8")
        except OSError as error:
            raise InvalidArgumentError(f"cannot write a dump to {folder}: {error}") from None
