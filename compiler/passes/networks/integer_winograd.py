"""Winograd's F(2 x 2, 3 x 3) for convolutions of bytes, which is exact in integers.

It takes 16 products for 36, but of 16-bit factors. So it serves the targets that multiply bytes no
faster than those.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from compiler.hlo.instruction import Instruction
from compiler.hlo.types import S16, S32
from compiler.lir.dot_products import dot_products
from compiler.lir.target import Target
from compiler.ops.convolution import orders
from compiler.ops.dot import dot
from compiler.ops.elementwise import converted, shift_right_arithmetic
from compiler.ops.movement import concatenated, padded, sliced
from compiler.ops.structure import (
    full_like,
    inverse_permutation,
    replace_dim,
    reshaped,
    transposed,
)
from compiler.passes.dots.operands import value_range

_Transform = Callable[..., list[Instruction]]


def _of_pixels(a: Instruction, b: Instruction, c: Instruction, d: Instruction) -> list[Instruction]:
    return [a - c, b + c, c - b, b - d]


def _of_taps(a: Instruction, b: Instruction, c: Instruction) -> list[Instruction]:
    """Twice the usual transform, so that it needs no halves."""
    return [a + a, a + b + c, a - b + c, c + c]


def _of_sums(a: Instruction, b: Instruction, c: Instruction, d: Instruction) -> list[Instruction]:
    return [a + b + c, b - c - d]


def convolve_integers(x: Instruction, target: Target) -> Instruction | None:
    """A dense 2-D convolution by the algorithm, if that is exact and faster."""
    (lhs, rhs), window = x.operands, x["window"]
    (batch, feature, *places), (inner, outer, *taps), output = orders(x["dim_labels"])
    order = output[0], *output[2:], output[1]
    count, height, width, features = dims = [x.shape.dims[d] for d in order]
    if not (_is_exact(x) and _is_faster(dims, rhs.shape.dims[inner], target)):
        return None
    tiles = -(-height // 2), -(-width // 2)
    edges = [(w.low, w.high + n % 2) for w, n in zip(window, (height, width))]
    images = converted(transposed(lhs, (batch, *places, feature)), S16)
    images = padded(images, 0, [(0, 0), *edges, (0, 0)])
    kernel = converted(transposed(rhs, (*taps, inner, outer)), S16)
    pixels = _transform(images, _of_pixels, (1, 2), 4, tiles)
    points = _transform(kernel, _of_taps, (0, 1), 3, (1, 1))
    sums = [[_multiply(*pair) for pair in zip(*rows)] for rows in zip(pixels, points)]
    columns = (_of_sums(*column) for column in zip(*(_of_sums(*row) for row in sums)))
    joined = _stacked([_stacked(column, 2) for column in columns], 4)
    quarter = shift_right_arithmetic(joined, full_like(joined, 2))
    whole = reshaped(quarter, (count, 2 * tiles[0], 2 * tiles[1], features))
    result = sliced(sliced(whole, 1, 0, height), 2, 0, width)
    return converted(transposed(result, inverse_permutation(order)), x.shape.type)


def _is_exact(x: Instruction) -> bool:
    """Whether the transforms fit in 16 bits, and four times the result in 32."""
    is_plain = all(
        w.size == 3 and w.stride == w.window_dilation == w.base_dilation == 1 for w in x["window"]
    )
    if not is_plain or not all(y.shape.type.is_integer for y in x.operands):
        return False
    pixel, tap = (max(map(abs, value_range(y))) for y in x.operands)
    depth = x.operands[1].shape.size // x.shape.dims[x["dim_labels"].output_feature]
    return max(4 * pixel, 9 * tap) < 1 << 15 and 4 * pixel * tap * depth < 1 << 31


def _is_faster(dims: Sequence[int], channels: int, target: Target) -> bool:
    (count, height, width, features), tuning = dims, target.tuning
    if {each.terms for each in dot_products(target)} != {2} or channels % 2:
        return False
    tiles = count * -(-height // 2) * -(-width // 2)
    transformed = tiles * (channels + features) + channels * features
    cost = 16 * tiles * channels * features + tuning.integer_winograd_tile_cost * transformed
    direct = 9 * math.prod(dims) * channels
    return direct >= max(tuning.min_integer_winograd_products, tuning.min_winograd_gain * cost)


def _transform(
    x: Instruction, along: _Transform, axes: Sequence[int], side: int, tiles: Sequence[int]
) -> list[list[Instruction]]:
    """The 4 x 4 points of squares that start at every second element of two axes."""

    def points(y: Instruction, axis: int, count: int) -> list[Instruction]:
        return along(*(sliced(y, axis, n, n + 2 * count - 1, 2) for n in range(side)))

    return [points(row, axes[1], tiles[1]) for row in points(x, axes[0], tiles[0])]


def _multiply(pixels: Instruction, point: Instruction) -> Instruction:
    matrix = reshaped(point, point.shape.dims[2:])
    return dot(pixels, matrix, lhs_contracting_dims=(3,), rhs_contracting_dims=(0,), type=S32)


def _stacked(parts: Sequence[Instruction], axis: int) -> Instruction:
    dims = parts[0].shape.dims
    return concatenated([reshaped(x, replace_dim(dims, axis, 1, dims[axis])) for x in parts], axis)
