"""Turns each dot into a matmul, or into a sum of products where a register tile would be wasted."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.rewrite import rewrite_with_users
from compiler.hlo.types import F32, PRED, S32
from compiler.lir.target import Target
from compiler.ops.dot import DotAxes, dot, dot_axes
from compiler.ops.elementwise import add, complex_, convert, converted, imag, or_, real
from compiler.ops.internal import matmul, product, separable_chain, stored, view_chain
from compiler.ops.movement import concatenated, padded, sliced
from compiler.ops.reduction import reduced
from compiler.ops.structure import (
    broadcast_to,
    full_like,
    inverse_permutation,
    move_axis,
    reshaped,
    summed,
    transpose,
    transposed,
)
from compiler.ops.traits import Movement
from compiler.passes.blocking import (
    MIN_SPLIT_ROWS,
    is_contiguous,
    is_streamed,
    panel_stride,
    stays_in_cache,
    tile_columns,
)
from compiler.passes.while_loops import invariant_values

MIN_TILE_SIDE = 3  # rows or columns
MIN_TILE_DEPTH = 5
MIN_TILE_PRODUCTS = 1024
LONG_DEPTH = 8192  # from here a sum is cut into parts, for accuracy and for threads
MIN_PART_DEPTH = 512
MAX_PARTS = 16
MAX_DEPTH = 1 << 16  # of one matmul of floats, whose blocks are added up one after another
_EXACT_IN_F32 = 1 << 24


def lower_dots(computation: Computation, target: Target) -> Computation:
    fixed = {x for each in computation.walk() for x in invariant_values(each)}

    def rule(instruction: Instruction, users: Sequence[Instruction]) -> Instruction | None:
        if instruction.op is not dot:
            return None
        # A dot that is only transposed is computed in that order, and the transposes cancel.
        is_turned = len(users) == 1 and users[0].op is transpose
        order = users[0]["dimensions"] if is_turned else tuple(range(instruction.shape.rank))
        return _Contraction(*dot_axes(instruction), order, target, fixed).of(instruction)

    return rewrite_with_users(computation, rule)


@dataclass(frozen=True)
class _Contraction:
    left: DotAxes
    right: DotAxes
    order: tuple[int, ...]  # in which the result's dimensions are wanted
    target: Target
    fixed: Container[Instruction]  # loop invariants, which are packed once for all trips

    def of(self, instruction: Instruction) -> Instruction:
        if not instruction.operands[0].shape.size:
            return full_like(instruction, 0)
        type = instruction.shape.type
        if type.is_integer and (total := self._of_bytes(instruction)) is not None:
            return total
        widen = functools.partial(converted, type=type.arithmetic)
        a, b = (
            x if x.shape.type is type.arithmetic else _beneath_views(x, widen)
            for x in instruction.operands
        )
        if not type.is_complex:
            return converted(self._real(a, b, instruction.shape.dims), type)
        (ar, ai), (br, bi) = ((_beneath_views(x, real), _beneath_views(x, imag)) for x in (a, b))
        rr, ii, ri, ir = (
            self._real(x, y, instruction.shape.dims)
            for x, y in ((ar, br), (ai, bi), (ar, bi), (ai, br))
        )
        return complex_(rr - ii, ri + ir)

    def _of_bytes(self, instruction: Instruction) -> Instruction | None:
        """Sums products of bytes in f32, twice as fast, in stretches short enough to be exact."""
        a, b = factors = [_beneath_views(x, _unwidened) for x in instruction.operands]
        if any(x.shape.type.bits != 8 or not x.shape.type.is_integer for x in factors):
            return None
        (_, m, k), n = _sizes(a, self.left), _sizes(b, self.right)[1]
        if min(m, n) < MIN_TILE_SIDE or not self.left.contracting:
            return None
        largest = math.prod(max(-x.shape.type.lowest, x.shape.type.highest) for x in factors)
        axes = self.left.contracting[0], self.right.contracting[0]
        extent = a.shape.dims[axes[0]]
        step = _EXACT_IN_F32 // int(largest) // (k // extent)
        if extent > step * MAX_PARTS:
            return None
        floats = [_beneath_views(x, functools.partial(converted, type=F32)) for x in factors]
        totals = []
        for start in range(0, extent, step):
            a, b = (sliced(x, d, start, min(start + step, extent)) for x, d in zip(floats, axes))
            totals.append(converted(self._real(a, b, instruction.shape.dims), S32))
        return converted(functools.reduce(add, totals), instruction.shape.type)

    def _real(self, a: Instruction, b: Instruction, dims: Sequence[int]) -> Instruction:
        _, m, k = _sizes(a, self.left)
        n = _sizes(b, self.right)[1]
        if (
            a.shape.type is PRED
            or min(m, n) < MIN_TILE_SIDE
            or k < MIN_TILE_DEPTH
            or m * n * k < MIN_TILE_PRODUCTS
        ):
            return self._sum_of_products(a, b, dims)
        batch, middle = len(self.left.batch), len(self.left.batch) + len(self.left.free)
        last = [d for d in self.order if dims[d] > 1][-1]
        left, right = _matrices(a, self.left), _matrices(b, self.right)
        straight = self._cycles(left, right, is_turned=last < middle)
        if straight <= self._cycles(right, left, is_turned=not batch <= last < middle):
            return reshaped(self._tiled(left, right), dims)
        swap = [*range(batch), *range(middle, len(dims)), *range(batch, middle)]
        swapped = self._tiled(right, left)
        return transposed(reshaped(swapped, [dims[d] for d in swap]), inverse_permutation(swap))

    def _cycles(self, lhs: Instruction, rhs_turned: Instruction, *, is_turned: bool) -> float:
        """An estimate for one product: its tiles, packing, and transposing the result."""
        (_, m, k), n = lhs.shape.dims, rhs_turned.shape.dims[1]
        lanes = self.target.lanes(lhs.shape.type)
        vectors = max(-(-n // lanes), 1.3)  # a tile one vector wide waits on its loads
        packing = 3 if is_contiguous(rhs_turned, 2, lanes) else 16  # by tiles, or one by one
        packing += 2 * is_streamed(rhs_turned)
        packing = 1 if is_contiguous(rhs_turned, 1, lanes) else packing
        packing *= view_chain(rhs_turned)[-1] not in self.fixed
        turning = 12 * m * n / lanes if is_turned else 0  # it also keeps the epilogue from fusing
        across = m / 2 if is_contiguous(lhs, 1, lanes) and is_streamed(lhs) else 0
        return k * (vectors * (m / 2 + packing) + across) + turning

    def _sum_of_products(self, a: Instruction, b: Instruction, dims: Sequence[int]) -> Instruction:
        """Numbers the result's dimensions and then the summed ones, and spreads both over all."""
        extents = [*dims, *(a.shape.dims[d] for d in self.left.contracting)]
        batch, sums = range(len(self.left.batch)), range(len(dims), len(extents))
        split = self._place_of_sums(a, b, dims)
        nest = [*self.order[:split], *sums, *self.order[split:]]

        def spread(x: Instruction, axes: DotAxes, first_free: int) -> Instruction:
            free = range(first_free, first_free + len(axes.free))
            numbers = dict(zip(itertools.chain(*axes), [*batch, *free, *sums]))
            along = [nest.index(numbers[d]) for d in range(x.shape.rank)]
            return broadcast_to(x, [extents[d] for d in nest], along)

        left = spread(a, self.left, len(batch))
        right = spread(b, self.right, len(batch) + len(self.left.free))
        axes = range(split, split + len(sums))
        if a.shape.type is PRED:
            total = reduced(left & right, or_, axes)
        else:
            total = summed(product(left, right), axes) if sums else left * right
        return transposed(total, inverse_permutation(self.order))

    def _place_of_sums(self, a: Instruction, b: Instruction, dims: Sequence[int]) -> int:
        """Last, or before the last dimension that matters: whichever walks memory in order."""
        large, axes = (a, self.left) if a.shape.size >= b.shape.size else (b, self.right)
        wide = [place for place, d in enumerate(self.order) if dims[d] > 1]
        deep = [d for d in axes.contracting if large.shape.dims[d] > 1]
        return len(dims) if not wide or any(is_contiguous(large, d, 2) for d in deep) else wide[-1]

    def _tiled(self, lhs: Instruction, rhs_turned: Instruction) -> Instruction:
        """The product of [batch, m, k] and [batch, n, k]."""
        (batch, m, k), n = lhs.shape.dims, rhs_turned.shape.dims[1]
        is_long = batch == 1 and k >= max(LONG_DEPTH, 8 * min(m, n))
        if is_long and (parts := _in_parts(lhs, rhs_turned)):
            return summed(self._tiled(*parts), [0])
        is_deep = k > MAX_DEPTH and lhs.shape.type.is_float
        if is_deep and (total := self._in_stretches(lhs, rhs_turned)):
            return total
        rhs = transposed(rhs_turned, (0, 2, 1))
        is_reused = batch == 1 or m >= MIN_SPLIT_ROWS
        if is_reused and stays_in_cache(rhs) and panel_stride(rhs, m, self.target) is None:
            rhs = _packed(rhs, tile_columns(rhs.shape.type, self.target))
        return matmul(lhs, rhs)

    def _in_stretches(self, lhs: Instruction, rhs_turned: Instruction) -> Instruction | None:
        """`_tiled` as a sum of products of about `MAX_DEPTH`, if they can be read in place."""
        (batch, m, k), n = lhs.shape.dims, rhs_turned.shape.dims[1]
        fewest, factors = k // MAX_DEPTH + 1, (lhs, rhs_turned)

        def total_of(covered: Sequence[Instruction], parts: int) -> Instruction:
            each = self._tiled(*(_as_batch(x, parts) for x in covered))
            return summed(reshaped(each, (batch, parts, m, n)), [1])

        for parts in (*range(fewest, 4 * fewest), *range(fewest - 1, 1, -1)):
            if _divides_in_place(factors, parts):
                return total_of(factors, parts)
        # Equal parts, and then a last one that takes the remainder too.
        end = k // (fewest + 1) * fewest
        covered, rest = ([sliced(x, 2, *span) for x in factors] for span in ((0, end), (end, k)))
        if not _divides_in_place(covered, fewest):
            return None
        return total_of(covered, fewest) + reshaped(self._tiled(*rest), (batch, m, n))


