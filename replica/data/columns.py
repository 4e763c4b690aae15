"""Columns of rows, and the runs of global batches that are cut from them."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import optree

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array, element_type
from compiler.hlo.values import as_host_value
from replica.data.frames import column_array, frame_columns, is_frame
from replica.protocol.messages import FileColumn
from replica.trees import Tree, leaf_name, tree_flatten
from transport.shm.value_format import GatheredRows, Leaf

PADDING = -1  # in place of a row number

LentTable: TypeAlias = tuple[Array, int]  # a column in replica 0's heap, and its offset there


@dataclass(frozen=True)
class Schema:
    """What all batches of a dataset have in common."""

    structure: optree.PyTreeSpec
    rows: tuple[Shape, ...]  # of one row of each column
    batch_size: int

    def width(self, replicas: int) -> int:
        """The rows that each replica gets in a step, padding included."""
        return -(-self.batch_size // replicas)

    def shard_shapes(self, replicas: int) -> list[Shape]:
        return [row.with_dims((self.width(replicas), *row.dims)) for row in self.rows]


@dataclass(frozen=True)
class Columns:
    """Arrays of equal length, and the container that they came in."""

    arrays: list[Array]
    structure: optree.PyTreeSpec
    rows: tuple[Shape, ...]

    @staticmethod
    def of(tree: Tree, name: str) -> Columns:
        """Copies nothing. `name` is what errors call the tree."""
        tree = dict(tree) if isinstance(tree, Mapping) else tree
        leaves, structure = tree_flatten(tree, is_leaf=is_list_of_numbers)
        if any(map(_has_columns, leaves)):
            try:
                return Columns.of(structure.unflatten(map(_split_columns, leaves)), name)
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
                problem = f"must be an array of numbers, got {_described(leaf)}: {error}"
            else:
                problem = _unequal(array, arrays[0], name, structure)
            if problem:
                raise InvalidArgumentError(f"{leaf_name(name, structure, number)} {problem}")
        return Columns(arrays, structure, tuple(rows))

    def __len__(self) -> int:
        return len(self.arrays[0])


def _has_fields(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and leaf.dtype.names is not None


def split_fields(leaf: Any) -> Tree:
    """An array of records as a dict with a view of each field; anything else as it is."""
    return {k: split_fields(leaf[k]) for k in leaf.dtype.names} if _has_fields(leaf) else leaf


def _has_columns(leaf: Any) -> bool:
    return leaf.dtype.names is not None if isinstance(leaf, np.ndarray) else is_frame(leaf)


def _split_columns(leaf: Any) -> Tree:
    return frame_columns(leaf) if is_frame(leaf) else split_fields(leaf)


def _described(leaf: Any) -> str:
    kind = getattr(leaf, "dtype", getattr(leaf, "type", None))
    return reprlib.repr(leaf) if kind is None else f"a column of {kind}"


def _unequal(array: Array, first: Array, name: str, structure: optree.PyTreeSpec) -> str:
    if not array.ndim:
        return f"is the single value {array}, but needs a first axis with a row for each sample"
    if len(array) != len(first):
        return f"has {len(array):,} rows, but {leaf_name(name, structure, 0)} has {len(first):,}"
    return ""


def is_list_of_numbers(node: Any) -> bool:
    return bool(isinstance(node, list) and node) and isinstance(node[0], numbers.Number | np.bool_)


@dataclass(frozen=True)
class Chunk:
    """Consecutive global batches, as row numbers. It is the same for any number of replicas.

    Attributes:
        rows: Indexed by step and place in the batch. A short batch ends in `PADDING`.
        held_bytes: The memory that stays in use for as long as the chunk does.
        checksums: For each step, of all data up to and including it; empty if none is kept.
        files: Where the columns are, if workers are to read them for themselves.
    """

    columns: Sequence[Array]
    rows: Array
    held_bytes: int
    checksums: Sequence[int] = ()
    files: tuple[FileColumn, ...] = ()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, steps: slice) -> Chunk:
        return replace(self, rows=self.rows[steps], checksums=self.checksums[steps])

    def shard(self, replica: int, width: int) -> tuple[Array, ...]:
        return gathered_rows(self.columns, self.row_numbers(replica, width))

    def batches(self, schema: Schema, replicas: int) -> list[tuple[list[Array], Array]]:
        """For each replica, the arrays of its first batch and the mask."""
        width = schema.width(replicas)
        shards = (as_host_value(self.shard(replica, width)) for replica in range(replicas))
        return [
            ([x[0] for x in arrays], np.arange(width) < counts[0]) for counts, *arrays in shards
        ]

    def shard_in_place(
        self, replica: int, width: int, lent: Sequence[LentTable]
    ) -> tuple[Leaf, ...]:
        """The same, but leaving the copying to a queue in shared memory wherever it can do it."""
        rows = self.row_numbers(replica, width)
        if lent:
            return _counts(rows), *(GatheredRows(table, rows, offset) for table, offset in lent)
        return _counts(rows), *(
            GatheredRows(column, rows)
            if _is_plain(column)
            else as_host_value(_gathered(column, rows))
            for column in self.columns
        )

    def row_numbers(self, replica: int, width: int) -> Array:
        own = self.rows[:, replica * width : (replica + 1) * width]
        if missing := width - own.shape[1]:
            return np.pad(own, ((0, 0), (0, missing)), constant_values=PADDING)
        return own.copy()


def gathered_rows(columns: Sequence[Array], rows: Array) -> tuple[Array, ...]:
    """One replica's number of real rows at each step, and then its rows of each column."""
    return _counts(rows), *(_gathered(column, rows) for column in columns)


def _counts(rows: Array) -> Array:
    counts = np.full(len(rows), rows.shape[1], np.int32)
    short = np.flatnonzero(rows[:, -1] == PADDING)  # padding comes last, and seldom
    counts[short] = (rows[short] != PADDING).sum(axis=1)
    return counts


def _is_plain(column: Array) -> bool:
    return column.flags.c_contiguous and column.dtype == element_type(column.dtype).dtype


def _gathered(column: Array, rows: Array) -> Array:
    # `take` is the faster, but would first copy the whole of any other kind of array.
    can_take = column.flags.c_contiguous and column.flags.aligned
    taken: Array = column.take(rows, axis=0) if can_take else column[rows]
    taken[rows == PADDING] = np.zeros((), column.dtype)
    return taken
