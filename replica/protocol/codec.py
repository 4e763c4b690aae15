"""Converts the messages of `replica.protocol.messages` to and from packets.

A large message is sent in fragments, each of which counts as a heartbeat. A socket delivers a
packet only once it is whole, so gigabytes on a slow link would otherwise look like a dead sender.
"""

from __future__ import annotations

import dataclasses

from compiler.errors import InvalidArgumentError
from compiler.runtime.serialization import Payload, payload_bytes
from replica.protocol import messages
from replica.protocol.messages import Fragment, Heartbeat, Message
from transport.messages import wire

encode = wire.to_packet


def decode(packet: wire.Packet) -> Message:
    """The inverse of `encode`. Raises InvalidArgumentError for what it could not have made."""
    try:
        return wire.from_packet(packet, Message)
    except wire.MalformedMessageError as error:
        raise InvalidArgumentError(f"malformed message: {error}") from None


def request_of(malformed: wire.Packet) -> int | None:
    """The request number in a packet that `decode` refused, if it can be read, for the reply."""
    match list(malformed.header.items()):
        case [(str(name), [int(request), *_])]:
            kind = getattr(messages, name, None)
            fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
            if fields and fields[0].name == "request" and type(request) is int:
                return request
    return None


def fragment(message: Message) -> list[wire.Packet]:
    """Encodes a message as one or more packets, to be sent in order with nothing in between."""
    whole = encode(message)
    if sum(map(payload_bytes, whole.frames)) <= wire.MAX_PART_BYTES:
        return [whole]
    parts = wire.encode(whole)
    return [encode(Fragment(part, n == len(parts))) for n, part in enumerate(parts, 1)]


class Reassembly:
    """Joins the fragments that one peer sends."""

    def __init__(self) -> None:
        self._parts: list[Payload] = []

    def take(self, message: Message) -> Message:
        """Returns the message itself, the one that a last fragment completes, or a `Heartbeat`."""
        if not isinstance(message, Fragment):
            return message
        self._parts.append(message.part)
        if not message.is_last:
            return Heartbeat()
        parts, self._parts = self._parts, []
        try:
            return decode(wire.decode(parts))
        except wire.MalformedMessageError as error:
            raise InvalidArgumentError(f"malformed message: {error}") from None
