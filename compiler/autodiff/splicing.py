"""Cuts functions out of a graph of instructions, and pastes them into another.

A "function" here is a computation that takes arrays and returns one flat tuple of arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.ops.structure import members, parameter, tuple_


class Upstream(NamedTuple):
    inside: list[Instruction]  # operands before their users
    boundary: list[Instruction]


def upstream(roots: Iterable[Instruction], stop: Callable[[Instruction], bool]) -> Upstream:
    """All that the roots need, as far back as the instructions at which `stop` holds."""
    found = Upstream([], [])
    seen: set[Instruction] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        instruction, ready = stack.pop()
        if ready:
            found.inside.append(instruction)
        elif instruction not in seen:
            seen.add(instruction)
            if stop(instruction):
                found.boundary.append(instruction)
            else:
                stack.append((instruction, True))
                stack.extend((operand, False) for operand in reversed(instruction.operands))
    return found


def substitute(instructions: Iterable[Instruction], new: dict[Instruction, Instruction]) -> None:
    """Adds to `new` what each instruction becomes once its operands are replaced."""
    for instruction in instructions:
        if instruction not in new:
            operands = tuple(new.get(operand, operand) for operand in instruction.operands)
            # Each copy of an effect happens, so two copies cannot be one instruction.
            shared = operands == instruction.operands and not instruction.has_effect
            new[instruction] = instruction if shared else instruction.remade(operands)


def placeholder(shape: Shape) -> Instruction:
    """A value that `extracted` will turn into a parameter."""
    return parameter(number=0, shape=shape)


def extracted(
    name: str,
    inputs: Sequence[Instruction],
    results: Sequence[Instruction],
    in_order: Iterable[Instruction] = (),
) -> Computation:
    """The function from `inputs` to `results`, which also runs the instructions `in_order`."""
    new = {x: parameter(number=number, shape=x.shape) for number, x in enumerate(inputs)}
    for x, declared in new.items():
        declared.source = x.source
    root = tuple_(*results)
    inside = upstream([*in_order, root], new.__contains__).inside
    substitute(inside, new)
    return Computation(name, [new[x] for x in inputs], new[root], (new[x] for x in inside))


class Inlined(NamedTuple):
    root: Instruction
    instructions: list[Instruction]

    @property
    def results(self) -> list[Instruction]:
        return members(self.root)


def inlined(computation: Computation, arguments: Sequence[Instruction]) -> Inlined:
    """A copy of the computation's instructions that reads `arguments` for its parameters."""
    new = dict(zip(computation.parameters, arguments, strict=True))
    body = [x for x in computation.instructions if x not in new]
    substitute(body, new)
    return Inlined(new[computation.root], [new[x] for x in body])
