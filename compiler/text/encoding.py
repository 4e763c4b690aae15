"""Turns the bytes of a text file into characters."""

import json

from compiler.errors import InvalidArgumentError


def decode_text(contents: str | bytes) -> str:
    """UTF-8 or UTF-16, strictly. The result has no byte-order mark, and plain line ends."""
    try:
        if not isinstance(contents, str):
            contents = contents.decode(json.detect_encoding(contents))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidArgumentError(
            f"line {line}: the byte {error.object[error.start]:#04x} is not valid "
            f"{error.encoding.upper()} ({error.reason}); save the file as UTF-8"
        ) from None
    return contents.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
