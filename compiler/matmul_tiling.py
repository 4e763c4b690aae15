"""How a matmul is tiled for the registers, and blocked for the caches and for threads.

The terms are BLIS's. A *tile* of the result is computed in registers. A *panel* is a tile's width
of the right operand's columns, and a *block* is as many panels, to some depth, as stay in L2. An
operand is *packed* when it is copied into the order in which tiles read it.
"""

from __future__ import annotations

from dataclasses import dataclass

from compiler.hlo.instruction import Instruction
from compiler.hlo.types import ElementType
from compiler.lir.index import Index
from compiler.lir.target import Target
from compiler.lir.tuning import Tuning
from compiler.ops.internal import offset_through_views, separable_chain, view_chain


@dataclass(frozen=True)
class MatmulTiling:
    """The sizes by which `codegen.matmul` writes the loops of one matmul."""

    height: int  # of a tile
    width: int  # of a tile, and so of a panel
    depth: int  # of a block
    block_panels: int
    column_blocks: int
    row_parts: int  # for threads, when the matmul is a kernel by itself
    strip_rows: int  # of the left operand that are packed at once
    panel_stride: int | None  # None if the right operand is packed
    packs_left: bool
    prefetches: bool  # whether the left operand and the result come from beyond the cache


def choose_tiling(matmul: Instruction, target: Target) -> MatmulTiling:
    """Picks the register tile, then the block that fits the caches, then the threads' shares."""
    (lhs, rhs), (batch, m, n), tuning = matmul.operands, matmul.shape.dims, target.tuning
    height = target.tile_rows if n > target.lanes(matmul.shape.type) else tuning.narrow_tile_rows
    width = tile_columns(matmul.shape.type, target)
    stride = panel_stride(rhs, m, target)
    depth, block_panels = _choose_block(rhs, stride, target)
    column_blocks = -(-n // (width * block_panels))
    parts = _choose_row_parts(matmul, batch * column_blocks, stride is None, tuning)
    is_uncached = is_streamed(lhs, tuning) and not stays_in_cache(rhs, tuning)
    return MatmulTiling(
        height,
        width,
        depth,
        block_panels,
        column_blocks,
        parts,
        strip_rows=height * _even_size(-(-m // (height * parts)), tuning.packed_strip_tiles, 1),
        panel_stride=stride,
        packs_left=is_read_contiguously(lhs, 1, m) and block_panels >= tuning.min_block_panels,
        prefetches=is_uncached and depth > tuning.max_prefetched_rows,
    )


def _choose_block(rhs: Instruction, stride: int | None, target: Target) -> tuple[int, int]:
    """The depth and the panels of as much of the right operand as half the L2 cache holds."""
    (batch, k, n), type, tuning = rhs.shape.dims, rhs.shape.type, target.tuning
    width, is_cached = tile_columns(type, target), stays_in_cache(rhs, tuning)
    depth = _even_size(k, tuning.max_block_depth_bytes // type.bytes, target.lanes(type))
    if not is_cached and abs(stride or 0) > 4 * width:
        depth = min(k, tuning.max_prefetched_rows)
    panels, fitting = -(-n // width), tuning.l2_bytes // 2 // (depth * width * type.bytes)
    if batch == 1 and not is_cached:
        fitting = min(fitting, max(tuning.min_block_panels, panels // tuning.enough_column_blocks))
    return depth, _even_size(panels, max(fitting, 1), 1)


def _choose_row_parts(matmul: Instruction, trips: int, packs_right: bool, tuning: Tuning) -> int:
    """Into how many parts threads may split the rows. Each part packs the right operand again."""
    (_, m, k), n = matmul.operands[0].shape.dims, matmul.shape.dims[2]
    by_reuse = m // (tuning.min_repacking_rows if packs_right else tuning.min_matmul_block_rows)
    by_work = m * n * k // tuning.elements_per_cycle // tuning.min_parallel_cycles
    parts = min(by_reuse, 2 * by_work, tuning.enough_matmul_trips // trips)
    return max(1, parts - parts % 2)


def _even_size(total: int, most: int, multiple: int) -> int:
    """The size of the fewest nearly equal blocks of about `most` that cover a total."""
    blocks = -(-total // most)
    return min(total, -(-total // (blocks * multiple)) * multiple)


def tile_columns(type: ElementType, target: Target) -> int:
    return target.tile_vectors * target.lanes(type)


def panel_stride(rhs: Instruction, rows: int, target: Target) -> int | None:
    """The distance between the rows of a panel if tiles read it in place; None if it is packed."""
    (batch, k, n), tuning = rhs.shape.dims, target.tuning
    width, depth = min(n, tile_columns(rhs.shape.type, target)), Index.symbol(1, k)
    column = Index.symbol(2, -(-n // width)) * width + Index.lane(width)
    offset = offset_through_views(separable_chain(rhs), [Index.symbol(0, batch), depth, column])
    stride = offset.terms.get(next(iter(depth.terms)), 0)
    if offset.lane_stride() != 1 or 1 in (offset - depth * stride).symbols():
        return None
    step = abs(stride) * rhs.shape.type.bytes
    is_dense = step <= tuning.max_dense_stride_bytes or step * k <= tuning.l1_bytes // 2
    avoids_conflicts = step % tuning.aliasing_stride_bytes != 0 and stays_in_cache(rhs, tuning)
    # From main memory, packing fetches whole rows in order, where a panel would skip through them.
    is_far = view_chain(rhs)[-1].shape.nbytes > tuning.max_cached_bytes and abs(stride) > 2 * width
    is_fast = (is_dense or (avoids_conflicts and rows < tuning.min_packing_rows)) and not is_far
    return stride if is_fast or rows <= 2 * target.tile_rows else None


def stays_in_cache(rhs: Instruction, tuning: Tuning) -> bool:
    """Whether one matrix of an operand fits in L2, so that each block of rows can reread it."""
    return rhs.shape.nbytes // rhs.shape.dims[0] <= tuning.l2_bytes


def is_streamed(x: Instruction, tuning: Tuning) -> bool:
    """Whether an operand is too large for the cache, and is no broadcast of something smaller."""
    return not stays_in_cache(x, tuning) and view_chain(x)[-1].shape.size >= x.shape.size


def is_contiguous(x: Instruction, axis: int, lanes: int) -> bool:
    """Whether aligned vectors along an axis of a view are contiguous in the array under it."""
    at = [Index.symbol(d, size) for d, size in enumerate(x.shape.dims)]
    width = min(lanes, x.shape.dims[axis])
    at[axis] = Index.symbol(axis, x.shape.dims[axis] // width) * width + Index.lane(width)
    return offset_through_views(view_chain(x), at).lane_stride() == 1


def is_read_contiguously(operand: Instruction, axis: int, lanes: int) -> bool:
    """`is_contiguous` for a matmul's operand, part of whose view may have to be stored first."""
    if separable_chain(operand) != view_chain(operand):
        return axis == 2
    return is_contiguous(operand, axis, lanes)
