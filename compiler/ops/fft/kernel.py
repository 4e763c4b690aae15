"""The generated FFT: many complex transforms at once, one in each lane of a vector."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from compiler.hlo.attributes import Attribute, Form
from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array, complex_type
from compiler.hlo.values import HostValue
from compiler.loops.function import Function
from compiler.loops.index import Index, delinearise
from compiler.loops.memory import View
from compiler.loops.value import Value, transpose
from compiler.ops.fft import butterflies
from compiler.ops.lowering import Routine, Workspace
from compiler.ops.structure import literal

if TYPE_CHECKING:
    from compiler.evaluator import Evaluation


class SmoothFft(Routine):
    """Transforms the middle dimension of three, whose length has only small prime factors.

    Its other operands are tables: the roots of unity, and `butterflies.final_places`.
    """

    name = "smooth-fft"
    attributes = {"inverse": Attribute(Form.BOOL)}
    arity = 3
    internal = True

    def infer(self, operand: Shape, roots: Shape, places: Shape, *, inverse: bool) -> Shape:
        return operand

    def evaluate(self, run: Evaluation, instruction: Instruction, *operands: Array) -> HostValue:
        return (np.fft.ifft if instruction["inverse"] else np.fft.fft)(operands[0], axis=1)

    def emit(self, instruction: Instruction, work: Workspace) -> None:
        f, (outer, n, inner), type = work.f, instruction.shape.dims, instruction.shape.type
        across = inner if inner > 1 else outer
        lanes = min(f.target.lanes(type), 1 << across.bit_length() - 1)
        counts = outer if inner > 1 else 1, -(-across // lanes)
        with work.parallel(counts[0] * counts[1], 3 * n * n.bit_length()) as task:
            plane, group = delinearise(task, counts)
            buffer = _Buffer(instruction, work, lanes)
            first = _within(f, group * lanes, across - lanes)
            if inner == 1 and 2 * n >= lanes:
                buffer.transform_rows(first)
            else:
                lane = first + Index.lane(lanes)
                buffer.transform_columns(*((plane, lane) if inner > 1 else (lane, Index())))


class Paired(Routine):
    """Rows of reals as half as many complex numbers, or the reverse. The bytes stay as they are."""

    name = "paired"
    arity = 1
    internal = True

    def infer(self, operand: Shape) -> Shape:
        rows, n = operand.dims
        if operand.type.is_complex:
            return Shape(operand.type.real, (rows, 2 * n))
        return Shape(complex_type(operand.type), (rows, n // 2))

    def evaluate(self, run: Evaluation, instruction: Instruction, operand: Array) -> HostValue:
        return np.ascontiguousarray(operand).view(instruction.shape.dtype)

    def updated_operands(self, instruction: Instruction) -> Mapping[int, int]:
        return {0: 0}

    def emit(self, instruction: Instruction, work: Workspace) -> None:
        pass


smooth_fft = SmoothFft()
paired = Paired()


def smooth_transform(x: Instruction, *, inverse: bool) -> Instruction:
    n = x.shape.dims[1]
    roots = np.exp(-2j * np.pi / n * np.arange(n)).astype(x.shape.dtype)
    places = butterflies.final_places(butterflies.radices_of(n) or [])
    return smooth_fft(x, literal(roots), literal(places), inverse=inverse)


def _within(f: Function, start: Index, last: int) -> Index:
    """A last group that would stick out overlaps its neighbour instead."""
    return start if start.high <= last else Index.of(f.value(start).min(last), 0, last)


class _Buffer:
    """Moves one group of transforms in and out. Swapping the parts both ways makes an inverse."""

    def __init__(self, instruction: Instruction, work: Workspace, lanes: int) -> None:
        self.work, self.f, self.lanes, self.lane = work, work.f, lanes, Index.lane(lanes)
        self.n, self.type = instruction.shape.dims[1], instruction.shape.type
        self.swap = int(instruction["inverse"])
        self.memory = work.scratch(self.type.real, self.n, 2, lanes)

    def _run(self) -> None:
        radices, roots = butterflies.radices_of(self.n) or [], self.work.operand(1).pointer
        butterflies.transform(self.f, self.memory.pointer, self.lanes, radices, roots)

    def _put(self, point: Index, parts: Sequence[Value]) -> None:
        for number, part in enumerate(parts):
            self.memory[point, number ^ self.swap, self.lane] = part

    def _get(self, frequency: Index) -> list[Value]:
        place = self.work.operand(2)[frequency]
        parts = [self.memory[place, number ^ self.swap, self.lane] for number in range(2)]
        return [part * (1 / self.n) for part in parts] if self.swap else parts

    def transform_columns(self, outer: Index, inner: Index) -> None:
        with self.f.loop(self.n) as point:
            self._put(point, self.work.operand(0)[outer, point, inner].parts)
        self._run()
        with self.f.loop(self.n) as point:
            self.work.result()[outer, point, inner] = Value.complex(*self._get(point))

    def transform_rows(self, first: Index) -> None:
        """Rows are turned into lanes, and back, in square tiles of real numbers."""
        if self.lanes == 1:
            return self.transform_columns(first, Index())
        source, target = self._reals(self.work.operand(0)), self._reals(self.work.result())
        rows = [first + r for r in range(self.lanes)]
        with self._tiles() as point:
            tile = transpose([source[row, point * 2 + self.lane] for row in rows])
            for k in range(self.lanes // 2):
                self._put(point + k, tile[2 * k : 2 * k + 2])
        self._run()
        with self._tiles() as point:
            tile = [part for k in range(self.lanes // 2) for part in self._get(point + k)]
            for row, vector in zip(rows, transpose(tile)):
                target[row, point * 2 + self.lane] = vector

    def _reals(self, view: View) -> View:
        return View.row_major(view.pointer.cast(self.type.real), (view.dims[0], 2 * self.n))

    @contextmanager
    def _tiles(self) -> Iterator[Index]:
        points = self.lanes // 2
        with self.f.loop(0, self.n, points) as point:
            yield _within(self.f, point, self.n - points)
