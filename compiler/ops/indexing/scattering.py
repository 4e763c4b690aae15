"""Scatter: windows of updates, combined into an operand where an index array says."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from compiler.errors import UnimplementedError
from compiler.hlo.attributes import Attribute, Form
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.op import Cost
from compiler.hlo.shape import Shape
from compiler.hlo.types import PRED, S64, U64, Array
from compiler.hlo.values import HostValue
from compiler.loops.index import Index, Point, linearise
from compiler.loops.value import Value
from compiler.ops.boxes import dynamic_slice, dynamic_update_slice, overwriter
from compiler.ops.checks import check_signature, one_or_tuple
from compiler.ops.control import vectorized
from compiler.ops.elementwise import (
    add,
    chosen,
    compared,
    converted,
    divide,
    maximum,
    minimum,
    multiply,
    select,
)
from compiler.ops.indexing.combining import combine_at, combine_in_order, combine_lanes
from compiler.ops.indexing.gathering import gather
from compiler.ops.indexing.windows import GATHER_NAMES, SCATTER_NAMES, Windows
from compiler.ops.lowering import Routine, Workspace
from compiler.ops.movement import iota_along, reshaped
from compiler.ops.reduction import combining_op, reducer
from compiler.ops.structure import broadcast_to, full, packed, scalar
from compiler.ops.sweeps import long_sweep, nested_loops, wide_sweep

if TYPE_CHECKING:
    from compiler.evaluator import Evaluation


class Scatter(Routine):
    """Combines windows of updates into the operands in index order, skipping any not inside.

    Its operands are n arrays, the indices, and n arrays of updates.
    """

    name = "scatter"
    attributes = {
        **dict.fromkeys(SCATTER_NAMES, Attribute(Form.INTS, ())),
        "index_vector_dim": Attribute(Form.INT),
        "indices_are_sorted": Attribute(Form.BOOL, False),
        "unique_indices": Attribute(Form.BOOL, False),
        "to_apply": Attribute(Form.COMPUTATION),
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
        windows = Windows.of(operands[0], indices, SCATTER_NAMES, attributes)
        windows.check(self, SCATTER_NAMES)
        self._check_updates(windows, updates[0])
        scalars = [Shape(operand.type) for operand in operands]
        check_signature(self, "combiner", to_apply, scalars * 2, one_or_tuple(scalars))
        return one_or_tuple(operands)

    def _check_updates(self, windows: Windows, updates: Shape) -> None:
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
        count, windows = len(values) // 2, _windows(instruction)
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
        windows, count = _windows(instruction), len(instruction.operands) // 2
        if not windows.operand.size or not instruction.operands[-1].shape.size:
            return packed(instruction.shape, instruction.operands[:count])
        return _as_one_update(instruction) if count == math.prod(windows.counts) == 1 else None

    def fused_operands(self, instruction: Instruction) -> Collection[int]:
        return range(len(instruction.operands) // 2, len(instruction.operands))

    def updated_operands(self, instruction: Instruction) -> Mapping[int, int]:
        return {number: number for number in range(len(instruction.operands) // 2)}

    def emit(self, instruction: Instruction, work: Workspace) -> None:
        loops = _Loops(instruction, work)
        if loops.has_vectors_across_windows():
            loops.element_by_element()
        else:
            loops.window_by_window()

    def gradient(
        self, instruction: Instruction, cotangent: Instruction, wanted: Sequence[bool]
    ) -> Sequence[Instruction | None]:
        combiner = instruction["to_apply"]
        if combining_op(combiner) is add:
            return cotangent, None, _taken_back(instruction, cotangent)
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


scatter = Scatter()


class _Loops:
    """The two loop nests of a scatter."""

    def __init__(self, instruction: Instruction, work: Workspace) -> None:
        count = len(instruction.operands) // 2
        self.work, self.f = work, work.f
        self.combiner: Computation = instruction["to_apply"]
        self.indices, self.updates = instruction.operands[count], instruction.operands[count + 1 :]
        self.results = [work.result(number).pointer for number in range(count)]
        self.windows, self.stack = _windows(instruction), self.updates[0].shape
        self.sizes = self.windows.sizes(self.stack)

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
        with nested_loops(self.f, windows.counts) as window:
            starts, fits = self._starts(window)
            with self.f.when(fits):
                for offsets in wide_sweep(self.work, extents, self.stack.type):
                    at = windows.stacked(window, offsets)
                    news = [self.work.read(update, at) for update in self.updates]
                    place = self._place(at, starts)
                    combine_at(self.work, self.combiner, self.results, place, news)

    def element_by_element(self) -> None:
        for at in long_sweep(self.work, self.stack.dims):
            starts, fits = self._starts([at[d] for d in self.windows.counting_dims])
            places = fits.select(self.f.value(self._place(at, starts)), -1)
            news = [self.work.read(update, at) for update in self.updates]
            lanes = max(index.lanes for index in at)
            combine_lanes(self.work, self.combiner, self.results, places.splat(lanes), news)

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


def _as_one_update(instruction: Instruction) -> Instruction | None:
    """A scatter of a single window as dynamic-update-slice. Constant indices then fold away."""
    (operand, indices, update), windows = instruction.operands, _windows(instruction)
    sizes = windows.sizes(update.shape)
    starts = [scalar(indices.shape.type, 0)] * operand.shape.rank
    for d, start in zip(windows.indexed, windows.members(indices)):
        starts[d] = reshaped(start, ())
    old = dynamic_slice(operand, *starts, dynamic_slice_sizes=sizes)
    new = vectorized(instruction["to_apply"], [old, reshaped(update, sizes)], sizes)
    if new is None:
        return None
    fits = broadcast_to(reshaped(windows.fitting(indices, sizes), ()), sizes)
    return dynamic_update_slice(operand, select(fits, new, old), *starts)


def _taken_back(instruction: Instruction, x: Instruction) -> Instruction:
    """The element of `x` that each update lands on, or zero for one that is skipped."""
    (_, indices, update), windows = instruction.operands, _windows(instruction)
    if not x.shape.size:
        return full(update.shape.with_type(x.shape.type), 0)
    sizes = windows.sizes(update.shape)
    taken = gather(x, indices, slice_sizes=sizes, **windows.attributes(GATHER_NAMES))
    fits = broadcast_to(windows.fitting(indices, sizes), taken.shape.dims, windows.counting_dims)
    return chosen(fits, taken, 0)


def _shares_of_last_writes(
    instruction: Instruction, cotangent: Instruction
) -> Sequence[Instruction | None]:
    """Scatters each window's number, counting from 1, to learn which one each element kept."""
    (operand, indices, update), windows = instruction.operands, _windows(instruction)
    numbers = reshaped(iota_along(Shape(S64, [math.prod(windows.counts)]), 0) + 1, windows.counts)
    numbers = broadcast_to(numbers, update.shape.dims, windows.counting_dims)
    untouched = full(operand.shape.with_type(S64), 0)
    writers = instruction.remade([untouched, indices, numbers], to_apply=overwriter(S64))
    was_kept = compared(_taken_back(instruction, writers), numbers, "EQ")
    of_update = chosen(was_kept, _taken_back(instruction, cotangent), 0)
    return chosen(compared(writers, 0, "EQ"), cotangent, 0), None, of_update


