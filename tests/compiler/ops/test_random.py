"""The random ops: XLA's bits, the distributions, and the independence of streams."""

import jax
import numpy as np
import pytest
from compiled import run
from evaluation import evaluate, evaluate_replicas
from jax import lax
from scipy import stats

from compiler.errors import InvalidArgumentError
from compiler.evaluator import is_constant
from compiler.hlo.shape import Shape
from compiler.hlo.types import BF16, F16, F32, F64, S8, S32, S64, U8, U16, U32, U64
from compiler.ops.control import while_
from compiler.ops.elementwise import compared
from compiler.ops.movement import concatenated, sliced
from compiler.ops.random import rng, rng_bit_generator
from compiler.ops.structure import computation_of, full, literal, member, scalar, tuple_

COUNT = 20_000
UNLIKELY = 1e-4  # seeds are fixed, so a test that passes once always does
STATE = np.array([0x0123456789ABCDEF, 2**64 - 3], np.uint64)  # the counter is about to carry


def draw(type, a, b, distribution="rng_uniform", count=COUNT):
    shape = Shape(type, [count])
    return rng(scalar(type, a), scalar(type, b), distribution=distribution, shape=shape)


def drawn(*arguments, seed=1, **options):
    return evaluate(computation_of("draw", lambda: draw(*arguments, **options)), seed=seed)


def generator(algorithm, state, bits):
    state = Shape(U64, state.shape)
    shape = Shape.tuple_of(state, bits)
    return computation_of(
        "bits", lambda x: rng_bit_generator(x, algorithm=algorithm, shape=shape), state
    )


@pytest.mark.parametrize("algorithm", lax.RandomAlgorithm, ids=lambda a: a.name)
@pytest.mark.parametrize(
    ("type", "dims"),
    [(U32, ()), (U32, (3, 5)), (U32, (3, 4, 6)), (U64, (7,)), (U16, (9,)), (U8, (2, 3))],
    ids=str,
)
def test_the_bits_and_next_state_are_those_of_xla(algorithm, type, dims):
    with jax.enable_x64():
        want = lax.rng_bit_generator(STATE, dims, type.dtype, algorithm=algorithm)
    program = generator(algorithm.name.lower(), STATE, Shape(type, dims))
    for got in evaluate(program, [STATE]), run(program, STATE):
        for ours, theirs in zip(got, want, strict=True):
            np.testing.assert_array_equal(ours, np.asarray(theirs), strict=True)


def test_philox_with_a_whole_counter_gives_its_published_answer():
    state = np.full(3, 2**64 - 1, np.uint64)
    following, bits = evaluate(generator("rng_philox", state, Shape(U32, [4])), [state])
    assert bits.tolist() == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
    assert following.tolist() == [2**64 - 1, 0, 0]


@pytest.mark.parametrize("algorithm", ["rng_philox", "rng_three_fry"])
def test_no_bits_leave_the_state_as_it_is(algorithm):
    following, bits = evaluate(generator(algorithm, STATE, Shape(U32, [3, 0])), [STATE])
    assert (following.tolist(), bits.shape) == (STATE.tolist(), (3, 0))


@pytest.mark.parametrize(
    ("type", "a", "b"), [(F16, 0, 1), (F32, -2, 3), (F32, -3e38, 3e38), (F64, 5, 5.5)], ids=str
)
def test_uniform_floats_fill_their_interval(type, a, b):
    x = drawn(type, a, b).astype(np.float64)
    assert a <= x.min() and x.max() < b
    assert stats.kstest(x, stats.uniform(a, b - a).cdf).pvalue > UNLIKELY


@pytest.mark.parametrize(
    ("type", "a", "b"), [(S8, -128, 127), (U8, 3, 4), (S32, -3, 4), (BF16, 128, 132)], ids=str
)
def test_each_of_a_few_values_is_equally_likely(type, a, b):
    values, counts = np.unique(drawn(type, a, b).astype(np.int64), return_counts=True)
    assert values.tolist() == list(range(a, b))
    assert b - a == 1 or stats.chisquare(counts).pvalue > UNLIKELY


