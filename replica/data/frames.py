"""Converts the columns of DataFrames and Arrow tables to arrays, each in its own type."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np

from compiler.hlo.types import Array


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
        if hasattr(column, "mask"):
            raise TypeError("its mask would be lost; use .filled(), and pass the mask as a column")
        return np.asarray(column)
    if (nulls := _nulls(column)) is not None and nulls.any():
        raise ValueError(f"row {nulls.argmax():,} is null; fill the nulls, or drop their rows")
    if hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):
        column = column.array.__arrow_array__()
    if hasattr(getattr(column, "type", None), "value_field") and len(column):
        return _stack_arrow_lists(column)
    array = np.asarray(column)
    if nulls is not None and array.dtype.hasobject and len(array) and np.ndim(array[0]):
        _check_lengths(np.array([len(row) for row in array]))
        return np.stack(list(array))
    return array


def _nulls(column: Any) -> Array | None:
    """Which rows are null, or None unless this is a frame's column. A float's NaN is a value."""
    if hasattr(column, "is_null"):
        return np.asarray(column.is_null(), bool)
    if not hasattr(column, "isna"):
        return None
    is_plain = isinstance(column.dtype, np.dtype) and not column.dtype.hasobject
    return np.zeros(0, bool) if is_plain else np.asarray(column.isna(), bool)


def _stack_arrow_lists(column: Any) -> Array:
    """Stacks a column of lists. NumPy's own conversion gives floats if any list holds a null."""
    lists = column.combine_chunks() if hasattr(column, "combine_chunks") else column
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
            f"row {row:,} has {lengths[row]:,} values, but row 0 has {lengths[0]:,}; pad them"
        )
