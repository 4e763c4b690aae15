"""Scatter: windows of updates, combined into an operand where an index array says."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from compiler.hlo.attributes import Attribute, AttrType
from compiler.hlo.instruction import Computation, Cost, Evaluation, Instruction
from compiler.hlo.shape import Shape, row_major_strides
from compiler.hlo.types import PRED, S64, U64, Array
from compiler.hlo.values import HostValue
from compiler.lir.index import Index, Point, delinearise, linearise
from compiler.lir.loops import nested_loops
from compiler.lir.maths.floats import MAX_PLAIN_TERMS
from compiler.lir.value import Value
from compiler.ops.checks import check_signature, one_or_tuple
from compiler.ops.control import vectorize
from compiler.ops.dynamic_slice import dynamic_slice, dynamic_update_slice, overwriter
from compiler.ops.elementwise import (
    add,
    converted,
    multiply,
    select,
)
from compiler.ops.indexing.combining import (
    combine_at,
    combine_in_order,
    combine_lanes,
    long_sweep,
    wide_sweep,
)
from compiler.ops.indexing.dimension_numbers import SCATTER_NAMES, DimensionNumbers
from compiler.ops.indexing.scatter_gradients import scatter_pullback, taken_back, windows_of
from compiler.ops.indexing.scatter_sums import (
    UPDATES_PER_ELEMENT,
    Summation,
    Updates,
    plan_summation,
)
from compiler.ops.internal import unset
from compiler.ops.reduction import combining_op, is_float_sum, widen_halves
from compiler.ops.structure import broadcast_to, pack_results, reshaped, scalar
from compiler.ops.traits import CustomKernel, KernelBuilder


class Scatter(CustomKernel):
    """Combines windows of updates into the operands in index order, skipping any not inside.

    Its operands are n arrays, the indices, and n arrays of updates.
    """

    name = "scatter"
    attributes = {
        **dict.fromkeys(SCATTER_NAMES, Attribute(AttrType.INTS, ())),
        "index_vector_dim": Attribute(AttrType.INT),
        "indices_are_sorted": Attribute(AttrType.BOOL, False),
        "unique_indices": Attribute(AttrType.BOOL, False),
        "to_apply": Attribute(AttrType.COMPUTATION),
    }

    def infer(self, *shapes: Shape, to_apply: Computation, **attributes: Any) -> Shape:
        count = len(shapes) // 2
        if not count or len(shapes) % 2 == 0:
            raise self.error(f"takes n arrays, indices and n updates, got {len(shapes)} operands")
        operands, indices, updates = shapes[:count], shapes[count], shapes[count + 1 :]
        for operand, update in zip(operands, updates):
            if operand.dims != operands[0].dims or update != operand.with_dims(updates[0].dims):
                raise self.error(
                    f"the operands must share their dimensions, as must the updates, and agree "
                    f"with them in type; got {Shape.tuple_of(*operands)} and "
                    f"{Shape.tuple_of(*updates)}"
                )
        windows = DimensionNumbers.of(operands[0], indices, SCATTER_NAMES, attributes)
        windows.check(self, SCATTER_NAMES)
        self._check_updates(windows, updates[0])
        scalars = [Shape(operand.type) for operand in operands]
        check_signature(self, "combiner", to_apply, scalars * 2, one_or_tuple(scalars))
        return one_or_tuple(operands)

    def _check_updates(self, windows: DimensionNumbers, updates: Shape) -> None:
        largest = [windows.operand.dims[d] for d in windows.spanned]
        limits = windows.stacked(windows.counts, largest)
        if updates.rank != len(limits) or not all(
            size <= limit if d in windows.window_dims else size == limit
            for d, (size, limit) in enumerate(zip(updates.dims, limits))
        ):
            raise self.error(
                f"the updates must have the dimensions {limits}, or less along "
                f"update_window_dims={windows.window_dims}, got {updates}"
            )

    def evaluate(self, run: Evaluation, instruction: Instruction, *values: Array) -> HostValue:
        count, windows = len(values) // 2, windows_of(instruction)
        results = [value.flatten() for value in values[:count]]
        if windows.operand.size and values[-1].size:
            places, inside = windows.locate(values[count], instruction.operands[-1].shape)
            order = windows.counting_dims + windows.window_dims
            places, *updates = (
                x.transpose(order)[inside.transpose(order)] for x in (places, *values[count + 1 :])
            )
            combine_in_order(run, instruction["to_apply"], results, places, updates)
        shaped = tuple(result.reshape(windows.operand.dims) for result in results)
        return shaped if count > 1 else shaped[0]

    def cost(self, instruction: Instruction, cost_of: Callable[[Computation], Cost]) -> Cost:
        return cost_of(instruction["to_apply"]) * instruction.operands[-1].shape.size

    def expand(self, instruction: Instruction) -> Instruction | None:
        windows, count = windows_of(instruction), len(instruction.operands) // 2
        if not windows.operand.size or not instruction.operands[-1].shape.size:
            return pack_results(instruction.shape, instruction.operands[:count])
        if count > 1:
            return None
        is_single = math.prod(windows.counts) == 1
        return _as_one_update(instruction) if is_single else _in_wide_type(instruction)

    def fused_operands(self, instruction: Instruction) -> Collection[int]:
        return range(len(instruction.operands) // 2, len(instruction.operands))

    def updated_operands(self, instruction: Instruction) -> Mapping[int, int]:
        return {number: number for number in range(len(instruction.operands) // 2)}

    def emit(self, instruction: Instruction, work: KernelBuilder) -> None:
        loops = _Loops(instruction, work)
        if loops.has_vectors_across_windows():
            loops.element_by_element()
        else:
            loops.window_by_window()

    def gradient(
        self, instruction: Instruction, cotangent: Instruction, wanted: Sequence[bool]
    ) -> Sequence[Instruction | None]:
        return scatter_pullback(instruction, cotangent)


scatter = Scatter()


class _Loops:
    """The two loop nests of a scatter."""

    def __init__(self, instruction: Instruction, work: KernelBuilder) -> None:
        count = len(instruction.operands) // 2
        self.work, self.f = work, work.f
        self.combiner: Computation = instruction["to_apply"]
        self.indices, self.updates = instruction.operands[count], instruction.operands[count + 1 :]
        self.results = [work.result(number).pointer for number in range(count)]
        self.windows, self.stack = windows_of(instruction), self.updates[0].shape
        self.sizes = self.windows.sizes(self.stack)
        self.may_repeat = not instruction["unique_indices"]

    def has_vectors_across_windows(self) -> bool:
        """Whether neighbouring updates belong to different windows, and the order allows for it.

        Sweeping the updates as they lie keeps each element's updates in index order, unless
        windows can overlap in part.
        """
        long = [d for d, extent in enumerate(self.stack.dims) if extent > 1]
        can_straddle = any(self.sizes[d] > 1 for d in self.windows.indexed)
        return bool(long) and long[-1] not in self.windows.window_dims and not can_straddle

    def window_by_window(self) -> None:
        windows = self.windows
        extents = [self.stack.dims[d] for d in windows.window_dims]
        strides = row_major_strides(windows.operand.dims)
        summation = self._summation(
            [1 if d in windows.window_dims else n for d, n in enumerate(self.stack.dims)],
            tuple(extents),
            tuple(strides[d] for d in windows.spanned),
        )
        with nested_loops(self.f, windows.counts) as window:
            starts, fits = self._starts(window)
            with self.f.when(fits):
                for offsets in wide_sweep(self.work, extents, self.stack.type):
                    at = windows.stacked(window, offsets)
                    news = [self.work.read(update, at) for update in self.updates]
                    place = self._place(at, starts)
                    combine_at(self.work, self.combiner, self.results, place, news)
            summation.advance(1)
        summation.finish()

    def element_by_element(self) -> None:
        summation = self._summation(self.stack.dims, (), ())
        for at in long_sweep(self.work, self.stack.dims):
            starts, fits = self._starts([at[d] for d in self.windows.counting_dims])
            places = fits.select(self.f.value(self._place(at, starts)), -1)
            news = [self.work.read(update, at) for update in self.updates]
            lanes = max(index.lanes for index in at)
            combine_lanes(self.work, self.combiner, self.results, places.splat(lanes), news)
            summation.advance(lanes)
        summation.finish()

    def _summation(
        self, counts: Sequence[int], dims: tuple[int, ...], strides: tuple[int, ...]
    ) -> Summation:
        """How to add updates of `dims`, of which the stack holds `counts` along each dimension."""
        windows = self.windows
        batches = math.prod(windows.operand.dims[d] for d in windows.operand_batch)
        is_long = self.may_repeat and math.prod(windows.counts) // batches > MAX_PLAIN_TERMS
        if not is_long or not is_float_sum(self.combiner):
            return Summation()

        def start(number: Index) -> Index:
            at = delinearise(number, counts)
            starts, fits = self._starts([at[d] for d in windows.counting_dims])
            place = fits.select(self.f.value(self._place(at, starts)), 0)
            return Index.of(place, 0, windows.operand.size - 1)

        updates = Updates(math.prod(counts), dims, strides, start)
        return plan_summation(self.work, windows.operand, updates, math.prod(self.sizes))

    def _starts(self, window: Point) -> tuple[list[Index], Value]:
        """A window's index vector, which may be used only where it fits, and whether it does."""
        given = self.windows.read_starts(self.indices, window, self.work)
        starts, fits = [], self.f.constant(PRED, True)
        for start, last in zip(given, self.windows.last_starts(self.sizes)):
            fits &= start.cast(S64).bitcast(U64) <= last
            starts.append(Index.of(start, 0, last))
        return starts, fits

    def _place(self, at: Point, starts: Sequence[Index]) -> Index:
        return linearise(self.windows.in_operand(at, starts, Index()), self.windows.operand.dims)


