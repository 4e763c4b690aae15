"""The gradient of scatter, for each combiner that has one."""

from __future__ import annotations

import math

from compiler.errors import UnimplementedError
from compiler.hlo.instruction import Gradients, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import S64
from compiler.ops.dynamic_slice import overwriter
from compiler.ops.elementwise import (
    add,
    compared,
    converted,
    divide,
    maximum,
    minimum,
    multiply,
    selected,
)
from compiler.ops.indexing.dimension_numbers import GATHER_NAMES, SCATTER_NAMES, DimensionNumbers
from compiler.ops.indexing.gathering import gather, gather_along
from compiler.ops.indexing.ordering import argsort
from compiler.ops.movement import iota_along, padded
from compiler.ops.reduction import combining_op, split_among_ties
from compiler.ops.structure import broadcast_to, full, reducer, reshaped


def scatter_pullback(instruction: Instruction, cotangent: Instruction) -> Gradients:
    combiner = instruction["to_apply"]
    if combining_op(combiner) is add:
        return cotangent, None, gather_targets(instruction, cotangent)
    if combining_op(combiner) in (maximum, minimum):
        return _extremum_gradient(instruction, cotangent)
    if combining_op(combiner) is multiply:
        return _multiply_gradient(instruction, cotangent)
    if combiner.root.op is divide and combiner.root.operands == combiner.parameters:
        return _divide_gradient(instruction, cotangent)
    if combiner.root is combiner.parameters[-1]:
        return _overwrite_gradient(instruction, cotangent)
    raise UnimplementedError(
        f"{instruction.label}: scatter has a gradient only when it sets, adds, multiplies, "
        "divides, or takes the maximum or minimum"
    )


def gather_targets(instruction: Instruction, x: Instruction) -> Instruction:
    """Gathers the element of `x` that each update lands on, or zero for one that is skipped."""
    (_, indices, update), numbers = instruction.operands, numbers_of(instruction)
    if not x.shape.size:
        return full(update.shape.with_type(x.shape.type), 0)
    sizes = numbers.sizes(update.shape)
    taken = gather(x, indices, slice_sizes=sizes, **numbers.attributes(GATHER_NAMES))
    fits = broadcast_to(numbers.fitting(indices, sizes), taken.shape.dims, numbers.counting_dims)
    return selected(fits, taken, 0)


def _overwrite_gradient(instruction: Instruction, cotangent: Instruction) -> Gradients:
    """Scatters each window's number, counting from 1, to learn which one each element kept."""
    (operand, indices, update), numbers = instruction.operands, numbers_of(instruction)
    ids = reshaped(iota_along(Shape(S64, [math.prod(numbers.counts)]), 0) + 1, numbers.counts)
    ids = broadcast_to(ids, update.shape.dims, numbers.counting_dims)
    untouched = full(operand.shape.with_type(S64), 0)
    writers = instruction.clone([untouched, indices, ids], to_apply=overwriter(S64))
    was_kept = compared(gather_targets(instruction, writers), ids, "EQ")
    of_update = selected(was_kept, gather_targets(instruction, cotangent), 0)
    return selected(compared(writers, 0, "EQ"), cotangent, 0), None, of_update


def _multiply_gradient(instruction: Instruction, cotangent: Instruction) -> Gradients:
    """Each factor gets the product of the others. Nothing is divided, so zeros are no exception."""
    operand, indices, update = instruction.operands
    places = reshaped(iota_along(Shape(S64, [operand.shape.size]), 0) + 1, operand.shape.dims)
    others = _product_of_colliding(gather_targets(instruction, places), update)
    of_update = gather_targets(instruction, cotangent * operand) * others
    is_skipped = compared(gather_targets(instruction, places), 0, "EQ")
    return (
        instruction.clone([cotangent, indices, update]),
        None,
        selected(is_skipped, 0, of_update),
    )


def _product_of_colliding(places: Instruction, factors: Instruction) -> Instruction:
    """Returns, for each factor, the product of the others that have its offset.

    It sorts by offset, and takes running products from both ends of each group, by doubling.
    """
    count, type = factors.shape.size, factors.shape.type
    order = argsort(reshaped(places, [count]), 0, S64)
    keys, row = (gather_along(reshaped(x, [count]), order, 0) for x in (places, factors))

    def neighbours(x: Instruction, distance: int) -> Instruction:
        keys_there, there = (padded(y, 0, [(distance, -distance)]) for y in (keys, x))
        return selected(compared(keys_there, keys, "EQ"), there, 1)

    sides = []
    for direction in 1, -1:
        total = neighbours(converted(row, type.arithmetic), direction)
        for level in range(max(count - 2, 0).bit_length()):
            total *= neighbours(total, direction << level)
        sides.append(total)
    others = gather_along(converted(sides[0] * sides[1], type), argsort(order, 0, S64), 0)
    return reshaped(others, factors.shape.dims)


def _divide_gradient(instruction: Instruction, cotangent: Instruction) -> Gradients:
    _, indices, update = instruction.operands
    of_update = -gather_targets(instruction, cotangent * instruction) / update
    return instruction.clone([cotangent, indices, update]), None, of_update


def _extremum_gradient(instruction: Instruction, cotangent: Instruction) -> Gradients:
    """Ties share the cotangent equally."""
    operand, indices, update = instruction.operands
    stays = compared(operand, instruction, "EQ")
    wins = compared(update, gather_targets(instruction, instruction), "EQ")
    counted = converted(stays, S64), indices, converted(wins, S64)
    share = split_among_ties(cotangent, instruction.clone(counted, to_apply=reducer(add, S64)))
    stays, wins = (converted(x, share.shape.type) for x in (stays, wins))
    return stays * share, None, wins * gather_targets(instruction, share)


def numbers_of(instruction: Instruction) -> DimensionNumbers:
    operands = instruction.operands
    indices = operands[len(operands) // 2]
    return DimensionNumbers.of(
        operands[0].shape, indices.shape, SCATTER_NAMES, instruction.attributes
    )
