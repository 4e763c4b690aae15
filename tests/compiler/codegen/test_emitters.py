import ml_dtypes
import numpy as np
import pytest
from compiled import (
    assert_exact,
    matrix_product,
    opcodes,
    planned,
    repeated,
    run_in_pieces,
    traced,
    whole_numbers,
)

from compiler.hlo.attributes import WindowDimension
from compiler.hlo.types import S8, S32, U64
from compiler.lir.target import TARGETS, native_target
from compiler.ops.convolution import convolution, labelled
from compiler.ops.dot import dot
from compiler.ops.dynamic_slice import dynamic_slice, dynamic_update_slice
from compiler.ops.elementwise import add, converted, exponential, maximum, tanh
from compiler.ops.indexing.ordering import argsort
from compiler.ops.movement import concatenated, padded, sliced
from compiler.ops.pooling.records import reduce_window
from compiler.ops.reduction import reduced
from compiler.ops.structure import broadcast_to, reducer, scalar, summed, transposed, tuple_
from compiler.passes.simplify import simplify
from compiler.pipeline import compile_program
from compiler.runtime.loader import LoadedProgram


@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(7, 9, 33), (8, 5, 31), (130, 70, 129), (33, 1100, 200), (601, 600, 257), (9, 16384, 17)],
)
@pytest.mark.parametrize("transposes", [(0, 0), (1, 0), (0, 1)], ids=str)
def test_products_of_awkward_sizes_in_any_layout(m, k, n, transposes):
    sizes = zip([(m, k), (k, n)], transposes)
    a, b = (
        whole_numbers(*(dims[::-1] if is_transposed else dims)) for dims, is_transposed in sizes
    )
    axes = {"lhs_contracting_dims": (1 - transposes[0],), "rhs_contracting_dims": (transposes[1],)}
    assert_exact(lambda a, b: dot(a, b, **axes) + 1, a, b)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, ml_dtypes.bfloat16, np.float64, np.complex64])
def test_products_of_other_types(dtype):
    assert_exact(matrix_product, *(whole_numbers(*d, dtype=dtype) for d in [(19, 23), (23, 37)]))


@pytest.mark.parametrize("depth", [258, 1024, 1025, 5000, 20_000])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("result", [S8, S32, U64], ids=str)
def test_products_of_the_largest_bytes_are_exact(depth, dtype, result):
    extreme = np.iinfo(dtype).min or np.iinfo(dtype).max
    a, b = np.full((7, depth), extreme, dtype), np.full((depth, 17), extreme, dtype)
    a[1:, 0], b[0], b[1:, 1] = 1, 1, 127
    assert_exact(lambda a, b: matrix_product(converted(a, result), converted(b, result)), a, b)


@pytest.mark.parametrize(("batch", "m"), [(5, 20), (3, 131), (6, 256)])
def test_batched_products_share_blocks_with_their_neighbours(batch, m):
    def attend(q, k):
        axes = {f"{side}_batch_dims": (0,) for side in ("lhs", "rhs")}
        scores = dot(q * 2, k, lhs_contracting_dims=(2,), rhs_contracting_dims=(2,), **axes)
        return scores - broadcast_to(reduced(scores, maximum, [2]), scores.shape.dims, [0, 1])

    assert_exact(attend, whole_numbers(batch, m, 24), whole_numbers(batch, 200, 24))


@pytest.mark.parametrize(
    "window", [(3, 2, 1, 2), (4, 2, 2, 2), (1, 0, 1, 2), (5, -1, 4, 3), (2, 3, -2, 4)]
)
@pytest.mark.parametrize("is_reversed", [False, True])
def test_convolution_over_a_dilated_input(window, is_reversed):
    size, low, high, dilation = window
    along = WindowDimension(size, 1, low, high, dilation, 1, is_reversed)
    labels = labelled((0, 3, 1, 2), (2, 3, 0, 1), (0, 1, 2, 3))
    images, kernel = whole_numbers(2, 5, 6, 7), whole_numbers(size, size, 7, 9)
    assert_exact(
        lambda x, k: convolution(x, k, window=(along,) * 2, dim_labels=labels), images, kernel
    )


