"""The two kinds of data: tables, whose rows can be read in any order, and streams of batches."""

from __future__ import annotations

import itertools
import reprlib
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from compiler.errors import FailedPreconditionError, InvalidArgumentError
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value
from replica.frontend.trees import leaf_name
from replica.protocol import FileColumn
from replica.training.chunks import PADDING, Chunk, Columns, Schema

_GATHER_SECONDS = 0.02  # a slow stream's batches are sent on after this long
_CHECKED_BYTES = 256 << 20  # of each column; a larger one is sampled
_CHECKED_BLOCK_BYTES = 1 << 16


class Position(NamedTuple):
    """How many batches have been used. That is all a table needs; a stream is also checked."""

    step: int = 0
    checksum: int = 0


class Reader(Protocol):
    schema: Schema

    def read(self, limit: int) -> Chunk | None:
        """From 1 to `limit` further batches, or None at the end."""

    def seek(self, position: Position) -> None:
        """Goes forward from the start, and keeps what later positions need from here on."""


@dataclass(frozen=True)
class Table:
    """Batch k is a function of the seed and of k alone."""

    columns: Sequence[Array]
    schema: Schema
    rows: int
    epochs: int | None
    seed: int | None
    drop_remainder: bool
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
        checksums = [sampled_checksum(column) for column in self.columns]
        return {"row count": self.rows, "shuffle": self.seed, "contents": checksums}


