"""Lays a sample's outputs out as one record, and writes records as `.npy` or as Parquet."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
import optree

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from replica.data.ragged import Ragged

_UNNAMED = "output"


class _Field(NamedTuple):
    """One leaf of the outputs. `lengths` names the field that has them, if this one is ragged."""

    name: str
    leaf: int
    lengths: str | None = None


@dataclass(frozen=True)
class RecordLayout:
    """The record of one sample: a field for each leaf of the outputs, in the user's order."""

    fields: Sequence[_Field]
    dtype: np.dtype[Any]
    is_bare: bool  # the outputs are one array, in no container

    @staticmethod
    def of(tree: Any, shapes: Sequence[Shape]) -> RecordLayout:
        """`tree` is the outputs' container, with the number of each leaf in `shapes`."""
        if not (fields := list(_fields(tree, ""))):
            raise InvalidArgumentError("write_to has nothing to write: the step has no outputs")
        name, count = Counter(field.name for field in fields).most_common(1)[0]
        if count > 1:
            raise InvalidArgumentError(f"write_to would name {count} outputs {name!r}; rename one")
        types = [(x.name, _stored_type(shapes[x.leaf]), shapes[x.leaf].dims[1:]) for x in fields]
        dtype = np.dtype(types)
        for name, _, lengths in fields:
            if lengths and not (dtype[name].shape and dtype[lengths].kind in "iu"):
                raise InvalidArgumentError(
                    f"the output {name!r} is Ragged, so it needs values by row and place, and one "
                    "integer length for each row"
                )
        return RecordLayout(fields, dtype, isinstance(tree, int))

    def pack(self, counts: Array, leaves: Sequence[Array]) -> Array:
        """The records of the real rows. The arrays are indexed by step and replica."""
        is_real = np.arange(leaves[0].shape[2]) < counts[..., np.newaxis]
        records = np.empty(is_real.shape, self.dtype)
        for field in self.fields:
            records[field.name] = leaves[field.leaf]
        return records.ravel() if is_real.all() else records[is_real]

    def npy_header(self, rows: int) -> bytes:
        """It has one length for any count of rows, as NumPy leaves room for the first axis."""
        empty = np.empty(0, self.dtype)
        np.save(file := io.BytesIO(), empty[_UNNAMED] if self.is_bare else empty)
        before, key, after = file.getvalue().rpartition(b"'shape': (")
        count = str(rows).encode()
        return before + key + count + after[1 : -len(count)] + b"\n"

    def arrow_schema(self) -> Any:
        """Refuses what Parquet cannot hold."""
        for field in self.fields:
            if (type := self.dtype[field.name]).base.kind == "c" or not type.itemsize:
                raise InvalidArgumentError(
                    f"Parquet cannot hold the rows of {field.name!r}, which are "
                    f"{Shape(type.base, type.shape)}; write a .npy file"
                )
        return self._table(np.empty(0, self.dtype)).schema

    def write_parquet(self, file: IO[bytes], row_groups: Iterable[Array]) -> None:
        from pyarrow import parquet

        # A dictionary takes several times as long to write, and outputs seldom repeat.
        with parquet.ParquetWriter(file, self.arrow_schema(), use_dictionary=False) as writer:
            for records in row_groups:
                writer.write_table(self._table(records))

    def _table(self, records: Array) -> Any:
        import pyarrow

        hidden = {field.lengths for field in self.fields}
        columns = {
            name: _arrow_column(name, records[name], None if lengths is None else records[lengths])
            for name, _, lengths in self.fields
            if name not in hidden
        }
        return pyarrow.table(columns)


def _fields(tree: Any, name: str) -> Iterable[_Field]:
    if isinstance(tree, int):
        yield _Field(name or _UNNAMED, tree)
    elif isinstance(tree, Ragged) and all(isinstance(leaf, int) for leaf in tree):
        lengths = f"{name or _UNNAMED}.lengths"
        yield from (_Field(name or _UNNAMED, tree.values, lengths), _Field(lengths, tree.lengths))
    elif optree.tree_is_leaf(tree):
        raise InvalidArgumentError(
            f"write_to needs outputs in dicts, tuples or lists, got a {type(tree).__name__}"
        )
    elif isinstance(tree, tuple | list):
        for key, part in zip(getattr(tree, "_fields", range(len(tree))), tree):
            is_numbered = isinstance(key, int)
            yield from _fields(
                part, f"{name or _UNNAMED}_{key}" if is_numbered else _join(name, key)
            )
    elif tree is not None:
        for key, part in tree.items():
            yield from _fields(part, _join(name, key))


def _join(name: str, key: object) -> str:
    return f"{name}.{key}" if name else str(key)


def _stored_type(shape: Shape) -> np.dtype[Any]:
    """Neither format names the types of `ml_dtypes`, so they take one that holds their values."""
    if shape.dtype.type.__module__ == "numpy":
        return shape.dtype
    return np.dtype(np.float32 if shape.type.is_float else np.int8)


def _arrow_column(name: str, values: Array, lengths: Array | None) -> Any:
    import pyarrow

    if lengths is not None:
        if (wrong := lengths[(lengths < 0) | (lengths > values.shape[1])]).size:
            raise InvalidArgumentError(
                f"the output {name!r} has a length of {wrong[0]}, but {values.shape[1]} values"
            )
        kept = values[np.arange(values.shape[1]) < lengths[:, np.newaxis]]
        offsets = np.cumsum(np.concatenate([[0], lengths]), dtype=np.int32)
        return pyarrow.ListArray.from_arrays(offsets, _arrow_column(name, kept, None))
    column = pyarrow.array(values.ravel())
    for size in values.shape[:0:-1]:
        column = pyarrow.FixedSizeListArray.from_arrays(column, size)
    return column
