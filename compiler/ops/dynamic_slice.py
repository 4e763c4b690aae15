"""The ops that read or replace a slice whose start is known only at run time."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, SupportsInt

from compiler.hlo.attributes import TO_APPLY, Attribute, AttrType, Range
from compiler.hlo.instruction import (
    Batch,
    Computation,
    Evaluation,
    Gradients,
    Instruction,
    Instructions,
    Mask,
    Op,
    are_mapped,
    find_op,
)
from compiler.hlo.shape import Shape
from compiler.hlo.types import S32, S64, U64, Array, ElementType
from compiler.hlo.values import HostValue
from compiler.lir.index import Index, Point
from compiler.lir.value import Value
from compiler.ops import traits
from compiler.ops.checks import listed
from compiler.ops.elementwise import converted, maximum, minimum
from compiler.ops.movement import concatenate, concatenated, slice_
from compiler.ops.structure import (
    broadcast,
    broadcast_to,
    computation_of,
    full_like,
    reshaped,
    scalar,
    uniform_value,
)
from compiler.ops.traits import Access, CustomKernel, ElementReader, Indexed, KernelBuilder

_LONG_ROW = 16  # elements


class DynamicSlice(Indexed):
    """Takes a slice whose starts are scalar operands, each clamped so that the slice fits."""

    name = "dynamic-slice"
    weight = 0
    attributes = {"dynamic_slice_sizes": Attribute(AttrType.INTS, ())}
    is_linear = True

    def infer(self, *operands: Shape, dynamic_slice_sizes: tuple[int, ...]) -> Shape:
        if not operands:
            raise self.error("needs an operand to slice")
        _check_slice(self, operands[0], dynamic_slice_sizes, operands[1:])
        return operands[0].with_dims(dynamic_slice_sizes)

    def evaluate(
        self, run: Evaluation, instruction: Instruction, x: Array, *starts: Array
    ) -> Array:
        return x[_clamp_slices(x.shape, instruction.shape.dims, starts)]

    def gradient(self, instruction: Instruction, cotangent: Instruction, wanted: Mask) -> Gradients:
        operand, *starts = instruction.operands
        placed = dynamic_update_slice(full_like(operand, 0), cotangent, *starts)
        return [placed, *[None] * len(starts)]

    def batch(self, instruction: Instruction, operands: Instructions, batch: Batch) -> Instruction:
        (x, *starts), (old, *old_starts) = operands, instruction.operands
        sizes, is_mapped = instruction.shape.dims, x.shape != old.shape
        if not any(are_mapped(starts, old_starts)):
            return dynamic_slice(
                x, _zero_like(starts), *starts, dynamic_slice_sizes=batch.dims(sizes)
            )
        axes, indices = _index_vectors(
            old.shape, instruction.shape, batch.mapped(starts, old_starts)
        )
        return find_op("gather")(
            x,
            indices,
            offset_dims=batch.axes(range(len(sizes))),
            start_index_map=batch.axes(axes) if is_mapped else axes,
            operand_batching_dims=(0,) * is_mapped,
            start_indices_batching_dims=(0,) * is_mapped,
            index_vector_dim=1,
            slice_sizes=(1,) * is_mapped + sizes,
        )

    def access(self, instruction: Instruction, operand: int) -> Access:
        if operand:
            return super().access(instruction, operand)
        x = instruction.operands[0]
        rows = traits.common_rows(instruction.shape.dims, x.shape.dims)
        is_shifted = traits.reads_much_of(instruction, x) and not _is_roll_of_rows(instruction)
        return Access(rows, is_shifted=is_shifted)

    def element(self, instruction: Instruction, at: Point, elements: ElementReader) -> Value:
        x, *starts = instruction.operands
        corner = _emit_starts(elements, x.shape.dims, instruction.shape, starts)
        return elements.read(x, [i + start for i, start in zip(at, corner)])

    def simplify(self, instruction: Instruction) -> Instruction | None:
        x, *starts = instruction.operands
        if x.op is broadcast and not x["dimensions"]:
            return broadcast_to(x.operands[0], instruction.shape.dims)
        if (corner := _constant_starts(x.shape.dims, instruction.shape, starts)) is None:
            return None
        return slice_(x, slice=_ranges(corner, instruction.shape))


def _is_roll_of_rows(box: Instruction) -> bool:
    """Whether a slice takes long rows from a concatenation of two arrays, as a roll does.

    Choosing between the two once for each row is cheaper than writing both out.
    """
    x = box.operands[0]
    if x.op is not concatenate or len(x.operands) != 2 or 2 * box.shape.size > x.shape.size:
        return False
    row = slice(x["dimensions"][0] + 1, None)
    return box.shape.dims[row] == x.shape.dims[row] and math.prod(x.shape.dims[row]) >= _LONG_ROW


class DynamicUpdateSlice(CustomKernel):
    """Replaces a slice of the operand. Each start is clamped so that the update fits."""

    name = "dynamic-update-slice"
    is_linear = True

    def infer(self, *operands: Shape) -> Shape:
        if len(operands) < 2 or operands[0].type is not operands[1].type:
            raise self.error(f"needs an array and an update of its type, got {listed(operands)}")
        _check_slice(self, operands[0], operands[1].dims, operands[2:])
        return operands[0]

    def evaluate(
        self, run: Evaluation, instruction: Instruction, old: Array, update: Array, *starts: Array
    ) -> HostValue:
        result = old.copy()
        result[_clamp_slices(old.shape, update.shape, starts)] = update
        return result

    def gradient(self, instruction: Instruction, cotangent: Instruction, wanted: Mask) -> Gradients:
        _, update, *starts = instruction.operands
        outside = dynamic_update_slice(cotangent, full_like(update, 0), *starts)
        inside = dynamic_slice(cotangent, *starts, dynamic_slice_sizes=update.shape.dims)
        return [outside, inside, *[None] * len(starts)]

    def batch(self, instruction: Instruction, operands: Instructions, batch: Batch) -> Instruction:
        (old, box, *old_starts), starts = instruction.operands, operands[2:]
        x, update = batch.mapped(operands, [old, box])
        if not any(are_mapped(starts, old_starts)):
            return dynamic_update_slice(x, update, _zero_like(starts), *starts)
        axes, indices = _index_vectors(old.shape, box.shape, batch.mapped(starts, old_starts))
        return find_op("scatter")(
            x,
            indices,
            update,
            update_window_dims=batch.axes(range(box.shape.rank)),
            scatter_dims_to_operand_dims=batch.axes(axes),
            input_batching_dims=(0,),
            scatter_indices_batching_dims=(0,),
            index_vector_dim=1,
            unique_indices=True,
            to_apply=overwriter(x.shape.type),
        )

    def simplify(self, instruction: Instruction) -> Instruction | None:
        x, update, *starts = instruction.operands
        if update.shape.size in (0, x.shape.size):
            return update if update.shape.size else x
        corner = _constant_starts(x.shape.dims, update.shape, starts)
        if corner is not None and 2 * update.shape.size >= x.shape.size:
            return overlay(x, update, starts=tuple(corner), to_apply=overwriter(x.shape.type))
        return None

    def updated_operands(self, instruction: Instruction) -> Mapping[int, int]:
        return {0: 0}

    def fused_operands(self, instruction: Instruction) -> Collection[int]:
        return range(1, len(instruction.operands))

    def emit(self, instruction: Instruction, work: KernelBuilder) -> None:
        x, update, *starts = instruction.operands
        corner, result = _emit_starts(work, x.shape.dims, update.shape, starts), work.result()
        for at in work.sweep(*update.shape.dims):
            result[[i + start for i, start in zip(at, corner)]] = work.read(update, at)


class Overlay(Indexed):
    """A large update at constant starts, computed element by element so that it can fuse."""

    name = "overlay"
    attributes = {"starts": Attribute(AttrType.INTS), **TO_APPLY}
    has_edges = internal = True

    def infer(self, operand: Shape, update: Shape, **attributes: Any) -> Shape:
        return operand

    def evaluate(
        self, run: Evaluation, instruction: Instruction, old: Array, update: Array
    ) -> HostValue:
        result, box = old.copy(), _clamp_slices(old.shape, update.shape, instruction["starts"])
        [result[box]] = run.apply(instruction["to_apply"], old[box], update)
        return result

    def simplify(self, instruction: Instruction) -> Instruction | None:
        """Absorbs the addition of `x.at[box].add(y)`, so that `x` is read once and can fuse."""
        (old, update), function = instruction.operands, instruction["to_apply"]
        if function.root is not function.parameters[1]:
            return None
        is_binary = [x.shape for x in update.operands] == [update.shape] * 2
        if not is_binary or not isinstance(update.op, traits.Pointwise):
            return None
        (part, other), element = update.operands, Shape(update.shape.type)
        box = _ranges(instruction["starts"], update.shape)
        if part.op is not slice_ or part.operands[0] is not old or part["slice"] != box:
            return None
        combiner = computation_of(update.op.name, lambda *xs: update.clone(xs), element, element)
        return instruction.clone([old, other], to_apply=combiner)

    def access(self, instruction: Instruction, operand: int) -> Access:
        rows = traits.common_rows(instruction.shape.dims, instruction.operands[1].shape.dims)
        return Access(rows if operand else traits.SAME_PLACE)

    def element(self, instruction: Instruction, at: Point, elements: ElementReader) -> Value:
        old, update = instruction.operands
        shifted = [i - start for i, start in zip(at, instruction["starts"])]
        inside, nearest = elements.within(shifted, update.shape.dims)
        kept = elements.read(old, at)
        if inside.constant is not None and not inside.constant:
            return kept
        [new] = elements.apply(instruction["to_apply"], kept, elements.read(update, nearest))
        return inside.select(new, kept)

    def batch(self, instruction: Instruction, operands: Instructions, batch: Batch) -> Instruction:
        starts = batch.insert(instruction["starts"], 0)
        return instruction.clone(batch.mapped(operands, instruction.operands), starts=starts)


def overwriter(type: ElementType) -> Computation:
    """The combiner that keeps the update."""
    return computation_of("overwrite", lambda old, new: new, Shape(type), Shape(type))


def _zero_like(starts: Instructions) -> Instruction:
    return scalar(starts[0].shape.type if starts else S32, 0)


def _index_vectors(
    whole: Shape, box: Shape, starts: Instructions
) -> tuple[tuple[int, ...], Instruction]:
    """Returns the dimensions along which a box can move, and each example's clamped starts."""
    axes = tuple(d for d, size in enumerate(box.dims) if size < whole.dims[d]) or (0,)
    type = S32 if max(whole.dims) <= S32.highest else S64
    inside = (clamped_start(starts[d], whole.dims[d] - box.dims[d], type) for d in axes)
    return axes, concatenated([reshaped(x, (x.shape.size, 1)) for x in inside], 1)


