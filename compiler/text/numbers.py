"""Integers and lists of them, as attributes and shapes spell them."""

import re

from compiler.errors import InvalidArgumentError
from compiler.text.scanner import excerpt

_INTEGER = re.compile(r"\s*+[-+]?[0-9]{1,19}\s*+")


def read_integer(text: str) -> int:
    if not _INTEGER.fullmatch(text) or not -(1 << 63) <= (value := int(text.strip())) < 1 << 63:
        raise InvalidArgumentError(f"expected an integer of 64 bits, got {excerpt(text.strip())}")
    return value


def read_integers(text: str, separator: str = ",") -> tuple[int, ...]:
    return tuple(map(read_integer, text.split(separator))) if text.strip() else ()


def inside(text: str, brackets: str = "{}") -> str:
    """What stands between the brackets that must enclose `text`."""
    if text[:1] + text[-1:] != brackets:
        raise InvalidArgumentError(f"expected {'...'.join(brackets)}, got {excerpt(text)}")
    return text[1:-1]
