"""Random products of narrow operands, as models write them, whose sums are exact in any order."""

import ml_dtypes
import numpy as np
from compiled import traced

from compiler.hlo.attributes import WindowDimension
from compiler.hlo.types import BF16, F16, F32, S4, S8, S16, S32, S64, U4, U8, U32, element_type
from compiler.ops.convolution import convolution, labelled
from compiler.ops.dot import dot
from compiler.ops.elementwise import (
    add,
    and_,
    converted,
    reinterpreted,
    shift_left,
    shift_right_arithmetic,
    shift_right_logical,
)
from compiler.ops.movement import concatenated
from compiler.ops.structure import (
    broadcast_to,
    full_like,
    literal,
    replace_dim,
    reshaped,
    transposed,
)

FLOATS = ml_dtypes.bfloat16, np.float16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.float32
WEIGHTS = "floats", "scaled", "grouped", "nibbles", "signed nibbles", "halves", "bitcast", "shifts"


def _draw(rng, dims, dtype, most=3):
    type = element_type(dtype)
    low, high = max(type.lowest, -most), min(type.highest, most)
    return rng.integers(low, high + 1, dims).astype(type.dtype)


def _pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _unpacked(packed, kind, axis):
    """The 4-bit integers in bytes, as twice as many along an axis."""
    dims, four = packed.shape.dims, full_like(packed, 4)
    if kind == "bitcast":
        last = [d for d in (0, 1) if d != axis] + [axis]
        pairs = reinterpreted(transposed(packed, last), S4)
        return transposed(reshaped(pairs, (pairs.shape.dims[0], 2 * dims[axis])), last)
    if kind == "shifts":
        pairs = replace_dim(dims, axis, dims[axis], 2)
        spread = broadcast_to(packed, pairs, [d for d in range(3) if d != axis + 1])
        by = broadcast_to(literal(np.uint8([0, 4])), pairs, [axis + 1])
        nibbles = shift_right_logical(spread, by) & 15
        return reshaped(nibbles, replace_dim(dims, axis, 2 * dims[axis]))
    parts = [packed & 15, shift_right_logical(packed, four)]
    if kind == "signed nibbles":
        parts = [shift_right_arithmetic(x, four) for x in (shift_left(packed, four), packed)]
    if kind == "halves":
        return concatenated(parts, axis)
    columns = [reshaped(x, replace_dim(dims, axis, dims[axis], 1)) for x in parts]
    return reshaped(concatenated(columns, axis + 1), replace_dim(dims, axis, 2 * dims[axis]))


