"""CSV files. A survey parses the whole file, since nothing else gives its rows and types."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import IO, Any

import pyarrow as pa
import pyarrow.csv

from compiler.errors import InvalidArgumentError
from replica.data.ragged import RowError
from replica.data.shards.conversion import ColumnType
from replica.data.shards.description import Block, Dialect, Field
from replica.data.shards.formats import csv_numbers
from replica.data.shards.formats.csv_header import find_header
from replica.data.shards.formats.decoder import Contents, Decoder, Piece

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
WIDENING = "int64", "uint64", "float64"  # a column takes the last of these that any block needs

_BLOCK_BYTES = 1 << 20
_HEAD_BYTES = 1 << 20
_TOTALS = re.compile(rb"(grand )?(total[es]?|totaal|sum|sum+[ae]|somme|gesamt\w*):?", re.I)


@dataclass(frozen=True)
class CsvContents(Contents):
    """A CSV file's contents.

    Attributes:
        limits: By column and type, why the column cannot take that type from another file.
    """

    limits: dict[tuple[str, str], str] = field(default_factory=dict)


class CsvDecoder(Decoder):
    """A block is a range of whole rows' bytes, or all of a compressed file."""

    suffixes, magic = (".csv", ".tsv"), ()

    @property
    def _compression(self) -> str | None:
        return COMPRESSIONS.get(PurePosixPath(self._name).suffix.lower())

    @contextlib.contextmanager
    def _open(self, start: int) -> Iterator[IO[bytes]]:
        with self._storage.open(self._file) as stream:
            if self._compression:
                plain = io.BufferedReader(pa.CompressedInputStream(stream, self._compression))
                plain.read(start)
                yield plain
            else:
                stream.seek(start)
                yield io.BufferedReader(stream)

    def survey(self, columns: Sequence[str] | None, decimal: str | None) -> Contents:
        with self._open(0) as stream:
            head = stream.read(_HEAD_BYTES)
        lines = head.splitlines(keepends=True)
        header = find_header(lines if len(head) < _HEAD_BYTES else lines[:-1] or lines, columns)
        if header is None:
            if len(head) == _HEAD_BYTES:
                raise ValueError("it begins with a megabyte of empty rows")
            return Contents([], [])
        dialect = Dialect(header.delimiter, decimal or ".", header.names)
        names = [x for x in header.names if (x in columns if columns else x)]
        if not names or len(set(names)) < len(names):  # an error, unless the file has no rows
            rows = sum(len(x) for *_, x in self._tables(header.end, dialect, header.names[:1]))
            return Contents([(x, ColumnType("int64")) for x in header.names], [Block(rows)])
        if decimal is None:
            dialect = replace(dialect, decimal=self._find_decimal(header.end, dialect, names))
        return self._scan(header.end, dialect, names)

    def _find_decimal(self, start: int, dialect: Dialect, names: Sequence[str]) -> str:
        """Reads until a cell shows the decimal mark. `1,234` and `1.234` alone do not."""
        doubt, rows = None, 0
        for _, _, table in self._tables(start, dialect, names):
            marks = set[str]()
            for name, cells in zip(names, table.columns):
                proven, row = csv_numbers.decimal_evidence(cells)
                marks |= proven
                if row is not None and doubt is None:
                    doubt = name, rows + row, cells[row].as_py().strip()
            if marks:
                return "." if "." in marks else ","
            if dialect.delimiter == "," and doubt and "." in doubt[2]:
                return "."
            rows += len(table)
        if doubt and (dialect.delimiter == ";" or "," in doubt[2]):
            name, row, text = doubt
            problem = (
                f"is {text!r}, which may have a decimal mark or a separator of thousands; "
                "pass decimal='.' or decimal=','"
            )
            raise InvalidArgumentError(self._fault(name, RowError(row, problem), 0))
        return "."

    def _scan(self, start: int, dialect: Dialect, names: Sequence[str]) -> CsvContents:
        blocks, rows = [], 0
        elements, limits = dict[str, str](), dict[tuple[str, str], str]()
        ruled_out = {csv_numbers.NEGATIVE: "uint64", csv_numbers.INEXACT: "float64"}
        for low, high, table in self._tables(start, dialect, names):
            for name, cells in zip(names, table.columns if len(table) else ()):
                try:
                    element, found = csv_numbers.infer(cells, dialect.decimal)
                    elements[name] = _widen(elements.get(name, element), element)
                except RowError as error:
                    raise InvalidArgumentError(self._fault(name, error, rows)) from None
                for kind, limit in found.items():
                    limits.setdefault((name, ruled_out[kind]), self._fault(name, limit, rows))
            blocks.append(Block(len(table), low, high))
            rows += len(table)
        types = [(x, ColumnType(elements.get(x, "int64"))) for x in dialect.names if x]
        blocks = [Block(rows, start)] if self._compression else blocks
        return CsvContents(types, blocks, dialect, limits=limits)

    def _fault(self, name: str, error: RowError, first: int) -> str:
        return f"{self._name}, column {name!r}, row {first + error.row:,} {error.problem}"

    def _tables(
        self, start: int, dialect: Dialect, names: Sequence[str]
    ) -> Iterator[tuple[int, int, Any]]:
        """The cells from an offset on, in tables that come after their ranges of bytes."""
        rows, last = 0, b""
        with self._open(start) as stream:
            while text := _read_rows(stream):
                try:
                    table = _split(text, dialect, names)
                except RowError as error:
                    place = f"{self._name}, row {rows + error.row:,}"
                    raise InvalidArgumentError(f"{place} {error.problem}") from None
                yield start, start + len(text), table
                start, rows = start + len(text), rows + len(table)
                last = text if len(table) else last
        if label := _label_of_totals(last, dialect):
            raise InvalidArgumentError(
                f"{self._name}, row {rows - 1:,} is labelled {label!r}, so it seems to hold the "
                "totals of the others; remove it, or if it is data, move it up"
            )

    def read(self, block: Block, fields: Sequence[Field], rows: int) -> Generator[Piece]:
        dialect, names = self._dialect, [field.name for field in fields]
        assert dialect
        if self._compression:
            for *_, table in self._tables(block.start, dialect, names):
                yield _numbers(table, dialect, fields)
            return
        with self._open(block.start) as stream:
            text = stream.read(block.stop - block.start)
        try:  # most blocks hold only plain numbers, which Arrow converts faster as it parses
            types = [pa.from_numpy_dtype(field.row.dtype) for field in fields]
            columns = _parse(text, dialect, dict(zip(names, types))).columns
        except (pa.ArrowInvalid, RowError):
            columns = _numbers(_split(text, dialect, names), dialect, fields)
        yield columns


