"""Convolution of any rank and layout, with groups, strides, padding and both dilations."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from compiler.hlo.attributes import Attribute, ConvolutionDimensions, Form, WindowDimension
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.op import Cost, Op
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array, ElementType
from compiler.hlo.values import HostValue
from compiler.ops.dot import dot, product_type, reference_dtype
from compiler.ops.elementwise import converted
from compiler.ops.movement import (
    concatenated,
    inverse_permutation,
    moved,
    padded,
    reshaped,
    resized,
    reversed_along,
    sliced,
    transposed,
)
from compiler.ops.sliding import windows_over
from compiler.ops.structure import full, full_like, scalar
from compiler.ops.window import dilated, real_tap_count, taps, transposed_window, windowed_dims

if TYPE_CHECKING:
    from compiler.evaluator import Evaluation

Order = tuple[int, ...]

_MAX_PHASES = 4


def orders(labels: ConvolutionDimensions) -> tuple[Order, Order, Order]:
    """Input and output axes as (batch, feature, *spatial), the kernel's as (in, out, ...)."""
    return (
        (labels.input_batch, labels.input_feature, *labels.input_spatial),
        (labels.kernel_input_feature, labels.kernel_output_feature, *labels.kernel_spatial),
        (labels.output_batch, labels.output_feature, *labels.output_spatial),
    )


def labelled(input: Order, kernel: Order, output: Order) -> ConvolutionDimensions:
    """The inverse of `orders`."""
    parts = ((order[0], order[1], order[2:]) for order in (input, kernel, output))
    return ConvolutionDimensions._make(field for part in parts for field in part)


