"""Parquet and Arrow files."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Generator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from replica.data.shards.conversion import ColumnType, arrow_type
from replica.data.shards.description import Block, Dialect, Field, File
from replica.data.shards.formats.decoder import Contents, Decoder, Piece
from replica.data.shards.storage import Storage

_BUFFER_BYTES = 256 << 10  # for each column of a row group that is decoded in pieces
_ARROW_FILE = b"ARROW1"


def _types(schema: Any) -> list[tuple[str, ColumnType]]:
    return [(column.name, arrow_type(column.type)) for column in schema]


class ParquetDecoder(Decoder):
    """A block is a row group."""

    suffixes, magic = (".parquet", ".parq", ".pq"), (b"PAR1",)

    def __init__(self, storage: Storage, file: File, dialect: Dialect | None = None) -> None:
        super().__init__(storage, file, dialect)
        self._metadata: Any = None
        self._idle = deque[Any](maxlen=1)  # opening costs as much as decoding a small row group

    def survey(self, columns: Sequence[str] | None, decimal: str | None) -> Contents:
        metadata = self._open(0).metadata
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        types, values = _types(metadata.schema.to_arrow_schema()), Counter[str]()
        lists = [name for name, type in types if None in type.dims]
        for number in range(metadata.num_columns if lists else 0):
            path = metadata.schema.column(number).path
            if name := max((x for x in lists if path.startswith(f"{x}.")), key=len, default=""):
                values[name] += sum(group.column(number).num_values for group in groups)
        blocks = [Block(group.num_rows, number) for number, group in enumerate(groups)]
        return Contents(types, blocks, values=values)

    def read(self, block: Block, fields: Sequence[Field], rows: int) -> Generator[Piece]:
        names = [field.name for field in fields]
        if block.rows > rows:
            file = self._open(_BUFFER_BYTES)
            for batch in file.iter_batches(rows, [block.start], names, use_threads=False):
                yield [batch.column(name) for name in names]
            return
        try:
            file = self._idle.pop()
        except IndexError:
            file = self._open(0)
        table = file.read_row_group(block.start, names, use_threads=False)
        self._idle.append(file)
        yield [table.column(name) for name in names]

    def _open(self, buffer_bytes: int) -> Any:
        file = pq.ParquetFile(
            self._storage.open(self._file),
            metadata=self._metadata,
            buffer_size=buffer_bytes,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        self._metadata = file.metadata
        return file


class ArrowDecoder(Decoder):
    """A block is a record batch, or the whole of a file in the streaming format."""

    suffixes = ".arrow", ".arrows", ".feather", ".ipc"
    magic = _ARROW_FILE, b"\xff\xff\xff\xff"

    def _open(self, stream: Any, names: Sequence[str] | None = None) -> Any:
        stream.seek(0)
        is_file = stream.read(len(_ARROW_FILE)) == _ARROW_FILE
        numbers = (
            None if names is None else [*map(self._open(stream).schema.get_field_index, names)]
        )
        options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=numbers)
        stream.seek(0)
        return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(stream, options=options)

    def survey(self, columns: Sequence[str] | None, decimal: str | None) -> Contents:
        with self._storage.open(self._file) as stream:
            types = _types(self._open(stream).schema)
            smallest = min(types, key=lambda x: (not x[1].is_numeric, len(x[1].dims)))[0]
            reader = self._open(stream, [smallest])
            if isinstance(reader, pa.ipc.RecordBatchStreamReader):
                return Contents(types, [Block(sum(map(len, reader)))])
            numbers = range(reader.num_record_batches)
            return Contents(types, [Block(len(reader.get_batch(n)), n) for n in numbers])

    def read(self, block: Block, fields: Sequence[Field], rows: int) -> Generator[Piece]:
        names = [field.name for field in fields]
        with self._storage.open(self._file) as stream:
            reader = self._open(stream, names)
            is_stream = isinstance(reader, pa.ipc.RecordBatchStreamReader)
            for batch in reader if is_stream else [reader.get_batch(block.start)]:
                batch.validate(full=True)  # a damaged offset would point outside its buffer
                yield [batch.column(name) for name in names]
