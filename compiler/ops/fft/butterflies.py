"""The passes of an in-place mixed-radix FFT, in which each lane holds a transform of its own.

The buffer has a vector of real parts and then one of imaginary parts for each point. The passes
decimate in frequency, which leaves the result in digit-reversed order.
"""

from __future__ import annotations

import cmath
import math
from collections.abc import Sequence

import numpy as np

from compiler.hlo.types import S64, Array, ElementType
from compiler.lir.function import Function, Module
from compiler.lir.index import Index
from compiler.lir.maths.complexes import add, multiply, over_i, scaled, subtract
from compiler.lir.memory import Pointer
from compiler.lir.value import POINTER, Value

# A pass's code grows with the square of its radix; larger primes go by Bluestein's method.
_RADICES = (23, 19, 17, 13, 11, 7, 5, 3, 4, 2)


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


def transform(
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
