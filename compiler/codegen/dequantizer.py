"""Emits the elements of a `widened` array, in the fewest vector instructions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from compiler.codegen.bit_fields import BitField, chosen_field, loaded_field
from compiler.codegen.elements import ElementEmitter, Storage
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import BF16, F8E5M2, F16, F32, PRED, S32, U8, U16, U32, ElementType
from compiler.lir import float16
from compiler.lir.function import Function
from compiler.lir.index import Index, Point
from compiler.lir.value import Value
from compiler.ops import elementwise as ops
from compiler.ops.movement import concatenate
from compiler.ops.structure import constant, uniform_value, view_base
from compiler.ops.traits import Pointwise

# These give the same low bits when their operands are extended.
_EXTENSIBLE = ops.and_, ops.or_, ops.xor, ops.add, ops.subtract, ops.shift_left, ops.select


class Dequantizer(ElementEmitter):
    """Emits the `value` of a `widened` array at an index, and records its `loads`.

    On the way to floats, bytes are extended to s32 as they are loaded: x86 cannot shift bytes, and
    extends them slowly from registers.
    """

    def __init__(
        self,
        f: Function,
        array: Instruction,
        stored_at: Callable[[Instruction], Storage],
        at: Point,
        rounds: bool = True,  # False leaves the last rounding of `is_rounded_last` to the caller
    ) -> None:
        computation = array["to_apply"]
        super().__init__(f, dict(zip(computation.parameters, map(stored_at, array.operands))).get)
        self.loads: list[tuple[int, Storage, Index]] = []  # each with the bytes of its array
        self._lanes, self._extends = max(index.lanes for index in at), array.shape.type.is_float
        self._unrounded = None if rounds else view_base(computation.root)
        self._fields: dict[Value, BitField] = {}
        self.value = self.read(computation.root, at)

    def _is_extended(self, x: Instruction) -> bool:
        return self._extends and x.shape.type.is_integer and x.shape.type.bytes == 1

    def load(self, instruction: Instruction, storage: Storage, offset: Index) -> Value:
        self.loads.append((instruction.shape.nbytes, storage, offset))
        value, type = self._load(instruction, storage, offset), instruction.shape.type
        if self._extends and type.is_integer and type.bytes in (1, 4):
            unsigned = storage.pointer.cast(U8 if type.bytes == 1 else U32)
            self._fields[value] = loaded_field(Storage(unsigned, storage.origin)[offset], type)
        return value

    def _load(self, instruction: Instruction, storage: Storage, offset: Index) -> Value:
        as_bytes = Storage(storage.pointer.cast(U8), storage.origin)
        if instruction.shape.type is F8E5M2:  # half of an f16, if a NaN may become quiet
            return float16.widen(as_bytes[offset].cast(U16) << 8, F16)
        if not self._is_extended(instruction):
            return storage[offset]
        if (type := instruction.shape.type).bits == 8:
            return storage[offset].cast(S32)
        return (as_bytes[offset].cast(S32) & (1 << type.bits) - 1 ^ -type.lowest) + type.lowest

    def compute(self, instruction: Instruction, at: Point) -> Value:
        if isinstance(instruction.op, Pointwise):
            return self._compute_pointwise(instruction, at)
        place = tuple(index.constant for index in at)
        if instruction.op is constant and None not in place:  # such as the shift of one nibble
            element = instruction["literal"].array[place].item()
            value = self.f.constant(instruction.shape.type, element)
        else:
            value = super().compute(instruction, at)
        value = self._extended(instruction, value)
        if instruction.op is concatenate and value not in self._fields:
            self._follow_choice(instruction, at, value)
        return value

    def _follow_choice(self, joined: Instruction, at: Point, value: Value) -> None:
        """Notes the field of a concatenation, as of all the low nibbles and all the high ones."""
        [axis] = joined["dimensions"]
        part, within = divmod(at[axis], joined.operands[0].shape.dims[axis])
        parts = (self.read(x, [*at[:axis], within, *at[axis + 1 :]]) for x in joined.operands)
        fields = [self._fields[x] for x in parts if x in self._fields]
        if len(fields) == len(joined.operands) and (field := chosen_field(fields, part)):
            self._fields[value] = field

    def _extended(self, x: Instruction, value: Value) -> Value:
        return value.cast(S32) if self._is_extended(x) else value

    def _compute_pointwise(self, x: Instruction, at: Point) -> Value:
        read, type = [self.read(y, at) for y in x.operands], x.shape.type
        known = self._fields.get(read[0])
        field = known and known.after(x, read[-1].constant)
        if field and type.is_float and field.gains_by_masking:
            value = field.as_float()
        else:
            value = self._apply(x, [y.splat(max(z.lanes for z in read)) for y in read])
        if field:
            value = replace(value)  # an op may return its operand, which keeps its own field
            self._fields[value] = field
        return value

    def _apply(self, x: Instruction, operands: Sequence[Value]) -> Value:
        if (extended := self._compute_extended(x, operands)) is not None:
            return extended
        if x is self._unrounded or _is_exact(x):
            x = replace(x, shape=x.shape.with_type(F32))
        assert isinstance(x.op, Pointwise)
        types = (y.shape.type.arithmetic for y in x.operands)
        return self._extended(x, x.op.compute(x, *map(Value.cast, operands, types)))

    def _compute_extended(self, x: Instruction, operands: Sequence[Value]) -> Value | None:
        """An op on extended bytes, if it need not take them back first."""
        if not self._is_extended(x.operands[-1]):
            return None
        type = x.shape.type
        if x.op is ops.convert and type in (F16, BF16, F32):
            return operands[0].cast(F32)
        if not self._is_extended(x):
            return None
        if x.op is ops.convert or x.op is ops.bitcast_convert:
            return _wrap(operands[0], type)
        shift_right = ops.shift_right_arithmetic if type.is_signed else ops.shift_right_logical
        if x.op not in (*_EXTENSIBLE, shift_right):
            return None
        assert isinstance(x.op, Pointwise)
        return _wrap(x.op.compute(x, *operands), type)

    def within(self, at: Point, dims: Sequence[int]) -> tuple[Value, Point]:
        """The parts of a concatenation are equally long here, so all are read at one index."""
        [index], [size] = at, dims
        part, nearest = divmod(index, size)
        if part.constant is not None:
            return self.f.constant(PRED, part.constant == 0), [nearest]
        # LLVM would branch on a scalar.
        return self.f.value(part).cast(S32).splat(self._lanes).eq(0), [nearest]


def is_rounded_last(array: Instruction) -> bool:
    """Whether the last step of a `widened` array is arithmetic, which rounds its result."""
    return view_base(array["to_apply"].root).op in (ops.add, ops.subtract, ops.multiply, ops.divide)


def _is_exact(x: Instruction) -> bool:
    """Whether it takes a constant zero point from bytes, in a half float that holds the result."""
    if x.op not in (ops.add, ops.subtract) or x.shape.type not in (F16, BF16):
        return False
    whole, point = view_base(x.operands[0]), uniform_value(x.operands[1])
    if whole.op is not ops.convert or point is None or not float(point).is_integer():
        return False
    type, shift = whole.operands[0].shape.type, int(point) * (1 if x.op is ops.add else -1)
    return (
        type.is_integer
        and type.lowest + shift >= -256
        and type.highest + shift <= 256
        and type.bytes == 1
    )


def _wrap(x: Value, type: ElementType) -> Value:
    """An s32 with its low bits extended as those of a narrower type."""
    return x << 32 - type.bits >> 32 - type.bits if type.is_signed else x & type.highest