@pytest.mark.parametrize(
    "size, low, high, dilation, groups",
    [(8, 7, 7, 8, 1), (11, 3, 9, 4, 1), (3, -2, 5, 7, 1), (9, 20, -75, 16, 1), (7, 4, 1, 3, 2)],
)
def test_neighbouring_phases_of_a_dilated_input_share_a_product(size, low, high, dilation, groups):
    window = (WindowDimension(size, 1, low, high, dilation),)
    labels = labelled((0, 2, 1), (1, 2, 0), (1, 0, 2))

    def body(x, k):
        return convolution(x, k, window=window, dim_labels=labels, feature_group_count=groups)

    arguments = whole_numbers(2, 5, 3 * groups), whole_numbers(size, 3, 4)
    assert_exact(body, *arguments)
    products = opcodes(simplify(traced(body, *arguments))).count("dot")
    assert 1 <= products <= 3


@pytest.mark.parametrize("gap", [1, 2, 7])
def test_gaps_in_rows_with_any_edges(gap):
    def pads(x):
        edges = [(0, gap), (gap, 0), (-3, gap + 3), (2 * gap + 3, -gap - 3), (1, 1), (-gap - 2, 0)]
        return tuple_(*(padded(x, 9, [(1, -1, 1), (low, high, gap)]) for low, high in edges))

    assert_exact(pads, whole_numbers(3, 33))


@pytest.mark.parametrize("dims", [(100_003,), (4099, 37), (37, 4099), (3, 700, 300)], ids=str)
def test_long_reductions_along_every_axis(dims):
    def totals(x):
        return tuple_(
            *(summed(x, [d]) for d in range(len(dims))), reduced(x, maximum, range(len(dims)))
        )

    assert_exact(totals, whole_numbers(*dims))


@pytest.mark.parametrize("dims", [(64, 1024), (1031, 300), (536, 4099), (20, 5000)], ids=str)
def test_a_matrix_meets_a_vector_on_either_side(dims):
    def products(a, left, right):
        return tuple_(matrix_product(left, a), matrix_product(a, right))

    assert_exact(products, *(whole_numbers(*d) for d in [dims, (1, dims[0]), (dims[1], 1)]))


@pytest.mark.parametrize("columns", [2, 3, 4])
@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.bfloat16, np.float64, np.complex64])
def test_short_rows_are_made_a_column_at_a_time(columns, dtype):
    def stack(x, y):
        rows = concatenated([x * (n + 1) for n in range(columns)], 2) + y
        return tuple_(rows, summed(rows, [1, 2]), summed(rows * 2, [0]))

    assert_exact(stack, *(np.sign(whole_numbers(2, 37, n, dtype=dtype)) for n in (1, columns)))


def test_adding_to_a_large_box_is_one_pass_that_leaves_the_rest_alone():
    def add_inside(x, y):
        x, corner = x * 2, (scalar(S32, 1), scalar(S32, 2))
        box = dynamic_slice(x, *corner, dynamic_slice_sizes=y.shape.dims)
        return dynamic_update_slice(x, box - y, *corner)

    arguments = whole_numbers(30, 41), whole_numbers(28, 37)
    assert len(planned(add_inside, *arguments).thunks) == 1
    assert_exact(add_inside, *arguments)


@pytest.mark.parametrize("shift", [0, 7, 99, 500])
def test_a_roll_by_a_given_amount_reads_a_stored_copy(shift):
    def roll(x, shift):
        return dynamic_slice(concatenated([x, x], 0), shift, dynamic_slice_sizes=(100,))

    arguments = whole_numbers(100), np.array(shift, np.int32)
    [kernel] = planned(roll, *arguments).thunks
    assert [x.op.name for x in kernel.group.members] == ["concatenate", "dynamic-slice"]
    assert_exact(roll, *arguments)


