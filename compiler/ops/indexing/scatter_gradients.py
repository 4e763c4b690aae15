"""The gradient of scatter, for each combiner that has one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from compiler.errors import UnimplementedError
from compiler.hlo.instruction import Instruction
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


def scatter_pullback(
    instruction: Instruction, cotangent: Instruction
) -> Sequence[Instruction | None]:
    combiner = instruction["to_apply"]
    if combining_op(combiner) is add:
        return cotangent, None, taken_back(instruction, cotangent)
    if combining_op(combiner) in (maximum, minimum):
        return _shares_of_extrema(instruction, cotangent)
    if combining_op(combiner) is multiply:
        return _shares_of_factors(instruction, cotangent)
    if combiner.root.op is divide and combiner.root.operands == combiner.parameters:
        return _shares_of_divisors(instruction, cotangent)
    if combiner.root is combiner.parameters[-1]:
        return _shares_of_last_writes(instruction, cotangent)
    raise UnimplementedError(
        f"{instruction.label}: scatter has a gradient only when it sets, adds, multiplies, "
        "divides, or takes the maximum or minimum"
    )


def taken_back(instruction: Instruction, x: Instruction) -> Instruction:
    """The element of `x` that each update lands on, or zero for one that is skipped."""
    (_, indices, update), windows = instruction.operands, windows_of(instruction)
    if not x.shape.size:
        return full(update.shape.with_type(x.shape.type), 0)
    sizes = windows.sizes(update.shape)
    taken = gather(x, indices, slice_sizes=sizes, **windows.attributes(GATHER_NAMES))
    fits = broadcast_to(windows.fitting(indices, sizes), taken.shape.dims, windows.counting_dims)
    return selected(fits, taken, 0)


def _shares_of_last_writes(
    instruction: Instruction, cotangent: Instruction
) -> Sequence[Instruction | None]:
    """Scatters each window's number, counting from 1, to learn which one each element kept."""
    (operand, indices, update), windows = instruction.operands, windows_of(instruction)
    numbers = reshaped(iota_along(Shape(S64, [math.prod(windows.counts)]), 0) + 1, windows.counts)
    numbers = broadcast_to(numbers, update.shape.dims, windows.counting_dims)
    untouched = full(operand.shape.with_type(S64), 0)
    writers = instruction.clone([untouched, indices, numbers], to_apply=overwriter(S64))
    was_kept = compared(taken_back(instruction, writers), numbers, "EQ")
    of_update = selected(was_kept, taken_back(instruction, cotangent), 0)
    return selected(compared(writers, 0, "EQ"), cotangent, 0), None, of_update


def _shares_of_factors(
    instruction: Instruction, cotangent: Instruction
) -> Sequence[Instruction | None]:
    """Each factor gets the product of the others. Nothing is divided, so zeros are no exception."""
    operand, indices, update = instruction.operands
    places = reshaped(iota_along(Shape(S64, [operand.shape.size]), 0) + 1, operand.shape.dims)
    others = _others_at_the_same_place(taken_back(instruction, places), update)
    of_update = taken_back(instruction, cotangent * operand) * others
    is_skipped = compared(taken_back(instruction, places), 0, "EQ")
    return (
        instruction.clone([cotangent, indices, update]),
        None,
        selected(is_skipped, 0, of_update),
    )


def _others_at_the_same_place(places: Instruction, factors: Instruction) -> Instruction:
    """Sorts by place, and takes running products from both ends of each group, by doubling."""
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


def _shares_of_divisors(
    instruction: Instruction, cotangent: Instruction
) -> Sequence[Instruction | None]:
    _, indices, update = instruction.operands
    of_update = -taken_back(instruction, cotangent * instruction) / update
    return instruction.clone([cotangent, indices, update]), None, of_update


def _shares_of_extrema(
    instruction: Instruction, cotangent: Instruction
) -> Sequence[Instruction | None]:
    """Ties share the cotangent equally."""
    operand, indices, update = instruction.operands
    stays = compared(operand, instruction, "EQ")
    wins = compared(update, taken_back(instruction, instruction), "EQ")
    counted = converted(stays, S64), indices, converted(wins, S64)
    share = split_among_ties(cotangent, instruction.clone(counted, to_apply=reducer(add, S64)))
    stays, wins = (converted(x, share.shape.type) for x in (stays, wins))
    return stays * share, None, wins * taken_back(instruction, share)


def windows_of(instruction: Instruction) -> DimensionNumbers:
    operands = instruction.operands
    indices = operands[len(operands) // 2]
    return DimensionNumbers.of(
        operands[0].shape, indices.shape, SCATTER_NAMES, instruction.attributes
    )
