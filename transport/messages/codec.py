"""Typed messages, and their conversion to and from packets.

A protocol is a subclass of `TypedMessage`, and its messages are the subclasses of that. Their
annotations are the schema: see `compiler.runtime.serialization`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar, dataclass_transform

from compiler.runtime.serialization import Payload, from_plain, to_plain
from transport.messages.wire import MalformedMessageError, Packet


@dataclass_transform(frozen_default=True)
class TypedMessage:
    """The base of all messages. It makes each subclass a frozen dataclass.

    They share the methods here, as generating them for each would slow every process's start.
    """

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False, repr=False)(cls)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


_M = TypeVar("_M", bound=TypedMessage)


def encode(message: TypedMessage) -> Packet:
    """Returns a packet whose frames are the message's payloads, which are not copied."""
    frames: list[Payload] = []
    return Packet(to_plain(message, TypedMessage, frames), frames)


def decode(packet: Packet, protocol: type[_M]) -> _M:
    """The inverse of `encode`. Raises `MalformedMessageError` unless it is one of `protocol`."""
    try:
        return from_plain(packet.header, protocol, packet.frames)
    except ValueError as error:
        raise MalformedMessageError(str(error)) from None
