"""Finds where rows of padding reach a step's results without its mask having a part in them."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import PRED
from compiler.ops import elementwise as ops
from compiler.ops.dot import dot_axes
from compiler.ops.lowering import Pointwise
from compiler.ops.reduction import combining_op
from compiler.ops.structure import constant, uniform_value
from replica.training.dataflow import Analysis, Facts
from replica.training.loop import Loop

_KEEPING_AXES = {
    *("slice", "pad", "concatenate", "dynamic-slice", "dynamic-update-slice", "reverse"),
    *("reduce-window", "sort", "topk", "clamp", "all-gather"),
}
_KEEPING_ZEROS = {"convert", "negate", "abs", "reshape", "transpose", "broadcast", "slice"}


@dataclass(frozen=True)
class _Reach:
    """How the batch and the mask have reached an array.

    Attributes:
        axes: Those along which the rows lie.
        is_untracked: Whether rows may also lie elsewhere, after an op that is not followed.
        is_zero: Whether the elements that stand for padding are still zero.
        sum: An instruction that added such zeros to real rows. That is harmless unless the sum is
            then scaled, as for a mean.
        mixer: An instruction that combined padding with real rows in any other way.
    """

    by_batch: bool = False
    by_mask: bool = False
    axes: frozenset[int] = frozenset()
    is_untracked: bool = False
    is_zero: bool = False
    sum: Instruction | None = None
    mixer: Instruction | None = None

    @property
    def has_rows(self) -> bool:
        return bool(self.axes) or self.is_untracked


_UNREACHED = _Reach()
_BATCH = _Reach(by_batch=True, axes=frozenset({0}), is_zero=True)
_MASK = _Reach(by_mask=True, axes=frozenset({0}))


class _Rows(Analysis[_Reach]):
    """Follows the row axis through the common ops."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width

    def join(self, a: _Reach, b: _Reach) -> _Reach:
        return _Reach(
            a.by_batch or b.by_batch,
            a.by_mask or b.by_mask,
            a.axes | b.axes,
            a.is_untracked or b.is_untracked,
            a.is_zero and b.is_zero,
            a.sum or b.sum,
            a.mixer or b.mixer,
        )

    def selected(self, fact: _Reach, selector: _Reach) -> _Reach:
        return fact if selector == _UNREACHED else self.join(fact, selector)

    def transfer(
        self, instruction: Instruction, result: Shape, operands: Sequence[_Reach]
    ) -> _Reach:
        if all(x == _UNREACHED for x in operands):
            return _UNREACHED
        reach = functools.reduce(self.join, operands)
        is_scaled = instruction.op in (ops.multiply, ops.divide) or instruction.op.name == "dot"
        if reach.sum and is_scaled and _UNREACHED in operands:
            reach = replace(reach, mixer=reach.mixer or reach.sum)
        if not reach.has_rows:
            return reach
        reach = replace(reach, is_zero=_keeps_zeros(instruction, operands))
        places = [
            self._place(instruction, result, number, axis)
            for number, operand in enumerate(operands)
            for axis in operand.axes
        ]
        axes = frozenset(place for place in places if isinstance(place, int))
        reach = replace(reach, axes=axes, is_untracked=reach.is_untracked or None in places)
        if "combined" in places or self._combines_untracked(instruction, result, operands):
            return _combined(instruction, reach)
        return reach

    def _place(
        self, instruction: Instruction, result: Shape, operand: int, axis: int
    ) -> int | str | None:
        """The axis of the result on which an operand's rows lie, or "combined", or None."""
        name = instruction.op.name
        if isinstance(instruction.op, Pointwise):
            return axis
        if name == "broadcast":
            return int(instruction["dimensions"][axis])
        if name == "transpose":
            return int(instruction["dimensions"].index(axis))
        if name == "reshape":
            return self._reshaped(instruction.operands[0].shape.dims, result.dims, axis)
        if name == "reduce":
            if axis not in (reduced := instruction["dimensions"]):
                return axis - sum(other < axis for other in reduced)
            # `any` and `all` end the loops that run until every row is done.
            return None if result.type is PRED else "combined"
        if name == "dot":
            return _contracted(instruction, operand, axis)
        if name in _KEEPING_AXES and self.can_hold_rows(result.dims[axis : axis + 1]):
            return axis
        return None

    def _reshaped(self, old: Sequence[int], new: Sequence[int], axis: int) -> int | None:
        before = math.prod(old[:axis])
        starts = [n for n in range(len(new)) if math.prod(new[:n]) == before]
        fitting = [n for n in starts if self.can_hold_rows([new[n]])]
        return fitting[0] if len(fitting) == 1 and self._width > 1 else None

    def _combines_untracked(
        self, instruction: Instruction, result: Shape, operands: Sequence[_Reach]
    ) -> bool:
        if instruction.op.name == "scatter":  # a histogram, or a sum for each class
            return operands[len(operands) // 2].has_rows and self._width not in result.dims
        is_whole_sum = _is_sum(instruction) and not result.dims
        return is_whole_sum and all(x.is_zero for x in operands if x.has_rows)

    def can_hold_rows(self, dims: Iterable[int]) -> bool:
        return any(size % self._width == 0 for size in dims)


def _contracted(dot: Instruction, operand: int, axis: int) -> int | str:
    left, right = dot_axes(dot)
    own = right if operand else left
    if axis in own.batch:
        return own.batch.index(axis)
    if axis in own.free:
        return len(own.batch) + operand * len(left.free) + own.free.index(axis)
    return "combined"


def _is_sum(instruction: Instruction) -> bool:
    if instruction.op.name == "reduce":
        return combining_op(instruction["to_apply"]) is ops.add
    return instruction.op.name == "dot"


def _keeps_zeros(instruction: Instruction, operands: Sequence[_Reach]) -> bool:
    """A factor that is not from the batch may be one over the number of rows, so it counts not."""
    if instruction.op is ops.multiply or instruction.op.name == "dot":
        return any(x.is_zero for x in operands) and _UNREACHED not in operands
    if instruction.op in (ops.add, ops.subtract):
        return all(x.is_zero for x in operands)
    return operands[0].is_zero and (instruction.op.name in _KEEPING_ZEROS or _is_sum(instruction))


def _combined(instruction: Instruction, reach: _Reach) -> _Reach:
    is_harmless = reach.is_zero and _is_sum(instruction)
    return replace(
        reach,
        is_untracked=reach.is_untracked and not is_harmless,
        is_zero=False,
        sum=reach.sum or (instruction if is_harmless else None),
        mixer=reach.mixer or (None if is_harmless else instruction),
    )


class RowFlow:
    """What becomes of the rows of a batch in a step. It is analysed when first asked."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._rows = loop, _Rows(loop.width)

    @functools.cached_property
    def _results(self) -> Facts:
        loop = self._loop
        arguments = [_UNREACHED] * len(loop.types) + [_BATCH] * len(loop.schema.rows) + [_MASK]
        return self._rows.call(loop.step.computation, *arguments)

    def check_padding(self, cause: str) -> None:
        """Refuses the step if padding could count in its results. `cause` says why there is any."""
        if found := self._exposed:
            raise InvalidArgumentError(
                f"{cause}, so some rows will be padding, and they would reach {found} without "
                "regard to the mask. Leave them out, as in np.where(mask, x, 0), and count rows "
                "with np.sum(mask); or use drop_remainder=True and a batch size that the replica "
                "count divides"
            )

    @functools.cached_property
    def _exposed(self) -> str | None:
        loop = self._loop
        is_mask_ignored = not any(reach.by_mask for reach in self._results)
        for number, (reach, type) in enumerate(zip(self._results, loop.step.types)):
            if not reach.by_batch or reach.by_mask or not type.shape.size:
                continue
            # Only outputs are cleared of padding by the caller, but a mask in the state may do it.
            may_keep_rows = number >= len(loop.types) or not is_mask_ignored
            keeps_rows = may_keep_rows and self._rows.can_hold_rows(type.shape.dims)
            is_miscounted = is_mask_ignored and reach.sum and _may_count_rows(loop)
            if reach.mixer or is_miscounted or (reach.has_rows and not keeps_rows):
                return loop.label(number, reach.mixer or reach.sum)
        return None

    def check_row_outputs(self) -> None:
        """Refuses outputs that cannot be put in input order."""
        loop = self._loop
        for number in range(len(loop.types), len(loop.step.types)):
            reach, shape = self._results[number], loop.step.types[number].shape
            lies_elsewhere = reach.by_batch and not reach.is_untracked and 0 not in reach.axes
            if shape.dims[:1] != (loop.width,):
                problem = f"is {shape}"
            elif lies_elsewhere and loop.width > 1:
                problem = "does not have the samples along its first axis"
            else:
                continue
            raise InvalidArgumentError(
                f"input_order needs a row for each of a replica's {loop.width} samples in every "
                f"output, but {loop.names[number]} {problem}"
            )


def _may_count_rows(loop: Loop) -> bool:
    """Whether the step may take `len(batch)` for the number of samples, as a number or a sum."""
    for computation in loop.step.computation.walk():
        for x in computation.instructions:
            if x.op is constant and x.shape.size == 1 and x.shape.type is not PRED:
                if (value := abs(x["literal"].array.item())) and value % loop.width == 0:
                    return True
            elif x.op.name == "reduce" and uniform_value(x.operands[0]) is not None:
                return True
    return False
