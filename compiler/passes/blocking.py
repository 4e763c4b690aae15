"""What fits the caches: the sizes by which dots are tiled and kernels are cut into blocks."""

from compiler.hlo.instruction import Instruction
from compiler.hlo.types import ElementType
from compiler.lir.index import Index
from compiler.lir.target import L1_BYTES, L2_BYTES, Target
from compiler.ops.internal import offset_through_views, separable_chain, view_chain

PARALLEL_CYCLES = 30_000  # less work than this does not repay waking a thread
MIN_MATMUL_ROWS = 16  # in a block, so that the right operand is reused enough
MIN_SPLIT_ROWS = 128  # of a matrix in a batch, for blocks to take only part of it
FAR_BYTES = 4 * L2_BYTES
CACHE_WAY_BYTES = 4096  # addresses this far apart compete for the same lines


def tile_columns(type: ElementType, target: Target) -> int:
    return target.tile_vectors * target.lanes(type)


def stays_in_cache(rhs: Instruction) -> bool:
    """Whether a matmul can sweep its right operand once for each block of rows."""
    return rhs.shape.nbytes // rhs.shape.dims[0] <= L2_BYTES


def is_streamed(x: Instruction) -> bool:
    """Whether a matmul's operand is too large for the cache, and no mere repetition of less."""
    return not stays_in_cache(x) and view_chain(x)[-1].shape.size >= x.shape.size


def is_contiguous(x: Instruction, axis: int, lanes: int) -> bool:
    """Whether aligned vectors along an axis of a view are neighbours in the memory beneath it."""
    at = [Index.symbol(d, size) for d, size in enumerate(x.shape.dims)]
    width = min(lanes, x.shape.dims[axis])
    at[axis] = Index.symbol(axis, x.shape.dims[axis] // width) * width + Index.lane(width)
    return offset_through_views(view_chain(x), at).lane_stride() == 1


def panel_stride(rhs: Instruction, rows: int, target: Target) -> int | None:
    """The distance between the rows of a panel, if tiles may as well read it where it lies."""
    batch, k, n = rhs.shape.dims
    width, depth = min(n, tile_columns(rhs.shape.type, target)), Index.symbol(1, k)
    column = Index.symbol(2, -(-n // width)) * width + Index.lane(width)
    offset = offset_through_views(separable_chain(rhs), [Index.symbol(0, batch), depth, column])
    stride = offset.terms.get(next(iter(depth.terms)), 0)
    if offset.lane_stride() != 1 or 1 in (offset - depth * stride).symbols():
        return None
    step = abs(stride) * rhs.shape.type.bytes
    is_dense = step <= 256 or step * k <= L1_BYTES // 2
    is_spread = step % (CACHE_WAY_BYTES // 16) != 0 and stays_in_cache(rhs)
    is_spread &= rows < MIN_SPLIT_ROWS
    # From far away, packing fetches whole rows in order, where a panel would skip through them.
    is_far = view_chain(rhs)[-1].shape.nbytes > FAR_BYTES and abs(stride) > 2 * width
    is_fit = (is_dense or is_spread) and not is_far
    return stride if is_fit or rows <= 2 * target.tile_rows else None
