"""Plans the product of two batches of matrices: how its sum is split, and what is packed first.

`rhs_t` is a right operand transposed, as [batch, n, k]. `compiler.matmul_tiling` chooses the tiles.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

from compiler import matmul_tiling
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import F32
from compiler.lir.index import Index
from compiler.lir.target import Target
from compiler.lir.tuning import Tuning
from compiler.matmul_tiling import (
    Form,
    choose_form,
    is_contiguous,
    is_streamed,
    panel_stride,
    stays_in_cache,
)
from compiler.ops import structure
from compiler.ops.internal import (
    matmul,
    offset_through_views,
    product,
    separable_chain,
    stored,
    view_chain,
)
from compiler.ops.linalg.mirror import mirror
from compiler.ops.movement import concatenated, padded, sliced
from compiler.ops.structure import reshaped, summed, transposed, view_base
from compiler.ops.traits import Indexed, Pointwise
from compiler.ops.widening import widened, words
from compiler.passes.dots.operands import (
    fuse_widening,
)
from compiler.passes.reductions import part_length


@dataclass(frozen=True)
class MatmulPlanner:
    """Builds the matmuls for operands of [batch, m, k] and [batch, n, k]."""

    target: Target
    invariants: Container[Instruction]  # loop invariants, which are packed once for all trips
    terms: int = 1  # in a word, if the operands have the types of a dot product instruction

    @property
    def tuning(self) -> Tuning:
        return self.target.tuning

    def estimate_cycles(self, lhs: Instruction, rhs_t: Instruction, is_transposed: bool) -> float:
        """The time of one matmul: its tiles, packing, and transposing the result if it must be."""
        (_, m, k), n, tuning = lhs.shape.dims, rhs_t.shape.dims[1], self.tuning
        if m <= tuning.max_streamed_rows < n:
            form = choose_form(self._matmul(lhs, self.fused(rhs_t)), self.target)
            if form is Form.INNER_PRODUCTS:
                return 0
        lanes = self.target.lanes(lhs.shape.type if self.terms == 1 else F32)
        vectors = max(-(-n // lanes), tuning.min_tile_width_vectors)
        by_tiles = is_contiguous(rhs_t, 2, lanes)
        packing = tuning.pack_transposed_cycles if by_tiles else tuning.pack_scalar_cycles
        packing += tuning.pack_streamed_cycles * is_streamed(rhs_t, tuning)
        packing = 1 if is_contiguous(rhs_t, 1, lanes) else packing
        packing *= view_chain(rhs_t)[-1] not in self.invariants
        far = tuning.far_transpose_cycles * (m * n * F32.bytes > tuning.l2_bytes)
        transposing = (tuning.result_transpose_cycles + far) * m * n / lanes if is_transposed else 0
        across = m / 2 if is_contiguous(lhs, 1, lanes) and is_streamed(lhs, tuning) else 0
        if self.terms > 1 and not is_contiguous(lhs, 2, self.terms):  # its words must be joined
            across = m / 2 if is_contiguous(lhs, 1, lanes) else m * self.terms
        return k // self.terms * (vectors * (m / 2 + packing) + across) + transposing

    def gemm(self, lhs: Instruction, rhs_t: Instruction) -> Instruction:
        """A product of three rows or more."""
        (batch, m, k), n, tuning = lhs.shape.dims, rhs_t.shape.dims[1], self.tuning
        is_long = k >= max(tuning.min_split_k_elements, tuning.min_split_k_ratio * min(m, n))
        if batch == 1 and is_long and (parts := _split_k(tuning, self.terms, lhs, rhs_t)):
            return reshaped(summed(self.gemm(*parts), [0]), (batch, m, n))
        is_deep = k > tuning.max_matmul_depth_elements and lhs.shape.type.is_float
        if is_deep and (total := self._split_deep(lhs, rhs_t)):
            return total
        whole = self._choose_packing(self.fused(lhs) if is_streamed(lhs, tuning) else lhs, rhs_t)
        if self._gains_by_symmetry(whole) and _is_same_view(lhs, rhs_t):
            return mirror(whole.clone(whole.operands, lower=True))
        return whole

    def _gains_by_symmetry(self, whole: Instruction) -> bool:
        """Whether the tiles above the diagonal take longer than copying them would."""
        (_, n, k), tuning = whole.operands[0].shape.dims, self.tuning
        width = matmul_tiling.tile_columns(whole.shape.type, self.target)
        skipped = (n - width - self.target.tile_rows) * (k // self.terms)
        vectors = whole.shape.size * k // self.target.lanes(whole.shape.type)
        is_long = vectors >= tuning.min_symmetric_product_vectors
        return is_long and skipped >= n * tuning.mirror_cost * self.target.lanes(whole.shape.type)

    def _choose_packing(self, lhs: Instruction, rhs_t: Instruction) -> Instruction:
        """The matmul of a right operand as it lies, widened as it is read, or packed beforehand."""
        (batch, m, _), tuning = lhs.shape.dims, self.tuning
        plain, fused = (self._matmul(lhs, x) for x in (rhs_t, self.fused(rhs_t)))
        rhs = plain.operands[1]
        is_cached = stays_in_cache(rhs, tuning)
        if choose_form(fused, self.target) is not Form.BLOCKED:
            return fused
        if self.terms == 1 and panel_stride(rhs, m, self.target) is not None:
            return plain if is_cached else fused
        is_reused = batch == 1 or m >= tuning.min_packing_rows
        is_fixed = view_base(rhs) in self.invariants and m > tuning.max_streamed_rows
        is_kept = is_fixed and batch == 1 and rhs.shape.nbytes <= tuning.max_prepacked_bytes
        if not (is_kept or (is_reused and is_cached)):
            return fused
        columns = matmul_tiling.tile_columns(plain.shape.type, self.target)
        return plain.clone([lhs, _pack_panels(_in_words(rhs) if self.terms > 1 else rhs, columns)])

    def _split_deep(self, lhs: Instruction, rhs_t: Instruction) -> Instruction | None:
        """A sum of matmuls that are each shallow enough, if their operands can be read in place."""
        (batch, m, k), n = lhs.shape.dims, rhs_t.shape.dims[1]
        fewest, factors = k // self.tuning.max_matmul_depth_elements + 1, (lhs, rhs_t)

        def total_of(covered: Sequence[Instruction], parts: int) -> Instruction:
            each = self.gemm(*(_as_batch(x, parts) for x in covered))
            return summed(reshaped(each, (batch, parts, m, n)), [1])

        for parts in (*range(fewest, 4 * fewest), *range(fewest - 1, 1, -1)):
            if k % (parts * self.terms) == 0 and _divides_in_place(factors, parts):
                return total_of(factors, parts)
        # Equal parts, and then a last one that takes the remainder too.
        end = k // (fewest + 1) // self.terms * self.terms * fewest
        covered, rest = ([sliced(x, 2, *span) for x in factors] for span in ((0, end), (end, k)))
        if not _divides_in_place(covered, fewest):
            return None
        return total_of(covered, fewest) + reshaped(self.gemm(*rest), (batch, m, n))

    def gemv(self, lhs: Instruction, rhs_t: Instruction) -> Instruction | None:
        """A product of one or two rows, if it waits for a matrix that lies in memory."""
        (batch, m, k), n, tuning = lhs.shape.dims, rhs_t.shape.dims[1], self.tuning
        if batch > 1 or n * k < tuning.min_gemv_elements or view_base(rhs_t).shape.size < n * k:
            return None
        rhs_t = self.fused(rhs_t)
        base = separable_chain(rhs_t)[-1]
        largest = max(base.operands, key=lambda x: x.shape.nbytes) if base.op is widened else base
        is_computed = isinstance(largest.op, Pointwise | Indexed)  # a reduce would not store it
        is_plain = base.op is not widened and self.terms == 1
        if is_computed or (is_plain and stays_in_cache(rhs_t, tuning)):
            return None
        whole = self._matmul(lhs, rhs_t)
        match choose_form(whole, self.target):
            case Form.OUTER_PRODUCTS:
                return self._gemv_in_parts(lhs, rhs_t)
            case Form.INNER_PRODUCTS if n >= tuning.min_gemv_columns:
                return None if is_plain and m == 1 else whole  # a reduce is as fast
        return None

    def _gemv_in_parts(self, lhs: Instruction, rhs_t: Instruction) -> Instruction | None:
        """Sums in the parts and runs that a reduce would take. Each part can be a stream."""
        _, n, k = rhs_t.shape.dims

        def length_within(parts: int) -> int | None:
            terms = reshaped(rhs_t, (parts, k // parts, n))
            return part_length(product(terms, terms), [1], 1, self.tuning)

        length = length_within(1)
        if length is None or k % length or length % self.terms:
            return None
        if not _divides_in_place((lhs, rhs_t), parts := k // length):
            return None
        each = self._matmul(*(_as_batch(x, parts) for x in (lhs, rhs_t)))
        run = each.shape.type.is_float and self.terms == 1 and length_within(parts)
        return summed(each.clone(each.operands, run=run or length), [0])

    def fused(self, x: Instruction) -> Instruction:
        return fuse_widening(x, self.invariants, self.tuning)

    def _matmul(self, lhs: Instruction, rhs_t: Instruction) -> Instruction:
        right_type = rhs_t.shape.type if self.terms > 1 else None
        return matmul(lhs, transposed(rhs_t, (0, 2, 1)), right_type=right_type)


def _is_same_view(a: Instruction, b: Instruction) -> bool:
    if a.shape != b.shape:
        return False
    at, chains = (
        [Index.symbol(d, size) for d, size in enumerate(a.shape.dims)],
        map(view_chain, (a, b)),
    )
    return len({(chain[-1], offset_through_views(chain, at)) for chain in chains}) == 1


def _in_words(rhs: Instruction) -> Instruction:
    if not is_contiguous(rhs, 1, rhs.shape.dims[1]):
        return words(rhs, axis=1)
    return transposed(stored(words(transposed(rhs, (0, 2, 1)), axis=2)), (0, 2, 1))


def _split_k(tuning: Tuning, terms: int, *factors: Instruction) -> list[Instruction] | None:
    """Both factors, [1, free, k], as [parts, free, k / parts], if they can be read in place."""
    k = factors[0].shape.dims[2]
    counts = range(min(tuning.max_split_k_parts, k // tuning.min_split_k_part_elements), 1, -1)
    whole = (count for count in counts if k % (count * terms) == 0)
    parts = next((count for count in whole if _divides_in_place(factors, count)), None)
    return [_as_batch(x, parts) for x in factors] if parts else None


def _divides_in_place(factors: Sequence[Instruction], parts: int) -> bool:
    return factors[0].shape.dims[2] % parts == 0 and all(
        separable_chain(_as_batch(x, parts))[-1] is separable_chain(x)[-1] for x in factors
    )


def _as_batch(x: Instruction, parts: int) -> Instruction:
    """[batch, free, k] as [batch * parts, free, k / parts]."""
    batch, free, k = x.shape.dims
    if batch == 1:
        return structure.move_axis(reshaped(x, (free, parts, k // parts)), 1, 0)
    cut = structure.move_axis(reshaped(x, (batch, free, parts, k // parts)), 2, 1)
    return reshaped(cut, (batch * parts, free, k // parts))


def _pack_panels(rhs: Instruction, columns: int) -> Instruction:
    """The same matrix, as a view of a stored copy in which each panel is contiguous.

    As an instruction of its own, the copy is shared between dots and hoisted out of loops.
    """
    batch, k, n = rhs.shape.dims
    if n <= columns:
        return stored(rhs)
    whole = n // columns * columns
    parts = [
        sliced(rhs, 2, 0, whole),
        padded(sliced(rhs, 2, whole, n), 0, [(0, 0), (0, 0), (0, -n % columns)]),
    ]
    panels = (reshaped(x, (batch, k, x.shape.dims[2] // columns, columns)) for x in parts)
    copy = stored(concatenated([transposed(x, (0, 2, 1, 3)) for x in panels], 1))
    return sliced(reshaped(transposed(copy, (0, 2, 1, 3)), (batch, k, n + -n % columns)), 2, 0, n)
