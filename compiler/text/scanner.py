"""The lexical level of HLO text: a cursor, and readers of integers, strings and bracketed groups.

Every pattern here is possessive, so no input makes it backtrack.
"""

import re
from typing import TypeVar

from compiler.errors import InvalidArgumentError, ReplicaError, ResourceExhaustedError
from compiler.hlo.shape import MAX_TUPLE_NESTING

# Room for the deepest tuple of arrays, as an operand or in an attribute. `Shape` has the limit.
MAX_NESTING = MAX_TUPLE_NESTING + 8

# Ends every group that repeats possessively. Before Python 3.11.5, `re` keeps what a last, failed
# repetition had read; trying one more alternative, which never matches, gives it back.
OR_STOP = "|(?!)"

NAME = r"[A-Za-z_][A-Za-z0-9_.\-]*+"
STRING = rf'"(?:[^"\\]++|\\[\s\S]{OR_STOP})*+"'
_PLAIN = r'[^"(){}\[\]]++'


def _group(depth: int) -> str:
    inner = f"|{_group(depth - 1)}" if depth > 1 else ""
    return rf"[({{\[](?:{_PLAIN}|{STRING}{inner}{OR_STOP})*+[)}}\]]"


# Brackets that nest this little, as nearly all do, are passed in one match.
SHALLOW_GROUP = _group(4)

_GROUP = re.compile(SHALLOW_GROUP)
_BRACKET = re.compile(rf'(?:{_PLAIN}|{STRING}{OR_STOP})*+([^"]?)')
_CODE = rf'(?:[^"/]++|{STRING}?|/(?![/*]){OR_STOP})*+'
_COMMENT = re.compile(rf"({_CODE})(//.*+|/\*[\s\S]*?(?:\*/|\Z))?")
_NOT_NEWLINE = re.compile(r".")
_UP_TO_COMMA = re.compile(rf'(?:[^",(){{}}\[\]]++|{STRING}|{SHALLOW_GROUP}{OR_STOP})*+')
_SPACE = re.compile(r"\s*+")

Error = TypeVar("Error", bound=ReplicaError)


def _blank_comment(match: re.Match[str]) -> str:
    code, comment = match.groups("")
    return code + (_NOT_NEWLINE.sub(" ", comment) if "\n" in comment else " " * len(comment))


def excerpt(text: str, length: int = 40) -> str:
    """The start of some text, quoted for a message."""
    line = text[: length + 1].partition("\n")[0]
    return repr(line if len(line) <= length else line[:length] + "...")


class Scanner:
    """A cursor that moves forwards through text. Comments become spaces, so positions hold."""

    def __init__(self, text: str) -> None:
        self.text = _COMMENT.sub(_blank_comment, text) if "//" in text or "/*" in text else text
        self.position = 0
        self.subject = ""  # the instruction being read, for messages

    def accept(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self.text, self.position)
        if match:
            self.position = match.end()
        return match

    def expect(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        match = self.accept(pattern)
        if match is None:
            raise self.expected(what)
        return match

    def peek(self) -> str:
        """Skips white space, and returns the next character, or "" at the end."""
        self.accept(_SPACE)
        return self.text[self.position : self.position + 1]

    def group(self) -> str:
        """Consumes the bracketed group that starts here, and returns it with its brackets."""
        start = self.position
        if not self.accept(_GROUP):
            self._pass_deep_group()
        return self.text[start : self.position]

    def _pass_deep_group(self) -> None:
        start, depth = self.position, 0
        while bracket := self.expect(_BRACKET, "a bracket")[1]:
            depth += 1 if bracket in "({[" else -1
            if depth == 0:
                return
            if depth > MAX_NESTING:
                problem = f"brackets nest deeper than the limit of {MAX_NESTING}"
                raise self.located(ResourceExhaustedError(problem), start)
        if self.position < len(self.text):
            raise self.error("this string is never closed", self.position)
        raise self.error(
            f"this '{self.text[start]}' is never closed; is the text cut short?", start
        )

    def expected(self, what: str) -> InvalidArgumentError:
        if not self.peek():
            return self.error(f"expected {what}, but the text ends", len(self.text.rstrip()))
        found = excerpt(self.text[self.position : self.position + 50])
        return self.error(f"expected {what}, got {found}", self.position)

    def error(self, problem: str, position: int) -> InvalidArgumentError:
        return self.located(InvalidArgumentError(problem), position)

    def located(self, error: Error, position: int) -> Error:
        """Returns an error of the same class whose message starts with its line and column."""
        return type(error)(f"{self.place(position, self.subject)}: {error}")

    def place(self, position: int, subject: str) -> str:
        line = self.text.count("\n", 0, position) + 1
        column = position - self.text.rfind("\n", 0, position)
        return f"line {line}, column {column}" + (f", in {subject[:200]}" if subject else "")


def split_commas(text: str) -> list[str]:
    """Splits text at the commas that are outside brackets and strings."""
    scanner, parts, start = Scanner(text), [], 0
    while scanner.accept(_UP_TO_COMMA) and (next_character := scanner.peek()):
        if next_character == ",":
            parts.append(text[start : scanner.position].strip())
            start = scanner.position = scanner.position + 1
        elif next_character in "({[":
            scanner.group()
        else:
            raise InvalidArgumentError(f"unmatched {next_character} in {excerpt(text)}")
    last = text[start:].strip()
    return [*parts, last] if last or parts else []


_INTEGER = re.compile(r"\s*+[-+]?[0-9]{1,19}\s*+")


def read_integer(text: str) -> int:
    if not _INTEGER.fullmatch(text) or not -(1 << 63) <= (value := int(text.strip())) < 1 << 63:
        raise InvalidArgumentError(f"expected an integer of 64 bits, got {excerpt(text.strip())}")
    return value


def read_integers(text: str, separator: str = ",") -> tuple[int, ...]:
    return tuple(map(read_integer, text.split(separator))) if text.strip() else ()


def inside(text: str, brackets: str = "{}") -> str:
    """Strips the brackets that must enclose `text`."""
    if text[:1] + text[-1:] != brackets:
        raise InvalidArgumentError(f"expected {'...'.join(brackets)}, got {excerpt(text)}")
    return text[1:-1]


_ESCAPE = re.compile(rb"\\(?:([0-3]?[0-7]{1,2})|x([0-9a-fA-F]{1,2})|(.))", re.DOTALL)
_CONTROL_LETTERS = bytes.maketrans(b"abfnrtv", b"\a\b\f\n\r\t\v")
_UNPRINTABLE = re.compile(r'[^ -~]|["\\]')


def unquote(text: str) -> str:
    """Decodes a quoted string: UTF-8 with C's escapes. Text without quotes is returned as is."""
    if len(text) < 2 or text[0] != '"' or text[-1] != '"':
        return text
    if "\\" not in text:
        return text[1:-1]
    data = _ESCAPE.sub(_unescape, text[1:-1].encode(errors="backslashreplace"))
    return data.decode(errors="backslashreplace")  # escapes may spell bytes that are no text


def quote(text: str) -> str:
    return f'"{_UNPRINTABLE.sub(_escape, text)}"'


def _unescape(match: re.Match[bytes]) -> bytes:
    octal, hexadecimal, letter = match.groups()
    if letter:
        return letter.translate(_CONTROL_LETTERS)
    return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])


def _escape(match: re.Match[str]) -> str:
    if match[0] in '"\\':
        return "\\" + match[0]
    return "".join(f"\\{byte:03o}" for byte in match[0].encode(errors="backslashreplace"))
