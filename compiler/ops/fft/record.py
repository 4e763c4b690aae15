"""The record of fft, and its expansion to the generated kernel and elementwise ops.

The expansion's functions each transform the middle dimension of three.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from compiler.hlo.attributes import Attribute, AttrType
from compiler.hlo.instruction import Computation, Cost, Evaluation, Gradients, Instruction, Mask, Op
from compiler.hlo.shape import Shape
from compiler.hlo.types import C64, C128, F32, F64, Array, complex_type
from compiler.hlo.values import HostValue
from compiler.ops.elementwise import complex_, conjugated, converted, imag, real
from compiler.ops.fft.kernel import radices_of, smooth_transform
from compiler.ops.host_call import on_host
from compiler.ops.movement import concatenated, padded, reversed_along, sliced
from compiler.ops.structure import broadcast_to, full, literal, reshaped, transposed

_REFERENCES: dict[str, Callable[..., Array]] = {
    "FFT": np.fft.fftn,
    "IFFT": np.fft.ifftn,
    "RFFT": np.fft.rfftn,
    "IRFFT": np.fft.irfftn,
}

_LONGEST_GENERATED = 1 << 20  # the tables grow with the length; NumPy takes the rest
_LONGEST_WHOLE = 4096  # a vector of these still fits in the second-level cache
_SHORTEST_SPLIT = 128
_ENOUGH_LANES = 4


class Fft(Op):
    """The Fourier transform, or its inverse, over the trailing dimensions.

    RFFT takes reals and keeps the first n // 2 + 1 frequencies of the last; IRFFT undoes it.
    """

    name = "fft"
    attributes = {"fft_type": Attribute(AttrType.WORD), "fft_length": Attribute(AttrType.INTS)}
    arity = 1

    def infer(self, operand: Shape, *, fft_type: str, fft_length: tuple[int, ...]) -> Shape:
        if fft_type not in _REFERENCES:
            raise self.error(f"fft_type must be one of {', '.join(_REFERENCES)}, got {fft_type}")
        types = (F32, F64) if fft_type == "RFFT" else (C64, C128)
        if operand.type not in types:
            raise self.error(f"{fft_type} takes {types[0]} or {types[1]}, got {operand}")
        if not 1 <= len(fft_length) <= operand.rank:
            raise self.error(f"fft_length={fft_length} needs 1 to rank lengths for {operand}")
        signal = (*operand.dims[: -len(fft_length)], *fft_length)
        half = (*signal[:-1], signal[-1] and signal[-1] // 2 + 1)
        expected = half if fft_type == "IRFFT" else signal
        if operand.dims != expected:
            raise self.error(
                f"{fft_type} with fft_length={fft_length} takes the dimensions {expected}, "
                f"got {operand}"
            )
        if fft_type == "RFFT":
            return Shape(complex_type(operand.type), half)
        return Shape(operand.type.real, signal) if fft_type == "IRFFT" else operand

    def evaluate(self, run: Evaluation, instruction: Instruction, operand: Array) -> HostValue:
        shape, lengths = instruction.shape, instruction["fft_length"]
        if not shape.size:
            return np.zeros(shape.dims, shape.dtype)
        wide = operand.astype(np.result_type(operand, np.float64))
        transform = _REFERENCES[instruction["fft_type"]]
        return transform(wide, lengths, range(-len(lengths), 0)).astype(shape.dtype)

    def cost(self, instruction: Instruction, cost_of: Callable[[Computation], Cost]) -> Cost:
        levels = 1
        for length in instruction["fft_length"]:
            levels *= max(length.bit_length() - 1, 0)
        return Cost(flop_count=8 * levels * instruction.operands[0].shape.size)

    def expand(self, instruction: Instruction) -> Instruction:
        [x] = instruction.operands
        return expand_fft(x, instruction["fft_type"], instruction["fft_length"], instruction.shape)

    def gradient(self, instruction: Instruction, cotangent: Instruction, wanted: Mask) -> Gradients:
        kind, lengths = instruction["fft_type"], instruction["fft_length"]
        if kind in ("FFT", "IFFT"):  # their matrices are symmetric
            return [instruction.clone([cotangent])]
        [x] = instruction.operands
        if kind == "RFFT":
            missing = x.shape.dims[-1] - cotangent.shape.dims[-1]
            whole = padded(cotangent, 0, [(0, 0)] * (x.shape.rank - 1) + [(0, missing)])
            return [real(instruction.clone([whole], fft_type="FFT"))]
        # A frequency counts twice unless it is its own mirror image.
        times = np.where(2 * np.arange(x.shape.dims[-1]) % max(lengths[-1], 1), 2, 1)
        weights = literal((times / max(math.prod(lengths), 1)).astype(x.shape.dtype))
        spectrum = conjugated(instruction.clone([cotangent], fft_type="RFFT"))
        return [spectrum * broadcast_to(weights, x.shape.dims, [x.shape.rank - 1])]


fft = Fft()


def expand_fft(
    x: Instruction, fft_type: str, lengths: tuple[int, ...], result: Shape
) -> Instruction:
    """Transforms one dimension at a time: the real one first, or last in the inverse."""
    if not result.size:
        return full(result, 0)
    steps = [
        (fft_type.replace("R", ""), axis) for axis in range(result.rank - len(lengths), result.rank)
    ]
    steps[-1] = fft_type, result.rank - 1
    for kind, axis in steps if fft_type == "IRFFT" else steps[::-1]:
        before, after = x.shape.dims[:axis], x.shape.dims[axis + 1 :]
        x = reshaped(x, (math.prod(before), x.shape.dims[axis], math.prod(after)))
        x = _transform(x, kind, lengths[axis - result.rank])
        x = reshaped(x, (*before, x.shape.dims[1], *after))
    return x


def _transform(x: Instruction, kind: str, n: int) -> Instruction:
    if n > _LONGEST_GENERATED:
        type = x.shape.type.real if kind == "IRFFT" else complex_type(x.shape.type.real)
        dims = x.shape.dims[0], n // 2 + 1 if kind == "RFFT" else n, x.shape.dims[2]
        return on_host("fft", [x], Shape(type, dims), fft_type=kind)
    if "R" not in kind:
        return _complex_fft(x, kind)
    if n % 2:
        return _real_of_odd_length(x, kind, n)
    if radices_of(n) is not None and _fits_one_kernel(x, n // 2):
        return smooth_transform(x, kind, n)
    return _rfft_by_pairs(x, n) if kind == "RFFT" else _irfft_by_pairs(x, n)


def _real_of_odd_length(x: Instruction, kind: str, n: int) -> Instruction:
    """Transforms an odd number of reals, which do not pair up, as complex numbers."""
    if kind == "RFFT":
        return sliced(
            _complex_fft(converted(x, complex_type(x.shape.type)), "FFT"), 1, 0, n // 2 + 1
        )
    is_mirrored = np.arange(n // 2 + 1) > 0  # these stand for two frequencies; the mean is real
    parts = _multiply_by(real(x), 1 + is_mirrored), _multiply_by(imag(x), 2 * is_mirrored)
    return real(_complex_fft(padded(complex_(*parts), 0, [(0, 0), (0, n // 2), (0, 0)]), "IFFT"))


def _rfft_by_pairs(x: Instruction, n: int) -> Instruction:
    """Transforms an even number of reals as half as many complex numbers."""
    z = _complex_fft(complex_(sliced(x, 1, 0, n, 2), sliced(x, 1, 1, n, 2)), "FFT")
    return _split_real_spectrum(concatenated([z, sliced(z, 1, 0, 1)], 1), n, "FFT")


def _irfft_by_pairs(x: Instruction, n: int) -> Instruction:
    """The inverse of `_rfft_by_pairs`."""
    outer, _, inner = x.shape.dims
    is_mirrored = np.arange(n // 2 + 1) % (n // 2) > 0  # the two ends are real
    x = complex_(real(x), _multiply_by(imag(x), is_mirrored))
    z = _complex_fft(sliced(_split_real_spectrum(x, n, "IFFT"), 1, 0, n // 2), "IFFT")
    pairs = [reshaped(part(z), (outer, n // 2, 1, inner)) for part in (real, imag)]
    return reshaped(concatenated(pairs, 2), (outer, n, inner))


def _split_real_spectrum(z: Instruction, n: int, kind: str) -> Instruction:
    """Converts between the spectrum of n reals and that of their pairs, from 0 to n / 2."""
    twiddles = _twiddles(np.arange(n // 2 + 1), n, kind)
    twiddles[-1] = -1  # exactly, so that the last frequency is real
    mirrored = conjugated(reversed_along(z, [1]))
    odd = _multiply_by(z - mirrored, twiddles * (0.5j if kind == "IFFT" else -0.5j))
    return (z + mirrored) * 0.5 + odd


def _fits_one_kernel(x: Instruction, n: int) -> bool:
    """Whether the transform is short enough, or has lanes enough, for one call of the kernel."""
    outer, _, inner = x.shape.dims
    return n < _SHORTEST_SPLIT or (n <= _LONGEST_WHOLE and outer * inner >= _ENOUGH_LANES)


def _complex_fft(x: Instruction, kind: str) -> Instruction:
    outer, n, inner = x.shape.dims
    if n == 1:
        return x
    if radices_of(n) is None:
        return _bluestein(x, kind)
    if 1 < inner < _ENOUGH_LANES <= outer * inner:
        rows = _complex_fft(reshaped(transposed(x, (0, 2, 1)), (outer * inner, n, 1)), kind)
        return transposed(reshaped(rows, (outer, inner, n)), (0, 2, 1))
    return smooth_transform(x, kind, n) if _fits_one_kernel(x, n) else _cooley_tukey(x, kind)


def _multiply_by(x: Instruction, table: Array) -> Instruction:
    """Multiplies by a table, which is laid along the dimensions after the first."""
    along = range(1, 1 + table.ndim)
    return x * broadcast_to(literal(table.astype(x.shape.dtype)), x.shape.dims, along)


def _twiddles(numerators: Array, denominator: int, kind: str) -> Array:
    step = (2j if kind == "IFFT" else -2j) * np.pi / denominator
    return np.asarray(np.exp(step * (numerators % denominator)))


def _cooley_tukey(x: Instruction, kind: str) -> Instruction:
    """Splits a transform into two short ones, each vectorised over the other's length."""
    outer, n, inner = x.shape.dims
    short = next(d for d in range(math.isqrt(n), 0, -1) if n % d == 0)
    long = n // short
    x = smooth_transform(reshaped(x, (outer, short, long * inner)), kind, short)
    x = transposed(reshaped(x, (outer, short, long, inner)), (0, 2, 1, 3))
    x = _multiply_by(x, _twiddles(np.outer(np.arange(long), np.arange(short)), n, kind))
    x = smooth_transform(reshaped(x, (outer, long, short * inner)), kind, long)
    return reshaped(x, (outer, n, inner))


def _bluestein(x: Instruction, kind: str) -> Instruction:
    """Bluestein's method: a convolution with a chirp, through transforms of a smooth length."""
    n = x.shape.dims[1]
    size = min(odd << (-(-(2 * n - 1) // odd) - 1).bit_length() for odd in (1, 3, 5))
    chirp = _twiddles(np.arange(n) ** 2, 2 * n, kind)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()
    x = _complex_fft(padded(_multiply_by(x, chirp), 0, [(0, 0), (0, size - n), (0, 0)]), "FFT")
    x = _complex_fft(_multiply_by(x, np.fft.fft(kernel)), "IFFT")
    return _multiply_by(sliced(x, 1, 0, n), chirp / n if kind == "IFFT" else chirp)
