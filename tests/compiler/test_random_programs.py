"""Compiled code gives exactly the evaluator's result on random programs."""

import random

from hypothesis import HealthCheck, given, note, settings
from hypothesis import strategies as st
from opcode_rows import assert_close
from random_programs import random_program

from compiler.evaluator import evaluate
from compiler.runner import run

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
