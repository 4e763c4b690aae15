"""A list of batches that is read for many epochs, and so is checked and copied only once."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import Array
from replica.data.columns import PADDING, count_rows
from replica.data.sources import BatchChunk, BatchReader, Position, past_end_error
from replica.data.streams import Stream, check_rewound, extend_checksum
from replica.data.tables import MAX_COPIED_BYTES, repays_a_copy
from replica.trees import tree_leaves

_LOADED_BYTES = 4 << 20  # at a time

# A CRC-32 is a polynomial over GF(2), whose constant term is its highest bit.
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31


class BatchList(Stream):
    """A stream of a plain list. It gives what any stream would, with the same checksums."""

    batches: list[object]

    def reader(self) -> BatchReader:
        stream = super().reader()
        with contextlib.suppress(InvalidArgumentError):  # the stream raises that in its turn
            if repays_a_copy(self.epochs) and (epoch := self._load(stream)):
                return _ListReader(stream, epoch)
        return stream

    def _load(self, stream: BatchReader) -> BatchChunk | None:
        """One epoch, if it is small, of arrays, and has no batch to leave out."""
        rows, size, steps = stream.schema.rows, stream.schema.batch_size, len(self.batches)
        batch_bytes = size * sum(row.nbytes for row in rows)
        if not 0 < steps * batch_bytes <= MAX_COPIED_BYTES:
            return None
        if not all(hasattr(leaf, "__dlpack__") for leaf in tree_leaves(self.batches)):
            return None
        columns = [np.empty((steps * size, *row.dims), row.dtype) for row in rows]
        reader, counts = Stream.reader(replace(self, epochs=1)), list[int]()
        while chunk := reader.read(1 + _LOADED_BYTES // batch_bytes):
            for column, part in zip(columns, chunk.columns):
                column[len(counts) * size :][: chunk.rows.size] = part[: chunk.rows.size]
            counts += count_rows(chunk.rows).tolist()
        return BatchChunk.of_batches(columns, counts, size) if len(counts) == steps else None


class _ListReader(BatchReader):
    """Goes round one epoch. `stream` is a reader of the same list, which is never read."""

    def __init__(self, stream: BatchReader, epoch: BatchChunk) -> None:
        self.source, self.schema = stream.source, stream.schema
        self._stream, self._epoch = stream, epoch
        self._step = self._first_step = 0
        self._checksum: int | None = None
        self._short: tuple[int, Callable[[], None]] | None = None  # the first such batch's check

    def read(self, limit: int) -> BatchChunk | None:
        start, end = self._step, self.source.steps
        if self._short and limit and self.has_more():  # it may raise, but only in its turn
            if distance := (self._short[0] - start) % len(self._epoch):
                limit = min(limit, distance)
            else:
                self._short[1]()
                self._short = None
        self._step = start + limit if end is None else min(start + limit, end)
        if not (steps := range(start, self._step)):
            return None
        rows = self._epoch.rows[np.arange(start, self._step) % len(self._epoch)]
        checksums = () if self._checksum is None else list(map(self._extend_checksum, steps))
        is_reread = self._step - self._first_step > len(self._epoch)
        return BatchChunk(self._epoch.columns, rows, rows.nbytes, checksums, is_reread=is_reread)

    def read_in_epoch(self, limit: int, step: int, epoch: int) -> BatchChunk | None:
        return self.read(max(0, min(limit, (epoch + 1) * len(self._epoch) - step)))

    def last_epoch(self, step: int) -> int:
        return max(0, step - 1) // len(self._epoch)

    def has_more(self) -> bool:
        return self._step != self.source.steps

    def close(self, unused: Sequence[BatchChunk]) -> None:
        self._stream.close([])

    def seek(self, position: Position) -> None:
        if (steps := self.source.steps) is not None and position.step > steps:
            raise past_end_error(steps, position)
        epochs, rest = divmod(position.step, len(self._epoch))
        whole = functools.reduce(_join, self._parts)
        parts = [_repeat(whole, epochs), *self._parts[:rest]]
        self._checksum = functools.reduce(_join, parts)[0]
        check_rewound(self._checksum, position)
        self._step = self._first_step = position.step

    def consumed_checksums(self, steps: int) -> list[int]:
        return []

    def samples(self) -> Sequence[BatchChunk]:
        return self._stream.samples()

    def check_batches(self, on_short: Callable[[str], None], *, refuses_gaps: bool) -> None:
        counts, size = count_rows(self._epoch.rows), self.schema.batch_size
        for number in np.flatnonzero(counts < size)[:1]:
            cause = f"batch {number} has {counts[number]:,} of {size:,} rows"
            self._short = int(number), functools.partial(on_short, cause)

    def watch_for_edits(self, *, calls_user: bool) -> Callable[[], None]:
        return self._stream.watch_for_edits(calls_user=calls_user)

    @functools.cached_property
    def _parts(self) -> list[_Checksum]:
        return [self._measure(rows[rows != PADDING]) for rows in self._epoch.rows]

    def _measure(self, rows: Array) -> _Checksum:
        arrays = [column[rows] for column in self._epoch.columns]
        return extend_checksum(0, arrays), _shift(8 + sum(array.nbytes for array in arrays))

    def _extend_checksum(self, step: int) -> int:
        assert self._checksum is not None
        checksum, shift = self._parts[step % len(self._epoch)]
        self._checksum = _multiply(self._checksum, shift) ^ checksum
        return self._checksum


# The CRC of some bytes, and the factor by which they multiply the CRC of any that come before.
_Checksum = tuple[int, int]


def _join(first: _Checksum, second: _Checksum) -> _Checksum:
    return _multiply(first[0], second[1]) ^ second[0], _multiply(first[1], second[1])


def _repeat(part: _Checksum, times: int) -> _Checksum:
    if not times:
        return 0, _ONE
    doubled = _repeat(_join(part, part), times // 2)
    return _join(doubled, part) if times % 2 else doubled


@functools.lru_cache(maxsize=1024)
def _shift(nbytes: int) -> int:
    return _repeat((0, _ONE >> 8), nbytes)[1]


def _multiply(a: int, b: int) -> int:
    product = 0
    for bit in f"{a:032b}":
        if bit == "1":
            product ^= b
        b = b >> 1 ^ _POLYNOMIAL if b & 1 else b >> 1
    return product
