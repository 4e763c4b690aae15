"""Lets a worker read its own rows of a file, so that only their numbers pass through the client."""

from __future__ import annotations

import functools
import os
import reprlib
from collections.abc import Sequence
from typing import Any

import optree

from compiler.errors import FailedPreconditionError, InvalidArgumentError, ReplicaError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value, flatten
from replica.local import machine
from replica.protocol import FileColumn, Values
from replica.training.chunks import gathered_rows
from replica.training.files import open_arrays
from replica.training.sources import sampled_checksum

_OPEN_FILES = 64


def file_columns(source: Any) -> tuple[FileColumn, ...]:
    """The columns of a dataset's source, which must all be in files."""
    columns: list[FileColumn] = []
    for name in optree.tree_leaves(source):
        if not isinstance(name, str | os.PathLike):
            raise InvalidArgumentError(
                f"read_by_workers needs the paths of .npy or .npz files, got {reprlib.repr(name)}"
            )
        columns += _contents(os.path.abspath(os.path.expanduser(name)))
    return tuple(columns)


def read_rows(numbers: Values) -> Values:
    """The batches that row numbers stand for, as the training loop's infeed takes them."""
    [rows] = numbers.leaves
    leaves = tuple(flatten(as_host_value(gathered_rows(_columns(numbers.files), rows))))
    shape = Shape.tuple_of(*(Shape(leaf.dtype, leaf.shape[1:]) for leaf in leaves))
    return Values(shape, numbers.count, leaves)


def _columns(wanted: Sequence[FileColumn]) -> list[Array]:
    try:
        found = {path: _contents(path) for path in {column.path for column in wanted}}
    except (ReplicaError, OSError) as error:
        problem = str(error)
    else:
        if not (others := [column for column in wanted if column not in found[column.path]]):
            return [found[column.path][column] for column in wanted]
        problem = f"{others[0].path} is not the file that the Dataset was made from"
    raise FailedPreconditionError(
        f"on {machine.host_name()}, {problem}; read_by_workers needs the same files at the same "
        "paths on every host"
    )


def _contents(path: str) -> dict[FileColumn, Array]:
    status = os.stat(path)
    return _opened(path, (status.st_ino, status.st_size, status.st_mtime_ns))


@functools.lru_cache(_OPEN_FILES)
def _opened(path: str, version: object) -> dict[FileColumn, Array]:
    """In the order in which a `Dataset` has them."""
    arrays: list[Array] = optree.tree_leaves(open_arrays(path))
    return {
        FileColumn(path, number, Shape(x.dtype, x.shape), sampled_checksum(x)): x
        for number, x in enumerate(arrays)
    }
