"""Turns decoded columns, Arrow's or NumPy's, into the arrays of a batch, and checks every row."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value
from replica.data.ragged import RowError, pad_rows
from replica.data.shards.description import Field


@dataclass(frozen=True)
class ColumnType:
    """What a file says of a column.

    Attributes:
        element: The name of a NumPy type, or else of what it holds in place of numbers.
        dims: Of a row. None stands for a list whose length the file's schema leaves open.
    """

    element: str
    dims: tuple[int | None, ...] = ()
    is_numeric: bool = True

    def __str__(self) -> str:
        dims = ",".join("?" if n is None else str(n) for n in self.dims)
        return f"{self.element}[{dims}]" if dims else self.element

    def agrees_with(self, other: ColumnType) -> bool:
        fits = all(None in pair or pair[0] == pair[1] for pair in zip(self.dims, other.dims))
        return fits and (self.element, len(self.dims)) == (other.element, len(other.dims))


def arrow_type(type: Any) -> ColumnType:
    if isinstance(type, pa.FixedShapeTensorType):
        if type.permutation and list(type.permutation) != sorted(type.permutation):
            return ColumnType("a permuted tensor", is_numeric=False)
        inner = arrow_type(type.value_type)
        return ColumnType(inner.element, tuple(type.shape), inner.is_numeric)
    if isinstance(type, pa.BaseExtensionType) and _is_list(type.storage_type):
        return arrow_type(type.storage_type)
    if pa.types.is_dictionary(type):
        return arrow_type(type.value_type)
    if _is_list(type):
        inner, length = arrow_type(type.value_type), getattr(type, "list_size", None)
        return ColumnType(inner.element, (length, *inner.dims), inner.is_numeric)
    if pa.types.is_integer(type) or pa.types.is_floating(type) or pa.types.is_boolean(type):
        return ColumnType(np.dtype(type.to_pandas_dtype()).name)
    is_text = type in (pa.string(), pa.large_string(), pa.string_view())
    return ColumnType("text" if is_text else str(type), is_numeric=False)


def _is_list(type: Any) -> bool:
    return hasattr(type, "value_field")


def _plain(column: Any) -> Any:
    """One array, without an extension type or a dictionary."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(column, pa.ExtensionArray):
        column = column.storage
    return column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column


def list_lengths(column: Any) -> list[Array]:
    """The lengths of the lists at each depth of a column, without the nulls."""
    found = []
    while _is_list((column := _plain(column).drop_null()).type):
        found.append(column.value_lengths().to_numpy())
        column = column.flatten()
    return found


def to_leaves(column: Any, field: Field) -> list[Array]:
    """The arrays that some rows of a column give. Raises `RowError`."""
    if isinstance(column, np.ndarray):
        return [as_host_value(column)]
    if not field.is_ragged:
        return [_to_array(column, field.row)]
    width, *dims = field.row.dims
    lengths = (column := _without_nulls(column)).value_lengths().to_numpy()
    try:
        values = _to_array(column.flatten(), field.row.with_dims(tuple(dims)))
    except RowError as error:
        raise _outer_error(error, np.searchsorted(lengths.cumsum(), error.row, "right")) from None
    return list(pad_rows(values, lengths, width))


def _to_array(column: Any, row: Shape) -> Array:
    is_tensor = isinstance(column.type, pa.FixedShapeTensorType)
    column = _without_nulls(column)
    if not row.dims:
        values: Array = column.to_numpy(zero_copy_only=False)
        return values if len(values) else values.astype(row.dtype)  # no values may have no type
    length, *dims = (math.prod(row.dims),) if is_tensor else row.dims
    if (size := getattr(column.type, "list_size", None)) is None:
        lengths = column.value_lengths().to_numpy()
        if (differs := lengths != length).any():
            raise RowError(
                differs.argmax(),
                f"has {lengths[differs.argmax()]:,} values, where the first row of the data has "
                f"{length:,}; for rows of differing length, pass pad_to",
            )
    # `flatten` does the same for lists of a fixed size, but takes as long as a small row group.
    items = (
        column.values.slice(column.offset * size, len(column) * size) if size else column.flatten()
    )
    try:
        values = _to_array(items, row.with_dims(tuple(dims)))
    except RowError as error:
        raise _outer_error(error, error.row // length) from None
    return values.reshape(len(column), *row.dims)


def _without_nulls(column: Any) -> Any:
    if (column := _plain(column)).null_count:
        row = column.is_null().to_numpy(zero_copy_only=False).argmax()
        raise RowError(row, "is null; fill the nulls, or drop their rows")
    return column


def _outer_error(error: RowError, row: int | np.integer[Any]) -> RowError:
    problem = error.problem
    return RowError(
        row, problem if problem.startswith("holds") else f"holds an item that {problem}"
    )
