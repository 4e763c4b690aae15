import numpy as np
import pytest
from compiled import (
    assert_exact,
    matrix_product,
    opcodes,
    optimised,
    planned,
    repeated,
    thunks_of,
    traced,
    whole_numbers,
)
from evaluation import evaluate_replicas

from compiler.memory.plan import KernelThunk
from compiler.ops.communication.collectives import all_reduce
from compiler.ops.control import call, conditional
from compiler.ops.elementwise import add, compared, exponential, log, maximum, tanh
from compiler.ops.movement import padded, sliced
from compiler.ops.reduction import reduce, reduced
from compiler.ops.structure import (
    broadcast_to,
    computation_of,
    literal,
    reducer,
    reshaped,
    scalar,
    summed,
    transposed,
    tuple_,
)

X = whole_numbers(64, 48)


def loop_body(computation):
    [loop] = [x for x in computation.instructions if x.op.name == "while"]
    return loop["body"]


def test_calls_are_inlined_and_repeats_merged():
    inner = traced(tanh, X)
    result = optimised(traced(lambda x: call(x, to_apply=inner) + tanh(x), X))
    assert opcodes(result) == ["parameter", "tanh", "add"]


def test_movements_that_cancel_vanish():
    def there_and_back(x):
        return reshaped(reshaped(transposed(transposed(x, (1, 0)), (1, 0)), [3, 1024]), [64, 48])

    assert opcodes(optimised(traced(there_and_back, X))) == ["parameter"]


def test_constants_fold_whatever_their_rank():
    result = optimised(traced(lambda: literal(np.int32([2])) * literal(np.int32([3]))))
    assert result.root["literal"].array.tolist() == [6]


def test_overflow_is_not_simplified_away():
    assert_exact(lambda x: log(exponential(x)), np.float32([1000, 0]))


def test_invariant_work_leaves_a_loop():
    def body(x, w):
        return repeated(20, lambda trip, x, w: [x + tanh(w), w], x, w)[0]

    result = optimised(traced(body, X, X))
    assert "tanh" in opcodes(result)
    assert "tanh" not in opcodes(loop_body(result))


def test_a_member_that_a_loop_passes_through_is_its_initial_value():
    def body(x):
        moved, same = repeated(20, lambda trip, a, b: [a + b, b], x, x * 2)
        return tuple_(moved, summed(same, [1]))

    assert_exact(body, X)


def test_a_short_elementwise_loop_becomes_one_kernel():
    plan = planned(lambda x: repeated(5, lambda trip, x: [x * x + 1], x)[0], X)
    assert len(plan.thunks) == 1


def test_a_reducer_may_branch():
    def larger(a, b):
        same = computation_of("same", lambda x: x, a.shape)
        return conditional(
            compared(a, b, "GT"), a, b, true_computation=same, false_computation=same
        )

    def body(x):
        start = scalar(x.shape.type, -9)
        function = computation_of("larger", larger, start.shape, start.shape)
        return reduce(x, start, dimensions=(1,), to_apply=function)

    assert_exact(body, X)


def test_softmax_is_one_kernel_with_no_temporary():
    def softmax(x):
        weights = exponential(x - broadcast_to(reduced(x, maximum, [1]), x.shape.dims, [0]))
        return weights / broadcast_to(summed(weights, [1]), x.shape.dims, [0])

    plan = planned(softmax, whole_numbers(512, 512))
    assert (len(thunks_of(KernelThunk, plan.thunks)), plan.arena_bytes) == (1, 0)


def test_a_product_and_its_epilogue_are_one_kernel():
    plan = planned(lambda x, w: tanh(matrix_product(x, w) + 1), whole_numbers(512, 64), X)
    assert (len(plan.thunks), plan.arena_bytes) == (1, 0)


def test_independent_all_reduces_merge_and_dependent_ones_do_not():
    def body(x):
        total = lambda y: all_reduce(y, to_apply=reducer(add, y.shape.type))  # noqa: E731
        first, second = total(x), total(x * 2)
        return total(first + second) + total(x * 3)

    computation = traced(body, X)
    result = optimised(computation, replicas=2)
    assert [len(x.operands) for x in result.instructions if x.has_effect] == [2, 2]
    arguments = [[X], [X + 1]]
    np.testing.assert_array_equal(*(evaluate_replicas(c, arguments) for c in (result, computation)))


def test_a_long_sum_of_awkward_length_does_not_store_its_terms():
    x = np.zeros(1_000_003, np.float32)
    assert planned(lambda x: summed(exponential(x), [0]), x).arena_bytes < x.nbytes // 100


def test_a_sum_of_many_pads_is_cut_into_small_kernels():
    def body(x):
        return sum(padded(sliced(x, 0, n, n + 1), 0, [(n, 63 - n), (0, 0)]) for n in range(64))

    nests = [nest for thunk in planned(body, X).thunks for nest in thunk.group.nests]
    assert len(nests) > 2
    assert_exact(body, X)


@pytest.mark.parametrize("ending", [lambda x: x + 1, lambda x: matrix_product(x, x)])
def test_a_long_chain_of_shuffles_is_cut_before_its_index_explodes(ending):
    def body(x):
        for dims in [(6, 150), (10, 90), (4, 225)] * 8:
            x = transposed(reshaped(x, dims), (1, 0))
        return ending(reshaped(x, (30, 30)))

    x = whole_numbers(900)
    assert sum(len(thunk.group.nests) for thunk in planned(body, x).thunks) >= 8
    assert_exact(body, x)


def in_blocks(x):
    return summed(reshaped(padded(reshaped(x, [64 * 48]), 0, [(0, 28)]), [31, 100]), [1])


def in_rows(x):
    return summed(reshaped(padded(x, 0, [(0, 6), (0, 0)]), [7, 10, 48]), [1])


@pytest.mark.parametrize(
    ("body", "inlined", "is_stored"),
    [
        (in_blocks, "pad", True),
        (in_rows, "pad", False),
        (lambda x: reshaped(transposed(x, (1, 0)), [1024, 3]) + 1, "transpose", True),
        (lambda x: reshaped(transposed(x, (1, 0)), [48, 8, 8]) + 1, "transpose", False),
        (lambda x: padded(reshaped(transposed(x, (1, 0)), [3072]), 0, [(3, 0)]), "transpose", True),
    ],
)
def test_what_a_reshape_would_keep_from_vectors_is_stored(body, inlined, is_stored):
    members = [x.op.name for thunk in planned(body, X).thunks for x in thunk.group.members]
    assert (inlined in members) == is_stored
    assert_exact(body, X)
