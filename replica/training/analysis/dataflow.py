"""Forward dataflow analysis of a computation, through its tuples, calls, loops and branches."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.ops.collectives import CollectiveOp, all_to_all
from compiler.ops.control import Call, branches, conditional, while_
from compiler.ops.custom_call import PYTHON_CALLBACKS
from compiler.ops.no_ops import Identity
from compiler.ops.structure import get_tuple_element, tuple_

Fact = TypeVar("Fact", bound=Hashable)
Facts: TypeAlias = Any  # a fact for each array of a value, in nested tuples like its shape's


class Analysis(abc.ABC, Generic[Fact]):
    """Finds a fact about each array. Facts form a lattice of finite height, and are not tuples."""

    def __init__(self) -> None:
        self._results: dict[tuple[Computation, Facts], Facts] = {}

    @abc.abstractmethod
    def transfer(self, instruction: Instruction, result: Shape, operands: Sequence[Fact]) -> Fact:
        """The fact of one array of the result, given those of the arrays that it is made from."""

    @abc.abstractmethod
    def join(self, a: Fact, b: Fact) -> Fact:
        """The fact of an array that may be either."""

    @abc.abstractmethod
    def selected(self, fact: Fact, selector: Fact) -> Fact:
        """The fact of an array, given that of another that has a say in it only at times.

        That is what controls its branch or loop, or the start of a loop that may make no trip.
        """

    def call(self, computation: Computation, *arguments: Facts) -> Facts:
        if (key := (computation, arguments)) not in self._results:
            facts = dict(zip(computation.parameters, arguments, strict=True))
            for instruction in computation.instructions:
                if instruction not in facts:
                    operands = tuple(facts[x] for x in instruction.operands)
                    facts[instruction] = self._step(instruction, operands)
            self._results[key] = facts[computation.root]
        return self._results[key]

    def _step(self, instruction: Instruction, operands: tuple[Facts, ...]) -> Facts:
        op, shape = instruction.op, instruction.shape
        if op is tuple_:
            return operands
        if op is get_tuple_element:
            return operands[0][instruction["index"]]
        if isinstance(op, Identity):
            return operands[0]
        if isinstance(op, Call):
            return self.call(next(instruction.called), *operands)
        if op is while_:
            return self._loop(instruction, operands[0])
        if op is conditional:
            results = map(self.call, branches(instruction), operands[1:])
            either = functools.reduce(functools.partial(_mapped, self.join), results)
            return _mapped(lambda fact: self.selected(fact, operands[0]), either)
        if isinstance(op, CollectiveOp) and op is not all_to_all and shape.is_tuple:
            pairs = zip(shape.elements, operands)
            return tuple(self.transfer(instruction, result, [x]) for result, x in pairs)
        arrays = list(_flattened(operands))
        return _by_array(shape, lambda result: self.transfer(instruction, result, arrays))

    def _loop(self, loop: Instruction, state: Facts) -> Facts:
        while True:
            after = self.call(loop["body"], state)
            if (either := _mapped(self.join, state, after)) == state:
                break
            state = either
        goes_on = self.call(loop["condition"], state)
        return _mapped(lambda a, b: self.selected(self.selected(a, b), goes_on), after, state)


def is_callback(instruction: Instruction) -> bool:
    return instruction.attributes.get("custom_call_target") in PYTHON_CALLBACKS


def _mapped(function: Callable[..., Any], *values: Facts) -> Facts:
    if isinstance(values[0], tuple):
        return tuple(_mapped(function, *members) for members in zip(*values, strict=True))
    return function(*values)


def _flattened(facts: Facts) -> Iterator[Any]:
    if isinstance(facts, tuple):
        for member in facts:
            yield from _flattened(member)
    else:
        yield facts


def _by_array(shape: Shape, fact_of: Callable[[Shape], Any]) -> Facts:
    if shape.is_tuple:
        return tuple(_by_array(element, fact_of) for element in shape.elements)
    return fact_of(shape)
