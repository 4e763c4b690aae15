"""Lowers each dot to a `matmul`, or to a sum of products where a register tile would be wasted.

This also chooses the types that are multiplied, and which operand is the right one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.rewrite import rewrite_with_users
from compiler.hlo.types import F32, PRED, S32
from compiler.lir.index import Index
from compiler.lir.target import Target
from compiler.lir.tuning import Tuning
from compiler.matmul_tiling import (
    is_contiguous,
    stays_in_cache,
)
from compiler.ops import structure
from compiler.ops.dot import DotAxes, dot, dot_axes
from compiler.ops.elementwise import complex_, converted, imag, or_, real
from compiler.ops.internal import (
    offset_through_views,
    product,
    stored,
    view_chain,
)
from compiler.ops.movement import sliced
from compiler.ops.reduction import reduced
from compiler.ops.structure import inverse_permutation, reshaped, summed, transposed, view_base
from compiler.passes.dots.matmuls import MatmulPlanner
from compiler.passes.dots.operands import (
    Factor,
    choose_dot_product,
    converted_under_views,
    under_views,
)
from compiler.passes.while_loops import invariant_values


def lower_dots(computation: Computation, target: Target) -> Computation:
    invariants = {x for each in computation.walk() for x in invariant_values(each)}
    planner = MatmulPlanner(target, invariants)

    def rule(instruction: Instruction, users: Sequence[Instruction]) -> Instruction | None:
        if instruction.op is not dot:
            return None
        # A dot that is only transposed is computed in that order, and the transposes cancel.
        is_transposed = len(users) == 1 and users[0].op is structure.transpose
        order = users[0]["dimensions"] if is_transposed else tuple(range(instruction.shape.rank))
        is_stored = all(user.op in (dot, structure.tuple_) for user in users)
        axes = _axes_in_memory_order(instruction)
        return _DotLowering(*axes, order, is_stored, planner).lower(instruction)

    return rewrite_with_users(computation, rule)


def _axes_in_memory_order(instruction: Instruction) -> tuple[DotAxes, DotAxes]:
    """The dot's axes, with those of its sum in the order in which one operand stores them."""
    left, right = axes = dot_axes(instruction)
    if len(left.contracting) < 2:
        return axes
    long = [n for n, d in enumerate(left.contracting) if instruction.operands[0].shape.dims[d] > 1]
    orders = {
        x: sorted(long, key=lambda n: -_stride(x, each.contracting[n]))
        for x, each in zip(instruction.operands, axes)
    }
    if long in orders.values():
        return axes
    best = orders[max(orders, key=lambda x: x.shape.size)]
    order = [n for n in range(len(left.contracting)) if n not in long] + best
    left, right = (x._replace(contracting=tuple(x.contracting[n] for n in order)) for x in axes)
    return left, right


def _stride(x: Instruction, axis: int) -> int:
    """How far apart a view's first two elements along an axis lie."""
    chain, points = (
        view_chain(x),
        ([Index(n * (d == axis)) for d in range(x.shape.rank)] for n in (0, 1)),
    )
    first, second = (offset_through_views(chain, at).offset for at in points)
    return abs(second - first)


