"""Columns, which have a row for each sample: finding them in the user's data, and reading them."""

from __future__ import annotations

import abc
import ctypes
import math
import numbers
import reprlib
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from compiler.errors import FailedPreconditionError, InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value
from replica.data.ragged import Ragged
from replica.trees import Tree, TreeDef, leaf_name, tree_flatten

PADDING = -1  # in place of a row number
_BLOCKS_PER_READ = 16
_UNSEEN = -1  # in place of a checksum
_EXACT_INTEGERS = 2**53  # a float64 holds all up to this

# Checkpoints hold checksums that were made with these two.
SAMPLED_BYTES = 256 << 20
_BLOCK_BYTES = 1 << 16


class Column(Protocol):
    """Rows that are read by number: an array, or an object that reads them from a file."""

    @property
    def nbytes(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice | Array, /) -> Array: ...


class LazyColumn(abc.ABC):
    """A `Column` that makes its rows when they are asked for."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)
        self.nbytes = math.prod(shape) * dtype.itemsize

    @abc.abstractmethod
    def take(self, rows: Array) -> Array:
        """A copy of one or more rows, whose numbers are in a flat array."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice | Array) -> Array:
        numbers = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        if (is_real := numbers != PADDING).all() and numbers.size:
            return self.take(numbers.ravel()).reshape(*numbers.shape, *self.shape[1:])
        taken = np.zeros((*numbers.shape, *self.shape[1:]), self.dtype)
        if is_real.any():
            taken[is_real] = self.take(numbers[is_real])
        return taken


