"""Rules that fit each reduce to its length: the shortest are unrolled and the longest are split."""

from __future__ import annotations

import math
from collections.abc import Callable

from compiler.hlo.instruction import Instruction
from compiler.ops.lowered import product, short_reduce
from compiler.ops.movement import reshaped, resized, sliced
from compiler.ops.reduction import combining_op, reduce, reduced

MAX_SHORT = 9
MAX_SHORT_ROW = 4  # along the last axis, where unrolling makes loads strided
PART_ELEMENTS = 8192  # what one part of a long reduce reads, roughly
MIN_PART_ROWS = 32


def fit_reduce(instruction: Instruction) -> Instruction | None:
    if instruction.op is not reduce or instruction.shape.is_tuple:
        return None
    return _unrolled(instruction) or _split(instruction)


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
    inner, kept = (
        math.prod(dims[axis + 1 :]),
        math.prod(dims[d] for d in range(axis, len(dims)) if d not in axes),
    )
    # A part's result is small beside what it reads.
    wanted = max(-(-PART_ELEMENTS // inner), -(-MIN_PART_ROWS * kept // inner))
    is_long = dims[axis] * inner >= 8 * PART_ELEMENTS * (1 if math.prod(dims[:axis]) < 8 else 16)
    if op is None or not is_long or dims[axis] < 4 * wanted or x.shape.rank >= 30:
        return None
    length = next((n for n in range(wanted, 2 * wanted) if dims[axis] % n == 0), wanted)
    parts = dims[axis] // length
    whole = _each_factor(
        x,
        lambda y: reshaped(sliced(y, axis, 0, parts * length), resized(dims, axis, parts, length)),
    )
    partial = reduced(whole, op, [d + (d >= axis) for d in axes])
    before = sum(d not in axes for d in range(axis))
    total = instruction.remade([partial, initial], dimensions=(before,))
    if parts * length == dims[axis]:
        return total
    rest = _each_factor(x, lambda y: sliced(y, axis, parts * length, dims[axis]))
    return op(total, reduced(rest, op, axes))


def _each_factor(x: Instruction, view: Callable[[Instruction], Instruction]) -> Instruction:
    """A view of `x` that leaves a dot's product next to the sum, where it fuses with it."""
    return product(*map(view, x.operands)) if x.op is product else view(x)
