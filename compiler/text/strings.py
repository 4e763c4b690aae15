"""Quoted strings, which hold UTF-8 with C's escapes."""

import re

_ESCAPE = re.compile(rb"\\(?:([0-3]?[0-7]{1,2})|x([0-9a-fA-F]{1,2})|(.))", re.DOTALL)
_LETTERS = {
    b"a": b"\a",
    b"b": b"\b",
    b"f": b"\f",
    b"n": b"\n",
    b"r": b"\r",
    b"t": b"\t",
    b"v": b"\v",
}
_UNPRINTABLE = re.compile(r'[^ -~]|["\\]')


def unquote(text: str) -> str:
    """What a quoted string holds. Text with no quotes stands for itself."""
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
        return _LETTERS.get(letter, letter)
    return bytes([int(octal, 8) if octal else int(hexadecimal, 16)])


def _escape(match: re.Match[str]) -> str:
    if match[0] in '"\\':
        return "\\" + match[0]
    return "".join(f"\\{byte:03o}" for byte in match[0].encode(errors="backslashreplace"))
