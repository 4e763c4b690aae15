"""How one matmul is cut into tiles, and its tiles into blocks for the caches and for threads."""

from __future__ import annotations

from dataclasses import dataclass

from compiler.codegen.strip_mining import Strip, split
from compiler.hlo.instruction import Instruction
from compiler.lir.target import L2_BYTES, Target
from compiler.ops.internal import separable_chain, view_chain
from compiler.passes.blocking import (
    PARALLEL_CYCLES,
    is_contiguous,
    is_streamed,
    panel_stride,
    stays_in_cache,
    tile_columns,
)

MAX_DEPTH_BYTES = 2048  # of one row of the left operand, in a block
MAX_STREAMS = 16  # rows of an unpacked right operand that the prefetcher follows at once
MIN_PANELS = 4  # in a block
ENOUGH_COLUMN_BLOCKS = 4
ENOUGH_TRIPS = 16
NARROW_TILE_ROWS = 8  # of a tile one vector wide: two units, each with four sums under way
STRIP_TILES = 8  # of a transposed left operand are packed at once, to use whole cache lines


@dataclass(frozen=True)
class Tiling:
    height: int  # of a tile
    width: int  # of a tile, and so of a panel
    depth: int  # of a block
    block_panels: int
    column_blocks: int
    row_parts: int  # for threads, when the matmul is a kernel by itself
    strip_rows: int  # of a left operand that is packed
    panel_stride: int | None  # None if the right operand is packed
    packs_left: bool
    looks_ahead: bool  # whether the left operand and the result come from beyond the cache

    @staticmethod
    def of(matmul: Instruction, target: Target) -> Tiling:
        (lhs, rhs), (batch, m, n) = matmul.operands, matmul.shape.dims
        height = target.tile_rows if n > target.lanes(matmul.shape.type) else NARROW_TILE_ROWS
        width = tile_columns(matmul.shape.type, target)
        stride = panel_stride(rhs, m, target)
        depth, block_panels = _block(rhs, stride, target)
        column_blocks = -(-n // (width * block_panels))
        parts = _row_parts(matmul, batch * column_blocks, packs_right=stride is None)
        return Tiling(
            height,
            width,
            depth,
            block_panels,
            column_blocks,
            parts,
            strip_rows=height * _even_size(-(-m // (height * parts)), STRIP_TILES, 1),
            panel_stride=stride,
            packs_left=lies_in_order(lhs, 1, m) and block_panels >= MIN_PANELS,
            looks_ahead=is_streamed(lhs) and not stays_in_cache(rhs) and depth > MAX_STREAMS,
        )

    def strips(self, rows: int) -> list[Strip]:
        """The rows in the steps by which they are packed, and shared among threads."""
        return split(0, rows, self.strip_rows) if self.packs_left else self.tiles(rows)

    def tiles(self, rows: int) -> list[Strip]:
        """A tile with few rows waits on its own sums, so the last two share their rows evenly."""
        rest = rows % self.height + self.height
        if rows < rest or rest % 2 or not self.height < rest < 1.5 * self.height:
            return split(0, rows, self.height)
        return [*split(0, rows - rest, self.height), Strip(rows - rest, 2, rest // 2)]


def lies_in_order(operand: Instruction, axis: int, lanes: int) -> bool:
    """Whether vectors along an axis are contiguous in the memory from which a matmul reads."""
    if separable_chain(operand) != view_chain(operand):
        return axis == 2
    return is_contiguous(operand, axis, lanes)


def _block(rhs: Instruction, stride: int | None, target: Target) -> tuple[int, int]:
    """The depth and the panels of as much of the right operand as half the L2 cache holds."""
    (batch, k, n), type, is_cached = rhs.shape.dims, rhs.shape.type, stays_in_cache(rhs)
    width = tile_columns(type, target)
    depth = _even_size(k, MAX_DEPTH_BYTES // type.bytes, target.lanes(type))
    if not is_cached and abs(stride or 0) > 4 * width:
        depth = min(k, MAX_STREAMS)
    panels, fitting = -(-n // width), L2_BYTES // 2 // (depth * width * type.bytes)
    if batch == 1 and not is_cached:
        fitting = min(fitting, max(MIN_PANELS, panels // ENOUGH_COLUMN_BLOCKS))
    return depth, _even_size(panels, max(fitting, 1), 1)


def _row_parts(matmul: Instruction, trips: int, *, packs_right: bool) -> int:
    """Into how many parts threads may cut the rows. Each part packs the right operand again."""
    (_, m, k), n = matmul.operands[0].shape.dims, matmul.shape.dims[2]
    by_reuse, by_work = m // (256 if packs_right else 16), m * n * k // 16 // PARALLEL_CYCLES
    parts = min(by_reuse, 2 * by_work, ENOUGH_TRIPS // trips)
    return max(1, parts - parts % 2)


def _even_size(total: int, most: int, multiple: int) -> int:
    """The size of the fewest nearly equal blocks of about `most` that cover a total."""
    blocks = -(-total // most)
    return min(total, -(-total // (blocks * multiple)) * multiple)
