"""Streams: sources made of the user's iterables of batches, which are read in order."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import reprlib
import sys
import threading
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from compiler.errors import FailedPreconditionError, InvalidArgumentError
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value
from replica.data.columns import (
    PADDING,
    Columns,
    LazyColumn,
    Schema,
    crc32,
    edit_error,
    memory_checksum,
)
from replica.data.selection import RaggedPadding, select
from replica.data.sources import BatchChunk, BatchReader, BatchSource, Position, past_end_error
from replica.trees import leaf_name, tree_flatten, tree_map

GATHER_SECONDS = 0.02  # a slow stream's batches are sent on after this long


@dataclass(frozen=True)
class Stream(BatchSource):
    """An iterable of global batches, or a function that returns one for each epoch."""

    batches: Iterable[Any] | Callable[[], Iterable[Any]]
    batch_size: int | None
    epochs: int | None
    drop_remainder: bool
    columns: tuple[str, ...] | None = None
    pad_to: tuple[int, ...] = ()

    @property
    def can_rewind(self) -> bool:
        return not isinstance(self.batches, Iterator)

    @property
    def user_code(self) -> object:
        return self.batches

    @property
    def steps(self) -> int | None:
        try:
            return len(self.batches) * self.epochs  # type: ignore[arg-type, operator]
        except TypeError:
            return None

    def reader(self) -> BatchReader:
        return _StreamReader(self)

    def identity(self) -> dict[str, Any]:
        return {"row count": "unknown"}

    def unshuffle(self, outputs: Sequence[Array], steps: int) -> None:
        """A stream is fed in its own order."""


class _Item(NamedTuple):
    """What the iterable gave, before it is checked, and where."""

    epoch: int
    number: int
    value: Any

    def __str__(self) -> str:
        return f"batch {self.number}" + (f" of epoch {self.epoch}" if self.epoch else "")

    def columns(self) -> Columns:
        if isinstance(self.value, str | os.PathLike):
            raise InvalidArgumentError(
                f"{self} is the path {self.value}; give shards in a list, as sorted(paths) makes"
            )
        try:
            return Columns.of(self.value, "batch")
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{self}: {error}") from None


class _StreamReader(BatchReader):
    source: Stream

    def __init__(self, stream: Stream) -> None:
        self.source = stream
        self._unread = _Unread()  # of the iterator, if the next pass will go on with the same one
        self._items = self._read_epochs()
        if stream.columns or stream.pad_to:
            self._items = _arranged(self._items, stream)
        self._held: _Item | None = None  # taken from the source, and in no chunk yet
        self._error: Exception | None = None  # with which the source ended
        self._fed_epoch = -1
        self._epoch_limit = math.inf  # the last epoch that may be begun for now
        self._dropped: _Item | None = None
        self._refuses_gaps = False
        self._check_short: Callable[[str], None] | None = None
        self._checksum: int | None = None
        first = self._first_batch()
        size = stream.batch_size or self._unread.batch_size or len(first)
        self.schema = Schema(first.structure, first.rows, size, stream.pad_to)
        self._full_types = [(row.dtype, (size, *row.dims)) for row in first.rows]
        self._is_plain = True  # whether all batches so far have been of NumPy's own arrays
        self._least_rows = size if stream.drop_remainder else 1
        self._sample = self._make_chunk([first], 1) if len(first) <= size else None

    def _read_epochs(self) -> Generator[_Item | None]:
        epochs = self.source.epochs
        for epoch in itertools.count() if epochs is None else range(epochs):
            while epoch > self._epoch_limit:
                yield None
            number = -1
            for number, value in enumerate(self._start_epoch()):
                yield _Item(epoch, number, value)
            if number < 0 and epoch:
                raise InvalidArgumentError(
                    f"the source gave no batch in epoch {epoch}; it must start again each time"
                )

    def _start_epoch(self) -> Iterable[Any]:
        source = self.source.batches
        batches = source() if callable(source) and not isinstance(source, Iterable) else source
        if not isinstance(batches, Iterable):
            raise InvalidArgumentError(
                f"the source must return an iterable of batches, got {reprlib.repr(batches)}"
            )
        if self.source.epochs == 1 and isinstance(batches, Iterator):
            self._unread = _unread_of(batches)
            return self._unread.followed_by(batches)
        return batches

    def _first_batch(self) -> Columns:
        while item := self._peek():
            if batch := item.columns():
                return batch
            self._skip(item)
        raise InvalidArgumentError(
            "the source gave no rows, so their shape is unknown; an iterator can be used once"
        )

    def read(self, limit: int) -> BatchChunk | None:
        return self._make_chunk(self._take_batches(limit), limit)

    def read_in_epoch(self, limit: int, step: int, epoch: int) -> BatchChunk | None:
        self._epoch_limit = epoch
        return self.read(limit)

    def last_epoch(self, step: int) -> int:
        return max(0, self._fed_epoch)

    def has_more(self) -> bool:
        return self._next_batch() is not None

    def seek(self, position: Position) -> None:
        self._checksum = 0
        for step in range(position.step):
            if (batch := self._next_batch()) is None:
                raise past_end_error(step, position)
            self._checksum, self._held = extend_checksum(self._checksum, batch.arrays), None
        check_rewound(self._checksum, position)

    def consumed_checksums(self, steps: int) -> list[int]:
        return []

    def samples(self) -> Sequence[BatchChunk]:
        return [self._sample] if self._sample else []

    def check_batches(self, on_short: Callable[[str], None], *, refuses_gaps: bool) -> None:
        self._check_short, self._refuses_gaps = on_short, refuses_gaps

    def watch_for_edits(self, *, calls_user: bool) -> Callable[[], None]:
        """Only a list is watched. Any other iterable is free to make what it likes."""
        if not calls_user or not isinstance(batches := self.source.batches, list):
            return lambda: None
        first = _list_checksums(batches)

        def check() -> None:
            for name, checksum in _list_checksums(batches).items():
                if checksum != first.get(name):
                    raise edit_error(name)

        return check

    def close(self, unused: Sequence[BatchChunk]) -> None:
        unread = self._unread
        if self._held:
            unread.batches.appendleft(self._held.value)
        for chunk in reversed(unused):
            for rows in chunk.rows[::-1]:
                span = slice(rows[0], rows.max() + 1)
                columns = [column[span] for column in chunk.columns]
                unread.batches.appendleft(self.schema.structure.unflatten(columns))
        if self._error and self._error is not sys.exception():  # the user has not seen it
            unread.error = self._error
        unread.batch_size = self.schema.batch_size
        self._items.close()  # a generator made for this pass can now clean up

    def _take_batches(self, limit: int) -> Iterator[Columns]:
        deadline = time.monotonic() + GATHER_SECONDS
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

    def _make_chunk(self, batches: Iterable[Columns], limit: int) -> BatchChunk | None:
        """Copies each batch before it takes the next, as a source may refill the same arrays."""
        size = self.schema.batch_size
        columns = [np.empty((limit * size, *row.dims), row.dtype) for row in self.schema.rows]
        counts: list[int] = []
        checksums = []
        for batch in batches:
            start = len(counts) * size
            for column, array in zip(columns, batch.arrays):
                is_ready = array.dtype == column.dtype
                column[start : start + len(array)] = array if is_ready else as_host_value(array)
            counts.append(len(batch))
            if self._checksum is not None:
                self._checksum = extend_checksum(self._checksum, batch.arrays)
                checksums.append(self._checksum)
        if not counts:
            return None
        rows = np.arange(len(counts) * size).reshape(-1, size)
        rows[np.arange(size) >= np.array(counts)[:, np.newaxis]] = PADDING
        return BatchChunk(columns, rows, rows.nbytes + sum(c.nbytes for c in columns), checksums)

    def _next_batch(self) -> Columns | None:
        """Peeks at the next batch to feed. It stays held, so its errors come at each call."""
        while item := self._peek():
            batch = self._checked(item)
            if len(batch) >= self._least_rows:
                self._admit(item, len(batch))
                return batch
            self._dropped = item if len(batch) else self._dropped
            self._skip(item)
        return None

    def _checked(self, item: _Item) -> Columns:
        schema = self.schema
        leaves, structure = tree_flatten(item.value) if self._is_plain else ([], None)
        types = [(x.dtype, x.shape) for x in leaves if type(x) is np.ndarray]
        if types == self._full_types and structure == schema.structure:  # as most are
            return Columns(leaves, schema.structure, schema.rows)
        self._is_plain = self._is_plain and len(types) == len(leaves)
        if problem := _schema_mismatch(batch := item.columns(), schema):
            raise InvalidArgumentError(f"{item}: {problem}")
        return batch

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
        if self.source.epochs is None and item.epoch > self._fed_epoch + 1:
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
        return self._held if self._held and self._held.epoch <= self._epoch_limit else None


def _arranged(items: Generator[_Item | None], stream: Stream) -> Generator[_Item | None]:
    """The items with only the stream's `columns`, and with its ragged ones padded."""
    padding = RaggedPadding(stream.pad_to[-1]) if stream.pad_to else None
    with contextlib.closing(items):
        for item in items:
            if item is None:
                yield None
                continue
            try:
                value = select(item.value, stream.columns, "batch")
                if padding:
                    value = tree_map(_whole, padding.apply(value, "batch"))
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"{item}: {error}") from None
            yield item._replace(value=value)


