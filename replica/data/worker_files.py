"""`read_by_workers`: the client describes its files, and each worker reads rows from its own."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Sequence

from compiler.errors import FailedPreconditionError, ReplicaError
from compiler.hlo.shape import Shape
from compiler.hlo.values import as_host_value, flatten
from replica import machine
from replica.data.checksums import sampled_checksum
from replica.data.columns import Column, gather_shard
from replica.data.files import ArrayFile
from replica.protocol.messages import FileColumn, Values
from replica.trees import tree_leaves

_MAX_OPEN_FILES = 64

# A worker's, by the client's path, version and checksum. They stay open so that a run goes on with
# the same file if another takes its name.
_open_files: dict[tuple[str, str, int], ArrayFile] = {}
_lock = threading.Lock()


class WorkerFiles:
    """The files of a table, in the order of its columns, as the client has them."""

    def __init__(self, files: Sequence[ArrayFile]) -> None:
        self._files = [(file, _version(file), _checksum(file)) for file in files]

    def describe(self, run_seconds: float) -> tuple[FileColumn, ...]:
        return tuple(
            FileColumn(str(file.path), number, version, checksum, run_seconds)
            for file, version, checksum in self._files
            for number in range(len(file.columns))
        )


def read_rows(numbers: Values) -> Values:
    """Turns row numbers into the batches that they stand for, as the step loop's infeed takes."""
    [rows] = numbers.leaves
    try:
        columns = [_open_column(column) for column in numbers.files]
        leaves = tuple(flatten(as_host_value(gather_shard(columns, rows))))
    except (ReplicaError, OSError, IndexError) as error:
        raise FailedPreconditionError(
            f"on {machine.host_name()}, {error}; read_by_workers needs the same files at the same "
            "paths on every host"
        ) from None
    shape = Shape.tuple_of(*(Shape(leaf.dtype, leaf.shape[1:]) for leaf in leaves))
    return Values(shape, numbers.count, leaves)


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
    is_new = _version(file) != wanted.version and file.seconds_since_change() < wanted.run_seconds
    if is_new or _checksum(file) != wanted.checksum:
        reason = ", as it has changed during the run" if is_new else ""
        raise FailedPreconditionError(f"{wanted.path} is not the file that the client has{reason}")
    return file


def _version(file: ArrayFile) -> str:
    return f"{file.status.st_ino}:{file.status.st_size}:{file.status.st_ctime_ns}"


def _checksum(file: ArrayFile) -> int:
    shapes = [Shape(array.dtype, array.shape) for array in tree_leaves(file.arrays)]
    return zlib.crc32(f"{[*map(str, shapes)]} {[*map(sampled_checksum, file.columns)]}".encode())
