"""Reads the cells of a CSV column as numbers, with either decimal mark and with none rounded."""

from __future__ import annotations

import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from replica.data.ragged import RowError

NEGATIVE, INEXACT = "negative", "inexact"
_OTHER = {".": ",", ",": "."}
_EXACT = 2**53


def _matches(cells: Any, pattern: str) -> Any:
    return pc.match_substring_regex(cells, pattern)


def _first(is_chosen: Any) -> int | None:
    row: int = pc.index(is_chosen, True).as_py()
    return None if row < 0 else row


def decimal_evidence(cells: Any) -> tuple[set[str], int | None]:
    """The decimal marks that some cells prove, and the first row that might have either."""
    if _cast(cells, "int64") is not None:
        return set(), None
    is_unsure = _matches(cells, r"^\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*$")
    sure, marks = cells.filter(pc.invert(is_unsure)), set()
    for mark, other in _OTHER.items():
        fraction = rf"^\s*[-+]?[\d{other}]*[{mark}]\d+([eE][-+]?\d+)?\s*$"
        thousands = rf"^\s*[-+]?\d{{1,3}}([{other}]\d{{3}}){{2,}}\s*$"
        if pc.any(_matches(sure, f"{fraction}|{thousands}")).as_py():
            marks.add(mark)
    return marks, _first(is_unsure)


def _normalise(cells: Any, decimal: str) -> Any:
    """Without spaces, plus signs and separators of thousands, and with a decimal point."""
    cells = pc.replace_substring(pc.utf8_trim_whitespace(cells), "\N{MINUS SIGN}", "-")
    cells = pc.replace_substring_regex(cells, r"^\+([\d.,])", r"\1")
    separator = f"[{_OTHER[decimal]}' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
    is_grouped = _matches(cells, rf"^-?[1-9]\d{{0,2}}({separator}\d{{3}})+([{decimal}]\d*)?$")
    cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, separator, ""), cells)
    if decimal == ",":  # a point that is left is an error, and must stay one
        cells = pc.replace_substring(pc.replace_substring(cells, ".", "?"), ",", ".")
    return cells


def _cast(cells: Any, element: str) -> Any | None:
    try:
        cells[:8].cast(element)  # a cast that fails takes long, as it goes on to the end
        return cells.cast(element)
    except pa.ArrowInvalid:
        return None


def parse(cells: Any, element: str, decimal: str) -> Any:
    """The cells as numbers of a type that `infer` has allowed."""
    is_plain = decimal == "." or element != "float64"
    numbers = _cast(cells, element) if is_plain else None
    return _normalise(cells, decimal).cast(element) if numbers is None else numbers


def infer(cells: Any, decimal: str) -> tuple[str, dict[str, RowError]]:
    """The narrowest type that holds the cells, and the rows that rule out wider ones."""
    # Arrow reads +1 only as a float, and 0x10 as an integer.
    is_plain = decimal == "." and not _has_any(cells, "+x")
    for is_normalised in (False, True) if is_plain else (True,):
        plain = _normalise(cells, decimal) if is_normalised else cells
        for element in ("int64", "uint64", "float64", "bool") if not _has_any(cells, "x") else ():
            if (numbers := _cast(plain, element)) is not None:
                return _checked(plain, numbers, element)
    raise _text_error(cells, plain)


def _has_any(cells: Any, characters: str) -> bool:
    text = b"".join(chunk.buffers()[2] or b"" for chunk in cells.chunks).lower()
    return any(character in text for character in characters.encode())


def _checked(cells: Any, numbers: Any, element: str) -> tuple[str, dict[str, RowError]]:
    limits: dict[str, RowError] = {}
    if element == "bool" or not len(cells):
        return element, limits
    low, high = (x.as_py() for x in pc.min_max(numbers).values())
    if low < 0:
        row = _first(pc.less(numbers, 0)) or 0
        limits[NEGATIVE] = RowError(row, f"is {cells[row]}, but other rows need all 64 bits")
    if max(-low, high) >= _EXACT:
        for row in pc.indices_nonzero(_matches(cells, r"^-?\d{16,}(\.0*)?$")).to_pylist():
            if (value := int(cells[row].as_py().partition(".")[0])) != float(value):
                problem = "the column needs floats, which would round it"
                if not -(2**63) <= value < 2**64:
                    problem = "no integer type holds it, and a float would round it"
                limits[INEXACT] = RowError(row, f"is the integer {value}, but {problem}")
                break
    return element, limits


def _text_error(cells: Any, plain: Any) -> RowError:
    is_bool = _matches(plain, "(?i)^(true|false)$")
    number = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|nan|inf|infinity)$"
    row = _first(pc.invert(is_bool if is_bool[0].as_py() else _matches(plain, number))) or 0
    text = cells[row].as_buffer().to_pybytes().decode(errors="replace").strip()
    if not text:
        return RowError(row, "is empty; fill the empty cells, or drop their rows")
    if re.fullmatch(r"[-+]?[\d.,]+", text):
        return RowError(row, f"is {text!r}, whose points and commas are not as in the other rows")
    return RowError(
        row, f"is {text!r:.60}, which is not a number; mend it, or name the others in columns="
    )
