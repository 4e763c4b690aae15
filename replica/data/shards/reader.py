"""`ShardReader`: one replica's rows of any step, decoded a window ahead."""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import TypeAlias

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from replica import machine
from replica.data.ragged import RowError
from replica.data.shards.conversion import to_leaves
from replica.data.shards.description import Block, Description, Field, Shard
from replica.data.shards.formats import DECODERS
from replica.data.shards.formats.decoder import Decoder, Piece
from replica.data.shards.storage import Storage, is_local, public_name
from replica.data.windows import Extent
from transport.threads import become_service_thread

# A large block is decoded in pieces, of this much for each column, as each costs a few calls.
_COLUMN_PIECE_BYTES, _MOST_PIECE_BYTES = 512 << 10, 4 << 20
_WHOLE_PIECES = 2  # a block of so few is decoded at once, as its open pages would be as large
_KEPT_DECODERS = 64  # each holds what it has parsed of its file, such as a footer
_MOST_THREADS = 8
_ALIGNMENT = 64

_WindowKey: TypeAlias = tuple[int, int]  # an epoch, and a window of it


class ShardReader:
    """Reads the rows that one replica has of each global batch. One thread at a time may call it.

    Args:
        description: From `BatchReader.leave_to_workers`.
        threads: That decode. By default, a replica's share of this process's cores.
    """

    def __init__(
        self, description: bytes | Description, replica: int, replicas: int, threads: int = 0
    ) -> None:
        data = Description.decode(description) if isinstance(description, bytes) else description
        self._data, self._order = data, data.order()
        width = -(-data.batch_size // replicas)
        self._slots = range(replica * width, (replica + 1) * width)
        whole, rest = divmod(self._order.rows, data.batch_size)
        self._steps_per_epoch = whole + bool(rest and not data.drop_remainder)
        is_away = machine.host_name() != data.host
        self._storage = Storage(data.storage_options, data.listed_at if is_away else None)
        counts = [len(shard.blocks) for shard in data.shards]
        self._first_blocks = np.cumsum([0, *counts])
        # Not a method, as a cycle would keep files open.
        make_decoder = functools.partial(_make_decoder, self._storage, data.shards)
        self._decoder = functools.lru_cache(_KEPT_DECODERS)(make_decoder)
        most_steps = self._steps_per_epoch // self._order.windows + 2
        self._buffers = _WindowBuffers(data.leaves, most_steps, width)
        piece_bytes = min(_COLUMN_PIECE_BYTES * len(data.fields), _MOST_PIECE_BYTES)
        self._piece_rows = max(1, piece_bytes // max(1, data.row_bytes))
        self._cursors: dict[int, _Cursor] = {}  # by stratum
        self._windows: dict[_WindowKey, tuple[Future[list[Array]], threading.Event]] = {}
        if not all(is_local(shard.file.url) for shard in data.shards):
            threads = _MOST_THREADS  # they mostly wait
        threads = threads or max(1, min(machine.usable_cores() // replicas, _MOST_THREADS))
        self._loader = ThreadPoolExecutor(1, "replica-shards", become_service_thread)
        self._threads = threads

    def read(self, step: int, limit: int, *, reads_ahead: bool = True) -> tuple[Array, ...]:
        """Returns from 1 to `limit` batches, from a step that is counted over all epochs.

        First comes the number of real rows in each, and then each leaf, by step and row.
        """
        if not self._steps_per_epoch:
            raise InvalidArgumentError(f"there is no step {step:,}, as the data has no batches")
        epoch, step = divmod(step, self._steps_per_epoch)
        window = self._order.window_of(step)
        wanted = [(epoch, window)]
        if reads_ahead and window + 1 < self._order.windows:
            wanted.append((epoch, window + 1))
        elif reads_ahead and epoch + 1 != self._data.epochs:
            wanted.append((epoch + 1, 0))
        self._want(wanted)
        leaves, steps = self._windows[epoch, window][0].result(), self._order.steps_of(window)
        stop = min(step + limit, steps.stop, self._steps_per_epoch)
        own = slice(step - steps.start, stop - steps.start)
        return self._counts(np.arange(step, stop)), *(leaf[own] for leaf in leaves)

    def _counts(self, steps: Array) -> Array:
        """How many of this replica's rows are real, at some steps of an epoch."""
        size = self._data.batch_size
        rows = np.minimum(self._order.rows - steps * size, size)
        counts: Array = np.clip(rows - self._slots.start, 0, len(self._slots)).astype(np.int32)
        return counts

    def close(self) -> None:
        """Stops reading ahead, without waiting for the piece that is being decoded."""
        self._want([])
        self._loader.shutdown(wait=False, cancel_futures=True)

    def _want(self, keys: Sequence[_WindowKey]) -> None:
        for key in self._windows.keys() - keys:
            self._windows.pop(key)[1].set()
        for key in keys:
            if key not in self._windows:
                cancelled = threading.Event()
                self._windows[key] = self._loader.submit(self._load, *key, cancelled), cancelled

    def _load(self, epoch: int, window: int, cancelled: threading.Event) -> list[Array]:
        """A window's leaves, indexed by step and slot."""
        part, steps = self._order.part(epoch, window, self._slots), self._order.steps_of(window)
        strata = [[*x] for _, x in itertools.groupby(part.extents, lambda extent: extent.stratum)]
        for stratum in self._cursors.keys() - {extent.stratum for extent in part.extents}:
            del self._cursors[stratum]

        def decode(extents: list[Extent]) -> list[list[Array]]:
            return [piece for extent in extents for piece in self._decode(extent, cancelled)]

        try:
            with ThreadPoolExecutor(self._threads, "replica-decode", become_service_thread) as pool:
                run = pool.map if self._threads > 1 else map
                pieces = [piece for found in run(decode, strata) for piece in found]
                leaves = self._buffers.allocate(len(steps))
                list(run(part.place, leaves, zip(*pieces)))
        except BaseException:
            self._cursors.clear()
            raise
        most, last = self._counts(np.array([steps[0], steps[-1]]))
        for leaf in leaves:
            leaf[:, most:] = leaf[-1, last:] = np.zeros((), leaf.dtype)
        return leaves

    def _decode(self, extent: Extent, cancelled: threading.Event) -> Iterator[list[Array]]:
        cursor = self._cursors.get(extent.stratum)
        if cursor is None or not cursor.can_reach(extent.start):
            cursor = self._cursors[extent.stratum] = self._open(extent.start)
        yield from cursor.read(extent.start, extent.stop, cancelled)
        if not cursor.can_reach(extent.stop):
            del self._cursors[extent.stratum]

    def _open(self, row: int) -> _Cursor:
        starts = self._order.block_starts
        block = int(np.searchsorted(starts, row, "right")) - 1
        number = int(np.searchsorted(self._first_blocks, block, "right")) - 1
        shard, first = self._data.shards[number], int(self._first_blocks[number])
        return _Cursor(
            self._storage,
            self._decoder(number),
            shard,
            shard.blocks[block - first],
            self._data.fields,
            start=int(starts[block]),
            file_start=int(starts[first]),
            piece_rows=self._piece_rows,
        )


def _make_decoder(storage: Storage, shards: Sequence[Shard], number: int) -> Decoder:
    shard = shards[number]
    return DECODERS[shard.format](storage, shard.file, shard.dialect)


class _WindowBuffers:
    """Reuses the memory of a window once no view of it is left, as new pages are slow to get."""

    def __init__(self, rows: Sequence[Shape], most_steps: int, width: int) -> None:
        self._rows, self._width = rows, width
        sizes = (-(-most_steps * width * row.nbytes // _ALIGNMENT) * _ALIGNMENT for row in rows)
        self._offsets = [0, *itertools.accumulate(sizes)]
        self._free = deque[Array](maxlen=1)

    def allocate(self, steps: int) -> list[Array]:
        """An array for each leaf, indexed by step and slot."""
        memory = self._free.pop() if self._free else np.empty(self._offsets[-1], np.uint8)
        base = np.frombuffer(memory.data, np.uint8)  # of every view, unlike a view of `memory`
        weakref.finalize(base, self._free.append, memory)
        return [
            np.ndarray((steps, self._width, *row.dims), row.dtype, base, offset)
            for row, offset in zip(self._rows, self._offsets)
        ]


class _Cursor:
    """A block that is being decoded, and its latest piece. Rows are numbered over all shards."""

    def __init__(
        self,
        storage: Storage,
        decoder: Decoder,
        shard: Shard,
        block: Block,
        fields: Sequence[Field],
        *,
        start: int,
        file_start: int,
        piece_rows: int,
    ) -> None:
        self._storage, self._shard, self._fields = storage, shard, fields
        self._file_start, self._end = file_start, start + block.rows
        stored = [field for field, value in zip(fields, shard.partition) if value is None]
        piece_rows = block.rows if block.rows <= _WHOLE_PIECES * piece_rows else piece_rows
        self._pieces = decoder.read(block, stored, piece_rows)
        self._piece: Piece = ()
        self._start = self._stop = start  # of the piece
        self._leaves: list[Array] = []  # some of its rows, converted
        self._converted, self._most_converted = range(0), piece_rows

    def can_reach(self, row: int) -> bool:
        return self._start <= row < self._end

    def read(self, start: int, stop: int, cancelled: threading.Event) -> Iterator[list[Array]]:
        """Yields the leaves of a range of rows, in parts."""
        while start < stop:
            while self._stop <= start:
                if cancelled.is_set():
                    raise CancelledError
                self._advance()
            if start not in self._converted:  # for later windows too, as each call costs time
                self._converted = range(start, min(start + self._most_converted, self._stop))
                self._leaves = self._convert(start, self._converted.stop)
            first = self._converted.start
            part = [leaf[start - first : stop - first] for leaf in self._leaves]
            is_last = first < start and self._converted.stop <= stop
            # As a view, it would hold the whole piece in memory beside the next.
            yield [leaf.copy() for leaf in part] if is_last else part
            start = self._converted.stop

    def _advance(self) -> None:
        first, last = self._stop - self._file_start, self._end - self._file_start - 1
        with self._storage.reading(self._shard.file, f", rows {first:,} to {last:,},"):
            self._piece, self._leaves, self._converted = (), [], range(0)
            if (piece := next(self._pieces, None)) is None:
                raise ValueError("they are missing")
            self._piece, self._start, self._stop = piece, self._stop, self._stop + len(piece[0])
            if self._stop >= self._end:
                self._pieces.close()
            self._storage.check_unchanged(self._shard.file)

    def _convert(self, start: int, stop: int) -> list[Array]:
        leaves, columns = [], iter(self._piece)
        for field, value in zip(self._fields, self._shard.partition):
            if value is not None:
                dtype = field.row.dtype
                constant = value.lower() == "true" if dtype.kind == "b" else dtype.type(value)
                leaves.append(np.full(stop - start, constant, dtype))
                continue
            try:
                leaves += to_leaves(next(columns)[start - self._start : stop - self._start], field)
            except RowError as error:
                name, row = public_name(self._shard.file.url), start - self._file_start + error.row
                raise InvalidArgumentError(
                    f"{name}, column {field.name!r}, row {row:,} {error.problem}"
                ) from None
        return leaves
