"""Winograd's algorithm: where it is used, its error bound, and the inputs that it must not take."""

import dataclasses
import functools

import ml_dtypes
import numpy as np
import pytest
from compiled import opcodes, optimised, run_in_pieces, traced
from emulation import emulated
from evaluation import evaluate

from compiler.hlo.attributes import WindowDimension
from compiler.hlo.types import F32, F64, S32
from compiler.lir.target import host_target, target_named
from compiler.lir.tuning import Tuning
from compiler.ops.convolution import convolution, labelled
from compiler.ops.elementwise import converted
from compiler.ops.structure import tuple_
from compiler.passes.networks.winograd import use_winograd
from compiler.pipeline import compile_program
from compiler.runtime.loader import LoadedProgram

NHWC = labelled((0, 3, 1, 2), (2, 3, 0, 1), (0, 3, 1, 2))
NCHW = labelled((0, 1, 2, 3), (1, 0, 2, 3), (0, 1, 2, 3))
SAME = (WindowDimension(3, 1, 1, 1),) * 2
EAGER = Tuning(min_winograd_products=0, min_winograd_gain=0, min_parallel_cycles=1)
SMALL_BLOCKS = EAGER._replace(
    winograd_block_tiles=5,
    winograd_depth_elements=16,
    winograd_panel_channels=16,
    winograd_gradient_channels=16,
    winograd_gradient_tiles=3,
    winograd_part_tiles=7,
)
BOUND = 1e-5  # as docs/numerics.md states


def normal(*dims, seed=0):
    return np.random.default_rng([seed, *dims]).standard_normal(dims, np.float32)


def with_gradients(x, w, cotangent, type=F32, window=SAME, labels=NHWC, **attributes):
    if type is F64:
        x, w, cotangent = (converted(each, F64) for each in (x, w, cotangent))
    y = convolution(x, w, window=window, dim_labels=labels, **attributes)
    return tuple_(y, *convolution.gradient(y, cotangent, (True, True)))


def exact(*arguments, **options):
    with np.errstate(all="ignore"):
        body = functools.partial(with_gradients, type=F64, **options)
        return evaluate(traced(body, *arguments), arguments)


def compiled(arguments, tuning=EAGER, target=None, **options):
    computation = traced(functools.partial(with_gradients, **options), *arguments)
    target = dataclasses.replace(target or host_target(), tuning=tuning)
    return compile_program(computation, target=target, verifies=True)


@pytest.mark.parametrize(
    ("image", "features", "window", "labels", "tuning"),
    [
        ((3, 9, 14, 48), 32, SAME, NHWC, SMALL_BLOCKS),
        ((3, 9, 14, 48), 32, SAME, NHWC, SMALL_BLOCKS._replace(max_cached_bytes=0)),
        ((2, 7, 12, 17), 33, (WindowDimension(3), WindowDimension(3, 1, 4, -1)), NCHW, EAGER),
        (
            (1, 8, 7, 16),
            16,
            (WindowDimension(5, 1, 2, 2), WindowDimension(4, 1, 1, 2)),
            NHWC,
            EAGER,
        ),
    ],
)
def test_results_and_gradients_are_within_the_bound(image, features, window, labels, tuning):
    places = (n + w.low + w.high - w.size + 1 for n, w in zip(image[1:3], window))
    x, y = normal(*image), normal(image[0], *places, features)
    w = normal(*(w.size for w in window), image[3], features)
    if labels is NCHW:
        x, w, y = x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), y.transpose(0, 3, 1, 2)
    arguments, options = (
        [np.ascontiguousarray(a) for a in (x, w, y)],
        {"window": window, "labels": labels},
    )
    program = compiled(arguments, tuning, **options)
    whole, (pieces, _) = (
        LoadedProgram(program).call(*arguments),
        run_in_pieces(program, arguments, 3),
    )
    for got, again, wanted in zip(whole, pieces, exact(*arguments, **options), strict=True):
        np.testing.assert_array_equal(got, again)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=BOUND * abs(wanted).max())


def test_a_transposed_convolution_is_split_into_phases_first():
    arguments = normal(2, 9, 6, 16), normal(4, 4, 16, 32), normal(2, 18, 12, 32)
    window = (WindowDimension(4, 1, 2, 2, base_dilation=2),) * 2
    results = LoadedProgram(compiled(arguments, window=window)).call(*arguments)
    for got, wanted in zip(results, exact(*arguments, window=window), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=BOUND * abs(wanted).max())


@pytest.mark.parametrize(
    ("image", "window", "count"),
    [
        ((2, 12, 18, 16), ((3, 1, 2, 2, 1, 2), (3, 1, 3, 3, 1, 3)), 3),
        ((1, 17, 11, 16), ((3, 1, 5, -1, 1, 4), (2, 1, -1, 0, 1, 1)), 2),
    ],
)
def test_a_dilated_convolution_is_split_into_dense_ones(image, window, count):
    window = tuple(WindowDimension(*w) for w in window)
    spans = (w.low + w.high - (w.size - 1) * w.window_dilation for w in window)
    cotangent = normal(image[0], *np.add(image[1:3], [*spans]), 32)
    arguments = normal(*image), normal(*(w.size for w in window), 16, 32), cotangent
    arguments[0][0, -2, 3, 5] = np.inf
    computation = traced(functools.partial(with_gradients, window=window), *arguments)
    split = use_winograd(computation, dataclasses.replace(host_target(), tuning=EAGER))
    assert opcodes(split).count("convolution") == 3 - count
    assert_as_direct(LoadedProgram(compiled(arguments, window=window)), *arguments, window=window)


