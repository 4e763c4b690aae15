"""Infeed and outfeed: a replica's queues from and to the host."""

from __future__ import annotations

from collections.abc import Hashable

from compiler.errors import InvalidArgumentError
from compiler.hlo.attributes import Attribute, AttrType
from compiler.hlo.instruction import Evaluation, Instruction, Op
from compiler.hlo.shape import Shape
from compiler.hlo.values import HostValue, shape_of
from compiler.ops.traits import RuntimeOp
from compiler.runtime.abi import Entry
from compiler.runtime.program import Site


class Transfer(RuntimeOp):
    """An op that moves one value into or out of the program. Its last operand is a token."""

    takes_tuples = True
    constant_foldable = False

    def has_effect(self, instruction: Instruction) -> bool:
        return True


def check_transfer(op: Op, data: Shape, token: Shape) -> None:
    if not token.is_token:
        raise op.error(f"the last operand must be a token, got {token}")
    if _holds_token(data):
        raise op.error(f"only arrays and tuples of them can be transferred, got {data}")


def _holds_token(shape: Shape) -> bool:
    return shape.is_token or any(map(_holds_token, shape.elements))


def receive_checked(run: Evaluation, instruction: Instruction, address: Hashable) -> HostValue:
    """Takes a value from an evaluator's queue, checks its shape, and adds a token."""
    value, expected = run.receive(address, instruction), instruction.shape.elements[0]
    if shape_of(value) != expected:
        raise InvalidArgumentError(
            f"replica {run.replica} at {instruction.label} expected {expected}, "
            f"got {shape_of(value)}"
        )
    return value, None


class Infeed(Transfer):
    """Takes the next value of this replica's infeed queue, and gives it with a token."""

    name = "infeed"
    attributes = {
        "infeed_config": Attribute(AttrType.STRING, ""),
        "shape": Attribute(AttrType.RESULT_SHAPE),
    }
    arity = 1

    def infer(self, token: Shape, *, infeed_config: str, shape: Shape) -> Shape:
        if shape.elements[1:] != (Shape.token(),):
            raise self.error(f"the result must be (data, token[]), got {shape}")
        check_transfer(self, shape.elements[0], token)
        return shape.without_layout()

    def evaluate(self, run: Evaluation, instruction: Instruction, token: None) -> HostValue:
        return receive_checked(run, instruction, ("infeed", run.replica))

    def site(self, instruction: Instruction) -> Site:
        data = instruction.shape.elements[0]
        return Site(
            Entry.INFEED,
            instruction.label,
            results=tuple(data.leaves()),
            shape=data,
            config=instruction["infeed_config"],
        )


class Outfeed(Transfer):
    """Appends a value to this replica's outfeed queue, laid out as `outfeed_shape` says."""

    name = "outfeed"
    attributes = {
        "outfeed_shape": Attribute(AttrType.SHAPE, None),
        "outfeed_config": Attribute(AttrType.STRING, ""),
    }
    arity = 2

    def infer(
        self, data: Shape, token: Shape, *, outfeed_shape: Shape | None, outfeed_config: str
    ) -> Shape:
        check_transfer(self, data, token)
        if outfeed_shape is not None and outfeed_shape.without_layout() != data:
            raise self.error(f"the shape {outfeed_shape} does not fit the operand {data}")
        return token

    def evaluate(
        self, run: Evaluation, instruction: Instruction, data: HostValue, token: None
    ) -> None:
        run.send(("outfeed", run.replica), data)

    def site(self, instruction: Instruction) -> Site:
        data = instruction.operands[0].shape
        return Site(
            Entry.OUTFEED,
            instruction.label,
            operands=tuple(data.leaves()),
            shape=instruction["outfeed_shape"] or data,
            config=instruction["outfeed_config"],
        )


infeed = Infeed()
outfeed = Outfeed()
