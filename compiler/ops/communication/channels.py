"""The ops that pass values between computations, or between a computation and the host.

A value is queued at `send` and awaited at `recv-done`. Two computations that each start a receive,
send, and then finish the receive therefore never wait for each other.
"""

from __future__ import annotations

from typing import Any

from compiler.hlo.attributes import Attribute, AttrType
from compiler.hlo.instruction import Evaluation, Instruction, Op
from compiler.hlo.shape import Shape
from compiler.hlo.types import S64, U32
from compiler.hlo.values import HostValue
from compiler.ops.communication.feeds import Transfer, check_transfer, receive_checked
from compiler.ops.structure import full, member, scalar, tuple_
from compiler.runtime.abi import Entry
from compiler.runtime.program import Site

_CHANNEL = {
    "channel_id": Attribute(AttrType.INT),
    "is_host_transfer": Attribute(AttrType.BOOL, False),
}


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

    def infer(self, data: Shape, token: Shape, *, channel_id: int, is_host_transfer: bool) -> Shape:
        check_transfer(self, self.data_of(in_flight(data), channel_id), token)
        return in_flight(data)

    def has_effect(self, instruction: Instruction) -> bool:
        return True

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
    attributes = {**_CHANNEL, "shape": Attribute(AttrType.RESULT_SHAPE)}

    def infer(
        self, token: Shape, *, channel_id: int, is_host_transfer: bool, shape: Shape
    ) -> Shape:
        check_transfer(self, self.data_of(shape.without_layout(), channel_id), token)
        return shape.without_layout()

    def expand(self, instruction: Instruction) -> Instruction | None:
        unread = full(instruction.shape.elements[0], 0)
        return tuple_(unread, scalar(U32, 0), instruction.operands[0])


class RecvDone(ChannelOp):
    """Waits for the value of a `recv`, and gives it with a token."""

    name = "recv-done"

    def infer(self, transfer: Shape, *, channel_id: int, is_host_transfer: bool) -> Shape:
        data = self.data_of(transfer, channel_id)
        check_transfer(self, data, Shape.token())
        return Shape.tuple_of(data, Shape.token())

    def has_effect(self, instruction: Instruction) -> bool:
        return True

    def expand(self, instruction: Instruction) -> Instruction | None:
        token = member(instruction.operands[0], 2)
        return channel_read(token, shape=instruction.shape, **instruction.attributes)


class ChannelWrite(Transfer):
    """The runtime call that a send expands to: from (data, token) to a token."""

    name = "channel-write"
    attributes = _CHANNEL
    arity = 2
    internal = True

    def infer(self, data: Shape, token: Shape, **channel: Any) -> Shape:
        return token

    def evaluate(
        self, run: Evaluation, instruction: Instruction, data: HostValue, token: None
    ) -> None:
        run.send(("channel", instruction["channel_id"], run.replica), data)

    def site(self, instruction: Instruction) -> Site:
        return _site(Entry.SEND, instruction, instruction.operands[0].shape)


class ChannelRead(Transfer):
    """The runtime call that a receive expands to: from a token to (data, token)."""

    name = "channel-read"
    attributes = Recv.attributes
    arity = 1
    internal = True

    def infer(self, token: Shape, *, shape: Shape, **channel: Any) -> Shape:
        return shape

    def evaluate(self, run: Evaluation, instruction: Instruction, token: None) -> HostValue:
        return receive_checked(
            run, instruction, ("channel", instruction["channel_id"], run.replica)
        )

    def site(self, instruction: Instruction) -> Site:
        return _site(Entry.RECEIVE, instruction, instruction.shape.elements[0])


def _site(entry: Entry, instruction: Instruction, data: Shape) -> Site:
    return Site(
        entry,
        instruction.label,
        operands=tuple(leaf for x in instruction.operands for leaf in x.shape.leaves()),
        results=tuple(instruction.shape.leaves()),
        shape=data,
        channel=instruction["channel_id"],
        with_host=instruction["is_host_transfer"],
    )


send = Send()
send_done = SendDone()
recv = Recv()
recv_done = RecvDone()
channel_write = ChannelWrite()
channel_read = ChannelRead()
