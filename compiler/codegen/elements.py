"""The elemental emitter: computes an element, or a vector of them, by inlining down to loads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from compiler.errors import UnimplementedError
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.types import PRED, U64, ElementType
from compiler.lir.function import Function
from compiler.lir.index import Index, Point, linearise
from compiler.lir.memory import Pointer
from compiler.lir.value import Value
from compiler.ops.structure import constant, tuple_
from compiler.ops.traits import Indexed, Pointwise


@dataclass(frozen=True)
class Storage:
    """An array in memory, by row-major offset. If only a block exists, it starts at `origin`."""

    pointer: Pointer
    origin: Index = field(default_factory=Index)

    def __getitem__(self, offset: Index) -> Value:
        return self.pointer[self._within(offset)]

    def __setitem__(self, offset: Index, value: Value) -> None:
        self.pointer[self._within(offset)] = value

    def address(self, offset: Index) -> Pointer:
        return self.pointer + self._within(offset)

    def _within(self, offset: Index) -> Index:
        return offset - self.origin if self.origin != _ZERO else offset


@dataclass(frozen=True)
class TransposedStorage(Storage):
    """A transposed copy of a `rows` by `columns` array, accessed by the original's offsets."""

    rows: int = 1
    columns: int = 1

    def _within(self, offset: Index) -> Index:
        row, column = divmod(offset - self.origin, self.columns)
        return column * self.rows + row


_ZERO = Index()

StorageOf = Callable[[Instruction], Storage | None]  # None for what is inlined
Scratch = Callable[[ElementType, int], Pointer]  # allocates so many elements


class ElementEmitter:
    """The `ElementReader` of generated code. `fixed` holds values given for every index."""

    def __init__(self, f: Function, storage_of: StorageOf) -> None:
        self.f = f
        self.fixed: dict[Instruction, Value] = {}
        self._storage_of = storage_of
        self._known: dict[tuple[Instruction, tuple[Index, ...]], Value] = {}

    def read(self, instruction: Instruction, at: Point) -> Value:
        if instruction in self.fixed:
            return self.fixed[instruction]
        key = instruction, tuple(at)
        value = self._known.get(key)
        if value is None or not value.is_available:
            if (storage := self._storage_of(instruction)) is None:
                value = self.compute(instruction, key[1])
            else:
                value = self.load(instruction, storage, linearise(at, instruction.shape.dims))
            self._known[key] = value
        return value

    def load(self, instruction: Instruction, storage: Storage, offset: Index) -> Value:
        return storage[offset]

    def compute(self, instruction: Instruction, at: Point) -> Value:
        """Like `read`, but never a load of the instruction itself."""
        op = instruction.op
        if isinstance(op, Pointwise):
            operands = [self.read(x, at) for x in instruction.operands]
            lanes = max(x.lanes for x in operands)
            return op.compute(instruction, *[x.splat(lanes) for x in operands])
        if isinstance(op, Indexed):
            return op.element(instruction, at, self)
        if op is not constant:
            raise UnimplementedError(
                f"{instruction.label}: {op.name} cannot be used in a reducer or a comparator, "
                "which may only compute elementwise"
            )
        array, shape = instruction["literal"].array, instruction.shape
        if shape.size == 1:
            return self.f.constant(shape.type, array.item())
        table = self.f.address_of(self.f.module.table(array))
        return Pointer(table, shape.type, invariant=True)[linearise(at, shape.dims)]

    def within(self, at: Point, dims: Sequence[int]) -> tuple[Value, Point]:
        f, nearest = self.f, list(at)
        if any(index.high < 0 or index.low >= size for index, size in zip(at, dims)):
            return f.constant(PRED, False), [Index() for _ in at]
        inside = f.constant(PRED, True)
        for axis, (index, size) in enumerate(zip(at, dims)):
            if index.low < 0 or index.high >= size:
                value = f.value(index)
                inside &= value.bitcast(U64) < size
                nearest[axis] = Index.of(value.max(0).min(size - 1), 0, size - 1)
        return inside, nearest

    def apply(self, computation: Computation, *arguments: Value) -> list[Value]:
        inner = ElementEmitter(self.f, lambda _: None)
        inner.fixed.update(zip(computation.parameters, arguments, strict=True))
        for instruction in computation.instructions:  # in order, so that nothing recurses deeply
            if instruction.shape.is_array and not instruction.shape.rank:
                inner.read(instruction, ())
        root, lanes = computation.root, max((x.lanes for x in arguments), default=1)
        results = root.operands if root.op is tuple_ else [root]
        return [inner.read(x, ()).splat(lanes) for x in results]
