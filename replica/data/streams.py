"""Streams: iterables of batches, which are read in order."""

from __future__ import annotations

import contextlib
import itertools
import reprlib
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from compiler.errors import FailedPreconditionError, InvalidArgumentError
from compiler.hlo.values import as_host_value
from replica.data.checksums import batch_checksum, watched_checksum
from replica.data.columns import PADDING, Chunk, Columns, Schema
from replica.data.files import MappedFile
from replica.data.sources import Position, Reader, too_short
from replica.data.unread import Unread, unread_of
from replica.trees import leaf_name

_GATHER_SECONDS = 0.02  # a slow stream's batches are sent on after this long


@dataclass(frozen=True)
class Stream:
    """Each item of the source is one global batch."""

    source: Iterable[Any] | Callable[[], Iterable[Any]]
    batch_size: int | None
    epochs: int | None
    drop_remainder: bool
    mapped: ClassVar[Sequence[MappedFile]] = ()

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

    def epoch(self) -> Iterable[Any]:
        source = self.source
        batches = source() if callable(source) and not isinstance(source, Iterable) else source
        if not isinstance(batches, Iterable):
            raise InvalidArgumentError(
                f"the source must return an iterable of batches, got {reprlib.repr(batches)}"
            )
        return batches

    def reader(self) -> Reader:
        return _StreamReader(self)

    def identity(self) -> dict[str, Any]:
        return {"row count": "unknown"}

    def checksums(self) -> dict[str, int]:
        """Of a list's order and of each batch in it, for an `EditWatch`."""
        if not isinstance(batches := self.source, list):
            return {}
        checksums = {"the list of batches": hash(tuple(map(id, batches)))}
        for number, batch in enumerate(batches):
            with contextlib.suppress(InvalidArgumentError):  # that is raised when its turn comes
                arrays = Columns.of(batch, "batch").arrays
                checksums[f"batch {number}"] = hash(tuple(map(watched_checksum, arrays)))
        return checksums


class _Item(NamedTuple):
    epoch: int
    number: int
    value: Any

    def __str__(self) -> str:
        return f"batch {self.number}" + (f" of epoch {self.epoch}" if self.epoch else "")


