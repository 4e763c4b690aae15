"""The internal ops that windowed ops expand to: a view of all windows, and a prefix scan."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from compiler.hlo.attributes import TO_APPLY, Attribute, AttrType, WindowDimension
from compiler.hlo.instruction import Computation, Evaluation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import HostValue
from compiler.hlo.window import window_count
from compiler.lir.index import Index, Point, delinearise, linearise
from compiler.lir.loops import strips
from compiler.lir.maths.floats import MAX_PLAIN_TERMS, RUN_TERMS, carry
from compiler.lir.value import Value
from compiler.ops.movement import padded
from compiler.ops.reduction import is_float_sum
from compiler.ops.traits import Access, CustomKernel, KernelBuilder, Movement


class SlidingWindows(Movement):
    """A view that splits each dimension into an unpadded window's position, and the offset."""

    name = "windows"
    attributes = {"window": Attribute(AttrType.WINDOW)}
    internal = True

    def infer(self, operand: Shape, *, window: tuple[WindowDimension, ...]) -> Shape:
        pairs = ((window_count(size, w), w.size) for size, w in zip(operand.dims, window))
        return operand.with_dims(itertools.chain(*pairs))

    def evaluate(self, run: Evaluation, instruction: Instruction, operand: Array) -> HostValue:
        at = np.indices(instruction.shape.dims, sparse=True)
        parts = zip(at[::2], at[1::2], instruction["window"])
        return np.asarray(operand[tuple(i * w.stride + k * w.window_dilation for i, k, w in parts)])

    def source(self, instruction: Instruction, at: Point) -> Point:
        parts = zip(at[::2], at[1::2], instruction["window"])
        return [i * w.stride + offset * w.window_dilation for i, offset, w in parts]

    def access(self, instruction: Instruction, operand: int) -> Access:
        window, dims = instruction["window"], instruction.operands[0].shape.dims
        untouched = itertools.takewhile(lambda w: w.size == w.stride == 1, window)
        overlap = instruction.shape.size > math.prod(dims)
        return Access(math.prod(dims[: len(list(untouched))]), repeats=overlap)


class Cumulative(CustomKernel):
    """An inclusive prefix scan along one axis. The initial value is the reducer's identity."""

    name = "cumulative"
    attributes = {
        "axis": Attribute(AttrType.INT),
        "backwards": Attribute(AttrType.BOOL),
        **TO_APPLY,
    }
    internal = True

    def infer(self, operand: Shape, initial: Shape, **attributes: Any) -> Shape:
        return operand

    def evaluate(
        self, run: Evaluation, instruction: Instruction, operand: Array, total: Array
    ) -> HostValue:
        result = operand.copy()
        rows = np.moveaxis(result, instruction["axis"], 0)
        for n in range(len(rows))[:: -1 if instruction["backwards"] else 1]:
            rows[n] = total = run.apply(instruction["to_apply"], total, rows[n, ...])[0]
        return result

    def fused_operands(self, instruction: Instruction) -> Collection[int]:
        return (0, 1)

    def emit(self, instruction: Instruction, work: KernelBuilder) -> None:
        (x, initial), axis, dims = instruction.operands, instruction["axis"], instruction.shape.dims
        outer, length, inner = math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :])
        function, neutral = instruction["to_apply"], work.read(initial, ())
        result = work.result().reshaped(outer, length, inner)

        def read(row: Index, step: Index, column: Index) -> tuple[Point, Value]:
            at = [row, length - 1 - step if instruction["backwards"] else step, column]
            return at, work.read(x, delinearise(linearise(at, result.dims), dims))

        def combine(left: Value, right: Value) -> Value:
            return work.apply(function, left, right)[0]

        # A long sum of floats is `bases + totals`, of which `totals` covers only the latest run.
        lanes = work.f.target.lanes(x.shape.type) if inner == 1 else 1
        is_long = is_float_sum(function) and length > MAX_PLAIN_TERMS * lanes
        run = RUN_TERMS * lanes if is_long else length
        with work.parallel(outer, length * inner) as row:
            bases, totals = (work.scratch(x.shape.type, inner) for _ in range(2))
            for [column] in work.sweep(inner):
                totals[column] = neutral
                if is_long:
                    bases[column] = neutral
            for first, count in strips(work.f, length, run):
                for step, column in _steps(work, count, inner):
                    at, value = read(row, first + step, column)
                    before, last = totals[column], value
                    if inner == 1:
                        value = _prefixes(work, function, value.splat(step.lanes))
                        last = value.lane(step.lanes - 1)
                    total, totals[column] = combine(before, value), combine(before, last)
                    result[at] = combine(bases[column], total) if is_long else total
                for [column] in work.sweep(inner) if is_long else ():
                    bases[column], totals[column] = carry(bases[column], totals[column])


def _steps(work: KernelBuilder, length: int, columns: int) -> Iterator[Point]:
    """Loops over steps and columns, with vectors along the steps if there is only one column."""
    if columns > 1:
        return work.sweep(length, columns)
    return ((step, Index()) for [step] in work.sweep(length))


def _prefixes(work: KernelBuilder, function: Computation, vector: Value) -> Value:
    """Emits the prefix scan across the lanes of one vector, by doubling.

    Shifting zeros in would become AVX-512's `vexpand`, which on AMD waits for its destination.
    """
    lanes = range(vector.lanes)
    for reach in (1 << n for n in range(lanes[-1].bit_length())):
        [joined] = work.apply(function, vector.shuffle([max(n - reach, 0) for n in lanes]), vector)
        vector = vector.shuffle([n + len(lanes) * (n >= reach) for n in lanes], joined)
    return vector


windows = SlidingWindows()
cumulative = Cumulative()


def windows_over(
    x: Instruction, filler: Instruction, window: Sequence[WindowDimension]
) -> Instruction:
    """Returns a view of every window of `x`, with `filler` for padding and holes."""
    spread = padded(x, filler, [(w.low, w.high, w.base_dilation - 1) for w in window])
    plain = (w._replace(low=0, high=0, base_dilation=1, reversed=False) for w in window)
    return windows(spread, window=tuple(plain))
