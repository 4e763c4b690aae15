"""The record of an opcode: everything that the compiler knows about it, in one place."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from compiler.errors import InvalidArgumentError, UnimplementedError
from compiler.hlo.attributes import REQUIRED, Attribute, Form
from compiler.hlo.instruction import NOTHING, Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.values import HostValue

if TYPE_CHECKING:
    from compiler.evaluator.interpreter import Evaluation


@dataclass(frozen=True)
class Cost:
    """Work, counted as XLA counts it."""

    flop_count: int = 0
    transcendental_count: int = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.flop_count + other.flop_count,
            self.transcendental_count + other.transcendental_count,
        )

    def __mul__(self, times: int) -> Cost:
        return Cost(self.flop_count * times, self.transcendental_count * times)


class Op:
    """An opcode's attributes and rules. Calling the record makes a checked instruction.

    An op reaches machine code either through `expand`, or by deriving from one of the classes in
    `compiler.ops.traits`, which are also the traits that passes ask for.
    """

    name: str
    attributes: Mapping[str, Attribute] = NOTHING
    arity: int | None = None  # None: `infer` checks the number of operands
    takes_tuples = False  # whether operands may be tuples or tokens
    internal = False  # made only by the compiler: not in HLO text, the builder or the manual
    constant_foldable = True  # whether constant operands make the result a constant
    is_idempotent = False  # whether its effect, repeated on the same operands, changes nothing

    def __call__(self, *operands: Instruction, **given: Any) -> Instruction:
        attributes = {**self._defaults, **given} if self.attributes or given else NOTHING
        if attributes.keys() != self.attributes.keys():
            raise self.error(f"takes the attributes {[*self.attributes]}, got {[*given]}")
        if self.arity is not None and len(operands) != self.arity:
            raise self.error(f"takes {self.arity} operand(s), got {len(operands)}")
        shapes = [operand.shape for operand in operands]
        if not self.takes_tuples:
            for number, shape in enumerate(shapes):
                if not shape.is_array:
                    raise self.error(f"operand {number} must be an array, got {shape}")
        return Instruction(self, operands, attributes, self.infer(*shapes, **attributes))

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def error(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(f"{self.name}: {problem}")

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        return {k: a.default for k, a in self.attributes.items() if a.default is not REQUIRED}

    @cached_property
    def computation_attributes(self) -> tuple[str, ...]:
        forms = Form.COMPUTATION, Form.COMPUTATIONS
        return tuple(key for key, attribute in self.attributes.items() if attribute.form in forms)

    def infer(self, *operands: Any, **attributes: Any) -> Shape:
        """The result's shape from the operands' shapes, or an error.

        This is the verifier. Generated code checks nothing, so whatever is accepted here must
        stay within its buffers.
        """
        raise NotImplementedError

    def evaluate(self, run: Evaluation, instruction: Instruction, /, *operands: Any) -> HostValue:
        """The reference result, in NumPy."""
        raise NotImplementedError

    def has_effect(self, instruction: Instruction) -> bool:
        """Whether no pass may drop, merge or reorder it."""
        return False

    def cost(self, instruction: Instruction, cost_of: Callable[[Computation], Cost]) -> Cost:
        return Cost()

    def simplify(self, instruction: Instruction) -> Instruction | None:
        """A cheaper equivalent, if there is one. The operands are simplified already."""
        return None

    def expand(self, instruction: Instruction) -> Instruction | None:
        """The same result from more basic ops, or None where this op has a lowering of its own."""
        return None

    def gradient(
        self, instruction: Instruction, cotangent: Instruction, wanted: Sequence[bool]
    ) -> Sequence[Instruction | None]:
        """The cotangent of each wanted operand, given the result's. None stands for zero."""
        raise UnimplementedError(f"{instruction.label}: {self.name} has no gradient")
