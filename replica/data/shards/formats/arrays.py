"""`.npy` and `.npz` shards, read as streams so that they may be remote or compressed."""

from __future__ import annotations

import contextlib
import math
import zipfile
from collections.abc import Generator, Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import Array, element_type
from replica.data.files import check_extent, npz_members, read_header
from replica.data.shards.conversion import ColumnType
from replica.data.shards.description import Block, Field
from replica.data.shards.formats.decoder import UNNAMED, Contents, Decoder, Piece

_BLOCK_BYTES = 256 << 10
_MOST_BLOCKS = 1024  # of a file, as every worker gets a list of them all


class _StoredArray:
    """An array in a stream of `nbytes`, whose header is read at once."""

    def __init__(self, stream: IO[bytes], nbytes: int) -> None:
        self._stream = stream
        dims, is_column_major, self._dtype = read_header(stream)
        if not dims:
            raise ValueError("it holds a single value, and needs a row for each sample")
        self._start, self.rows, self._dims = stream.tell(), dims[0], dims[1:]
        self.row_bytes = self._dtype.itemsize * math.prod(self._dims)
        self.has_whole_rows = not is_column_major or not self._dims
        self._nbytes = nbytes

    def check_size(self) -> None:
        if not self._dtype.hasobject:
            check_extent(self._stream, self._start, self.rows * self.row_bytes, self._nbytes)

    def types(self, name: str) -> list[tuple[str, ColumnType]]:
        """Of the array under this name, or of the fields of its records if it has no name."""
        if name == UNNAMED and self._dtype.names:
            return [(key, _type(self._dtype[key], self._dims)) for key in self._dtype.names]
        return [(name, _type(self._dtype, self._dims))]

    def read(self, first: int, count: int, rows: int) -> Iterator[Array]:
        """Yields `count` rows from `first` on, `rows` at a time."""
        if not self.has_whole_rows:
            whole = self._next(self.rows).reshape(*self._dims[::-1], self.rows).T
            yield from (whole[at : at + rows] for at in range(0, count, rows))
            return
        self._stream.seek(self._start + first * self.row_bytes)
        for at in range(0, count, rows):
            yield self._next(min(rows, count - at))

    def _next(self, rows: int) -> Array:
        data = self._stream.read(rows * self.row_bytes)
        return np.frombuffer(data, self._dtype).reshape(rows, *self._dims)


def _type(dtype: np.dtype[Any], dims: tuple[int, ...]) -> ColumnType:
    try:
        return ColumnType(element_type(dtype.base).dtype.name, dims + dtype.shape)
    except InvalidArgumentError:
        kinds = {"U": "text", "S": "text", "O": "Python objects"}
        return ColumnType(kinds.get(dtype.base.kind, str(dtype)), is_numeric=False)


class NpyDecoder(Decoder):
    """A block is a range of rows, or the whole of a column-major array."""

    suffixes, magic = (".npy",), (npy.MAGIC_PREFIX,)

    def survey(self, columns: Sequence[str] | None, decimal: str | None) -> Contents:
        with self._storage.open(self._file) as stream:
            array = _StoredArray(stream, self._file.size)
            array.check_size()
        size = _BLOCK_BYTES // max(1, array.row_bytes) if array.has_whole_rows else array.rows
        starts = range(0, array.rows, max(1, size, array.rows // _MOST_BLOCKS))
        blocks = [Block(min(starts.step, array.rows - start), start) for start in starts]
        return Contents(array.types(UNNAMED), blocks)

    def read(self, block: Block, fields: Sequence[Field], rows: int) -> Generator[Piece]:
        with self._storage.open(self._file) as stream:
            for array in _StoredArray(stream, self._file.size).read(block.start, block.rows, rows):
                yield [array if x.name == UNNAMED else array[x.name] for x in fields]


class NpzDecoder(Decoder):
    """The file is one block, as its arrays may be compressed."""

    suffixes, magic = (".npz",), (b"PK",)

    @contextlib.contextmanager
    def _open(self, names: Sequence[str] | None) -> Iterator[dict[str, _StoredArray]]:
        with self._storage.open(self._file) as stream, zipfile.ZipFile(stream) as archive:
            arrays = {}
            for name, member in npz_members(archive).items():
                try:
                    if names is None or name in names:
                        arrays[name] = _StoredArray(archive.open(member), member.file_size)
                except ValueError as error:
                    raise ValueError(f"column {name!r}: {error}") from None
            yield arrays

    def survey(self, columns: Sequence[str] | None, decimal: str | None) -> Contents:
        with self._open(columns) as arrays:
            types = [pair for name, array in arrays.items() for pair in array.types(name)]
            lengths = {array.rows: name for name, array in arrays.items()}
        if not arrays:
            raise ValueError(
                f"it has no column {columns[0]!r}" if columns else "it holds no arrays"
            )
        if len(lengths) > 1:
            found = ", but ".join(f"column {name!r} has {n:,} rows" for n, name in lengths.items())
            raise ValueError(found)
        return Contents(types, [Block(rows) for rows in lengths])

    def read(self, block: Block, fields: Sequence[Field], rows: int) -> Generator[Piece]:
        with self._open([field.name for field in fields]) as arrays:
            yield from zip(*(arrays[field.name].read(0, block.rows, rows) for field in fields))
