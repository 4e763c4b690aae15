"""Reads rows from memory-mapped files that another program may change or truncate meanwhile."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import itertools
import operator
import os
import time
import weakref
from pathlib import Path
from typing import Any, Self

import numpy as np

from compiler.errors import FailedPreconditionError
from compiler.hlo.types import Array
from replica.data.columns import PADDING, Column

# A write through a mapping moves the timestamps only if its page is clean. Linux writes a dirty
# page back within about half this long.
_WRITEBACK_SECONDS = 60
_SCRATCH_BYTES = 1 << 20  # small enough to stay in the cache
_IOV_MAX = 1024

_attributes = operator.attrgetter("st_nlink", "st_mode", "st_uid", "st_gid")
_pwritev = ctypes.CDLL(None, use_errno=True).pwritev
_pwritev.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
_pwritev.restype = ctypes.c_ssize_t


class OpenFile:
    """A file that is held open, and its status, by which writes to it are noticed.

    Args:
        is_writable: Whether the user may write to it between runs, so that only its size counts.
    """

    def __init__(self, path: Path, *, is_writable: bool = False) -> None:
        self.path, self._is_writable = path, is_writable
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.status, self._was_at_path = os.fstat(self.descriptor), True

    def __reduce__(self) -> tuple[type[Self], tuple[Path]]:
        return type(self), (self.path,)

    def seconds_since_change(self) -> float:
        return time.time() - self.status.st_ctime

    def shows_every_write(self) -> bool:
        """Whether `has_changed` can be relied on from now on."""
        with contextlib.suppress(OSError):
            fcntl.fcntl(self.descriptor, fcntl.F_GET_SEALS)
            return False  # only tmpfs has seals, and its pages are never written back
        return not self._is_writable and self.seconds_since_change() > _WRITEBACK_SECONDS

    def is_at_path(self) -> bool:
        """Whether it has been neither renamed, replaced nor removed."""
        try:
            return os.path.samestat(self.status, self.path.stat())
        except OSError:
            return False

    def has_changed(self) -> bool:
        """Whether it was written to, even by a program that then put its modification time back."""
        then, now = self.status, os.fstat(self.descriptor)
        if self._is_writable or now.st_size != then.st_size:
            return now.st_size != then.st_size
        if now.st_mtime_ns != then.st_mtime_ns:
            return True
        if now.st_ctime_ns != then.st_ctime_ns:  # which renames, links and chmod move too
            is_at_path = self.is_at_path()
            if (is_at_path, _attributes(now)) == (self._was_at_path, _attributes(then)):
                return True
            self.status, self._was_at_path = now, is_at_path
        return False

    def check_unchanged(self) -> None:
        if self.has_changed():
            raise FailedPreconditionError(
                f"{self.path} was written to while a Dataset was using it; save new data under "
                "another name, or open it again afterwards"
            )


class MappedColumn:
    """A column in a mapped file. Each read is a copy, after which the file is checked for writes.

    Attributes:
        file: None if no name led to the user's mapping, so that it could not be opened.
    """

    def __init__(self, array: Array, file: OpenFile | None) -> None:
        self._array, self.file, self.nbytes = array, file, array.nbytes

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, rows: slice | Array) -> Array:
        try:
            if isinstance(rows, slice):
                if self._array.flags.c_contiguous:  # it is one piece, like a row of a larger array
                    return _copy_rows(self._array[np.newaxis, rows], np.zeros((), int))
                rows = np.arange(*rows.indices(len(self)))
            if rows.size and not PADDING <= rows.min() <= rows.max() < len(self) > 0:
                raise IndexError(f"expected row numbers below {len(self):,}")
            return _copy_rows(self._array, np.maximum(rows, 0))
        except OSError as error:
            name = self.file.path if self.file else "a mapped file"
            raise FailedPreconditionError(
                f"{name} was cut short or cannot be read: {error.strerror}"
            ) from None
        finally:
            if self.file:
                self.file.check_unchanged()


def memmap_behind(array: Any) -> np.memmap[Any, Any] | None:
    """The mapping of a file that an array is a view of."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and array.mode:
            return array
        array = array.base
    return None


def as_column(array: Array, files: dict[str, OpenFile]) -> Column:
    """The array, or a `MappedColumn` if the user has mapped it, as `np.load(mmap_mode="r")` does.

    `files` holds those opened so far, by path, and gains any new one.
    """
    if (mapping := memmap_behind(array)) is None:
        return array
    if (path := str(mapping.filename or "")) and path not in files:
        with contextlib.suppress(OSError):
            files[path] = OpenFile(Path(path), is_writable=mapping.mode != "r")
    return MappedColumn(array, files.get(path))


def _copy_rows(array: Array, rows: Array) -> Array:
    """Returns `array[rows]` for any strides, without touching the array's memory."""
    axes, piece_bytes = list(zip(array.shape, array.strides))[1:], array.itemsize
    while axes and (axes[-1][0] == 1 or axes[-1][1] == piece_bytes):
        piece_bytes *= axes.pop()[0]
    offsets = np.zeros(1, np.int64)  # of the contiguous pieces of a row
    for size, stride in axes:
        offsets = np.add.outer(offsets, stride * np.arange(size)).ravel()
    pieces = np.empty((len(offsets), rows.size, piece_bytes), np.uint8)
    if pieces.size:
        addresses = np.add.outer(array.ctypes.data + offsets, array.strides[0] * rows.ravel())
        _copy_through_kernel(addresses.ravel(), pieces.reshape(-1, piece_bytes))
    by_row = np.ascontiguousarray(pieces.swapaxes(0, 1))
    return np.ndarray(rows.shape + array.shape[1:], array.dtype, by_row)


def _copy_through_kernel(addresses: Array, pieces: Array) -> None:
    """Fills each piece from its address, by writing them to a scratch file and reading that back.

    Where a load from a truncated mapping raises SIGBUS, a system call only fails. And `pwritev`
    takes a thousand pieces at once, where `pread` would need a call for each row of a shuffle.
    """
    size, count = pieces.shape[1], max(1, _SCRATCH_BYTES // pieces.shape[1])
    is_edge = np.ones(len(pieces) + 1, bool)  # pieces that are adjacent in memory share an iovec
    is_edge[1:-1], is_edge[::count] = np.diff(addresses) != size, True
    edges = np.flatnonzero(is_edge)
    iovecs = np.stack([addresses[edges[:-1]], np.diff(edges) * size], axis=1)
    when_full = edges.searchsorted(range(0, len(pieces), count)).tolist()
    cuts = sorted({*when_full, *range(0, len(iovecs), _IOV_MAX), len(iovecs)})
    with open(os.memfd_create("rows"), "rb", buffering=0) as scratch:
        for first, last in itertools.pairwise(cuts):
            part = pieces[edges[first] : edges[last]]
            written = _pwritev(scratch.fileno(), iovecs[first:].ctypes.data, last - first, 0)
            if written != part.nbytes:
                code = ctypes.get_errno() if written < 0 else errno.EFAULT
                raise OSError(code, os.strerror(code))
            os.preadv(scratch.fileno(), [part.data], 0)