@dataclass(frozen=True)
class Schema:
    """The type of a dataset's batches: their container, their rows' shapes and their size.

    Attributes:
        pad_to: The widths of ragged columns, in rising order. Sources pad to the last.
    """

    structure: TreeDef
    rows: tuple[Shape, ...]  # of one row of each column
    batch_size: int
    pad_to: tuple[int, ...] = ()

    @property
    def ragged(self) -> tuple[Ragged, ...]:
        """For each column that `pad_to` pads, the numbers of its two leaves."""
        numbers = self.structure.unflatten(range(len(self.rows))) if self.pad_to else None
        nodes, _ = tree_flatten(numbers, is_leaf=lambda node: isinstance(node, Ragged))
        return tuple(node for node in nodes if isinstance(node, Ragged))

    def at_width(self, width: int) -> Schema:
        """The type of a batch whose ragged columns are padded to this width."""
        rows = list(self.rows)
        for values, _ in self.ragged:
            rows[values] = rows[values].with_dims((width, *rows[values].dims[1:]))
        return replace(self, rows=tuple(rows), pad_to=(width,) if self.pad_to else ())

    def trim(self, shards: list[tuple[list[Array], Array]]) -> list[tuple[list[Array], Array]]:
        """Cuts each replica's arrays of a batch to the least width that holds the whole batch."""
        if not (ragged := dict(self.ragged)):
            return shards
        longest = max(arrays[n].max() for arrays, _ in shards for n in ragged.values())
        width = next(width for width in self.pad_to if width >= longest)
        return [
            ([x[:, :width] if n in ragged else x for n, x in enumerate(arrays)], mask)
            for arrays, mask in shards
        ]

    def width(self, replicas: int) -> int:
        """The rows that each replica gets in a step, padding included."""
        return -(-self.batch_size // replicas)

    def shard_shapes(self, replicas: int) -> list[Shape]:
        return [row.with_dims((self.width(replicas), *row.dims)) for row in self.rows]


@dataclass(frozen=True)
class Columns:
    """Arrays of equal length, and the container that they came in."""

    arrays: list[Array]
    structure: TreeDef
    rows: tuple[Shape, ...]

    @staticmethod
    def of(tree: Tree, name: str) -> Columns:
        """Flattens and checks a tree, without copying its arrays. Errors call it `name`."""
        tree = dict(tree) if isinstance(tree, Mapping) else tree
        leaves, structure = tree_flatten(tree, is_leaf=is_list_of_numbers)
        if any(map(_has_columns, leaves)):
            try:
                parts = (frame_columns(x) if is_frame(x) else split_fields(x) for x in leaves)
                return Columns.of(structure.unflatten(parts), name)
            except ValueError as error:
                raise InvalidArgumentError(f"{name} {error}") from None
        if not leaves:
            raise InvalidArgumentError(f"{name} holds no arrays: got {reprlib.repr(tree)}")
        arrays: list[Array] = []
        rows = []
        for number, leaf in enumerate(leaves):
            try:
                arrays.append(array := column_array(leaf))
                rows.append(Shape(array.dtype, array.shape[1:]))
            except (RuntimeError, ValueError, TypeError) as error:
                problem = f"must be an array of numbers, got {_describe(leaf)}: {error}"
            else:
                problem = _length_problem(array, arrays[0], name, structure)
            if problem:
                raise InvalidArgumentError(f"{leaf_name(name, structure, number)} {problem}")
        return Columns(arrays, structure, tuple(rows))

    def __len__(self) -> int:
        return len(self.arrays[0])


def split_fields(leaf: Any) -> Tree:
    """An array of records as a dict with a view of each field; anything else as it is."""
    fields = leaf.dtype.names if isinstance(leaf, np.ndarray) else None
    return leaf if fields is None else {name: split_fields(leaf[name]) for name in fields}


def _has_columns(leaf: Any) -> bool:
    return leaf.dtype.names is not None if isinstance(leaf, np.ndarray) else is_frame(leaf)


def _describe(leaf: Any) -> str:
    kind = getattr(leaf, "dtype", getattr(leaf, "type", None))
    return reprlib.repr(leaf) if kind is None else f"a column of {kind}"


def _length_problem(array: Array, first: Array, name: str, structure: TreeDef) -> str:
    if not array.ndim:
        return f"is the single value {array}, but needs a first axis with a row for each sample"
    if len(array) != len(first):
        return f"has {len(array):,} rows, but {leaf_name(name, structure, 0)} has {len(first):,}"
    return ""


def is_list_of_numbers(node: Any) -> bool:
    return bool(isinstance(node, list) and node) and isinstance(node[0], numbers.Number | np.bool_)


def gather_shard(columns: Sequence[Column], rows: Array) -> tuple[Array, ...]:
    """Copies one replica's rows of each column, by step, after their `count_rows`."""
    return count_rows(rows), *(gather_rows(column, rows) for column in columns)


def count_rows(rows: Array) -> Array:
    """How many of each step's row numbers are not padding."""
    counts = np.full(len(rows), rows.shape[1], np.int32)
    short = np.flatnonzero(rows[:, -1] == PADDING)  # padding comes last, and seldom
    counts[short] = (rows[short] != PADDING).sum(axis=1)
    return counts


def gather_rows(column: Column, rows: Array) -> Array:
    """Copies `column[rows]`, with zeros for padding."""
    # `take` is the faster, but would first copy the whole of any other kind of array.
    if isinstance(column, np.ndarray) and column.flags.c_contiguous and column.flags.aligned:
        taken: Array = column.take(rows, axis=0)
    else:
        taken = column[rows]
    taken[rows == PADDING] = np.zeros((), taken.dtype)
    return taken


def is_frame(value: Any) -> bool:
    """Whether it is a table of named columns, from pandas, Arrow, Polars or the like."""
    kind = type(value)  # a DataFrame answers to the names of its columns
    is_tabular = hasattr(kind, "__arrow_c_stream__") or hasattr(kind, "__dataframe__")
    return is_tabular and hasattr(kind, "columns")


def frame_columns(frame: Any) -> dict[Any, Any]:
    """The columns by name, still in the library's own types."""
    names = list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"has more than one column named {repeated[0]!r}; rename them")
    return {name: frame[name] for name in names}


def column_array(column: Any) -> Array:
    """The values of an array or of a frame's column. Lists of one length make a further axis."""
    if isinstance(column, np.ndarray):
        return exact_array(column)
    if isinstance(column, LazyColumn):
        return column  # type: ignore[return-value]
    nulls = refuse_nulls(column)
    if (lists := arrow_lists(column)) is not None and len(lists):
        return _stack_arrow_lists(lists)
    if hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):
        column = column.array.__arrow_array__()
    array = exact_array(column)
    if nulls is not None and array.dtype.hasobject and len(array) and np.ndim(array[0]):
        _check_lengths(np.array([len(row) for row in array]))
        return exact_array(list(array))
    return array