def sampled_checksum(column: Array) -> int:
    rows = max(1, _CHECKED_BLOCK_BYTES // max(1, column[:1].nbytes))
    stride = rows * (1 + column.nbytes // _CHECKED_BYTES)
    checksum = 0
    for start in range(0, len(column), stride):
        checksum = zlib.crc32(as_host_value(column[start : start + rows]).tobytes(), checksum)
    return checksum


class _TableReader:
    def __init__(self, table: Table) -> None:
        self.schema = table.schema
        self._table, self._step = table, 0
        self._shuffled: tuple[int, Array] | None = None

    def seek(self, position: Position) -> None:
        if (steps := self._table.steps) is not None and position.step > steps:
            raise _too_short(steps, position)
        self._step = position.step

    def read(self, limit: int) -> Chunk | None:
        table, size = self._table, self.schema.batch_size
        count = limit if table.steps is None else min(limit, table.steps - self._step)
        if not count:
            return None
        rows, done = np.full(count * size, PADDING), 0
        while done < count:
            epoch, first = divmod(self._step + done, table.steps_per_epoch)
            last = min(first + count - done, table.steps_per_epoch)
            chosen = self._rows(epoch, first * size, min(last * size, table.rows))
            rows[done * size :][: len(chosen)] = chosen
            done += last - first
        self._step += count
        return Chunk(table.columns, rows.reshape(count, size), rows.nbytes, files=table.files)

    def _rows(self, epoch: int, start: int, stop: int) -> Array:
        if self._table.seed is None:
            return np.arange(start, stop)
        if self._shuffled is None or self._shuffled[0] != epoch:
            self._shuffled = epoch, self._table.order(epoch)
        return self._shuffled[1][start:stop]


@dataclass(frozen=True)
class Stream:
    """Each item of the source is one global batch."""

    source: Iterable[Any] | Callable[[], Iterable[Any]]
    batch_size: int | None
    epochs: int | None
    drop_remainder: bool

    @property
    def can_rewind(self) -> bool:
        return not isinstance(self.source, Iterator)

    @property
    def steps(self) -> int | None:
        """An estimate, for showing progress."""
        try:
            return len(self.source) * self.epochs  # type: ignore[arg-type, operator]
        except TypeError:
            return None

    def items(self) -> Iterator[tuple[str, Any]]:
        """Each batch of each epoch, after the name by which errors call it."""
        for epoch in itertools.count() if self.epochs is None else range(self.epochs):
            number = -1
            for number, item in enumerate(self._started()):
                yield f"batch {number}" + (f" of epoch {epoch}" if epoch else ""), item
            if number < 0 and epoch:
                raise InvalidArgumentError(
                    f"the source gave no batch in epoch {epoch}; it must start again each time"
                )

    def _started(self) -> Iterator[Any]:
        source = self.source
        batches = source() if callable(source) and not isinstance(source, Iterable) else source
        if not isinstance(batches, Iterable):
            raise InvalidArgumentError(
                f"the source must return an iterable of batches, got {reprlib.repr(batches)}"
            )
        return iter(batches)

    def reader(self) -> Reader:
        return _StreamReader(self)

    def identity(self) -> dict[str, Any]:
        return {"row count": "unknown"}


class _StreamReader:
    def __init__(self, stream: Stream) -> None:
        items = stream.items()
        for name, item in items:
            if first := _columns(name, item):
                break
        else:
            raise InvalidArgumentError(
                "the source gave no rows, so their shape is unknown; an iterator can be used once"
            )
        self.schema = Schema(first.structure, first.rows, stream.batch_size or len(first))
        self._least = self.schema.batch_size if stream.drop_remainder else 1
        self._batches = self._checked(itertools.chain([(name, item)], items))
        self._checksum: int | None = None

    def _checked(self, items: Iterator[tuple[str, Any]]) -> Iterator[Columns]:
        for name, item in items:
            batch = _columns(name, item)
            if problem := _misfit(batch, self.schema):
                raise InvalidArgumentError(f"{name}: {problem}")
            if len(batch) >= self._least:
                yield batch

    def seek(self, position: Position) -> None:
        self._checksum, step = 0, 0
        for batch in itertools.islice(self._batches, position.step):
            self._checksum, step = _checksum(batch, self._checksum), step + 1
        if step < position.step:
            raise _too_short(step, position)
        if self._checksum != position.checksum:
            raise FailedPreconditionError(
                f"the source cannot be rewound: its first {step:,} batches are not those that the "
                "checkpoint has used; it must give the same each time, so seed any shuffling"
            )

    def read(self, limit: int) -> Chunk | None:
        """Copies each batch at once, as a source may fill the same arrays again."""
        size, deadline = self.schema.batch_size, time.monotonic() + _GATHER_SECONDS
        columns = [np.empty((limit * size, *row.dims), row.dtype) for row in self.schema.rows]
        counts: list[int] = []
        checksums = []
        for batch in itertools.islice(self._batches, limit):
            start = len(counts) * size
            for column, array in zip(columns, batch.arrays):
                column[start : start + len(array)] = as_host_value(array)
            counts.append(len(batch))
            if self._checksum is not None:
                self._checksum = _checksum(batch, self._checksum)
                checksums.append(self._checksum)
            if time.monotonic() > deadline:
                break
        if not counts:
            return None
        rows = np.arange(len(counts) * size).reshape(-1, size)
        rows[np.arange(size) >= np.array(counts)[:, np.newaxis]] = PADDING
        return Chunk(columns, rows, rows.nbytes + sum(c.nbytes for c in columns), checksums)


def _columns(name: str, item: Any) -> Columns:
    try:
        return Columns.of(item, "batch")
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{name}: {error}") from None


def _misfit(batch: Columns, schema: Schema) -> str:
    if batch.structure != schema.structure:
        now, then = batch.structure.unflatten(batch.rows), schema.structure.unflatten(schema.rows)
        return f"its rows are {now}, but those of the first batch are {then}"
    for number, (found, first) in enumerate(zip(batch.rows, schema.rows)):
        if found != first:
            name = leaf_name("batch", schema.structure, number)
            return f"{name} has rows of {found}, but in the first batch they are {first}"
    if len(batch) > schema.batch_size:
        return (
            f"it has {len(batch):,} rows, but the batch size is {schema.batch_size:,}; set "
            "batch_size to the largest batch, or if these are columns, give them as a tuple"
        )
    return ""


def _checksum(batch: Columns, checksum: int) -> int:
    checksum = zlib.crc32(len(batch).to_bytes(8), checksum)
    for array in batch.arrays:
        checksum = zlib.crc32(as_host_value(array).tobytes(), checksum)
    return checksum


def _too_short(steps: int, position: Position) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"the checkpoint is at step {position.step:,}, but the data ends after {steps:,} batches"
    )
