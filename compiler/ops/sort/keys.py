"""Recognises comparators that only compare keys, and turns keys into integers that sort alike."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.types import BF16, F16, S32, S64, ElementType
from compiler.lir.maths.floats import total_order_key
from compiler.lir.value import Value
from compiler.ops.elementwise import and_, compare, is_total_order, or_, select
from compiler.ops.structure import parameter

_LEFT, _RIGHT = frozenset({0}), frozenset({1})
_UNUSED_BITS = {F16: 13, BF16: 16}  # at the bottom of the f32 that holds one


@dataclass(frozen=True)
class Key:
    """One sort key. `value` computes it from the comparator's left-hand parameters."""

    value: Instruction
    descending: bool
    total_order: bool

    def words(self, x: Value) -> list[Value]:
        """Encodes a value of the key as s32 words that sort in the same order."""
        order = {"descending": self.descending, "total_order": self.total_order}
        return words_of(integer_key(x, self.value.shape.type, **order))


def keys_of(comparator: Computation) -> list[Key] | None:
    """The keys, most significant first, if the comparator is their lexicographic order."""
    return _Matcher(comparator).keys(comparator.root)


class _Matcher:
    """Numbers the comparator's values so that mirror images, `f(a)` and `f(b)`, get one number."""

    def __init__(self, comparator: Computation) -> None:
        self._numbers: dict[Instruction, int] = {}
        self._sides: dict[Instruction, frozenset[int]] = {}
        known: dict[Hashable, int] = {}
        for x in comparator.instructions:
            form: Hashable
            if x.op is parameter:
                form, side = divmod(x["number"], 2)
                self._sides[x] = frozenset({side})
            else:
                form = x.op, *sorted(x.attributes.items()), *map(self._numbers.get, x.operands)
                self._sides[x] = frozenset().union(*(self._sides[o] for o in x.operands))
            self._numbers[x] = known.setdefault(form, len(known))

    def keys(self, x: Instruction) -> list[Key] | None:
        keys = []
        while step := self._tie_break(x):
            keys.append(step[0])
            x = step[1]
        last = self._key(x, "LT", "GT", "LE", "GE")
        return [*keys, last] if last else None

    def _tie_break(self, x: Instruction) -> tuple[Key, Instruction] | None:
        """The first key of `less | (equal & rest)` or its like, and the rest."""
        options: list[tuple[Instruction, Instruction, str, Instruction]] = []
        if x.op is select:
            test, a, b = x.operands
            options = [(b, test, "EQ", a), (a, test, "NE", b)]
        elif x.op is or_:
            for less, tied in (x.operands, x.operands[::-1]):
                if tied.op is and_:
                    options += [(less, a, "EQ", b) for a, b in (tied.operands, tied.operands[::-1])]
        for less, test, direction, rest in options:
            key, tie = self._key(less, "LT", "GT"), self._key(test, direction)
            if key and tie and self._identity(key) == self._identity(tie):
                return key, rest
        return None

    def _identity(self, key: Key) -> Hashable:
        return self._numbers[key.value], key.total_order

    def _key(self, x: Instruction, *directions: str) -> Key | None:
        if x.op is not compare or x["direction"] not in directions:
            return None
        a, b = x.operands
        if self._numbers[a] != self._numbers[b] or a.shape.type.is_complex:
            return None
        if {self._sides[a], self._sides[b]} != {_LEFT, _RIGHT}:
            return None
        is_crossed = self._sides[a] == _RIGHT
        descending = x["direction"].startswith("G") != is_crossed
        return Key(b if is_crossed else a, descending, is_total_order(x))


def integer_key(x: Value, type: ElementType, *, descending: bool, total_order: bool) -> Value:
    """Encodes `x` as an s32 or s64 in sort order. Outside total order, NaN is the largest."""
    if type.is_float:
        key = total_order_key(x if total_order else x.ne(x).select(math.nan, x.eq(0).select(0, x)))
        key >>= _UNUSED_BITS.get(type, 0)
    else:
        key = x.cast(key_type(type))
        if type.bytes >= 4 and not type.is_signed:
            key ^= key.type.lowest
    return ~key if descending else key


def key_type(type: ElementType) -> ElementType:
    return S64 if type.bytes == 8 else S32


def word_count(type: ElementType) -> int:
    return key_type(type).bytes // S32.bytes


def words_of(key: Value) -> list[Value]:
    """An integer key as s32 words, most significant first."""
    if key.type is S32:
        return [key]
    return [(key >> 32).cast(S32), key.cast(S32) ^ S32.lowest]
