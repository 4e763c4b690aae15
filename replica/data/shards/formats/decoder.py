"""`Decoder`: what each kind of file provides."""

from __future__ import annotations

import abc
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias

from replica.data.shards.conversion import ColumnType
from replica.data.shards.description import Block, Dialect, Field, File
from replica.data.shards.storage import Storage, public_name

# Consecutive rows: for each field that was asked for, an array of Arrow's or NumPy's.
Piece: TypeAlias = Sequence[Any]

UNNAMED = ""  # the one column of a file that holds a plain array


@dataclass(frozen=True)
class Contents:
    """What a survey finds in a file.

    Attributes:
        values: For a column of lists, the number of values in them all, if the file records it.
    """

    types: Sequence[tuple[str, ColumnType]]
    blocks: Sequence[Block]
    dialect: Dialect | None = None
    values: Mapping[str, int] = field(default_factory=dict)


class Decoder(abc.ABC):
    """Decodes one file, from any number of threads."""

    suffixes: ClassVar[tuple[str, ...]]
    magic: ClassVar[tuple[bytes, ...]]

    def __init__(self, storage: Storage, file: File, dialect: Dialect | None = None) -> None:
        self._storage, self._file, self._dialect = storage, file, dialect
        self._name = public_name(file.url)

    @abc.abstractmethod
    def survey(self, columns: Sequence[str] | None, decimal: str | None) -> Contents:
        """Finds the file's columns and blocks. It may pass over columns other than those named."""

    @abc.abstractmethod
    def read(self, block: Block, fields: Sequence[Field], rows: int) -> Generator[Piece]:
        """Decodes a block in pieces, of about this many rows if the format leaves the choice."""
