"""Finds the structural zeros of a cotangent: the elements that are zero for any input."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from compiler.hlo.instruction import Instruction, post_order
from compiler.hlo.types import PRED, Kind
from compiler.ops.dynamic_slice import dynamic_update_slice
from compiler.ops.elementwise import add, complex_, convert, imag, negate, or_, real, select
from compiler.ops.indexing import scatter
from compiler.ops.movement import concatenate, pad
from compiler.ops.reduction import combining_op
from compiler.ops.structure import full, reducer, uniform_value
from compiler.ops.traits import Movement

_ZERO_WHERE_OPERANDS_ARE = add, negate, convert, complex_, real, imag
_PLACING = pad, concatenate, select, dynamic_update_slice


def is_zero(x: Instruction) -> bool:
    """Whether all of `x` is a constant zero, or the conjugate of one."""
    if x.op in (complex_, real, imag, negate):
        return all(map(is_zero, x.operands))
    return bool(uniform_value(x) == 0)


def support(x: Instruction) -> Instruction:
    """Returns a mask that is false where indexing or a select has made `x` structurally zero."""
    known: dict[Instruction, Instruction] = {}

    def of(y: Instruction) -> Instruction:
        return known.get(y) or full(y.shape.with_type(PRED), uniform_value(y) != 0)

    for each in post_order([x], _Opaque()):
        known[each] = _from_operands(each, [*map(of, each.operands)])
    return of(x)


class _Opaque:
    """The instructions through which `support` does not look."""

    def __contains__(self, x: object) -> bool:
        assert isinstance(x, Instruction)
        if x.shape.type.kind not in Kind.INEXACT:
            return True
        if x.op is scatter:
            return combining_op(x["to_apply"]) is not add
        return not (isinstance(x.op, Movement) or x.op in _PLACING + _ZERO_WHERE_OPERANDS_ARE)


def _from_operands(x: Instruction, supports: Sequence[Instruction]) -> Instruction:
    if x.op in _ZERO_WHERE_OPERANDS_ARE:
        return functools.reduce(operator.or_, supports)
    # Indices and predicates stay as they are.
    operands = [s if o.shape.type is x.shape.type else o for s, o in zip(supports, x.operands)]
    if x.op is scatter:
        return x.clone(operands, to_apply=reducer(or_, PRED))
    return x.clone(operands)