def _sizes(x: Instruction, axes: DotAxes) -> list[int]:
    return [math.prod(x.shape.dims[d] for d in part) for part in axes]


def _matrices(x: Instruction, axes: DotAxes) -> Instruction:
    """An operand as [batch, free, contracting]."""
    return reshaped(transposed(x, axes.batch + axes.free + axes.contracting), _sizes(x, axes))


def _beneath_views(x: Instruction, change: Callable[[Instruction], Instruction]) -> Instruction:
    """Changes the element type beneath any movements that repeat or reorder, which are free."""
    if not isinstance(x.op, Movement) or x.operands[0].shape.size > x.shape.size:
        return change(x)
    return x.clone([_beneath_views(x.operands[0], change)])


def _unwidened(x: Instruction) -> Instruction:
    """The integers that `x` is a conversion of, if that keeps their values, and else `x`."""
    if x.op is not convert or not x.operands[0].shape.type.is_integer:
        return x
    narrow, wide = x.operands[0].shape.type, x.shape.type
    return x.operands[0] if wide.lowest <= narrow.lowest and narrow.highest <= wide.highest else x


def _in_parts(*factors: Instruction) -> list[Instruction] | None:
    """[1, free, k] as [parts, free, k / parts], if both can still be read in place."""
    k = factors[0].shape.dims[2]
    counts = range(min(MAX_PARTS, k // MIN_PART_DEPTH), 1, -1)
    parts = next((count for count in counts if _divides_in_place(factors, count)), None)
    return [_as_batch(x, parts) for x in factors] if parts else None


def _divides_in_place(factors: Sequence[Instruction], parts: int) -> bool:
    return factors[0].shape.dims[2] % parts == 0 and all(
        separable_chain(_as_batch(x, parts))[-1] is separable_chain(x)[-1] for x in factors
    )


def _as_batch(x: Instruction, parts: int) -> Instruction:
    """[batch, free, k] as [batch * parts, free, k / parts]."""
    batch, free, k = x.shape.dims
    if batch == 1:
        return move_axis(reshaped(x, (free, parts, k // parts)), 1, 0)
    cut = move_axis(reshaped(x, (batch, free, parts, k // parts)), 2, 1)
    return reshaped(cut, (batch * parts, free, k // parts))


def _packed(rhs: Instruction, columns: int) -> Instruction:
    """The same matrix, read from a copy in which each panel is contiguous.

    As an instruction of its own, the copy is shared between dots and moves out of loops.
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
