"""Products of narrow operands: their results on every target, and that no wide copy is made."""

import re
from dataclasses import replace

import narrow_products
import numpy as np
import pytest
from compiled import matrix_product, repeated, run_in_pieces, traced, whole_numbers
from emulation import emulated
from evaluation import evaluate

from compiler.hlo.types import BF16, F32, S32
from compiler.lir.target import TARGETS, common_target, native_target, target_named
from compiler.ops.dot import dot
from compiler.ops.dynamic_slice import dynamic_slice
from compiler.ops.elementwise import converted
from compiler.ops.structure import literal, reshaped, transposed
from compiler.pipeline import compile_program
from compiler.runtime.loader import LoadedProgram

# So that small products take the paths of large ones.
SMALL_CACHES = {
    "l1_bytes": 256,
    "l2_bytes": 4096,
    "min_parallel_cycles": 8,
    "reduce_part_elements": 16,
    "min_reduce_part_rows": 4,
    "min_split_k_elements": 300,
    "min_split_k_part_elements": 16,
    "max_matmul_depth_elements": 200,
    "min_matmul_block_rows": 2,
    "min_repacking_rows": 6,
    "max_block_depth_bytes": 160,
    "max_prefetched_rows": 6,
    "min_block_panels": 1,
    "packed_strip_tiles": 2,
    "min_gemv_elements": 64,
    "min_stream_bytes": 400,
    "streamed_block_bytes": 1024,
}
EMULATED = "x86-64", "x86-64-v3", "x86-64-v3-vnni", "x86-64-v4", "x86-64-v4-bf16", "aarch64-dotprod"
BF16_TARGETS = "x86-64-v4-bf16", "aarch64-bf16"
RUNNABLE = [target for target in TARGETS if native_target().runs(target)]


def check_random(generate, target, seeds):
    small = replace(target, tuning=target.tuning._replace(**SMALL_CACHES))
    for seed in seeds:
        computation, arguments = generate(np.random.default_rng(seed))
        program = compile_program(computation, target=small if seed % 4 else target, verifies=True)
        [result], _ = run_in_pieces(program, arguments, threads=3, at_end=seed % 2)
        expected = evaluate(computation, arguments)
        np.testing.assert_array_equal(result, expected, f"seed {seed}", strict=True)


def product_as(type):
    return lambda a, b: dot(a, b, lhs_contracting_dims=(1,), rhs_contracting_dims=(0,), type=type)


@pytest.mark.parametrize("name", ["native", *BF16_TARGETS])
def test_weights_in_any_storage_give_the_product_of_their_values(name, monkeypatch):
    target = native_target() if name == "native" else emulated(name, monkeypatch)
    check_random(narrow_products.float_product, target, [*range(len(name), 600, 30), 254])


def test_any_field_of_a_word_is_unpacked_exactly():
    check_random(narrow_products.unpacked_product, native_target(), range(1, 80, 2))


@pytest.mark.parametrize("name", ["native", *EMULATED])
def test_products_of_small_integers_are_exact(name, monkeypatch):
    target = native_target() if name == "native" else emulated(name, monkeypatch)
    check_random(narrow_products.integer_product, target, range(len(name), 100, 17))


@pytest.mark.parametrize("name", ["native", *BF16_TARGETS])
def test_narrow_convolutions_in_either_layout_are_exact(name, monkeypatch):
    target = native_target() if name == "native" else emulated(name, monkeypatch)
    check_random(narrow_products.narrow_convolution, target, range(8))


@pytest.mark.parametrize("left, right", [(-128, -128), (255, -128), (255, 255), (-32768, -32768)])
def test_extreme_integers_wrap_and_never_saturate(left, right, monkeypatch):
    a, b = (np.full(d, x, np.min_scalar_type(x)) for d, x in [((13, 64), left), ((64, 19), right)])
    expected = (a.astype(np.int64) @ b.astype(np.int64)).astype(np.int32)
    for target in native_target(), emulated("x86-64-v4-vnni", monkeypatch):
        program = compile_program(traced(product_as(S32), a, b), target=target)
        np.testing.assert_array_equal(LoadedProgram(program).call(a, b)[0], expected, strict=True)


# Each pattern has an instruction's prefix and opcode, and allows any registers.
INSTRUCTIONS = {
    "x86-64-v3": (np.int8, rb"(?:\xc5.|\xc4..)\xf5"),  # vpmaddwd
    "x86-64-v3-vnni": (np.int8, rb"\xc4..\x50"),  # vpdpbusd
    "x86-64-v4-vnni": (np.int8, rb"\x62..[\x40\x48]\x50"),
    "x86-64-v4-bf16": (BF16.dtype, rb"\x62..[\x40\x48]\x52"),  # vdpbf16ps
    "aarch64-dotprod": (np.int8, rb"[\x94-\x97][\x80-\x9f]\x4e"),  # sdot
    "aarch64-bf16": (BF16.dtype, rb"[\xf0-\xff][\x40-\x7f][\x4f\x6e]"),  # bfdot
}


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_the_object_code_of_a_target_has_its_instruction(name):
    (dtype, opcode), target = INSTRUCTIONS[name], target_named(name)
    a, b = np.zeros((60, 64), dtype), np.zeros((64, 64), dtype)
    computation = traced(product_as(S32 if dtype is np.int8 else F32), a, b)
    code = compile_program(computation, target=target).object_code
    assert len(re.findall(opcode, code, re.DOTALL)) >= target.tile_rows * target.tile_vectors


