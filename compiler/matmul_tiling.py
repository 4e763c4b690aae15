"""How a matmul is tiled for the registers, and blocked for the caches and for threads.

The terms are BLIS's. A *tile* of the result is computed in registers. A *panel* is a tile's width
of the right operand's columns, and a *block* is as many panels, to some depth, as stay in L2. An
operand is *packed* when it is copied into the order in which tiles read it. A *word* is what
one lane multiplies at once: an element, or several narrow ones; see `lir.dot_products`.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.hlo.instruction import Instruction
from compiler.hlo.types import ElementType
from compiler.lir.dot_products import DotProduct, dot_product_for
from compiler.lir.index import Index, Point
from compiler.lir.target import Target
from compiler.lir.tuning import Tuning
from compiler.ops.internal import offset_through_views, separable_chain, symbolic_offset, view_chain
from compiler.ops.traits import Pointwise
from compiler.ops.widening import load_offsets, widened


class Form(enum.Enum):
    """The loops of a matmul. All but the first are for few rows; see `codegen.gemv`."""

    BLOCKED = enum.auto()
    OUTER_PRODUCTS = enum.auto()
    INNER_PRODUCTS = enum.auto()


class Packing(enum.Enum):
    """The direction in which an operand is read, to be packed."""

    NONE = enum.auto()
    ACROSS = enum.auto()  # the left one's rows, or the right one's columns
    ALONG = enum.auto()  # the sum
    SCATTERED = enum.auto()


@dataclass(frozen=True)
class MatmulTiling:
    """The sizes by which `codegen.matmul` writes the loops of one matmul."""

    height: int  # of a tile
    width: int  # of a tile, and so of a panel
    depth: int  # of a block, in words
    block_panels: int
    column_blocks: int
    row_parts: int  # for threads, when the matmul is a kernel by itself
    strip_rows: int  # of the left operand that are packed at once
    panel_stride: int
    left: Packing
    right: Packing
    prefetches_left: bool  # whether the left operand and the result come from beyond the cache
    prefetches_right: bool


def dot_product_of(matmul: Instruction, target: Target) -> DotProduct | None:
    return dot_product_for(matmul.operands[0].shape.type, matmul.shape.type, target)


def _word_terms(x: Instruction, matmul: Instruction) -> int:
    """How many elements of an operand a lane of the matmul takes at once."""
    return matmul.shape.type.bytes // x.shape.type.bytes


def choose_form(matmul: Instruction, target: Target) -> Form:
    """Few rows read the right operand in the order of memory, unless it is at hand as it is."""
    (lhs, rhs), (_, m, n), tuning = matmul.operands, matmul.shape.dims, target.tuning
    lanes, terms = target.lanes(matmul.shape.type), _word_terms(rhs, matmul)
    is_ready = stays_in_cache(rhs, tuning) and terms == 1 and not is_widened(rhs)
    registers = target.tile_rows * target.tile_vectors
    most = min(tuning.max_streamed_rows, 2 * registers // 3 if is_dequantized(rhs) else m)
    if m > most or (is_ready and m >= tuning.min_matmul_side_elements):
        return Form.BLOCKED
    if n >= 2 * lanes and is_read_contiguously(rhs, 2, lanes, tuning):
        return Form.OUTER_PRODUCTS
    step = lanes * max(2 * terms, unpacking_period(rhs, 1, tuning))
    is_free = tuning.reorders_few_rows or matmul.shape.type.is_integer or _is_narrow(rhs)
    fitting = max(registers // 2, tuning.narrow_tile_rows)
    is_short = m <= fitting if is_free else m < tuning.min_matmul_side_elements
    is_along = (is_read_contiguously(x, d, lanes, tuning) for x, d in ((lhs, 2), (rhs, 1)))
    if is_short and rhs.shape.dims[1] % step == 0 and all(is_along):
        return Form.INNER_PRODUCTS
    return Form.BLOCKED


def summed_depth(matmul: Instruction, target: Target) -> int:
    """How many words are summed apart before they are added to the result: a block's depth."""
    (lhs, rhs), type, tuning = matmul.operands, matmul.shape.type, target.tuning
    (_, m, k), terms = lhs.shape.dims, _word_terms(lhs, matmul)
    if matmul["run"]:
        return int(matmul["run"]) // terms or 1
    is_plain = terms == 1 and m >= tuning.min_matmul_side_elements
    stride = panel_stride(rhs, m, target) if is_plain and not stays_in_cache(rhs, tuning) else None
    if abs(stride or 0) > 4 * tile_columns(type, target):
        return min(k, tuning.max_prefetched_rows)
    most = tuning.max_block_depth_bytes // type.bytes // (terms if type.is_float else 1)
    return even_size(k // terms, most, target.lanes(type))


def choose_tiling(matmul: Instruction, target: Target) -> MatmulTiling:
    """Picks the register tile, then the block that fits the caches, then the threads' shares."""
    (lhs, rhs), (batch, m, n), tuning = matmul.operands, matmul.shape.dims, target.tuning
    height = target.tile_rows if n > target.lanes(matmul.shape.type) else tuning.narrow_tile_rows
    width, depth = tile_columns(matmul.shape.type, target), summed_depth(matmul, target)
    is_stored = _word_terms(rhs, matmul) == 1 and not is_widened(rhs)
    stride = panel_stride(rhs, m, target) if is_stored else None
    right = _right_packing(matmul, target) if stride is None else Packing.NONE
    block_panels = _choose_block_panels(matmul, depth, target)
    column_blocks = -(-n // (width * block_panels))
    parts = _choose_row_parts(matmul, batch * column_blocks, stride is None, tuning)
    is_uncached = not stays_in_cache(rhs, tuning)
    is_deep = depth > tuning.max_prefetched_rows
    return MatmulTiling(
        height,
        width,
        depth,
        block_panels,
        column_blocks,
        parts,
        strip_rows=height * even_size(-(-m // height), tuning.packed_strip_tiles, 1),
        panel_stride=width if stride is None else stride,
        left=_left_packing(matmul, block_panels, tuning),
        right=right,
        prefetches_left=is_streamed(lhs, tuning) and is_uncached and is_deep,
        prefetches_right=is_streamed(rhs, tuning) and right in (Packing.ACROSS, Packing.ALONG),
    )


def _left_packing(matmul: Instruction, block_panels: int, tuning: Tuning) -> Packing:
    lhs = matmul.operands[0]
    terms = _word_terms(lhs, matmul)
    has_words = terms == 1 or is_read_contiguously(lhs, 2, terms, tuning)
    is_ready = has_words and not is_widened(lhs)
    is_transposed = is_read_contiguously(lhs, 1, lhs.shape.dims[1], tuning)
    if is_transposed and (block_panels >= tuning.min_block_panels or not is_ready):
        return Packing.ACROSS
    return Packing.NONE if is_ready else Packing.ALONG


def _right_packing(matmul: Instruction, target: Target) -> Packing:
    rhs, type, tuning = matmul.operands[1], matmul.shape.type, target.tuning
    if is_read_contiguously(rhs, 1, target.lanes(type), tuning):
        return Packing.ALONG
    is_across = is_read_contiguously(rhs, 2, tile_columns(type, target), tuning)
    return Packing.ACROSS if is_across else Packing.SCATTERED


def _choose_block_panels(matmul: Instruction, depth: int, target: Target) -> int:
    """As many panels of the right operand as half the L2 cache holds."""
    (batch, _, n), type, tuning = matmul.shape.dims, matmul.shape.type, target.tuning
    width = tile_columns(type, target)
    panels, fitting = -(-n // width), tuning.l2_bytes // 2 // (depth * width * type.bytes)
    if batch == 1 and not stays_in_cache(matmul.operands[1], tuning):
        fitting = min(fitting, max(tuning.min_block_panels, panels // tuning.enough_column_blocks))
    return even_size(panels, max(fitting, 1), 1)


def _choose_row_parts(matmul: Instruction, trips: int, packs_right: bool, tuning: Tuning) -> int:
    """Into how many parts threads may split the rows. Each thread packs the right operand again.

    So a short product has small parts only if its other `trips` already serve a few threads.
    """
    (_, m, k), n = matmul.operands[0].shape.dims, matmul.shape.dims[2]
    by_work = m * n * k // tuning.elements_per_cycle // tuning.min_parallel_cycles
    is_short = by_work < tuning.enough_matmul_trips
    is_costly = packs_right and is_short and trips < tuning.enough_thread_blocks
    by_reuse = m // (tuning.min_repacking_rows if is_costly else tuning.min_matmul_block_rows)
    parts = min(by_reuse, 2 * by_work, tuning.enough_matmul_trips // trips)
    return max(1, parts - parts % 2)


def even_size(total: int, most: int, multiple: int) -> int:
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
    return symbolic_offset(view_chain(x), _vector_along(x, axis, lanes)).lane_stride() == 1


def is_read_contiguously(operand: Instruction, axis: int, lanes: int, tuning: Tuning) -> bool:
    """`is_contiguous` for a matmul's operand, which may be widened or have to be stored first."""
    if separable_chain(operand) != view_chain(operand):
        return axis == 2
    if not is_widened(operand):
        return is_contiguous(operand, axis, lanes)
    return _stride(operand, axis, unpacking_period(operand, axis, tuning)) == 1


def is_widened(operand: Instruction) -> bool:
    return separable_chain(operand)[-1].op is widened


def _is_narrow(operand: Instruction) -> bool:
    """Whether an operand is widened from another type, rather than only sliced."""
    return any(isinstance(x.op, Pointwise) for x in _widening(operand))


def is_dequantized(operand: Instruction) -> bool:
    """Whether an operand is widened by more than a conversion."""
    return sum(isinstance(x.op, Pointwise) for x in _widening(operand)) > 1


def _widening(operand: Instruction) -> Sequence[Instruction]:
    base = separable_chain(operand)[-1]
    return base["to_apply"].instructions if base.op is widened else ()


def is_regular(x: Instruction, at: Point) -> bool:
    """Whether the lanes of each load for a vector of `x` are evenly spaced."""
    return all(offset.lane_stride() is not None for _, offset in load_offsets(x, at))


def unpacking_period(x: Instruction, axis: int, tuning: Tuning) -> int:
    """How many neighbours along an axis are unpacked from one element, as nibbles from a byte."""
    periods = (1 << n for n in range(tuning.max_widening_period.bit_length() * is_widened(x)))
    return next((n for n in periods if _stride(x, axis, n)), 1)


def _stride(x: Instruction, axis: int, step: int) -> int | None:
    """How far a step along an axis leads in the largest array that `x` is read from."""
    return main_offset(x, _vector_along(x, axis, 2, step))[1].lane_stride()


def main_offset(x: Instruction, at: Point) -> tuple[Instruction, Index]:
    """The largest array that an element is read from, and its offset there."""
    return max(load_offsets(x, at), key=lambda load: load[0].shape.nbytes)


def _vector_along(x: Instruction, axis: int, lanes: int, stride: int = 1) -> Point:
    """The index of any aligned vector along an axis."""
    at = [Index.symbol(d, size) for d, size in enumerate(x.shape.dims)]
    width = min(lanes, x.shape.dims[axis] // stride) or 1
    first = Index.symbol(axis, x.shape.dims[axis] // (width * stride)) * width
    at[axis] = (first + Index.lane(width)) * stride
    return at
