"""The generator for matrix products, convolutions among them: one register tile in plain loops.

A block of the right operand stays in the L2 cache as panels one tile wide, while a few rows of the
left stay in L1 and meet each panel in turn. The left operand is found through a table of row
offsets and a table of depth offsets, so a transposed matrix or an image's windows need no copy.
Each result adds its products in order, whatever the blocking.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from compiler.codegen.elements import Place
from compiler.codegen.pieces import Piece, Share, split, trips_of, walk
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import PRED, S64, ElementType
from compiler.loops.function import Function
from compiler.loops.index import Index, delinearise, linearise
from compiler.loops.memory import Pointer
from compiler.loops.module import Module
from compiler.loops.target import L2_BYTES
from compiler.loops.value import POINTER
from compiler.ops.lowered import separable_chain, traced_offset, view_chain
from compiler.passes.blocking import (
    PARALLEL_CYCLES,
    is_contiguous,
    panel_stride,
    stays_in_cache,
    tile_columns,
)

MAX_DEPTH_BYTES = 2048  # of one row of the left operand, in a block
MIN_PANELS = 4  # in a block
MAX_STREAMS = 16  # rows of an unpacked right operand that the prefetcher follows at once
ENOUGH_TRIPS = 4


@dataclass(frozen=True)
class _Operand:
    place: Place
    chain: list[Instruction]

    def offset(self, *at: Index) -> Index:
        return traced_offset(self.chain, at)

    def is_contiguous(self, axis: int, lanes: int) -> bool:
        return is_contiguous(self.chain[0], axis, lanes) and len(view_chain(self.chain[0])) == len(
            self.chain
        )


class Matmul:
    """One matmul in a kernel. Its columns are computed in `column_blocks` blocks."""

    def __init__(
        self,
        f: Function,
        instruction: Instruction,
        place_of: Callable[[Instruction], Place],
        scratch: Callable[[ElementType, int], Pointer],
    ) -> None:
        self._f, self._type, self._result = f, instruction.shape.type, place_of(instruction)
        chains = map(separable_chain, instruction.operands)
        self._lhs, self._rhs = (_Operand(place_of(chain[-1]), chain) for chain in chains)
        self._dims = batch, m, n = instruction.shape.dims
        k, lanes = instruction.operands[0].shape.dims[2], f.target.lanes(self._type)
        self._width = tile_columns(self._type, f.target)
        self._panels = split(0, n, self._width)

        self._panel_stride = panel_stride(instruction.operands[1], m, f.target)
        is_cached = stays_in_cache(instruction.operands[1])
        self._depth = _even_size(k, MAX_DEPTH_BYTES // self._type.bytes, lanes)
        if not is_cached and abs(self._panel_stride or 0) > 4 * self._width:
            self._depth = min(k, MAX_STREAMS)
        self._depths = split(0, k, self._depth)
        panels, panel_bytes = trips_of(self._panels), self._depth * self._width * self._type.bytes
        fitting = L2_BYTES // 2 // panel_bytes
        if batch == 1 and not is_cached:
            fitting = min(fitting, max(MIN_PANELS, panels // ENOUGH_TRIPS))
        self._block_panels = _even_size(panels, fitting, 1)
        self.column_blocks = -(-panels // self._block_panels)

        self._row_offsets = scratch(S64, f.target.tile_rows)
        self._depth_offsets = scratch(S64, self._depth)
        self._packed_rhs = self._packed_lhs = None
        if self._panel_stride is None:
            self._packed_rhs = scratch(self._type, self._block_panels * self._depth * self._width)
        if self._lhs.is_contiguous(1, m) and self._block_panels >= MIN_PANELS:
            self._packed_lhs = scratch(self._type, self._depth * f.target.tile_rows)

    def _tiles(self, rows: int) -> list[Piece]:
        """A tile with few rows waits on its own sums, so the last two share their rows evenly."""
        height = self._f.target.tile_rows
        rest = rows % height + height
        if rows < rest or rest % 2 or not height < rest < 1.5 * height:
            return split(0, rows, height)
        return [*split(0, rows - rest, height), Piece(rows - rest, 2, rest // 2)]

    def _row_parts(self) -> int:
        """Each part packs the right operand again, so there are only as many as threads need."""
        (batch, m, n), k = self._dims, sum(p.trips * p.width for p in self._depths)
        least_rows = 48 if self._packed_rhs is None else 256
        return max(
            1,
            min(
                m // least_rows,
                m * n * k // 16 // PARALLEL_CYCLES,
                4 * ENOUGH_TRIPS // (batch * self.column_blocks),
            ),
        )

    @property
    def trips(self) -> int:
        """How many independent parts `emit_trip` divides the whole product into."""
        return self._dims[0] * self._row_parts() * self.column_blocks

    def emit_trip(self, trip: Index) -> None:
        parts, tiles = self._row_parts(), self._tiles(self._dims[1])
        batch, part, block = delinearise(trip, (self._dims[0], parts, self.column_blocks))
        each = -(-trips_of(tiles) // parts)
        self._emit(batch, Index(), tiles, Share(part * each, part * each + each), block)

    def emit_block(self, start: Index, size: int) -> None:
        """Computes `size` elements from `start`: whole matrices, or else whole rows of one."""
        _, m, n = self._dims
        matrices, rows = max(1, size // (m * n)), min(m, size // n)
        first_matrix, first_row = divmod(start // n, m)
        with self._f.loop(matrices) as matrix, self._f.loop(self.column_blocks) as block:
            self._emit(first_matrix + matrix, first_row, self._tiles(rows), None, block)

    def _emit(
        self, batch: Index, first_row: Index, tiles: list[Piece], share: Share | None, block: Index
    ) -> None:
        f, first_panel = self._f, block * self._block_panels
        panels = Share(first_panel, first_panel + self._block_panels)
        for k, depth in walk(f, self._depths):
            self._fill_depth_offsets(k, depth)
            if self._packed_rhs is not None:
                self._pack_rhs(batch, k, depth, panels)
            for row, rows in walk(f, tiles, share):
                left = self._left(batch, first_row + row, rows, k, depth)
                for column, columns in walk(f, self._panels, panels):
                    if self._packed_rhs is None:
                        right = self._rhs.place.address(self._rhs.offset(batch, k, column))
                    else:
                        right = (
                            self._packed_rhs + (column - first_panel * self._width) * self._depth
                        )
                    corner = linearise([batch, first_row + row, column], self._dims)
                    f.call(
                        _tile(f.module, self._type, rows, columns),
                        *(p.address for p in (left, self._row_offsets, self._depth_offsets)),
                        right.address,
                        self._result.address(corner).address,
                        f.value(depth),
                        f.value(self._width if self._panel_stride is None else self._panel_stride),
                        f.value(self._dims[2]),
                        f.value(k) > 0,
                    )

    def _fill_depth_offsets(self, first: Index, depth: int) -> None:
        f, zero = self._f, Index()
        with f.loop(depth) as k:
            offset = self._lhs.offset(zero, zero, first + k) - self._lhs.offset(zero, zero, zero)
            self._depth_offsets[k] = f.value(
                offset if self._packed_lhs is None else k * f.target.tile_rows
            )

    def _left(self, batch: Index, first: Index, rows: int, k: Index, depth: int) -> Pointer:
        """What the two tables count from, once the table of rows is filled."""
        f, lhs = self._f, self._lhs
        corner = lhs.offset(batch, first, Index())
        with f.loop(rows) as row:
            self._row_offsets[row] = f.value(lhs.offset(batch, first + row, Index()) - corner)
        if self._packed_lhs is None:
            return lhs.place.address(corner)
        with f.loop(depth) as step:
            column = lhs.place[lhs.offset(batch, first + Index.lane(rows), k + step)]
            self._packed_lhs[step * f.target.tile_rows + Index.lane(rows)] = column
        return self._packed_lhs

    def _pack_rhs(self, batch: Index, first: Index, depth: int, panels: Share) -> None:
        f, rhs, packed = self._f, self._rhs, self._packed_rhs
        assert packed is not None
        lanes = f.target.lanes(self._type)

        def copy(k: Index, panel: Index, column: Index) -> None:
            start = (panel - panels.begin * self._width) * self._depth
            packed[start + k * self._width + column] = rhs.place[
                rhs.offset(batch, first + k, panel + column)
            ]

        if not rhs.is_contiguous(1, lanes):
            with f.loop(depth) as k:
                for panel, columns in walk(f, self._panels, panels):
                    copy(k, panel, Index.lane(columns))
            return
        for panel, columns in walk(f, self._panels, panels):
            for column, width in walk(f, split(0, columns, lanes)):
                for k, copies in walk(f, split(0, depth, lanes if width == lanes else 1)):
                    for number in range(copies):
                        copy(k + Index.copy(number, copies), panel, column + Index.lane(width))


def _even_size(total: int, most: int, multiple: int) -> int:
    """The size of the fewest nearly equal blocks of about `most` that cover a total."""
    blocks = -(-total // most)
    return min(total, -(-total // (blocks * multiple)) * multiple)


def _tile(module: Module, type: ElementType, rows: int, columns: int) -> Function:
    """The function that adds, or first stores, `depth` products into a tile of the result."""

    def define() -> Function:
        with module.function("tile", [*[POINTER] * 5, S64, S64, S64, PRED]) as f:
            types = type, S64, S64, type, type
            left, row_offsets, depth_offsets, right, result = map(Pointer, f.parameters, types)
            depth, right_stride, result_stride, accumulates = f.parameters[5:]
            across = Index.lane(columns)
            starts = [left + row_offsets[row] for row in range(rows)]
            targets = [result + result_stride * row for row in range(rows)]
            sums = [f.variable(f.constant(type, 0, columns)) for _ in range(rows)]
            with f.when(accumulates):
                for total, target in zip(sums, targets):
                    total.set(target[across])
            with f.loop(Index.of(depth, low=1)) as k:
                factors, offset = (right + f.value(k) * right_stride)[across], depth_offsets[k]
                for total, start in zip(sums, starts):
                    total.set(factors.mul_add(start[offset], total.get()))
            for total, target in zip(sums, targets):
                target[across] = total.get()
        return f

    return module.shared(("tile", type, rows, columns), define)
