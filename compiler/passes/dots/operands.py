"""Prepares narrow operands of dots, for a dot product instruction or to be widened when read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container
from typing import NamedTuple

from compiler.hlo.instruction import Computation, Instruction, post_order
from compiler.hlo.rewrite import substitute
from compiler.hlo.types import BF16, F32, ElementType, integer_type
from compiler.lir.dot_products import DotProduct, dot_products
from compiler.lir.target import Target
from compiler.lir.tuning import Tuning
from compiler.ops.dynamic_slice import dynamic_slice
from compiler.ops.elementwise import add, convert, converted, subtract
from compiler.ops.internal import stored, view_chain
from compiler.ops.movement import concatenate, iota, pad
from compiler.ops.structure import constant, parameter, uniform_value, view_base
from compiler.ops.traits import Indexed, Movement, Pointwise
from compiler.ops.widening import widened

_MAX_SEARCH_DEPTH = 16

_Reads = dict[Instruction, int]  # arrays, and how many elements are read of each


def under_views(x: Instruction, change: Callable[[Instruction], Instruction]) -> Instruction:
    """Changes the elements under any movements that repeat or reorder, which are free."""
    if not isinstance(x.op, Movement) or x.operands[0].shape.size > x.shape.size:
        return change(x)
    return x.clone([under_views(x.operands[0], change)])


def converted_under_views(x: Instruction, type: ElementType) -> Instruction:
    return x if x.shape.type is type else under_views(x, lambda base: converted(base, type))


class Factor(NamedTuple):
    """An operand in the type of an instruction. Its elements are `offset` more than they were."""

    array: Instruction
    offset: int


def choose_dot_product(
    a: Instruction, b: Instruction, type: ElementType, depth: int, target: Target
) -> tuple[Factor, Factor] | None:
    """The operands for the fastest instruction that gives a sum of this type, if there is one."""
    if depth < target.tuning.min_matmul_depth_elements:
        return None
    if not type.is_integer:
        is_wanted = a.shape.type is b.shape.type is BF16 and type.arithmetic is F32
        is_there = any(product.left is BF16 for product in dot_products(target))
        return (Factor(a, 0), Factor(b, 0)) if is_wanted and is_there else None
    ranges = value_range(a), value_range(b)
    largest = max(map(abs, ranges[0])) * max(map(abs, ranges[1]))
    if type.bits > 32 and largest * depth >= 1 << 31:
        return None

    def offsets(product: DotProduct) -> list[int | None]:
        return list(map(_offset_into, (product.left, product.right), ranges))

    # One operand may be shifted into range. Undoing that sums the other, best the smaller.
    kept = int(a.shape.size > b.shape.size)
    usable = [x for x in dot_products(target) if x.left.is_integer and None not in offsets(x)]
    usable = [x for x in usable if not all(offsets(x))]
    best = min(
        usable, key=lambda x: (-x.terms, any(offsets(x)), offsets(x)[kept] != 0), default=None
    )
    if best is None:
        return None
    left, right = map(_shifted, (a, b), (best.left, best.right), (n or 0 for n in offsets(best)))
    return left, right


def _offset_into(type: ElementType, values: tuple[int, int]) -> int | None:
    """What to add to integers in this range so that they fit a type."""
    fitting = (
        n for n in (0, 128, -128) if type.lowest <= values[0] + n <= values[1] + n <= type.highest
    )
    return next((n for n in fitting if n == 0 or type.bits == 8), None)


def _shifted(x: Instruction, type: ElementType, offset: int) -> Factor:
    def change(base: Instruction) -> Instruction:
        base = _skip_widening(base)
        if not offset:
            return converted(base, type)
        return converted(converted(base, integer_type(8, signed=False)) ^ 128, type)

    return Factor(under_views(x, change), offset)


def _skip_widening(x: Instruction) -> Instruction:
    """The integers that `x` is a conversion of, if that keeps their values, and else `x`."""
    if x.op is not convert or not x.operands[0].shape.type.is_integer:
        return x
    narrow, wide = x.operands[0].shape.type, x.shape.type
    return x.operands[0] if wide.lowest <= narrow.lowest and narrow.highest <= wide.highest else x


def value_range(x: Instruction, depth: int = _MAX_SEARCH_DEPTH) -> tuple[int, int]:
    """Bounds on an array of integers, which see through widening and zero points."""
    type = x.shape.type
    whole = int(type.lowest), int(type.highest)
    if (value := uniform_value(x)) is not None:
        return int(value), int(value)
    if depth <= 0 or not all(y.shape.type.is_integer for y in x.operands[:1] if y.shape.is_array):
        return whole
    if isinstance(x.op, Movement) or x.op is convert:
        low, high = value_range(x.operands[0], depth - 1)
    elif x.op in (add, subtract, pad):
        (a, b), (c, d) = (value_range(y, depth - 4) for y in x.operands)
        cases = {add: (a + c, b + d), subtract: (a - d, b - c), pad: (min(a, c), max(b, d))}
        low, high = cases[x.op]
    else:
        return whole
    return (low, high) if whole[0] <= low and high <= whole[1] else whole


def fuse_widening(
    x: Instruction, invariants: Container[Instruction], tuning: Tuning
) -> Instruction:
    """The same view, but of a `widened` array if it is made cheaply from fewer bytes."""
    *views, base = view_chain(x)
    if base.shape.nbytes <= tuning.l1_bytes or base.shape.size < x.shape.size:
        return x
    sources = _Sources(base, invariants, tuning)
    inside = post_order([base], sources.of(base))
    cost = sum(y.op.weight for y in inside if isinstance(y.op, Pointwise | Indexed))
    if not inside or cost > tuning.max_widening_cost or not sources.is_saving():
        return x
    loaded = list(dict.fromkeys(z for y in inside for z in y.operands if z in sources.of(base)))
    parameters = [parameter(number=n, shape=y.shape) for n, y in enumerate(loaded)]
    new = dict(zip(loaded, parameters))
    substitute(inside, new)
    fused = widened(*loaded, to_apply=Computation("dequantize", parameters, new[base]))
    return functools.reduce(lambda operand, view: view.clone([operand]), reversed(views), fused)


class _Sources:
    """Finds the arrays of the fewest bytes from which an operand is quickly computed."""

    def __init__(
        self, operand: Instruction, invariants: Container[Instruction], tuning: Tuning
    ) -> None:
        self._operand, self._invariants, self._tuning = operand, invariants, tuning
        self._known: dict[Instruction, _Reads] = {}

    def of(self, x: Instruction, depth: int = _MAX_SEARCH_DEPTH) -> _Reads:
        if x not in self._known:
            self._known[x] = self._find(x, depth)
        return self._known[x]

    def is_saving(self) -> bool:
        """Whether they are less to read than the operand, or spare a copy of it."""
        operand, sources = self._operand, self.of(self._operand)
        is_no_wider = operand.op is dynamic_slice or operand.shape.type.bytes == 1
        is_saving = is_no_wider or _bytes(sources) < operand.shape.nbytes
        return is_saving and any(map(self._is_large, sources))

    def _is_large(self, x: Instruction) -> bool:
        """Whether it may hold the operand's elements, rather than scales for groups of them."""
        return 2 * self._tuning.max_widening_period * x.shape.size > self._operand.shape.size

    def _find(self, x: Instruction, depth: int) -> _Reads:
        is_short = x.shape.size <= self._tuning.max_widening_period
        if (x.op is constant and is_short) or x.op is iota:
            return {}
        # A late read of an array that is updated in place could force a copy of all of it.
        is_fixed = x.op is dynamic_slice and view_base(x.operands[0]) in self._invariants
        is_free, itself = isinstance(x.op, Movement) or is_fixed, {x: x.shape.size}
        if not is_free and not (
            depth > 0 and (is_short or self._is_large(x)) and self._is_light(x)
        ):
            return itself
        below: _Reads = {}
        for source, count in (z for y in x.operands for z in self.of(y, depth - 1).items()):
            below[source] = max(below.get(source, 0), min(count, x.shape.size))
        if is_short and not is_free:  # a table of shifts is worth knowing, unlike a slice's start
            return itself if below else {}
        return below if is_free or 4 * _bytes(below) <= 5 * x.shape.nbytes else itself

    def _is_light(self, x: Instruction) -> bool:
        if x.op is concatenate:
            is_even = len({y.shape for y in x.operands}) == 1
            return is_even and len(x.operands) <= self._tuning.max_widening_period
        is_real = not any(y.shape.type.is_complex for y in (x, *x.operands))
        return isinstance(x.op, Pointwise) and x.op is not stored and is_real


def _bytes(reads: _Reads) -> int:
    return sum(count * x.shape.type.bytes for x, count in reads.items())
