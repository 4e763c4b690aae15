"""Range reduction: an angle of any size as a quadrant and a remainder within pi / 4."""

from __future__ import annotations

import itertools
import math
from fractions import Fraction

import numpy as np

from compiler.hlo.types import F32, F64, S64, U64
from compiler.lir.function import Function, shared_function
from compiler.lir.index import Index
from compiler.lir.maths.floats import (
    bias,
    bits_of,
    flip_sign,
    fraction_bits,
    round_magic,
    split_bits,
)
from compiler.lir.maths.integers import multiply_high
from compiler.lir.memory import Pointer
from compiler.lir.value import POINTER, Value

_WORDS = 20  # of 2 / pi: enough for the largest f64, and three more


def _half_pi(places: int) -> Fraction:
    """pi / 2 by Euler's series, 1 + 1/3 + (1 2)/(3 5) + ..., which gains a bit with each term."""
    total = term = 1 << places
    for n in range(1, places):
        term = term * n // (2 * n + 1)
        total += term
    return Fraction(total, 1 << places)


_HALF_PI = _half_pi(64 * _WORDS + 64)
# By type and FMA: the largest angle that is reduced inline, and the pieces of pi / 2 for it.
# Without FMA, the pieces must be short enough for their multiples to be exact.
_INLINE = {
    (F32, True): (2.0**17, split_bits(_HALF_PI, 24, 24, 24)),
    (F64, True): (2.0**32, split_bits(_HALF_PI, 53, 53, 53)),
    (F32, False): (2.0**10, split_bits(_HALF_PI, 14, 14, 14, 24)),
    (F64, False): (2.0**20, split_bits(_HALF_PI, 33, 33, 33, 53)),
}


def reduce_angle(x: Value) -> tuple[Value, Value]:
    """An integer whose low two bits are the quadrant, and the remainder (Cody-Waite)."""
    f = x.f
    limit, parts = _INLINE[x.type, f.target.has_fma]
    shifted = x.mul_add(2 / math.pi, round_magic(x.type))
    n, near = shifted - round_magic(x.type), x
    for part in parts:
        near = n.mul_add(-part, near)
    quadrant, rest, large = f.variable(bits_of(shifted)), f.variable(near), abs(x) > limit
    with f.when(large.any(), rarely=True):
        far_quadrant, far = _reduce_large(x.cast(F64))
        quadrant.set(large.select(far_quadrant.cast(bits_of(x).type), bits_of(shifted)))
        rest.set(large.select(far.cast(x.type), near))
    return quadrant.get(), rest.get()


def _reduce_large(x: Value) -> tuple[Value, Value]:
    """Reduces large angles out of line. They pass through memory, so one function serves all."""
    f, lanes = x.f, Index.lane(x.lanes)
    angles, quadrant = (Pointer(f.stack_slot(x.spelled_type), type) for type in (F64, U64))
    angles[lanes] = x
    f.call(_reduce_angles(f.module), angles.address, quadrant.address, f.constant(S64, x.lanes))
    return quadrant[lanes], angles[lanes]


@shared_function("reduce_angles", [POINTER, POINTER, S64], cold=True)
def _reduce_angles(f: Function, angles: Value, quadrants: Value, count: Value) -> None:
    with f.loop(Index.of(count)) as i:
        Pointer(quadrants, U64)[i], Pointer(angles, F64)[i] = _payne_hanek(Pointer(angles, F64)[i])


def _payne_hanek(x: Value) -> tuple[Value, Value]:
    """Payne-Hanek reduction: multiplies by the 192 bits of 2 / pi that matter modulo 4."""
    places = fraction_bits(F64)
    bits = bits_of(abs(x).max(1))
    mantissa = bits & (1 << places) - 1 | 1 << places
    # Bits of 2 / pi before the one worth 2 / (the mantissa's last place) give whole turns.
    first, second, third = _two_over_pi((bits >> places) - (bias(F64) + places + 2 - 64))
    carried = multiply_high(mantissa, third)
    low = mantissa * second + carried
    high = mantissa * first + multiply_high(mantissa, second) + (low < carried).cast(U64)
    # Two bits of quadrant, then the fraction in two words, read as signed so that it is rounded.
    quadrant = (high + (1 << 61)) >> 62
    coarse, fine = ((high << 2 | low >> 62) + (low >> 61 & 1)), low << 2
    fraction = fine.bitcast(S64).cast(F64).mul_add(2.0**-64, coarse.bitcast(S64).cast(F64))
    rest = fraction.mul_add(math.pi / 2 * 2.0**-64, x - x)  # NaN for an infinite angle
    return (x < 0).select(-quadrant, quadrant), flip_sign(rest, x)


def _two_over_pi(start: Value) -> list[Value]:
    """Three words of 2 / pi from bit `start` on, where the binary point follows bit 63."""
    f, digits = start.f, int((1 << 64 * (_WORDS - 1)) / _HALF_PI)
    contents = np.frombuffer(digits.to_bytes(8 * _WORDS), ">u8").astype(np.uint64)
    table = Pointer(f.address_of(f.module.table(contents)), U64, invariant=True)
    words = [table[Index.of((start >> 6).bitcast(S64)) + n] for n in range(4)]
    return [word.intrinsic("fshl", after, start) for word, after in itertools.pairwise(words)]