def _numbers(cells: Any, dialect: Dialect, fields: Sequence[Field]) -> Piece:
    pairs = zip(cells.columns, fields)
    return [csv_numbers.parse(x, field.row.dtype.name, dialect.decimal) for x, field in pairs]


def _label_of_totals(text: bytes, dialect: Dialect) -> str | None:
    """A cell such as `Total`, if the last row of a block is the only one to have it."""
    above, _, row = text.rstrip(b" \t\r\n" + dialect.delimiter.encode()).rpartition(b"\n")
    for cell in row.rpartition(b"\r")[2].split(dialect.delimiter.encode()):
        if _TOTALS.fullmatch(label := cell.strip(b' \t"')) and label not in above:
            return label.decode()
    return None


def _widen(first: str, second: str) -> str:
    if first != second and "bool" in (first, second):
        raise RowError(0, "and those near it hold numbers or true and false, unlike earlier rows")
    return first if first == second else max(first, second, key=WIDENING.index)


def _read_rows(stream: IO[bytes]) -> bytes:
    """About a block's bytes, up to the end of a line that is not within quotes."""
    parts = [stream.read(_BLOCK_BYTES), stream.readline()]
    quotes, room = sum(part.count(b'"') for part in parts), _BLOCK_BYTES
    while quotes % 2 and room > 0 and (line := stream.readline()):  # a lone quote never closes
        parts.append(line)
        quotes, room = quotes + line.count(b'"'), room - len(line)
    return b"".join(parts)


def _split(text: bytes, dialect: Dialect, names: Sequence[str]) -> Any:
    """The cells of the named columns, as text. Rows in which every cell is empty are left out."""
    quotes = b'|""' if len(dialect.names) > 1 else b""  # alone, they are a null
    blank = rb"[\r\n](?:[ \t%b]%b)+(?=[\r\n])" % (re.escape(dialect.delimiter.encode()), quotes)
    text = re.sub(blank, b"", b"\n" + text + b"\n")
    return _parse(text, dialect, dict.fromkeys(names, pa.string()))


def _parse(text: bytes, dialect: Dialect, types: Mapping[str, Any]) -> Any:
    by_number = {str(dialect.names.index(name)): type for name, type in types.items()}
    uneven = []

    def refuse(row: Any) -> str:
        uneven.append(row)
        return "error"

    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=len(text) + 1,
                column_names=[*map(str, range(len(dialect.names)))],
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter, newlines_in_values=True, invalid_row_handler=refuse
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=by_number,
                include_columns=list(by_number),
                null_values=[],
                decimal_point=dialect.decimal,
            ),
        )
    except pa.ArrowInvalid:
        if not uneven:
            raise
        row = uneven[0]
        problem = f"has {row.actual_columns} values, but the header has {row.expected_columns}"
        raise RowError(row.number - 1, f"{problem}: {row.text!r:.80}") from None
