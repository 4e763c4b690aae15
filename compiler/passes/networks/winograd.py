"""Replaces convolutions by Winograd's algorithm where that is faster, and chooses its blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from compiler.hlo.attributes import WindowDimension
from compiler.hlo.instruction import Computation, Instruction, post_order
from compiler.hlo.rewrite import rebuild, rewrite
from compiler.hlo.types import BF16, F16, F32
from compiler.lir.dot_products import dot_products
from compiler.lir.target import Target
from compiler.ops.convolution import convolution, orders, split_phases
from compiler.ops.elementwise import converted
from compiler.ops.movement import padded, sliced
from compiler.ops.structure import inverse_permutation, reshaped, summed, transposed
from compiler.ops.winograd.records import (
    tile_counts,
    winograd_convolution,
    winograd_gradient,
    winograd_kernel,
)
from compiler.ops.winograd.transforms import CHANNELS, POINTS
from compiler.passes.networks.dilation import padding_ratio, split_dilation
from compiler.passes.networks.integer_winograd import convolve_integers

_TAPS = range(2, 6)  # along each axis of a kernel

Window = tuple[WindowDimension, ...]


def use_winograd(computation: Computation, target: Target) -> Computation:
    return rewrite(computation, lambda x: _rule(x, target))


def _rule(x: Instruction, target: Target) -> Instruction | None:
    if not _is_eligible(x):
        return None
    if x.shape.type.is_integer:
        return convolve_integers(x, target)
    if any(y.shape.type not in (F32, BF16, F16) for y in (x, *x.operands)):
        return None
    if any(w.stride > 1 or w.window_dilation > 1 for w in x["window"]):
        is_gradient = all(x.shape.dims[d] in _TAPS for d in orders(x["dim_labels"])[2][2:])
        parts = (
            split_dilation(x) if is_gradient or all(w.stride == 1 for w in x["window"]) else None
        )
        target = _demanding(target, padding_ratio(x) * target.tuning.min_dilated_winograd_gain)
    elif (parts := split_phases(x)) is None:
        return _lower(x, target)
    if parts is None:
        return None
    new = {y: y for y in x.operands}
    for y in post_order([parts], new):
        current = rebuild(y, [new[operand] for operand in y.operands])
        new[y] = _rule(current, target) or current
    return None if new[parts] is parts else new[parts]


def _demanding(target: Target, factor: float) -> Target:
    """The same target, on which Winograd's algorithm must gain so many times more."""
    gain = factor * target.tuning.min_winograd_gain
    return replace(target, tuning=target.tuning._replace(min_winograd_gain=gain))


def _is_eligible(x: Instruction) -> bool:
    return (
        x.op is convolution
        and all(y.shape.size for y in (x, *x.operands))
        and x["feature_group_count"] == x["batch_group_count"] == 1
        and "highest" not in (x["operand_precision"] or "").lower()
        and len(x["window"]) == 2
        and not any(w.reversed for w in x["window"])
    )


def _lower(x: Instruction, target: Target) -> Instruction | None:
    (lhs, rhs), window = x.operands, x["window"]
    (batch, feature, *places), (inner, outer, *taps), output = orders(x["dim_labels"])
    sizes = [x.shape.dims[d] for d in output[2:]]
    if lhs.shape.type is rhs.shape.type and any(
        y.left is lhs.shape.type for y in dot_products(target)
    ):
        target = _demanding(target, 2)  # the direct sum takes two terms at a time
    if all(w.size in _TAPS for w in window):
        order = output[0], *output[2:], output[1]
        images = transposed(lhs, (batch, *places, feature))
        kernel = transposed(rhs, (*taps, inner, outer))
        result = _convolve(images, kernel, window, [x.shape.dims[d] for d in order], target)
    elif all(size in _TAPS for size in sizes):  # a kernel's gradient, whose "kernel" is a cotangent
        order = *output[2:], *output[:2]
        images = transposed(lhs, (feature, *places, batch))
        forward = tuple(w._replace(size=size) for w, size in zip(window, sizes))
        result = _kernel_gradient(images, transposed(rhs, (inner, *taps, outer)), forward, target)
    else:
        return None
    return result and converted(transposed(result, inverse_permutation(order)), x.shape.type)


