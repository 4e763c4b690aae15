"""The `-start` and `-done` pairs of scheduled HLO. All the work happens at the start."""

from __future__ import annotations

from typing import Any

from compiler.hlo.attributes import SHAPE, Attribute, AttrType
from compiler.hlo.instruction import Computation, Instruction, Op
from compiler.hlo.shape import Shape
from compiler.ops.checks import check_signature, listed
from compiler.ops.communication import collectives
from compiler.ops.communication.collectives import all_reduce
from compiler.ops.control import call
from compiler.ops.no_ops import Identity
from compiler.ops.structure import full, member, tuple_, unpack_results


class Start(Op):
    """The base of `-start` ops, which give (operands, result, context scalars that are unused)."""

    def check_state(self, operands: tuple[Shape, ...], shape: Shape) -> Shape:
        """Verifies the declared operands against the real ones, and returns the declared result."""
        parts = shape.without_layout().elements
        spellings = [Shape.tuple_of(*operands), *(operands if len(operands) == 1 else ())]
        if len(parts) < 2 or parts[0] not in spellings or not all(p.is_array for p in parts[2:]):
            raise self.error(
                f"the shape must be (operands, result, ...) for {listed(operands)}, got {shape}"
            )
        return parts[1]

    def in_flight(self, instruction: Instruction, result: Instruction) -> Instruction:
        (held, _, *context), operands = instruction.shape.elements, instruction.operands
        is_bare = len(operands) == 1 and held == operands[0].shape
        given = operands[0] if is_bare else tuple_(*operands)
        return tuple_(given, result, *(full(c, 0) for c in context))


class CollectiveStart(Start):
    """Starts the collective of the same name."""

    constant_foldable = False
    is_effectful = True

    def __init__(self, collective: collectives.CollectiveOp) -> None:
        self.name = f"{collective.name}-start"
        self.attributes = {**collective.attributes, **SHAPE}
        self.collective = collective

    def _own_attributes(self, shape: Shape, **attributes: Any) -> dict[str, Any]:
        declares_result = "shape" in self.collective.attributes
        return {**attributes, "shape": shape.elements[1]} if declares_result else attributes

    def infer(self, *operands: Shape, shape: Shape, **attributes: Any) -> Shape:
        declared = self.check_state(operands, shape)
        result = self.collective.infer(*operands, **self._own_attributes(shape, **attributes))
        if declared not in (result, Shape.tuple_of(result)):
            raise self.error(f"the result is {result}, but {shape} declares {declared}")
        return shape.without_layout()

    def expand(self, instruction: Instruction) -> Instruction:
        attributes = self._own_attributes(**instruction.attributes)
        result = self.collective(*instruction.operands, **attributes)
        if result.shape != instruction.shape.elements[1]:
            result = tuple_(*unpack_results(result))
        return self.in_flight(instruction, result)


class AllReduceStart(CollectiveStart):
    """Starts an all-reduce. Unlike the other starts, it gives only the result."""

    def infer(self, *operands: Shape, shape: Shape, **attributes: Any) -> Shape:
        return all_reduce.infer(*operands, **attributes)

    def expand(self, instruction: Instruction) -> Instruction:
        attributes = {key: instruction[key] for key in all_reduce.attributes}
        return all_reduce(*instruction.operands, **attributes)


class AsyncStart(Start):
    """Starts a call."""

    name = "async-start"
    attributes = {"calls": Attribute(AttrType.COMPUTATION), **SHAPE}
    takes_tuples = True

    def infer(self, *operands: Shape, calls: Computation, shape: Shape) -> Shape:
        check_signature(self, "computation", calls, operands, self.check_state(operands, shape))
        return shape.without_layout()

    def expand(self, instruction: Instruction) -> Instruction:
        result = call(*instruction.operands, to_apply=instruction["calls"])
        return self.in_flight(instruction, result)


class AsyncUpdate(Identity):
    """Passes on the state of an `async-start`."""

    name = "async-update"


class CopyStart(Op):
    """Starts a copy, and gives (result, operand, context)."""

    name = "copy-start"
    arity = 1
    takes_tuples = True

    def infer(self, operand: Shape) -> Shape:
        return Shape.tuple_of(operand, operand, Shape("u32"))

    def expand(self, instruction: Instruction) -> Instruction:
        [x] = instruction.operands
        return tuple_(x, x, full(instruction.shape.elements[2], 0))


class Done(Op):
    """Gives the result of the `-start` of the same name."""

    arity = 1
    takes_tuples = True

    def __init__(self, name: str) -> None:
        self.name = f"{name}-done"

    def infer(self, in_flight: Shape) -> Shape:
        if len(in_flight.elements) < 2:
            raise self.error(f"expected the (operands, result, ...) of a start, got {in_flight}")
        return in_flight.elements[1]

    def expand(self, instruction: Instruction) -> Instruction:
        return member(instruction.operands[0], 1)


class AllReduceDone(Identity):
    """Gives the result of an `all-reduce-start`."""

    name = "all-reduce-done"


def _start_and_done(collective: collectives.CollectiveOp) -> tuple[Op, Op]:
    return CollectiveStart(collective), Done(collective.name)


all_reduce_start, all_reduce_done = AllReduceStart(all_reduce), AllReduceDone()
all_gather_start, all_gather_done = _start_and_done(collectives.all_gather)
all_to_all_start, all_to_all_done = _start_and_done(collectives.all_to_all)
reduce_scatter_start, reduce_scatter_done = _start_and_done(collectives.reduce_scatter)
permute_start, permute_done = _start_and_done(collectives.collective_permute)
broadcast_start, broadcast_done = _start_and_done(collectives.collective_broadcast)
async_start, async_update, async_done = AsyncStart(), AsyncUpdate(), Done("async")
copy_start, copy_done = CopyStart(), Done("copy")
