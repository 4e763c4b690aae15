"""Gives a computation the plainest signature: arrays in, and a flat tuple of arrays out."""

from collections.abc import Iterator

from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.ops.control import call
from compiler.ops.structure import after_all, members, tuple_


def flattened(computation: Computation) -> Computation:
    """The same function over the leaves of its parameters and result. Tokens stay inside."""
    result = computation.root.shape
    given = [p.shape for p in computation.parameters]
    if result.is_tuple and all(shape.is_array for shape in (*given, *result.elements)):
        return computation
    parameters: list[Instruction] = []

    def argument(shape: Shape, like: Instruction) -> Instruction:
        if not shape.is_array:
            parts = [argument(element, like) for element in shape.elements]
            return tuple_(*parts) if shape.is_tuple else after_all()
        parameters.append(like.clone([], number=len(parameters), shape=shape))
        return parameters[-1]

    called = call(*(argument(p.shape, p) for p in computation.parameters), to_apply=computation)
    return Computation(computation.name, parameters, tuple_(*_leaves(called)), [called])


def _leaves(value: Instruction) -> Iterator[Instruction]:
    if value.shape.is_array:
        yield value
    for part in members(value):
        yield from _leaves(part)
