"""`Dataset`: what is fed to `run_steps`, each row to exactly one replica."""

from __future__ import annotations

import numbers
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import optree

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import S32, Array
from compiler.hlo.values import as_host_value
from replica.frontend.trees import Tree
from replica.training.chunks import Columns, Schema, is_list_of_numbers
from replica.training.files import open_arrays
from replica.training.shards import file_columns
from replica.training.sources import Stream, Table


class Dataset:
    """Global batches of rows, which are the same whatever the number of replicas.

    Args:
        source: An array or the path of a `.npy` file, or a tuple or dict of them with equal
            lengths; the path of a `.npz` file, which is a dict; any other iterable of batches,
            such as a list or a DataLoader; or a function that returns one for each epoch.
        batch_size: The rows in one step, over all replicas. For an iterable, the most that a
            batch may have; by default, as many as the first has.
        epochs: Passes over the source, or None for no end.
        shuffle: A seed that gives each epoch its own order, or None for the order given.
        drop_remainder: Leave out short batches, instead of padding them with masked zeros.
        read_by_workers: Have each worker read its own rows of the files, which every host must
            have at the same paths. Otherwise the client reads them, and sends them on.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int | None = None,
        *,
        epochs: int | None = 1,
        shuffle: int | None = None,
        drop_remainder: bool = False,
        read_by_workers: bool = False,
    ) -> None:
        self.batch_size = optional_count("batch_size", batch_size, 1, int(S32.highest))
        self.epochs = optional_count("epochs", epochs, 0)
        self.shuffle = optional_count("shuffle, a seed,", shuffle, 0)
        self.drop_remainder = bool(drop_remainder)
        self._source = self._table(source) if _is_table(source) else self._stream(source)
        if read_by_workers:
            if not isinstance(self._source, Table):
                raise InvalidArgumentError("read_by_workers needs files, but this is an iterable")
            self._source = replace(self._source, files=file_columns(source))

    def _table(self, source: Any) -> Table:
        if self.batch_size is None:
            raise InvalidArgumentError("a Dataset of arrays or files needs a batch_size")
        source = dict(source) if isinstance(source, Mapping) else source
        columns = Columns.of(optree.tree_map(_opened, source, is_leaf=is_list_of_numbers), "data")
        schema = Schema(columns.structure, columns.rows, self.batch_size)
        return Table(
            columns.arrays, schema, len(columns), self.epochs, self.shuffle, self.drop_remainder
        )

    def _stream(self, source: Any) -> Stream:
        if not isinstance(source, Iterable) and not callable(source):
            raise InvalidArgumentError(
                "expected arrays, the path of a .npy or .npz file, or an iterable of batches, "
                f"got {reprlib.repr(source)}"
            )
        if self.shuffle is not None:
            raise InvalidArgumentError(
                "an iterable of batches cannot be shuffled here; shuffle it at its source, or if "
                "it is a list of columns, make it a tuple"
            )
        stream = Stream(source, self.batch_size, self.epochs, self.drop_remainder)
        if self.epochs != 1 and not stream.can_rewind:
            raise InvalidArgumentError(
                f"an iterator can be read once, but epochs is {self.epochs}; "
                "pass a function that makes the iterator"
            )
        return stream

    def __repr__(self) -> str:
        source = self._source
        what = f"{source.rows:,} rows" if isinstance(source, Table) else "an iterable"
        return f"<Dataset of {what}, batch_size={self.batch_size}, epochs={self.epochs}>"

    def shards(self, replicas: int) -> Iterator[list[tuple[Tree, Array]]]:
        """For each step, the `(batch, mask)` that `run_steps` would give each replica."""
        replicas = count("replicas", replicas, 1)
        reader = self._source.reader()
        structure, width = reader.schema.structure, reader.schema.width(replicas)
        while chunk := reader.read(1):
            shards = (as_host_value(chunk.shard(replica, width)) for replica in range(replicas))
            yield [
                (structure.unflatten(column[0] for column in columns), np.arange(width) < counts)
                for counts, *columns in shards
            ]


def source_of(data: Dataset | int) -> Table | Stream:
    """A number of steps is a table with that many rows and no columns."""
    if isinstance(data, Dataset):
        return data._source
    if not isinstance(data, numbers.Integral):
        raise InvalidArgumentError(
            f"expected a replica.Dataset or a number of steps, got {reprlib.repr(data)}"
        )
    nothing = Schema(optree.tree_structure(None), (), 1)
    return Table((), nothing, count("the number of steps", data, 0), 1, None, False)


def count(name: str, value: object, least: int, most: float = np.inf) -> int:
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not is_integer or not least <= (number := int(value)) <= most:  # type: ignore[call-overload]
        span = f"from {least}" + (f" to {most:,}" if most < np.inf else "")
        raise InvalidArgumentError(f"{name} must be a whole number {span}, got {value!r}")
    return int(number)


def optional_count(name: str, value: object, least: int, most: float = np.inf) -> int | None:
    return None if value is None else count(name, value, least, most)


def _is_table(source: Any) -> bool:
    is_container = isinstance(source, tuple | Mapping) or is_list_of_numbers(source)
    return is_container or isinstance(source, str | os.PathLike) or hasattr(source, "__array__")


def _opened(leaf: Any) -> Any:
    return open_arrays(leaf) if isinstance(leaf, str | os.PathLike) else leaf