def _shares_of_factors(
    instruction: Instruction, cotangent: Instruction
) -> Sequence[Instruction | None]:
    """Each factor gets the product of the others. Zeros are counted, and never divided by."""
    (operand, indices, update), type = instruction.operands, cotangent.shape.type
    is_zero = compared(update, 0, "EQ")
    own, factor = converted(is_zero, type), chosen(~is_zero, update, 1)
    zeros = instruction.remade([full(operand.shape, 0), indices, own], to_apply=reducer(add, type))
    others = _taken_back(instruction, instruction.remade([cotangent * operand, indices, factor]))
    of_update = chosen(compared(_taken_back(instruction, zeros), own, "EQ"), others / factor, 0)
    return instruction.remade([cotangent, indices, update]), None, of_update


def _shares_of_divisors(
    instruction: Instruction, cotangent: Instruction
) -> Sequence[Instruction | None]:
    _, indices, update = instruction.operands
    of_update = -_taken_back(instruction, cotangent * instruction) / update
    return instruction.remade([cotangent, indices, update]), None, of_update


def _shares_of_extrema(
    instruction: Instruction, cotangent: Instruction
) -> Sequence[Instruction | None]:
    """Ties share the cotangent equally."""
    (operand, indices, update), type = instruction.operands, cotangent.shape.type
    stays = converted(compared(operand, instruction, "EQ"), type)
    wins = converted(compared(update, _taken_back(instruction, instruction), "EQ"), type)
    share = cotangent / instruction.remade([stays, indices, wins], to_apply=reducer(add, type))
    return stays * share, None, wins * _taken_back(instruction, share)


def _windows(instruction: Instruction) -> Windows:
    operands = instruction.operands
    indices = operands[len(operands) // 2]
    return Windows.of(operands[0].shape, indices.shape, SCATTER_NAMES, instruction.attributes)
