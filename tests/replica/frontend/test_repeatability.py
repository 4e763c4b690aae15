"""A function whose one trace cannot stand for all its calls or trips is refused."""

import argparse
import collections
import functools
import itertools
import os
import queue
import random
import threading

import numpy as np
import pandas as pd
import pytest
from traced_cases import assert_same

import replica
from replica import jit

X = np.arange(3.0)


def test_a_draw_that_a_library_makes_from_numpys_shared_generator_is_refused():
    rows = pd.Series(np.arange(1000.0))
    with pytest.raises(
        replica.InvalidArgumentError, match=r"test_repeatability.py:\d+: random numbers"
    ):
        jit(lambda x: x + rows.sample(3).to_numpy())(X)


GENERATOR, LEGACY = np.random.default_rng(0), np.random.RandomState(0)
normal = np.random.normal


@pytest.mark.parametrize(
    "draw",
    [
        lambda x: x + np.random.normal(),
        lambda x: x + normal(size=3),
        lambda x: x if np.random.rand() < 0.5 else -x,
        lambda x: x[GENERATOR.permutation(3)],
        lambda x: x + GENERATOR.spawn(1)[0].random(),
        lambda x: x + LEGACY.randn(),
        lambda x: x + np.random.default_rng().integers(2),
        lambda x, seed=None: x + np.random.default_rng(seed).random(),
        lambda x: x + random.random(),
        lambda x: x + os.urandom(1)[0],
    ],
)
def test_random_numbers_drawn_in_python_are_refused(draw):
    words = rf"test_repeatability.py:{draw.__code__.co_firstlineno}: .*replica\.random"
    for function in draw, replica.grad(lambda x: draw(x) @ x):
        with pytest.raises(replica.InvalidArgumentError, match=words):
            jit(function)(X)


def draws_in_a_loop(x):
    generator = np.random.default_rng(0)
    return replica.scan(lambda x, _: (x + generator.random(), None), x, length=3)


def counts_in_a_loop(x):
    clock = {"now": 0.0}

    def body(x):
        clock["now"] += 0.5
        return x + clock["now"]

    return replica.while_loop(lambda x: x[0] < 5, body, x)


def counts_its_trips(x):
    trips = 0

    def body(x):
        nonlocal trips
        trips += 1
        return x + 1

    return replica.while_loop(lambda x: x[0] < 5, body, x), trips


def sets_a_flag_in_a_branch(x):
    is_negative = False

    def flip(x):
        nonlocal is_negative
        is_negative = True
        return -x

    return replica.cond(x[0] < 0, flip, lambda x: x, x), is_negative


def counts_its_trips_in_a_dict(x):
    counts = {"trips": 0}

    def step(x, _):
        counts["trips"] += 1
        return x + 1, None

    return replica.scan(step, x, length=3)[0] / counts["trips"]


def fills_an_array_in_a_branch(x):
    w = np.zeros(3)
    replica.cond(x[0] < 0, lambda: w.fill(1), lambda: None)
    return x + w


def counts_in_a_condition(x):
    counter = itertools.count()
    return replica.while_loop(lambda x: x[0] + next(counter) < 9, lambda x: x + 1, x)


@pytest.mark.parametrize(
    "function",
    [
        draws_in_a_loop,
        counts_in_a_loop,
        counts_its_trips,
        sets_a_flag_in_a_branch,
        counts_its_trips_in_a_dict,
        fills_an_array_in_a_branch,
        counts_in_a_condition,
    ],
)
def test_a_loop_or_branch_that_advances_python_state_is_refused(function):
    with pytest.raises(
        replica.InvalidArgumentError, match=r"test_repeatability.py:\d+: .*(key|state|return)"
    ):
        jit(function)(X)


LOG, COUNT = [], 0


def count():
    global COUNT
    COUNT += 1


class Meter:
    def __init__(self):
        self.seen = []

    def note(self):
        self.seen.append(1)

    @functools.cached_property
    def scale(self):
        return 2.0


CONSTRUCTS = {
    "scan": lambda effect, x: replica.scan(lambda x, _: (effect(x), None), x, length=3)[0],
    "while_loop": lambda effect, x: replica.while_loop(lambda x: x[0] < 5, effect, x),
    "cond": lambda effect, x: replica.cond(x[0] < 1, effect, lambda x: x, x),
}


@pytest.mark.parametrize("construct", CONSTRUCTS)
@pytest.mark.parametrize(
    ("statement", "name"),
    [
        ("rows.append(1)", "rows"),
        ("rows.append(x)", "rows"),
        ("LOG.append(1)", "LOG"),
        ("count()", "COUNT"),
        ("table['new'] = 'text'", "table"),
        ("table['inner'].add(1)", "table"),
        ("del table['inner']", "table"),
        ("line.popleft()", "line"),
        ("mailbox.put(1)", "mailbox"),
        ("meter.note()", "seen"),
        ("meter.flag = True", "flag"),
        ("setattr(meter, 'fl' + str(1), True)", "meter"),
        ("array[0] = 1", "array"),
    ],
)
def test_a_change_to_an_outer_object_is_refused_by_name(construct, statement, name):
    names = {"LOG": LOG, "count": count, "meter": Meter(), "array": np.zeros(2), "rows": []}
    names |= {"table": {"inner": set()}, "line": collections.deque([1, 2])}
    names["mailbox"] = queue.Queue()
    exec(f"def effect(x):\n    {statement}\n    return x + 1", names)
    words = rf"test_repeatability.py:\d+: {construct}: .* changes '{name}' .*return the value"
    with pytest.raises(replica.InvalidArgumentError, match=words):
        CONSTRUCTS[construct](names["effect"], X)


@pytest.mark.parametrize("construct", CONSTRUCTS)
def test_caches_and_a_functions_own_objects_may_change(construct):
    meter, offset = Meter(), functools.cache(lambda: 1.0)

    def effect(x):
        import colorsys

        own = Meter()
        own.note()
        return x + offset() * meter.scale * len(own.seen) * colorsys.ONE_THIRD * 3

    assert CONSTRUCTS[construct](effect, X)[0] == (2 if construct == "cond" else 6)


def test_run_steps_refuses_a_step_that_would_go_stale():
    options, batches, memo = argparse.Namespace(rate=1.0, log=[]), itertools.count(), {}

    def step(total, batch, mask):
        rate = memo.setdefault("one", 1) * options.rate
        return total + rate * (len(options.log) >= 0), total

    def decay(number, total):
        options.rate *= 0.5

    with replica.local_cluster(1) as client:
        logged = client.run_steps(step, 0.0, 5, callback=lambda n, _: options.log.append(n))
        assert logged[0] == 5
        with pytest.raises(replica.FailedPreconditionError, match="keep it in the state"):
            client.run_steps(step, 0.0, 5, callback=decay)
        with pytest.raises(replica.InvalidArgumentError, match="traced once for all trips"):
            client.run_steps(lambda s, b, m: (s + next(batches), None), 0.0, 5)
        with pytest.raises(replica.InvalidArgumentError, match=r"replica\.random"):
            client.run_steps(lambda s, b, m: (s + np.random.normal(), None), 0.0, 5)


def test_a_seeded_generator_of_its_own_and_draws_by_other_threads_are_no_fault():
    def function(x, key):
        other = threading.Thread(target=loader)
        other.start(), other.join()
        fixed = np.random.default_rng(1).random(3) + np.random.RandomState(2).rand(3)
        return x * fixed + replica.random.normal(key, (3,), np.float64)

    loader = eval("lambda: __import__('numpy').random.normal()", {})
    key = replica.random.key(0)
    assert_same(jit(function)(X, key), function(X, key))
