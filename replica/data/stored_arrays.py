"""Arrays that stay on disk, such as HDF5's and Zarr's, read a block of rows at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler.errors import FailedPreconditionError, InvalidArgumentError
from compiler.hlo.types import Array
from replica.data.columns import Column, LazyColumn
from replica.data.indexed import Settings
from replica.data.order import BlockOrder

# Checkpoints count on the order that these two give.
_FULL_SHUFFLE_BYTES = 256 << 20  # the most of arrays in chunks, which must then all be cached
_BLOCK_BYTES = 1 << 20

_BLOCKS_UNDER_WAY = 40  # one for each stratum of a `BlockOrder`, and a few to spare


def is_stored_array(value: Any) -> bool:
    """Whether it has `chunks`, and they are not those of a lazy computation, as Dask's are."""
    if not hasattr(type(value), "chunks") or not isinstance(getattr(value, "dtype", 0), np.dtype):
        return False
    return bool(value.shape) and all(isinstance(size, int) for size in value.chunks or ())


def stored_columns(array: Any) -> StoredArray | dict[str, StoredArray]:
    """The array as a column, or if it holds records, a dict with one for each field."""
    names = array.dtype.names
    return {name: StoredArray(array, name) for name in names} if names else StoredArray(array)


class StoredArray(LazyColumn):
    """An array on disk, or one field of its records, with a cache of decoded blocks."""

    def __init__(self, array: Any, field: str | None = None) -> None:
        dtype = array.dtype if field is None else array.dtype[field]
        super().__init__((*array.shape, *dtype.shape), dtype.base)
        self._array, self._field, self.is_chunked = array, field, bool(array.chunks)
        chunk_rows = array.chunks[0] if self.is_chunked else 1
        chunk_bytes = chunk_rows * array.dtype.itemsize * math.prod(array.shape[1:])
        self.block_rows: int = chunk_rows * max(1, _BLOCK_BYTES // max(1, chunk_bytes))
        self.set_cache(2)

    def set_cache(self, blocks: int) -> None:
        """Empties the cache, and gives it room for so many blocks. With none, rows are picked."""
        self.cached_blocks = blocks
        self._block = functools.lru_cache(blocks)(self._read_block)

    def take(self, rows: Array) -> Array:
        if not self.cached_blocks:
            wanted, places = np.unique(rows, return_inverse=True)
            is_dense = wanted[-1] - wanted[0] < 2 * len(wanted)
            found = self._read(slice(wanted[0], wanted[-1] + 1) if is_dense else wanted)
            picked: Array = found[rows - wanted[0] if is_dense else places]
            return picked
        taken = np.empty((len(rows), *self.shape[1:]), self.dtype)
        blocks, within = np.divmod(rows, self.block_rows)
        order = np.argsort(blocks, kind="stable")
        for group in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
            taken[group] = self._block(int(blocks[group[0]]))[within[group]]
        return taken

    def _read_block(self, number: int) -> Array:
        return self._read(slice(number * self.block_rows, (number + 1) * self.block_rows))

    def _read(self, rows: slice | Array) -> Array:
        first, last = (rows.start, rows.stop - 1) if isinstance(rows, slice) else rows[[0, -1]]
        try:
            values = np.asarray(self._array[rows])
        except Exception as error:
            place = f"rows {first:,} to {min(last, len(self) - 1):,} of {self._array!r}"
            raise InvalidArgumentError(f"{place} cannot be read: {error}") from error
        if self._array.shape[0] != len(self):
            raise FailedPreconditionError(f"{self._array!r} was resized during the run")
        return values if self._field is None else values[self._field]


def plan_reading(columns: Sequence[Column], settings: Settings) -> BlockOrder | None:
    """Sizes the stored arrays' caches. Returns an order if a full shuffle would outgrow them."""
    stored = [column for column in columns if isinstance(column, StoredArray)]
    if settings.seed is None or not stored or not (rows := len(stored[0])):
        return None
    chunked = [column for column in stored if column.is_chunked]
    if sum(column.nbytes for column in chunked) <= _FULL_SHUFFLE_BYTES:
        fits = sum(column.nbytes for column in stored) <= _FULL_SHUFFLE_BYTES
        for column in stored:
            column.set_cache(-(-rows // column.block_rows) if fits or column.is_chunked else 0)
        return None
    size = max(chunked, key=lambda column: column.nbytes).block_rows
    row_bytes = sum(column.nbytes for column in stored) // rows
    blocks = np.diff([*range(0, rows, size), rows])
    order = BlockOrder(blocks, row_bytes, settings.batch_size, settings.seed, settings.window_bytes)
    window_blocks = rows // order.windows // size + _BLOCKS_UNDER_WAY
    for column in stored:  # one whose blocks do not line up with the order's needs two for each
        per_block = -(-size // column.block_rows) + bool(column.block_rows % size)
        column.set_cache(window_blocks * per_block)
    return order
