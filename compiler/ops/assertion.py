"""The op that ends a run with an error unless a predicate holds."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import PRED
from compiler.hlo.values import HostValue
from compiler.ops.checks import listed
from compiler.ops.host_call import HostCall
from compiler.ops.structure import tuple_, uniform_value

if TYPE_CHECKING:
    from compiler.evaluator.interpreter import Evaluation


class Assertion(HostCall):
    """A host call that is made only if its first operand is false, to raise an error.

    The other operands are scalars for the error's message. While the predicate holds it costs one
    branch, and since nothing reads its result, the code around it fuses as if it were not there.
    """

    name = "assert"
    is_idempotent = True

    def infer(self, *operands: Shape, **attributes: Any) -> Shape:
        if operands[:1] != (Shape(PRED),) or not all(x.is_array and not x.rank for x in operands):
            raise self.error(f"takes a pred[] and then any scalars, got {listed(operands)}")
        return Shape.tuple_of()

    def evaluate(self, run: Evaluation, instruction: Instruction, *operands: Any) -> HostValue:
        return () if operands[0] else super().evaluate(run, instruction, *operands)

    def has_effect(self, instruction: Instruction) -> bool:
        return True

    def simplify(self, instruction: Instruction) -> Instruction | None:
        return tuple_() if uniform_value(instruction.operands[0]) else None


assertion = Assertion()
