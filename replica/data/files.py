"""Opens `.npy` and `.npz` files as columns: on the client, and on workers that read their own."""

from __future__ import annotations

import contextlib
import glob
import io
import math
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from compiler.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ReplicaError,
)
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value, flatten
from replica import machine
from replica.data.columns import Column, gather_shard, sampled_checksum, split_fields
from replica.data.mappings import MappedColumn, OpenFile, memmap_behind
from replica.protocol.messages import FileColumn
from replica.trees import Tree, tree_leaves

_ZIP_MAGIC = b"PK"
_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the extra field
_HEADER_LENGTH = struct.Struct("<I")  # from version 2.0 on
_MAX_HEADER_BYTES = 1 << 20
_MAX_VERIFIED_BYTES = 256 << 20
_TIMESTAMP_SECONDS = 2  # the coarsest that file systems keep
_MAX_OPEN_FILES = 64

# A worker's, by the client's path, version and checksum. They stay open so that a run goes on with
# the same file if another takes its name.
_open_files: dict[tuple[str, str, int], ArrayFile] = {}
_lock = threading.Lock()


class ArrayFile(OpenFile):
    """An open `.npy` or `.npz` file. Its content says which.

    Attributes:
        arrays: Its array, or a dict of them. They give the shapes; read rows from `columns`.
        columns: One for each leaf of `arrays`.
    """

    def __init__(self, name: str | os.PathLike[str]) -> None:
        path = Path(name).expanduser().absolute()
        try:
            super().__init__(path)
            # Another write so soon after the last could leave the timestamps as they are.
            self._was_fresh = self.seconds_since_change() < _TIMESTAMP_SECONDS
            with open(self.descriptor, "rb", closefd=False) as file:
                self.arrays = _read_arrays(file, self.status.st_size)
        except FileNotFoundError:
            raise NotFoundError(f"there is no file {path}") from None
        except (OSError, ValueError, EOFError, TokenError, zipfile.BadZipFile, zlib.error) as error:
            raise InvalidArgumentError(f"{path} cannot be read: {error}") from None
        self.check_unchanged()
        self.columns: list[Column] = [
            x if memmap_behind(x) is None else MappedColumn(x, self)
            for x in tree_leaves(self.arrays)
        ]

    def reopen_if_saved(self) -> ArrayFile:
        """Returns this, or opens the path again if it may have been saved again."""
        may_differ = self._was_fresh or self.has_changed() or not self.is_at_path()
        return ArrayFile(self.path) if may_differ and self.path.exists() else self


def _read_arrays(file: IO[bytes], nbytes: int) -> Tree:
    magic = file.read(len(npy.MAGIC_PREFIX))
    if magic == npy.MAGIC_PREFIX:
        return split_fields(_map_array(file, 0, nbytes))
    if magic.startswith(_ZIP_MAGIC):
        return {key: split_fields(x) for key, x in _read_members(file).items()}
    raise ValueError(
        "it is not a file from np.save or np.savez; load it yourself and pass the arrays, or "
        "give shards in a list"
    )


def is_array_file(path: str | os.PathLike[str]) -> bool:
    """Whether it is one local file that NumPy saved, or one that is named as if it were."""
    if os.path.isfile(path := os.path.expanduser(path)):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if file.read(len(npy.MAGIC_PREFIX)).startswith((npy.MAGIC_PREFIX, _ZIP_MAGIC)):
                return not path.endswith(".csv")  # whose first column may be named PK
    elif os.path.isdir(path) or "://" in path or glob.has_magic(path):
        return False
    return path.endswith((".npy", ".npz"))


def npz_members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    members = (x for x in archive.infolist() if not x.filename.startswith("__MACOSX/"))
    return {x.filename.removesuffix(".npy"): x for x in members if x.filename.endswith(".npy")}


def _read_members(file: IO[bytes]) -> dict[str, Array]:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        for name, member in npz_members(archive).items():
            if member.compress_type == zipfile.ZIP_STORED:
                file.seek(member.header_offset)
                start = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))) + file.tell()
                arrays[name] = _map_array(file, start, member.file_size)
                if member.file_size <= _MAX_VERIFIED_BYTES:
                    with archive.open(member) as stored:
                        while stored.read(1 << 20):  # at its end, `zipfile` checks its CRC
                            pass
            else:
                with archive.open(member) as compressed:
                    arrays[name] = npy.read_array(compressed, max_header_size=_MAX_HEADER_BYTES)
    return arrays


