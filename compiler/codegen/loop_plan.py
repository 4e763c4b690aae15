"""The plan of a nest's loops."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from compiler.codegen.strip_mining import Strip, split
from compiler.hlo.instruction import Instruction


@dataclass(frozen=True)
class Axis:
    extent: int
    stride: int  # in the nest's row-major offset
    is_reduced: bool
    cuts: tuple[int, ...] = ()
    lanes: int = 1
    copies: int = 1  # unrolled, to transpose square tiles or to reduce several rows together
    weaves: bool = False  # whether stores wait for the few elements that lie between its lanes
    band: int = 0  # if reduced: this many rows are added to all the totals before the next ones

    @property
    def pieces(self) -> list[Strip]:
        spans = itertools.pairwise((0, *self.cuts, self.extent))
        return [p for start, limit in spans for p in split(start, limit, self.lanes * self.copies)]


@dataclass(frozen=True)
class Loops:
    axes: Sequence[Axis]  # outermost first
    # Small inputs that are read so often across their rows that a transposed copy pays: each with
    # the length of those rows.
    turned: Mapping[Instruction, int]
