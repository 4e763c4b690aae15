"""Finds a CSV file's delimiter and header, below any title."""

from __future__ import annotations

import codecs
import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

_DELIMITERS = ",;\t|"
_MOST_ROWS = 200
_NUMBER = re.compile(r"[-+]?([\d.,]*\d[\d.,]*(e[-+]?\d+)?|nan|inf|infinity)|true|false", re.I)


class Header(NamedTuple):
    """A file's header. `end` is the offset of the first byte below it."""

    delimiter: str
    names: tuple[str, ...]
    end: int


class _Row(NamedTuple):
    cells: list[str]
    end: int
    is_after_gap: bool


def find_header(lines: Sequence[bytes], columns: Sequence[str] | None) -> Header | None:
    """Looks at the first lines of a file. None means that they are blank."""
    if lines and lines[0].startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError("it is saved as UTF-16; save it as UTF-8")
    tables = {delimiter: _split(lines, delimiter) for delimiter in _DELIMITERS}
    if not all(tables.values()):
        return None
    found = [x for mark, rows in tables.items() if (x := _header_of(rows, mark, columns))]
    if not found:
        first = ",".join(tables[","][0].cells)
        raise ValueError(
            f"no line names its columns above rows of numbers, and it begins {first!r:.60}; it "
            "needs a header, and commas, semicolons, tabs or bars between its values. If the "
            "names are numbers, give them in columns="
        )

    def fit(header: Header) -> tuple[int, int, int]:
        width, rows = len(header.names), tables[header.delimiter]
        named = set(columns or ()) & set(header.names)
        return len(named), width, sum(len(row.cells) == width for row in rows)

    return max(found, key=fit)


def _split(lines: Sequence[bytes], delimiter: str) -> list[_Row]:
    """The first rows that are not empty."""
    reader = csv.reader((x.decode("utf-8-sig", "replace") for x in lines), delimiter=delimiter)
    rows, is_after_gap = [], False
    for cells in reader:
        if any(cells := [cell.strip() for cell in cells]):
            rows.append(_Row(cells, sum(map(len, lines[: reader.line_num])), is_after_gap))
        is_after_gap = not any(cells)
        if len(rows) == _MOST_ROWS:
            break
    return rows


def _header_of(
    rows: Sequence[_Row], delimiter: str, columns: Sequence[str] | None
) -> Header | None:
    """The first row with a name for each column that has values. No row of data is passed over."""
    [(width, _)] = Counter(len(row.cells) for row in reversed(rows)).most_common(1)
    for number, (names, end, _) in enumerate(rows):
        below = [row.cells for row in rows[number + 1 :] if len(row.cells) == len(names)]
        header = Header(delimiter, tuple(names), end)
        if columns and set(columns) <= set(names):
            return header
        if len(names) != width or _is_title(rows[number : number + 2]):
            continue
        values = list(zip(*below)) or [()] * width
        # The first may be an index, which pandas and R leave unnamed.
        if all(name or not any(cells) for name, cells in zip(names[1:], values[1:])):
            is_named = (
                name and not _is_number(name) and (not cells or any(map(_is_number, cells)))
                for name, cells in zip(names, values)
            )
            is_unsplit = width == 1 and any(mark in names[0] for mark in _DELIMITERS)
            return header if any(is_named) and not is_unsplit else None
        if sum(map(_is_number, names)) > width // 2:
            return None
    return None


def _is_title(rows: Sequence[_Row]) -> bool:
    """Whether the first of two rows is set apart from names, or labels a number above them."""
    first, *others = rows
    if not others or any(map(_is_number, others[0].cells)):
        return False
    return not _is_number(first.cells[0]) and (
        others[0].is_after_gap or any(map(_is_number, first.cells))
    )


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None
