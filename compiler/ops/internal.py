"""The ops that passes introduce for the code generators, and analyses of chains of views."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from compiler.hlo.attributes import SHAPE, Attribute, AttrType
from compiler.hlo.fingerprint import attribute_values
from compiler.hlo.instruction import Batch, Evaluation, Instruction, Instructions, Op
from compiler.hlo.shape import Shape
from compiler.hlo.types import F32, S32, Array, ElementType
from compiler.hlo.values import HostValue
from compiler.lir import value
from compiler.lir.index import Index, Point, linearise
from compiler.lir.value import Value
from compiler.ops.reduction import reduce
from compiler.ops.structure import reshape
from compiler.ops.traits import Access, ElementReader, Indexed, Movement, Pointwise

# The most reshapes between an index and memory. Each multiplies the divisions in the index.
MAX_RESHAPES = 3

_MAX_SYMBOLIC_OFFSETS = 1024
_SYMBOLIC_OFFSETS: dict[Hashable, Index] = {}


class Stored(Pointwise):
    """Its operand, materialised in row-major memory rather than recomputed by its readers."""

    name = "stored"
    internal = True
    weight = 0

    def infer(self, operand: Shape) -> Shape:
        return operand

    def evaluate(self, run: Evaluation, instruction: Instruction, operand: Array) -> HostValue:
        return operand

    def compute(self, instruction: Instruction, *operands: Value) -> Value:
        return operands[0]


class Opaque(Movement):
    """Its operand, as another value, so that nothing computed from the two is merged."""

    name = "opaque"
    internal = True

    def infer(self, operand: Shape) -> Shape:
        return operand

    def evaluate(self, run: Evaluation, instruction: Instruction, operand: Array) -> HostValue:
        return operand

    def source(self, instruction: Instruction, at: Point) -> Point:
        return at

    def access(self, instruction: Instruction, operand: int) -> Access:
        return Access(rows=instruction.shape.size)


class Product(Pointwise):
    """A term of a dot. Unlike a multiply, it may be fused with the addition that sums it."""

    name = "product"
    internal = True

    def infer(self, left: Shape, right: Shape) -> Shape:
        return left

    def evaluate(self, run: Evaluation, instruction: Instruction, *factors: Array) -> HostValue:
        return np.multiply(*factors)

    def compute(self, instruction: Instruction, *factors: Value) -> Value:
        return factors[0] * factors[1]


class MultiplyAdd(Pointwise):
    """One step of a dot's sum: a `product`, and the total that it is added to."""

    name = "multiply-add"
    internal = True

    def infer(self, left: Shape, right: Shape, total: Shape) -> Shape:
        return total

    def evaluate(self, run: Evaluation, instruction: Instruction, *operands: Array) -> HostValue:
        return np.add(np.multiply(*operands[:2]), operands[2])

    def compute(self, instruction: Instruction, *operands: Value) -> Value:
        return operands[0].mul_add(*operands[1:])


class Pack(Indexed):
    """A vector of its scalar operands. Unlike a concatenation, it cuts no reader's loop."""

    name = "pack"
    internal = True
    weight = 4

    def infer(self, *operands: Shape) -> Shape:
        return operands[0].with_dims([len(operands)])

    def evaluate(self, run: Evaluation, instruction: Instruction, *operands: Array) -> HostValue:
        return np.stack(operands)

    def element(self, instruction: Instruction, at: Point, elements: ElementReader) -> Value:
        [index], scalars = at, [elements.read(x, ()) for x in instruction.operands]
        if index == Index.lane(len(scalars)):
            return value.pack(scalars)
        chosen, number = scalars[0], elements.f.value(index)
        for n, scalar in enumerate(scalars[1:], 1):
            chosen = number.eq(n).select(scalar, chosen)
        return chosen


