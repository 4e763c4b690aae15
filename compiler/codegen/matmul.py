"""Emits a matmul, which convolutions become too: one micro-kernel inside plain loops.

A block of the right operand stays in the L2 cache as panels one tile wide, while a few rows of the
left stay in L1 and meet each panel in turn. The left operand is found through a table of row
offsets and a table of depth offsets, so a transposed matrix or an image's windows need no copy.
Each block's products are summed apart and then added to the result, which rounds less.
`compiler.matmul_tiling` chooses the sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from compiler.codegen.elements import Scratch, Storage
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import PRED, S64, ElementType
from compiler.lir.function import Function, Module
from compiler.lir.index import Index, delinearise, linearise
from compiler.lir.loops import Strip, TripRange, count_trips, loop_over, strip_mine, strips
from compiler.lir.memory import Pointer
from compiler.lir.value import POINTER, Value
from compiler.matmul_tiling import choose_tiling, is_read_contiguously
from compiler.ops.internal import offset_through_views, separable_chain

_StoredAt = Callable[[Instruction], Storage]


@dataclass(frozen=True)
class _Operand:
    """A matmul's operand: an array in memory, read through a chain of views."""

    storage: Storage
    chain: list[Instruction]

    def offset(self, *at: Index) -> Index:
        return offset_through_views(self.chain, at)

    def __getitem__(self, at: tuple[Index, ...]) -> Value:
        return self.storage[self.offset(*at)]

    def prefetch(self, at: tuple[Index, ...], axis: int, distance: int) -> None:
        """Prefetches what lies about `distance` after an element, along one axis."""
        origin = [Index()] * len(at)
        onward = [*origin[:axis], Index(min(distance, self.chain[0].shape.dims[axis] - 1))]
        step = self.offset(*onward, *origin[axis + 1 :]) - self.offset(*origin)
        self.storage.address(self.offset(*at) + step).prefetch()


