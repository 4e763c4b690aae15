"""`Ragged`: rows of differing length, padded to one of a few widths."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from compiler.hlo.types import Array


class Ragged(NamedTuple):
    """A column of rows of differing length, as a `Dataset` with `pad_to` gives it.

    Attributes:
        values: Indexed by row and place in the row, with zeros past each row's length.
        lengths: Of each row, as int32. A row of padding has length 0.
    """

    values: Any
    lengths: Any


class RowError(ValueError):
    """A fault in one row of a column. Its text goes on from the row's name."""

    def __init__(self, row: int | np.integer[Any], problem: str) -> None:
        super().__init__(f"row {row:,} {problem}")
        self.row, self.problem = int(row), problem


def check_lengths(lengths: Array, width: int) -> None:
    if (is_long := lengths > width).any():
        row = is_long.argmax()
        raise RowError(
            row, f"has {lengths[row]:,} values, but pad_to ends at {width:,}; add a wider width"
        )


def pad_rows(values: Array, lengths: Array, width: int) -> Ragged:
    """Pads rows that lie one after another in `values`."""
    check_lengths(lengths, width)
    padded = np.zeros((len(lengths), width, *values.shape[1:]), values.dtype)
    padded[np.arange(width) < lengths[:, np.newaxis]] = values
    return Ragged(padded, lengths.astype(np.int32))
