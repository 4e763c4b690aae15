"""The NumPy references and gradient rules of the structured ops, against JAX."""

import jax
import numpy as np
import pytest
from jax import lax

from compiler.evaluator import compute_constant
from compiler.hlo.attributes import Padding, Range, WindowDimension
from compiler.hlo.types import F32
from compiler.ops import dynamic_slice, movement
from compiler.ops.convolution import convolution, labelled
from compiler.ops.dot import dot
from compiler.ops.elementwise import add, maximum, minimum, multiply
from compiler.ops.pooling.records import reduce_window
from compiler.ops.reduction import reduce
from compiler.ops.structure import literal, reducer, summed, transposed


def normal(*dims, seed=0):
    return np.random.default_rng([seed, *dims]).normal(size=dims).astype(np.float32)


def check(ours, theirs, *arrays):
    """The same value, and the same cotangent for each of `arrays`, which are the first operands."""
    instruction = ours(*map(literal, arrays))
    expected, pullback = jax.vjp(theirs, *arrays)
    np.testing.assert_allclose(compute_constant(instruction), expected, rtol=1e-5, atol=1e-5)
    cotangent = normal(*expected.shape, seed=1)
    wanted = [n < len(arrays) for n in range(len(instruction.operands))]
    shares = instruction.op.gradient(instruction, literal(cotangent), wanted)
    for share, right in zip(shares, pullback(cotangent)):
        assert share.shape.dims == right.shape
        np.testing.assert_allclose(compute_constant(share), right, rtol=1e-5, atol=1e-5)


def test_slice():
    ranges = (Range(1, 7, 2), Range(0, 8, 3), Range(1, 2))
    check(
        lambda x: movement.slice_(x, slice=ranges), lambda x: x[1:7:2, :8:3, 1:2], normal(7, 9, 2)
    )


def test_transpose():
    order = (2, 0, 1)
    check(lambda x: transposed(x, order), lambda x: x.transpose(order), normal(2, 3, 4))


@pytest.mark.parametrize("padding", [(1, 2, 0), (-2, 3, 1), (2, -3, 2), (-1, -1, 0)])
def test_pad(padding):
    config = (Padding(*padding), Padding(0, 1))
    check(
        lambda x, value: movement.pad(x, value, padding=config),
        lambda x, value: lax.pad(x, value, config),
        normal(5, 3),
        normal(),
    )


def test_concatenate():
    check(
        lambda *xs: movement.concatenated(xs, 1),
        lambda *xs: lax.concatenate(xs, 1),
        *(normal(2, n) for n in (3, 0, 4)),
    )


@pytest.mark.parametrize("start", [0, 2, 99])
def test_dynamic_slices_clamp_their_starts(start):
    at = literal(np.int32(start))
    check(
        lambda x: dynamic_slice.dynamic_slice(x, at, dynamic_slice_sizes=(3,)),
        lambda x: lax.dynamic_slice(x, (start,), (3,)),
        normal(7),
    )
    check(
        lambda x, update: dynamic_slice.dynamic_update_slice(x, update, at),
        lambda x, update: lax.dynamic_update_slice(x, update, (start,)),
        normal(7),
        normal(3),
    )


@pytest.mark.parametrize(
    ("op", "name", "initial"),
    [(add, "sum", 0), (multiply, "prod", 1), (maximum, "max", -np.inf), (minimum, "min", np.inf)],
)
def test_reduce_with_ties_and_zeros(op, name, initial):
    start, function = literal(np.float32(initial)), reducer(op, F32)
    check(
        lambda x: reduce(x, start, dimensions=(2, 0), to_apply=function),
        lambda x: getattr(x, name)((0, 2)),
        np.round(normal(2, 33, 3)),
    )


def test_half_floats_accumulate_in_f32():
    assert compute_constant(summed(literal(np.float16([6e4, 6e4, -6e4])), [0])) == np.float16(6e4)


@pytest.mark.parametrize(
    ("op", "theirs", "initial", "dilation"),
    [(add, lax.add, 0.0, 2), (maximum, lax.max, -np.inf, 1), (minimum, lax.min, np.inf, 1)],
)
def test_reduce_window(op, theirs, initial, dilation):
    window = (WindowDimension(3, 2, 1, 1, dilation), WindowDimension(2, 3, 0, 1, 1, dilation))
    start, function = literal(np.float32(initial)), reducer(op, F32)
    check(
        lambda x: reduce_window(x, start, window=window, to_apply=function),
        lambda x: lax.reduce_window(
            x, initial, theirs, (3, 2), (2, 3), ((1, 1), (0, 1)), (dilation, 1), (1, dilation)
        ),
        normal(7, 9),
    )


@pytest.mark.parametrize(
    ("lhs", "rhs", "contracting", "batch"),
    [
        ((3, 4), (4, 5), ((1,), (0,)), ((), ())),
        ((4, 3), (5, 4), ((0,), (1,)), ((), ())),
        ((2, 3, 4, 5), (5, 6, 3, 2), ((3, 0), (0, 3)), ((1,), (2,))),
        ((3,), (4,), ((), ()), ((), ())),
        ((3, 0), (0, 2), ((1,), (0,)), ((), ())),
    ],
)
def test_dot(lhs, rhs, contracting, batch):
    names = "lhs_contracting_dims", "rhs_contracting_dims", "lhs_batch_dims", "rhs_batch_dims"
    check(
        lambda x, y: dot(x, y, **dict(zip(names, contracting + batch))),
        lambda x, y: lax.dot_general(x, y, (contracting, batch)),
        normal(*lhs),
        normal(*rhs),
    )


@pytest.mark.parametrize("seed", range(12))
def test_convolution(seed):
    draw = np.random.default_rng(seed)
    rank, (by_feature, by_batch) = seed % 4, [(1, 1), (2, 1), (1, 2)][seed % 3]
    window = tuple(
        WindowDimension(*map(int, draw.integers((1, 1, -1, 0, 1, 1, 0), (4, 4, 3, 3, 3, 3, 2))))
        for _ in range(rank)
    )
    input, kernel, output = (tuple(map(int, draw.permutation(rank + 2))) for _ in range(3))
    images = normal(4, 3 * by_feature, *[7] * rank).transpose(np.argsort(input))
    weights = normal(3, 6, *(w.size for w in window)).transpose(np.argsort(kernel))
    groups = {"feature_group_count": by_feature, "batch_group_count": by_batch}

    def theirs(x, y):
        return lax.conv_general_dilated(
            x,
            lax.rev(y, [d for d, w in zip(kernel[2:], window) if w.reversed]),
            [w.stride for w in window],
            [(w.low, w.high) for w in window],
            [w.base_dilation for w in window],
            [w.window_dilation for w in window],
            lax.ConvDimensionNumbers(input, (kernel[1], kernel[0], *kernel[2:]), output),
            **groups,
        )

    labels = labelled(input, kernel, output)
    check(
        lambda x, y: convolution(x, y, window=window, dim_labels=labels, **groups),
        theirs,
        images,
        weights,
    )
