"""Follows the integers that are unpacked from a loaded word, to make floats of them directly."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from compiler.hlo.instruction import Instruction, Op
from compiler.hlo.types import BF16, F16, F32, U32, ElementType
from compiler.lir.index import Index
from compiler.lir.memory import Pointer
from compiler.lir.value import Value
from compiler.ops import elementwise as ops

_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_EXPONENT_MASK = 0xFF << _MANTISSA_BITS
_MAX_EXACT = 256  # bf16 holds every integer up to here, as do f16 and f32


class BitField(NamedTuple):
    """An integer that is some bits of a word, plus `addend`."""

    word: Value  # u32, with zeros above its `word_bits`
    word_bits: int
    first: int
    bits: int
    is_signed: bool
    addend: int = 0
    low_zeros: int = 0  # by which the bits have been shifted left
    choice: Index = Index()  # of one field among several, each `spacing` bits after the last
    spacing: int = 0

    def after(self, x: Instruction, constant: float | None) -> BitField | None:
        """The result of a conversion, or of an op with a constant second operand."""
        op, type = x.op, x.shape.type
        if op is ops.convert:
            return self if self._fits(type) else self._cut(x.operands[0].shape.type, type)
        if constant is None or not float(constant).is_integer():
            return None
        if op in (ops.add, ops.subtract):
            moved = self._replace(addend=self.addend + int(constant) * (1 if op is ops.add else -1))
            return moved if moved._fits(type) else None
        is_bare = not (self.addend or self.spacing) and constant >= 0
        return self._after_bitwise(op, type, int(constant)) if is_bare else None

    def _cut(self, old: ElementType, new: ElementType) -> BitField | None:
        is_cut = old.is_integer and new.is_integer and new.bits <= self.bits
        is_bare = not (self.addend or self.low_zeros or self.spacing)
        return self._replace(bits=new.bits, is_signed=new.is_signed) if is_cut and is_bare else None

    def _after_bitwise(self, op: Op, type: ElementType, n: int) -> BitField | None:
        is_right_shift = op in (ops.shift_right_arithmetic, ops.shift_right_logical)
        is_full = self.bits + self.low_zeros == type.bits
        if is_right_shift and is_full and self.low_zeros <= n < type.bits:
            is_signed = op is ops.shift_right_arithmetic if n else type.is_signed
            first, bits = self.first + n - self.low_zeros, type.bits - n
            shifted = self._replace(first=first, bits=bits, is_signed=is_signed, low_zeros=0)
            return shifted if shifted._fits(type) else None
        if self.low_zeros:
            return None
        if is_right_shift and not self.is_signed and n < self.bits:
            return self._replace(first=self.first + n, bits=self.bits - n)
        if op is ops.and_ and n & n + 1 == 0 and 0 < n.bit_length() <= self.bits:
            return self._replace(bits=n.bit_length(), is_signed=False)
        if op is ops.shift_left and 0 < type.bits - n <= self.bits:
            return self._replace(bits=type.bits - n, is_signed=type.is_signed, low_zeros=n)
        return None

    def _fits(self, type: ElementType) -> bool:
        low = self.addend - self.is_signed * (1 << self.bits - 1)
        high = low + (1 << self.bits) - 1
        if self.low_zeros:
            return False
        if type.is_integer:
            return bool(type.lowest <= low and high <= type.highest)
        return type in (BF16, F16, F32) and low >= -_MAX_EXACT and high <= _MAX_EXACT

    @property
    def gains_by_masking(self) -> bool:
        """Whether `as_float` takes fewer instructions than shifts and a conversion do."""
        is_plain = not (self.is_signed or self.addend or self.spacing)
        return self.bits <= 8 and self.bits < self.word_bits and not is_plain

    def as_float(self) -> Value:
        """The exact f32, by one mask and one subtraction.

        The mask leaves the bits where they lie, under an exponent at which their lowest is worth 1.
        The steps before it are the same for neighbouring fields, which so share them.
        """
        word, first = self.word, self.first
        if first + self.bits > _MANTISSA_BITS:
            word, first = word >> 16, first - 16
        # A signed field with its sign flipped is unsigned, and too large by half of its range.
        signs = range(
            (first + self.bits - 1) % self.bits, min(self.word_bits, _MANTISSA_BITS), self.bits
        )
        flips = sum(1 << n for n in signs) * self.is_signed
        if self.word_bits <= _MANTISSA_BITS:
            word ^= flips | _EXPONENT_MASK
        else:
            word = word ^ flips | _EXPONENT_MASK
        firsts = [first + n * self.spacing for n in range(self.choice.high + 1)]
        ones, zero = (1 << self.bits) - 1, self.is_signed * (1 << self.bits - 1) - self.addend
        masks = [_EXPONENT_BIAS + _MANTISSA_BITS - n << _MANTISSA_BITS | ones << n for n in firsts]
        excesses = [(1 << _MANTISSA_BITS - n) + zero for n in firsts]
        return (word & self._chosen(masks, U32)).bitcast(F32) - self._chosen(excesses, F32)

    def _chosen(self, numbers: Sequence[int], type: ElementType) -> Value:
        f = self.word.f
        if len(numbers) == 1:
            return f.constant(type, numbers[0])
        table = f.address_of(f.module.table(np.array(numbers, type.dtype)))
        return Pointer(table, type, invariant=True)[self.choice]


def chosen_field(fields: Sequence[BitField], choice: Index) -> BitField | None:
    """One of several fields, by a number that is known at run time, if they adjoin in one byte."""
    first, last = fields[0], fields[-1]
    spacing = first.bits if last.first > first.first else -first.bits
    alike = [first._replace(first=first.first + n * spacing) for n in range(len(fields))]
    is_simple = first.word_bits == 8 and not first.spacing and choice.lanes == 1
    is_even = is_simple and choice.low >= 0 and choice.high < len(fields) and alike == list(fields)
    return first._replace(choice=choice, spacing=spacing) if is_even else None


def loaded_field(raw: Value, type: ElementType) -> BitField:
    """The field of integers of a type, from the unsigned bytes that hold them."""
    return BitField(raw.cast(U32), raw.type.bits, 0, type.bits, type.is_signed)
