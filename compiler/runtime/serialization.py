"""Converts dataclasses to and from plain values that msgpack can pack, by their annotations.

A field may hold a scalar, bytes, an enum, a `Shape`, another dataclass, a `tuple[T, ...]`, a union
of one of these with scalars, or a `Payload`, as which `Any` counts too. A dataclass becomes
`{class name: [fields]}`, and an annotation that has subclasses stands for any of its leaf classes.
"""

from __future__ import annotations

import enum
import functools
import types
import typing
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

from compiler.hlo.shape import Shape
from compiler.hlo.types import Array

# Bulk bytes. They stay out of the plain value, which holds only their index in a list of frames.
Payload: TypeAlias = bytes | bytearray | memoryview | Array

_T = TypeVar("_T")
_SCALARS = frozenset({int, float, bool, str, types.NoneType})


def payload_bytes(payload: Payload) -> int:
    return len(payload) if isinstance(payload, bytes | bytearray) else payload.nbytes


def to_plain(value: Any, annotation: Any, frames: list[Payload]) -> Any:
    """Returns `value` as scalars, lists and dicts. Its payloads are appended to `frames`."""
    if type(value) in _SCALARS:
        return value
    if annotation is Payload or annotation is Any:
        frames.append(value)
        return len(frames) - 1
    if isinstance(value, tuple):
        item = annotation.__args__[0]
        return [x if type(x) is int else to_plain(x, item, frames) for x in value]
    if isinstance(value, Shape):
        return value.to_plain()
    if hasattr(value, "__dataclass_fields__"):
        fields = _fields(value.__class__).items()
        return {type(value).__name__: [to_plain(getattr(value, k), a, frames) for k, a in fields]}
    return value.name if isinstance(value, enum.Enum) else value


def from_plain(plain: object, kind: type[_T], frames: Sequence[Payload] = ()) -> _T:
    """The inverse of `to_plain`. Raises ValueError for whatever does not match the annotations."""
    try:
        value: _T = _convert(plain, kind, frames)
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{error!r:.200}") from None
    return value


def _convert(plain: Any, annotation: Any, frames: Sequence[Payload]) -> Any:
    if type(plain) is annotation:
        return plain
    if annotation is Payload or annotation is Any:
        return frames[_convert(plain, int, frames)]
    if isinstance(annotation, types.GenericAlias) and isinstance(plain, (list, tuple)):
        item = annotation.__args__[0]
        return tuple([x if type(x) is item else _convert(x, item, frames) for x in plain])
    if isinstance(annotation, types.UnionType):
        options = annotation.__args__
        return plain if type(plain) in options else _convert(plain, options[0], frames)
    if annotation is Shape:
        return Shape.from_plain(plain)
    if isinstance(plain, dict) and hasattr(annotation, "__dataclass_fields__"):
        [(name, parts)] = plain.items()
        kind = _leaf_classes(annotation)[name]
        fields = zip(parts, _fields(kind).values(), strict=True)
        return kind(*[x if type(x) is a else _convert(x, a, frames) for x, a in fields])
    if annotation is float and type(plain) is int:
        return float(plain)
    if isinstance(annotation, enum.EnumType):
        return annotation[plain]
    raise TypeError(f"expected {annotation}, got {type(plain).__name__}")


@functools.cache  # on first use, as evaluating every class's annotations would slow start-up
def _fields(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind)


@functools.cache
def _leaf_classes(base: type) -> dict[str, type]:
    subclasses: list[type] = base.__subclasses__()
    found = [pair for each in subclasses for pair in _leaf_classes(each).items()]
    return dict(found) or {base.__name__: base}