def _map_array(file: IO[bytes], start: int, nbytes: int) -> Array:
    file.seek(start)
    dims, is_column_major, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects; save arrays of numbers")
    offset, needed = file.tell(), dtype.itemsize * math.prod(dims)
    check_extent(file, offset, needed, start + nbytes)
    if not needed:
        return np.empty(dims, dtype)
    return np.asarray(np.memmap(file, dtype, "r", offset, dims, "F" if is_column_major else "C"))


def check_extent(file: IO[bytes], offset: int, needed: int, end: int) -> None:
    """Checks that an array's data, from `offset` on, is whole, and that no other follows it."""
    if (present := end - offset) < needed:
        raise ValueError(f"it is cut short, with {present:,} of its {needed:,} bytes of data")
    file.seek(offset + needed)
    if present > needed and file.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
        raise ValueError("it holds one array after another; join them, and save that")


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    version = npy.read_magic(file)
    if version == (1, 0):
        return npy.read_array_header_1_0(file, _MAX_HEADER_BYTES)
    if version == (3, 0):  # 2.0 in UTF-8, for which NumPy offers no reader; escapes mean the same
        length = int.from_bytes(file.read(_HEADER_LENGTH.size), "little")
        text = file.read(min(length, _MAX_HEADER_BYTES + 1)).decode()
        escaped = text.encode("ascii", "backslashreplace")
        file = io.BytesIO(_HEADER_LENGTH.pack(len(escaped)) + escaped)
    elif version != (2, 0):
        raise ValueError(f"its format version {version[0]}.{version[1]} is unknown")
    return npy.read_array_header_2_0(file, _MAX_HEADER_BYTES)


def describe_columns(file: ArrayFile) -> list[FileColumn]:
    """How a worker is to find each column of one of the client's files."""
    path, version, checksum = str(file.path), _version(file.status), _checksum(file)
    return [FileColumn(path, n, version, checksum, 0.0) for n in range(len(file.columns))]


def with_min_copy_age(column: FileColumn, run_seconds: float) -> FileColumn:
    """Asks that a worker's copy be older than the run, or admits none if the client's is replaced.

    A worker that shares the folder would take the replacement for a copy. Its age cannot tell,
    since the message is some time on its way.
    """
    try:
        is_replaced = _version(os.stat(column.path)) != column.version
    except OSError:
        is_replaced = False
    return replace(column, min_copy_age_seconds=math.inf if is_replaced else run_seconds)


class FileRows:
    """A worker's reader of the client's files, in which a batch's position is its row numbers."""

    def __init__(self, files: Sequence[FileColumn]) -> None:
        with _naming_host():
            self._columns = [_open_column(column) for column in files]

    def read(self, positions: Array) -> tuple[Array, ...]:
        """The count of real rows in each batch, and then each leaf, by step and row."""
        with _naming_host():
            return tuple(flatten(as_host_value(gather_shard(self._columns, positions))))

    def close(self) -> None:
        """The files stay open for a later run."""


@contextlib.contextmanager
def _naming_host() -> Iterator[None]:
    try:
        yield
    except (ReplicaError, OSError, IndexError) as error:
        raise FailedPreconditionError(
            f"on {machine.host_name()}, {error}; read_by_workers needs the same files at the same "
            "paths on every host"
        ) from None


def _open_column(wanted: FileColumn) -> Column:
    key = wanted.path, wanted.version, wanted.checksum
    with _lock:
        file = _open_files.pop(key, None)
        if file is None or file.has_changed():
            file = _open_file(wanted)
        _open_files[key] = file
        if len(_open_files) > _MAX_OPEN_FILES:
            del _open_files[next(iter(_open_files))]
    return file.columns[wanted.number]


def _open_file(wanted: FileColumn) -> ArrayFile:
    """Accepts the client's very file, or a copy that has not changed since the run began."""
    file = ArrayFile(wanted.path)
    is_copy = _version(file.status) != wanted.version
    is_new = is_copy and file.seconds_since_change() < wanted.min_copy_age_seconds
    if is_new or _checksum(file) != wanted.checksum:
        reason = ", as it has changed during the run" if is_new else ""
        raise FailedPreconditionError(f"{wanted.path} is not the file that the client has{reason}")
    return file


def _version(status: os.stat_result) -> str:
    return f"{status.st_ino}:{status.st_size}:{status.st_ctime_ns}"


def _checksum(file: ArrayFile) -> int:
    shapes = [Shape(array.dtype, array.shape) for array in tree_leaves(file.arrays)]
    return zlib.crc32(f"{[*map(str, shapes)]} {[*map(sampled_checksum, file.columns)]}".encode())