class MatmulEmitter:
    """Emits one matmul of a kernel, whole or for a block of its rows."""

    def __init__(
        self, f: Function, matmul: Instruction, stored_at: _StoredAt, scratch: Scratch
    ) -> None:
        self._f, self._dims, self._result = f, matmul.shape.dims, stored_at(matmul)
        chains = map(separable_chain, matmul.operands)
        self._lhs, self._rhs = (_Operand(stored_at(chain[-1]), chain) for chain in chains)
        self.tiling = tiling = choose_tiling(matmul, f.target)
        self._panels = strip_mine(0, self._dims[2], tiling.width)
        self._depths = strip_mine(0, matmul.operands[0].shape.dims[2], tiling.depth)
        self._ahead = f.target.tuning.prefetch_distance_rows
        self._row_offsets = scratch(S64, tiling.height)
        self._depth_offsets = scratch(S64, tiling.depth)
        # Packed panels and tiles lie a little apart, or they would all want the same cache sets.
        self._pitch = tiling.depth + 2
        columns = tiling.block_panels * tiling.width if tiling.panel_stride is None else 0
        self._packed_rhs = scratch(matmul.shape.type, self._pitch * columns)
        rows = tiling.strip_rows if tiling.packs_left else 0
        self._packed_lhs = scratch(matmul.shape.type, self._pitch * rows)

    @property
    def trips(self) -> int:
        """How many independent parts `emit_trip` divides the whole product into."""
        return self._dims[0] * self.tiling.row_parts * self.tiling.column_blocks

    def emit_trip(self, trip: Index) -> None:
        parts, row_strips = self.tiling.row_parts, self._row_strips(self._dims[1])
        batch, part, block = delinearise(trip, (self._dims[0], parts, self.tiling.column_blocks))
        share = TripRange(*((part + n) * count_trips(row_strips) // parts for n in (0, 1)))
        self._emit(batch, Index(), row_strips, share, block)

    def emit_block(self, start: Index, size: int) -> None:
        """Computes `size` elements from `start`: whole matrices, or else whole rows of one."""
        _, m, n = self._dims
        matrices, row_strips = max(1, size // (m * n)), self._row_strips(min(m, size // n))
        first_matrix, first_row = divmod(start // n, m)
        with self._f.loop(matrices) as matrix, self._f.loop(self.tiling.column_blocks) as block:
            self._emit(first_matrix + matrix, first_row, row_strips, None, block)

    def _row_strips(self, rows: int) -> list[Strip]:
        """The rows in the steps by which they are packed, and shared among threads."""
        if self.tiling.packs_left:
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
        right_stride = tiling.width if tiling.panel_stride is None else tiling.panel_stride
        for k, depth in loop_over(f, self._depths):
            self._fill_depth_offsets(k, depth)
            if tiling.panel_stride is None:
                self._pack_right(batch, k, depth, panels)
            for top, height in loop_over(f, row_strips, share):
                for row, rows, left in self._left_tiles(batch, first_row + top, height, k, depth):
                    for column, columns in loop_over(f, self._panels, panels):
                        right = self._panel(batch, k, column, panels)
                        result = self._result.address(linearise([batch, row, column], self._dims))
                        if tiling.prefetches:
                            panel = column // tiling.width - panels.begin
                            self._prefetch_next(batch, row, rows, k, panel, result)
                        sizes = map(f.value, (depth, right_stride, self._dims[2]))
                        tile = f.module.shared(_micro_kernel, result.type, rows, columns)
                        addresses = left.address, *tables, right.address, result.address
                        f.call(tile, *addresses, *sizes, f.value(k) > 0)

    def _prefetch_next(
        self, batch: Index, top: Index, rows: int, k: Index, panel: Index, result: Pointer
    ) -> None:
        """Prefetches the next tile's results, and this panel's share of the next left rows."""
        f, tiling = self._f, self.tiling
        line = f.target.tuning.cache_line_bytes // result.type.bytes
        lines = -(-tiling.depth // (tiling.block_panels * line))
        with f.loop(rows) as row:
            (result + row * self._dims[2] + tiling.width).prefetch()
            with f.loop(0 if tiling.packs_left else lines) as n:
                self._lhs.prefetch((batch, top + row, k + (panel * lines + n) * line), 1, rows)

    def _fill_depth_offsets(self, first: Index, depth: int) -> None:
        f, zero = self._f, Index()
        with f.loop(depth) as k:
            offset = self._lhs.offset(zero, zero, first + k) - self._lhs.offset(zero, zero, zero)
            packed = k * self.tiling.height
            self._depth_offsets[k] = f.value(packed if self.tiling.packs_left else offset)

    def _left_tiles(
        self, batch: Index, top: Index, height: int, k: Index, depth: int
    ) -> Iterator[tuple[Index, int, Pointer]]:
        """Loops over a strip's tiles, yielding the first row, the rows and the base address."""
        f, lhs, tiles = self._f, self._lhs, self._row_tiles(height)
        if self.tiling.packs_left:
            self._pack_left(batch, top, tiles, k, depth)
        for start, rows in loop_over(f, tiles):
            first = top + start
            corner = lhs.offset(batch, first, Index())
            with f.loop(rows) as row:
                self._row_offsets[row] = f.value(lhs.offset(batch, first + row, Index()) - corner)
            is_packed = self.tiling.packs_left
            left = self._packed_left(start) if is_packed else lhs.storage.address(corner)
            yield first, rows, left

    def _packed_left(self, start: Index) -> Pointer:
        """The address of the packed tile at a row of the strip. A short one takes as much room."""
        height = self.tiling.height
        return self._packed_lhs + (start + height - 1) // height * height * self._pitch

    def _pack_left(
        self, batch: Index, top: Index, tiles: list[Strip], first: Index, depth: int
    ) -> None:
        f = self._f
        with f.loop(depth) as k:
            for start, rows in loop_over(f, tiles):
                lane, packed = Index.lane(rows), self._packed_left(start) + k * self.tiling.height
                self._lhs.prefetch((batch, top + start, first + k), 2, self._ahead)
                packed[lane] = self._lhs[batch, top + start + lane, first + k]

    def _panel(self, batch: Index, k: Index, column: Index, panels: TripRange) -> Pointer:
        """The address of the panel that starts at a column."""
        if self.tiling.panel_stride is not None:
            return self._rhs.storage.address(self._rhs.offset(batch, k, column))
        return self._packed_rhs + (column - panels.begin * self.tiling.width) * self._pitch

    def _pack_right(self, batch: Index, first: Index, depth: int, panels: TripRange) -> None:
        """Packs a block of the right operand, reading along whichever axis is contiguous."""
        f, rhs, width = self._f, self._rhs, self.tiling.width
        lanes = f.target.lanes(self._packed_rhs.type)
        is_transposed = is_read_contiguously(rhs.chain[0], 1, lanes)
        if not is_transposed and is_read_contiguously(rhs.chain[0], 2, width):
            with f.loop(depth) as k:
                for start, columns in loop_over(f, self._panels, panels):
                    panel, lane = self._panel(batch, first, start, panels), Index.lane(columns)
                    rhs.prefetch((batch, first + k, start), 1, self._ahead)
                    panel[k * width + lane] = rhs[batch, first + k, start + lane]
            return
        pack = self._pack_transposed if is_transposed else self._pack_in_runs
        for start, columns in loop_over(f, self._panels, panels):
            for column, count in strips(f, columns, lanes):
                packed = self._panel(batch, first, start, panels) + column
                pack(packed, batch, first, depth, start + column, Index.lane(count))

    def _pack_transposed(
        self, packed: Pointer, batch: Index, first: Index, depth: int, column: Index, lane: Index
    ) -> None:
        """Packs a vector's columns by square tiles, which loads transpose."""
        is_square = lane.lanes == self._f.target.lanes(packed.type)
        for start, copies in strips(self._f, depth, lane.lanes if is_square else 1):
            for k in (start + Index.copy(number, copies) for number in range(copies)):
                packed[k * self.tiling.width + lane] = self._rhs[batch, first + k, column + lane]

    def _pack_in_runs(
        self, packed: Pointer, batch: Index, first: Index, depth: int, column: Index, lane: Index
    ) -> None:
        """Packs a vector's columns of an image, which are contiguous unless a row ends in them."""
        f, rhs, zero = self._f, self._rhs, Index()
        offsets = f.value(rhs.offset(zero, zero, column + lane) - lane)
        is_run = offsets.eq(offsets.lane(0)).all()
        with f.when(is_run), f.loop(depth) as k:
            run = rhs.storage.address(rhs.offset(batch, first + k, column))
            packed[k * self.tiling.width + lane] = run[lane]
        with f.when(~is_run), f.loop(depth) as k:
            packed[k * self.tiling.width + lane] = rhs[batch, first + k, column + lane]


def _micro_kernel(module: Module, type: ElementType, rows: int, columns: int) -> Function:
    """Defines a function that sums `depth` products in registers, and stores or adds the tile."""
    with module.function("tile", [*[POINTER] * 5, S64, S64, S64, PRED]) as f:
        types = type, S64, S64, type, type
        left, row_offsets, depth_offsets, right, result = map(Pointer, f.parameters, types)
        depth, right_stride, result_stride, accumulates = f.parameters[5:]
        across = Index.lane(columns)
        starts = [left + row_offsets[row] for row in range(rows)]
        targets = [result + result_stride * row for row in range(rows)]
        sums = [f.variable(f.constant(type, 0, columns)) for _ in range(rows)]
        with f.loop(Index.of(depth, low=1)) as k:
            factors, offset = (right + f.value(k) * right_stride)[across], depth_offsets[k]
            for total, start in zip(sums, starts):
                total.set(factors.mul_add(start[offset], total.get()))
        with f.when(accumulates):
            for total, target in zip(sums, targets):
                total.set(total.get() + target[across])
        for total, target in zip(sums, targets):
            target[across] = total.get()
    return f
