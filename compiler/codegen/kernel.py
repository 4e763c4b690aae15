"""Writes the function for one task:

    void kernel(void **frame, i32 *slots, i64 begin, i64 end, void *scratch)

Its n-th buffer is `frame[slots[n]]`, so tasks that differ only in their buffers share a function.
It does trips `begin` up to `end`, and any division of the trips gives the same result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from compiler.codegen.axes import choose_loops
from compiler.codegen.elements import Place, Reader, Turned
from compiler.codegen.frame import RUNTIME_SLOT
from compiler.codegen.loop_plan import Loops
from compiler.codegen.matmul import Matmul
from compiler.codegen.nest import NestWriter
from compiler.codegen.strip_mining import Share, split, trips_of, walk
from compiler.fusion.kernels import Nest, block_rows
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import S32, S64, U8, U64, ElementType
from compiler.lir.function import Function, Module
from compiler.lir.index import Index, Point
from compiler.lir.memory import Pointer, View
from compiler.lir.value import POINTER, Value
from compiler.memory.buffers import aligned
from compiler.memory.steps import Kernel
from compiler.ops.internal import matmul
from compiler.ops.traits import CustomKernel
from compiler.passes.blocking import PARALLEL_CYCLES

SIGNATURE = (POINTER, POINTER, S64, S64, POINTER)
MAX_REGISTER_BYTES = 64  # an array this small goes on the stack, where LLVM may dissolve it


@dataclass(frozen=True)
class Compiled:
    function: Function
    trips: int
    is_parallel: bool
    scratch_bytes: int


def emit_kernel(module: Module, kernel: Kernel) -> Compiled:
    with module.function("kernel", SIGNATURE) as f:
        frame, slots = map(Pointer, f.parameters, (POINTER, S32), (True, True))
        addresses = [frame[slots[number]] for number in range(len(kernel.buffers))]
        begin, end, scratch = f.parameters[2:]
        writer = _Writer(f, kernel, addresses, frame[RUNTIME_SLOT], scratch, (begin, end))
        writer.write()
    is_parallel = writer.trips > 1 and writer.cycles >= PARALLEL_CYCLES
    return Compiled(f, writer.trips, is_parallel, writer.scratch_bytes)


def emit_inline(
    f: Function, kernel: Kernel, addresses: Sequence[Value], runtime: Value, scratch: Value
) -> int:
    """Writes all of a kernel's trips into another function. Returns the bytes of scratch."""
    writer = _Writer(f, kernel, addresses, runtime, scratch, None)
    writer.write()
    return writer.scratch_bytes


