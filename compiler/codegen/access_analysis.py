"""Access analysis: finds a nest's strides and edges by emitting its body at symbolic indices."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from compiler.codegen.elements import ElementEmitter, Storage, StorageOf
from compiler.fusion.kernels import LoopNest, domain, result_offset
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.types import PRED, ElementType
from compiler.lir.function import Function, Module
from compiler.lir.index import Atom, Index, Point, delinearise
from compiler.lir.target import Target
from compiler.lir.value import Value
from compiler.ops.reduction import reduce
from compiler.ops.traits import Indexed, Pointwise


@dataclass(frozen=True)
class MemoryAccess:
    """One load or store. An iota counts as a load that costs nothing."""

    offset: Index
    strides: dict[int, int | None]  # by axis, for those that matter; None where it is irregular
    gathered: set[int]  # the axes along which a loaded index adds to the offset
    is_store: bool
    is_free: bool  # an iota, or the store of a reduction's result
    array: Instruction | None  # what a load reads

    def stride(self, axis: int) -> int | None:
        return None if axis in self.gathered else self.strides.get(axis, 0)

    def continues(self, inner: int, extent: int) -> bool:
        """Whether it steps through an axis and the one before as if they were one."""
        stride, outer = self.strides.get(inner, 0), self.strides.get(inner - 1, 0)
        return stride is not None and outer == stride * extent


class AccessAnalysis(ElementEmitter):
    """The accesses, cuts and cost of a nest whose axis n is `Index.symbol(n, ...)`.

    The code that it emits is thrown away.
    """

    def __init__(
        self, target: Target, storage_of: StorageOf, nest: LoopNest, offset: Index
    ) -> None:
        super().__init__(Function(Module(target), [], None), storage_of)
        self.accesses: list[MemoryAccess] = []
        self.cuts: dict[int, set[int]] = defaultdict(set)
        self.uncut: set[int] = set()  # axes with an edge that no cut resolves
        self.nest, self.cost = nest, 0
        self._widths = Counter[int]()  # how many values have elements of so many bytes
        self._axes_of: dict[Atom, set[int]] = {}
        self._axes_read: set[int] | None = None  # by the `element` rule that is running
        for member in nest.members:
            self._visit(member, offset)

    @property
    def widest(self) -> int:
        """The bytes of the widest common type, so that one 64-bit counter does not halve lanes."""
        enough = self.f.target.tuning.min_type_share * self._widths.total()
        return max((size for size, count in self._widths.items() if count >= enough), default=1)

    def _visit(self, member: Instruction, offset: Index) -> None:
        at = delinearise(offset, domain(member).dims)
        if member.op is not reduce:
            self.fixed[member] = self.compute(member, at)
            if self._storage_of(member) is not None:
                self._record(offset, is_store=True)
            return
        for operand in member.operands[: len(member.operands) // 2]:
            self.read(operand, at)
        self.cost += len(member["to_apply"].instructions) - len(member.operands)
        self._record(result_offset(member, offset), is_store=True, is_free=True)

    def _axes(self, index: Index) -> set[int]:
        """The axes along which an index may vary.

        A value computed at run time varies along those at which its op has read anything so far.
        """
        axes = index.symbols()
        for atom in index.atoms():
            if atom.kind == "value":
                axes |= self._axes_of.setdefault(atom, set(self._axes_read or ()))
        return axes

    def _record(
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
        self.accesses.append(MemoryAccess(offset, strides, gathered, is_store, is_free, array))

    def _unknown(self, type: ElementType) -> Value:
        self._widths[type.real.arithmetic.bytes] += 1
        return self.f.undefined(type.arithmetic, 1)

    def load(self, instruction: Instruction, storage: Storage, offset: Index) -> Value:
        self._record(offset, instruction)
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
                self._record(index, is_free=True)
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
        """Records where to cut one axis so that 0 <= index < size is constant between cuts."""
        symbols = {atom for atom in index.atoms() if atom.inner is None}
        [symbol, *others] = symbols
        if others or symbol.kind != "symbol" or symbol.number < 0:
            return False
        if symbol in index.terms and len(index.terms) == 1:
            factor = index.terms[symbol]
            edges = (bound - index.offset for bound in (0, size))
            points = [(edge - (factor > 0)) // factor + 1 for edge in edges]
        elif symbol.high < self.f.target.tuning.max_unrolled_edge_trips:
            points = list(range(symbol.high + 1))
        else:
            return False
        self.cuts[symbol.number].update(point for point in points if 0 < point <= symbol.high)
        return True
