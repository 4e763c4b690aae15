"""Builds sorts in NumPy's order: NaN last, and -0 equal to 0."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compiler.hlo.instruction import Instruction, find_op
from compiler.hlo.shape import Shape
from compiler.hlo.types import S32, ElementType
from compiler.ops.elementwise import compare, compared, imag, real, selected
from compiler.ops.movement import iota_along
from compiler.ops.structure import computation_of, unpack_results


def sort_by_keys(operands: Sequence[Instruction], axis: int, keys: int = 1) -> list[Instruction]:
    """Sorts the operands together, stably, by the first `keys` of them."""

    def precedes(*elements: Instruction) -> Instruction:
        left = [part for x in elements[0 : 2 * keys : 2] for part in _canonical_parts(x)]
        right = [part for x in elements[1 : 2 * keys : 2] for part in _canonical_parts(x)]
        result = _compare_totally(left.pop(), right.pop(), "LT")
        for a, b in zip(left[::-1], right[::-1]):
            result = _compare_totally(a, b, "LT") | (_compare_totally(a, b, "EQ") & result)
        return result

    scalars = [Shape(x.shape.type) for x in operands for _ in range(2)]
    comparator = computation_of("precedes", precedes, *scalars)
    sort = find_op("sort")
    return unpack_results(sort(*operands, dimensions=(axis,), is_stable=True, to_apply=comparator))


def argsort(x: Instruction, axis: int, type: ElementType = S32) -> Instruction:
    """NumPy's stable `argsort`."""
    return sort_by_keys([x, iota_along(x.shape.with_type(type), axis)], axis)[1]


def _canonical_parts(x: Instruction) -> list[Instruction]:
    if x.shape.type.is_complex:
        parts = real(x), imag(x)
        are_nan = [compared(part, part, "NE") for part in parts]
        return are_nan + [key for part in parts for key in _canonical_parts(part)]
    if x.shape.type.is_float:
        return [selected(compared(x, x, "NE"), np.nan, selected(compared(x, 0, "EQ"), 0, x))]
    return [x]


def _compare_totally(a: Instruction, b: Instruction, direction: str) -> Instruction:
    return compare(a, b, direction=direction, type="TOTALORDER" if a.shape.type.is_float else None)
