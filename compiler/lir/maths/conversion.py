"""Conversions between all the element types, each with a single rounding."""

from __future__ import annotations

import math

from compiler.hlo.types import BF16, F16, F32, F64, PRED, S32, U64, ElementType
from compiler.lir import float16
from compiler.lir.maths import floats
from compiler.lir.maths.floats import bits_of, float_of, fraction_bits, is_nan, pattern
from compiler.lir.value import Value


def rounded(x: Value, type: ElementType, *, narrow_nans: bool = False) -> Value:
    """The nearest f16 or bf16 to an f32, held as f32. Any other type passes through.

    `narrow_nans` promises that a NaN has no payload beyond the type's, as after one
    instruction on values of that type, so that rounding cannot carry out of it.
    """
    if type is F16:
        return float16.widen(float16.narrow(x, type), type)
    if type is not BF16:
        return x
    nearest = float_of(_round_to_nearest(bits_of(x), 16))
    return nearest if narrow_nans else is_nan(x).select(math.nan, nearest)


def _round_to_nearest(bits: Value, count: int) -> Value:
    """Rounds off the low `count` bits, to nearest even."""
    return bits + ((1 << count - 1) - 1) + (bits >> count & 1) & -1 << count


def _round_to_odd(bits: Value, count: int) -> Value:
    """Rounds off the low `count` bits to odd, which avoids double rounding later."""
    low = (1 << count) - 1
    return (bits | (bits & low) + low) & ~low


def convert(x: Value, type: ElementType) -> Value:
    """HLO's `convert`. Half floats arrive and leave as f32."""
    if type is PRED:
        return x.real.ne(0) | x.imag.ne(0) if x.parts else x.cast(PRED)
    if type.is_complex:
        real, imag = x.parts or (x, x.like(0))
        return Value.complex(convert(real, type.real), convert(imag, type.real))
    if x.parts:
        return convert(x.real, type)
    if x.type is PRED:
        return x.select(x.f.constant(type, 1), 0)
    if type.is_integer:
        return _saturating_cast(x, type) if x.type.is_float else x.cast(type)
    if x.type.bits < 32:
        x = x.cast(S32).cast(F32)
    if type is F16 or type is BF16:
        return rounded(_to_f32_for_half(x), type)
    return x.cast(type)


def _to_f32_for_half(x: Value) -> Value:
    """An f32 that rounds to the same f16 or bf16 as `x` does."""
    if x.type is F32:
        return x
    if x.type.is_integer and x.type.bits == 64:
        x = (bits_of(abs(x)) < 1 << 53).select(x, _round_to_odd(x, 11))
    # Twelve bits of fraction are two more than f16 has, and fit in f32 down to bf16's subnormals.
    return float_of(_round_to_odd(bits_of(x.cast(F64)), fraction_bits(F64) - 12)).cast(F32)


def _saturating_cast(x: Value, type: ElementType) -> Value:
    """Float to integer, saturating, with 0 for NaN. x86 does not vectorise `llvm.fptosi.sat`."""
    raised = x.max(type.lowest)
    if type.bits <= fraction_bits(x.type):
        whole = raised.min(type.highest).cast(S32 if type.bits < 32 else type).cast(type)
    else:
        whole = (x >= float(type.highest + 1)).select(type.highest, raised.cast(type))
    # Only on x86 has `max` surely made a NaN the lowest value: AArch64 passes a signalling one on.
    return whole if x.f.target.is_x86 and not type.is_signed else is_nan(x).select(0, whole)


def convert_stochastically(x: Value, random: Value, type: ElementType) -> Value:
    size = abs(x).cast(F64)
    whole = floats.floor(size)
    threshold = _saturating_cast((size - whole) * 2.0**random.type.bits, U64)
    chosen = (random.cast(U64) < threshold).select(whole + 1, whole)
    return _saturating_cast(floats.copy_sign(chosen, x.cast(F64)), type)


def reinterpret(x: Value, source: ElementType, type: ElementType) -> Value:
    """The bits that `x` has as a `source`, read as another type of that width."""
    if source is type:
        return x
    if source.arithmetic is not source:
        x = float16.narrow(x, source)
    return x.bitcast(type) if type.arithmetic is type else float16.widen(bits_of(x), type)


def reduce_precision(x: Value, type: ElementType, exponent: int, mantissa: int) -> Value:
    """Rounds as if to a float with fields of so many bits and no subnormals."""
    bits = bits_of(x) if type is x.type else float16.narrow(x, type)
    if mantissa < fraction_bits(type):
        bits = _round_to_nearest(bits, fraction_bits(type) - mantissa)
    if exponent < floats.exponent_bits(type):
        reach, sign = (1 << exponent - 1) - 1, bits & 1 << type.bits - 1
        size = bits ^ sign
        size = (size >= pattern(type, 2.0 ** (reach + 1))).select(pattern(type, math.inf), size)
        bits = sign | (size < pattern(type, 2.0 ** (1 - reach))).select(0, size)
    return is_nan(x).select(x, reinterpret(bits, bits.type, type))
