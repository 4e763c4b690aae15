"""Loops and branches that remember the functions they were made of, and so have gradients.

They are ordinary `while` and `conditional` instructions to the rest of the compiler.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import S32
from compiler.ops.control import conditional, while_
from compiler.ops.dynamic_slice import dynamic_slice, dynamic_update_slice
from compiler.ops.elementwise import compared
from compiler.ops.structure import (
    computation_of,
    full,
    members,
    parameter,
    reshaped,
    scalar,
    tuple_,
)
from compiler.transforms.subgraphs import inline_function

Item = TypeVar("Item")


class Parts(NamedTuple, Generic[Item]):
    """Something for each operand of a scan, or for each parameter of its step."""

    carries: list[Item]
    slices: list[Item]
    fixed: list[Item]


@dataclass(frozen=True)
class Scan:
    """A loop of known length over the rows of some arrays.

    `step` maps (*carries, *slices, *fixed) to (*carries, *outputs). The loop's state, which is
    also its result, is (*carries, *sliced arrays, *fixed, *stacked outputs, counter).
    """

    step: Computation
    carries: int
    slices: int
    length: int
    reverse: bool = False

    def __call__(self, operands: Sequence[Instruction]) -> Instruction:
        outputs = self.step.root.shape.elements[self.carries :]
        stacks = [full(shape.with_dims((self.length, *shape.dims)), 0) for shape in outputs]
        start = tuple_(*operands, *stacks, scalar(S32, 0))
        condition = computation_of(
            f"{self.step.name}_remains",
            lambda state: compared(members(state)[-1], self.length, "LT"),
            start.shape,
        )
        return while_(start, condition=condition, body=ScanBody(self, start.shape))

    def parts(self, items: Sequence[Item]) -> Parts[Item]:
        """Divides the operands, or the state, by role."""
        middle, end = self.carries + self.slices, len(self.step.parameters)
        return Parts(
            [*items[: self.carries]], [*items[self.carries : middle]], [*items[middle:end]]
        )

    def results(self, state: Sequence[Item]) -> list[Item]:
        """The members of the state that stand for the step's results."""
        return [*state[: self.carries], *state[len(self.step.parameters) : -1]]


class ScanBody(Computation):
    def __init__(self, scan: Scan, shape: Shape) -> None:
        self.scan = scan
        state = parameter(number=0, shape=shape)
        values = members(state)
        carries, sliced, fixed = scan.parts(values)
        stacks, counter = scan.results(values)[scan.carries :], values[-1]
        row = scan.length - 1 - counter if scan.reverse else counter
        step = inline_function(scan.step, [*carries, *(_row_of(x, row) for x in sliced), *fixed])
        carries, outputs = step.results[: scan.carries], step.results[scan.carries :]
        stacks = [_with_row(stack, row, output) for stack, output in zip(stacks, outputs)]
        root = tuple_(*carries, *sliced, *fixed, *stacks, counter + 1)
        super().__init__(f"{scan.step.name}_body", [state], root, step.instructions)


def _row_of(x: Instruction, row: Instruction) -> Instruction:
    rest = x.shape.dims[1:]
    starts = row, *[scalar(S32, 0)] * len(rest)
    return reshaped(dynamic_slice(x, *starts, dynamic_slice_sizes=(1, *rest)), rest)


def _with_row(x: Instruction, row: Instruction, value: Instruction) -> Instruction:
    starts = row, *[scalar(S32, 0)] * value.shape.rank
    return dynamic_update_slice(x, reshaped(value, (1, *value.shape.dims)), *starts)


class Tupled(Computation):
    """A function that takes its arguments as one tuple, as a branch must."""

    def __init__(self, function: Computation) -> None:
        self.function = function
        arguments = parameter(number=0, shape=Shape.tuple_of(*function.program_shape.parameters))
        body = inline_function(function, members(arguments))
        super().__init__(function.name, [arguments], body.root, body.instructions)


def branched(
    predicate: Instruction, functions: Sequence[Computation], arguments: Sequence[Instruction]
) -> Instruction:
    """The first of two functions on the arguments if the predicate holds, or else the second."""
    if_true, if_false = map(Tupled, functions)
    operand = tuple_(*arguments)
    return conditional(
        predicate, operand, operand, true_computation=if_true, false_computation=if_false
    )
