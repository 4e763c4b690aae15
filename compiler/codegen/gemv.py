"""Emits a matmul of so few rows that it waits for its right operand, as in decoding.

That operand is read once, and is widened in registers. Memory delivers the most to a few long
*streams* of rising addresses, far apart, so the loops and their prefetches make such streams.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from compiler.codegen.elements import Scratch
from compiler.codegen.matmul_operands import Operand, Place, StoredAt, add_products
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import S64, U8
from compiler.lir.function import Function, Variable
from compiler.lir.index import Index, linearise
from compiler.lir.loops import TripRange, loop_over, strip_mine, strips
from compiler.lir.maths.floats import MAX_PLAIN_TERMS, RUN_TERMS, carry
from compiler.lir.memory import Pointer
from compiler.lir.value import Value, interleave
from compiler.matmul_tiling import dot_product_of, even_size, is_dequantized, summed_depth

_Sum = list[Variable]  # a vector of sums, as the phases in which the right operand comes


class _Rows(NamedTuple):
    first: Index
    height: int


class _FewRowsEmitter:
    """What both forms share. A trip is one tile's columns, of one *group* of matrices."""

    _tiles: int
    _group = 1  # matrices that are streamed together

    def __init__(self, f: Function, matmul: Instruction, stored_at: StoredAt) -> None:
        self._f, self._dims, self._result = f, matmul.shape.dims, stored_at(matmul)
        self._lhs, self._rhs = (Operand(f, matmul, side, stored_at) for side in (0, 1))
        self._product, self._tuning = dot_product_of(matmul, f.target), f.target.tuning
        self._type, self._lanes = matmul.shape.type, f.target.lanes(matmul.shape.type)
        self._batch, self._m, self._n = matmul.shape.dims
        self._k = matmul.operands[0].shape.dims[2] // self._lhs.terms
        registers = f.target.tile_rows * f.target.tile_vectors  # that can hold sums
        # Dequantizing a vector takes registers too, and hides the latency of the sums.
        self._is_dequantized = is_dequantized(matmul.operands[1])
        self._registers = 2 * registers // 3 if self._is_dequantized else registers
        self._vectors = registers // 3 if self._is_dequantized else registers

    def _emit(self, batch: Index, group: int, rows: _Rows, tiles: TripRange) -> None:
        raise NotImplementedError

    @property
    def trips(self) -> int:
        return self._batch // self._group * self._tiles

    def emit_trips(self, trips: TripRange) -> None:
        for batch, tiles in trips.by_rows(self._f, self._tiles):
            self._emit(batch, self._group, _Rows(Index(), self._m), tiles)

    def emit_block(self, start: Index, size: int) -> None:
        matrices, (batch, row) = (
            max(1, size // (self._m * self._n)),
            divmod(start // self._n, self._m),
        )
        rows, every = (
            _Rows(row, min(self._m, size // self._n)),
            TripRange(Index(), Index(self._tiles)),
        )
        group = self._group if matrices == self._batch else 1
        with self._f.loop(matrices // group) as matrix:
            self._emit(batch + matrix, group, rows, every)

    def _zeros(self, lanes: int, phases: int) -> _Sum:
        zero = self._f.constant(self._type, 0, lanes // phases)
        return [self._f.variable(zero) for _ in range(phases)]

    def _add(self, totals: _Sum, lefts: Sequence[Value], rights: Sequence[Value]) -> None:
        for total, left, right in zip(totals, lefts, rights, strict=True):
            total.set(add_products(self._product, total.get(), left, right))

    def _prefetch(self, start: Pointer, nbytes: int) -> None:
        for line in range(0, nbytes, self._tuning.cache_line_bytes):
            (start + line).prefetch()


class _Band(NamedTuple):
    """Rows of the right operand that are read side by side, within a block that is summed apart."""

    block: Index  # the block's first row
    depth: int  # of the block
    start: Index  # within the block
    height: int


class _Tile(NamedTuple):
    """The results that are summed in registers."""

    batch: Index
    top: Index
    left: Index
    height: int
    width: int


_Ahead = Callable[[Index], Pointer]  # what to prefetch beside the n-th row of a band


class OuterProductEmitter(_FewRowsEmitter):
    """For a right operand with contiguous rows: adds a band of them at a time to all the sums."""

    def __init__(
        self, f: Function, matmul: Instruction, stored_at: StoredAt, scratch: Scratch
    ) -> None:
        super().__init__(f, matmul, stored_at)
        tuning, rhs, period = self._tuning, self._rhs, self._rhs.free_period
        # At least two vectors share each load of the left operand.
        self._height = even_size(self._m, max(1, self._registers // max(period, 2)), 1)
        most = min(self._vectors, tuning.max_streamed_tile_vectors)
        vectors = min(self._registers // self._height, most)
        self._width = self._lanes * max(period, 1 << vectors.bit_length() - 1)
        self._tiles = -(-self._n // self._width)
        # Long rows are streams by themselves. Short ones make one stream for each matrix.
        self._row_bytes = rhs.distance(depth=1) // rhs.terms
        self._has_long_rows = rhs.distance(free=self._n) >= tuning.min_stream_bytes
        self._group = 1 if self._has_long_rows or self._batch % 2 else 2
        self._depth = summed_depth(matmul, f.target)
        is_light = self._has_long_rows and self._m == 1
        rows = tuning.memory_streams if is_light else tuning.band_rows
        if self._is_dequantized or (self._m > 1 and rhs.distance(free=self._n) <= self._n):
            rows = max(rows * rhs.depth_period, tuning.narrow_band_rows)
        self._band = min(self._depth, max(1, rows // rhs.terms))
        tile = self._group * self._m * self._width
        fitting = tuning.streamed_block_bytes // (tile * self._type.bytes)
        self._block = even_size(self._tiles, max(1, fitting), 1)
        self._partial_sums = scratch(self._type, self._block * tile * (self._band < self._depth))

    def _emit(self, batch: Index, group: int, rows: _Rows, tiles: TripRange) -> None:
        f, columns = self._f, strip_mine(0, self._n, self._width)
        with f.loop(tiles.begin, tiles.end, self._block) as first:
            end = Index.of(f.value(first + self._block).min(f.value(tiles.end)), 1, tiles.end.high)
            is_whole = f.value(end - first).eq(self._tiles)
            for band in self._bands():
                with f.loop(group) as member:
                    matrix, k = batch + member * (self._batch // group), band.block + band.start
                    for column, width in loop_over(f, columns, TripRange(first, end)):
                        ahead = self._ahead(Place(batch, column, k), member, group, is_whole)
                        slot = member * self._block * self._width + column - first * self._width
                        for row, height in strips(f, rows.height, self._height):
                            saved = self._partial_sums + slot * self._m + row * self._width
                            tile = _Tile(matrix, rows.first + row, column, height, width)
                            self._emit_tile(tile, band, saved, ahead)

    def _bands(self) -> Iterator[_Band]:
        for block, depth in strips(self._f, self._k, self._depth):
            for start, height in strips(self._f, depth, self._band):
                yield _Band(block, depth, start, height)

    def _ahead(self, place: Place, member: Index, group: int, is_whole: Value) -> _Ahead:
        """Chooses the prefetches of a tile: its share of the next band.

        Whole rows are fetched in the order of their addresses, for the group's matrices in turn.
        """
        f, rhs, row_bytes = self._f, self._rhs, self._row_bytes
        apart, distance = self._batch // group, self._tuning.prefetch_distance_bytes
        own = rhs.address(place._replace(batch=place.batch + member * apart))
        band_bytes = self._band * rhs.terms * row_bytes
        is_dense = is_whole & (row_bytes == rhs.distance(free=self._n))
        first, last = (
            rhs.address(Place(place.batch + n * apart, Index(), place.depth))
            for n in (0, group - 1)
        )
        number = member * self._tiles + place.free // self._width
        done = number * abs(band_bytes) // (group * self._tiles)
        start = Pointer(is_dense.select((first + done + distance).address, own.address), U8)
        between = last.address.bitcast(S64) - first.address.bitcast(S64)
        to_other = is_dense.select(between, row_bytes)
        onward = is_dense.select(f.value(rhs.distance(free=self._width)), group * row_bytes)
        return lambda row: (
            start + band_bytes + (f.value(row % group) * to_other + f.value(row // group) * onward)
        )

    def _emit_tile(self, tile: _Tile, band: _Band, saved: Pointer, ahead: _Ahead) -> None:
        """Adds a band's products to a tile, which is `saved` between the bands of a block."""
        f, rhs = self._f, self._rhs
        phases = 1 if tile.width % rhs.free_period else rhs.free_period
        sums = [self._zeros(tile.width, phases) for _ in range(tile.height)]
        lanes = tile.width // phases
        slots = [(x, n * lanes + Index.lane(lanes)) for n, x in enumerate(itertools.chain(*sums))]
        if band.start.high > 0:
            with f.when(f.value(band.start) > 0):
                for total, slot in slots:
                    total.set(saved[slot])
        for step, count in strips(f, band.height, max(rhs.depth_period, self._group // rhs.terms)):
            first = _hide_from_lsr(f, step // count) * count if step.terms else step
            for row in (first + n for n in range(count)):
                for term in range(0 if self._has_long_rows else rhs.terms):
                    self._prefetch(ahead(row * rhs.terms + term), rhs.distance(free=self._width))
                self._add_row(tile, band.block + band.start + row, sums)
        is_last = f.value(band.start + band.height).eq(band.depth)
        if band.start.low + band.height < band.depth:
            with f.when(~is_last):
                for total, slot in slots:
                    saved[slot] = total.get()
        if band.start.high + band.height == band.depth:
            with f.when(is_last):
                self._store(tile, sums, band.block)

    def _add_row(self, tile: _Tile, k: Index, sums: Sequence[_Sum]) -> None:
        factors = self._rhs.phases(Place(tile.batch, tile.left + Index.lane(tile.width), k))
        for row, totals in enumerate(sums):
            factor = self._lhs[Place(tile.batch, tile.top + row, k)]
            self._add(totals, [factor] * len(factors), factors)

    def _store(self, tile: _Tile, sums: Sequence[_Sum], block: Index) -> None:
        """Stores the sums of the first block, and adds those of a later one."""
        for row, phases in enumerate(sums):
            at = linearise(
                [tile.batch, tile.top + row, tile.left + Index.lane(tile.width)], self._dims
            )
            value = interleave([total.get() for total in phases])
            if block.high > 0:
                value = (self._f.value(block) > 0).select(value + self._result[at], value)
            self._result[at] = value


class InnerProductEmitter(_FewRowsEmitter):
    """For a right operand with contiguous columns: each lane sums a part of each result.

    A tile's columns lie far apart, so that each is part of a stream.
    """

    def __init__(
        self, f: Function, matmul: Instruction, stored_at: StoredAt, scratch: Scratch
    ) -> None:
        super().__init__(f, matmul, stored_at)
        tuning, period = self._tuning, self._rhs.depth_period
        self._sums = 1 + (self._m < tuning.min_matmul_side_elements)  # vectors for each result
        self._phases = period if self._rhs.terms == 1 else 1
        self._step = max(self._sums, period) * self._lanes
        fitting = max(1, min(self._registers // self._m, self._vectors) // self._sums)
        self._width = min(fitting, tuning.memory_streams, self._n)
        self._tiles = -(-self._n // self._width)
        # The steps of a group of weights share its scale, and those of a cache line one prefetch.
        vectors = self._width * self._step // self._lanes
        most = max(1, tuning.dequantized_trip_vectors * self._is_dequantized // vectors // self._m)
        self._unrolled = math.gcd(1 << most.bit_length() - 1, self._k // self._step)
        self._left_phases = scratch(self._type, self._m * self._k * (self._phases > 1))

    def _emit(self, batch: Index, group: int, rows: _Rows, tiles: TripRange) -> None:
        if self._phases > 1:
            self._separate_left(batch, rows)
        apart = self._n // self._width
        for first, count in loop_over(self._f, strip_mine(0, self._n, self._width), tiles):
            if count == self._width:
                self._emit_tile(batch, rows, [first // count + n * apart for n in range(count)])
            else:
                self._emit_tile(batch, rows, [first + n for n in range(count)])

    def _separate_left(self, batch: Index, rows: _Rows) -> None:
        """Copies the left operand, with each step in the phases in which the right one comes."""
        f, step, lane = self._f, self._step, Index.lane(self._step)
        order = sorted(range(step), key=lambda n: n % self._phases)
        with f.loop(rows.height) as row, f.loop(0, self._k, step) as k:
            left = self._lhs[Place(batch, rows.first + row, k + lane)].splat(step)
            self._left_phases[row * self._k + k + lane] = left.shuffle(order)

    def _emit_tile(self, batch: Index, rows: _Rows, columns: Sequence[Index]) -> None:
        f, length = self._f, self._step * self._unrolled
        trips, terms = self._k // length, length // self._lanes // self._sums
        is_long = self._type.is_float and trips * terms > MAX_PLAIN_TERMS
        results = list(itertools.product(range(rows.height), columns))
        parts = self._sums if self._phases > 1 else 1
        lanes = self._sums * self._lanes if self._phases > 1 else self._step
        sums = [self._zeros(lanes, parts) for _ in results]
        totals = [self._zeros(lanes, parts) for _ in results] if is_long else sums
        for start, count in strips(f, trips, RUN_TERMS // terms if is_long else trips):
            with f.loop(count) as trip:
                k = (start + trip) * length
                for column in columns:
                    here = self._rhs.address(Place(batch, column, k))
                    ahead = here + self._tuning.prefetch_distance_bytes
                    self._prefetch(ahead, self._rhs.distance(depth=length))
                for step in range(0, length, self._step):
                    self._add_step(batch, rows, columns, k + step, sums)
            if is_long:
                for total, run in zip(itertools.chain(*totals), itertools.chain(*sums)):
                    new, error = carry(total.get(), run.get())
                    total.set(new)
                    run.set(error)
        for (row, column), each in zip(results, totals):
            at = linearise([batch, rows.first + row, column], self._dims)
            self._result[at] = _sum_lanes(each)

    def _add_step(
        self, batch: Index, rows: _Rows, columns: Sequence[Index], k: Index, sums: Sequence[_Sum]
    ) -> None:
        along = k + Index.lane(self._step)
        factors = [self._rhs.phases(Place(batch, column, along)) for column in columns]
        for phase, row in itertools.product(range(self._phases), range(rows.height)):
            if self._phases > 1:
                first = row * self._k + k + phase * self._lanes
                left = self._left_phases[first + Index.lane(self._lanes)]
            else:
                left = self._lhs[Place(batch, rows.first + row, along)]
            for totals, rights in zip(sums[row * len(columns) :], factors):
                self._add([totals[phase % len(totals)]], [left], [rights[phase]])


def _hide_from_lsr(f: Function, counter: Index) -> Index:
    """The same index, but no induction variable to LLVM, which would keep one for each address."""
    return Index.of(f.value(counter).intrinsic("expect", 0), counter.low, counter.high)


def _sum_lanes(phases: _Sum) -> Value:
    """Adds the lanes as a tree, in the order of a reduction."""
    vector = interleave([phase.get() for phase in phases])
    while (half := vector.lanes // 2) > 0:
        vector = vector.shuffle(range(half)) + vector.shuffle(range(half, 2 * half))
    return vector + 0
