"""Extracts functions from a graph of instructions, inlines them, and makes branches of them.

A "function" here is a computation that takes arrays and returns one flat tuple of arrays.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from compiler.hlo.instruction import Computation, Instruction, post_order
from compiler.hlo.rewrite import inline, substitute
from compiler.hlo.shape import Shape
from compiler.hlo.types import PRED
from compiler.ops.control import conditional
from compiler.ops.structure import get_tuple_element, members, parameter, tuple_


def placeholder(shape: Shape) -> Instruction:
    """Makes a value that `extract_function` will turn into a parameter."""
    return parameter(number=0, shape=shape)


def extract_function(
    name: str,
    inputs: Sequence[Instruction],
    results: Sequence[Instruction],
    in_order: Iterable[Instruction] = (),
) -> Computation:
    """Builds the function from `inputs` to `results`. It also runs the instructions `in_order`."""
    new = {x: parameter(number=number, shape=x.shape) for number, x in enumerate(inputs)}
    for x, declared in new.items():
        declared.source = x.source
    root = tuple_(*results)
    inside = post_order([*in_order, root], new)
    substitute(inside, new, repeats_effects=True)
    return Computation(name, [new[x] for x in inputs], new[root], (new[x] for x in inside))


class InlinedBody(NamedTuple):
    root: Instruction
    instructions: list[Instruction]

    @property
    def results(self) -> list[Instruction]:
        return members(self.root)


def inline_function(computation: Computation, arguments: Sequence[Instruction]) -> InlinedBody:
    """Copies a function's instructions, with `arguments` in place of its parameters."""
    return InlinedBody(*inline(computation, arguments))


def tupled(function: Computation) -> Computation:
    """Returns the same function, taking its arguments as one tuple, as a branch must."""
    arguments = parameter(number=0, shape=Shape.tuple_of(*function.program_shape.parameters))
    return Computation(function.name, [arguments], *inline(function, members(arguments)))


def untupled(branch: Computation) -> Computation:
    """The inverse of `tupled`, for any computation from a flat tuple to a flat tuple."""
    [whole] = branch.parameters
    parameters = [parameter(number=n, shape=x) for n, x in enumerate(whole.shape.elements)]
    new = {x: parameters[x["index"]] for x in branch.users[whole] if x.op is get_tuple_element}
    new[whole] = tuple_(*parameters)
    body = [x for x in branch.instructions if x not in new]
    substitute(body, new)
    root = new[branch.root]
    flat = root if root.op is tuple_ else tuple_(*members(root))
    return Computation(branch.name, parameters, flat, (new[x] for x in body))


def if_else(
    predicate: Instruction, functions: Sequence[Computation], arguments: Sequence[Instruction]
) -> Instruction:
    """Calls the first of two functions on the arguments if the predicate holds, else the second."""
    if_true, if_false = map(tupled, functions)
    operand = tuple_(*arguments)
    return conditional(
        predicate, operand, operand, true_computation=if_true, false_computation=if_false
    )


def is_if_else(x: Instruction) -> bool:
    """Whether an instruction has the form that `if_else` gives it."""
    if x.op is not conditional or x.operands[0].shape.type is not PRED:
        return False
    _, first, second = x.operands
    is_flat = all(part.is_array for part in (*first.shape.elements, *x.shape.elements))
    return first is second and first.op is tuple_ and x.shape.is_tuple and is_flat
