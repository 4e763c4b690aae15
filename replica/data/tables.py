"""Tables: sources made of arrays and files, whose rows can be read in any order."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler.hlo.types import Array
from replica.data import columns
from replica.data.columns import BlockChecksums, Column, Schema, edit_error
from replica.data.files import with_min_copy_age
from replica.data.indexed import IndexedReader, IndexedSource, Settings
from replica.data.mappings import MappedColumn
from replica.data.sources import BatchChunk, BatchReader
from replica.data.stored_arrays import StoredArray, plan_reading
from replica.protocol.messages import FileColumn

MAX_COPIED_BYTES = 256 << 20
_MIN_EPOCHS_TO_COPY = 3  # the first is fed as usual, and a copy costs about as much as another


def repays_a_copy(epochs: int | None) -> bool:
    return epochs is None or epochs >= _MIN_EPOCHS_TO_COPY


class Table(IndexedSource):
    """Columns of equal length.

    Attributes:
        worker_files: One for each column, if the workers read them.
    """

    def __init__(
        self,
        columns: Sequence[Column],
        schema: Schema,
        rows: int,
        settings: Settings,
        worker_files: Sequence[FileColumn] = (),
    ) -> None:
        super().__init__(schema, rows, settings)
        self.columns, self.worker_files = columns, worker_files
        self._order = plan_reading(columns, settings)

    def epoch_rows(self, epoch: int, start: int, stop: int) -> Array:
        if self._order:
            return self._order.input_rows(epoch, start, stop)
        return super().epoch_rows(epoch, start, stop)

    def reader(self) -> BatchReader:
        return _TableReader(self)

    def identity(self) -> dict[str, Any]:
        if not self.columns:  # a number of steps, which may be raised as epochs may
            return {}
        checksums = [columns.sampled_checksum(column) for column in self.columns]
        window = {"shuffle_window": self._order.window_bytes} if self._order else {}
        return {"row count": self.rows, "shuffle": self.seed, **window, "contents": checksums}


class _TableReader(IndexedReader):
    source: Table

    def __init__(self, table: Table) -> None:
        super().__init__(table)
        self._started_at = time.monotonic()
        self._files = {x.file for x in table.columns if isinstance(x, MappedColumn) and x.file}
        self._watched: dict[str, BlockChecksums] = {}  # of mapped columns, by name
        self._large = [x for x in table.columns if x.nbytes >= columns.SAMPLED_BYTES]
        self._consumed_rows, self._consumed = 0, [0] * len(self._large)

    def chunk(self, step: int, count: int) -> BatchChunk:
        self._check_files()
        chunk = self._chunk(step, count)
        for blocks in self._watched.values():
            blocks.add(chunk.rows)
        return chunk

    def sample(self, step: int) -> BatchChunk:
        return self._chunk(step, 1)

    def consumed_checksums(self, steps: int) -> list[int]:
        """One for each column that `identity` only samples, over the rows of the first epoch."""
        table = self.source
        is_whole = steps >= table.steps_per_epoch
        end = table.rows if is_whole else steps * self.schema.batch_size
        if self._large and end > (start := self._consumed_rows):
            is_shuffled = table.seed is not None and not is_whole
            if table.seed is not None and is_whole:  # again, in the order that a disk reads fastest
                start, self._consumed = 0, [0] * len(self._large)
            rows = table.epoch_rows(0, start, end) if is_shuffled else np.arange(start, end)
            pairs = zip(self._large, self._consumed)
            consumed = [_extend_checksum(crc, column, rows) for column, crc in pairs]
            self._check_blocks(rows)  # or a checkpoint would vouch for rows that it never saw
            self._consumed_rows, self._consumed = end, consumed
        return self._consumed

    def watch_for_edits(self, *, calls_user: bool) -> Callable[[], None]:
        in_memory = []
        for leaf, column in zip(self.schema.structure.accessors(), self.source.columns):
            name = leaf.codify("data")
            if isinstance(column, MappedColumn):
                if not (column.file and column.file.shows_every_write()):
                    place = f" in {column.file.path}" if column.file else ""
                    self._watched[name + place] = BlockChecksums(column)
            elif calls_user and isinstance(column, StoredArray):
                self._watched[name] = BlockChecksums(column)
            elif calls_user and isinstance(column, np.ndarray):
                in_memory.append((name, column, columns.memory_checksum(column)))

        def check() -> None:
            self._check_files()
            for column in self.source.columns if calls_user else ():
                if isinstance(column, StoredArray):  # its cache would hide an edit
                    column.set_cache(column.cached_blocks)
            self._check_blocks(None)
            for name, array, checksum in in_memory:
                if columns.memory_checksum(array) != checksum:
                    raise edit_error(name)

        return check

    def _check_files(self) -> None:
        for file in self._files:
            file.check_unchanged()

    def _check_blocks(self, rows: Array | None) -> None:
        for name, blocks in self._watched.items():
            if blocks.has_changed(rows):
                raise edit_error(name)

    def _chunk(self, step: int, count: int) -> BatchChunk:
        table, rows = self.source, self.source.input_rows(step, count)
        repeats = repays_a_copy(table.epochs)
        return BatchChunk(
            table.columns,
            rows,
            rows.nbytes,
            files=self._describe_files if table.worker_files else None,
            is_reread=repeats and step + count - self._first_step > table.steps_per_epoch,
        )

    def _describe_files(self) -> tuple[FileColumn, ...]:
        seconds = time.monotonic() - self._started_at
        return tuple(with_min_copy_age(column, seconds) for column in self.source.worker_files)


def _extend_checksum(checksum: int, column: Column, rows: Array) -> int:
    count = 64 * columns.rows_per_block(column)
    parts = (column[rows[start : start + count]] for start in range(0, len(rows), count))
    return columns.crc32(parts, checksum)
