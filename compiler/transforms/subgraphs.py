"""Cuts functions out of a graph of instructions, and pastes them into another.

A "function" here is a computation that takes arrays and returns one flat tuple of arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from compiler.hlo.instruction import Computation, Instruction, post_order
from compiler.hlo.rewrite import substitute
from compiler.hlo.shape import Shape
from compiler.ops.structure import members, parameter, tuple_


class Upstream(NamedTuple):
    inside: list[Instruction]  # operands before their users
    boundary: list[Instruction]


@dataclass(frozen=True)
class _Where:
    """The instructions of which something holds."""

    holds: Callable[[Instruction], bool]

    def __contains__(self, instruction: Any) -> bool:
        return self.holds(instruction)


def upstream(roots: Sequence[Instruction], stop: Callable[[Instruction], bool]) -> Upstream:
    """All that the roots need, as far back as the instructions at which `stop` holds."""
    inside = post_order(roots, _Where(stop))
    met = dict.fromkeys([*(operand for x in inside for operand in x.operands), *roots])
    return Upstream(inside, list(filter(stop, met)))


def placeholder(shape: Shape) -> Instruction:
    """A value that `extract_function` will turn into a parameter."""
    return parameter(number=0, shape=shape)


def extract_function(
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
    inside = post_order([*in_order, root], new)
    substitute(inside, new, repeats_effects=True)
    return Computation(name, [new[x] for x in inputs], new[root], (new[x] for x in inside))


class Inlined(NamedTuple):
    root: Instruction
    instructions: list[Instruction]

    @property
    def results(self) -> list[Instruction]:
        return members(self.root)


def inline_function(computation: Computation, arguments: Sequence[Instruction]) -> Inlined:
    """A copy of the computation's instructions that reads `arguments` for its parameters."""
    new = dict(zip(computation.parameters, arguments, strict=True))
    body = [x for x in computation.instructions if x not in new]
    substitute(body, new, repeats_effects=True)
    return Inlined(new[computation.root], [new[x] for x in body])