def exact_array(value: Any) -> Array:
    """As `np.asarray`, which would drop a mask, and round the first of `[2**63 + 1, 1]`."""
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise TypeError("its mask would be lost; use .filled(), and pass the mask as a column")
    array = np.asarray(value)
    if not isinstance(value, list | tuple) or array.dtype != np.float64:
        return array
    if not (is_large := np.abs(array) >= _EXACT_INTEGERS).any():
        return array
    items = np.array(value, object)
    if all(isinstance(x, numbers.Integral) and int(x) >= 0 for x in items.flat):
        return items.astype(np.uint64)
    for item in items[is_large]:
        if isinstance(item, numbers.Integral) and int(item) != float(item):
            raise ValueError(f"beside the other numbers, {item} would be rounded to a float")
    return array


def arrow_lists(column: Any) -> Any | None:
    """The column as one Arrow array, if it is of Arrow's lists."""
    if hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):
        column = column.array.__arrow_array__()
    if not hasattr(getattr(column, "type", None), "value_field"):
        return None
    return column.combine_chunks() if hasattr(column, "combine_chunks") else column


def refuse_nulls(column: Any) -> Array | None:
    """Raises ValueError at a null. Returns None unless this is a frame's column."""
    if (nulls := _nulls(column)) is not None and nulls.any():
        raise ValueError(f"row {nulls.argmax():,} is null; fill the nulls, or drop their rows")
    return nulls


def _nulls(column: Any) -> Array | None:
    """Which rows are null, or None unless this is a frame's column. A float's NaN is a value."""
    if hasattr(column, "is_null"):
        return np.asarray(column.is_null(), bool)
    if not hasattr(column, "isna"):
        return None
    is_plain = isinstance(column.dtype, np.dtype) and not column.dtype.hasobject
    return np.zeros(0, bool) if is_plain else np.asarray(column.isna(), bool)


def _stack_arrow_lists(lists: Any) -> Array:
    """Stacks a column of lists. NumPy's own conversion gives floats if any list holds a null."""
    _check_lengths(lengths := np.asarray(lists.value_lengths()))
    if (values := lists.flatten()).null_count:
        row = np.asarray(values.is_null()).argmax() // lengths[0]
        raise ValueError(f"the list in row {row:,} holds a null; fill it, or drop the row")
    flat = column_array(values)
    return flat.reshape(len(lists), lengths[0], *flat.shape[1:])


def _check_lengths(lengths: Array) -> None:
    if (unequal := lengths != lengths[0]).any():
        row = unequal.argmax()
        raise ValueError(
            f"row {row:,} has {lengths[row]:,} values, but row 0 has {lengths[0]:,}; pass pad_to"
        )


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
            new = np.unique(blocks[self._checksums[blocks] == _UNSEEN])
            self._checksums[new] = list(self._measure(new))
            self._unseen -= len(new)

    def has_changed(self, rows: Array | None = None) -> bool:
        """Reads the known blocks again: those that hold these rows, or else all."""
        blocks = np.arange(len(self._checksums)) if rows is None else np.unique(rows // self._rows)
        known = blocks[self._checksums[blocks] != _UNSEEN]
        return not np.array_equal(list(self._measure(known)), self._checksums[known])

    def _measure(self, blocks: Array) -> Iterator[int]:
        """The blocks are sorted. A run of adjacent ones is read at once."""
        size, is_first = self._rows, (np.diff(blocks) != 1) | (blocks[1:] % _BLOCKS_PER_READ == 0)
        for run in filter(len, np.split(blocks, np.flatnonzero(is_first) + 1)):
            rows = self._column[run[0] * size : (run[-1] + 1) * size]
            yield from (crc32([rows[at : at + size]]) for at in range(0, len(rows), size))


def edit_error(name: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{name} was changed during the run, which reads rows ahead of the step. Change it between "
        "calls of run_steps, or give the Dataset a function that makes each epoch's batches"
    )
