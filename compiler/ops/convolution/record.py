"""The record of convolution, with its reference and its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from compiler.hlo.attributes import Attribute, AttrType, ConvolutionDimensions, WindowDimension
from compiler.hlo.instruction import Computation, Cost, Evaluation, Gradients, Instruction, Mask, Op
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array, ElementType
from compiler.hlo.values import HostValue
from compiler.hlo.window import dilated, real_tap_count, taps, transposed_window, windowed_dims
from compiler.ops.convolution.im2col import as_dot
from compiler.ops.convolution.labels import Order, labelled, orders
from compiler.ops.convolution.phases import split_phases
from compiler.ops.dot import product_type, reference_dtype
from compiler.ops.elementwise import converted
from compiler.ops.movement import reversed_along
from compiler.ops.structure import full_like, inverse_permutation, move_axis, replace_dim, reshaped


class Convolution(Op):
    """Slides a kernel over the input, without flipping it, and sums the products.

    Group g of the output features sees only group g of the input's features, or of its batch.
    """

    name = "convolution"
    attributes = {
        "window": Attribute(AttrType.WINDOW, ()),
        "dim_labels": Attribute(AttrType.DIM_LABELS),
        "feature_group_count": Attribute(AttrType.INT, 1),
        "batch_group_count": Attribute(AttrType.INT, 1),
        "type": Attribute(AttrType.RESULT_TYPE, None),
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
        images = _split_groups(lhs.transpose(input).astype(dtype), instruction)
        weights = rhs.transpose(*kernel[2:], *kernel[:2]).astype(dtype)
        weights = np.flip(weights, tuple(axis for axis, w in enumerate(window) if w.reversed))
        *spatial, groups, batch, depth = images.shape
        places = [shape.dims[d] for d in output[2:]]
        total = np.zeros((*places, groups, batch, weights.shape[-1] // groups), dtype)
        for tap in taps(spatial, window):
            seen = np.zeros((*places, groups, batch, depth), dtype)
            seen[tap.outputs] = images[tap.inputs]
            by_group = weights[tap.offset].reshape(depth, groups, total.shape[-1])
            total += seen @ by_group.swapaxes(0, 1)
        joined = np.moveaxis(total.swapaxes(-3, -2).reshape(*places, batch, -1), (-2, -1), (0, 1))
        return joined.transpose(inverse_permutation(output)).astype(shape.dtype)

    def cost(self, instruction: Instruction, cost_of: Callable[[Computation], Cost]) -> Cost:
        lhs, rhs = (x.shape.dims for x in instruction.operands)
        input, kernel, output = orders(instruction["dim_labels"])
        per_tap = instruction.shape.dims[output[0]] * rhs[kernel[0]] * rhs[kernel[1]]
        counts = (real_tap_count(lhs[d], w) for d, w in zip(input[2:], instruction["window"]))
        return Cost(2 * per_tap * math.prod(counts))

    def gradient(self, instruction: Instruction, cotangent: Instruction, wanted: Mask) -> Gradients:
        lhs, rhs = instruction.operands
        if not (cotangent.shape.size and lhs.shape.size):
            return [full_like(lhs, 0), full_like(rhs, 0)]
        images, weights = (converted(x, cotangent.shape.type) for x in (lhs, rhs))
        found = (
            _input_gradient(instruction, cotangent, weights),
            _kernel_gradient(instruction, cotangent, images),
        )
        pairs = zip(found, instruction.operands, wanted)
        return [converted(share, x.shape.type) if want else None for share, x, want in pairs]

    def expand(self, instruction: Instruction) -> Instruction | None:
        return split_phases(instruction) or as_dot(instruction)


def _split_groups(images: Array, instruction: Instruction) -> Array:
    """Rearranges (batch, feature, *spatial) as (*spatial, group, batch, feature)."""
    batch, features, *spatial = images.shape
    by_batch, by_feature = instruction["batch_group_count"], instruction["feature_group_count"]
    sizes = batch // by_batch, features // by_feature
    split = images.reshape(by_batch, sizes[0], by_feature, sizes[1], *spatial).swapaxes(1, 2)
    by_group = split.reshape(by_batch * by_feature, *sizes, *spatial)
    return np.moveaxis(by_group, (0, 1, 2), (-3, -2, -1))


def _swap_first_two(order: Order) -> Order:
    return order[1], order[0], *order[2:]


def _move_groups(x: Instruction, groups: int, source: int, destination: int) -> Instruction:
    """Moves a factor of `groups` from the major end of one dimension to that of another."""
    if groups == 1:
        return x
    dims = list(x.shape.dims)
    dims[source] //= groups
    split = reshaped(x, replace_dim(dims, source, groups, dims[source]))
    dims[destination] *= groups
    return reshaped(move_axis(split, source, destination), dims)


def _input_gradient(
    forward: Instruction, cotangent: Instruction, weights: Instruction
) -> Instruction:
    """Convolves the cotangent with the flipped kernel, whose in and out features are swapped."""
    input, kernel, output = orders(forward["dim_labels"])
    dims, by_batch = forward.operands[0].shape.dims, forward["batch_group_count"]
    groups = forward["feature_group_count"] * by_batch
    window = [transposed_window(dims[d], w) for d, w in zip(input[2:], forward["window"])]
    flipped = reversed_along(weights, [d for d, w in zip(kernel[2:], window) if w.reversed])
    result = convolution(
        cotangent,
        _move_groups(flipped, groups, kernel[1], kernel[0]),
        window=tuple(w._replace(reversed=False) for w in window),
        dim_labels=labelled(output, _swap_first_two(kernel), input),
        feature_group_count=groups,
    )
    return _move_groups(result, by_batch, input[1], input[0])


def _kernel_gradient(
    forward: Instruction, cotangent: Instruction, images: Instruction
) -> Instruction:
    """Convolves the input with the cotangent, with the roles of batch and features swapped."""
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
        dim_labels=labelled(_swap_first_two(input), output, kernel),
        feature_group_count=forward["batch_group_count"],
        batch_group_count=forward["feature_group_count"],
    )
    return reversed_along(weights, [d for d, w in zip(kernel[2:], forward["window"]) if w.reversed])


convolution = Convolution()
