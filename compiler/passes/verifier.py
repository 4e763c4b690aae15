"""The HLO verifier, which checks what a pass has made.

Passes copy instructions without running their shape rules again, and generated code checks
nothing, so a faulty pass would otherwise show only as a wrong result or a crash.
"""

from compiler.errors import ReplicaError
from compiler.hlo.instruction import Computation, Instruction
from compiler.ops.structure import parameter


def verify(computation: Computation, original: Computation, pass_name: str) -> None:
    """Raises an AssertionError that names the pass, if what it made of `original` is malformed."""
    blame = f"the pass {pass_name} has a fault"
    if _buffer_sizes(computation) != _buffer_sizes(original):
        before, after = original.program_shape, computation.program_shape
        raise AssertionError(f"{blame}: it turned {before} into {after}")
    for each in computation.walk():
        for instruction in each.instructions:
            if problem := _find_problem(instruction, each):
                raise AssertionError(f"{blame}: {instruction.label} in {each.name} {problem}")


def _buffer_sizes(computation: Computation) -> list[object]:
    """What no pass may change about the arguments and results. Layouts permute dimensions."""
    shapes = (*computation.program_shape.parameters, computation.root.shape)
    return [[(leaf.type, sorted(leaf.dims)) for leaf in shape.leaves()] for shape in shapes]


def _find_problem(x: Instruction, computation: Computation) -> str | None:
    if x.op is parameter and computation.parameters[x["number"] : x["number"] + 1] != (x,):
        return "is not the computation's parameter of that number"
    try:
        shape = x.op(*x.operands, **x.attributes).shape
    except ReplicaError as error:
        return f"breaks its shape rule: {error}"
    return None if shape == x.shape else f"is declared {x.shape}, but its operands give {shape}"
