"""The generated FFT, which runs many transforms at once, one in each lane of a vector.

An even number of reals is transformed as half as many complex numbers. A last step then splits that
spectrum into the real signal's.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np

from compiler.hlo.attributes import Attribute, AttrType
from compiler.hlo.instruction import Evaluation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array, complex_type
from compiler.hlo.values import HostValue
from compiler.lir.index import Index, IndexLike, delinearise
from compiler.lir.loops import overlapping_start
from compiler.lir.maths.complexes import add, conjugate, multiply, scaled, subtract
from compiler.lir.memory import Pointer, View
from compiler.lir.value import Value, transpose
from compiler.ops.fft import butterflies
from compiler.ops.structure import literal
from compiler.ops.traits import CustomKernel, KernelBuilder
from compiler.runtime import host_calls


class SmoothFft(CustomKernel):
    """Transforms the middle dimension of three, whose length has only small prime factors.

    The real kinds need an even length and a last dimension of 1. The other operands are tables.
    """

    name = "smooth-fft"
    attributes = {"fft_type": Attribute(AttrType.WORD)}
    arity = 3
    internal = True

    def infer(self, operand: Shape, roots: Shape, positions: Shape, *, fft_type: str) -> Shape:
        outer, n, _ = operand.dims
        if fft_type == "RFFT":
            return Shape(roots.type, (outer, n // 2 + 1, 1))
        return Shape(roots.type.real, (outer, 2 * n - 2, 1)) if fft_type == "IRFFT" else operand

    def evaluate(self, run: Evaluation, instruction: Instruction, *operands: Array) -> HostValue:
        result = np.empty(instruction.shape.dims, instruction.shape.dtype)
        host_calls.fft(operands[0], result, fft_type=instruction["fft_type"])
        return result

    def overwritable_operands(self, instruction: Instruction) -> Collection[int]:
        """In place, unless the last vector overlaps the one before, for up to 16 lanes."""
        outer, _, inner = instruction.shape.dims
        across = inner if inner > 1 else outer
        is_even = across % 16 == 0 or across.bit_count() == 1
        return (0,) if is_even and instruction.operands[0].shape == instruction.shape else ()

    def emit(self, instruction: Instruction, work: KernelBuilder) -> None:
        f, (outer, n, inner) = work.f, instruction.shape.dims
        across = inner if inner > 1 else outer
        lanes = min(f.target.lanes(instruction.shape.type), 1 << across.bit_length() - 1)
        counts = outer if inner > 1 else 1, -(-across // lanes)
        with work.parallel(counts[0] * counts[1], 3 * n * n.bit_length()) as task:
            plane, number = delinearise(task, counts)
            group = _TransformVector(instruction, work, lanes)
            first = overlapping_start(f, number * lanes, across - lanes)
            if inner > 1:
                group.transform_strided(plane, first + group.lane)
            elif 1 < lanes <= 2 * group.n:
                group.transform_rows(first)
            else:
                group.transform_strided(first + group.lane, Index())


smooth_fft = SmoothFft()


def smooth_transform(x: Instruction, fft_type: str, length: int) -> Instruction:
    n = length // 2 if "R" in fft_type else length
    turns = np.arange(n) / n
    if "R" in fft_type:  # then come the twiddle factors of `_split_real_spectrum`
        turns = np.append(turns, np.arange(n // 2 + 1) / length + 1 / 4)
    roots = np.exp(-2j * np.pi * turns).astype(complex_type(x.shape.type.real).dtype)
    roots[turns == 1 / 4] = -1j  # exactly, so that the mean of reals is real
    positions = np.append(butterflies.digit_reversal(butterflies.radices_of(n) or []), np.int32(n))
    return smooth_fft(x, literal(roots), literal(positions), fft_type=fft_type)


class _TransformVector:
    """One transform in each lane. An inverse swaps real and imaginary parts, in and out."""

    def __init__(self, instruction: Instruction, work: KernelBuilder, lanes: int) -> None:
        self.f, self.lanes, self.lane = work.f, lanes, Index.lane(lanes)
        self.kind: str = instruction["fft_type"]
        self.is_inverse = self.kind.startswith("I")
        self.roots, self.positions = work.operand(1).pointer, work.operand(2)
        self.n = self.positions.dims[0] - 1
        self.source, self.target = map(self._as_complex, (work.operand(0), work.result()))
        self.buffer = work.scratch(self.roots.type.real, self.n + 1, 2, lanes)

    def _as_complex(self, view: View) -> View:
        if view.pointer.type.is_complex:
            return view
        return View.row_major(view.pointer.cast(self.roots.type), (view.dims[0], self.n, 1))

    def __getitem__(self, point: IndexLike) -> Value:
        return Value.complex(*(self.buffer[point, n ^ self.is_inverse, self.lane] for n in (0, 1)))

    def __setitem__(self, point: IndexLike, z: Value) -> None:
        for n, part in enumerate(z.parts):
            self.buffer[point, n ^ self.is_inverse, self.lane] = part

    def _output(self, frequency: Index) -> Value:
        z = self[self.positions[frequency]]
        return scaled(z, 1 / self.n) if self.is_inverse else z

    def transform_strided(self, outer: Index, inner: Index) -> None:
        with self.f.loop(self.source.dims[1]) as point:
            self[point] = self.source[outer, point, inner]
        self._transform()
        with self.f.loop(self.target.dims[1]) as point:
            self.target[outer, point, inner] = self._output(point)

    def transform_rows(self, first: Index) -> None:
        """Transforms contiguous rows, transposing them into lanes and back in square tiles."""
        with self._tiles(self.source, first) as (point, rows):
            tile = transpose([row[self.lane] for row in rows])
            for k in range(self.lanes // 2):
                self[point + k] = Value.complex(tile[2 * k], tile[2 * k + 1])
        self._transform()
        with self._tiles(self.target, first) as (point, rows):
            tile = [part for k in range(self.lanes // 2) for part in self._output(point + k).parts]
            for row, vector in zip(rows, transpose(tile)):
                row[self.lane] = vector

    @contextmanager
    def _tiles(self, view: View, first: Index) -> Iterator[tuple[Index, list[Pointer]]]:
        points, count = self.lanes // 2, view.dims[1]
        with self.f.loop(0, count, points) as point:
            point = overlapping_start(self.f, point, count - points)
            corner = (view.pointer + (first * count + point)).cast(view.pointer.type.real)
            yield point, [corner + 2 * count * r for r in range(self.lanes)]

    def _transform(self) -> None:
        if self.kind == "IRFFT":
            for end in (0, self.n):  # its own mirror image, and so real
                self[end] = Value.complex(self[end].real, self[end].real.like(0))
            self._split_real_spectrum()
        radices = butterflies.radices_of(self.n) or []
        butterflies.transform(self.f, self.buffer.pointer, self.lanes, radices, self.roots)
        if self.kind == "RFFT":
            self[self.n] = self[0]
            self._split_real_spectrum()

    def _split_real_spectrum(self) -> None:
        """Converts between the spectrum of reals and that of their pairs, in either direction."""
        with self.f.loop(self.n // 2 + 1) as k:
            low, high = (i if self.is_inverse else self.positions[i] for i in (k, self.n - k))
            a, b = scaled(self[low], 0.5), conjugate(scaled(self[high], 0.5))
            twiddle = self.roots[self.n + k]
            odd = multiply(subtract(a, b), conjugate(twiddle) if self.is_inverse else twiddle)
            self[low], self[high] = add(add(a, b), odd), conjugate(subtract(add(a, b), odd))