def _whole(leaf: Any) -> Any:
    return leaf[:] if isinstance(leaf, LazyColumn) else leaf


def _schema_mismatch(batch: Columns, schema: Schema) -> str:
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


def _list_checksums(batches: list[Any]) -> dict[str, object]:
    """Checksums of a list's order and of each batch in it, by the names that errors give them."""
    checksums: dict[str, object] = {"the list of batches": list(map(id, batches))}
    for number, batch in enumerate(batches):
        with contextlib.suppress(InvalidArgumentError):  # that is raised when its turn comes
            arrays = Columns.of(batch, "batch").arrays
            checksums[f"batch {number}"] = list(map(memory_checksum, arrays))
    return checksums


def extend_checksum(checksum: int, batch: Sequence[Array]) -> int:
    return crc32(batch, zlib.crc32(len(batch[0]).to_bytes(8), checksum))


def check_rewound(checksum: int, position: Position) -> None:
    if checksum != position.checksum:
        raise FailedPreconditionError(
            f"the source cannot be rewound: its first {position.step:,} batches are not those "
            "that the checkpoint has used; it must give the same each time, so seed any shuffling"
        )


@dataclass
class _Unread:
    """What a pass read ahead from an iterator and never used: batches, then perhaps an error."""

    batches: deque[Any] = field(default_factory=deque)
    error: Exception | None = None
    batch_size: int | None = None  # the one that they were read with

    def followed_by(self, iterator: Iterator[Any]) -> Iterator[Any]:
        while self.batches:
            yield self.batches.popleft()
        if error := self.error:
            self.error = None
            raise error
        for batch in iterator:  # noqa: UP028 (`yield from` would close the user's generator)
            yield batch


# By the iterator's id, not by the Dataset, since `Dataset(iterator)` is often written in the call.
_unread: dict[int, _Unread] = {}
_owned: dict[int, Iterator[Any]] = {}  # built-in iterators, which take no weak reference
_lock = threading.Lock()


def _unread_of(iterator: Iterator[Any]) -> _Unread:
    """The record that is kept for an iterator for as long as it lives."""
    with _lock:
        unshared = {0: object()}  # with the reference count of an iterator that the user dropped
        for key in list(_owned):
            if sys.getrefcount(_owned[key]) == sys.getrefcount(unshared[0]):
                del _owned[key], _unread[key]
        if (key := id(iterator)) not in _unread:
            _unread[key] = _Unread()
            try:
                weakref.finalize(iterator, _unread.pop, key)
            except TypeError:
                _owned[key] = iterator
        return _unread[key]