class ShortReduce(Indexed):
    """A reduce of so few elements that it is unrolled wherever its result is read."""

    name = "short-reduce"
    attributes = reduce.attributes
    internal = True

    def infer(self, *operands: Shape, **attributes: Any) -> Shape:
        return reduce.infer(*operands, **attributes)

    def evaluate(self, run: Evaluation, instruction: Instruction, *operands: Array) -> HostValue:
        return reduce.evaluate(run, instruction, *operands)

    def access(self, instruction: Instruction, operand: int) -> Access:
        x = instruction.operands[0].shape
        if operand:
            return Access(repeats=True)
        return Access(kept_rows(instruction), reads=x.size // instruction.shape.size)

    def element(self, instruction: Instruction, at: Point, elements: ElementReader) -> Value:
        (x, initial), kept = instruction.operands, iter(at)
        choices = [
            map(Index, range(size)) if axis in instruction["dimensions"] else [next(kept)]
            for axis, size in enumerate(x.shape.dims)
        ]
        totals = [elements.read(initial, ())]
        for place in itertools.product(*choices):
            totals = accumulate(elements, instruction, totals, place)
        return totals[0]

    def batch(self, instruction: Instruction, operands: Instructions, batch: Batch) -> Instruction:
        return reduce.batch(instruction, operands, batch)


class Matmul(Op):
    """A batched product of [batch, m, k] and [batch, k, n], in one real type. See `codegen`.

    With `right_type`, the factors have the narrow types of one of `lir.dot_products`, and the
    result is s32 or f32. The right one may then be in `words` already. `run` is the number of
    terms that are summed apart, or 0 to leave that to the tiling. With `lower`, the elements above
    the diagonal may be left unset.
    """

    name = "matmul"
    attributes = {
        "right_type": Attribute(AttrType.RESULT_TYPE, None),
        "run": Attribute(AttrType.INT, 0),
        "lower": Attribute(AttrType.BOOL, False),
    }
    internal = True

    def infer(self, lhs: Shape, rhs: Shape, *, right_type: ElementType | None, **_: int) -> Shape:
        type = lhs.type if right_type is None else F32 if right_type.is_float else S32
        return Shape(type, (*lhs.dims[:2], rhs.dims[2]))

    def evaluate(self, run: Evaluation, instruction: Instruction, a: Array, b: Array) -> HostValue:
        if (right_type := instruction["right_type"]) is not None:
            b = np.ascontiguousarray(b.swapaxes(1, 2)).view(right_type.dtype).swapaxes(1, 2)
        return np.asarray(a.astype(instruction.shape.dtype) @ b.astype(instruction.shape.dtype))


class Unset(Op):
    """Uninitialised memory, for an array whose every element is written before it is read."""

    name = "unset"
    attributes = SHAPE
    internal = True

    def infer(self, *, shape: Shape) -> Shape:
        return shape

    def evaluate(self, run: Evaluation, instruction: Instruction) -> HostValue:
        return np.zeros(instruction.shape.dims, instruction.shape.dtype)


unset = Unset()
stored = Stored()
opaque = Opaque()
product = Product()
multiply_add = MultiplyAdd()
pack = Pack()
short_reduce = ShortReduce()
matmul = Matmul()


def kept_rows(reduction: Instruction) -> int:
    """Counts the elements of the leading dimensions that a reduction keeps."""
    dims = reduction.operands[0].shape.dims
    first = min((d for d in reduction["dimensions"] if dims[d] > 1), default=len(dims))
    return math.prod(dims[:first])


def accumulate(
    elements: ElementReader, reduction: Instruction, totals: list[Value], at: Point
) -> list[Value]:
    """Emits one step of a reduction: the totals after its operands' elements at `at`."""
    arrays = reduction.operands[: len(totals)]
    if arrays[0].op is product:
        left, right = (elements.read(factor, at) for factor in arrays[0].operands)
        return [left.mul_add(right, totals[0])]
    return elements.apply(reduction["to_apply"], *totals, *(elements.read(x, at) for x in arrays))


def offset_through_views(views: list[Instruction], at: Point) -> Index:
    """Maps an index through a chain of movements, outermost first, to an offset in memory."""
    for view in views[:-1]:
        assert isinstance(view.op, Movement)
        at = view.op.source(view, at)
    return linearise(at, views[-1].shape.dims)


def symbolic_offset(views: list[Instruction], at: Point) -> Index:
    """`offset_through_views` at lanes and symbols, which like layers ask for many times over."""
    steps = ((view.op, attribute_values(view), view.shape.dims) for view in views[:-1])
    if (offset := _SYMBOLIC_OFFSETS.get(key := (*at, *steps, views[-1].shape.dims))) is None:
        if len(_SYMBOLIC_OFFSETS) >= _MAX_SYMBOLIC_OFFSETS:
            _SYMBOLIC_OFFSETS.clear()
        offset = _SYMBOLIC_OFFSETS[key] = offset_through_views(views, at)
    return offset


def regroups_axes(x: Instruction) -> bool:
    """Whether it is a reshape that does more than add or drop axes of length 1."""
    if x.op is not reshape:
        return False
    before, after = ([n for n in y.shape.dims if n != 1] for y in (x.operands[0], x))
    return before != after


def view_chain(x: Instruction) -> list[Instruction]:
    """Returns `x` and the movements beneath it, as far as the combined index stays simple."""
    chain, reshapes = [x], 0
    while isinstance(chain[-1].op, Movement):
        reshapes += regroups_axes(chain[-1])
        if reshapes > MAX_RESHAPES:
            break
        chain.append(chain[-1].operands[0])
    return chain


def separable_chain(x: Instruction) -> list[Instruction]:
    """Returns the movements through which a matmul can read in place. The last is in memory.

    That needs an offset which is a sum of one term for each dimension.
    """
    chain = view_chain(x)
    at = [Index.symbol(axis, size) for axis, size in enumerate(x.shape.dims)]
    inner = (atom.inner for atom in symbolic_offset(chain, at).terms if atom.inner is not None)
    if all(len(index.symbols()) == 1 for index in inner):
        return chain
    return chain[: 1 + next(n for n, view in enumerate(chain) if view.op is not reshape)]