@pytest.mark.parametrize("name", BF16_TARGETS)
def test_only_a_bf16_target_flushes_subnormals_and_all_keep_nan(name, monkeypatch):
    a, b = np.zeros((20, 64), BF16.dtype), np.ones((64, 20), BF16.dtype)
    a[0, 1], a[1, 2], a[2, 3] = 2.0**-130, np.inf, np.nan
    computation, others = traced(product_as(F32), a, b), [x for x in RUNNABLE if not x.extensions]
    for target, first in (others[-1], 2.0**-130), (emulated(name, monkeypatch), 0):
        [result] = LoadedProgram(compile_program(computation, target=target)).call(a, b)
        np.testing.assert_array_equal(result[:4, 7], [first, np.inf, np.nan, 0])


def test_rounding_to_odd_keeps_a_long_sum_accurate(monkeypatch):
    rng, target = np.random.default_rng(0), emulated("aarch64-bf16", monkeypatch)
    a, b = (rng.random(dims).astype(BF16.dtype) for dims in [(13, 20_000), (20_000, 19)])
    program = compile_program(traced(product_as(F32), a, b), target=target)
    [result] = LoadedProgram(program).call(a, b)
    np.testing.assert_allclose(result, a.astype(float) @ b.astype(float), rtol=2e-6)


def test_a_mixed_cluster_gets_the_instructions_that_all_of_it_has():
    def common(*names):
        return common_target(map(target_named, names)).name

    assert common("x86-64-v4-bf16", "x86-64-v4-vnni") == "x86-64-v4-vnni"
    assert common("x86-64-v4-bf16", "x86-64-v4") == "x86-64-v4"
    assert common("x86-64-v4-bf16", "x86-64-v3-vnni") == "x86-64-v3"
    assert common("aarch64-dotprod", "aarch64") == "aarch64"
    assert common("aarch64-bf16", "aarch64-dotprod") == "aarch64-dotprod"


@pytest.mark.parametrize("rows", [1, 2, 5, 40])
@pytest.mark.parametrize("kind", ["floats", "grouped", "nibbles"])
def test_a_loop_holds_no_widened_copy_of_its_weights(kind, rows):
    rng, side = np.random.default_rng(rows), 1024
    depth_axis, x = rows % 2, whole_numbers(rows, side)
    arrays, make = narrow_products.weights(rng, kind, (side, side), depth_axis, F32)

    def body(x, *stored):
        def step(trip, x, *stored):
            return matrix_product(
                x, transposed(make(*stored), (depth_axis, 1 - depth_axis))
            ), *stored

        return repeated(30, step, x, *stored)[0]

    assert compile_program(traced(body, x, *arrays)).arena_bytes() < side * side


@pytest.mark.parametrize("rows", [1, 20])
def test_a_scan_reads_each_layer_where_it_lies(rows):
    x, layers = whole_numbers(rows, 640), whole_numbers(2, 640, 640, dtype=np.int8)

    def body(x, layers):
        def step(trip, x, layers):
            zero = literal(np.int32(0))
            w = dynamic_slice(layers, trip, zero, zero, dynamic_slice_sizes=(1, 640, 640))
            return matrix_product(x, converted(reshaped(w, (640, 640)), F32)), layers

        return repeated(2, step, x, layers)[0]

    program = compile_program(traced(body, x, layers))
    assert program.temporary_bytes < 640 * 640 // 2
    np.testing.assert_array_equal(
        LoadedProgram(program).call(x, layers)[0], x @ layers[0] @ layers[1]
    )


@pytest.mark.parametrize("kind", ["nibbles", "halves", "shifts"])
def test_a_scan_unpacks_the_nibbles_of_each_layer_as_it_multiplies(kind):
    rng, zero = np.random.default_rng(0), literal(np.int32(0))
    arrays, make = narrow_products.weights(rng, kind, (512, 512), 1, F32)
    x, stacks = whole_numbers(4, 512), [np.stack([y] * 3) for y in arrays]

    def step(trip, total, x, *stacks):
        sizes = [(1, *y.shape) for y in arrays]
        layer = (
            reshaped(dynamic_slice(y, trip, zero, zero, dynamic_slice_sizes=dims), dims[1:])
            for y, dims in zip(stacks, sizes)
        )
        return total + matrix_product(x, transposed(make(*layer), (1, 0))), x, *stacks

    computation = traced(lambda x, *stacks: repeated(3, step, x, x, *stacks)[0], x, *stacks)
    program = compile_program(computation)
    assert program.temporary_bytes < 512 * 512 // 4
    [result] = LoadedProgram(program).call(x, *stacks)
    np.testing.assert_array_equal(result, evaluate(computation, [x, *stacks]))


def test_a_long_inner_product_with_narrow_weights_stays_accurate():
    x, w = np.full((1, 1 << 18), 0.1, np.float32), np.ones((16, 1 << 18), np.int8)

    def body(x, w):
        return matrix_product(x, transposed(converted(w, F32), (1, 0)))

    [result] = LoadedProgram(compile_program(traced(body, x, w))).call(x, w)
    np.testing.assert_allclose(result, x.sum(dtype=np.float64), rtol=1e-5)
