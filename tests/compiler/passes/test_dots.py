"""How dots are arranged before they become matmuls."""

from dataclasses import replace

import numpy as np
import pytest
from compiled import (
    assert_exact,
    matrix_product,
    optimised,
    repeated,
    run_in_pieces,
    traced,
    whole_numbers,
)

from compiler.lir.target import native_target
from compiler.matmul_tiling import is_contiguous
from compiler.ops.control import while_
from compiler.ops.dot import dot
from compiler.ops.internal import matmul, stored
from compiler.pipeline import compile_program
from compiler.runtime.loader import LoadedProgram


def matmuls(computation):
    return [x for x in computation.instructions if x.op is matmul]


def test_the_axes_of_a_sum_are_taken_in_the_order_of_memory():
    def body(a, b):
        return dot(a, b, lhs_contracting_dims=(2, 0), rhs_contracting_dims=(1, 0))

    arrays = whole_numbers(5, 33, 16), whole_numbers(5, 16, 40)
    [product] = matmuls(optimised(traced(body, *arrays)))
    assert is_contiguous(product.operands[0], 2, 16)
    assert_exact(body, *arrays)


def test_matrices_that_are_interleaved_along_their_batch():
    def body(a, b):
        axes = {"lhs_contracting_dims": (1,), "rhs_contracting_dims": (0,)}
        return dot(a, b, lhs_batch_dims=(2,), rhs_batch_dims=(2,), **axes)

    assert_exact(body, whole_numbers(17, 9, 32), whole_numbers(9, 19, 32))


def gram(x, axis):
    return dot(x, x, lhs_contracting_dims=(axis,), rhs_contracting_dims=(axis,))


@pytest.mark.parametrize(
    "dims, axis, dtype",
    [((193, 297), 1, "f4"), ((601, 403), 0, "f4"), ((290, 257), 0, "f8"), ((70, 16384), 1, "f8")],
)
def test_a_symmetric_product_has_the_bits_of_the_whole_from_one_triangle(dims, axis, dtype):
    x, target = np.random.default_rng(0).standard_normal(dims, dtype), native_target()
    x[5, 7], x[60, 3] = np.inf, -0.0
    computation = traced(lambda x: gram(x, axis), x)
    assert all(each["lower"] for each in matmuls(optimised(computation)))
    [got], _ = run_in_pieces(compile_program(computation), [x], threads=3)
    never = replace(target, tuning=target.tuning._replace(mirror_cost=1 << 20))
    [whole] = LoadedProgram(compile_program(computation, target=never)).call(x)
    np.testing.assert_array_equal(got, whole)
    np.testing.assert_allclose(got, np.tensordot(x, x, (axis, axis)), rtol=1e-4, atol=1e-3)


def test_symmetric_products_in_a_batch_and_a_square_that_is_not_one():
    def body(x):
        axes = {"lhs_contracting_dims": (2,), "rhs_contracting_dims": (2,)}
        return dot(x, x, lhs_batch_dims=(0,), rhs_batch_dims=(0,), **axes)

    assert_exact(body, whole_numbers(3, 101, 300))
    assert_exact(lambda x: matrix_product(x, x), whole_numbers(201, 201))


def test_a_shallow_product_is_tiled_if_it_is_stored_and_keeps_its_bits():
    a, b = (np.random.default_rng(0).standard_normal(d, "f4") for d in [(401, 3), (3, 403)])
    alone, negated = traced(matrix_product, a, b), traced(lambda *x: -matrix_product(*x), a, b)
    assert [len(matmuls(optimised(x))) for x in (alone, negated)] == [1, 0]
    [tiled], [fused] = (LoadedProgram(compile_program(x)).call(a, b) for x in (alone, negated))
    np.testing.assert_array_equal(tiled, -fused)
    np.testing.assert_allclose(tiled, a @ b, atol=1e-5)


def test_a_loop_packs_its_large_weights_once():
    def body(x, w):
        return repeated(2, lambda trip, x, w: (matrix_product(x, w), w), x, w)[0]

    arrays = whole_numbers(20, 411), whole_numbers(411, 411)
    computation = optimised(traced(body, *arrays))
    [loop] = (x for x in computation.instructions if x.op is while_)
    assert any(x.op is stored for x in computation.instructions)
    assert not any(x.op is stored for x in loop["body"].instructions)
    assert_exact(body, *arrays)


@pytest.mark.parametrize("rows", [1, 8, 128])
def test_a_layer_has_work_for_96_threads_and_the_same_bits_from_any(rows):
    rng = np.random.default_rng(rows)
    x, w = (rng.standard_normal(dims, np.float32) for dims in [(rows, 768), (768, 3072)])
    program = compile_program(traced(matrix_product, x, w))
    [divided], trips = run_in_pieces(program, [x, w], threads=3)
    assert trips >= 96
    assert divided.tobytes() == LoadedProgram(program).call(x, w)[0].tobytes()