def _is_faster(images: Instruction, outputs: Sequence[int], window: Window, target: Target) -> bool:
    tuning, channels, features = target.tuning, images.shape.dims[3], outputs[3]
    direct = math.prod(outputs) * channels * math.prod(w.size for w in window)
    if min(channels, features) < tuning.min_winograd_channels:
        return False
    tiles = math.prod(tile_counts(outputs[:3], window))
    channels, features = (n + -n % CHANNELS for n in (channels, features))
    cost = (POINTS * tiles + tuning.winograd_kernel_cost) * channels * features
    cost += tuning.winograd_tile_cost * tiles * (channels + features)
    is_native = any(each.left is images.shape.type for each in dot_products(target))
    gain = tuning.min_winograd_gain * (tuning.native_bf16_gain if is_native else 1)
    return direct >= max(tuning.min_winograd_products, gain * cost)


def _convolve(
    images: Instruction, kernel: Instruction, window: Window, dims: Sequence[int], target: Target
) -> Instruction | None:
    (channels, features), tuning = kernel.shape.dims[2:], target.tuning
    if not _is_faster(images, dims, window, target):
        return None
    count, most = math.prod(tile_counts(dims[:3], window)), tuning.winograd_block_tiles
    columns = max(CHANNELS, target.tile_vectors * target.lanes(F32))
    # A kernel's points take four times its memory. Many of them pay only if many blocks read them.
    is_large = POINTS * F32.bytes * channels * features > tuning.max_cached_bytes
    is_transformed_first = not is_large or count > 6 * most
    if not is_large:
        fitting = tuning.winograd_block_bytes // (POINTS * F32.bytes * channels)
        most = max(most // 2, min(most, fitting))
    if is_transformed_first:
        depth, width = _block(channels, tuning.winograd_depth_elements), _block(features, columns)
    else:
        most, side = 3 * most, tuning.winograd_panel_channels
        depth, width = _block(channels, side), _block(features, max(side, columns))
    kernel = _padded_to(_padded_to(kernel, 2, depth), 3, width)
    points = [winograd_kernel(kernel, depth=depth, width=width)] if is_transformed_first else []
    blocking = {"tiles": _even_share(count, most), "depth": depth, "width": width}
    result = winograd_convolution(
        _padded_to(images, 3, depth), kernel, *points, window=window, **blocking
    )
    return sliced(result, 3, 0, features)


def _kernel_gradient(
    images: Instruction, cotangent: Instruction, window: Window, target: Target
) -> Instruction | None:
    channels, dims, tuning = images.shape.dims[3], cotangent.shape.dims, target.tuning
    if not _is_faster(images, dims, window, target):
        return None
    count = math.prod(tile_counts(dims[:3], window))
    depth, width = (_block(n, tuning.winograd_gradient_channels) for n in (channels, dims[3]))
    is_one_block = channels <= depth and dims[3] <= width  # so threads have only parts to share
    parts = -(-count // (tuning.winograd_part_tiles // (2 if is_one_block else 1)))
    tiles = _even_share(-(-count // parts), tuning.winograd_gradient_tiles)
    operands = _padded_to(images, 3, depth), _padded_to(cotangent, 3, width)
    shares = winograd_gradient(
        *operands, window=window, tiles=tiles, depth=depth, width=width, parts=parts
    )
    total = summed(shares, [0]) if parts > 1 else reshaped(shares, shares.shape.dims[1:])
    return sliced(sliced(total, 2, 0, channels), 3, 0, dims[3])


def _even_share(total: int, most: int) -> int:
    """The size of the fewest equal parts of at most `most` that cover a total."""
    return -(-total // -(-total // most))


def _block(channels: int, most: int) -> int:
    """The channels in a block: at least half of `most` if it can be, and with the least padding."""
    groups, most = -(-channels // CHANNELS), most // CHANNELS
    sizes = range(min(groups, most), min(groups, -(-most // 2)) - 1, -1)
    return CHANNELS * min(sizes, key=lambda size: -groups % size)


def _padded_to(x: Instruction, axis: int, multiple: int) -> Instruction:
    return padded(x, 0, [(0, -n % multiple * (d == axis)) for d, n in enumerate(x.shape.dims)])
