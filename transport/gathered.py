"""Rows of a table that a queue copies straight into its ring, with no copy in between."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.types import Array


@dataclass(frozen=True)
class Gathered:
    """Stands for `table[rows]`, with zeros wherever the row number is negative.

    The table is row-major. Indexing this selects among the row numbers.
    """

    table: Array
    rows: Array

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.table.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows.shape + self.table.shape[1:]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, key: Any) -> Gathered:
        return Gathered(self.table, self.rows[key])

    @staticmethod
    def checked(leaf: Gathered | Array, value_axes: int) -> Gathered:
        """Any leaf as one of these, made sure of so that native code reads nothing beyond it."""
        if not isinstance(leaf, Gathered):
            values, dense = leaf.shape[:value_axes], np.asarray(leaf, order="C")
            table = dense.reshape(math.prod(values), *leaf.shape[value_axes:])
            return Gathered(table, np.arange(len(table), dtype=np.int64).reshape(values))
        table, rows = leaf.table, np.asarray(leaf.rows, np.int64, order="C")
        if not table.flags.c_contiguous or rows.max(initial=-1) >= len(table):
            raise InvalidArgumentError(
                f"expected a row-major table that has row {rows.max(initial=0)}, "
                f"got one of {table.shape} with strides {table.strides}"
            )
        return Gathered(table, rows)

    def words(self, value_axes: int) -> tuple[int, ...]:
        """What `rings.put_gathered` needs to know of it."""
        pieces = math.prod(self.rows.shape[value_axes:])
        piece_bytes = self.table.itemsize * math.prod(self.table.shape[1:])
        return self.table.ctypes.data, self.rows.ctypes.data, pieces, piece_bytes
