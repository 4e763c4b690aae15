"""Dumps: each stage of one compilation as text, in the folders that its options name."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from compiler.errors import InvalidArgumentError
from compiler.fusion.kernels import FusedComputation, FusionGroup, choose_block_rows
from compiler.fusion.materialization import Leaf
from compiler.hlo.instruction import Computation, Instruction, post_order
from compiler.lir.function import Module
from compiler.memory import plan
from compiler.memory.buffers import Buffer
from compiler.memory.plan import MemoryPlan, Thunk
from compiler.options import CompileOptions
from compiler.text.names import sanitize
from compiler.text.printer import print_graph, printed_names

Stage: TypeAlias = Computation | FusedComputation | MemoryPlan


class Dumps:
    """Writes the files, named as in `train.03.simplify.hlo` and `train.10.fusion.txt`."""

    def __init__(self, computation: Computation, options: CompileOptions) -> None:
        self._stem, self._options, self._count = sanitize(computation.name)[:100], options, 0
        self.after_stage("given", computation)

    def after_stage(self, name: str, stage: Stage) -> None:
        folder, suffix = self._options.dump_passes_to, f"{self._count:02}.{name}"
        if isinstance(stage, Computation):
            self._write(folder, f"{suffix}.hlo", stage.as_hlo_text)
        else:
            self._write(folder, f"{suffix}.txt", lambda: _StagePrinter(stage).text)
        self._count += 1

    def finish(self, computation: Computation, module: Module) -> None:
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


class _StagePrinter:
    """Prints fusion groups or a memory plan. Instructions have the names of the last HLO dump."""

    def __init__(self, stage: FusedComputation | MemoryPlan) -> None:
        self._names = printed_names(stage.computation)
        self._buffers: dict[Buffer, str] = {}
        lines = self._plan(stage) if isinstance(stage, MemoryPlan) else self._fused(stage)
        self.text = "".join(f"{line}\n" for line in lines)

    def _fused(self, fused: FusedComputation) -> Iterator[str]:
        is_inlined = fused.materialization.is_inlined
        stored = {x for x in fused.computation.instructions if not is_inlined(x)}
        for group in fused.groups:
            yield f"group {group.number}:"
            yield from _indent(self._group(group, stored))
        yield f"return {self._leaves(fused.results)}"

    def _group(self, group: FusionGroup, stored: set[Instruction]) -> Iterator[str]:
        if len(group.nests) > 1:
            yield f"for each block of {choose_block_rows(group)} of {group.rows} rows"
        for nest in group.nests:
            kind = f"loops over {nest.size} elements" if nest.is_generic else nest.leader.op.name
            yield f"{kind}: {self._instructions(nest.members)}"
            operands = (x for member in nest.members for x in member.operands)
            if inlined := post_order(operands, known=stored):
                yield f"  inlining {self._instructions(inlined)}"
        for role in "inputs", "locals", "outputs":
            if leaves := getattr(group, role):
                yield f"{role}: {self._leaves(leaves)}"
        if group.successors:
            yield "before: " + ", ".join(f"group {each.number}" for each in group.successors)
        for callee in group.callees:
            yield f"{sanitize(callee.computation.name)}:"
            yield from _indent(self._fused(callee))

    def _plan(self, memory: MemoryPlan) -> Iterator[str]:
        yield f"arena: {memory.arena_bytes} bytes"
        for buffers in memory.arguments, memory.results, memory.constants, memory.temporaries:
            for number, buffer in enumerate(buffers):
                self._buffers[buffer] = name = f"{buffer.kind.name.lower()}{number}"
                line = f"{name}: {buffer.nbytes} bytes"
                if buffers is memory.temporaries:
                    base = self._buffers[buffer.base] if buffer.base else "arena"
                    line += f" at {base} + {buffer.offset}, live {buffer.first} to {buffer.last}"
                yield line + (
                    f", shared with {self._buffers[buffer.donor]}" if buffer.donor else ""
                )
        yield from self._thunks("thunks", memory.thunks)

    def _thunks(self, title: str, thunks: Sequence[Thunk]) -> Iterator[str]:
        yield f"{title}:"
        yield from _indent(line for thunk in thunks for line in self._thunk(thunk))

    def _thunk(self, thunk: Thunk) -> Iterator[str]:
        match thunk:
            case plan.KernelThunk(group, _, buffers):
                reads = self._list(buffers[x] for x in group.inputs if x in buffers)
                writes = self._list(buffers[x] for x in group.outputs)
                yield f"kernel {self._instructions(group.members)} ({reads}) -> {writes}"
            case plan.StartThunk(x, used):
                yield f"start {self._names[x]} ({self._list(used)})"
            case plan.WaitThunk(x):
                yield f"wait {self._names[x]} ({self._list(thunk.start.buffers)})"
            case plan.CallThunk(x, used) | plan.AssertThunk(plan.CallThunk(x, used)):
                yield f"{x.op.name} {self._names[x]} ({self._list(used)})"
            case plan.CopyThunk(source, destination):
                yield f"copy {self._list([source])} -> {self._list([destination])}"
            case plan.WhileThunk():
                yield from self._thunks(f"while {self._list([thunk.predicate])}", thunk.condition)
                yield from self._thunks("do", thunk.body)
                yield from _indent(f"rotate {self._list(each)}" for each in thunk.rotations)
            case plan.ConditionalThunk():
                for n, branch in enumerate(thunk.branches):
                    yield from self._thunks(f"branch {n} of {self._list([thunk.selector])}", branch)

    def _instructions(self, instructions: Iterable[Instruction]) -> str:
        return " ".join(self._names[x] for x in instructions)

    def _leaves(self, leaves: Iterable[Leaf]) -> str:
        return ", ".join(
            f"{shape} {self._names[x]}" + f"[{n}]" * x.shape.is_tuple for x, n, shape in leaves
        )

    def _list(self, buffers: Iterable[Buffer]) -> str:
        return ", ".join(self._buffers[buffer.root] for buffer in buffers)


def _indent(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