@pytest.mark.parametrize(("type", "a"), [(U32, 0), (U64, 0), (S64, -(2**63))], ids=str)
def test_a_span_near_the_types_own_has_no_bias(type, a):
    span = 3 << type.bits - 2
    x = drawn(type, a, a + span).astype(object) - a
    for classes in x % 3, x * 3 // span:
        assert stats.chisquare(np.bincount(classes.astype(int), minlength=3)).pvalue > UNLIKELY


@pytest.mark.parametrize("type", [F16, F32, F64], ids=str)
def test_normal_numbers_have_their_mean_and_deviation(type):
    x = drawn(type, 1, 2, "rng_normal").astype(np.float64)
    assert stats.kstest(x, stats.norm(1, 2).cdf).pvalue > UNLIKELY


def test_seeds_replicas_draws_and_neighbours_are_independent():
    twice = computation_of("twice", lambda: tuple_(draw(F32, 0, 1), draw(F32, 0, 1)))
    runs = [evaluate_replicas(twice, [()] * 3, seed=seed) for seed in (0, 1, 0)]
    np.testing.assert_array_equal(runs[0], runs[2])
    streams = np.reshape(runs[:2], (-1, COUNT))
    correlations = np.corrcoef([*streams, *np.roll(streams, 1, axis=1)])
    assert abs(correlations - np.eye(len(correlations))).max() < 4.5 / np.sqrt(COUNT)


def test_compiled_code_draws_the_evaluators_numbers():
    def body():
        uniform = [draw(type, 1, 100, count=33) for type in (S8, U64, BF16, F32, F64)]
        return tuple_(*uniform, draw(F32, 0, 1, count=0), draw(F64, 1, 2, "rng_normal", count=33))

    program, seed = computation_of("draws", body), 2**63 + 5
    (*uniform, normal), (*want, want_normal) = run(program, seed=seed), evaluate(program, seed=seed)
    for ours, theirs in zip(uniform, want, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    np.testing.assert_allclose(normal, want_normal, rtol=0, atol=1e-14)


def test_the_stream_advances_in_a_loop():
    def step(state):
        history = concatenated([sliced(member(state, 1), 0, 1, 9), draw(F64, 0, 1, count=1)], 0)
        return tuple_(member(state, 0) + 1, history)

    shape = Shape.tuple_of(Shape(S32), Shape(F64, [9]))
    more = computation_of("more", lambda state: compared(member(state, 0), 9, "LT"), shape)
    loop = while_(full(shape, 0), condition=more, body=computation_of("step", step, shape))
    program = computation_of("loop", lambda: member(loop, 1))
    history = run(program, seed=3)
    assert len(set(history)) == 9
    np.testing.assert_array_equal(history, evaluate(program, seed=3))


def test_a_draw_is_never_a_constant():
    assert not is_constant(draw(F32, 0, 1))


def test_bad_operands_are_named():
    with pytest.raises(InvalidArgumentError, match=r"rng_normal cannot make s32"):
        draw(S32, 0, 1, "rng_normal")
    with pytest.raises(InvalidArgumentError, match=r"must be f32\[\], got f32\[\] and f64\[\]"):
        rng(scalar(F32, 0), scalar(F64, 1), distribution="rng_uniform", shape=Shape(F32, [2]))
    with pytest.raises(InvalidArgumentError, match=r"u64\[2\] or u64\[3\], got u32\[4\]"):
        rng_bit_generator(literal(np.zeros(4, np.uint32)), shape=Shape(U32, [2]))
    with pytest.raises(InvalidArgumentError, match=r"the result must be \(u64\[2\], integers"):
        rng_bit_generator(literal(STATE), shape=Shape(U32, [2]))
