"""`Dataset`: the user's description of data, from which a table or a stream is made."""

from __future__ import annotations

import numbers
import operator
import os
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import S32, Array
from compiler.validation import check_count
from replica.data.columns import Columns, Schema, is_frame, is_list_of_numbers
from replica.data.files import ArrayFile, describe_columns
from replica.data.mappings import OpenFile, as_column
from replica.data.sources import BatchSource
from replica.data.streams import Stream
from replica.data.tables import Table
from replica.trees import tree_flatten, tree_leaves, tree_structure

_SETTINGS = "batch_size", "epochs", "shuffle", "drop_remainder"


class Dataset:
    """The input of `run_steps`: batches of rows, each row of which goes to exactly one replica.

    The batches are the same whatever the number of replicas.

    Args:
        source: An array or the path of a `.npy` file, or a tuple or dict of them with equal
            lengths; a DataFrame, an Arrow table or the path of a `.npz` file, which are dicts; any
            other iterable of batches, such as a list or a DataLoader; or a function that returns
            one for each epoch.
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
        self._read_by_workers = bool(read_by_workers)
        self._source: BatchSource
        if _is_table(source):
            source = dict(source) if isinstance(source, Mapping) else source
            leaves, self._structure = tree_flatten(source, is_leaf=is_list_of_numbers)
            self._leaves = [ArrayFile(x) if isinstance(x, str | os.PathLike) else x for x in leaves]
            self._mapped: dict[str, OpenFile] = {}  # the files of the user's own memmaps
            self._source = self._make_table(self._leaves)
        else:
            self._source = self._make_stream(source)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _SETTINGS and name in vars(self):
            raise AttributeError(f"a Dataset's {name} is fixed; make another Dataset")
        super().__setattr__(name, value)

    def _make_table(self, leaves: Sequence[Any]) -> Table:
        if self.batch_size is None:
            raise InvalidArgumentError("a Dataset of arrays or files needs a batch_size")
        arrays = (x.arrays if isinstance(x, ArrayFile) else x for x in leaves)
        found = Columns.of(self._structure.unflatten(arrays), "data")
        files = [leaf for leaf in leaves if isinstance(leaf, ArrayFile)]
        if self._read_by_workers and len(files) < len(leaves):
            other = next(leaf for leaf in leaves if not isinstance(leaf, ArrayFile))
            raise InvalidArgumentError(
                f"read_by_workers needs the paths of .npy or .npz files, got {reprlib.repr(other)}"
            )
        opened = {id(x): c for f in files for x, c in zip(tree_leaves(f.arrays), f.columns)}
        columns = [
            opened[id(x)] if id(x) in opened else as_column(x, self._mapped) for x in found.arrays
        ]
        schema = Schema(found.structure, found.rows, self.batch_size)
        described = [x for f in files for x in describe_columns(f)] if self._read_by_workers else []
        return Table(
            columns, schema, len(found), self.epochs, self.shuffle, self.drop_remainder, described
        )

    def _refresh(self) -> BatchSource:
        """Returns the source for one pass, with any files and DataFrames as they are now."""
        if isinstance(self._source, Table):
            leaves = [x.reopen_if_saved() if isinstance(x, ArrayFile) else x for x in self._leaves]
            if any(map(operator.is_not, leaves, self._leaves)) or any(map(is_frame, leaves)):
                self._source, self._leaves = self._make_table(leaves), leaves
        return self._source

    def _make_stream(self, source: Any) -> Stream:
        if not isinstance(source, Iterable) and not callable(source):
            raise InvalidArgumentError(
                "expected arrays, the path of a .npy or .npz file, or an iterable of batches, "
                f"got {reprlib.repr(source)}"
            )
        if self._read_by_workers:
            raise InvalidArgumentError("read_by_workers needs files, but this is an iterable")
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

    def shards(self, replicas: int) -> Iterator[list[tuple[Any, Array]]]:
        """Yields, for each step, the `(batch, mask)` that `run_steps` would give each replica.

        Args:
            replicas: The number of replicas among which to divide each batch.
        """
        replicas = check_count("replicas", replicas, 1)
        reader = self._refresh().reader()
        try:
            while chunk := reader.read(1):
                shards = chunk.first_batch(reader.schema, replicas)
                yield [(reader.schema.structure.unflatten(x), mask) for x, mask in shards]
        finally:
            reader.close([])


def source_of(data: Dataset | int) -> BatchSource:
    """The source for one run. A number of steps is a table of that many rows and no columns."""
    if isinstance(data, Dataset):
        return data._refresh()
    if not isinstance(data, numbers.Integral):
        raise InvalidArgumentError(
            f"expected a replica.Dataset or a number of steps, got {reprlib.repr(data)}"
        )
    nothing = Schema(tree_structure(None), (), 1)
    return Table((), nothing, check_count("the number of steps", data, 0), 1, None, False)


def optional_count(name: str, value: object, least: int, most: float = np.inf) -> int | None:
    return None if value is None else check_count(name, value, least, most)


def _is_table(source: Any) -> bool:
    is_container = isinstance(source, tuple | Mapping) or is_list_of_numbers(source)
    is_array = hasattr(source, "__array__") or is_frame(source)
    return is_container or is_array or isinstance(source, str | os.PathLike)
