"""Sums of cotangents, in which zeros cost nothing."""

from __future__ import annotations

from typing import Any, TypeAlias

from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import Shape
from compiler.ops.boxes import dynamic_slice, dynamic_update_slice
from compiler.ops.elementwise import add
from compiler.ops.indexing import scatter
from compiler.ops.reduction import combining_op
from compiler.ops.structure import full, members, tuple_, uniform_value

# None is zero. The cotangent of a tuple is a list, so that its members can be zero one by one.
Cotangent: TypeAlias = Any  # Instruction | list[Cotangent] | None


def accumulated(total: Cotangent, share: Cotangent) -> Cotangent:
    if total is None or share is None:
        return share if total is None else total
    if isinstance(total, list):
        return list(map(accumulated, total, share))
    return _added_in_place(total, share) or _added_in_place(share, total) or total + share


def _added_in_place(total: Instruction, share: Instruction) -> Instruction | None:
    """The sum, if the share is what indexing gives: a few elements placed among zeros.

    Adding those whole would make a loop that reads `x[i]` quadratic in the length of `x`.
    """
    if share.op not in (dynamic_update_slice, scatter) or uniform_value(share.operands[0]) != 0:
        return None
    if share.op is scatter:
        is_sum = combining_op(share["to_apply"]) is add
        return share.remade([total, *share.operands[1:]]) if is_sum else None
    _, update, *starts = share.operands
    held = dynamic_slice(total, *starts, dynamic_slice_sizes=update.shape.dims)
    return dynamic_update_slice(total, held + update, *starts)


def non_zeros(cotangent: Cotangent) -> list[Instruction]:
    if isinstance(cotangent, list):
        return [leaf for member in cotangent for leaf in non_zeros(member)]
    return [] if cotangent is None else [cotangent]


def dense(cotangent: Cotangent, shape: Shape) -> Instruction:
    """One instruction, with the zeros written out."""
    if isinstance(cotangent, list):
        return tuple_(*map(dense, cotangent, shape.elements))
    return full(shape, 0) if cotangent is None else cotangent


def nested(x: Instruction | None) -> Cotangent:
    """The inverse of `dense`."""
    return [nested(m) for m in members(x)] if x is not None and x.shape.is_tuple else x