class _StreamReader:
    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._unread = Unread()  # of the iterator, if the next pass will go on with the same one
        self._items = _items(
            stream.epochs, self._start_epoch if stream.epochs == 1 else stream.epoch
        )
        self._held: _Item | None = None  # taken from the source, and in no chunk yet
        self._error: Exception | None = None  # with which the source ended
        self._fed_epoch = -1
        self._dropped: _Item | None = None
        self._refuses_gaps = False
        self._check_short: Callable[[str], None] | None = None
        self._checksum: int | None = None
        first = self._first()
        size = stream.batch_size or self._unread.batch_size or len(first)
        self.schema = Schema(first.structure, first.rows, size)
        self._least = size if stream.drop_remainder else 1
        self._sample = self._chunk([first], 1) if len(first) <= size else None

    def _start_epoch(self) -> Iterable[Any]:
        if isinstance(batches := self._stream.epoch(), Iterator):
            self._unread = unread_of(batches)
            return self._unread.followed_by(batches)
        return batches

    def _first(self) -> Columns:
        while item := self._peek():
            if batch := _columns(item):
                return batch
            self._skip(item)
        raise InvalidArgumentError(
            "the source gave no rows, so their shape is unknown; an iterator can be used once"
        )

    def read(self, limit: int) -> Chunk | None:
        return self._chunk(self._batches(limit, time.monotonic() + _GATHER_SECONDS), limit)

    def has_more(self) -> bool:
        return self._next_batch() is not None

    def seek(self, position: Position) -> None:
        self._checksum = 0
        for step in range(position.step):
            if (batch := self._next_batch()) is None:
                raise too_short(step, position)
            self._checksum, self._held = batch_checksum(batch, self._checksum), None
        if self._checksum != position.checksum:
            raise FailedPreconditionError(
                f"the source cannot be rewound: its first {position.step:,} batches are not those "
                "that the checkpoint has used; it must give the same each time, so seed any "
                "shuffling"
            )

    def samples(self) -> Sequence[Chunk]:
        return [self._sample] if self._sample else []

    def on_short_batch(self, check: Callable[[str], None]) -> None:
        self._check_short = check

    def refuse_gaps(self) -> None:
        self._refuses_gaps = True

    def give_back(self, chunks: Sequence[Chunk]) -> None:
        unread = self._unread
        if self._held:
            unread.batches.appendleft(self._held.value)
        for chunk in reversed(chunks):
            for rows in chunk.rows[::-1]:
                span = slice(rows[0], rows.max() + 1)
                columns = [column[span] for column in chunk.columns]
                unread.batches.appendleft(self.schema.structure.unflatten(columns))
        if self._error and self._error is not sys.exception():  # the user has not seen it
            unread.error = self._error
        unread.batch_size = self.schema.batch_size
        self._items.close()  # a generator made for this pass can now clean up

    def _batches(self, limit: int, deadline: float) -> Iterator[Columns]:
        for number in range(limit):
            try:
                batch = self._next_batch()
            except Exception:
                if number:
                    return
                raise
            if batch is None:
                return
            yield batch
            self._held = None
            if time.monotonic() > deadline:
                return

    def _chunk(self, batches: Iterable[Columns], limit: int) -> Chunk | None:
        """Copies each batch at once, as a source may fill the same arrays again."""
        size = self.schema.batch_size
        columns = [np.empty((limit * size, *row.dims), row.dtype) for row in self.schema.rows]
        counts: list[int] = []
        checksums = []
        for batch in batches:
            start = len(counts) * size
            for column, array in zip(columns, batch.arrays):
                column[start : start + len(array)] = as_host_value(array)
            counts.append(len(batch))
            if self._checksum is not None:
                self._checksum = batch_checksum(batch, self._checksum)
                checksums.append(self._checksum)
        if not counts:
            return None
        rows = np.arange(len(counts) * size).reshape(-1, size)
        rows[np.arange(size) >= np.array(counts)[:, np.newaxis]] = PADDING
        return Chunk(columns, rows, rows.nbytes + sum(c.nbytes for c in columns), checksums)

    def _next_batch(self) -> Columns | None:
        """The next that is to be fed. It stays held, so its errors are raised at each call."""
        while item := self._peek():
            batch = _columns(item)
            if problem := _misfit(batch, self.schema):
                raise InvalidArgumentError(f"{item}: {problem}")
            if len(batch) >= self._least:
                self._admit(item, len(batch))
                return batch
            self._dropped = item if len(batch) else self._dropped
            self._skip(item)
        return None

    def _admit(self, item: _Item, rows: int) -> None:
        if self._check_short and rows < (size := self.schema.batch_size):
            self._check_short(f"{item} has {rows:,} of {size:,} rows")
        if self._refuses_gaps and self._dropped and self._dropped.epoch == item.epoch:
            raise InvalidArgumentError(
                f"input_order needs every row, but drop_remainder leaves out {self._dropped}, "
                "which is short and not the last; do without one of the two"
            )
        self._fed_epoch = item.epoch

    def _skip(self, item: _Item) -> None:
        if self._stream.epochs is None and item.epoch > self._fed_epoch + 1:
            raise InvalidArgumentError(
                f"every batch of epoch {item.epoch - 1} was empty, or short and left out by "
                "drop_remainder, so a run without end would never take a step"
            )
        self._held = None

    def _peek(self) -> _Item | None:
        if self._error:
            raise self._error
        if self._held is None:
            try:
                self._held = next(self._items, None)
            except Exception as error:
                self._error = error
                raise
        return self._held


def _items(epochs: int | None, start_epoch: Callable[[], Iterable[Any]]) -> Generator[_Item]:
    for epoch in itertools.count() if epochs is None else range(epochs):
        number = -1
        for number, value in enumerate(start_epoch()):
            yield _Item(epoch, number, value)
        if number < 0 and epoch:
            raise InvalidArgumentError(
                f"the source gave no batch in epoch {epoch}; it must start again each time"
            )


def _columns(item: _Item) -> Columns:
    try:
        return Columns.of(item.value, "batch")
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{item}: {error}") from None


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
