"""Protocol messages to and from the wire. A record's annotations say what its fields may hold."""

from __future__ import annotations

import contextlib
import enum
import types
import typing
from collections.abc import Sequence
from typing import Any

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from replica.protocol.messages import Message
from transport.messages import wire

_KINDS = {kind.__name__: kind for kind in Message.__subclasses__()}
_FIELDS = {kind: typing.get_type_hints(kind) for kind in _KINDS.values()}


def encode(message: Message) -> wire.Packet:
    frames: list[Any] = []
    return wire.Packet(_plain(message, Message, frames), frames)


def decode(received: wire.Packet) -> Message:
    """Raises InvalidArgumentError for anything that `encode` could not have made."""
    try:
        message: Message = _typed(received.header, Message, received.frames)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise InvalidArgumentError(f"malformed message: {error!r:.200}") from None
    return message


def request_of(malformed: wire.Packet) -> int | None:
    """The number that its sender awaits an answer to, if that much can be made out."""
    with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError):
        [(name, parts)] = malformed.header.items()
        if next(iter(_FIELDS[_KINDS[name]]), None) == "request" and type(parts[0]) is int:
            return parts[0]
    return None


def _plain(value: Any, annotation: Any, frames: list[Any]) -> Any:
    if annotation is Any:
        frames.append(value)
        return len(frames) - 1
    if isinstance(value, Message):
        fields = _FIELDS[type(value)].items()
        return {type(value).__name__: [_plain(getattr(value, k), a, frames) for k, a in fields]}
    if isinstance(value, tuple):
        return [_plain(item, annotation.__args__[0], frames) for item in value]
    if isinstance(value, Shape):
        return value.to_plain()
    return value.name if isinstance(value, enum.Enum) else value


def _typed(plain: Any, annotation: Any, frames: Sequence[Any]) -> Any:
    if annotation is Any:
        return frames[_typed(plain, int, frames)]
    if type(plain) is annotation:
        return plain
    if isinstance(annotation, types.UnionType):
        options = annotation.__args__
        return plain if type(plain) in options else _typed(plain, options[0], frames)
    if isinstance(annotation, types.GenericAlias) and isinstance(plain, list | tuple):
        return tuple(_typed(item, annotation.__args__[0], frames) for item in plain)
    if annotation is float and type(plain) is int:
        return float(plain)
    if annotation is Shape:
        return Shape.from_plain(plain)
    if issubclass(annotation, enum.Enum):
        return annotation[plain]
    if issubclass(annotation, Message):
        [(name, parts)] = plain.items()
        if issubclass(kind := _KINDS[name], annotation):
            fields = zip(parts, _FIELDS[kind].values(), strict=True)
            return kind(*(_typed(part, field, frames) for part, field in fields))
    raise TypeError(f"expected {annotation}, got {type(plain).__name__}")
