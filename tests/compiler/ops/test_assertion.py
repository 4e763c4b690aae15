"""Assertions: what they raise, and that the code around them is compiled as it is without them."""

import numpy as np
import pytest
from compiled import opcodes, optimised, run
from evaluation import evaluate

import replica
from compiler.pipeline import compile_program
from replica.frontend.tracer.checks import require, require_within
from replica.frontend.tracer.tracing import trace


def below_ten(x):
    require_within(x, -2, 10, "{} is outside")
    return x + 1


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "u1", "u8"])
def test_the_error_names_the_line_and_a_value_outside(dtype):
    computation = trace(below_ten, np.zeros(33, dtype)).computation
    line, limits = below_ten.__code__.co_firstlineno + 1, np.iinfo(dtype)
    x = np.arange(33).astype(dtype) % 10
    for each in computation, replica.parse_hlo(computation.as_hlo_text()):
        np.testing.assert_array_equal(run(each, x)[0], x + 1)
        for bad in {10, limits.max, *([-3, limits.min] if limits.min else [])}:
            given = np.append(x[1:], np.array(bad, dtype))
            with pytest.raises(IndexError, match=rf"test_assertion.py:{line}\): {bad} is outside"):
                run(each, given)
            with pytest.raises(replica.OutOfRangeError, match=f"{bad} is outside"):
                evaluate(each, [given])


def test_a_loop_in_registers_reports_the_trip_that_failed():
    count = replica.jit(lambda n: replica.while_loop(lambda i: i < n, below_ten, np.int32(0)))
    assert count(10) == 10
    with pytest.raises(replica.OutOfRangeError, match="10 is outside"):
        count(1000)


def test_a_branch_that_is_not_taken_asserts_nothing():
    choose = replica.jit(lambda x: replica.cond(x < 10, below_ten, lambda x: -x, x))
    assert [choose(3), choose(30)] == [4, -30]


def test_repeated_and_known_assertions_are_dropped():
    def function(x):
        return below_ten(x), below_ten(x), below_ten(replica.asarray(3))

    assert len(compile_program(trace(function, np.int32(0)).computation).sites) == 1


def test_collectives_combine_across_an_assertion_that_does_not_need_them():
    def function(x, y):
        first = replica.psum(x)
        require(y > 0, replica.DomainError, "not positive")
        return first, replica.psum(y)

    names = opcodes(optimised(trace(function, 1.0, 2.0, replicas=2).computation, replicas=2))
    assert [name for name in names if name in ("assert", "all-reduce")] == ["assert", "all-reduce"]


def test_a_malformed_assertion_is_refused():
    text = trace(below_ten, np.int32(0)).computation.as_hlo_text()
    with pytest.raises(replica.InvalidArgumentError, match="backend_config"):
        replica.parse_hlo(text.replace('"message"', '"text"'))
