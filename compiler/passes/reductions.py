"""Rules that fit each reduce to its length: the shortest are unrolled and the longest are split."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import MAX_RANK
from compiler.ops.internal import product, short_reduce
from compiler.ops.movement import concatenated, sliced
from compiler.ops.reduction import combining_op, reduce, reduced
from compiler.ops.structure import replace_dim, reshaped, unpack_results

MAX_SHORT = 9
MAX_SHORT_ROW = 4  # along the last axis, where unrolling makes loads strided
PART_ELEMENTS = 8192  # what one part of a long reduce reads, roughly
MIN_PART_ROWS = 16
MAX_PART_ROWS = 64  # of a matrix that meets a vector; other sums tend to share small blocks
ENOUGH_PARTS = 8
MIN_STRIDED_ROW = 256  # kept elements from which walking down columns misses the cache
STRETCHES = 16


def fit_reduce(instruction: Instruction) -> Instruction | None:
    if instruction.op is not reduce:
        return None
    short = None if instruction.shape.is_tuple else _unrolled(instruction)
    return short or (_split if combining_op(instruction["to_apply"]) else _side_by_side)(
        instruction
    )


def _unrolled(instruction: Instruction) -> Instruction | None:
    dims, axes = instruction.operands[0].shape.dims, instruction["dimensions"]
    last = max((d for d, size in enumerate(dims) if size > 1), default=None)
    if math.prod(dims[d] for d in axes) > (MAX_SHORT_ROW if last in axes else MAX_SHORT):
        return None
    return short_reduce(*instruction.operands, **instruction.attributes)


def _split(instruction: Instruction) -> Instruction | None:
    """Reduces parts of a long leading axis first.

    The parts round less, stay in cache, and can go to different threads. They depend on the shape
    alone, and so does the result.
    """
    (x, initial), axes = instruction.operands, instruction["dimensions"]
    op, dims = combining_op(instruction["to_apply"]), x.shape.dims
    axis = min(d for d in axes if dims[d] > 1)
    rows = min(MAX_PART_ROWS, dims[axis] // ENOUGH_PARTS) if x.op is product else 0
    length = _part_length(dims, axes, axis, max(rows, MIN_PART_ROWS))
    if op is None or length is None:
        return None
    covered = dims[axis] // length * length
    whole = _each_factor(
        x, lambda y: _in_parts(sliced(y, axis, 0, covered), axis, covered // length)
    )
    partial = reduced(whole, op, [d + (d >= axis) for d in axes])
    before = sum(d not in axes for d in range(axis))
    total = instruction.clone([partial, initial], dimensions=(before,))
    if covered == dims[axis]:
        return total
    rest = _each_factor(x, lambda y: sliced(y, axis, covered, dims[axis]))
    return op(total, reduced(rest, op, axes))


def _part_length(dims: Sequence[int], axes: Sequence[int], axis: int, rows: int) -> int | None:
    """A part reads far more than it gives, and its length divides the axis if it easily can."""
    inner = math.prod(dims[axis + 1 :])
    kept = math.prod(dims[d] for d in range(axis, len(dims)) if d not in axes)
    wanted = -(-max(PART_ELEMENTS, rows * kept) // inner)
    # Where the leading rows already serve threads, only accuracy is a reason to split.
    min_parts = 4 if math.prod(dims[:axis]) < 8 or kept >= MIN_STRIDED_ROW else 128
    if dims[axis] < min_parts * wanted or len(dims) == MAX_RANK:
        return None
    return next((n for n in range(wanted, 2 * wanted) if dims[axis] % n == 0), wanted)


def _in_parts(x: Instruction, axis: int, parts: int) -> Instruction:
    return reshaped(x, replace_dim(x.shape.dims, axis, parts, x.shape.dims[axis] // parts))


def _side_by_side(instruction: Instruction) -> Instruction | None:
    """Gives a reducer that must go in order, such as argmax's, stretches to put in its lanes.

    Like XLA, this takes the initial value to be neutral.
    """
    count, axes = len(instruction.operands) // 2, instruction["dimensions"]
    arrays, initial = instruction.operands[:count], instruction.operands[count:]
    size = arrays[0].shape.size
    if next(instruction.shape.leaves()).dims or size < STRETCHES**2 or not axes:
        return None
    rows, covered = [reshaped(x, [size]) for x in arrays], size // STRETCHES * STRETCHES
    stretches = [_in_parts(sliced(x, 0, 0, covered), 0, STRETCHES) for x in rows]
    partial = unpack_results(instruction.clone([*stretches, *initial], dimensions=(1,)))
    rest = [concatenated([p, sliced(x, 0, covered, size)], 0) for p, x in zip(partial, rows)]
    return instruction.clone([*rest, *initial], dimensions=(0,))


def _each_factor(x: Instruction, view: Callable[[Instruction], Instruction]) -> Instruction:
    """A view of `x` that leaves a dot's product next to the sum, where it fuses with it."""
    return product(*map(view, x.operands)) if x.op is product else view(x)
