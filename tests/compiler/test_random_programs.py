"""Compiled code gives exactly the evaluator's result on random programs."""

import random

import numpy as np
from compiled import run
from evaluation import evaluate
from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from opcode_rows import assert_close
from random_programs import random_program

from compiler.builder import Builder
from compiler.hlo.shape import Shape
from compiler.ops.elementwise import compared
from compiler.ops.structure import computation_of, member, members, tuple_

seeded = settings(
    derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def check(computation, arguments):
    note(computation.as_hlo_text())
    before = tuple(argument.copy() for argument in arguments)
    assert_close(run(computation, *arguments), evaluate(computation, before))
    assert_close(tuple(arguments), before)


@settings(seeded, max_examples=60)
@given(st.randoms(use_true_random=False), st.integers(1, 6))
def test_short_programs_with_every_choice_shrinkable(choices, steps):
    check(*random_program(choices, steps))


@settings(seeded, max_examples=40)
@given(st.integers(0, 2**32), st.integers(6, 20))
def test_long_programs(seed, steps):
    check(*random_program(random.Random(seed), steps))


def test_a_member_that_a_loop_passes_through_can_be_reduced_after_it():
    def step(state):
        count, total, fixed = members(state)
        return tuple_(count + 1, total + fixed, fixed)

    b, given = Builder("loop"), np.arange(192, dtype=np.int32).reshape(12, 16)
    x = b.parameter(0, Shape("s32", given.shape))
    state = b.tuple(np.int32(0), x, x + x)
    test = computation_of("test", lambda s: compared(member(s, 0), 30, "LT"), state.shape)
    _, total, fixed = members(b.while_(test, computation_of("step", step, state.shape), state))
    b.tuple(b.reduce(fixed, 0, "maximum", [0]), total)
    assert_close(run(b.build(), given), (2 * given[-1], 61 * given))
