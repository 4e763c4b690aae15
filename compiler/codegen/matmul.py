"""Emits a matmul, which convolutions become too: one micro-kernel inside plain loops.

A block of the right operand stays in the L2 cache as panels one tile wide, while a few rows of the
left stay in L1 and meet each panel in turn. The left operand is found through a table of row
offsets and a table of depth offsets, so a transposed matrix or an image's windows need no copy.
Each block's products are summed apart and then added to the result, which rounds less.
`compiler.matmul_tiling` chooses the sizes, and `codegen.gemv` emits products of few rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Protocol

from compiler.codegen.elements import Scratch
from compiler.codegen.gemv import InnerProductEmitter, OuterProductEmitter
from compiler.codegen.matmul_operands import Operand, Place, StoredAt, add_products
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import PRED, S64, U8, U32, ElementType
from compiler.lir.dot_products import DotProduct
from compiler.lir.function import Function, Module, Variable
from compiler.lir.index import Index, linearise
from compiler.lir.loops import Strip, TripRange, count_trips, loop_over, strip_mine, strips
from compiler.lir.memory import Pointer
from compiler.lir.value import POINTER, transpose
from compiler.matmul_tiling import Form, Packing, choose_form, choose_tiling, dot_product_of

_ZERO = Index()


class MatmulEmitter(Protocol):
    """Emits one matmul of a kernel, whole or for a block of its rows."""

    @property
    def trips(self) -> int:
        """How many independent parts `emit_trips` divides the whole product into."""

    def emit_trips(self, trips: TripRange) -> None: ...

    def emit_block(self, start: Index, size: int) -> None:
        """Computes `size` elements from `start`: whole matrices, or else whole rows of one."""


def matmul_emitter(
    f: Function, matmul: Instruction, stored_at: StoredAt, scratch: Scratch
) -> MatmulEmitter:
    match choose_form(matmul, f.target):
        case Form.OUTER_PRODUCTS:
            return OuterProductEmitter(f, matmul, stored_at, scratch)
        case Form.INNER_PRODUCTS:
            return InnerProductEmitter(f, matmul, stored_at, scratch)
    return _BlockedEmitter(f, matmul, stored_at, scratch)


class _BlockedEmitter:
    """The `MatmulEmitter` of register tiles and packed blocks. Depths count words."""

    def __init__(
        self, f: Function, matmul: Instruction, stored_at: StoredAt, scratch: Scratch
    ) -> None:
        self._f, self._dims, self._result = f, matmul.shape.dims, stored_at(matmul)
        self._lhs, self._rhs = (Operand(f, matmul, side, stored_at) for side in (0, 1))
        self._product, word = dot_product_of(matmul, f.target), self._lhs.type
        self.tiling = tiling = choose_tiling(matmul, f.target)
        self._is_lower = matmul["lower"]
        self._k = matmul.operands[0].shape.dims[2] // self._lhs.terms
        self._panels = strip_mine(0, self._dims[2], tiling.width)
        self._ahead, self._lanes = f.target.tuning.prefetch_distance_rows, f.target.lanes(word)
        self._row_offsets = scratch(S64, tiling.height)
        self._depth_offsets = scratch(S64, tiling.depth)
        # Packed panels and tiles lie a little apart, or they would all want the same cache sets.
        self._pitch = tiling.depth + 2
        self._row_pitch = (tiling.depth // self._lanes + 2) * self._lanes
        columns = tiling.block_panels * tiling.width * (tiling.right is not Packing.NONE)
        self._packed_rhs = scratch(word, self._pitch * columns)
        sizes = {
            Packing.ACROSS: self._pitch * tiling.strip_rows,
            Packing.ALONG: self._row_pitch * tiling.height,
        }
        self._packed_lhs = scratch(word, sizes.get(tiling.left, 0))

    @property
    def trips(self) -> int:
        return self._dims[0] * self.tiling.column_blocks * self.tiling.row_parts

    def emit_trips(self, trips: TripRange) -> None:
        """Neighbouring trips are parts of the rows, which share the packing of a block."""
        parts, row_strips = self.tiling.row_parts, self._row_strips(self._dims[1])
        together = 1 if self.tiling.right is Packing.NONE else parts
        for number, own in trips.by_rows(self._f, together):
            corner, first = divmod(number * together, parts)
            batch, block = divmod(corner, self.tiling.column_blocks)
            share = TripRange(*((first + n) * count_trips(row_strips) // parts for n in own))
            if self._is_lower:
                above = block * self.tiling.block_panels * self.tiling.width // row_strips[0].width
                begin = self._f.value(share.begin).max(self._f.value(above))
                share = share._replace(begin=Index.of(begin, 0, max(share.begin.high, above.high)))
            self._emit(batch, _ZERO, row_strips, share, block)

    def emit_block(self, start: Index, size: int) -> None:
        _, m, n = self._dims
        matrices, row_strips = max(1, size // (m * n)), self._row_strips(min(m, size // n))
        first_matrix, first_row = divmod(start // n, m)
        with self._f.loop(matrices) as matrix, self._f.loop(self.tiling.column_blocks) as block:
            self._emit(first_matrix + matrix, first_row, row_strips, None, block)

    def _row_strips(self, rows: int) -> list[Strip]:
        """The rows in the steps by which they are packed, and shared among threads."""
        if self.tiling.left is Packing.ACROSS:
            return strip_mine(0, rows, self.tiling.strip_rows)
        return self._row_tiles(rows)

    def _row_tiles(self, rows: int) -> list[Strip]:
        """The rows in tiles. A very short tile is bound by latency, so the last two are evened."""
        height = self.tiling.height
        rest = rows % height + height
        if rows < rest or rest % 2 or not height < rest < 1.5 * height:
            return strip_mine(0, rows, height)
        return [*strip_mine(0, rows - rest, height), Strip(rows - rest, 2, rest // 2)]

    def _emit(
        self,
        batch: Index,
        first_row: Index,
        row_strips: list[Strip],
        share: TripRange | None,
        block: Index,
    ) -> None:
        f, tiling = self._f, self.tiling
        panels = TripRange(block * tiling.block_panels, (block + 1) * tiling.block_panels)
        tables = self._row_offsets.address, self._depth_offsets.address
        for k, depth in strips(f, self._k, tiling.depth):
            self._fill_depth_offsets(k, depth)
            self._pack_right(batch, k, depth, panels)
            prefetched = f.variable(f.value(0))
            for top, height in loop_over(f, row_strips, share):
                for row, rows, left in self._left_tiles(batch, first_row + top, height, k, depth):
                    for column, columns in loop_over(
                        f, self._panels, self._needed(panels, row + rows)
                    ):
                        right = self._panel(batch, k, column, panels)
                        result = self._result.address(linearise([batch, row, column], self._dims))
                        if tiling.prefetches_left:
                            panel = column // tiling.width - panels.begin
                            self._prefetch_left(batch, row, rows, k, panel, result)
                        if tiling.prefetches_right:
                            self._prefetch_right(batch, k + depth, panels, prefetched)
                        sizes = map(f.value, (depth, tiling.panel_stride, self._dims[2]))
                        tile = f.module.shared(
                            _micro_kernel, result.type, self._product, rows, columns
                        )
                        addresses = left.address, *tables, right.address, result.address
                        f.call(tile, *addresses, *sizes, f.value(k) > 0)

    def _needed(self, panels: TripRange, bottom: Index) -> TripRange:
        """The panels of a block in which the rows above `bottom` have results."""
        if not self._is_lower:
            return panels
        diagonal = self._f.value((bottom + self.tiling.width - 1) // self.tiling.width)
        end = diagonal.min(self._f.value(panels.end))
        return panels._replace(end=Index.of(end, 1, panels.end.high))

    # Prefetching.

    def _prefetch_left(
        self, batch: Index, top: Index, rows: int, k: Index, panel: Index, result: Pointer
    ) -> None:
        """Prefetches the next tile's results, and this panel's share of the next left rows."""
        f, tiling, lhs = self._f, self.tiling, self._lhs
        line = f.target.tuning.cache_line_bytes // result.type.bytes
        lines = -(-tiling.depth // (tiling.block_panels * line))
        with f.loop(rows) as row:
            (result + row * self._dims[2] + tiling.width).prefetch()
            with f.loop(0 if tiling.left is Packing.ACROSS else lines) as n:
                depth = _at_most(f, k + (panel * lines + n) * line, self._k - 1)
                (lhs.address(Place(batch, top + row, depth)) + lhs.distance(free=rows)).prefetch()

    def _prefetch_right(self, batch: Index, end: Index, panels: TripRange, done: Variable) -> None:
        """Prefetches one tile's share of the block after that which ends at this depth.

        `done` counts the block's *runs*, its contiguous rows or columns, that have been fetched.
        """
        f, tiling, rhs = self._f, self.tiling, self._rhs
        (_, m, n), columns = self._dims, tiling.block_panels * tiling.width
        wraps, column = f.value(end).eq(self._k), f.value(panels.begin * tiling.width)
        k = Index.of(wraps.select(0, f.value(end)), 0, self._k - 1)
        left = Index.of(wraps.select(column + columns, column), 0, n + columns)
        is_across = tiling.right is Packing.ACROSS
        runs = tiling.depth if is_across else columns
        nbytes = rhs.distance(free=columns) if is_across else rhs.distance(depth=tiling.depth)
        each = -(-runs // (-(-m // tiling.height) * tiling.block_panels))
        first, line = done.get(), f.target.tuning.cache_line_bytes
        done.set((first + each).min(runs))
        with f.loop(Index.of(first, 0, runs), Index.of(done.get(), 0, runs)) as run:
            free, depth = (left, k + run) if is_across else (left + run, k)
            corner = rhs.address(
                Place(batch, _at_most(f, free, n - 1), _at_most(f, depth, self._k - 1))
            )
            with f.loop(0, nbytes + line - 1, line) as offset:
                for term in range(rhs.terms if is_across else 1):
                    (corner + offset + rhs.distance(depth=1) * term // rhs.terms).prefetch()

    # The left operand.

    def _fill_depth_offsets(self, first: Index, depth: int) -> None:
        f, lhs = self._f, self._lhs
        with f.loop(depth) as k:
            if self.tiling.left is Packing.NONE:
                here, origin = (lhs.offset(Place(_ZERO, _ZERO, at)) for at in (first + k, _ZERO))
                self._depth_offsets[k] = f.value(here - origin)
            else:
                step = self.tiling.height if self.tiling.left is Packing.ACROSS else 1
                self._depth_offsets[k] = f.value(k * step * lhs.type.bytes)

    def _left_tiles(
        self, batch: Index, top: Index, height: int, k: Index, depth: int
    ) -> Iterator[tuple[Index, int, Pointer]]:
        """Loops over a strip's tiles, yielding the first row, the rows and the base address."""
        f, lhs, tiles, packing = self._f, self._lhs, self._row_tiles(height), self.tiling.left
        if packing is Packing.ACROSS:
            self._pack_left_strip(Place(batch, top, k), height, depth)
        for start, rows in loop_over(f, tiles):
            corner = Place(batch, top + start, _ZERO)
            with f.loop(rows) as row:
                if packing is Packing.NONE:
                    offset = lhs.offset(Place(batch, top + start + row, _ZERO)) - lhs.offset(corner)
                elif packing is Packing.ACROSS:
                    offset = row * lhs.type.bytes
                else:
                    offset = row * self._row_pitch * lhs.type.bytes
                    self._pack_left_row(Place(batch, top + start + row, k), row, depth)
                self._row_offsets[row] = f.value(offset)
            if packing is Packing.NONE:
                yield corner.free, rows, lhs.address(corner)
            else:
                yield (
                    corner.free,
                    rows,
                    self._packed_left(start if packing is Packing.ACROSS else _ZERO),
                )

    def _packed_left(self, start: Index) -> Pointer:
        """The address of the packed tile at a row of the strip. A short one takes as much room."""
        height = self.tiling.height
        return self._packed_lhs + (start + height - 1) // height * height * self._pitch

    def _pack_left_strip(self, corner: Place, height: int, depth: int) -> None:
        """Packs tiles of a transposed left operand, each with its columns contiguous."""
        f, lhs, (batch, top, first) = self._f, self._lhs, corner
        for k in _unrolled(f, depth, lhs.depth_period):
            self._prefetch_ahead(lhs, Place(batch, top, first + k), height)
            column = lhs[Place(batch, top + Index.lane(height), first + k)]
            for start, trips, rows in self._row_tiles(height):
                for row in range(start, start + trips * rows, rows):
                    packed = self._packed_left(Index(row)) + k * self.tiling.height
                    # A whole vector is quicker to store, and the next overwrites its excess.
                    picks = [min(row + n, height - 1) for n in range(1 << (rows - 1).bit_length())]
                    packed[Index.lane(len(picks))] = column.splat(height).shuffle(picks)

    def _pack_left_row(self, corner: Place, row: Index, depth: int) -> None:
        for k, count in strips(self._f, depth, self._lanes * max(2, self._lhs.depth_period)):
            words = k + Index.lane(count)
            place = corner._replace(depth=corner.depth + words)
            start = self._lhs.address(corner._replace(depth=corner.depth + k))
            (start + self._lhs.distance(free=self.tiling.height)).prefetch()
            self._packed_lhs[row * self._row_pitch + words] = self._lhs[place]

    def _prefetch_ahead(self, operand: Operand, place: Place, count: int) -> None:
        """Prefetches what is packed a few steps deeper than `count` words from here."""
        line, step = self._f.target.tuning.cache_line_bytes, operand.distance(depth=1)
        ahead = operand.address(place) + operand.distance(depth=self._ahead)
        for term in range(operand.terms):
            for offset in range(0, min(operand.distance(free=count), count * 8), line):
                (ahead + offset + step * term // operand.terms).prefetch()

    # The right operand.

    def _panel(self, batch: Index, k: Index, column: Index, panels: TripRange) -> Pointer:
        """The address of the panel that starts at a column."""
        if self.tiling.right is Packing.NONE:
            return self._rhs.address(Place(batch, column, k))
        return self._packed_rhs + (column - panels.begin * self.tiling.width) * self._pitch

    def _pack_right(self, batch: Index, first: Index, depth: int, panels: TripRange) -> None:
        """Packs a block of the right operand, reading along whichever axis is contiguous."""
        f, rhs, width, packing = self._f, self._rhs, self.tiling.width, self.tiling.right
        if packing is Packing.ACROSS:
            for top, count in strips(f, depth, rhs.depth_period):
                for start, columns in loop_over(f, self._panels, panels):
                    panel, lane = self._panel(batch, first, start, panels), Index.lane(columns)
                    for k in (top + n for n in range(count)):
                        self._prefetch_ahead(rhs, Place(batch, start, first + k), columns)
                        panel[k * width + lane] = rhs[Place(batch, start + lane, first + k)]
        elif packing is not Packing.NONE:
            pack = self._pack_transposed if packing is Packing.ALONG else self._pack_in_runs
            for start, columns in loop_over(f, self._panels, panels):
                for column, count in strips(f, columns, self._lanes):
                    packed = self._panel(batch, first, start, panels) + column
                    pack(packed, Place(batch, start + column, first), count, depth)

    def _pack_transposed(self, packed: Pointer, corner: Place, columns: int, depth: int) -> None:
        """Packs a vector's columns by square tiles."""
        (batch, left, first), lanes = corner, self._lanes
        for top, count in strips(self._f, depth, lanes):
            along = first + top + Index.lane(count)
            read = [self._rhs[Place(batch, left + n, along)].splat(count) for n in range(columns)]
            picks = [n % count for n in range(lanes)]
            square = [read[n % columns].shuffle(picks) for n in range(lanes)]
            for k, row in enumerate(transpose(square)[:count]):
                at = (top + k) * self.tiling.width + Index.lane(columns)
                packed[at] = row.shuffle(range(columns))

    def _pack_in_runs(self, packed: Pointer, corner: Place, columns: int, depth: int) -> None:
        """Packs a vector's columns of an image, which are contiguous unless a row ends in them."""
        f, rhs, (batch, left, first), lane = self._f, self._rhs, corner, Index.lane(columns)
        is_run = f.constant(PRED, False)
        if rhs.terms == 1 and not rhs.is_widened:
            offsets = f.value(rhs.offset(Place(_ZERO, left + lane, _ZERO)) - lane * rhs.type.bytes)
            is_run = offsets.eq(offsets.lane(0)).all()
            with f.when(is_run), f.loop(depth) as k:
                run = rhs.address(Place(batch, left, first + k)).cast(rhs.type)
                packed[k * self.tiling.width + lane] = run[lane]
        with f.when(~is_run), f.loop(depth) as k:
            packed[k * self.tiling.width + lane] = rhs[Place(batch, left + lane, first + k)]


def _unrolled(f: Function, extent: int, copies: int) -> Iterator[Index]:
    """Loops over a range, with so many copies of the body in each trip."""
    for first, count in strips(f, extent, copies):
        yield from (first + n for n in range(count))


def _at_most(f: Function, index: Index, limit: int) -> Index:
    return index if index.high <= limit else Index.of(f.value(index).min(limit), 0, limit)


def _micro_kernel(
    module: Module, type: ElementType, product: DotProduct | None, rows: int, columns: int
) -> Function:
    """Defines a function that sums `depth` products in registers, and stores or adds the tile."""
    with module.function("tile", [*[POINTER] * 5, S64, S64, S64, PRED]) as f:
        word = type if product is None else U32
        types = U8, S64, S64, word, type
        left, row_offsets, depth_offsets, right, result = map(Pointer, f.parameters, types)
        depth, right_stride, result_stride, accumulates = f.parameters[5:]
        across = Index.lane(columns)
        starts = [left + row_offsets[row] for row in range(rows)]
        targets = [result + result_stride * row for row in range(rows)]
        sums = [f.variable(f.constant(type, 0, columns)) for _ in range(rows)]
        with f.loop(Index.of(depth, low=1)) as k:
            factors, offset = (right + f.value(k) * right_stride)[across], depth_offsets[k]
            for total, start in zip(sums, starts):
                factor = (start + offset).cast(word)[0]
                total.set(add_products(product, total.get(), factor, factors))
        with f.when(accumulates):
            for total, target in zip(sums, targets):
                total.set(total.get() + target[across])
        for total, target in zip(sums, targets):
            target[across] = total.get()
    return f
