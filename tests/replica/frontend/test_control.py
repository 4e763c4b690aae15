"""Loops and branches, with closures over traced values."""

import numpy as np
import pytest
from traced_cases import assert_same, sample

from replica import cond, jit, scan, while_loop


def test_while_loop_closes_over_values_in_its_condition_and_its_body():
    def collatz(start, end, factor):
        def step(state):
            n = state["n"]
            return {
                "n": cond(n % 2, lambda: factor * n + 1, lambda: n // 2),
                "steps": state["steps"] + 1,
            }

        return while_loop(lambda state: state["n"] != end, step, {"n": start, "steps": 0})["steps"]

    steps = jit(collatz)
    assert [steps(27, 1, 3), steps(1, 1, 3), steps(16, 4, 3)] == [111, 0, 2]


def test_python_numbers_in_the_state_take_the_type_that_they_meet():
    x = np.float32([1, 2, 3])
    result = while_loop(
        lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + x.sum() * s[0], s[1]), (0, 0, 0.0)
    )
    assert_same(result, (3, np.float32(18), np.float32(6)))


def test_the_state_can_be_assigned_in_place():
    def fibonacci(table):
        def step(state):
            n, values = state
            values[n] = values[n - 1] + values[n - 2]
            return n + 1, values

        return while_loop(lambda state: state[0] < len(table), step, (2, table))[1], table

    assert_same(jit(fibonacci)(np.ones(7, int)), [np.array([1, 1, 2, 3, 5, 8, 13])] * 2)


@pytest.mark.parametrize("length", [0, 1, 7])
@pytest.mark.parametrize("reverse", [False, True])
def test_scan_carries_and_stacks(length, reverse):
    x, order = sample("f4", length, 3), -1 if reverse else 1

    def step(total, row):
        return total + row["x"], [total + row["x"], row["n"] > 2]

    result = scan(step, np.zeros(3, "f4"), {"x": x, "n": np.arange(length)}, reverse=reverse)
    assert_same(result, (x.sum(0), [x[::order].cumsum(0)[::order], np.arange(length) > 2]))


def test_closures_reach_through_several_levels():
    def table(a, b, scale):
        def row(_, x):
            return None, scan(
                lambda _, y: (None, cond(x > y, lambda: x * scale, lambda: y + a[0])), None, b
            )[1]

        return scan(row, None, a)[1]

    a, b = sample("f8", 3), sample("f8", 4)
    assert_same(jit(table)(a, b, 10.0), np.where(a[:, None] > b, a[:, None] * 10, b + a[0]))


def test_cond_runs_only_the_chosen_branch():
    def endless(x):
        return {"y": while_loop(lambda y: y == y, lambda y: y, x)}

    assert_same(cond(False, endless, lambda x: {"y": 0}, np.float32(1)), {"y": np.float32(0)})
