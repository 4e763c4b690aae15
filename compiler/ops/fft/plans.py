"""Reduces any Fourier transform to the generated kernel and elementwise ops.

Each function transforms the middle dimension of three.
"""

from __future__ import annotations

import math

import numpy as np

from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array, complex_type
from compiler.ops.elementwise import complex_, conjugated, converted, imag, real
from compiler.ops.fft.butterflies import radices_of
from compiler.ops.fft.kernel import paired, smooth_transform
from compiler.ops.host_call import on_host
from compiler.ops.movement import (
    concatenated,
    padded,
    reshaped,
    reversed_along,
    sliced,
    transposed,
)
from compiler.ops.structure import broadcast_to, full, literal

_LONGEST_GENERATED = 1 << 20  # the tables grow with the length; NumPy takes the rest
_LONGEST_WHOLE = 4096  # a vector of these still fits in the second-level cache
_SHORTEST_SPLIT = 64
_ENOUGH_LANES = 8


def planned(x: Instruction, fft_type: str, lengths: tuple[int, ...], result: Shape) -> Instruction:
    """One dimension at a time. The real one comes first, or last in the inverse."""
    if not result.size:
        return full(result, 0)
    steps = [
        (fft_type.replace("R", ""), axis) for axis in range(result.rank - len(lengths), result.rank)
    ]
    steps[-1] = fft_type, result.rank - 1
    for kind, axis in steps if fft_type == "IRFFT" else steps[::-1]:
        before, after = x.shape.dims[:axis], x.shape.dims[axis + 1 :]
        x = reshaped(x, (math.prod(before), x.shape.dims[axis], math.prod(after)))
        x = _along_middle(x, kind, lengths[axis - result.rank])
        x = reshaped(x, (*before, x.shape.dims[1], *after))
    return x


def _along_middle(x: Instruction, kind: str, n: int) -> Instruction:
    if n > _LONGEST_GENERATED:
        type = x.shape.type.real if kind == "IRFFT" else complex_type(x.shape.type.real)
        dims = x.shape.dims[0], n // 2 + 1 if kind == "RFFT" else n, x.shape.dims[2]
        return on_host("fft", [x], Shape(type, dims), fft_type=kind)
    if kind in ("FFT", "IFFT"):
        return _complex(x, inverse=kind == "IFFT")
    rows = reshaped(x, x.shape.dims[:2])
    rows = _from_real(rows) if kind == "RFFT" else _to_real(rows, n)
    return reshaped(rows, (*rows.shape.dims, 1))


def _complex(x: Instruction, *, inverse: bool) -> Instruction:
    outer, n, inner = x.shape.dims
    if n == 1:
        return x
    if radices_of(n) is None:
        return _by_convolution(x, inverse)
    if 1 < inner < _ENOUGH_LANES <= outer * inner:
        rows = _rows(reshaped(transposed(x, (0, 2, 1)), (outer * inner, n)), inverse=inverse)
        return transposed(reshaped(rows, (outer, inner, n)), (0, 2, 1))
    if n > _LONGEST_WHOLE or (outer * inner < _ENOUGH_LANES and n >= _SHORTEST_SPLIT):
        return _in_two_steps(x, inverse)
    return smooth_transform(x, inverse=inverse)


def _rows(x: Instruction, *, inverse: bool) -> Instruction:
    return reshaped(_complex(reshaped(x, (*x.shape.dims, 1)), inverse=inverse), x.shape.dims)


def _weighted(x: Instruction, table: Array) -> Instruction:
    """The table lies along the dimensions after the first."""
    along = range(1, 1 + table.ndim)
    return x * broadcast_to(literal(table.astype(x.shape.dtype)), x.shape.dims, along)


def _turns(numerators: Array, denominator: int, inverse: bool = False) -> Array:
    step = (2j if inverse else -2j) * np.pi / denominator
    return np.asarray(np.exp(step * (numerators % denominator)))


def _in_two_steps(x: Instruction, inverse: bool) -> Instruction:
    """Cooley and Tukey's split into two short transforms, each with the other's length in lanes."""
    outer, n, inner = x.shape.dims
    short = next(d for d in range(math.isqrt(n), 0, -1) if n % d == 0)
    long = n // short
    x = smooth_transform(reshaped(x, (outer, short, long * inner)), inverse=inverse)
    x = transposed(reshaped(x, (outer, short, long, inner)), (0, 2, 1, 3))
    x = _weighted(x, _turns(np.outer(np.arange(long), np.arange(short)), n, inverse))
    x = smooth_transform(reshaped(x, (outer, long, short * inner)), inverse=inverse)
    return reshaped(x, (outer, n, inner))


def _by_convolution(x: Instruction, inverse: bool) -> Instruction:
    """Bluestein's method: a convolution with a chirp, through transforms of a smooth length."""
    n = x.shape.dims[1]
    size = min(odd << (-(-(2 * n - 1) // odd) - 1).bit_length() for odd in (1, 3, 5))
    chirp = _turns(np.arange(n) ** 2, 2 * n, inverse)
    kernel = np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()
    x = _complex(padded(_weighted(x, chirp), 0, [(0, 0), (0, size - n), (0, 0)]), inverse=False)
    x = _complex(_weighted(x, np.fft.fft(kernel)), inverse=True)
    return _weighted(sliced(x, 1, 0, n), chirp / n if inverse else chirp)


def _from_real(x: Instruction) -> Instruction:
    """An even number of reals are transformed as half as many complex numbers, then untangled."""
    n = x.shape.dims[1]
    if n % 2:
        whole = _rows(converted(x, complex_type(x.shape.type)), inverse=False)
        return sliced(whole, 1, 0, n // 2 + 1)
    z = _rows(paired(x), inverse=False)
    re, im = real(sliced(z, 1, 0, 1)), imag(sliced(z, 1, 0, 1))
    ends = [converted(end, z.shape.type) for end in (re + im, re - im)]
    middle = _untangled(sliced(z, 1, 1, n // 2), -1j * _turns(np.arange(1, n // 2), n))
    return concatenated([ends[0], middle, ends[1]], 1)


def _to_real(x: Instruction, n: int) -> Instruction:
    """The imaginary parts of the frequencies that are their own mirror images are ignored."""
    first = real(sliced(x, 1, 0, 1))
    if n % 2:
        rest = sliced(x, 1, 1, n // 2 + 1)
        whole = [converted(first, x.shape.type), rest, conjugated(reversed_along(rest, [1]))]
        return real(_rows(concatenated(whole, 1), inverse=True))
    last = real(sliced(x, 1, n // 2, n // 2 + 1))
    middle = _untangled(sliced(x, 1, 1, n // 2), 1j * _turns(np.arange(1, n // 2), n, True))
    z = concatenated([complex_((first + last) * 0.5, (first - last) * 0.5), middle], 1)
    return paired(_rows(z, inverse=True))


def _untangled(z: Instruction, turns: Array) -> Instruction:
    mirrored = conjugated(reversed_along(z, [1]))
    return _weighted(z, (1 + turns) / 2) + _weighted(mirrored, (1 - turns) / 2)
