"""`Dataset`: the user's description of data, from which a table or a stream is made."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import operator
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import S32, Array
from compiler.validation import check_count
from replica.data.columns import Columns, Schema, is_frame, is_list_of_numbers
from replica.data.files import ArrayFile, describe_columns, is_array_file
from replica.data.indexed import IndexedSource, Settings
from replica.data.lists import BatchList
from replica.data.mappings import OpenFile, as_column
from replica.data.samples import SampleSet, has_samples
from replica.data.selection import RaggedPadding, is_column, select
from replica.data.sources import BatchSource
from replica.data.stored_arrays import is_stored_array, stored_columns
from replica.data.streams import Stream
from replica.data.tables import Table
from replica.trees import tree_flatten, tree_leaves, tree_structure

_SETTINGS = "batch_size", "epochs", "shuffle", "drop_remainder", "columns", "pad_to"
_SAMPLE_THREADS = 8


class Dataset:
    """The input of `run_steps`: batches of rows, each row of which goes to exactly one replica.

    The batches are the same whatever the number of replicas.

    Args:
        source: A file, folder, pattern, URL or list of them, of Parquet, Arrow, CSV, `.npy` or
            `.npz` shards; an array, in memory or of HDF5 or Zarr, a DataFrame, an Arrow table or
            the path of a `.npy` or `.npz` file, or a tuple or dict of those with equal lengths; an
            object with `__len__` and `__getitem__`, which gives one sample; any other iterable of
            batches, such as a list or a DataLoader; or a function that returns one for each epoch.
        batch_size: The rows in one step, over all replicas. For an iterable, the most that a
            batch may have; by default, as many as the first has.
        epochs: Passes over the source, or None for no end.
        shuffle: A seed that gives each epoch its own order, or None for the order given.
        drop_remainder: Leave out short batches, instead of padding them with masked zeros.
        read_by_workers: Have each worker read its own rows of the files, which every host must
            then have at the same paths. Otherwise the client reads them, and sends them on. By
            default workers read shards, and the client reads single `.npy` and `.npz` files.
        columns: The names of the only columns to read.
        pad_to: Widths. A column of rows of differing length comes as a `Ragged`, padded to the
            least of them that holds its batch.
        shuffle_window: The bytes of shards, over all replicas, that are shuffled together.
        storage_options: For the fsspec file system of a URL, such as its endpoint.
        decimal: The decimal mark of CSV files, "." or ",", if their numbers do not show it.
        threads: How many call the source's `__getitem__` at once.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int | None = None,
        *,
        epochs: int | None = 1,
        shuffle: int | None = None,
        drop_remainder: bool = False,
        read_by_workers: bool | None = None,
        columns: Sequence[str] | None = None,
        pad_to: int | Sequence[int] | None = None,
        shuffle_window: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        decimal: str | None = None,
        threads: int = _SAMPLE_THREADS,
    ) -> None:
        self.batch_size = optional_count("batch_size", batch_size, 1, int(S32.highest))
        self.epochs = optional_count("epochs", epochs, 0)
        self.shuffle = optional_count("shuffle, a seed,", shuffle, 0)
        self.drop_remainder = bool(drop_remainder)
        self.columns, self.pad_to = _check_columns(columns), _check_widths(pad_to)
        self._window_bytes = optional_count("shuffle_window, in bytes,", shuffle_window, 1)
        threads = check_count("threads", threads, 1)
        if decimal not in (None, ".", ","):
            raise InvalidArgumentError(f"decimal must be '.' or ',', got {decimal!r}")
        self._open: Callable[[], BatchSource]
        if paths := _shard_paths(source):
            from replica.data.shards.source import ShardPaths  # it needs the `data` extra

            self._open = ShardPaths(
                paths,
                self._settings(),
                read_by_workers=read_by_workers,
                decimal=decimal,
                storage_options=storage_options,
            ).open
        elif _is_table(source):
            self._open = _TableParts(source, self._settings(), bool(read_by_workers)).open
        elif read_by_workers:
            raise InvalidArgumentError("read_by_workers needs files, but this is an iterable")
        elif batch_size is not None and has_samples(source, shuffle is not None):
            self._open = functools.partial(SampleSet, source, self._settings(), threads)
        else:
            self._open = functools.partial(dataclasses.replace, self._make_stream(source))
        self._source: BatchSource = self._open()

    def __setattr__(self, name: str, value: object) -> None:
        if name in _SETTINGS and name in vars(self):
            raise AttributeError(f"a Dataset's {name} is fixed; make another Dataset")
        super().__setattr__(name, value)

    def _settings(self) -> Settings:
        if self.batch_size is None:
            raise InvalidArgumentError("a Dataset of arrays or files needs a batch_size")
        return Settings(
            self.batch_size,
            self.epochs,
            self.shuffle,
            self.drop_remainder,
            self.columns,
            self.pad_to,
            self._window_bytes,
        )

    def _refresh(self) -> BatchSource:
        """Returns the source for one pass, with any files and DataFrames as they are now."""
        self._source = self._open()
        return self._source

    def _make_stream(self, source: Any) -> Stream:
        if not isinstance(source, Iterable) and not callable(source):
            if has_samples(source, False):
                raise InvalidArgumentError("a Dataset of samples needs a batch_size")
            raise InvalidArgumentError(
                "expected arrays, files, an object with __len__ and __getitem__, or an iterable of "
                f"batches, got {reprlib.repr(source)}"
            )
        if self.shuffle is not None:
            raise InvalidArgumentError(
                "an iterable of batches cannot be shuffled here; shuffle it at its source, or if "
                "it is a list of columns, make it a tuple"
            )
        stream = (BatchList if type(source) is list else Stream)(
            source, self.batch_size, self.epochs, self.drop_remainder, self.columns, self.pad_to
        )
        if self.epochs != 1 and not stream.can_rewind:
            raise InvalidArgumentError(
                f"an iterator can be read once, but epochs is {self.epochs}; "
                "pass a function that makes the iterator"
            )
        return stream

    def __repr__(self) -> str:
        source = self._source
        what = f"{source.rows:,} rows" if isinstance(source, IndexedSource) else "an iterable"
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
                shards = reader.schema.trim(chunk.first_batch(reader.schema, replicas))
                yield [(reader.schema.structure.unflatten(x), mask) for x, mask in shards]
        finally:
            reader.close([])