def test_a_long_sum_keeps_its_accuracy():
    x = np.full(1 << 24, 0.1, np.float32)
    [total] = LoadedProgram(compile_program(traced(lambda x: summed(x, [0]), x))).call(x)
    assert total == pytest.approx(x.sum(dtype=np.float64), rel=1e-5)


@pytest.mark.parametrize(("points", "width"), [(64, 3), (101, 7), (70, 32)])
def test_pairwise_distances_read_a_transposed_copy(points, width):
    def distances(a, b):
        dims = (len(x), points, width)
        offsets = broadcast_to(a, dims, [0, 2]) - broadcast_to(b, dims, [1, 2])
        return summed(offsets * offsets, [2])

    x = whole_numbers(211, width)
    assert_exact(distances, x, whole_numbers(points, width))


@pytest.mark.parametrize("dims", [(70, 150), (8, 4096), (33, 7)], ids=str)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64, np.complex64])
def test_transposes_with_ragged_tiles(dims, dtype):
    assert_exact(lambda x: transposed(x, (1, 0)), whole_numbers(*dims, dtype=dtype))


@pytest.mark.parametrize("axis", [0, 1])
def test_running_sums_in_both_directions(axis):
    def running(x):
        n, zero = x.shape.dims[axis], scalar(x.shape.type, 0)
        wide = WindowDimension(n, low=n - 1), WindowDimension(n, high=n - 1)
        windows = [tuple(w if d == axis else WindowDimension(1) for d in (0, 1)) for w in wide]
        plus = reducer(add, x.shape.type)
        return tuple_(*(reduce_window(x, zero, window=w, to_apply=plus) for w in windows))

    assert_exact(running, whole_numbers(19, 35))


def test_a_concatenation_of_many_parts():
    assert_exact(lambda x: concatenated([x * n for n in range(70)], 1), whole_numbers(3, 2))


def test_an_expression_deeper_than_the_stack():
    def chain(x):
        for n in range(1500):
            x = transposed(x, (1, 0)) + 1 if n % 3 else -x
        return x

    assert_exact(chain, whole_numbers(3, 3))


def network(x, w):
    hidden = tanh(matrix_product(x, w))
    weights = exponential(hidden)
    shares = weights / broadcast_to(summed(weights, [1]), weights.shape.dims, [0])

    def diffuse(trip, u):
        wide = padded(u, 0, [(1, 1), (0, 0)])
        return [u * 0.5 + sliced(wide, 0, 0, u.shape.dims[0]) * 0.25]

    [smooth] = repeated(17, diffuse, shares)
    moments = matrix_product(transposed(x, (1, 0)), smooth)
    order = argsort(converted(hidden, x.shape.type), 1)
    return tuple_(smooth, moments, summed(smooth, [0]), summed(moments, [0, 1]), order)


def test_results_do_not_depend_on_how_threads_divide_the_work():
    rng = np.random.default_rng(0)
    arguments = [rng.standard_normal(dims, np.float32) for dims in [(1103, 300), (300, 333)]]
    program = compile_program(traced(network, *arguments))
    alone, _ = run_in_pieces(program, arguments, threads=1)
    divided, trips = run_in_pieces(program, arguments, threads=3)
    assert trips > 100
    assert [x.tobytes() for x in divided] == [x.tobytes() for x in alone]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)
def test_every_target_builds_and_those_of_this_machine_run(target):
    arguments = whole_numbers(37, 21) / 8, whole_numbers(21, 70) / 8
    program = compile_program(traced(network, *arguments), target=target)
    machine = int.from_bytes(program.object_code[18:20], "little")
    assert machine == {"x86_64": 62, "aarch64": 183}[target.architecture]
    if native_target().runs(target):
        x, w = arguments
        smooth = np.exp(np.tanh(x @ w))
        smooth /= smooth.sum(1, keepdims=True)
        for _ in range(17):
            smooth = smooth * 0.5 + np.pad(smooth, [(1, 0), (0, 0)])[:-1] * 0.25
        np.testing.assert_allclose(LoadedProgram(program).call(x, w)[0], smooth, rtol=1e-5)
