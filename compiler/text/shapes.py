"""Reads shapes such as `(f32[3,4]{1,0:T(8,128)}, token[])`."""

import re
from typing import NamedTuple

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import F16, S8, TYPES_BY_NAME, ElementType
from compiler.text.scanner import OR_STOP, excerpt, inside, read_integers, split_commas

ARRAY_SHAPE = rf"\w++\[[^\[\]]*+\](?:\{{[^{{}}]*+\}}{OR_STOP})?+"

_ARRAY = re.compile(r"(\w++)\[([^\[\]]*+)\](?:\{([^{}:]*+)(?::[^{}]*+)?\})?")
_NARROW_TYPE = re.compile(r"[su][124]|f[468]e\d\w+|opaque")


class DeclaredShape(NamedTuple):
    """A shape as it is declared in the text, with and without its layout.

    If it uses something `unsupported`, `shape` is a placeholder that lets parsing go on, so that
    one error can list all such things.
    """

    shape: Shape
    with_layout: Shape  # a row-major layout is left out
    unsupported: tuple[str, ...] = ()


class ShapeReader:
    """Reads shapes, and caches them by their text."""

    def __init__(self) -> None:
        self._known: dict[str, DeclaredShape] = {}

    def read(self, text: str) -> DeclaredShape:
        declared = self._known.get(text)
        if declared is None:
            declared = self._known[text] = (
                self._read_tuple(text) if text[:1] == "(" else _read_array_shape(text)
            )
        return declared

    def _read_tuple(self, text: str) -> DeclaredShape:
        members = [self.read(part) for part in split_commas(inside(text, "()"))]
        return DeclaredShape(
            Shape.tuple_of(*(member.shape for member in members)),
            Shape.tuple_of(*(member.with_layout for member in members)),
            tuple(dict.fromkeys(what for member in members for what in member.unsupported)),
        )


def _read_array_shape(text: str) -> DeclaredShape:
    match = _ARRAY.fullmatch(text)
    if match is None:
        raise InvalidArgumentError(f"expected a shape such as f32[3,4], got {excerpt(text)}")
    name, dims, order = match.groups()
    if name == "token" and not dims:
        return DeclaredShape(Shape.token(), Shape.token())
    unsupported = [] if name in TYPES_BY_NAME else [f"the element type {name}"]
    if "<=" in dims or "?" in dims:
        unsupported.append("dynamic shapes")
        dims = dims.replace("<=", "").replace("?", "1")
    shape = Shape(TYPES_BY_NAME.get(name) or _placeholder_type(name), read_integers(dims))
    layout = read_integers(order or "")
    row_major = not layout or layout == shape.major_to_minor[::-1]
    return DeclaredShape(shape, shape if row_major else shape.with_layout(layout), (*unsupported,))


def _placeholder_type(name: str) -> ElementType:
    if not _NARROW_TYPE.fullmatch(name):
        known = ", ".join(TYPES_BY_NAME)
        raise InvalidArgumentError(f"expected an element type ({known}), got {excerpt(name)}")
    return F16 if name[0] == "f" else S8