class _TableParts:
    """The arrays, frames and files of a table, which may be saved or edited between runs."""

    def __init__(self, source: Any, settings: Settings, read_by_workers: bool) -> None:
        self._settings, self._read_by_workers = settings, read_by_workers
        if hasattr(type(source), "array_keys"):  # a group of Zarr's
            source = dict(source.arrays())
        source = dict(source) if isinstance(source, Mapping) else source
        is_leaf = is_column if settings.pad_to else is_list_of_numbers
        leaves, self._structure = tree_flatten(source, is_leaf=is_leaf)
        self._leaves = [_open_array_file(x) if _is_path(x) else x for x in leaves]
        self._mapped: dict[str, OpenFile] = {}  # the files of the user's own memmaps
        self._table: Table | None = None

    def open(self) -> Table:
        leaves = self._leaves
        if self._table:
            leaves = [x.reopen_if_saved() if isinstance(x, ArrayFile) else x for x in leaves]
        is_copied = self._settings.pad_to or any(is_frame(x) or is_stored_array(x) for x in leaves)
        if not self._table or is_copied or any(map(operator.is_not, leaves, self._leaves)):
            self._table, self._leaves = self._make_table(leaves), leaves
        return self._table

    def _make_table(self, leaves: Sequence[Any]) -> Table:
        settings = self._settings
        tree = select(self._structure.unflatten(map(_arrays_of, leaves)), settings.columns, "data")
        if settings.pad_to:
            tree = RaggedPadding(settings.pad_to[-1]).apply(tree, "data")
        found = Columns.of(tree, "data")
        files = [leaf for leaf in leaves if isinstance(leaf, ArrayFile)]
        if self._read_by_workers and len(files) < len(leaves):
            other = next(leaf for leaf in leaves if not isinstance(leaf, ArrayFile))
            raise InvalidArgumentError(
                f"read_by_workers needs the paths of .npy or .npz files, got {reprlib.repr(other)}"
            )
        ids = [id(x) for file in files for x in tree_leaves(file.arrays)]
        opened = dict(zip(ids, (column for file in files for column in file.columns)))
        columns = [
            opened[id(x)] if id(x) in opened else as_column(x, self._mapped) for x in found.arrays
        ]
        described = []
        if self._read_by_workers:
            by_id = dict(zip(ids, (x for file in files for x in describe_columns(file))))
            described = [by_id[id(x)] for x in found.arrays]
        schema = Schema(found.structure, found.rows, settings.batch_size, settings.pad_to)
        return Table(columns, schema, len(found), settings, described)


def _arrays_of(leaf: Any) -> Any:
    if isinstance(leaf, ArrayFile):
        return leaf.arrays
    return stored_columns(leaf) if is_stored_array(leaf) else leaf


def _open_array_file(path: str | os.PathLike[str]) -> ArrayFile:
    if "://" in (name := os.fspath(path)) or os.path.isdir(name) or "*" in name:
        raise InvalidArgumentError(
            "a tuple or dict holds columns, so a path in it must be of one local .npy or .npz "
            "file; give shards in a list, with all columns in each"
        )
    return ArrayFile(path)


def source_of(data: Dataset | int) -> BatchSource:
    """The source for one run. A number of steps is a table of that many rows and no columns."""
    if isinstance(data, Dataset):
        return data._refresh()
    if not isinstance(data, numbers.Integral):
        raise InvalidArgumentError(
            f"expected a replica.Dataset or a number of steps, got {reprlib.repr(data)}"
        )
    nothing = Schema(tree_structure(None), (), 1)
    return Table((), nothing, check_count("the number of steps", data, 0), Settings(1))


def optional_count(name: str, value: object, least: int, most: float = np.inf) -> int | None:
    return None if value is None else check_count(name, value, least, most)


def _check_columns(columns: object) -> tuple[str, ...] | None:
    if columns is None:
        return None
    names = () if isinstance(columns, str) or not isinstance(columns, Iterable) else tuple(columns)
    if not names or len(set(names)) < len(names):
        raise InvalidArgumentError(
            f"columns must be a list of different names, got {reprlib.repr(columns)}"
        )
    return names


def _check_widths(pad_to: object) -> tuple[int, ...]:
    if pad_to is None:
        return ()
    widths = list(pad_to) if isinstance(pad_to, Iterable) else [pad_to]
    if not widths:
        raise InvalidArgumentError("pad_to must have at least one width")
    return tuple(sorted({check_count("a width of pad_to", width, 1) for width in widths}))


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _shard_paths(source: Any) -> list[str]:
    """The paths that the source is, unless it is one file of NumPy's, which is a table."""
    if isinstance(source, list) and source and all(map(_is_path, source)):
        return [os.fspath(path) for path in source]
    return [os.fspath(source)] if _is_path(source) and not is_array_file(source) else []


def _is_table(source: Any) -> bool:
    is_container = isinstance(source, tuple | Mapping) or is_list_of_numbers(source)
    is_array = hasattr(source, "__array__") or is_frame(source)
    return is_container or is_array or _is_path(source) or hasattr(type(source), "array_keys")
