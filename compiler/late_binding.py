"""What the IR needs from the layers above it: op records by name, and HLO text.

`x + y` on an `Instruction` needs the record of add, and `Computation.as_hlo_text` the printer.
`compiler.hlo.instruction` imports this module when those are first used.
"""

from collections.abc import Sequence

from compiler.hlo.instruction import Computation, Instruction, Op, Operand
from compiler.ops.catalogue import OPS
from compiler.ops.structure import number_beside


def find_record(opcode: str) -> Op:
    return OPS[opcode]


def apply_operator(opcode: str, operands: Sequence[Operand]) -> Instruction:
    """Applies an elementwise op. A Python number takes the shape of the instruction beside it."""
    like = next(x for x in operands if isinstance(x, Instruction))
    arrays = (x if isinstance(x, Instruction) else number_beside(like, x) for x in operands)
    return OPS[opcode](*arrays)


def to_text(computation: Computation) -> str:
    from compiler.text.printer import print_module  # a program that only runs never loads it

    return print_module(computation)


def from_text(text: str) -> Computation:
    from compiler.text.parser import parse_printed

    return parse_printed(text)
