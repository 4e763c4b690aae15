"""Values on their way into a ring: whole arrays, or rows of tables that native code gathers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import Array
from transport.native import rings
from transport.native.records import NOT_LENT
from transport.native.routines import Routine
from transport.shm.value_layout import ValueFormat, format_of


@dataclass(frozen=True)
class Gathered:
    """Stands for `table[rows]`, with zeros wherever the row number is negative.

    The table is row-major. Indexing this selects among the row numbers.

    Attributes:
        lent_at: The offset of the table in the heap of the host's first replica, if it stays there
            until the value is taken. The ring then carries only the numbers, and only a device can
            take it.
    """

    table: Array
    rows: Array
    lent_at: int = NOT_LENT

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.table.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape + self.table.shape[1:]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Any) -> Gathered:
        return replace(self, rows=self.rows[key])


Leaf: TypeAlias = Array | Gathered


class Parcel(NamedTuple):
    """The arguments of a native `put`."""

    routine: Routine
    format: ValueFormat
    words: list[int]
    owners: Sequence[object]  # of the addresses among the words


def parcel(format: ValueFormat, leaves: Sequence[Leaf], batch: tuple[int, ...]) -> Parcel:
    """Each leaf has `batch` as leading axes. All is checked, as native code trusts it."""
    dense = [_dense(leaf) for leaf in leaves]
    given = [(leaf.dtype, leaf.shape) for leaf in dense]
    expected = [(leaf.dtype, batch + leaf.dims) for leaf in format.leaves]
    if given != expected:
        raise InvalidArgumentError(f"expected arrays of {expected}, got {given}")
    arrays = [leaf for leaf in dense if not isinstance(leaf, Gathered)]
    if len(arrays) == len(dense):
        return Parcel(rings.put, format, addresses(arrays), arrays)
    tables = [_as_gathered(leaf, batch) for leaf in dense]
    if any(leaf.lent_at != NOT_LENT for leaf in tables):
        return _by_reference(format, tables, batch)
    return _gathering(format, tables, batch)


def addresses(arrays: Sequence[Array]) -> list[int]:
    return [array.ctypes.data for array in arrays]


def _dense(leaf: Leaf) -> Leaf:
    if not isinstance(leaf, Gathered):
        return np.asarray(leaf, order="C")
    table, rows = leaf.table, np.asarray(leaf.rows, np.int64, order="C")
    if not table.flags.c_contiguous or rows.max(initial=-1) >= len(table):
        raise InvalidArgumentError(
            f"expected a row-major table that has row {rows.max(initial=0)}, "
            f"got one of {table.shape} with strides {table.strides}"
        )
    return replace(leaf, rows=rows)


def _as_gathered(leaf: Leaf, batch: tuple[int, ...]) -> Gathered:
    if isinstance(leaf, Gathered):
        return leaf
    table = leaf.reshape(math.prod(batch), *leaf.shape[len(batch) :])
    return Gathered(table, np.arange(len(table), dtype=np.int64).reshape(batch))


def _pieces(leaf: Gathered, batch: tuple[int, ...]) -> tuple[int, int]:
    """How many rows one value has, and the bytes in each."""
    row_bytes = leaf.table.itemsize * math.prod(leaf.table.shape[1:])
    return math.prod(leaf.rows.shape[len(batch) :]), row_bytes


def _gathering(format: ValueFormat, leaves: Sequence[Gathered], batch: tuple[int, ...]) -> Parcel:
    words = [n for x in leaves for n in (*addresses([x.table, x.rows]), *_pieces(x, batch))]
    return Parcel(rings.put_gathered, format, words, leaves)


def _by_reference(
    format: ValueFormat, leaves: Sequence[Gathered], batch: tuple[int, ...]
) -> Parcel:
    """Each leaf becomes a `records.Loan`, and then its row numbers or else its bytes."""
    parts = []
    for leaf in leaves:
        count, row_bytes = _pieces(leaf, batch)
        offset = leaf.lent_at if count * row_bytes else NOT_LENT
        loan = Gathered(np.array([[offset, count]], np.int64), np.zeros(batch, np.int64))
        parts += [loan, leaf if offset == NOT_LENT else _as_gathered(leaf.rows, batch)]
    sizes = tuple(math.prod(_pieces(part, batch)) for part in parts)
    return _gathering(format_of(format.shape, sizes), parts, batch)
