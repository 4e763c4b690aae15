"""Finds where rows of padding reach a step's results without its mask having a part in them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import PRED
from compiler.ops import elementwise as ops
from compiler.ops.dot import dot_axes
from compiler.ops.reduction import combining_op
from compiler.ops.structure import constant, uniform_value
from compiler.ops.traits import Pointwise
from replica.training.analysis.dataflow import Analysis, Facts
from replica.training.step_loop import StepLoop

_KEEPING_AXES = {
    *("slice", "pad", "concatenate", "dynamic-slice", "dynamic-update-slice", "reverse"),
    *("reduce-window", "sort", "topk", "clamp", "all-gather"),
}
_REORDERING = {"sort", "reverse"}
_SELECTING = {"slice", "dynamic-slice", "topk"}
_ASSEMBLING = {"dynamic-update-slice", "pad", "scatter"}
_ZERO_IF_FIRST_IS = {
    *("convert", "negate", "abs", "sign", "sqrt", "sine", "tanh", "log-plus-one", "floor", "ceil"),
    *("exponential-minus-one", "reshape", "transpose", "broadcast", "slice"),
}
_ZERO_IF_ALL_ARE = {"add", "subtract", "maximum", "minimum", "or", "concatenate"}


@dataclass(frozen=True)
class _Reach:
    """How the batch and the mask have reached an array.

    Attributes:
        axes: Those along which the rows lie.
        is_untracked: Whether rows may also lie elsewhere, after an op that is not followed.
        is_displaced: Whether rows were picked or reordered, so that the mask no longer fits them.
        is_zero: Whether the elements that stand for padding are still zero.
        count: An instruction that may stand for the number of rows, padding included.
        sum: One that added such zeros to real rows, without the mask. That is harmless.
        mean: One that scaled such a sum by a count.
        mixer: One that combined padding with real rows in any other way.
        wrong_sum: One that added other values of padding to real rows, without the mask.
    """

    by_batch: bool = False
    by_mask: bool = False
    axes: frozenset[int] = frozenset()
    is_untracked: bool = False
    is_displaced: bool = False
    is_zero: bool = False
    count: Instruction | None = None
    sum: Instruction | None = None
    mean: Instruction | None = None
    mixer: Instruction | None = None
    wrong_sum: Instruction | None = None

    @property
    def has_rows(self) -> bool:
        return bool(self.axes) or self.is_untracked


_UNREACHED = _Reach()
_BATCH = _Reach(by_batch=True, axes=frozenset({0}), is_zero=True)
_MASK = _Reach(by_mask=True, axes=frozenset({0}))


class _Rows(Analysis[_Reach]):
    """Follows the row axis through the common ops.

    `counts` are the instructions that stand for the number of rows. Unless that is exact, so may
    any factor by which the batch is scaled.
    """

    def __init__(self, width: int, counts: Collection[Instruction], *, is_exact: bool) -> None:
        super().__init__()
        self._width, self._counts, self._is_exact = width, counts, is_exact

    def join(self, a: _Reach, b: _Reach) -> _Reach:
        return _Reach(
            a.by_batch or b.by_batch,
            a.by_mask or b.by_mask,
            a.axes | b.axes,
            a.is_untracked or b.is_untracked,
            a.is_displaced or b.is_displaced,
            a.is_zero and b.is_zero,
            a.count or b.count,
            a.sum or b.sum,
            a.mean or b.mean,
            a.mixer or b.mixer,
            a.wrong_sum or b.wrong_sum,
        )

    def selected(self, fact: _Reach, selector: _Reach) -> _Reach:
        """A loop may go over the rows, or run until `any` or `all` finds every row done."""
        selector = replace(selector, count=None, is_displaced=False)
        return fact if selector == _UNREACHED else self.join(fact, selector)

    def transfer(
        self, instruction: Instruction, result: Shape, operands: Sequence[_Reach]
    ) -> _Reach:
        if instruction in self._counts:
            return _Reach(count=instruction)
        if all(x == _UNREACHED for x in operands):
            return _UNREACHED
        reach = functools.reduce(self.join, operands)
        if instruction.op in (ops.multiply, ops.divide) or instruction.op.name == "dot":
            reach = self._scaled(instruction, reach, operands)
        if reach.is_displaced and self._assembles_rows(instruction, result, operands):
            return replace(reach, axes=frozenset(), is_untracked=True, is_displaced=False, sum=None)
        if not reach.has_rows:
            return reach
        places = [
            self._place(instruction, result, number, axis)
            for number, operand in enumerate(operands)
            for axis in operand.axes
        ]
        reach = replace(
            reach,
            axes=frozenset(place for place in places if isinstance(place, int)),
            is_untracked=reach.is_untracked or None in places or "displaced" in places,
            is_displaced=reach.is_displaced or "displaced" in places,
            is_zero=_keeps_zeros(instruction, operands),
        )
        if "combined" in places or self._combines_untracked(instruction, result, operands):
            return _combined(instruction, reach)
        return reach

    def _scaled(self, product: Instruction, reach: _Reach, factors: Sequence[_Reach]) -> _Reach:
        others = [x for x in factors if not x.by_batch and not x.by_mask]
        if reach.by_mask or not reach.by_batch or not others:
            return reach
        if self._is_exact and not others[0].count:
            return reach
        mean = reach.mean or (reach.sum and product)
        return replace(reach, count=reach.count or product, mean=mean)

    def _assembles_rows(
        self, instruction: Instruction, result: Shape, operands: Sequence[_Reach]
    ) -> bool:
        """Whether it may put displaced rows back, as a loop over the rows does."""
        if instruction.op.name == "concatenate":
            return self.can_hold_rows(result.dims[axis] for axis in instruction["dimensions"])
        if instruction.op.name == "gather":
            return operands[1].by_batch
        return instruction.op.name in _ASSEMBLING and self.can_hold_rows(result.dims)

    def _place(
        self, instruction: Instruction, result: Shape, operand: int, axis: int
    ) -> int | str | None:
        """The axis of the result on which an operand's rows lie, or what became of them."""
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
            return "displaced" if result.type is PRED else "combined"
        if name == "all-reduce":
            return "combined"
        if name in _REORDERING and axis in instruction["dimensions"] and self._width > 1:
            return "displaced"
        if name in _SELECTING and not self.can_hold_rows(result.dims[axis : axis + 1]):
            return "displaced"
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
            indexed = (
                *instruction["scatter_dims_to_operand_dims"],
                *instruction["input_batching_dims"],
            )
            is_by_row = len(indexed) > 1 and self._width in (result.dims[n] for n in indexed)
            return operands[len(operands) // 2].has_rows and not is_by_row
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
    if instruction.op.name in ("reduce", "scatter", "all-reduce"):
        return combining_op(instruction["to_apply"]) is ops.add
    return instruction.op.name == "dot"


def _keeps_zeros(instruction: Instruction, operands: Sequence[_Reach]) -> bool:
    name, first = instruction.op.name, operands[0]
    if name == "dot":
        return any(x.is_zero for x in operands)
    if name in ("multiply", "and"):
        return any(x.is_zero and all(y.axes <= x.axes for y in operands) for x in operands)
    if name == "divide":
        return first.is_zero and not operands[1].has_rows
    if name == "scatter":
        return operands[-1].is_zero and _is_sum(instruction)
    if name in _ZERO_IF_FIRST_IS or _is_sum(instruction):
        return first.is_zero
    zeros = (x.is_zero or uniform_value(y) == 0 for x, y in zip(operands, instruction.operands))
    if name == "compare":
        return instruction["direction"] in ("NE", "LT", "GT") and all(zeros)
    if name == "select":
        is_false, if_true, if_false = zeros
        return if_false and (is_false or if_true)
    return name in _ZERO_IF_ALL_ARE and all(zeros)


def _combined(instruction: Instruction, reach: _Reach) -> _Reach:
    is_sum, unmasked = _is_sum(instruction), None if reach.by_mask else instruction
    if is_sum and reach.is_zero:
        return replace(reach, is_untracked=False, is_zero=False, sum=reach.sum or unmasked)
    # A scatter or an all-reduce may have given padding elements of its own, to be masked later.
    is_wrong = is_sum and instruction.op.name in ("reduce", "dot")
    wrong_sum = reach.wrong_sum or (unmasked if is_wrong else None)
    return replace(reach, is_zero=False, mixer=reach.mixer or instruction, wrong_sum=wrong_sum)


def _numbers(step: Computation) -> dict[Instruction, complex]:
    """Its scalar constants, and how many elements each reduction of a uniform array takes in."""
    numbers = {}
    for x in (x for computation in step.walk() for x in computation.instructions):
        if x.op is constant and x.shape.size == 1 and x.shape.type is not PRED:
            numbers[x] = x["literal"].array.item()
        elif x.op.name == "reduce" and uniform_value(x.operands[0]) is not None:
            numbers[x] = math.prod(x.operands[0].shape.dims[axis] for axis in x["dimensions"])
    return {x: number for x, number in numbers.items() if number == number}


def _changed_numbers(step: Computation, other: Computation) -> set[Instruction]:
    ours, theirs = _numbers(step), list(_numbers(other).values())
    if len(ours) == len(theirs):
        return {x for (x, number), then in zip(ours.items(), theirs) if number != then}
    known = set(theirs)
    return {x for x, number in ours.items() if number not in known}


class RowFlow:
    """What becomes of the rows of a batch in a step. It is analysed when first asked.

    `len(batch)` is a constant like any other once it is traced. So where one may have done harm,
    `widened` traces the step for more rows, which shows the constants that depend on their number.
    """

    def __init__(self, loop: StepLoop, widened: Callable[[], StepLoop]) -> None:
        self._loop, self._widened = loop, widened

    @functools.cached_property
    def _rows(self) -> _Rows:
        width, numbers = self._loop.width, _numbers(self._loop.step.computation)
        multiples = {x for x, number in numbers.items() if number and abs(number) % width == 0}
        return _Rows(width, multiples, is_exact=False)

    @functools.cached_property
    def _results(self) -> Facts:
        return self._analysed(self._rows)

    def _analysed(self, rows: _Rows) -> Facts:
        loop = self._loop
        arguments = [_UNREACHED] * len(loop.types) + [_BATCH] * len(loop.schema.rows) + [_MASK]
        return rows.call(loop.step.computation, *arguments)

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
        return self._mixed() or self._miscounted()

    def _mixed(self) -> str | None:
        """A result that the values of padding reach."""
        loop = self._loop
        is_mask_ignored = not any(reach.by_mask for reach in self._results)
        for number, (reach, type) in enumerate(zip(self._results, loop.step.types)):
            if reach.wrong_sum and type.shape.size:
                return loop.label(number, reach.wrong_sum)
            if not reach.by_batch or reach.by_mask or not type.shape.size:
                continue
            # Only outputs are cleared of padding by the caller, but a mask in the state may do it.
            may_keep_rows = number >= len(loop.types) or not is_mask_ignored
            keeps_rows = may_keep_rows and self._rows.can_hold_rows(type.shape.dims)
            if reach.mixer or (reach.has_rows and (reach.is_displaced or not keeps_rows)):
                return loop.label(number, reach.mixer)
        return None

    def _miscounted(self) -> str | None:
        """A result that the number of rows reaches, padding included."""
        loop, results = self._loop, self._results
        if not any(map(_miscount, results)):
            return None
        try:
            counts = _changed_numbers(loop.step.computation, self._widened().step.computation)
        except Exception:  # the step takes one number of rows only, so any scaled sum is suspect
            results = [x if x.by_batch and not x.by_mask else _UNREACHED for x in results]
        else:
            results = self._analysed(_Rows(loop.width, counts, is_exact=True))
        causes = enumerate(map(_miscount, results))
        return next((loop.label(number, cause) for number, cause in causes if cause), None)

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


def _miscount(reach: _Reach) -> Instruction | None:
    """A result with a row for each sample may have used their number to index them."""
    return reach.mean or (None if reach.by_mask or reach.has_rows else reach.count)