def _in_wide_type(instruction: Instruction) -> Instruction | None:
    """A sum or product of half floats as one in f32, which is rounded once."""
    (operand, indices, update), function = instruction.operands, instruction["to_apply"]
    narrow, wide = operand.shape.type, operand.shape.type.arithmetic
    may_repeat = not instruction["unique_indices"]
    if wide is narrow or not may_repeat or combining_op(function) not in (add, multiply):
        return None

    def combined(start: Instruction) -> Instruction:
        operands = start, indices, converted(update, wide)
        return instruction.clone(operands, to_apply=widen_halves(function))

    if operand.shape.size <= UPDATES_PER_ELEMENT * update.shape.size:
        return converted(combined(converted(operand, wide)), narrow)

    # Only the places that are updated are converted, so that the cost follows the updates.
    def copied(source: Instruction, target: Instruction) -> Instruction:
        values = converted(taken_back(instruction, source), target.shape.type)
        return instruction.clone([target, indices, values], to_apply=overwriter(values.shape.type))

    return copied(combined(copied(operand, unset(shape=operand.shape.with_type(wide)))), operand)


def _as_one_update(instruction: Instruction) -> Instruction | None:
    """A scatter of a single window as dynamic-update-slice. Constant indices then fold away."""
    (operand, indices, update), windows = instruction.operands, windows_of(instruction)
    sizes = windows.sizes(update.shape)
    starts = [scalar(indices.shape.type, 0)] * operand.shape.rank
    for d, start in zip(windows.indexed, windows.members(indices)):
        starts[d] = reshaped(start, ())
    old = dynamic_slice(operand, *starts, dynamic_slice_sizes=sizes)
    new = vectorize(instruction["to_apply"], [old, reshaped(update, sizes)], sizes)
    if new is None:
        return None
    fits = broadcast_to(reshaped(windows.fitting(indices, sizes), ()), sizes)
    return dynamic_update_slice(operand, select(fits, new, old), *starts)