class Convolution(Op):
    """Slides a kernel over the input, without flipping it, and sums the products.

    Group g of the output features sees only group g of the input's features, or of its batch.
    """

    name = "convolution"
    attributes = {
        "window": Attribute(Form.WINDOW, ()),
        "dim_labels": Attribute(Form.DIM_LABELS),
        "feature_group_count": Attribute(Form.INT, 1),
        "batch_group_count": Attribute(Form.INT, 1),
        "type": Attribute(Form.RESULT_TYPE, None),
    }
    arity = 2

    def infer(
        self,
        lhs: Shape,
        rhs: Shape,
        *,
        window: tuple[WindowDimension, ...],
        dim_labels: ConvolutionDimensions,
        feature_group_count: int,
        batch_group_count: int,
        type: ElementType | None,
    ) -> Shape:
        input, kernel, output = orders(dim_labels)
        everything = list(range(lhs.rank))
        if rhs.rank != lhs.rank or any(sorted(o) != everything for o in (input, kernel, output)):
            raise self.error(
                f"the labels must name each dimension of {lhs}, of {rhs} and of the result once, "
                f"got {input}, {kernel} and {output}"
            )
        batch, features, *spatial = (lhs.dims[d] for d in input)
        depth, outputs, *extent = (rhs.dims[d] for d in kernel)
        self._check_groups(batch, outputs, feature_group_count, batch_group_count)
        if features != depth * feature_group_count:
            raise self.error(
                f"the kernel {rhs} takes {feature_group_count} group(s) of {depth} features, "
                f"but the input {lhs} has {features}"
            )
        if extent != (sizes := [w.size for w in window]):
            raise self.error(f"the window {sizes} must have the spatial sizes of the kernel {rhs}")
        dims = batch // batch_group_count, outputs, *windowed_dims(self, spatial, window)
        result = product_type(self, lhs, rhs, type)
        return Shape(result, [dims[n] for n in inverse_permutation(output)])

    def _check_groups(self, batch: int, outputs: int, by_feature: int, by_batch: int) -> None:
        if min(by_feature, by_batch) != 1:
            raise self.error(
                "the feature and batch group counts must be positive, and one of them 1, "
                f"got {by_feature} and {by_batch}"
            )
        if batch % by_batch:
            raise self.error(f"a batch of {batch} does not divide into {by_batch} groups")
        if outputs % (groups := by_feature * by_batch):
            raise self.error(f"{outputs} output features do not divide into {groups} groups")

    def evaluate(
        self, run: Evaluation, instruction: Instruction, lhs: Array, rhs: Array
    ) -> HostValue:
        shape, window = instruction.shape, instruction["window"]
        if not shape.size:
            return np.zeros(shape.dims, shape.dtype)
        input, kernel, output = orders(instruction["dim_labels"])
        dtype = reference_dtype(shape.type)
        images = _grouped(lhs.transpose(input).astype(dtype), instruction)
        weights = rhs.transpose(*kernel[2:], *kernel[:2]).astype(dtype)
        weights = np.flip(weights, tuple(axis for axis, w in enumerate(window) if w.reversed))
        *spatial, groups, batch, depth = images.shape
        places = [shape.dims[d] for d in output[2:]]
        total = np.zeros((*places, groups, batch, weights.shape[-1] // groups), dtype)
        for tap in taps(spatial, window):
            seen = np.zeros((*places, groups, batch, depth), dtype)
            seen[tap.outputs] = images[tap.inputs]
            total += seen @ weights[tap.offset].reshape(depth, groups, total.shape[-1]).swapaxes(
                0, 1
            )
        joined = np.moveaxis(total.swapaxes(-3, -2).reshape(*places, batch, -1), (-2, -1), (0, 1))
        return joined.transpose(inverse_permutation(output)).astype(shape.dtype)

    def cost(self, instruction: Instruction, cost_of: Callable[[Computation], Cost]) -> Cost:
        lhs, rhs = (x.shape.dims for x in instruction.operands)
        input, kernel, output = orders(instruction["dim_labels"])
        per_tap = instruction.shape.dims[output[0]] * rhs[kernel[0]] * rhs[kernel[1]]
        counts = (real_tap_count(lhs[d], w) for d, w in zip(input[2:], instruction["window"]))
        return Cost(2 * per_tap * math.prod(counts))

    def gradient(
        self, instruction: Instruction, cotangent: Instruction, wanted: Sequence[bool]
    ) -> Sequence[Instruction | None]:
        lhs, rhs = instruction.operands
        if not (cotangent.shape.size and lhs.shape.size):
            return [full_like(lhs, 0), full_like(rhs, 0)]
        images, weights = (converted(x, cotangent.shape.type) for x in (lhs, rhs))
        found = (
            _to_input(instruction, cotangent, weights),
            _to_kernel(instruction, cotangent, images),
        )
        pairs = zip(found, instruction.operands, wanted)
        return [converted(share, x.shape.type) if want else None for share, x, want in pairs]

    def expand(self, instruction: Instruction) -> Instruction | None:
        for number, w in enumerate(instruction["window"]):
            if _has_phases(w):
                return _padded_once(instruction) or _by_phases(instruction, number)
        return _as_dot(instruction)


def _has_phases(w: WindowDimension) -> bool:
    return 1 < w.base_dilation <= _MAX_PHASES and w.stride == w.window_dilation == 1


def _phases(instruction: Instruction, number: int) -> Iterator[tuple[int, WindowDimension]]:
    """Along an axis dilated by d, every d-th output sees every d-th tap of the kernel.

    Gives each phase's first tap, and its window over the input as it is.
    """
    input, _, output = (order[2 + number] for order in orders(instruction["dim_labels"]))
    w, length = instruction["window"][number], instruction.operands[0].shape.dims[input]
    period, count = w.base_dilation, -(-instruction.shape.dims[output] // w.base_dilation)
    for phase in range(period):
        first = (w.low - phase) % period
        size, low = len(range(first, w.size, period)), (w.low - phase - first) // period
        yield first, WindowDimension(size, 1, low, count + size - 1 - length - low)


def _padded_once(instruction: Instruction) -> Instruction | None:
    """Pads the input enough for all phases, so that each need only slice it."""
    (lhs, rhs), window = instruction.operands, list(instruction["window"])
    amounts = [(0, 0)] * lhs.shape.rank
    for number, (axis, w) in enumerate(zip(orders(instruction["dim_labels"])[0][2:], window)):
        if _has_phases(w) or w.base_dilation == 1:
            parts = [part for _, part in _phases(instruction, number)] if _has_phases(w) else [w]
            low, high = map(max, zip((0, 0), *((p.low, p.high) for p in parts if p.size)))
            amounts[axis], period = (low, high), w.base_dilation
            window[number] = w._replace(low=w.low - low * period, high=w.high - high * period)
    if not any(map(any, amounts)):
        return None
    return instruction.remade([padded(lhs, 0, amounts), rhs], window=tuple(window))


def _by_phases(instruction: Instruction, number: int) -> Instruction:
    """A convolution over a dilated axis as small ones, interleaved, that multiply no holes."""
    (lhs, rhs), window = instruction.operands, list(instruction["window"])
    _, taps_along, axis = (order[2 + number] for order in orders(instruction["dim_labels"]))
    w, dims = window[number], instruction.shape.dims
    rhs = reversed_along(rhs, [taps_along] if w.reversed else [])
    period, count = w.base_dilation, -(-dims[axis] // w.base_dilation)
    phases = []
    for first, part in _phases(instruction, number):
        window[number] = part
        if part.size:
            kernel = sliced(rhs, taps_along, first, w.size, period)
            outputs = instruction.remade([lhs, kernel], window=tuple(window))
        else:
            outputs = full(instruction.shape.with_dims(resized(dims, axis, count)), 0)
        phases.append(reshaped(outputs, resized(dims, axis, count, 1)))
    woven = reshaped(concatenated(phases, axis + 1), resized(dims, axis, count * period))
    return sliced(woven, axis, 0, dims[axis])


def _as_dot(instruction: Instruction) -> Instruction:
    """A dot of the input's windows, which are never copied, with the kernel.

    Each operand keeps its layout. Its dimensions are named, and one is split to expose the groups.
    """
    (lhs, rhs), window = instruction.operands, instruction["window"]
    input, kernel, output = orders(instruction["dim_labels"])
    groups = instruction["feature_group_count"] * instruction["batch_group_count"]
    places, offsets = ([f"{stem}{n}" for n in range(len(window))] for stem in ("place", "offset"))

    along = dict(zip(input[2:], window))
    everywhere = [along.get(d, WindowDimension(1)) for d in range(lhs.shape.rank)]
    seen = windows_over(lhs, scalar(lhs.shape.type, 0), everywhere)
    grouped = input[instruction["batch_group_count"] == 1]
    names = _named(input, [("batch", "unit"), ("in", "unit"), *zip(places, offsets)])
    left, left_names = _with_groups(seen, names, 2 * grouped, groups)

    flipped = reversed_along(rhs, [d for d, w in zip(kernel[2:], window) if w.reversed])
    names = _named(kernel, [(name,) for name in ("in", "out", *offsets)])
    right, right_names = _with_groups(flipped, names, kernel[1], groups)

    summed = [name for name in left_names if name == "in" or name in offsets]
    product = dot(
        left,
        right,
        lhs_batch_dims=(left_names.index("group"),),
        rhs_batch_dims=(right_names.index("group"),),
        lhs_contracting_dims=tuple(map(left_names.index, summed)),
        rhs_contracting_dims=tuple(map(right_names.index, summed)),
        type=instruction.shape.type,
    )
    got = ["group", *(name for name in left_names if name == "batch" or name in places), "out"]
    wanted = _named(output, [("batch",), ("group", "out"), *zip(places)])
    return reshaped(transposed(product, map(got.index, wanted)), instruction.shape.dims)


def _named(order: Order, names: Sequence[tuple[str, ...]]) -> list[str]:
    """Names given by part, in the order of an array's dimensions."""
    return [name for part in inverse_permutation(order) for name in names[part]]


def _with_groups(
    x: Instruction, names: list[str], axis: int, groups: int
) -> tuple[Instruction, list[str]]:
    """Splits "group" off the major end of one dimension, and drops those named "unit"."""
    dims = resized(x.shape.dims, axis, groups, x.shape.dims[axis] // groups)
    sizes = dict(zip([*names[:axis], "group", *names[axis:]], dims))
    sizes.pop("unit", None)
    return reshaped(x, sizes.values()), list(sizes)


def _grouped(images: Array, instruction: Instruction) -> Array:
    """From (batch, feature, *spatial) to (*spatial, group, batch, feature)."""
    batch, features, *spatial = images.shape
    by_batch, by_feature = instruction["batch_group_count"], instruction["feature_group_count"]
    sizes = batch // by_batch, features // by_feature
    split = images.reshape(by_batch, sizes[0], by_feature, sizes[1], *spatial).swapaxes(1, 2)
    return np.moveaxis(
        split.reshape(by_batch * by_feature, *sizes, *spatial), (0, 1, 2), (-3, -2, -1)
    )


def _swapped(order: Order) -> Order:
    return order[1], order[0], *order[2:]


def _regrouped(x: Instruction, groups: int, source: int, destination: int) -> Instruction:
    """Moves a factor of `groups` from the major end of one dimension to that of another."""
    if groups == 1:
        return x
    dims = list(x.shape.dims)
    dims[source] //= groups
    split = reshaped(x, resized(dims, source, groups, dims[source]))
    dims[destination] *= groups
    return reshaped(moved(split, source, destination), dims)


def _to_input(forward: Instruction, cotangent: Instruction, weights: Instruction) -> Instruction:
    input, kernel, output = orders(forward["dim_labels"])
    dims, by_batch = forward.operands[0].shape.dims, forward["batch_group_count"]
    groups = forward["feature_group_count"] * by_batch
    window = [transposed_window(dims[d], w) for d, w in zip(input[2:], forward["window"])]
    flipped = reversed_along(weights, [d for d, w in zip(kernel[2:], window) if w.reversed])
    result = convolution(
        cotangent,
        _regrouped(flipped, groups, kernel[1], kernel[0]),
        window=tuple(w._replace(reversed=False) for w in window),
        dim_labels=labelled(output, _swapped(kernel), input),
        feature_group_count=groups,
    )
    return _regrouped(result, by_batch, input[1], input[0])


def _to_kernel(forward: Instruction, cotangent: Instruction, images: Instruction) -> Instruction:
    """The cotangent slides over the input, with batch and features in each other's parts."""
    input, kernel, output = orders(forward["dim_labels"])
    window = []
    for source, result, w in zip(input[2:], output[2:], forward["window"]):
        size = cotangent.shape.dims[result]
        span = dilated(size, w.stride) + dilated(w.size, w.window_dilation) - 1
        high = span - w.low - dilated(images.shape.dims[source], w.base_dilation)
        window.append(
            WindowDimension(size, w.window_dilation, w.low, high, w.base_dilation, w.stride)
        )
    weights = convolution(
        images,
        cotangent,
        window=tuple(window),
        dim_labels=labelled(_swapped(input), output, kernel),
        feature_group_count=forward["batch_group_count"],
        batch_group_count=forward["feature_group_count"],
    )
    return reversed_along(weights, [d for d, w in zip(kernel[2:], forward["window"]) if w.reversed])


convolution = Convolution()
