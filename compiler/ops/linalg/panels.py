"""The panel layout and the register tile that the generated factorisations share.

A matrix is cut into panels of columns, each one or two vectors wide. Nearly all the work is in one
tile, which subtracts multiples of the rows above from a few rows of a panel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from compiler.hlo.instruction import Instruction
from compiler.hlo.types import ElementType, integer_type
from compiler.lir.function import Function
from compiler.lir.index import Index, Point, delinearise
from compiler.lir.memory import View
from compiler.lir.value import Value
from compiler.ops.linalg import scalars
from compiler.ops.linalg.scalars import Rows
from compiler.ops.linalg.signatures import batch_dims
from compiler.ops.traits import KernelBuilder

TILE_ROWS = 4
_TALL = 64  # rows, from which a sum down a column is split, so that its steps overlap

Coefficient = Callable[[Index, Index], Value]  # what to take from one row, of another


def panel_width(f: Function, type: ElementType) -> int:
    return max(TILE_ROWS, f.target.lanes(type) * (1 if type.is_complex else 2))


def eliminate(
    f: Function,
    tile: Sequence[Value],
    first: Index,
    above: AbstractContextManager[Index],
    row: Callable[[Index], Value],
    coefficient: Coefficient,
) -> list[Value]:
    """Subtracts from the tile at row `first` multiples of each row that `above` loops over."""
    totals = [f.variable(x) for x in tile]
    with above as k:
        solved = row(k)
        for r, total in enumerate(totals):
            total.set(scalars.minus_product(total.get(), coefficient(first + r, k), solved))
    return [total.get() for total in totals]


def solve_tile(
    tile: Sequence[Value],
    first: Index,
    coefficient: Coefficient,
    divisor: Callable[[Index], Value] | None,
) -> list[Value]:
    """Solves the tile's own small triangle. Without a divisor, its diagonal is 1."""
    solved: list[Value] = []
    for r, x in enumerate(tile):
        for k, earlier in enumerate(solved):
            x = scalars.minus_product(x, coefficient(first + r, first + k), earlier)
        solved.append(scalars.divide(x, divisor(first + r)) if divisor else x)
    return solved


class Panels:
    """A matrix in scratch, stored panel by panel and padded with zeros."""

    def __init__(self, work: KernelBuilder, type: ElementType, rows: int, columns: int) -> None:
        self.work, self.f, self.rows, self.columns = work, work.f, rows, columns
        self.width = min(panel_width(work.f, type), max(TILE_ROWS, 1 << (columns - 1).bit_length()))
        self.count, self.lanes = -(-columns // self.width), Index.lane(self.width)
        self._chains = TILE_ROWS if rows >= _TALL else 1
        self.height = max(rows + -rows % self.width, rows + self._chains - 1)
        self.memory = Rows(work, type, self.count, self.height, self.width)

    def __getitem__(self, at: tuple[Index, Index]) -> Value:
        panel, column = divmod(at[1], self.width)
        return self.memory[panel, at[0], column]

    def _row_vectors(self, is_upper: bool) -> Iterator[tuple[Index, Index, Index]]:
        """Each row of each panel, with lanes for the columns that the matrix has."""
        whole, rest = divmod(self.columns, self.width)
        if whole:
            with self.f.loop(whole) as panel:
                with self.f.loop((panel + 1) * self.width if is_upper else self.rows) as i:
                    yield i, panel, self.lanes
        if rest:
            with self.f.loop(self.rows) as i:
                yield i, Index(whole), Index.lane(rest)

    def load(self, element: Callable[[Index, Index], Value], *, is_upper: bool = False) -> None:
        """Fills the panels. For an upper triangle, skips what is below the diagonal blocks."""
        zeros = self.f.constant(self.memory.type, 0, self.width)
        if self.columns % self.width:
            with self.f.loop(self.rows) as i:
                self.memory[self.count - 1, i, self.lanes] = zeros
        if self.height > self.rows:
            with self.f.loop(self.count) as panel, self.f.loop(self.rows, self.height) as i:
                self.memory[panel, i, self.lanes] = zeros
        for i, panel, lanes in self._row_vectors(is_upper):
            self.memory[panel, i, lanes] = element(i, panel * self.width + lanes)

    def unload(self, *, is_upper: bool = False) -> Iterator[tuple[Index, Index, Value]]:
        for i, panel, lanes in self._row_vectors(is_upper):
            yield i, panel * self.width + lanes, self.memory[panel, i, lanes]

    def update(
        self,
        panel: Index,
        limit: Index,
        coefficient: Coefficient,
        divisor: Callable[[Index], Value] | None,
    ) -> None:
        """The left-looking update: applies the finished panels to this one's rows to `limit`."""
        f, start = self.f, panel * self.width
        with f.loop(limit // TILE_ROWS) as number:
            first = number * TILE_ROWS
            tile = [self.memory[panel, first + r, self.lanes] for r in range(TILE_ROWS)]
            above = self._by_panels(f.value(first).min(f.value(start)))
            tile = eliminate(
                f, tile, first, above, lambda k: self.memory[panel, k, self.lanes], coefficient
            )
            self._put(panel, first, tile)
            with f.when(f.value(first) < f.value(start)):
                self._put(panel, first, solve_tile(tile, first, coefficient, divisor))

    @contextmanager
    def _by_panels(self, limit: Value) -> Iterator[Index]:
        """Counts to `limit` in two loops, so that dividing by the width costs nothing."""
        with self.f.loop((limit + (self.width - 1)) / self.width) as panel:
            remaining = (limit - self.f.value(panel * self.width)).min(self.width)
            with self.f.loop(Index.of(remaining, 1, self.width)) as offset:
                yield panel * self.width + offset

    def _put(self, panel: Index, first: Index, tile: Sequence[Value]) -> None:
        for r, x in enumerate(tile):
            self.memory[panel, first + r, self.lanes] = x

    def fold_rows(
        self, first: Index, zero: Value, step: Callable[[Value, Index], Value]
    ) -> list[Value]:
        """Returns partial totals of the rows from `first` on. It may read a few padding rows."""
        totals = [self.f.variable(zero) for _ in range(self._chains)]
        with self.f.loop(first, self.rows, self._chains) as i:
            for r, total in enumerate(totals):
                total.set(step(total.get(), i + r))
        return [total.get() for total in totals]

    def lanes_after(self, column: Index) -> Value:
        """How far each lane lies to the right of one of the panel's columns."""
        type = integer_type(self.memory.type.real.bits, signed=True)
        return self.f.constants(type, range(self.width)) - self.f.value(column).cast(type)

    def own_columns(self, panel: Index, limit: int) -> AbstractContextManager[Index]:
        """A loop over the panel's columns, as far as the matrix's column `limit`."""
        remaining = self.f.value(limit - panel * self.width).min(self.width)
        return self.f.loop(Index.of(remaining, 0, self.width))


@contextmanager
def each_matrix(
    instruction: Instruction, work: KernelBuilder
) -> Iterator[tuple[Point, list[View]]]:
    """A member of the batch, and its part of each result."""
    first = instruction.operands[0].shape
    batch = batch_dims(instruction["routine"], first)
    count = math.prod(batch)
    cycles = first.size // count * (8 + first.dims[-1] // 16)
    with work.parallel(count, cycles) as number:
        parts = []
        for leaf, shape in enumerate(instruction.shape.leaves()):
            dims = shape.dims[len(batch) :]
            parts.append(View.row_major(work.result(leaf).pointer + number * math.prod(dims), dims))
        yield delinearise(number, batch), parts