class _Writer:
    def __init__(
        self,
        f: Function,
        kernel: Kernel,
        addresses: Sequence[Value],
        runtime: Value,
        scratch: Value,
        bounds: tuple[Value, Value] | None,
    ) -> None:
        self.f, self.task, self.inlining = f, kernel.task, kernel.inlining
        self.trips, self.cycles, self.scratch_bytes = 1, kernel.task.cycles, 0
        self.runtime, self._scratch, self._bounds = Pointer(runtime, U64), scratch, bounds
        self._places = {
            leaf: Place(Pointer(address, leaf.shape.type))
            for leaf, address in zip(kernel.buffers, addresses)
        }
        self._written: set[Instruction] = set()
        self._turned: dict[tuple[Instruction, int], Place] = {}

    def write(self) -> None:
        nest = self.task.nests[0]
        self._written = set(nest.members)
        if len(self.task.nests) > 1:
            self._in_blocks()
        elif nest.is_generic:
            self._alone(nest)
        elif nest.leader.op is matmul:
            product = Matmul(self.f, nest.leader, self.place, self.scratch)
            with self.f.loop(*self.share(product.trips)) as trip:
                product.emit_trip(trip)
        else:
            assert isinstance(nest.leader.op, CustomKernel), f"{nest.leader} has no lowering"
            nest.leader.op.emit(nest.leader, _Workspace(self, nest.leader))

    def share(self, trips: int) -> Share:
        """Declares how many trips there are, and gives the running thread's."""
        self.trips = trips
        if self._bounds is None or trips == 1 or self.cycles < PARALLEL_CYCLES:
            return Share(Index(), Index(trips))
        begin, end = self._bounds
        return Share(Index.of(begin, 0, trips - 1), Index.of(end, 1, trips))

    def scratch(self, type: ElementType, count: int) -> Pointer:
        if count * type.bytes <= MAX_REGISTER_BYTES:
            return Pointer.on_stack(self.f, type, count)
        start = Pointer(self._scratch, U8) + self.scratch_bytes
        self.scratch_bytes += aligned(count * type.bytes)
        return start.cast(type)

    def results(self, instruction: Instruction) -> Sequence[Place | None]:
        return [self._places.get(leaf) for leaf in self.inlining.leaves(instruction)]

    def memory(self, instruction: Instruction) -> Place | None:
        """None for what is computed where it is read, or is passed on in a register."""
        if self.inlining.is_inlined(instruction):
            return None
        return self.place(instruction) if self.results(instruction)[0] else None

    def place(self, instruction: Instruction) -> Place:
        """Whatever the present nest does not write is frozen while it runs."""
        place = self._places[self.inlining.leaves(instruction)[0]]
        frozen = instruction not in self._written
        return Place(Pointer(place.pointer.address, place.pointer.type, frozen), place.origin)

    def _is_input(self, instruction: Instruction) -> bool:
        return self.inlining.leaves(instruction)[0] in self.task.inputs

    def _loops(self, nest: Nest, start: Index, size: int) -> Loops:
        """Plans a nest, and makes the transposed copies that it asks for."""
        loops = choose_loops(self.f.target, self.memory, nest, start, size, self._is_input)
        for x, columns in loops.turned.items():
            if (x, columns) not in self._turned:
                self._turned[x, columns] = self._turn(x, columns)
        return loops

    def _turn(self, x: Instruction, columns: int) -> Place:
        f, source, rows = self.f, self.place(x), x.shape.size // columns
        copy = self.scratch(x.shape.type, x.shape.size)
        with f.loop(columns) as column, f.loop(rows) as row:
            copy[column * rows + row] = source[row * columns + column]
        return Turned(Pointer(copy.address, copy.type, invariant=True), rows=rows, columns=columns)

    def _generic(self, nest: Nest, loops: Loops, start: Index, share: Share | None = None) -> None:
        turned = {x: self._turned[x, columns] for x, columns in loops.turned.items()}

        def memory(x: Instruction) -> Place | None:
            return turned.get(x) or self.memory(x)

        NestWriter(self.f, memory, self.results, self.scratch, nest).write(loops.axes, start, share)

    def _alone(self, nest: Nest) -> None:
        loops = self._loops(nest, Index(), nest.size)
        is_divisible = loops.axes and not loops.axes[0].is_reduced
        share = self.share(trips_of(loops.axes[0].pieces)) if is_divisible else None
        self._generic(nest, loops, Index(), share)

    def _in_blocks(self) -> None:
        task, rows, height = self.task, self.task.rows, block_rows(self.task)
        for leaf in task.locals:
            self._places[leaf] = Place(
                self.scratch(leaf.shape.type, leaf.shape.size // rows * height)
            )
        blocks, plans = split(0, rows, height), {}
        for (start, trips, count), nest in itertools.product(blocks, task.nests):
            if nest.is_generic:
                any_first, row = Index.symbol(-1, trips) * count + start, nest.size // rows
                plans[count, nest] = self._loops(nest, any_first * row, count * row)
        for first, count in walk(self.f, blocks, self.share(trips_of(blocks))):
            for leaf in task.locals:
                origin = first * (leaf.shape.size // rows)
                self._places[leaf] = Place(self._places[leaf].pointer, origin)
            for nest in task.nests:
                self._written, row = set(nest.members), nest.size // rows
                with self.f.region():
                    if nest.is_generic:
                        self._generic(nest, plans[count, nest], first * row)
                    else:
                        product = Matmul(self.f, nest.leader, self.place, self.scratch)
                        product.emit_block(first * row, count * row)


class _Workspace(Reader):
    """The `lowering.Workspace` of a routine."""

    def __init__(self, writer: _Writer, instruction: Instruction) -> None:
        super().__init__(writer.f, writer.memory)
        self.runtime = writer.runtime
        self._writer, self._instruction = writer, instruction

    def operand(self, number: int) -> View:
        x = self._instruction.operands[number]
        return View.row_major(self._writer.place(x).pointer, x.shape.dims)

    def result(self, number: int = 0) -> View:
        place = self._writer.results(self._instruction)[number]
        assert place is not None
        return View.row_major(place.pointer, [*self._instruction.shape.leaves()][number].dims)

    def scratch(self, type: ElementType, *dims: int) -> View:
        return View.row_major(self._writer.scratch(type, math.prod(dims)), dims)

    @contextmanager
    def parallel(self, count: int, work: int) -> Iterator[Index]:
        self._writer.cycles = count * work
        with self.f.loop(*self._writer.share(count)) as trip:
            yield trip

    def sweep(self, *dims: int) -> Iterator[Point]:
        if not dims:
            yield ()
            return
        lanes = self.f.target.lanes(next(self._instruction.shape.leaves()).type)
        width = 1 if len(dims) > 1 else lanes
        for first, count in walk(self.f, split(0, dims[0], width)):
            for rest in self.sweep(*dims[1:]):
                yield (first + Index.lane(count), *rest)
