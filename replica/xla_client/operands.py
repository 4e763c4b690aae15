"""The 2018 builder's one leniency about types: floats of different widths may meet."""

from __future__ import annotations

from compiler.errors import InvalidArgumentError
from compiler.hlo import shape as hlo
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import F32, ElementType
from compiler.ops.elementwise import converted


def shape_of(operand: Instruction) -> hlo.Shape:
    if not isinstance(operand, Instruction):
        raise InvalidArgumentError(f"expected the handle of an operation, got {operand!r}")
    return operand.shape


def at_width(operand: Instruction, type: ElementType) -> Instruction:
    return (
        converted(operand, type) if shape_of(operand).type.is_float and type.is_float else operand
    )


def widest(*operands: Instruction) -> list[Instruction]:
    """XLA lets the widths of floats differ, and computes in the widest."""
    types = {shape_of(operand).type for operand in operands}
    if len(types) < 2 or not all(type.is_float for type in types):
        return list(operands)
    return [at_width(x, max(F32, *types, key=lambda type: type.bytes)) for x in operands]
