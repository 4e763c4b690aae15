"""Splits the text of an instruction into tokens, without interpreting them."""

import re
from typing import NamedTuple

from compiler.text.scanner import NAME, OR_STOP, SHALLOW_GROUP, STRING, Scanner
from compiler.text.shapes import ARRAY_SHAPE

_DEFINITION = re.compile(rf"\s*+(ROOT\s++(?!=))?%?({NAME})\s*+=\s*+")
_ARRAY_SHAPE = re.compile(ARRAY_SHAPE)
_OPCODE = re.compile(rf"\s*+({NAME})\s*+(?=\()")
_KEY = re.compile(rf"\s*+,\s*+({NAME})\s*+=(?:\s*+(?=\{{)|[ \t]*+)")
# A value ends at a space or comma, except in `mesh[...], device_ids=(...) {...}` and in a literal
# that follows its shape.
_VALUE = re.compile(
    rf"""(?:[^\s,"(){{}}\[\]]++|{STRING}|{SHALLOW_GROUP}
    |(?<=[\])}}])[ \t]++(?=[{{(]|[-+.\w]++[ \t]*+[,\n])|(?<=\]),\s*+device_ids={OR_STOP})*+""",
    re.VERBOSE,
)
_SIGNATURE_ARROW = re.compile(r"\s*+->\s*+")


class Token(NamedTuple):
    text: str
    position: int


class Statement(NamedTuple):
    """The tokens of `ROOT name = shape opcode(arguments), key=value, ...`."""

    is_root: bool
    name: Token
    shape: Token
    opcode: Token
    arguments: Token
    attributes: dict[str, Token]


def read_statement(scanner: Scanner) -> Statement | None:
    """Reads the instruction at the scanner's position, if one starts there."""
    definition = scanner.accept(_DEFINITION)
    if definition is None:
        return None
    scanner.subject = definition[2]
    shape = Token(_read_shape(scanner), definition.end())
    opcode = scanner.expect(_OPCODE, "an opcode and its operands")
    arguments = scanner.group()
    if arguments[-1] != ")":
        raise scanner.error(f"expected ')', got '{arguments[-1]}'", scanner.position - 1)
    return Statement(
        definition[1] is not None,
        Token(definition[2], definition.start(2)),
        shape,
        Token(opcode[1], opcode.start(1)),
        Token(arguments[1:-1], opcode.end() + 1),
        read_attributes(scanner),
    )


def _read_shape(scanner: Scanner) -> str:
    if array := scanner.accept(_ARRAY_SHAPE):
        return array[0]
    if scanner.peek() != "(":
        raise scanner.expected("a shape such as f32[3,4]")
    return scanner.group()


def read_attributes(scanner: Scanner) -> dict[str, Token]:
    """Reads any number of `, key=value`."""
    attributes = {}
    while key := scanner.accept(_KEY):
        if key[1] in attributes:
            raise scanner.error(f"the attribute {key[1]} is given twice", key.start(1))
        while scanner.accept(_VALUE) and scanner.text.startswith(("{", "(", "["), scanner.position):
            scanner.group()
        attributes[key[1]] = Token(scanner.text[key.end() : scanner.position], key.end())
    return attributes


def skip_signature(scanner: Scanner) -> None:
    """Skips a signature such as `(x: f32[3]) -> f32[]`, which the instructions repeat."""
    if scanner.peek() == "(":
        scanner.group()
        scanner.expect(_SIGNATURE_ARROW, "'->' and the result's shape")
        _read_shape(scanner)
