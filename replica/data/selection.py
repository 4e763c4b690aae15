"""Applies a `Dataset`'s `columns` and `pad_to` to data in memory."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import Array
from replica.data.columns import (
    LazyColumn,
    arrow_lists,
    column_array,
    exact_array,
    frame_columns,
    is_frame,
    refuse_nulls,
    split_fields,
)
from replica.data.ragged import Ragged, RowError, check_lengths, pad_rows
from replica.trees import Tree, leaf_name, tree_flatten


def is_column(node: Any) -> bool:
    """Whether a node of a tree is a leaf when `pad_to` is given, as a list of rows then is."""
    return isinstance(node, list | Ragged)


def select(tree: Tree, names: Sequence[str] | None, name: str) -> Tree:
    """The named columns of a dict or a table. Errors call it `name`."""
    if names is None:
        return tree
    if not isinstance(columns := _expand(tree, name), Mapping):
        raise InvalidArgumentError(
            f"columns needs data with named columns, but {name} is {reprlib.repr(tree)}"
        )
    if missing := [key for key in names if key not in columns]:
        found = ", ".join(map(repr, columns))
        raise InvalidArgumentError(
            f"{name} has no column {missing[0]!r}; its columns are {found:.400}"
        )
    return {key: columns[key] for key in names}


def _expand(node: Any, name: str) -> Any:
    try:
        return frame_columns(node) if is_frame(node) else split_fields(node)
    except ValueError as error:
        raise InvalidArgumentError(f"{name} {error}") from None


class RaggedPadding:
    """Turns columns of lists into `Ragged`s: those whose rows differ in length, or else all.

    The first tree decides, so that every batch of a stream has the same structure.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        self._ragged: set[str] | None = None
        self._no_values: dict[str, Array] = {}  # by column, as empty lists do not show their type

    def apply(self, tree: Tree, name: str) -> Tree:
        leaves, structure = tree_flatten(_as_dict(tree), is_leaf=is_column)
        tree = structure.unflatten(_expand(leaf, name) for leaf in leaves)
        leaves, structure = tree_flatten(tree, is_leaf=is_column)
        lists = {}
        for number, leaf in enumerate(leaves):
            label = leaf_name(name, structure, number)
            try:
                if (rows := _flatten_rows(leaf, label in (self._ragged or ()))) is not None:
                    lists[label] = number, *rows
            except (ValueError, TypeError) as error:
                raise InvalidArgumentError(f"{label}: {error}") from None
        if self._ragged is None:
            if not lists:
                raise InvalidArgumentError(
                    f"pad_to needs a column of lists, but {name} has none; give a list of rows in "
                    "a dict, as in Dataset({'tokens': rows}, ...)"
                )
            given = {x for x, (number, *_) in lists.items() if isinstance(leaves[number], Ragged)}
            uneven = {label for label, (*_, lengths) in lists.items() if len(set(lengths)) > 1}
            self._ragged = given | uneven or set(lists)
        for label, (number, values, lengths) in lists.items():
            no_values = self._no_values.setdefault(label, values[:0].copy())
            values = values if len(values) else no_values
            try:
                leaves[number] = self._column(values, lengths, label in self._ragged)
            except RowError as error:
                raise InvalidArgumentError(f"{label}: {error}") from None
        return structure.unflatten(leaves)

    def _column(self, values: Array, lengths: Array, is_ragged: bool) -> Any:
        if is_ragged:
            return Ragged(_PaddedRows(values, lengths, self._width), lengths.astype(np.int32))
        if (differs := lengths != lengths[:1]).any():
            raise RowError(differs.argmax(), "differs in length, unlike any in the first batch")
        return values.reshape(len(lengths), int(lengths.max(initial=0)), *values.shape[1:])


def _as_dict(tree: Tree) -> Tree:
    return dict(tree) if isinstance(tree, Mapping) else tree


def _flatten_rows(column: Any, is_known: bool) -> tuple[Array, Array] | None:
    """The values of a column of lists, one row after another, and the rows' lengths."""
    if isinstance(column, Ragged):
        return _unpad(column_array(column.values), np.asarray(column_array(column.lengths)))
    if (lists := arrow_lists(column)) is not None:
        if hasattr(lists.type, "list_size"):
            return None
        refuse_nulls(lists)
        lengths, values = np.asarray(lists.value_lengths()), lists.flatten()
        if values.null_count:
            row = np.searchsorted(lengths.cumsum(), np.asarray(values.is_null()).argmax(), "right")
            raise RowError(row, "holds a null; fill it, or drop the row")
        return column_array(values), lengths
    is_numbers = isinstance(dtype := getattr(column, "dtype", None), np.dtype) and dtype.kind != "O"
    if isinstance(column, LazyColumn) or (is_numbers and not is_known):
        return None
    refuse_nulls(column)
    if not np.iterable(column) or not np.ndim(next(iter(column), ())):
        return None
    return _join([_row_array(number, row) for number, row in enumerate(column)])


def _unpad(values: Array, lengths: Array) -> tuple[Array, Array]:
    if values.ndim < 2 or lengths.shape != values.shape[:1] or lengths.dtype.kind not in "iu":
        raise ValueError(
            "a Ragged needs padded values of shape [rows, width, ...] and an integer length for "
            f"each row, got values of shape {values.shape} and {lengths.dtype} lengths of shape "
            f"{lengths.shape}"
        )
    if (is_wrong := (lengths < 0) | (lengths > values.shape[1])).any():
        raise RowError(is_wrong.argmax(), "has a length that its values do not")
    is_real = np.arange(values.shape[1]) < lengths[:, np.newaxis]
    return np.asarray(values[:])[is_real], lengths.astype(np.int64)


def _row_array(number: int, row: Any) -> Array:
    try:
        return exact_array(row)
    except (ValueError, TypeError) as error:
        raise RowError(number, f"cannot be an array: {error}") from None


def _join(rows: Sequence[Array]) -> tuple[Array, Array]:
    filled = [row for row in rows if row.size]  # an empty list would pass for floats
    for number, row in enumerate(rows):
        if not row.ndim or row.dtype.kind in "OUS":
            raise RowError(number, f"is {reprlib.repr(row.tolist())}, and not a list of numbers")
        if row.size and row.shape[1:] != filled[0].shape[1:]:
            raise RowError(number, f"has items of shape {row.shape[1:]}, unlike the first")
    has_uint64 = any(row.dtype == np.uint64 for row in filled)  # with signed rows it makes floats
    if has_uint64 and all(row.dtype.kind in "iu" and row.min() >= 0 for row in filled):
        filled = [row.astype(np.uint64) for row in filled]
    values = np.concatenate(filled or rows or [np.zeros(0)])
    if values.dtype.kind == "f":
        for number, row in enumerate(rows):
            if row.dtype.kind in "iu" and row.astype(values.dtype).tolist() != row.tolist():
                raise RowError(number, "holds an integer that the floats of other rows would round")
    return values, np.array([len(row) for row in rows], np.int64)


class _PaddedRows(LazyColumn):
    """Rows of differing length, which are padded as they are read."""

    def __init__(self, values: Array, lengths: Array, width: int) -> None:
        check_lengths(lengths, width)
        super().__init__((len(lengths), width, *values.shape[1:]), values.dtype)
        self._values, self._lengths, self._ends = values, lengths, lengths.cumsum(dtype=np.int64)

    def take(self, rows: Array) -> Array:
        lengths = self._lengths[rows]
        places = np.repeat(self._ends[rows] - lengths.cumsum(), lengths) + np.arange(lengths.sum())
        padded: Array = pad_rows(self._values[places], lengths, self.shape[1]).values
        return padded
