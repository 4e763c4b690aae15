"""Columns: arrays with a row for each sample, checked and taken out of the user's containers."""

from __future__ import annotations

import numbers
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from replica.data.frames import column_array, frame_columns, is_frame
from replica.trees import Tree, TreeDef, leaf_name, tree_flatten

PADDING = -1  # in place of a row number


class Column(Protocol):
    """Rows that are read by number: an array, or an object that reads them from a file."""

    @property
    def nbytes(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice | Array, /) -> Array: ...


@dataclass(frozen=True)
class Schema:
    """The type of a dataset's batches: their container, their rows' shapes and their size."""

    structure: TreeDef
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
    structure: TreeDef
    rows: tuple[Shape, ...]

    @staticmethod
    def of(tree: Tree, name: str) -> Columns:
        """Flattens and checks a tree, without copying its arrays. Errors call it `name`."""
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
                problem = f"must be an array of numbers, got {_describe(leaf)}: {error}"
            else:
                problem = _length_problem(array, arrays[0], name, structure)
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
    return _has_fields(leaf) if isinstance(leaf, np.ndarray) else is_frame(leaf)


def _split_columns(leaf: Any) -> Tree:
    return frame_columns(leaf) if is_frame(leaf) else split_fields(leaf)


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