@dataclass(frozen=True)
class _DotLowering:
    """Lowers one dot."""

    left: DotAxes
    right: DotAxes
    order: tuple[int, ...]  # in which the result's dimensions are wanted
    is_stored: bool  # whether no reader could compute its elements instead
    planner: MatmulPlanner

    @property
    def tuning(self) -> Tuning:
        return self.planner.tuning

    def lower(self, instruction: Instruction) -> Instruction:
        if not instruction.operands[0].shape.size:
            return structure.full_like(instruction, 0)
        type, dims = instruction.shape.type, instruction.shape.dims
        if (total := self._lower_narrow(instruction)) is not None:
            return converted(total, type)
        a, b = (converted_under_views(x, type.arithmetic) for x in instruction.operands)
        if not type.is_complex:
            return converted(self._lower_real(a, b, dims), type)
        (ar, ai), (br, bi) = ((under_views(x, real), under_views(x, imag)) for x in (a, b))
        rr, ii, ri, ir = (
            self._lower_real(x, y, dims) for x, y in ((ar, br), (ai, bi), (ar, bi), (ai, br))
        )
        return complex_(rr - ii, ri + ir)

    def _lower_narrow(self, instruction: Instruction) -> Instruction | None:
        """The dot by one of the target's dot product instructions, as s32 or f32."""
        (a, b), shape = instruction.operands, instruction.shape
        factors = choose_dot_product(a, b, shape.type, _sizes(a, self.left)[2], self.planner.target)
        if factors is None:
            return None
        terms, sides = 4 // factors[0].array.shape.type.bytes, (self.left, self.right)
        arrays = [(x.array, axes.contracting[-1]) for x, axes in zip(factors, sides)]
        # Terms that do not fill a word are multiplied one by one.
        extent = a.shape.dims[self.left.contracting[-1]]
        end = extent if _sizes(a, self.left)[2] % terms == 0 else extent - extent % terms
        a, b = (sliced(x, axis, 0, end) for x, axis in arrays)
        by_words = replace(self, planner=replace(self.planner, terms=terms))
        if (total := by_words._by_matmul(a, b, shape.dims)) is None:
            return None
        if end < extent:
            a, b = (converted(sliced(x, axis, end, extent), total.shape.type) for x, axis in arrays)
            total += self._lower_real(a, b, shape.dims)
        return self._remove_offsets(total, *factors)

    def _remove_offsets(self, total: Instruction, a: Factor, b: Factor) -> Instruction:
        """Takes back what shifting one operand has added: its offset times the other's sums."""
        batch, middle = len(self.left.batch), len(self.left.batch) + len(self.left.free)
        sides = (a, self.left, batch, b.offset), (b, self.right, middle, a.offset)
        for factor, axes, first_free, offset in sides:
            if offset:
                sums = summed(converted_under_views(factor.array, S32), axes.contracting)
                places = [*range(batch), *range(first_free, first_free + len(axes.free))]
                along = [place for _, place in sorted(zip(axes.batch + axes.free, places))]
                total -= structure.broadcast_to(sums * offset, total.shape.dims, along)
        return total

    def _lower_real(self, a: Instruction, b: Instruction, dims: Sequence[int]) -> Instruction:
        return self._by_matmul(a, b, dims) or self._sum_of_products(a, b, dims)

    def _by_matmul(self, a: Instruction, b: Instruction, dims: Sequence[int]) -> Instruction | None:
        """The dot as a matmul, unless that would waste its register tile."""
        (_, m, k), n, tuning = _sizes(a, self.left), _sizes(b, self.right)[1], self.tuning
        is_wide = (
            min(m, n) >= tuning.min_shallow_side_elements and m * n >= tuning.min_shallow_elements
        )
        is_shallow = k < (2 if is_wide and self.is_stored else tuning.min_matmul_depth_elements)
        if a.shape.type is PRED or is_shallow or m * n * k < tuning.min_matmul_products:
            return None
        batch, middle = len(self.left.batch), len(self.left.batch) + len(self.left.free)
        planner, sides = self.planner, ((a, self.left), (b, self.right))
        left, right = (self._matrices(x, axes, min(m, n)) for x, axes in sides)
        if min(m, n) < tuning.min_matmul_side_elements:
            is_straight = m <= n
            total = planner.gemv(left, right) if is_straight else planner.gemv(right, left)
        else:
            last = [d for d in self.order if dims[d] > 1][-1]
            straight = planner.estimate_cycles(left, right, is_transposed=last < middle)
            swapped = planner.estimate_cycles(right, left, is_transposed=not batch <= last < middle)
            is_straight = straight <= swapped
            total = planner.gemm(left, right) if is_straight else planner.gemm(right, left)
        if total is None or is_straight:
            return total and reshaped(total, dims)
        swap = [*range(batch), *range(middle, len(dims)), *range(batch, middle)]
        return transposed(reshaped(total, [dims[d] for d in swap]), inverse_permutation(swap))

    def _matrices(self, x: Instruction, axes: DotAxes, side: int) -> Instruction:
        """An operand as matrices. If they are interleaved in memory, a copy takes them apart."""
        matrices, lanes = _as_matrices(x, axes), self.planner.target.lanes(F32)
        is_interleaved = matrices.shape.dims[0] >= lanes and is_contiguous(matrices, 0, lanes)
        is_reused = side >= lanes and view_base(x).shape.size >= x.shape.size
        return stored(matrices) if is_interleaved and is_reused else matrices

    def _sum_of_products(self, a: Instruction, b: Instruction, dims: Sequence[int]) -> Instruction:
        """Broadcasts both operands over all the dimensions, multiplies them, and reduces."""
        extents = [*dims, *(a.shape.dims[d] for d in self.left.contracting)]
        batch, sums = range(len(self.left.batch)), range(len(dims), len(extents))
        split = self._position_of_sums(a, b, dims)
        nest = [*self.order[:split], *sums, *self.order[split:]]

        def spread(x: Instruction, axes: DotAxes, first_free: int) -> Instruction:
            free = range(first_free, first_free + len(axes.free))
            numbers = dict(zip(itertools.chain(*axes), [*batch, *free, *sums]))
            along = [nest.index(numbers[d]) for d in range(x.shape.rank)]
            return structure.broadcast_to(x, [extents[d] for d in nest], along)

        a, b = (
            x if stays_in_cache(_as_matrices(x, axes), self.tuning) else self.planner.fused(x)
            for x, axes in ((a, self.left), (b, self.right))
        )
        left = spread(a, self.left, len(batch))
        right = spread(b, self.right, len(batch) + len(self.left.free))
        axes = range(split, split + len(sums))
        if a.shape.type is PRED:
            total = reduced(left & right, or_, axes)
        else:
            total = summed(product(left, right), axes) if sums else left * right
        return transposed(total, inverse_permutation(self.order))

    def _position_of_sums(self, a: Instruction, b: Instruction, dims: Sequence[int]) -> int:
        """Where the summed axes go: last, or before the last long one, to read memory in order."""
        large, axes = (a, self.left) if a.shape.size >= b.shape.size else (b, self.right)
        wide = [place for place, d in enumerate(self.order) if dims[d] > 1]
        deep = [d for d in axes.contracting if large.shape.dims[d] > 1]
        return len(dims) if not wide or any(is_contiguous(large, d, 2) for d in deep) else wide[-1]


def _sizes(x: Instruction, axes: DotAxes) -> list[int]:
    return [math.prod(x.shape.dims[d] for d in part) for part in axes]


def _as_matrices(x: Instruction, axes: DotAxes) -> Instruction:
    """An operand as [batch, free, contracting]."""
    return reshaped(transposed(x, axes.batch + axes.free + axes.contracting), _sizes(x, axes))
