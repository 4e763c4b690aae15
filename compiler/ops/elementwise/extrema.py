"""Maximum, minimum and clamp."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from compiler.hlo.instruction import Computation, Cost, Evaluation, Gradients, Instruction, Mask, Op
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array, ElementType, Kind
from compiler.lir.maths import complexes, floats
from compiler.lir.value import Value
from compiler.ops.elementwise.comparison import compared, selected
from compiler.ops.elementwise.family import Elementwise, only_wanted
from compiler.ops.structure import broadcast_to, summed, uniform_value


def _extremum(
    name: str, pick: np.ufunc, direction: str, lowerings: Mapping[Kind, Callable[..., Value]]
) -> Elementwise:
    largest = direction == "GT"

    def reference(x: Array, y: Array) -> Any:
        if x.dtype.kind == "c":
            wins = np.greater if largest else np.less
            first = np.where(x.real == y.real, wins(x.imag, y.imag), wins(x.real, y.real))
            return np.where(first, x, y)
        if x.dtype.kind == "f":  # NumPy leaves the order of -0 and +0 open
            return np.where(x == y, np.where(np.signbit(x) == largest, y, x), pick(x, y))
        return pick(x, y)

    def neutral(type: ElementType) -> Any:
        bound = type.real.lowest if largest else type.real.highest
        return complex(bound, bound) if type.is_complex else bound

    def shortcut(x: Instruction, y: Instruction) -> Instruction | None:
        if x.shape.type.is_complex:
            return None
        if x is y or uniform_value(y) == neutral(x.shape.type):
            return x
        return y if uniform_value(x) == neutral(x.shape.type) else None

    def pullback(
        g: Instruction, _: Instruction, x: Instruction, y: Instruction
    ) -> tuple[Instruction, Instruction]:
        tie = selected(compared(x, y, "EQ"), g * 0.5, 0)
        return selected(compared(x, y, direction), g, tie), selected(
            compared(y, x, direction), g, tie
        )

    return Elementwise(
        name,
        2,
        reference,
        lowerings,
        pullback=pullback,
        shortcut=shortcut,
        neutral=neutral,
        weight=2,
        exact=True,
    )


maximum = _extremum(
    "maximum",
    np.maximum,
    "GT",
    {
        Kind.PRED: operator.or_,
        Kind.INTEGER: Value.max,
        Kind.FLOAT: floats.maximum,
        Kind.COMPLEX: complexes.maximum,
    },
)
minimum = _extremum(
    "minimum",
    np.minimum,
    "LT",
    {
        Kind.PRED: operator.and_,
        Kind.INTEGER: Value.min,
        Kind.FLOAT: floats.minimum,
        Kind.COMPLEX: complexes.minimum,
    },
)


class Clamp(Op):
    """`minimum(maximum(low, x), high)`, where either bound may be a scalar."""

    name = "clamp"
    arity = 3

    def infer(self, low: Shape, operand: Shape, high: Shape) -> Shape:
        for bound in low, high:
            if bound.type is not operand.type or bound.dims not in ((), operand.dims):
                raise self.error(f"a bound must be {operand.type}[] or {operand}, got {bound}")
        return operand

    def evaluate(self, run: Evaluation, instruction: Instruction, *operands: Array) -> Array:
        low, x, high = operands
        return minimum.evaluate(run, instruction, maximum.evaluate(run, instruction, low, x), high)

    def cost(self, instruction: Instruction, cost_of: Callable[[Computation], Cost]) -> Cost:
        return Cost(flop_count=instruction.shape.size)

    def expand(self, instruction: Instruction) -> Instruction:
        low, x, high = _broadcast_operands(instruction)
        return minimum(maximum(low, x), high)

    def gradient(self, instruction: Instruction, cotangent: Instruction, wanted: Mask) -> Gradients:
        low, x, high = _broadcast_operands(instruction)
        decides = (
            compared(x, low, "LT") & compared(low, high, "LT"),
            compared(low, x, "LT") & compared(x, high, "LT"),
            compared(high, maximum(low, x), "LT"),
        )
        gradients = [
            summed(selected(where, cotangent, 0), range(x.shape.rank - operand.shape.rank))
            for where, operand in zip(decides, instruction.operands)
        ]
        return only_wanted(gradients, wanted)


def _broadcast_operands(instruction: Instruction) -> list[Instruction]:
    dims = instruction.shape.dims
    return [broadcast_to(x, dims, range(x.shape.rank)) for x in instruction.operands]


clamp = Clamp()
