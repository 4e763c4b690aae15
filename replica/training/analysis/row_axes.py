"""Follows the batch's row axis through a step, to find where padding is mixed with real rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import PRED
from compiler.ops import elementwise as ops
from compiler.ops.custom_calls.record import LAPACK_TARGETS
from compiler.ops.dot import dot_axes
from compiler.ops.reduction import combining_op
from compiler.ops.structure import uniform_value
from compiler.ops.traits import Pointwise
from replica.training.analysis.dataflow import Analysis, Use

_KEEPING_AXES = {
    *("slice", "pad", "concatenate", "dynamic-slice", "dynamic-update-slice", "reverse"),
    *("reduce-window", "sort", "topk", "clamp", "all-gather"),
}
_REORDERING = {"sort", "reverse"}
_SELECTING = {"slice", "dynamic-slice", "topk"}
_ASSEMBLING = {"dynamic-update-slice", "pad", "scatter"}
_ZERO_IF_FIRST_IS = {
    *("convert", "negate", "abs", "sign", "sqrt", "sine", "tanh", "log-plus-one", "floor", "ceil"),
    *("exponential-minus-one", "reshape", "transpose", "broadcast", "slice", "all-gather"),
}
_ZERO_IF_ALL_ARE = {"add", "subtract", "maximum", "minimum", "or", "concatenate"}
_IGNORING_ZERO_ROWS = {"geqrf", "geqp3", "gesdd", "gesvd"}  # LAPACK's QR and SVD

# The axis of a result along which an operand's rows lie, or their fate. None is unknown.
_Destination: TypeAlias = int | Literal["reduced", "displaced"] | None


@dataclass(frozen=True)
class RowUse:
    """How an array depends on the rows of the batch and on the mask.

    Attributes:
        axes: The axes along which the rows lie.
        is_untracked: Whether rows may also lie elsewhere, after an op that is not followed.
        is_displaced: Whether rows were picked or reordered, so that the mask no longer fits them.
        is_zero: Whether the elements that stand for padding are zero.
        mixer: An instruction that combined padding with real rows, other than by adding zeros.
            That is right only if the mask has a part in the result.
        fault: An instruction at which padding changed the result in a way that no mask undoes.
    """

    uses_batch: bool = False
    uses_mask: bool = False
    axes: frozenset[int] = frozenset()
    is_untracked: bool = False
    is_displaced: bool = False
    is_zero: bool = False
    mixer: Instruction | None = None
    fault: Instruction | None = None

    @property
    def has_rows(self) -> bool:
        return bool(self.axes) or self.is_untracked


class RowAnalysis(Analysis[RowUse]):
    """Computes the `RowUse` of each array, for a replica that has `width` rows."""

    STATE = RowUse()
    BATCH = RowUse(uses_batch=True, axes=frozenset({0}), is_zero=True)
    MASK = RowUse(uses_mask=True, axes=frozenset({0}), is_zero=True)

    def __init__(self, width: int) -> None:
        super().__init__()
        self._width = width
        self.reached: set[Instruction] = set()  # the instructions that use the batch or the mask
        self.factors: set[Use] = set()  # the operands by which those scale them

    def join(self, a: RowUse, b: RowUse) -> RowUse:
        return RowUse(
            a.uses_batch or b.uses_batch,
            a.uses_mask or b.uses_mask,
            a.axes | b.axes,
            a.is_untracked or b.is_untracked,
            a.is_displaced or b.is_displaced,
            a.is_zero and b.is_zero,
            a.mixer or b.mixer,
            a.fault or b.fault,
        )

    def control_dependence(self, fact: RowUse, control: RowUse) -> RowUse:
        """A loop may go over the rows, or run until `any` or `all` finds every row done."""
        control = replace(control, is_displaced=False)
        return fact if control == self.STATE else self.join(fact, control)

    def transfer(
        self, instruction: Instruction, result: Shape, operands: Sequence[RowUse]
    ) -> RowUse:
        if all(x == self.STATE for x in operands):
            return self.STATE
        self.reached.add(instruction)
        if instruction.op.name in ("multiply", "divide", "dot"):
            self.factors |= {(instruction, n) for n, x in enumerate(operands) if x == self.STATE}
        use = functools.reduce(self.join, operands)
        if not use.fault and self._is_changed_by_padding(instruction, operands):
            use = replace(use, fault=self.blame(instruction))
        if use.is_displaced and self._assembles_rows(instruction, result, operands):
            return replace(use, axes=frozenset(), is_untracked=True, is_displaced=False)
        if not use.has_rows:
            return use
        destinations = [
            self._destination(instruction, result, number, axis)
            for number, operand in enumerate(operands)
            for axis in operand.axes
        ]
        use = replace(
            use,
            axes=frozenset(axis for axis in destinations if isinstance(axis, int)),
            is_untracked=use.is_untracked or None in destinations or "displaced" in destinations,
            is_displaced=use.is_displaced or "displaced" in destinations,
            is_zero=_keeps_zeros(instruction, operands),
        )
        if "reduced" in destinations or self._reduces_untracked(instruction, result, operands):
            return _after_reduction(instruction, use, self.blame(instruction))
        return use

    def can_hold_rows(self, dims: Iterable[int]) -> bool:
        return any(size % self._width == 0 for size in dims)

    def _is_changed_by_padding(self, instruction: Instruction, operands: Sequence[RowUse]) -> bool:
        """Whether it works on all rows at once, so that padding changes the real rows' results."""
        name, first, shape = instruction.op.name, operands[0], instruction.operands[0].shape
        if not first.has_rows:
            return False
        if name == "fft":
            return self._has_rows_in_last(len(instruction["fft_length"]), first, shape)
        if name == "gather":  # a quantile picks sorted rows by places that count the padding
            is_by_place = not operands[1].uses_mask and not operands[1].uses_batch
            picks_rows = self._width in (shape.dims[n] for n in instruction["start_index_map"])
            return first.is_displaced and first.uses_mask and picks_rows and is_by_place
        if name in ("reduce-window", "convolution"):
            looks_ahead = first.axes & _axes_looking_ahead(instruction)
            return bool(looks_ahead) and not first.is_zero and not first.uses_mask
        lapack = LAPACK_TARGETS.get(instruction.attributes.get("custom_call_target", ""))
        if lapack or name in ("cholesky", "triangular-solve"):
            is_masked = first.uses_mask and first.is_zero and len(first.axes) <= 1
            is_harmless = is_masked and lapack and lapack[0] in _IGNORING_ZERO_ROWS
            return not is_harmless and self._has_rows_in_last(2, first, shape)
        return False

    def _has_rows_in_last(self, count: int, use: RowUse, shape: Shape) -> bool:
        """Whether the rows lie along one of the last `count` axes."""
        outer = max(0, len(shape.dims) - count)
        if use.axes or use.uses_mask or use.is_displaced or self._width == 1:
            return any(axis >= outer for axis in use.axes)
        return self.can_hold_rows(shape.dims[outer:]) and not self.can_hold_rows(shape.dims[:outer])

    def _assembles_rows(
        self, instruction: Instruction, result: Shape, operands: Sequence[RowUse]
    ) -> bool:
        """Whether it may put displaced rows back, as a loop over the rows does."""
        if instruction.op.name == "concatenate":
            return self.can_hold_rows(result.dims[axis] for axis in instruction["dimensions"])
        if instruction.op.name == "gather":
            return operands[1].uses_batch
        return instruction.op.name in _ASSEMBLING and self.can_hold_rows(result.dims)

    def _destination(
        self, instruction: Instruction, result: Shape, operand: int, axis: int
    ) -> _Destination:
        name = instruction.op.name
        if isinstance(instruction.op, Pointwise):
            return axis
        if name == "broadcast":
            return int(instruction["dimensions"][axis])
        if name == "transpose":
            return int(instruction["dimensions"].index(axis))
        if name == "reshape":
            return self._after_reshape(instruction.operands[0].shape.dims, result.dims, axis)
        if name == "reduce":
            if axis not in (reduced := instruction["dimensions"]):
                return axis - sum(other < axis for other in reduced)
            return "displaced" if result.type is PRED else "reduced"
        if name == "all-reduce":
            return "reduced"
        if name in _REORDERING and axis in instruction["dimensions"] and self._width > 1:
            return "displaced"
        if name in _SELECTING and not self.can_hold_rows(result.dims[axis : axis + 1]):
            return "displaced"
        if name == "dot":
            return _after_dot(instruction, operand, axis)
        if name in _KEEPING_AXES and self.can_hold_rows(result.dims[axis : axis + 1]):
            return axis
        return None

    def _after_reshape(self, old: Sequence[int], new: Sequence[int], axis: int) -> int | None:
        before = math.prod(old[:axis])
        starts = [n for n in range(len(new)) if math.prod(new[:n]) == before]
        fitting = [n for n in starts if self.can_hold_rows([new[n]])]
        return fitting[0] if len(fitting) == 1 and self._width > 1 else None

    def _reduces_untracked(
        self, instruction: Instruction, result: Shape, operands: Sequence[RowUse]
    ) -> bool:
        if instruction.op.name == "scatter":  # a histogram, or a sum for each class
            keys = "scatter_dims_to_operand_dims", "input_batching_dims"
            indexed = [axis for key in keys for axis in instruction[key]]
            is_by_row = len(indexed) > 1 and self._width in (result.dims[n] for n in indexed)
            return operands[len(operands) // 2].has_rows and not is_by_row
        is_whole_sum = is_sum(instruction) and not result.dims
        return is_whole_sum and all(x.is_zero for x in operands if x.has_rows)


def _axes_looking_ahead(instruction: Instruction) -> set[int]:
    """The axes along which a window takes in later elements, as a running sum's does not."""
    windows = instruction["window"]
    is_convolution = instruction.op.name == "convolution"
    axes = instruction["dim_labels"].input_spatial if is_convolution else range(len(windows))
    return {axis for axis, window in zip(axes, windows) if window.size - 1 > window.low}


def _after_dot(dot: Instruction, operand: int, axis: int) -> _Destination:
    left, right = dot_axes(dot)
    own = right if operand else left
    if axis in own.batch:
        return own.batch.index(axis)
    if axis in own.free:
        return len(own.batch) + operand * len(left.free) + own.free.index(axis)
    return "reduced"


def _after_reduction(instruction: Instruction, use: RowUse, site: Instruction) -> RowUse:
    if is_sum(instruction) and use.is_zero:
        return replace(use, is_untracked=False, is_zero=False)
    # A scatter or an all-reduce may have given padding elements of its own, to be masked later.
    is_total = is_sum(instruction) and instruction.op.name in ("reduce", "dot")
    fault = use.fault or (site if is_total and not use.uses_mask else None)
    return replace(use, is_zero=False, mixer=use.mixer or site, fault=fault)


def is_sum(instruction: Instruction) -> bool:
    if instruction.op.name in ("reduce", "scatter", "all-reduce"):
        return combining_op(instruction["to_apply"]) is ops.add
    return instruction.op.name == "dot"


def _keeps_zeros(instruction: Instruction, operands: Sequence[RowUse]) -> bool:
    name, first = instruction.op.name, operands[0]
    if name == "dot":
        return any(x.is_zero for x in operands)
    if name in ("multiply", "and"):
        return any(x.is_zero and all(y.axes <= x.axes for y in operands) for x in operands)
    if name == "divide":
        return first.is_zero and not operands[1].has_rows
    if name == "scatter":
        return operands[-1].is_zero and is_sum(instruction)
    if name in _ZERO_IF_FIRST_IS or is_sum(instruction):
        return first.is_zero
    zeros = (x.is_zero or uniform_value(y) == 0 for x, y in zip(operands, instruction.operands))
    if name == "compare":
        return instruction["direction"] in ("NE", "LT", "GT") and all(zeros)
    if name == "select":
        is_false, if_true, if_false = zeros
        return if_false and (is_false or if_true)
    return name in _ZERO_IF_ALL_ARE and all(zeros)