@pytest.mark.parametrize("channels, is_used", [(1820, True), (1834, False)])
def test_bytes_are_convolved_exactly_up_to_the_largest_sums(channels, is_used, monkeypatch):
    rng, window = (
        np.random.default_rng(0),
        (WindowDimension(3, 1, 2, 0), WindowDimension(3, 1, -1, 1)),
    )
    x = rng.integers(0, 256, (2, channels, 5, 8), np.uint8)
    w = rng.integers(-128, 128, (5, channels, 3, 3), np.int8)
    x[0], w[0] = 255, -128
    tuning = EAGER._replace(min_integer_winograd_products=0)
    target = dataclasses.replace(emulated("x86-64-v3", monkeypatch), tuning=tuning)
    body = functools.partial(convolution, window=window, dim_labels=NCHW, type=S32)
    computation = traced(body, x, w)
    assert ("convolution" not in opcodes(use_winograd(computation, target))) == is_used
    [result] = LoadedProgram(compile_program(computation, target=target)).call(x, w)
    np.testing.assert_array_equal(result, evaluate(computation, [x, w]), strict=True)


def test_halves_are_summed_in_f32_and_rounded_once():
    dims = (2, 6, 9, 16), (3, 3, 16, 16), (2, 6, 9, 16)
    arguments = [normal(*d, seed=n).astype(ml_dtypes.bfloat16) for n, d in enumerate(dims)]
    program = compiled(arguments, target=target_named("x86-64") if host_target().is_x86 else None)
    for got, wanted in zip(LoadedProgram(program).call(*arguments), exact(*arguments)):
        np.testing.assert_allclose(got.astype(float), wanted, 2**-8, BOUND * abs(wanted).max())


def ordinary():
    """An image, a kernel and a cotangent, with no element near zero."""
    arrays = normal(2, 13, 10, 32), normal(3, 3, 32, 32), normal(2, 13, 10, 32, seed=1)
    return [x + np.sign(x) for x in arrays]


@pytest.fixture(scope="module")
def program():
    return LoadedProgram(compiled(ordinary(), SMALL_BLOCKS))


def assert_as_direct(program, *arguments, **options):
    """Each element is accurate beside the sum of its own terms' magnitudes."""
    sizes = exact(*map(abs, arguments), **options)
    results = zip(program.call(*arguments), exact(*arguments, **options), sizes)
    for got, wanted, terms in results:
        with np.errstate(all="ignore"):
            is_finite = np.isfinite(wanted.astype(np.float32))
            np.testing.assert_array_equal(np.isfinite(got), is_finite)
            assert (abs(got - wanted) <= BOUND * terms)[is_finite].all()
        np.testing.assert_array_equal(got[~np.isfinite(wanted)], wanted[~np.isfinite(wanted)])


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e20, -9999])
@pytest.mark.parametrize("operand", range(3))
def test_an_outlier_reaches_only_its_own_outputs(program, operand, value):
    arguments = ordinary()
    arguments[operand][(1, 1, 2, 5) if operand == 1 else (1, 6, 7, 5)] = value
    assert_as_direct(program, *arguments)


def test_a_fill_value_under_a_masked_loss_leaves_the_gradient_alone(program):
    x, w, cotangent = ordinary()
    x[:, 5:9, 3:6], cotangent[:, 4:10, 2:7] = 1e20, 0
    assert_as_direct(program, x, w, cotangent)


def test_a_fill_value_is_found_beside_a_channel_of_another_scale(program):
    x, w, cotangent = ordinary()
    x[..., 0] *= 1e9
    w[:, :, 0] *= 1e-9
    x[0, 4, 4, 1] = 1e8
    assert_as_direct(program, x, w, cotangent)


def test_masked_taps_hide_a_fill_value(program):
    x, w, cotangent = ordinary()
    w[2], x[:, -1] = 0, 1e20
    got, wanted = program.call(x, w, cotangent)[0], exact(x, w, cotangent)[0]
    np.testing.assert_allclose(got[:, :-1], wanted[:, :-1], atol=1e-3)


def test_windows_of_zeros_give_zeros(program):
    x, w, cotangent = ordinary()
    x[0, :, 6:], x[1, 4:7, 4:7], cotangent[:, 2:] = 0, 0, 0
    assert_as_direct(program, x, w, cotangent)


def test_transforms_do_not_overflow(program):
    x, w, cotangent = ordinary()
    assert_as_direct(program, np.sign(x) * np.float32(3e38), w * 1e-4, cotangent * 1e-4)


@pytest.mark.parametrize(
    ("channels", "dtype", "attributes", "count"),
    [
        (64, np.float32, {}, 3),
        (64, np.float32, {"operand_precision": "{highest,highest}"}, 0),
        (64, np.float64, {}, 0),
        (64, np.int32, {}, 0),
        (8, np.float32, {}, 0),
    ],
)
def test_where_it_is_used(channels, dtype, attributes, count):
    x, w = np.zeros((8, 32, 32, channels), dtype), np.zeros((3, 3, channels, channels), dtype)
    names = opcodes(optimised(traced(functools.partial(with_gradients, **attributes), x, w, x)))
    assert names.count("winograd-convolution") + names.count("winograd-gradient") == count
