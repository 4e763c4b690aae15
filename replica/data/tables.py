"""Tables: arrays and files, whose rows can be read in any order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import Array
from replica.data.checksums import (
    SAMPLED_BYTES,
    extended,
    rows_per_block,
    sampled_checksum,
    watched_checksum,
)
from replica.data.columns import PADDING, Chunk, Schema
from replica.data.files import MappedFile, unchanged
from replica.data.sources import Position, Reader, too_short
from replica.protocol.messages import FileColumn


@dataclass(frozen=True)
class Table:
    """Batch k is a function of the seed and of k alone."""

    columns: Sequence[Array]
    schema: Schema
    rows: int
    epochs: int | None
    seed: int | None
    drop_remainder: bool
    mapped: Sequence[MappedFile] = ()  # where any of the columns lie
    files: tuple[FileColumn, ...] = ()  # if workers read the columns for themselves

    @property
    def steps_per_epoch(self) -> int:
        whole, rest = divmod(self.rows, self.schema.batch_size)
        return whole + bool(rest and not self.drop_remainder)

    @property
    def steps(self) -> int | None:
        if self.epochs is None and self.steps_per_epoch:
            return None
        return self.steps_per_epoch * (self.epochs or 0)

    def order(self, epoch: int) -> Array:
        """The shuffled row numbers. NumPy promises that these two classes never change them."""
        random = np.random.RandomState(np.random.PCG64([self.seed or 0, epoch]))
        return random.permutation(self.rows)

    def reader(self) -> Reader:
        return _TableReader(self)

    def identity(self) -> dict[str, Any]:
        if not self.columns:  # a number of steps, which may be raised as epochs may
            return {}
        with unchanged(self.mapped):
            checksums = [sampled_checksum(column) for column in self.columns]
        return {"row count": self.rows, "shuffle": self.seed, "contents": checksums}

    def checksums(self) -> dict[str, int]:
        """Of each column, by name, for an `EditWatch`."""
        with unchanged(self.mapped):
            return {
                leaf.codify("data"): watched_checksum(column)
                for leaf, column in zip(self.schema.structure.accessors(), self.columns)
            }


class ConsumedRows:
    """Checksums of all the rows that a run has read, in the columns that `identity` only samples.

    They grow with the run, so that a short run over a huge file does not read all of it.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._columns = [column for column in table.columns if column.nbytes >= SAMPLED_BYTES]
        self._rows, self._checksums = 0, [0] * len(self._columns)
        self._order: Array | None = None

    def checksums(self, steps: int) -> list[int]:
        """After this many steps, which are no fewer than at the last call."""
        table = self._table
        is_whole = steps >= table.steps_per_epoch
        rows = table.rows if is_whole else steps * table.schema.batch_size
        if self._columns and rows > self._rows:
            if is_whole and table.seed is not None:  # in the order that a disk reads fastest
                self._rows, self._checksums, self._order = 0, [0] * len(self._columns), None
            elif table.seed is not None and self._order is None:
                self._order = table.order(0)
            pairs = zip(self._columns, self._checksums)
            self._checksums = [self._extended(checksum, x, rows) for x, checksum in pairs]
            self._rows = rows
        return self._checksums

    def _extended(self, checksum: int, column: Array, rows: int) -> int:
        stride = 64 * rows_per_block(column)
        for start in range(self._rows, rows, stride):
            block = slice(start, min(start + stride, rows))
            with unchanged(self._table.mapped):
                chosen = column[block if self._order is None else self._order[block]]
                checksum = extended(checksum, chosen)
        return checksum


class _TableReader:
    def __init__(self, table: Table) -> None:
        self.schema = table.schema
        self._table, self._step = table, 0
        self._remainder = table.rows % table.schema.batch_size if table.steps != 0 else 0
        self._shuffled: tuple[int, Array] | None = None

    def read(self, limit: int) -> Chunk | None:
        steps = self._table.steps
        if not (count := limit if steps is None else min(limit, steps - self._step)):
            return None
        self._step += count
        return self._chunk(self._step - count, count)

    def has_more(self) -> bool:
        return self._step != self._table.steps

    def seek(self, position: Position) -> None:
        if (steps := self._table.steps) is not None and position.step > steps:
            raise too_short(steps, position)
        self._step = position.step

    def samples(self) -> Sequence[Chunk]:
        last = self._table.steps_per_epoch - 1
        return [self._chunk(step, 1) for step in ([0, last] if self._remainder else [0])]

    def on_short_batch(self, check: Callable[[str], None]) -> None:
        if self._remainder and not self._table.drop_remainder:
            check(f"{self._table.rows:,} rows do not fill batches of {self.schema.batch_size:,}")

    def refuse_gaps(self) -> None:
        if self._remainder and self._table.drop_remainder and self._table.seed is not None:
            raise InvalidArgumentError(
                f"input_order needs every row, but shuffle with drop_remainder leaves out "
                f"{self._remainder:,} from anywhere in the data; do without one of the two"
            )

    def give_back(self, chunks: Sequence[Chunk]) -> None:
        """The next pass starts from the first row anyway."""

    def _chunk(self, step: int, count: int) -> Chunk:
        table, size = self._table, self.schema.batch_size
        rows, done = np.full(count * size, PADDING), 0
        while done < count:
            epoch, first = divmod(step + done, table.steps_per_epoch)
            last = min(first + count - done, table.steps_per_epoch)
            chosen = self._rows(epoch, first * size, min(last * size, table.rows))
            rows[done * size :][: len(chosen)] = chosen
            done += last - first
        return Chunk(table.columns, rows.reshape(count, size), rows.nbytes, files=table.files)

    def _rows(self, epoch: int, start: int, stop: int) -> Array:
        if self._table.seed is None:
            return np.arange(start, stop)
        if self._shuffled is None or self._shuffled[0] != epoch:
            self._shuffled = epoch, self._table.order(epoch)
        return self._shuffled[1][start:stop]
