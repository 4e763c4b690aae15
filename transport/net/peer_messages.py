"""The messages that devices on different hosts send each other."""

from __future__ import annotations

from compiler.hlo.shape import Shape
from compiler.runtime.serialization import Payload
from transport.messages.wire import TypedMessage


class PeerMessage(TypedMessage):
    """The base of the messages below."""

    sender: str  # its network address


# Collectives. The counts start at 0 in each run.


class DataChunk(PeerMessage):
    """Part of what a collective sends in one round."""

    run: int
    sequence: int
    site: int
    consumed: int  # as in `Credit`
    data: Payload


class Credit(PeerMessage):
    """Lets the peer send more."""

    run: int
    consumed: int  # the cost of all the peer's chunks that have been consumed


class Ping(PeerMessage):
    """Sent by a device that is waiting, to the peer that it waits for."""

    run: int
    number: int
    chunks_sent: int


class Pong(PeerMessage):
    """The reply to a `Ping`."""

    run: int
    number: int
    chunks_sent: int
    consumed: int  # repeats the last `Credit`, which may have been lost
    is_broken: bool  # the sender has missed a chunk


# Channels, whose values outlast runs.


class FetchRequest(PeerMessage):
    """Asks for a channel's next values. It is repeated, with the same number, until answered."""

    channel: int
    incarnation: int  # tells the receiver from earlier ones at its address
    number: int
    source_resets: int  # how often the channel's source queue was reset, as last heard


class FetchCancel(PeerMessage):
    """Withdraws a request, if it has not been answered."""

    channel: int


class FetchReply(PeerMessage):
    """The reply to a `FetchRequest`."""

    channel: int
    incarnation: int
    number: int
    source_resets: int
    shapes: tuple[Shape, ...] = ()  # of each value
    leaves: tuple[Payload, ...] = ()  # of all the values
    is_lost: bool = False  # the values went in an earlier reply to the same request
