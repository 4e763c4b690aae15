"""How one matmul is cut into tiles, and its tiles into blocks for the caches and for threads."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.codegen.pieces import Piece, split
from compiler.hlo.instruction import Instruction
from compiler.loops.target import L2_BYTES, Target
from compiler.ops.lowered import separable_chain, view_chain
from compiler.passes.blocking import (
    PARALLEL_CYCLES,
    is_contiguous,
    panel_stride,
    stays_in_cache,
    tile_columns,
)

MAX_DEPTH_BYTES = 2048  # of one row of the left operand, in a block
MAX_STREAMS = 16  # rows of an unpacked right operand that the prefetcher follows at once
MIN_PANELS = 4  # in a block
ENOUGH_COLUMN_BLOCKS = 4
ENOUGH_TRIPS = 16
STRIP_TILES = 8  # of a transposed left operand are packed at once, to use whole cache lines


@dataclass(frozen=True)
class Tiling:
    height: int  # of a tile
    width: int  # of a tile, and so of a panel
    depth: int  # of a block
    block_panels: int
    column_blocks: int
    row_parts: int  # for threads, when the matmul is a kernel by itself
    panel_stride: int | None  # None if the right operand is packed
    packs_left: bool
    looks_ahead: bool  # whether the left operand and the result come from beyond the cache

    @staticmethod
    def of(matmul: Instruction, target: Target) -> Tiling:
        (lhs, rhs), (batch, m, n), type = matmul.operands, matmul.shape.dims, matmul.shape.type
        k, width = lhs.shape.dims[2], tile_columns(type, target)
        stride, is_cached = panel_stride(rhs, m, target), stays_in_cache(rhs)
        depth = _even_size(k, MAX_DEPTH_BYTES // type.bytes, target.lanes(type))
        if not is_cached and abs(stride or 0) > 4 * width:
            depth = min(k, MAX_STREAMS)

        panels, fitting = -(-n // width), L2_BYTES // 2 // (depth * width * type.bytes)
        if batch == 1 and not is_cached:
            fitting = min(fitting, max(MIN_PANELS, panels // ENOUGH_COLUMN_BLOCKS))
        block_panels = _even_size(panels, max(fitting, 1), 1)
        column_blocks = -(-panels // block_panels)

        # Each part of the rows packs the right operand again, so there are few.
        packs_left = lies_in_order(lhs, 1, m) and block_panels >= MIN_PANELS
        min_part_rows = (
            256 if stride is None else STRIP_TILES * target.tile_rows if packs_left else 16
        )
        by_reuse, by_work = m // min_part_rows, m * n * k // 16 // PARALLEL_CYCLES
        parts = min(by_reuse, 2 * by_work, ENOUGH_TRIPS // (batch * column_blocks))
        parts = max(1, parts - parts % 2)
        is_streamed = view_chain(lhs)[-1].shape.size >= lhs.shape.size and not stays_in_cache(lhs)
        looks_ahead = is_streamed and not is_cached and depth > MAX_STREAMS
        blocks = depth, block_panels, column_blocks, parts
        return Tiling(target.tile_rows, width, *blocks, stride, packs_left, looks_ahead)

    @property
    def strip_rows(self) -> int:
        return STRIP_TILES * self.height

    def strips(self, rows: int) -> list[Piece]:
        """The rows in the steps by which they are packed, and shared among threads."""
        return split(0, rows, self.strip_rows) if self.packs_left else self.tiles(rows)

    def tiles(self, rows: int) -> list[Piece]:
        """A tile with few rows waits on its own sums, so the last two share their rows evenly."""
        rest = rows % self.height + self.height
        if rows < rest or rest % 2 or not self.height < rest < 1.5 * self.height:
            return split(0, rows, self.height)
        return [*split(0, rows - rest, self.height), Piece(rows - rest, 2, rest // 2)]


def lies_in_order(operand: Instruction, axis: int, lanes: int) -> bool:
    """Whether vectors along an axis are contiguous in the memory from which a matmul reads."""
    if separable_chain(operand) != view_chain(operand):
        return axis == 2
    return is_contiguous(operand, axis, lanes)


def _even_size(total: int, most: int, multiple: int) -> int:
    """The size of the fewest nearly equal blocks of about `most` that cover a total."""
    blocks = -(-total // most)
    return min(total, -(-total // (blocks * multiple)) * multiple)
