"""Reduces an angle of any size to whole quarter turns and a remainder within an eighth."""

from __future__ import annotations

import itertools
import math
from fractions import Fraction

import numpy as np

from compiler.hlo.types import F32, F64, S64, U64
from compiler.lir.function import Function
from compiler.lir.index import Index
from compiler.lir.maths.floats import bias, bits_of, flip_sign, fraction_bits, pieces, rounder
from compiler.lir.maths.integers import multiply_high
from compiler.lir.memory import Pointer
from compiler.lir.module import Module
from compiler.lir.value import POINTER, Value

_WORDS = 20  # of 2 / pi: enough for the largest f64, and three more


def _half_pi(places: int) -> Fraction:
    """Euler's series, 1 + 1/3 + (1 2)/(3 5) + ..., which gains a bit with each term."""
    total = term = 1 << places
    for n in range(1, places):
        term = term * n // (2 * n + 1)
        total += term
    return Fraction(total, 1 << places)


_HALF_PI = _half_pi(64 * _WORDS + 64)
# By type and FMA: the largest angle that is reduced inline, and the pieces of pi / 2 for it.
# Without FMA, the pieces must be short enough for their multiples to be exact.
_INLINE = {
    (F32, True): (2.0**17, pieces(_HALF_PI, 24, 24, 24)),
    (F64, True): (2.0**32, pieces(_HALF_PI, 53, 53, 53)),
    (F32, False): (2.0**10, pieces(_HALF_PI, 14, 14, 14, 24)),
    (F64, False): (2.0**20, pieces(_HALF_PI, 33, 33, 33, 53)),
}


def quarter_turns(x: Value) -> tuple[Value, Value]:
    """An integer whose low two bits count the quarter turns, and the angle that is left."""
    f = x.f
    limit, parts = _INLINE[x.type, f.target.has_fma]
    shifted = x.mul_add(2 / math.pi, rounder(x.type))
    n, near = shifted - rounder(x.type), x
    for part in parts:
        near = n.mul_add(-part, near)
    turns, rest, large = f.variable(bits_of(shifted)), f.variable(near), abs(x) > limit
    with f.when(large.any(), rarely=True):
        far_turns, far = _reduce_far(x.cast(F64))
        turns.set(large.select(far_turns.cast(bits_of(x).type), bits_of(shifted)))
        rest.set(large.select(far.cast(x.type), near))
    return turns.get(), rest.get()


def _reduce_far(x: Value) -> tuple[Value, Value]:
    """Goes through memory, so that one function serves every type and vector length."""
    f, lanes = x.f, Index.lane(x.lanes)
    angles, turns = (Pointer(f.stack_slot(x.spelled_type), type) for type in (F64, U64))
    angles[lanes] = x
    reducer = f.module.shared("reduce_angles", lambda: _define_reducer(f.module))
    f.call(reducer, angles.address, turns.address, f.constant(S64, x.lanes))
    return turns[lanes], angles[lanes]


def _define_reducer(module: Module) -> Function:
    with module.function("reduce_angles", [POINTER, POINTER, S64], cold=True) as f:
        angles, turns = Pointer(f.parameters[0], F64), Pointer(f.parameters[1], U64)
        with f.loop(Index.of(f.parameters[2])) as i:
            turns[i], angles[i] = _payne_hanek(angles[i])
    return f


def _payne_hanek(x: Value) -> tuple[Value, Value]:
    """Multiplies by only those 192 bits of 2 / pi that decide the product modulo 4."""
    places = fraction_bits(F64)
    bits = bits_of(abs(x).max(1))
    mantissa = bits & (1 << places) - 1 | 1 << places
    # Bits of 2 / pi before the one worth 2 / (the mantissa's last place) give whole turns.
    first, second, third = _two_over_pi((bits >> places) - (bias(F64) + places + 2 - 64))
    carried = multiply_high(mantissa, third)
    low = mantissa * second + carried
    high = mantissa * first + multiply_high(mantissa, second) + (low < carried).cast(U64)
    # Two bits of turns, then the fraction in two words, each read as signed: rounded, not cut.
    turns = (high + (1 << 61)) >> 62
    coarse, fine = ((high << 2 | low >> 62) + (low >> 61 & 1)), low << 2
    fraction = fine.bitcast(S64).cast(F64).mul_add(2.0**-64, coarse.bitcast(S64).cast(F64))
    rest = fraction.mul_add(math.pi / 2 * 2.0**-64, x - x)  # NaN for an infinite angle
    return (x < 0).select(-turns, turns), flip_sign(rest, x)


def _two_over_pi(start: Value) -> list[Value]:
    """Three words from bit `start` on, where the binary point follows bit 63."""
    f, digits = start.f, int((1 << 64 * (_WORDS - 1)) / _HALF_PI)
    contents = np.frombuffer(digits.to_bytes(8 * _WORDS), ">u8").astype(np.uint64)
    table = Pointer(f.address_of(f.module.table(contents)), U64, frozen=True)
    words = [table[Index.of((start >> 6).bitcast(S64)) + n] for n in range(4)]
    return [word.intrinsic("fshl", after, start) for word, after in itertools.pairwise(words)]
