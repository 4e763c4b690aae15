"""The ops that move elements without changing them, and iota."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from compiler.hlo.attributes import Attribute, Form, Padding, Range, WindowDimension
from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import MAX_ELEMENTS, Shape
from compiler.hlo.types import Array
from compiler.hlo.values import HostValue
from compiler.ops.checks import check_axes, listed, only_axis
from compiler.ops.lowering import Indexed, Routine
from compiler.ops.structure import full_like, scalar
from compiler.ops.window import dilated, taps

if TYPE_CHECKING:
    from compiler.evaluator import Evaluation


class Reshape(Indexed):
    """The same elements, in row-major order, under other dimensions."""

    name = "reshape"
    attributes = {"shape": Attribute(Form.RESULT_SHAPE)}
    arity = 1

    def infer(self, operand: Shape, *, shape: Shape) -> Shape:
        if not shape.is_array or shape.size != operand.size:
            raise self.error(f"{operand} has {operand.size} elements, but {shape} has {shape.size}")
        return operand.with_dims(shape.dims)

    def evaluate(self, run: Evaluation, instruction: Instruction, operand: Array) -> HostValue:
        return operand.reshape(instruction.shape.dims)

    def gradient(
        self, instruction: Instruction, cotangent: Instruction, wanted: Sequence[bool]
    ) -> Sequence[Instruction | None]:
        return [reshaped(cotangent, instruction.operands[0].shape.dims)]


class Transpose(Indexed):
    """The result's dimension i is the operand's `dimensions[i]`."""

    name = "transpose"
    attributes = {"dimensions": Attribute(Form.INTS, ())}
    arity = 1
    is_view = True

    def infer(self, operand: Shape, *, dimensions: tuple[int, ...]) -> Shape:
        if sorted(dimensions) != list(range(operand.rank)):
            raise self.error(f"{dimensions} is not a permutation of the dimensions of {operand}")
        return operand.with_dims(operand.dims[d] for d in dimensions)

    def evaluate(self, run: Evaluation, instruction: Instruction, operand: Array) -> HostValue:
        return operand.transpose(instruction["dimensions"])

    def gradient(
        self, instruction: Instruction, cotangent: Instruction, wanted: Sequence[bool]
    ) -> Sequence[Instruction | None]:
        return [transposed(cotangent, inverse_permutation(instruction["dimensions"]))]


class Slice(Indexed):
    """A strided box of the operand."""

    name = "slice"
    attributes = {"slice": Attribute(Form.RANGES, ())}
    arity = 1
    is_view = True

    def infer(self, operand: Shape, *, slice: tuple[Range, ...]) -> Shape:
        if len(slice) != operand.rank:
            raise self.error(f"{operand} needs {operand.rank} range(s), got {len(slice)}")
        for axis, (start, limit, stride) in enumerate(slice):
            if not (0 <= start <= limit <= operand.dims[axis] and 0 < stride <= MAX_ELEMENTS):
                raise self.error(
                    f"[{start}:{limit}:{stride}] does not fit dimension {axis} of {operand}; "
                    f"expected 0 <= start <= limit <= {operand.dims[axis]} and a positive stride"
                )
        return operand.with_dims(len(range(*bounds)) for bounds in slice)

    def evaluate(self, run: Evaluation, instruction: Instruction, operand: Array) -> HostValue:
        return operand[tuple(slice(*bounds) for bounds in instruction["slice"])]

    def gradient(
        self, instruction: Instruction, cotangent: Instruction, wanted: Sequence[bool]
    ) -> Sequence[Instruction | None]:
        sizes = zip(instruction.operands[0].shape.dims, cotangent.shape.dims)
        paddings = [
            Padding(start, whole - start - dilated(taken, stride), stride - 1)
            for (start, _, stride), (whole, taken) in zip(instruction["slice"], sizes)
        ]
        return [padded(cotangent, 0, paddings)]


class Reverse(Indexed):
    """Turns the given dimensions back to front."""

    name = "reverse"
    attributes = {"dimensions": Attribute(Form.INTS, ())}
    arity = 1
    is_view = True

    def infer(self, operand: Shape, *, dimensions: tuple[int, ...]) -> Shape:
        check_axes(self, "dimensions", dimensions, operand)
        return operand

    def evaluate(self, run: Evaluation, instruction: Instruction, operand: Array) -> HostValue:
        return np.flip(operand, instruction["dimensions"])

    def gradient(
        self, instruction: Instruction, cotangent: Instruction, wanted: Sequence[bool]
    ) -> Sequence[Instruction | None]:
        return [reversed_along(cotangent, instruction["dimensions"])]


class Pad(Indexed):
    """Puts a scalar between the elements, then around them. Negative edges crop."""

    name = "pad"
    attributes = {"padding": Attribute(Form.PADDING, ())}
    arity = 2

    def infer(self, operand: Shape, value: Shape, *, padding: tuple[Padding, ...]) -> Shape:
        if value != operand.with_dims(()):
            raise self.error(f"the padding value must be {operand.with_dims(())}, got {value}")
        if len(padding) != operand.rank:
            raise self.error(f"{operand} needs {operand.rank} padding(s), got {len(padding)}")
        dims = []
        for axis, (low, high, interior) in enumerate(padding):
            spread = dilated(operand.dims[axis], interior + 1)
            too_large = max(abs(low), abs(high), interior, spread) > MAX_ELEMENTS
            if interior < 0 or low + spread + high < 0 or too_large:
                raise self.error(
                    f"{low}_{high}_{interior} does not fit dimension {axis} of {operand}; neither "
                    "the interior padding nor the padded size may be negative or pass 2**48"
                )
            dims.append(low + spread + high)
        return operand.with_dims(dims)

    def evaluate(
        self, run: Evaluation, instruction: Instruction, operand: Array, value: Array
    ) -> HostValue:
        window = [WindowDimension(1, 1, lo, hi, gap + 1) for lo, hi, gap in instruction["padding"]]
        result = np.full(instruction.shape.dims, value)
        for tap in taps(operand.shape, window):
            result[tap.outputs] = operand[tap.inputs]
        return result

    def gradient(
        self, instruction: Instruction, cotangent: Instruction, wanted: Sequence[bool]
    ) -> Sequence[Instruction | None]:
        from compiler.ops.reduction import summed  # that family is built on this one

        padding = instruction["padding"]
        kept = padded(cotangent, 0, [(-low, -high) for low, high, _ in padding])
        for axis, (_, _, interior) in enumerate(padding):
            kept = sliced(kept, axis, 0, kept.shape.dims[axis], interior + 1)
        if not wanted[1]:
            return [kept, None]
        is_padding = padded(full_like(kept, 0), 1, padding)
        return [kept, summed(cotangent * is_padding, range(len(padding)))]


class Concatenate(Indexed):
    """Joins the operands along one dimension."""

    name = "concatenate"
    attributes = {"dimensions": Attribute(Form.INTS)}

    def infer(self, *operands: Shape, dimensions: tuple[int, ...]) -> Shape:
        if not operands:
            raise self.error("needs at least one operand")
        axis = only_axis(self, dimensions, operands[0])
        if len({(x.type, x.rank, resized(x.dims, axis, 0)) for x in operands}) != 1:
            raise self.error(
                f"the operands may differ only in dimension {axis}, got {listed(operands)}"
            )
        total = sum(x.dims[axis] for x in operands)
        return operands[0].with_dims(resized(operands[0].dims, axis, total))

    def evaluate(self, run: Evaluation, instruction: Instruction, *operands: Array) -> HostValue:
        return np.concatenate(operands, instruction["dimensions"][0])

    def gradient(
        self, instruction: Instruction, cotangent: Instruction, wanted: Sequence[bool]
    ) -> Sequence[Instruction | None]:
        [axis] = instruction["dimensions"]
        edges = itertools.accumulate((x.shape.dims[axis] for x in instruction.operands), initial=0)
        return [sliced(cotangent, axis, start, limit) for start, limit in itertools.pairwise(edges)]


class Iota(Indexed):
    """Each element is its own index along `iota_dimension`."""

    name = "iota"
    attributes = {"iota_dimension": Attribute(Form.INT), "shape": Attribute(Form.RESULT_SHAPE)}
    arity = 0

    def infer(self, *, iota_dimension: int, shape: Shape) -> Shape:
        only_axis(self, (iota_dimension,), shape)
        return shape.without_layout()

    def evaluate(self, run: Evaluation, instruction: Instruction) -> HostValue:
        shape, axis = instruction.shape, instruction["iota_dimension"]
        line = np.arange(shape.dims[axis]).astype(shape.dtype)
        spread = resized((1,) * shape.rank, axis, len(line))
        return np.broadcast_to(line.reshape(spread), shape.dims)


class DynamicSlice(Indexed):
    """A box whose starts are scalar operands, each clamped so that the box fits."""

    name = "dynamic-slice"
    attributes = {"dynamic_slice_sizes": Attribute(Form.INTS, ())}

    def infer(self, *operands: Shape, dynamic_slice_sizes: tuple[int, ...]) -> Shape:
        if not operands:
            raise self.error("needs an operand to slice")
        _check_box(self, operands[0], dynamic_slice_sizes, operands[1:])
        return operands[0].with_dims(dynamic_slice_sizes)

    def evaluate(
        self, run: Evaluation, instruction: Instruction, operand: Array, *starts: Array
    ) -> HostValue:
        return operand[_clamped_box(operand.shape, instruction.shape.dims, starts)]

    def gradient(
        self, instruction: Instruction, cotangent: Instruction, wanted: Sequence[bool]
    ) -> Sequence[Instruction | None]:
        operand, *starts = instruction.operands
        placed = dynamic_update_slice(full_like(operand, 0), cotangent, *starts)
        return [placed, *[None] * len(starts)]


class DynamicUpdateSlice(Routine):
    """The operand with one box replaced. Each start is clamped so that the update fits."""

    name = "dynamic-update-slice"

    def infer(self, *operands: Shape) -> Shape:
        if len(operands) < 2 or operands[0].type is not operands[1].type:
            raise self.error(f"needs an array and an update of its type, got {listed(operands)}")
        _check_box(self, operands[0], operands[1].dims, operands[2:])
        return operands[0]

    def evaluate(
        self, run: Evaluation, instruction: Instruction, old: Array, update: Array, *starts: Array
    ) -> HostValue:
        result = old.copy()
        result[_clamped_box(old.shape, update.shape, starts)] = update
        return result

    def gradient(
        self, instruction: Instruction, cotangent: Instruction, wanted: Sequence[bool]
    ) -> Sequence[Instruction | None]:
        _, update, *starts = instruction.operands
        outside = dynamic_update_slice(cotangent, full_like(update, 0), *starts)
        inside = dynamic_slice(cotangent, *starts, dynamic_slice_sizes=update.shape.dims)
        return [outside, inside, *[None] * len(starts)]


def _check_box(
    op: Indexed | Routine, operand: Shape, sizes: Sequence[int], starts: Sequence[Shape]
) -> None:
    if len(sizes) != operand.rank or not all(0 <= n <= d for n, d in zip(sizes, operand.dims)):
        raise op.error(f"a box of {tuple(sizes)} does not fit in {operand}")
    if len(starts) != operand.rank or any(s.rank or not s.type.is_integer for s in starts):
        raise op.error(
            f"{operand} needs {operand.rank} integer scalar(s) as starts, got {listed(starts)}"
        )


def _clamped_box(
    dims: Sequence[int], sizes: Sequence[int], starts: Sequence[Array]
) -> tuple[slice, ...]:
    firsts = [min(max(int(start), 0), d - n) for start, d, n in zip(starts, dims, sizes)]
    return tuple(slice(first, first + n) for first, n in zip(firsts, sizes))


reshape = Reshape()
transpose = Transpose()
slice_ = Slice()
reverse = Reverse()
pad = Pad()
concatenate = Concatenate()
iota = Iota()
dynamic_slice = DynamicSlice()
dynamic_update_slice = DynamicUpdateSlice()


def resized(dims: Sequence[int], axis: int, *sizes: int) -> tuple[int, ...]:
    """`dims` with one dimension replaced by any number of others."""
    return (*dims[:axis], *sizes, *dims[axis + 1 :])


def inverse_permutation(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(permutation)), key=permutation.__getitem__))


def reshaped(x: Instruction, dims: Iterable[int]) -> Instruction:
    shape = x.shape.with_dims(dims)
    return x if shape == x.shape else reshape(x, shape=shape)


def transposed(x: Instruction, permutation: Iterable[int]) -> Instruction:
    order = tuple(permutation)
    return x if order == tuple(range(x.shape.rank)) else transpose(x, dimensions=order)


def moved(x: Instruction, axis: int, destination: int) -> Instruction:
    """`x` with one dimension in another place, and the others in their order."""
    order = [d for d in range(x.shape.rank) if d != axis]
    order.insert(destination, axis)
    return transposed(x, order)


def sliced(x: Instruction, axis: int, start: int, limit: int, stride: int = 1) -> Instruction:
    ranges = [Range(0, n) for n in x.shape.dims]
    if ranges[axis] == (start, limit, stride):
        return x
    ranges[axis] = Range(start, limit, stride)
    return slice_(x, slice=tuple(ranges))


def reversed_along(x: Instruction, axes: Iterable[int]) -> Instruction:
    dimensions = tuple(axes)
    return reverse(x, dimensions=dimensions) if dimensions else x


def padded(
    x: Instruction, value: Instruction | complex, paddings: Iterable[Sequence[int]]
) -> Instruction:
    """`x` padded by (low, high) or (low, high, interior) in each dimension."""
    padding = tuple(Padding(*amounts) for amounts in paddings)
    if padding == (Padding(0, 0),) * x.shape.rank:
        return x
    filler = value if isinstance(value, Instruction) else scalar(x.shape.type, value)
    return pad(x, filler, padding=padding)


def concatenated(xs: Sequence[Instruction], axis: int) -> Instruction:
    return xs[0] if len(xs) == 1 else concatenate(*xs, dimensions=(axis,))


def iota_along(shape: Shape, axis: int) -> Instruction:
    return iota(iota_dimension=axis, shape=shape)
