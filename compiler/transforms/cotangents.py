"""Sums of cotangents, with symbolic zeros."""

from __future__ import annotations

from typing import TypeAlias

from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import Shape
from compiler.ops.dynamic_slice import dynamic_slice, dynamic_update_slice
from compiler.ops.elementwise import add, converted
from compiler.ops.indexing import scatter
from compiler.ops.reduction import combining_op
from compiler.ops.structure import full, members, reducer, tuple_, uniform_value

# None is zero. The cotangent of a tuple is a list, so that its members can be zero one by one.
Cotangent: TypeAlias = "Instruction | list[Cotangent] | None"


def accumulate(total: Cotangent, term: Cotangent) -> Cotangent:
    """Adds two cotangents. A sum of half floats stays in f32 until `round_to`."""
    if total is None or term is None:
        return term if total is None else total
    if isinstance(total, list) or isinstance(term, list):
        return list(map(accumulate, parts_of(total), parts_of(term)))
    if (in_place := _add_in_place(total, term) or _add_in_place(term, total)) is not None:
        return in_place
    wide = total.shape.type.arithmetic
    return converted(total, wide) + converted(term, wide)


def round_to(total: Cotangent, shape: Shape) -> Cotangent:
    """Converts a finished sum to the type of the value that it belongs to."""
    if isinstance(total, list):
        return list(map(round_to, total, shape.elements))
    return None if total is None else converted(total, shape.type)


def _add_in_place(total: Instruction, term: Instruction) -> Instruction | None:
    """Returns the sum if `term` is a gradient of indexing: a few elements placed among zeros.

    Adding those whole would make a loop that reads `x[i]` quadratic in the length of `x`.
    """
    if term.op not in (dynamic_update_slice, scatter) or uniform_value(term.operands[0]) != 0:
        return None
    type = total.shape.type
    if term.op is scatter:
        if combining_op(term["to_apply"]) is not add:
            return None
        _, indices, update = term.operands
        return term.clone([total, indices, converted(update, type)], to_apply=reducer(add, type))
    _, update, *starts = term.operands
    old = dynamic_slice(total, *starts, dynamic_slice_sizes=update.shape.dims)
    return dynamic_update_slice(total, old + converted(update, type), *starts)


def parts_of(cotangent: Cotangent) -> list[Cotangent]:
    """Returns the members of a tuple's non-zero cotangent."""
    assert isinstance(cotangent, list)
    return cotangent


def non_zeros(cotangent: Cotangent) -> list[Instruction]:
    if isinstance(cotangent, list):
        return [leaf for member in cotangent for leaf in non_zeros(member)]
    return [] if cotangent is None else [cotangent]


def instantiate(cotangent: Cotangent, shape: Shape) -> Instruction:
    """Returns a cotangent as one instruction, with its zeros written out."""
    if isinstance(cotangent, list):
        return tuple_(*map(instantiate, cotangent, shape.elements))
    return full(shape, 0) if cotangent is None else cotangent


def as_cotangent(x: Instruction | None) -> Cotangent:
    """The inverse of `instantiate`."""
    return [as_cotangent(m) for m in members(x)] if x is not None and x.shape.is_tuple else x
