"""Sends a large message in fragments, each of which shows that its sender is alive.

A socket delivers a message only once it is whole, so gigabytes on a slow link would look like
silence for longer than the heartbeat.
"""

from __future__ import annotations

from compiler.errors import InvalidArgumentError
from replica.protocol import codec
from replica.protocol.messages import Fragment, Heartbeat, Message
from transport.messages import wire


def fragmented(message: Message) -> list[wire.Packet]:
    """What to send in its place, in order and with nothing in between."""
    whole = codec.encode(message)
    if sum(map(_nbytes, whole.frames)) <= wire.MAX_PART_BYTES:
        return [whole]
    parts = wire.encode(whole)
    return [codec.encode(Fragment(part, n == len(parts))) for n, part in enumerate(parts, 1)]


class Reassembly:
    """Of what one peer sends."""

    def __init__(self) -> None:
        self._parts: list[wire.Buffer] = []

    def take(self, message: Message) -> Message:
        """The message itself, the one that it completes, or else a `Heartbeat`."""
        if not isinstance(message, Fragment):
            return message
        self._parts.append(message.part)
        if not message.is_last:
            return Heartbeat()
        parts, self._parts = self._parts, []
        try:
            return codec.decode(wire.decode(parts))
        except wire.MalformedMessageError as error:
            raise InvalidArgumentError(f"malformed message: {error}") from None


def _nbytes(frame: wire.Buffer) -> int:
    return frame.nbytes if hasattr(frame, "nbytes") else len(frame)
