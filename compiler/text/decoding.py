"""Decodes text files, and names the formats that are mistaken for HLO text."""

import json
import re
import reprlib
from typing import Any

from compiler.errors import InvalidArgumentError, ResourceExhaustedError

MAX_TEXT_LENGTH = 1 << 30
_SIGNATURE_LENGTH = 4096  # another format shows within so many characters

_FROM_JAX = 'jax.jit(f).lower(*args).as_text("hlo")'
_FROM_PROTO = (
    f"dump with --xla_dump_hlo_as_text, use {_FROM_JAX}, or call as_hlo_text() on the computation"
)
_OTHER_FORMATS = (
    (r"\AML.R", "MLIR bytecode (StableHLO)", f"use {_FROM_JAX}"),
    (r"\A(PK\x03\x04|.NUMPY)", "a NumPy or zip archive", "pass the program's text file"),
    # Not NUL, which fills a damaged file in UTF-16 too.
    (r"[\x01-\x08\x0e-\x19]", "binary data, perhaps a serialized HLO proto", _FROM_PROTO),
    (
        r"\A(\s|//[^\n]*\n)*"
        r"(#\w+ = |\"?(builtin\.)?module\"? ?(@|attributes|\(\)|\{\s*func)|func\.func)",
        "StableHLO (MLIR)",
        f'pass "hlo" to as_text, as in {_FROM_JAX}',
    ),
    (r'\A\s*(name: "|hlo_module \{)', "an HLO proto in text format", _FROM_PROTO),
    (r"\A\s*(\{ lambda |let \w+ = \{ lambda )", "a jaxpr", f"use {_FROM_JAX}"),
)


def decode_text(contents: str | bytes) -> str:
    """Decodes UTF-8 or UTF-16 strictly, drops a byte-order mark, and makes all line ends LF."""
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


def decode(contents: str | bytes) -> str:
    """Checks the type, length and format of HLO text, and returns it as `decode_text` does."""
    if not isinstance(contents, str | bytes | bytearray):
        raise InvalidArgumentError(
            f"expected HLO text as str or bytes, got {reprlib.repr(contents)}"
        )
    if len(contents) > MAX_TEXT_LENGTH:
        raise ResourceExhaustedError(
            f"the text has {len(contents):,} characters; the limit is {MAX_TEXT_LENGTH:,}. "
            "Pass large constants as arguments"
        )
    try:
        text = decode_text(contents)
    except InvalidArgumentError:
        _refuse_other_formats(contents[:_SIGNATURE_LENGTH])
        raise
    _refuse_other_formats(text[:_SIGNATURE_LENGTH])
    return text


def _refuse_other_formats(start: str | bytes) -> None:
    for pattern, what, advice in _OTHER_FORMATS:
        typed: Any = pattern if isinstance(start, str) else pattern.encode()
        if re.search(typed, start):
            raise InvalidArgumentError(f"this is {what}, not HLO text: {advice}")
