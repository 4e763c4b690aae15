"""Transfers: infeed and outfeed, and sends and receives on channels.

A value is queued at `send` and awaited at `recv-done`. Two computations that each start a receive,
send, and then finish the receive therefore never wait for each other.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from compiler.errors import InvalidArgumentError
from compiler.hlo.attributes import SHAPE, Attribute, AttrType
from compiler.hlo.instruction import Evaluation, Instruction, Op
from compiler.hlo.shape import Shape
from compiler.hlo.types import S64, U32
from compiler.hlo.values import HostValue, shape_of
from compiler.ops.structure import full, member, scalar, tuple_
from compiler.ops.traits import RuntimeOp
from compiler.runtime.abi import Entry
from compiler.runtime.program import Site

_CHANNEL = {
    "channel_id": Attribute(AttrType.INT),
    "is_host_transfer": Attribute(AttrType.BOOL, False),
}


class Transfer(RuntimeOp):
    """An op that moves one value into or out of the program. Its last operand is a token."""

    takes_tuples = True
    constant_foldable = False
    is_effectful = True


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
    entry = Entry.INFEED
    attributes = {"infeed_config": Attribute(AttrType.STRING, ""), **SHAPE}
    arity = 1

    def infer(self, token: Shape, *, infeed_config: str, shape: Shape) -> Shape:
        if shape.elements[1:] != (Shape.token(),):
            raise self.error(f"the result must be (data, token[]), got {shape}")
        check_transfer(self, shape.elements[0], token)
        return shape.without_layout()

    def evaluate(self, run: Evaluation, instruction: Instruction, token: None) -> HostValue:
        return receive_checked(run, instruction, ("infeed", run.replica))

    def site(self, instruction: Instruction) -> Site:
        data, config = instruction.shape.elements[0], instruction["infeed_config"]
        return replace(super().site(instruction), shape=data, config=config)


class Outfeed(Transfer):
    """Appends a value to this replica's outfeed queue, laid out as `outfeed_shape` says."""

    name = "outfeed"
    entry = Entry.OUTFEED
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

    def evaluate(self, run: Evaluation, instruction: Instruction, *values: HostValue) -> None:
        run.send(("outfeed", run.replica), values[0])

    def site(self, instruction: Instruction) -> Site:
        data = instruction["outfeed_shape"] or instruction.operands[0].shape
        return replace(super().site(instruction), shape=data, config=instruction["outfeed_config"])


infeed = Infeed()
outfeed = Outfeed()


def in_flight(data: Shape) -> Shape:
    """The shape that `send` and `recv` pass to their `-done`."""
    return Shape.tuple_of(data, Shape(U32), Shape.token())


class ChannelOp(Op):
    """The base of the four ops by which HLO text starts and finishes a send or a receive."""

    attributes = _CHANNEL
    arity = 1
    takes_tuples = True
    constant_foldable = False

    def data_of(self, transfer: Shape, channel_id: int) -> Shape:
        if not 0 <= channel_id <= S64.highest:
            raise self.error(f"the channel number must be in [0, 2**63), got {channel_id}")
        if not transfer.elements or transfer != in_flight(transfer.elements[0]):
            raise self.error(f"a transfer is (data, u32[], token[]), got {transfer}")
        return transfer.elements[0]


class Send(ChannelOp):
    """Queues a value on a channel."""

    name = "send"
    arity = 2
    is_effectful = True

    def infer(self, data: Shape, token: Shape, *, channel_id: int, is_host_transfer: bool) -> Shape:
        check_transfer(self, self.data_of(in_flight(data), channel_id), token)
        return in_flight(data)

    def expand(self, instruction: Instruction) -> Instruction | None:
        sent = channel_write(*instruction.operands, **instruction.attributes)
        return tuple_(instruction.operands[0], scalar(U32, 0), sent)


class SendDone(ChannelOp):
    """Finishes a `send`, and gives its token."""

    name = "send-done"

    def infer(self, transfer: Shape, *, channel_id: int, is_host_transfer: bool) -> Shape:
        self.data_of(transfer, channel_id)
        return Shape.token()

    def expand(self, instruction: Instruction) -> Instruction | None:
        return member(instruction.operands[0], 2)


class Recv(ChannelOp):
    """Starts a receive, and declares the shape of its value."""

    name = "recv"
    attributes = {**_CHANNEL, **SHAPE}

    def infer(self, token: Shape, *, channel_id: int, shape: Shape, **_: Any) -> Shape:
        check_transfer(self, self.data_of(shape.without_layout(), channel_id), token)
        return shape.without_layout()

    def expand(self, instruction: Instruction) -> Instruction | None:
        unread = full(instruction.shape.elements[0], 0)
        return tuple_(unread, scalar(U32, 0), instruction.operands[0])


class RecvDone(ChannelOp):
    """Waits for the value of a `recv`, and gives it with a token."""

    name = "recv-done"
    is_effectful = True

    def infer(self, transfer: Shape, *, channel_id: int, is_host_transfer: bool) -> Shape:
        data = self.data_of(transfer, channel_id)
        check_transfer(self, data, Shape.token())
        return Shape.tuple_of(data, Shape.token())

    def expand(self, instruction: Instruction) -> Instruction | None:
        token = member(instruction.operands[0], 2)
        return channel_read(token, shape=instruction.shape, **instruction.attributes)


class ChannelTransfer(Transfer):
    """The base of the runtime calls that a send and a receive expand to."""

    internal = True

    def site(self, instruction: Instruction) -> Site:
        is_send = self.entry is Entry.SEND
        return replace(
            super().site(instruction),
            shape=instruction.operands[0].shape if is_send else instruction.shape.elements[0],
            channel=instruction["channel_id"],
            with_host=instruction["is_host_transfer"],
        )


class ChannelWrite(ChannelTransfer):
    """Sends: from (data, token) to a token."""

    name = "channel-write"
    entry = Entry.SEND
    attributes = _CHANNEL
    arity = 2

    def infer(self, data: Shape, token: Shape, **channel: Any) -> Shape:
        return token

    def evaluate(self, run: Evaluation, instruction: Instruction, *values: HostValue) -> None:
        run.send(("channel", instruction["channel_id"], run.replica), values[0])


class ChannelRead(ChannelTransfer):
    """Receives: from a token to (data, token)."""

    name = "channel-read"
    entry = Entry.RECEIVE
    attributes = Recv.attributes
    arity = 1

    def infer(self, token: Shape, *, shape: Shape, **channel: Any) -> Shape:
        return shape

    def evaluate(self, run: Evaluation, instruction: Instruction, token: None) -> HostValue:
        address = "channel", instruction["channel_id"], run.replica
        return receive_checked(run, instruction, address)


send = Send()
send_done = SendDone()
recv = Recv()
recv_done = RecvDone()
channel_write = ChannelWrite()
channel_read = ChannelRead()
