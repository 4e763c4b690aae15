"""`Description`: all that a process needs to read a sharded dataset, as plain values."""

from __future__ import annotations

from dataclasses import dataclass, field

import msgpack
import numpy as np

from compiler.hlo.shape import Shape
from compiler.runtime.serialization import from_plain, to_plain
from replica.data.order import BlockOrder


@dataclass(frozen=True)
class File:
    """A file as the client saw it.

    Attributes:
        url: An absolute path, or a URL that may hold credentials.
        version: Changes when the file is written: an ETag, or an inode and a time.
        checksum: Of the ends of a local file, by which another host knows its copy.
    """

    url: str = field(repr=False)
    size: int
    version: str
    checksum: int = 0


@dataclass(frozen=True)
class Dialect:
    """How a CSV file is written."""

    delimiter: str
    decimal: str
    names: tuple[str, ...]


@dataclass(frozen=True)
class Block:
    """Rows that are decoded from their start: a row group, a record batch or a range of bytes.

    Attributes:
        start: The number of the row group or batch, or else the offset of the first byte.
    """

    rows: int
    start: int = 0
    stop: int = 0


@dataclass(frozen=True)
class Shard:
    """A file and its blocks, none of which is empty.

    Attributes:
        partition: For each field, its value if a folder's name gives it, as `day=3` does.
    """

    file: File
    format: str
    blocks: tuple[Block, ...]
    dialect: Dialect | None = None
    partition: tuple[str | None, ...] = ()


@dataclass(frozen=True)
class Field:
    """A column that is read, and the shape of a row of it, padded if it is ragged."""

    name: str
    row: Shape
    is_ragged: bool = False

    @property
    def leaves(self) -> list[Shape]:
        return [self.row, Shape(np.int32, ())] if self.is_ragged else [self.row]


@dataclass(frozen=True)
class Description:
    """A sharded dataset and its order. It may hold credentials, so it is never stored or logged.

    Attributes:
        fields: In the order of a batch's leaves.
        storage_options: For fsspec, as JSON.
        host: Where the files were listed. Other hosts may have copies of local ones.
        listed_at: When, in seconds since 1970.
    """

    shards: tuple[Shard, ...]
    fields: tuple[Field, ...]
    batch_size: int
    seed: int | None
    window_bytes: int | None
    drop_remainder: bool
    epochs: int | None
    storage_options: str = field(repr=False)
    host: str
    listed_at: float

    @property
    def leaves(self) -> list[Shape]:
        return [leaf for column in self.fields for leaf in column.leaves]

    @property
    def row_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in self.leaves)

    def order(self) -> BlockOrder:
        rows = np.array([block.rows for shard in self.shards for block in shard.blocks], np.int64)
        return BlockOrder(rows, self.row_bytes, self.batch_size, self.seed, self.window_bytes)

    def encode(self) -> bytes:
        encoded: bytes = msgpack.packb(to_plain(self, Description, []))
        return encoded

    @staticmethod
    def decode(encoded: bytes) -> Description:
        return from_plain(msgpack.unpackb(encoded), Description)
