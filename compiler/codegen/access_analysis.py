"""Finds out how a nest would touch memory, by reading it at symbolic indices."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.codegen.elements import Memory, Place, Reader
from compiler.fusion.kernels import Nest, domain, result_offset
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.types import PRED, ElementType
from compiler.lir.function import Function, Module
from compiler.lir.index import Atom, Index, Point, delinearise
from compiler.lir.target import Target
from compiler.lir.value import Value
from compiler.ops.reduction import reduce
from compiler.ops.traits import Indexed, Pointwise

MAX_UNROLLED_EXTENT = 4
MIN_WIDTH_SHARE = 0.1  # of a body's values, for their type to decide how many lanes it gets


@dataclass(frozen=True)
class Touch:
    """One load or store. An iota counts as a load that costs nothing."""

    offset: Index
    strides: dict[int, int | None]  # by axis, for those that matter; None where it is irregular
    is_store: bool = False
    is_free: bool = False
    array: Instruction | None = None  # what a load reads
    gathered: frozenset[int] = frozenset()  # axes along which an index that was loaded adds to it

    def stride(self, axis: int) -> int | None:
        return None if axis in self.gathered else self.strides.get(axis, 0)

    def continues(self, inner: int, extent: int) -> bool:
        """Whether it steps through an axis and the one before as if they were one."""
        stride, outer = self.strides.get(inner, 0), self.strides.get(inner - 1, 0)
        return stride is not None and outer == stride * extent


class Probe(Reader):
    """Axis n of the nest is `Index.symbol(n, ...)`. Nothing that it emits is kept."""

    def __init__(self, target: Target, memory: Memory, nest: Nest, offset: Index) -> None:
        super().__init__(Function(Module(target), [], None), memory)
        self.touches: list[Touch] = []
        self.cuts: dict[int, set[int]] = defaultdict(set)
        self.uncut: set[int] = set()  # axes along which a condition varies wherever one cuts
        self.cost = 0
        self._widths = Counter[int]()  # how many values have elements of so many bytes
        self._axes_of: dict[Atom, set[int]] = {}
        self._axes_read: set[int] | None = None  # by the `element` rule that is running
        for member in nest.members:
            self._visit(member, offset)

    @property
    def widest(self) -> int:
        """The bytes of the widest type in much use: a 64-bit counter does not narrow a hash."""
        enough = MIN_WIDTH_SHARE * self._widths.total()
        return max((size for size, count in self._widths.items() if count >= enough), default=1)

    def _visit(self, member: Instruction, offset: Index) -> None:
        at = delinearise(offset, domain(member).dims)
        if member.op is not reduce:
            self.fixed[member] = self.compute(member, at)
            if self._memory(member) is not None:
                self._touch(offset, is_store=True)
            return
        for operand in member.operands[: len(member.operands) // 2]:
            self.read(operand, at)
        self.cost += len(member["to_apply"].instructions) - len(member.operands)
        self._touch(result_offset(member, offset), is_store=True, is_free=True)

    def _axes(self, index: Index) -> set[int]:
        """The axes along which an index may vary.

        A value computed at run time varies along those at which its op has read anything so far.
        """
        axes = index.symbols()
        for atom in index.atoms():
            if atom.kind == "value":
                axes |= self._axes_of.setdefault(atom, set(self._axes_read or ()))
        return axes

    def _touch(
        self,
        offset: Index,
        array: Instruction | None = None,
        *,
        is_store: bool = False,
        is_free: bool = False,
    ) -> None:
        strides: dict[int, int | None] = {}
        gathered: set[int] = set()
        for atom, factor in offset.terms.items():
            if atom.kind == "symbol":
                strides.setdefault(atom.number, factor)
            elif atom.kind == "value":
                gathered |= self._axes(Index(0, {atom: 1}))
            else:
                strides |= dict.fromkeys(self._axes(Index(0, {atom: 1})))
        self.touches.append(Touch(offset, strides, is_store, is_free, array, frozenset(gathered)))

    def _unknown(self, type: ElementType) -> Value:
        self._widths[type.real.arithmetic.bytes] += 1
        return self.f.undefined(type.arithmetic, 1)

    def load(self, instruction: Instruction, place: Place, offset: Index) -> Value:
        self._touch(offset, instruction)
        return self._unknown(instruction.shape.type)

    def read(self, instruction: Instruction, at: Point) -> Value:
        if self._axes_read is None:
            return super().read(instruction, at)
        axes = self._axes_read.union(*map(self._axes, at))
        self._axes_read = None
        value = super().read(instruction, at)
        self._axes_read = axes
        return value

    def compute(self, instruction: Instruction, at: Point) -> Value:
        op = instruction.op
        if isinstance(op, Pointwise):
            for operand in instruction.operands:
                self.read(operand, at)
        elif isinstance(op, Indexed):
            outer, self._axes_read = self._axes_read, set()
            op.element(instruction, at, self)
            self._axes_read = outer
            for index in () if instruction.operands else at:
                self._touch(index, is_free=True)
        else:
            return super().compute(instruction, at)
        self.cost += op.weight
        return self._unknown(instruction.shape.type)

    def apply(self, computation: Computation, *arguments: Value) -> list[Value]:
        self.cost += 1
        return [self._unknown(leaf.type) for leaf in computation.root.shape.leaves()]

    def within(self, at: Point, dims: Sequence[int]) -> tuple[Value, Point]:
        inside, nearest = super().within(at, dims)
        if inside.constant is not None:
            return inside, nearest
        assumed = list(nearest)
        for number, (index, size) in enumerate(zip(at, dims)):
            if index.low >= 0 and index.high < size:
                continue
            if self._cut(index, size):
                assumed[number] = index
            else:
                self.uncut |= self._axes(index)
                self._axes_of |= dict.fromkeys(nearest[number].terms, self._axes(index))
        return self.f.undefined(PRED, 1), assumed

    def _cut(self, index: Index, size: int) -> bool:
        """Notes where to cut one axis so that 0 <= index < size is constant on each piece."""
        symbols = {atom for atom in index.atoms() if atom.inner is None}
        [symbol, *others] = symbols
        if others or symbol.kind != "symbol" or symbol.number < 0:
            return False
        if symbol in index.terms and len(index.terms) == 1:
            factor = index.terms[symbol]
            edges = (bound - index.offset for bound in (0, size))
            points = [(edge - (factor > 0)) // factor + 1 for edge in edges]
        elif symbol.high < MAX_UNROLLED_EXTENT:
            points = list(range(symbol.high + 1))
        else:
            return False
        self.cuts[symbol.number].update(point for point in points if 0 < point <= symbol.high)
        return True