def clamped_start(start: Instruction, last: int, type: ElementType) -> Instruction:
    """Returns the start that a slice really has, from 0 to `last`, in another type."""
    highest = full_like(start, min(last, start.shape.type.highest))
    return converted(minimum(maximum(start, full_like(start, 0)), highest), type)


def _ranges(corner: Sequence[int], box: Shape) -> tuple[Range, ...]:
    return tuple(Range(start, start + size) for start, size in zip(corner, box.dims))


def _constant_starts(
    dims: Sequence[int], box: Shape, starts: Sequence[Instruction]
) -> list[int] | None:
    """Returns the clamped starts of a slice, if all are known at compile time."""
    known = [0 if d == n else uniform_value(s) for s, d, n in zip(starts, dims, box.dims)]
    return None if None in known else [s.start for s in _clamp_slices(dims, box.dims, known)]


def _emit_starts(
    elements: ElementReader, dims: Sequence[int], box: Shape, starts: Sequence[Instruction]
) -> Point:
    """Emits the clamped starts of a slice."""
    corner = []
    for start, size, extent in zip(starts, dims, box.dims):
        value = elements.read(start, ())
        wide = value.cast(S64).max(0) if value.type.is_signed else value.cast(U64)
        corner.append(Index.of(wide.min(size - extent), 0, size - extent))
    return corner


def _check_slice(op: Op, operand: Shape, sizes: Sequence[int], starts: Sequence[Shape]) -> None:
    if len(sizes) != operand.rank or not all(0 <= n <= d for n, d in zip(sizes, operand.dims)):
        raise op.error(f"a box of {tuple(sizes)} does not fit in {operand}")
    if len(starts) != operand.rank or any(s.rank or not s.type.is_integer for s in starts):
        raise op.error(
            f"{operand} needs {operand.rank} integer scalar(s) as starts, got {listed(starts)}"
        )


def _clamp_slices(
    dims: Sequence[int], sizes: Sequence[int], starts: Sequence[SupportsInt]
) -> tuple[slice, ...]:
    firsts = [min(max(int(start), 0), d - n) for start, d, n in zip(starts, dims, sizes)]
    return tuple(slice(first, first + n) for first, n in zip(firsts, sizes))


dynamic_slice = DynamicSlice()
dynamic_update_slice = DynamicUpdateSlice()
overlay = Overlay()