def weights(rng, kind, dims, depth_axis, type):
    """Stored arrays, and the function that makes weights of a float type from them."""
    if kind == "floats":
        return [_draw(rng, dims, _pick(rng, *FLOATS))], lambda w: converted(w, type)
    k, axis = dims[depth_axis], _pick(rng, 0, 1)
    group = k if kind == "scaled" else _pick(rng, *(g for g in (1, 8, 16, 32, 64) if k % g == 0))
    grouped = replace_dim(dims, depth_axis, k // group, group)
    scales = _draw(rng, replace_dim(dims, depth_axis, k // group), type.dtype, 7)
    is_packed = kind not in ("scaled", "grouped") and dims[axis] % 2 == 0
    if is_packed:
        dtype = np.int8 if kind == "signed nibbles" else np.uint8
        array = _draw(rng, replace_dim(dims, axis, dims[axis] // 2), dtype, 255)
    else:
        array = _draw(rng, dims, _pick(rng, S8, U8, S4, U4), 255)

    def dequantize(w, scale):
        whole = converted(_unpacked(w, kind, axis) if is_packed else w, type)
        spread = broadcast_to(scale, grouped, [d for d in range(3) if d != depth_axis + 1])
        return reshaped((reshaped(whole, grouped) - 3) * spread, dims)

    return [array, scales], dequantize


def _sizes(rng):
    m = _pick(rng, 1, 1, 2, 3, 4, 7, 12, 13, 20, 50)
    return m, _pick(rng, 7, 33, 64, 96, 128, 256, 384), _pick(rng, 3, 17, 34, 64, 100, 192, 258)


def _dot(x, w, x_axis, w_axis, type, is_swapped):
    (a, i), (b, j) = ((w, w_axis), (x, x_axis)) if is_swapped else ((x, x_axis), (w, w_axis))
    return dot(a, b, lhs_contracting_dims=(i,), rhs_contracting_dims=(j,), type=type)


def float_product(rng):
    (m, k, n), type = _sizes(rng), _pick(rng, F32, F32, BF16, BF16, F16)
    x_axis, w_axis, is_swapped = _pick(rng, 1, 1, 0), _pick(rng, 0, 1), _pick(rng, 0, 0, 1)
    x = _draw(rng, (m, k) if x_axis else (k, m), type.dtype)
    dims, result = (n, k) if w_axis else (k, n), _pick(rng, type, F32)
    arrays, make = weights(rng, _pick(rng, *WEIGHTS), dims, w_axis, type)

    def body(x, *stored):
        return _dot(x, make(*stored), x_axis, w_axis, result, is_swapped)

    return traced(body, x, *arrays), [x, *arrays]


def unpacked_product(rng):
    """One row of weights that a random chain of masks, shifts and conversions makes of integers."""
    dtype, type = _pick(rng, S8, U8, U8, S4, S32, U32), _pick(rng, F32, F32, BF16)
    w, x = _draw(rng, (32, 64), dtype, 1 << 32), np.eye(1, 32, rng.integers(32), type.dtype)
    shifts = shift_left, shift_right_arithmetic, shift_right_logical
    steps = [(_pick(rng, *shifts), int(rng.integers(dtype.bits))) for _ in range(rng.integers(3))]
    steps += [(_pick(rng, and_, and_, add), _pick(rng, 3, 7, 6))] * rng.integers(2)
    middle, zero_point = _pick(rng, dtype, dtype, S8, S4, U4, S32), _pick(rng, 0, 8, 0.5, -250)

    def body(x, w):
        for op, number in steps:
            w = op(w, full_like(w, number))
        return _dot(x, converted(converted(w, middle), type) - zero_point, 1, 0, F32, False)

    return traced(body, x, w), [x, w]


def integer_product(rng):
    (m, k, n), result = _sizes(rng), _pick(rng, S32, S32, S32, S64, S8)
    x_axis, w_axis, is_swapped = _pick(rng, 1, 1, 0), _pick(rng, 0, 1), _pick(rng, 0, 0, 1)
    types, zero_point = (S8, S8, S8, U8, U8, S16, S4), _pick(rng, None, None, 0, 5)
    x = _draw(rng, (m, k) if x_axis else (k, m), _pick(rng, *types), 1 << 15)
    w = _draw(rng, (n, k) if w_axis else (k, n), _pick(rng, *types), 1 << 15)

    def body(x, w):
        if zero_point is not None:
            x, w = converted(x, S32) - zero_point, converted(w, S32)
        return _dot(x, w, x_axis, w_axis, result, is_swapped)

    return traced(body, x, w), [x, w]


def narrow_convolution(rng):
    types = _pick(rng, (BF16, BF16, F32), (S8, S8, S32), (U8, S8, S32))
    size, stride, groups = _pick(rng, 1, 3), _pick(rng, 1, 2), _pick(rng, 1, 1, 2)
    features, outputs = _pick(rng, 3, 8, 34), _pick(rng, 6, 40)
    image, kernel = _pick(rng, ((0, 3, 1, 2), (2, 3, 0, 1)), ((0, 1, 2, 3), (1, 0, 2, 3)))
    sizes = (2, features * groups, 9, 10), (features, outputs, size, size)
    arrays = [
        _draw(rng, [dims[n] for n in np.argsort(order)], type, 3 if type is BF16 else 255)
        for dims, order, type in zip(sizes, (image, kernel), types)
    ]
    window = (WindowDimension(size, stride, size // 2, size // 2),) * 2
    options = {"dim_labels": labelled(image, kernel, image), "feature_group_count": groups}

    def body(x, w):
        return convolution(x, w, window=window, type=types[2], **options)

    return traced(body, *arrays), arrays
