"""Checksums of data, by which a run knows that it is still reading the same."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Iterable

import numpy as np

from compiler.errors import FailedPreconditionError
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value
from replica.data.columns import PADDING, Column

# Checkpoints hold checksums that were made with these two.
SAMPLED_BYTES = 256 << 20
_BLOCK_BYTES = 1 << 16

_UNSEEN = -1  # in place of a checksum


def rows_per_block(column: Column) -> int:
    return max(1, _BLOCK_BYTES // max(1, column.nbytes // max(1, len(column))))


def crc32(arrays: Iterable[Array], checksum: int = 0) -> int:
    """Extends a CRC-32 by the arrays' elements, row-major and in this machine's byte order."""
    for array in arrays:
        checksum = zlib.crc32(as_host_value(array).tobytes(), checksum)
    return checksum


def sampled_checksum(column: Column) -> int:
    """The CRC of a whole column, or from `SAMPLED_BYTES` on, of evenly spaced blocks of it."""
    rows = rows_per_block(column)
    starts = range(0, len(column), rows * (1 + column.nbytes // SAMPLED_BYTES))
    return crc32(column[start : start + rows] for start in starts)


def memory_checksum(array: Array) -> int:
    """The CRC of an array. If its rows overlap, as sliding windows do, of the bytes under them."""
    low, high = np.lib.array_utils.byte_bounds(array)
    if high - low < array.nbytes:
        return zlib.crc32((ctypes.c_char * (high - low)).from_address(low))
    rows = rows_per_block(array)
    return crc32(array[start : start + rows] for start in range(0, len(array), rows))


class BlockChecksums:
    """The checksums of those blocks of a column from which a run has read.

    They grow with the run, so that a short run over a huge file does not read all of it.
    """

    def __init__(self, column: Column) -> None:
        self._column, self._rows = column, rows_per_block(column)
        self._checksums = np.full(-(-len(column) // self._rows), _UNSEEN)
        self._unseen = len(self._checksums)

    def add(self, rows: Array) -> None:
        """Takes the checksums of any new blocks. It must be called before the rows are read."""
        if self._unseen:
            blocks = rows[rows != PADDING] // self._rows
            for block in np.unique(blocks[self._checksums[blocks] == _UNSEEN]).tolist():
                self._checksums[block] = self._measure(block)
                self._unseen -= 1

    def has_changed(self, rows: Array | None = None) -> bool:
        """Reads the known blocks again: those that hold these rows, or else all."""
        blocks = np.arange(len(self._checksums)) if rows is None else np.unique(rows // self._rows)
        known = blocks[self._checksums[blocks] != _UNSEEN].tolist()
        return any(self._measure(block) != self._checksums[block] for block in known)

    def _measure(self, block: int) -> int:
        return crc32([self._column[block * self._rows : (block + 1) * self._rows]])


def edit_error(name: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{name} was changed during the run, which reads rows ahead of the step. Change it between "
        "calls of run_steps, or give the Dataset a function that makes each epoch's batches"
    )
