"""Converts f16 and bf16 between 16 bits in memory and the f32 that holds them in registers."""

from compiler.hlo.types import BF16, F32, U16, U32, ElementType
from compiler.lir.value import Value, spell_type

_BIAS_GAP = 127 - 15 << 23  # between the two exponent fields, in f32's position
_SMALLEST_NORMAL = 2.0**-14


def widen(bits: Value, type: ElementType) -> Value:
    """The f32 equal to the f16 or bf16 with these u16 bits."""
    if type is BF16:
        return (bits.cast(U32) << 16).bitcast(F32)
    if bits.f.target.has_half_conversion:
        half = bits.f.emit(U16, bits.lanes, f"bitcast {bits} to {_half(bits)}", bits)
        text = f"fpext {_half(bits)} {half.text} to {spell_type(F32, bits.lanes)}"
        return bits.f.emit(F32, bits.lanes, text, half)
    wide = bits.cast(U32)
    magnitude = (wide & 0x7FFF) << 13
    normal = magnitude + (magnitude >= 0x7C00 << 13).select(wide.like(2 * _BIAS_GAP), _BIAS_GAP)
    subnormal = (normal + (1 << 23)).bitcast(F32) - _SMALLEST_NORMAL
    unsigned = (magnitude < 0x0400 << 13).select(subnormal.bitcast(U32), normal)
    return (unsigned | (wide & 0x8000) << 16).bitcast(F32)


def narrow(value: Value, type: ElementType) -> Value:
    """The u16 bits of an f32. f16 rounds to nearest even; bf16 must be exact already."""
    bits = value.bitcast(U32)
    if type is BF16:
        return (bits >> 16).cast(U16)
    if value.f.target.has_half_conversion:
        half = value.f.emit(U16, value.lanes, f"fptrunc {value} to {_half(value)}", value)
        text = f"bitcast {_half(value)} {half.text} to {half.spelled_type}"
        return value.f.emit(U16, value.lanes, text, half)
    size, magnitude = abs(value), bits & 0x7FFFFFFF
    normal = magnitude - _BIAS_GAP + 0xFFF + (magnitude >> 13 & 1) >> 13
    # Beside 0.5, the last place of an f32 is the step between subnormal f16s.
    subnormal = (size + 0.5).bitcast(U32) - (126 << 23)
    finite = (size < _SMALLEST_NORMAL).select(subnormal, normal.min(0x7C00))
    return (value.ne(value).select(0x7E00, finite) | bits >> 16 & 0x8000).cast(U16)


def _half(like: Value) -> str:
    return "half" if like.lanes == 1 else f"<{like.lanes} x half>"
