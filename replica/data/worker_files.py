"""Lets a worker read its own rows of a file, so that only their numbers pass through the client."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from compiler.errors import FailedPreconditionError, ReplicaError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value, flatten
from replica import machine
from replica.data.checksums import sampled_checksum
from replica.data.columns import gathered_rows
from replica.data.files import ArrayFile, unchanged
from replica.protocol.messages import FileColumn, Values
from replica.trees import tree_leaves

_OPEN_FILES = 64


def file_columns(file: ArrayFile) -> dict[FileColumn, Array]:
    """In the order in which a `Dataset` has them."""
    arrays: list[Array] = tree_leaves(file.arrays)
    with file.unchanged():
        return {
            FileColumn(str(file.path), number, Shape(x.dtype, x.shape), sampled_checksum(x)): x
            for number, x in enumerate(arrays)
        }


def read_rows(numbers: Values) -> Values:
    """The batches that row numbers stand for, as the training loop's infeed takes them."""
    [rows] = numbers.leaves
    try:
        files, columns = _found(numbers.files)
        with unchanged(files):
            leaves = tuple(flatten(as_host_value(gathered_rows(columns, rows))))
    except (ReplicaError, OSError) as error:
        raise FailedPreconditionError(
            f"on {machine.host_name()}, {error}; read_by_workers needs the same files at the same "
            "paths on every host"
        ) from None
    shape = Shape.tuple_of(*(Shape(leaf.dtype, leaf.shape[1:]) for leaf in leaves))
    return Values(shape, numbers.count, leaves)


def _found(wanted: Sequence[FileColumn]) -> tuple[list[ArrayFile], list[Array]]:
    files, arrays = [], {}
    for path in {column.path for column in wanted}:
        status, own = os.stat(path), frozenset(c for c in wanted if c.path == path)
        file, columns = _opened(path, own, (status.st_ino, status.st_size, status.st_mtime_ns))
        files.append(file)
        arrays.update(columns)
    return files, [arrays[column] for column in wanted]


@functools.lru_cache(_OPEN_FILES)
def _opened(
    path: str, wanted: frozenset[FileColumn], version: object
) -> tuple[ArrayFile, dict[FileColumn, Array]]:
    columns = file_columns(file := ArrayFile(path))
    if not wanted <= columns.keys():
        raise FailedPreconditionError(f"{path} is not the file that the client has")
    return file, columns
