"""Checksums of data, by which a run knows that it is still reading the same."""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable, Mapping

import numpy as np

from compiler.errors import FailedPreconditionError
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value
from replica.data.columns import Columns
from replica.data.files import memmap_behind

# Checkpoints hold checksums that were made with these two.
SAMPLED_BYTES = 256 << 20
_BLOCK_BYTES = 1 << 16

_WATCHED_BYTES = 16 << 20  # of a mapped file, which may be far larger than memory
_WORK_PER_CHECK = 20  # times as long as the check takes


def rows_per_block(column: Array) -> int:
    return max(1, _BLOCK_BYTES // max(1, column[:1].nbytes))


def extended(checksum: int, array: Array) -> int:
    return zlib.crc32(as_host_value(array).tobytes(), checksum)


def sampled_checksum(column: Array, limit: int = SAMPLED_BYTES) -> int:
    """Of a whole column of under `limit` bytes, and of evenly spaced blocks of a larger one."""
    rows, checksum = rows_per_block(column), 0
    for start in range(0, len(column), rows * (1 + column.nbytes // limit)):
        checksum = extended(checksum, column[start : start + rows])
    return checksum


def watched_checksum(column: Array) -> int:
    """Of all of a column in memory. One whose rows overlap, as sliding windows do, is sampled."""
    low, high = np.lib.array_utils.byte_bounds(column)
    spanned = high - low + 1 if memmap_behind(column) is None else 0
    return sampled_checksum(column, max(_WATCHED_BYTES, spanned))


def batch_checksum(batch: Columns, checksum: int) -> int:
    checksum = zlib.crc32(len(batch).to_bytes(8), checksum)
    for array in batch.arrays:
        checksum = extended(checksum, array)
    return checksum


class EditWatch:
    """Refuses changes to a source's arrays during a run.

    Rows are read ahead of the step, so which steps saw a change would depend on timing.
    """

    def __init__(self, take_checksums: Callable[[], Mapping[str, int]]) -> None:
        self._take_checksums, self._due = take_checksums, 0.0
        self._checksums = self._measure()

    def check_if_due(self) -> None:
        if time.monotonic() >= self._due:
            self.check()

    def check(self) -> None:
        for name, checksum in self._measure().items():
            if checksum != self._checksums.get(name):
                raise FailedPreconditionError(
                    f"{name} was changed during the run, which reads rows ahead of the step. "
                    "Change it between calls of run_steps, or give the Dataset a function that "
                    "makes each epoch's batches"
                )

    def end(self) -> None:
        """The last check, after which no row is read."""
        self.check()
        self._take_checksums = dict

    def _measure(self) -> Mapping[str, int]:
        start = time.monotonic()
        checksums = self._take_checksums()
        self._due = start + _WORK_PER_CHECK * (time.monotonic() - start)
        return checksums
