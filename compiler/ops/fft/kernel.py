"""The generated FFT, which runs many transforms at once, one in each lane of a vector.

An even number of reals is transformed as half as many complex numbers. A last step then splits that
spectrum into the real signal's.

The transform is in place and of mixed radix.
The buffer has a vector of real parts and then one of imaginary parts for each point. The passes
decimate in frequency, which leaves the result in digit-reversed order.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from compiler.hlo.attributes import Attribute, AttrType
from compiler.hlo.instruction import Evaluation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import S64, Array, ElementType, complex_type
from compiler.hlo.values import HostValue
from compiler.lir.function import Function, Module
from compiler.lir.index import Index, IndexLike, delinearise
from compiler.lir.loops import overlapping_start
from compiler.lir.maths.complexes import add, conjugate, multiply, over_i, scaled, subtract
from compiler.lir.memory import Pointer, View
from compiler.lir.value import POINTER, Value, transpose
from compiler.ops.structure import literal
from compiler.ops.traits import CustomKernel, KernelBuilder
from compiler.runtime import host_calls

# A pass's code grows with the square of its radix; larger primes go by Bluestein's method.
_RADICES = (23, 19, 17, 13, 11, 7, 5, 3, 4, 2)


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
    positions = np.append(digit_reversal(radices_of(n) or []), np.int32(n))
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
        radices = radices_of(self.n) or []
        _emit_passes(self.f, self.buffer.pointer, self.lanes, radices, self.roots)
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


def radices_of(length: int) -> list[int] | None:
    """The radix of each pass; None if the length has a large prime factor."""
    radices = []
    for radix in _RADICES:
        while length % radix == 0:
            radices.append(radix)
            length //= radix
    if radices[-2:] == [4, 2]:  # the last pass has no twiddles, and so has registers to spare
        radices[-2:] = [8]
    return radices if length == 1 else None


def digit_reversal(radices: Sequence[int]) -> Array:
    """Returns the position at which the passes leave each frequency."""
    return np.arange(math.prod(radices), dtype=np.int32).reshape(radices).T.ravel()


def _emit_passes(
    f: Function, buffer: Pointer, lanes: int, radices: Sequence[int], roots: Pointer
) -> None:
    """Emits the passes over `buffer`. `roots` holds exp(-2 pi i k / n) for each k."""
    blocks, span = 1, math.prod(radices)
    for radix in radices:
        span //= radix
        counts = f.constant(S64, blocks), f.constant(S64, span)
        one_pass = _pass(f.module, roots.type, lanes, radix, is_last=span == 1)
        f.call(one_pass, buffer.address, roots.address, *counts)
        blocks *= radix


def _pass(module: Module, type: ElementType, lanes: int, radix: int, *, is_last: bool) -> Function:
    """Defines one pass, which splits each of `blocks` transforms into `radix` of `span` points."""

    def define() -> Function:
        with module.function(f"fft{radix}", [POINTER, POINTER, S64, S64]) as f:
            buffer = Pointer(f.parameters[0], type.real)
            roots = Pointer(f.parameters[1], type, invariant=True)
            blocks, span = f.parameters[2], f.constant(S64, 1) if is_last else f.parameters[3]
            real, imag = Index.lane(lanes), Index.lane(lanes) + lanes
            with f.loop(Index.of(blocks, 1)) as block, f.loop(Index.of(span, 1)) as j:
                first = buffer + (Index.of(f.value(block) * span) * radix + j) * (2 * lanes)
                points = [first + span * (2 * lanes * q) for q in range(radix)]
                spectrum = _dft([Value.complex(point[real], point[imag]) for point in points])
                for q, (point, y) in enumerate(zip(points, spectrum)):
                    if q and not is_last:
                        y = multiply(y, roots[f.value(j) * (blocks * q)])
                    point[real], point[imag] = y.parts
        return f

    return module.shared(("fft", type, lanes, radix, is_last), define)


def _dft(xs: Sequence[Value]) -> list[Value]:
    n = len(xs)
    if n % 2:
        return _odd_dft(xs)
    lower, upper = [], []
    for k, (even, odd) in enumerate(zip(_dft(xs[::2]), _dft(xs[1::2]))):
        if 4 * k == n:
            odd = over_i(odd)
        elif k:
            odd = multiply(odd, odd.like(cmath.exp(-2j * math.pi * k / n)))  # type: ignore[arg-type]
        lower.append(add(even, odd))
        upper.append(subtract(even, odd))
    return lower + upper


def _odd_dft(xs: Sequence[Value]) -> list[Value]:
    """Emits a DFT of odd length. Frequencies k and -k share their sums over mirrored points."""
    n, ys = len(xs), list(xs)
    pairs = {j: (add(xs[j], xs[-j]), subtract(xs[j], xs[-j])) for j in range(1, n // 2 + 1)}
    for k, (total, _) in pairs.items():
        ys[0] = add(ys[0], total)
        even, odd = xs[0], None
        for j, (total, difference) in pairs.items():
            angle = 2 * math.pi * (j * k % n) / n
            even = _scaled_sum(total, math.cos(angle), even)
            odd = _scaled_sum(difference, math.sin(angle), odd)
        assert odd is not None
        ys[k], ys[-k] = add(even, over_i(odd)), subtract(even, over_i(odd))
    return ys


def _scaled_sum(z: Value, factor: float, addend: Value | None) -> Value:
    if addend is None:
        return scaled(z, factor)
    return Value.complex(z.real.mul_add(factor, addend.real), z.imag.mul_add(factor, addend.imag))
