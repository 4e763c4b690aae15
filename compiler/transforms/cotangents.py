"""Sums of cotangents, in which zeros cost nothing."""

from __future__ import annotations

from typing import Any, TypeAlias

from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import Shape
from compiler.ops.dynamic_slice import dynamic_slice, dynamic_update_slice
from compiler.ops.elementwise import add, converted
from compiler.ops.indexing import scatter
from compiler.ops.reduction import combining_op
from compiler.ops.structure import full, members, reducer, tuple_, uniform_value

# None is zero. The cotangent of a tuple is a list, so that its members can be zero one by one.
Cotangent: TypeAlias = Any  # Instruction | list[Cotangent] | None


def accumulated(total: Cotangent, share: Cotangent) -> Cotangent:
    """The sum. That of half floats is kept in f32 until `rounded` is asked for it."""
    if total is None or share is None:
        return share if total is None else total
    if isinstance(total, list):
        return list(map(accumulated, total, share))
    if (summed := _added_in_place(total, share) or _added_in_place(share, total)) is not None:
        return summed
    wide = total.shape.type.arithmetic
    return converted(total, wide) + converted(share, wide)


def rounded(total: Cotangent, shape: Shape) -> Cotangent:
    """A finished sum, in the type of the value that it belongs to."""
    if isinstance(total, list):
        return list(map(rounded, total, shape.elements))
    return None if total is None else converted(total, shape.type)


def _added_in_place(total: Instruction, share: Instruction) -> Instruction | None:
    """The sum, if the share is what indexing gives: a few elements placed among zeros.

    Adding those whole would make a loop that reads `x[i]` quadratic in the length of `x`.
    """
    if share.op not in (dynamic_update_slice, scatter) or uniform_value(share.operands[0]) != 0:
        return None
    type = total.shape.type
    if share.op is scatter:
        if combining_op(share["to_apply"]) is not add:
            return None
        _, indices, update = share.operands
        return share.clone([total, indices, converted(update, type)], to_apply=reducer(add, type))
    _, update, *starts = share.operands
    held = dynamic_slice(total, *starts, dynamic_slice_sizes=update.shape.dims)
    return dynamic_update_slice(total, held + converted(update, type), *starts)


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
