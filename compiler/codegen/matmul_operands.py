"""Reads a matmul's operands as the vectors that its instructions take, widening on the way."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from compiler.codegen.dequantizer import Dequantizer, is_rounded_last
from compiler.codegen.elements import Storage
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import BF16, U8, U16, U32
from compiler.lir.dot_products import DotProduct, join_words, nearest_bf16_bits, term_bits
from compiler.lir.function import Function
from compiler.lir.index import Index, Point, linearise
from compiler.lir.memory import Pointer
from compiler.lir.value import Value, concatenate, interleave
from compiler.matmul_tiling import dot_product_of, is_regular, main_offset, unpacking_period
from compiler.ops.internal import offset_through_views, separable_chain
from compiler.ops.traits import Movement
from compiler.ops.widening import widened

StoredAt = Callable[[Instruction], Storage]


class Place(NamedTuple):
    """A word of an operand. Without a dot product instruction, a word is one element."""

    batch: Index
    free: Index  # a row of the left operand, or a column of the right
    depth: Index  # in words


class Operand:
    """An array in memory or a `widened` one, read through a chain of views."""

    def __init__(self, f: Function, matmul: Instruction, side: int, stored_at: StoredAt) -> None:
        self._f, self._view, self._stored_at = f, matmul.operands[side], stored_at
        self._chain = separable_chain(self._view)
        self._base = base = self._chain[-1]
        self.free_axis, self.depth_axis = (2, 1) if side else (1, 2)
        is_words = dot_product_of(matmul, f.target) is not None
        self.type = U32 if is_words else matmul.shape.type
        self.terms = 4 // base.shape.type.bytes if is_words else 1
        self.is_widened = base.op is widened
        axes, tuning = (self.free_axis, self.depth_axis), f.target.tuning
        self._periods = {axis: unpacking_period(self._view, axis, tuning) for axis in axes}
        # After so many words, the way in which they are unpacked repeats.
        self.free_period = self._periods[self.free_axis]
        self.depth_period = max(1, self._periods[self.depth_axis] // self.terms)

    def __getitem__(self, place: Place) -> Value:
        """A word, or a vector of them along whichever index has `Index.lane` added."""
        if place.depth.lanes > 1:
            return interleave(self.phases(place)) if self.terms == 1 else self._words_along(place)
        return interleave(self.phases(place))

    def phases(self, place: Place) -> list[Value]:
        """The vectors that give `self[place]` when interleaved. Those of one byte need not be."""
        if place.depth.lanes > 1:
            if self.terms > 1:
                return [self._words_along(place)]
            return self._read_run(self._point(place), self.depth_axis)
        if self.terms > 1 and place.free.lanes == 1 and self._has_whole_words(place):
            return [self._words_along(place)]
        rows = (self._read_run(self._point(place, n), self.free_axis) for n in range(self.terms))
        return [join_words(terms) for terms in zip(*rows)]

    def _has_whole_words(self, place: Place) -> bool:
        at = self._point(place, Index.lane(self.terms))
        return not self.is_widened and offset_through_views(self._chain, at).lane_stride() == 1

    def _words_along(self, place: Place) -> Value:
        first = place._replace(depth=place.depth.in_lane(0))
        at = self._point(first, Index.lane(place.depth.lanes * self.terms))
        return interleave(self._read_run(at, self.depth_axis)).bitcast(U32)

    def _point(self, place: Place, term: Index | int = 0) -> list[Index]:
        pair = [place.free, place.depth * self.terms + term]
        return [place.batch, *(pair if self.free_axis == 1 else reversed(pair))]

    def _read_run(self, at: Point, axis: int) -> list[Value]:
        """The phases of neighbouring elements, in pieces so short that each load is one vector."""
        first, lanes, period = at[axis].in_lane(0), at[axis].lanes, self._periods[axis]
        period = 1 if lanes % period else period

        def read(start: Index, count: int) -> Value:
            point = [*at[:axis], start + Index.lane(count) * period, *at[axis + 1 :]]
            is_short = count <= self._f.target.lanes(self.type) // 2
            if is_short or not self.is_widened or is_regular(self._view, point):
                return self._read(point).splat(count)
            half = 1 << (count - 1).bit_length() - 1
            return concatenate([read(start, half), read(start + half * period, count - half)])

        return [read(first + phase, lanes // period) for phase in range(period)]

    def _read(self, at: Point) -> Value:
        """Elements, or their bits if they are to be joined into words."""
        base, type, at = self._base, self._base.shape.type, self._source(at)
        if self.is_widened and type is BF16 and self._f.target.is_x86 and is_rounded_last(base):
            return nearest_bf16_bits(
                Dequantizer(self._f, base, self._stored_at, at, rounds=False).value
            )
        if self.is_widened:
            value = Dequantizer(self._f, base, self._stored_at, at).value
        else:
            storage = self._stored_at(base)
            pointer = storage.pointer.cast(U16) if type is BF16 else storage.pointer
            value = Storage(pointer, storage.origin)[linearise(at, base.shape.dims)]
        return term_bits(value, type) if self.terms > 1 else value

    def _source(self, at: Point) -> Point:
        for view in self._chain[:-1]:
            assert isinstance(view.op, Movement)
            at = view.op.source(view, at)
        return at

    def offset(self, place: Place) -> Index:
        """A word's offset in bytes within the largest array that it is read from."""
        if not self.is_widened:
            elements = offset_through_views(self._chain, self._point(place))
            return elements * self._base.shape.type.bytes
        array, offset = main_offset(self._view, self._point(place))
        return offset * array.shape.type.bytes

    def address(self, place: Place) -> Pointer:
        """The address that goes with `offset`."""
        if not self.is_widened:
            elements = offset_through_views(self._chain, self._point(place))
            return self._stored_at(self._base).address(elements).cast(U8)
        reader = Dequantizer(self._f, self._base, self._stored_at, self._source(self._point(place)))
        _, storage, offset = max(reader.loads, key=lambda load: load[0])
        return storage.address(offset).cast(U8)

    def distance(self, free: int = 0, depth: int = 0) -> int:
        """About how many bytes lie between words so far apart."""
        dims, zero = self._view.shape.dims, Index()
        extents = dims[self.free_axis], dims[self.depth_axis] // self.terms
        origin, total = self.offset(Place(zero, zero, zero)), 0.0
        for axis, (wanted, extent) in enumerate(zip((free, depth), extents)):
            far = extent // 4 or extent - 1  # the nearest elements of a widened one may share bytes
            if step := far if self.is_widened and wanted else min(wanted, far):
                onward = Place(zero, Index(step * (1 - axis)), Index(step * axis))
                total += (self.offset(onward) - origin).offset * wanted / step
        return round(total)


def add_products(product: DotProduct | None, total: Value, left: Value, right: Value) -> Value:
    """`total` plus the products of words."""
    return right.mul_add(left, total) if product is None else product.add(total, left, right)
