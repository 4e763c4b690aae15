"""Writes into arguments reach the caller, just as when Python runs the function."""

import copy

import jax.numpy as jnp
import numpy as np
import pytest
from traced_cases import PYTHON, assert_same, sample

import replica
from replica import jit


def in_place_operators(r, u, v, n):
    u -= v
    v[1:] *= 2
    np.add(u[0], v[1], out=u[2])
    return u.sum()


def through_views(r, u, v, n):
    u.T[0] = 5
    v.reshape(-1)[::5] += 1
    u[n % 3].fill(2)


def nested_jit(r, u, v, n):
    r.jit(lambda *given: in_place_operators(r, *given))(u[::-1], v, 3)
    return u * 2


def under_a_gradient(r, u, v, n):
    def loss(w, statistics):
        statistics *= 0.5
        w[0] = 1
        return np.sum(w * statistics)

    return r.value_and_grad(loss)(u, v)[0]


def in_one_branch(r, u, v, n):
    def first(a, b):
        a[0] = 7
        return a.sum()

    def second(a, b):
        b += 1
        return a.sum()

    return r.cond(n > 1, first, second, u, v), u + v


def handed_on_by_a_loop(r, u, v, n):
    def body(state):
        trip, x = state
        x[trip % 3] += 1
        return trip + 1, x

    _, same = r.while_loop(lambda state: state[0] < n, body, (0, u))
    same[0, 0] = 9


def double_buffered(r, u, v, n):
    def body(state):
        trip, old, new = state
        new[1:] = old[:-1] + 1
        return trip + 1, new, old

    return r.while_loop(lambda state: state[0] < n, body, (0, u, v))[1] * 2


def double_buffered_scan(r, u, v, n):
    def step(pair, _):
        pair[1][...] = pair[0] * 2
        return pair[::-1], None

    r.scan(step, (u, v), length=3)


def dropped_after_one_trip(r, u, v, n):
    def body(state):
        trip, x = state
        x[0] = trip + 5
        return trip + 1, x * 2

    def step(x, row):
        x += row
        return -x, None

    last = r.while_loop(lambda state: state[0] < n, body, (0, u))[1]
    return last + 0, r.scan(step, v, last, reverse=True)[0]


def rows_of_a_scan(r, u, v, n):
    def step(total, row):
        row -= total
        return total + row[0], None

    return r.scan(step, 0.0, u)[0]


def dict_in_a_loop(r, u, v, n):
    def body(state):
        state["trip"] += 1
        state["u"] = state["u"] + state["v"]
        state["v"] *= 2
        return state

    state = {"trip": 0, "u": u, "v": v}
    r.while_loop(lambda state: state["trip"] < n, body, state)
    return state["u"] + 0


def dict_in_a_branch(r, u, v, n):
    state = {"a": u, "b": v}
    r.cond(n > 1, lambda s: s.update(a=s["b"] * 3), lambda s: None, state)
    return state["a"] + 0


@pytest.mark.parametrize(
    "function",
    [
        in_place_operators,
        through_views,
        nested_jit,
        under_a_gradient,
        in_one_branch,
        handed_on_by_a_loop,
        double_buffered,
        double_buffered_scan,
        dropped_after_one_trip,
        rows_of_a_scan,
        dict_in_a_loop,
        dict_in_a_branch,
    ],
)
def test_the_arguments_end_as_python_leaves_them(function):
    compiled = jit(lambda *arguments: function(replica, *arguments))
    for trips in range(4):
        ours = sample("f8", 3, 4), sample("f8", 3, 4, low=0), trips
        pythons = copy.deepcopy(ours)
        assert_same((compiled(*ours), ours), (function(PYTHON, *pythons), pythons))


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.arange(12.0).reshape(3, 4),
        lambda: np.arange(12.0).reshape(4, 3).T,
        lambda: np.arange(48.0).reshape(6, 8)[::2, ::-2],
        lambda: np.arange(24.0).reshape(3, 8)[:, ::2],
        lambda: np.arange(12.0).reshape(3, 4).astype(">f8"),
    ],
)
def test_the_callers_strides_decide_what_is_a_view(make):
    def function(x):
        x.reshape(-1)[1] = -1
        x.ravel()[2] = -2
        x.T.reshape(-1)[7] = -3
        x[2, 3] = -4

    compiled, ours, numpys = jit(function), make(), make()
    compiled(np.zeros((3, 4)))
    compiled(ours)
    function(numpys)
    np.testing.assert_array_equal(ours, numpys)


def test_edits_of_lists_and_dicts_reach_the_caller():
    def update(state, *, log):
        state["w"] -= 1
        state["steps"] += 1
        state["inner"] = {"m": state["inner"]["m"] * 2}
        state["moved"] = state.pop("old")
        log.append(state["w"].sum())

    w, old, inner = np.ones(2), np.zeros(1), {"m": np.ones(1)}
    state, log = {"w": w, "steps": 0, "inner": inner, "old": old}, []
    jit(update)(state, log=log)
    assert state["w"] is w and state["moved"] is old and inner["m"] == 1
    assert list(state) == ["w", "steps", "inner", "moved"]
    assert (w.tolist(), state["steps"], state["inner"]["m"], log) == ([0, 0], 1, 2, [0])


def test_an_array_of_rank_0_changes_and_a_number_does_not():
    def bump(*numbers):
        for x in numbers:
            x += 1

    array, scalar = np.array(1.0), np.float64(1)
    jit(bump)(array, scalar, 1.0)
    assert (array, scalar) == (2, 1)


def test_an_array_passed_twice_is_one_array():
    def function(a, b):
        a += 1
        return b * 10

    compiled, x, y = jit(function), np.zeros(2), np.zeros(2)
    assert [compiled(x, y)[0], compiled(x, x)[0], compiled(x, y)[0], x[0]] == [0, 20, 0, 3]


def test_other_libraries_arrays_keep_their_own_meaning_of_an_update():
    def doubled(x):
        x *= 2
        return x

    immutable = jnp.ones(2)
    assert jit(doubled)(immutable).tolist() == [2, 2] and immutable.tolist() == [1, 1]


def test_each_replica_writes_its_own_row():
    def update(state, g):
        state["w"] -= replica.psum(g) * replica.replica_id()
        state["count"] = state["count"] + 1

    w = np.ones((2, 3))
    state = {"w": w, "count": np.zeros(2, int)}
    with replica.local_cluster(2) as client:
        client.pmap(update)(state, np.ones((2, 3)))
        with pytest.raises(replica.InvalidArgumentError, match=r"\[0\]\['w'\], which is read-only"):
            client.pmap(update)({**state, "w": np.broadcast_to(w[0], (2, 3))}, np.ones((2, 3)))
    assert w.tolist() == [[1] * 3, [-1] * 3] and state["count"].tolist() == [1, 1]


def add_to(a, b):
    a += b


TABLE = np.zeros(3)


def fills_a_global(x):
    replica.asarray(TABLE)[0] = x[0]


def reads_what_it_wrapped(x):
    buffer = np.zeros(3)
    replica.asarray(buffer)[0] = x[0]
    return x + buffer


def starts_twice_from_one_array(x):
    return replica.scan(lambda s, _: (add_to(s[0], s[1]) or s, None), (x, x), length=2)


def closes_over_its_start(x):
    return replica.scan(lambda s, _: (add_to(s, x) or s, None), x, length=2)


def loses_track(x):
    def step(s, _):
        s[0][0] = 1
        return (s[1], s[1] * 2), None

    return replica.scan(step, (x.copy(), x), length=3)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: jit(add_to)(x[1:], x[:-1]), r"arguments\[0\], which shares memory"),
        (lambda x: jit(lambda a: add_to(a, x))(x), "shares memory"),
        (lambda x: jit(add_to)(b=x, a=np.broadcast_to(1.0, 3)), r"keywords\['a'\].*read-only"),
        (jit(fills_a_global), r"give a \.copy\(\)"),
        (jit(reads_what_it_wrapped), r"give a \.copy\(\)"),
        (jit(starts_twice_from_one_array), "shares memory"),
        (jit(closes_over_its_start), "shares memory"),
        (jit(loses_track), r"start the loop from a \.copy\(\)"),
    ],
)
def test_a_write_that_cannot_mean_what_it_does_in_numpy_is_refused(call, words):
    x = np.arange(3.0)
    with pytest.raises(replica.InvalidArgumentError, match=rf"test_mutations.py:\d+: .*{words}"):
        call(x)
    assert x.tolist() == [0, 1, 2] and not TABLE.any()


def test_rows_of_one_array_that_do_not_overlap_may_be_written():
    x = np.arange(6.0).reshape(3, 2)
    jit(add_to)(x[:, 0], x[:, 1])
    assert x[:, 0].tolist() == [1, 5, 9]


def test_a_failed_call_changes_nothing():
    def function(x, k):
        x += 1
        x[k] = 0

    x = np.ones(3)
    with pytest.raises(IndexError):
        jit(function)(x, 3)
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("returned", ["row, b", "(new := a + b), new", "a[::-1], b", "outer, b"])
def test_a_step_that_writes_its_carry_may_not_return_shared_memory(returned):
    def function(outer, rows):
        def step(carry, row):
            a, b = carry
            a += 1
            return eval(returned, {"a": a, "b": b, "row": row, "outer": outer}), None

        return replica.scan(step, (outer.copy(), outer.copy()), rows)

    with pytest.raises(replica.InvalidArgumentError, match=r"shares memory.*\.copy\(\)"):
        jit(function)(np.ones(2), np.ones((3, 2)))


def test_new_arrays_of_rank_0_and_flat_iterators_see_writes():
    def function(x):
        moments = [np.zeros_like(x[0]), x[1, ...].copy(), copy.copy(x[2, ...]), x[0].copy()]
        for moment in moments:
            moment += 1
        for number, value in enumerate(x.flat):
            x[(number + 1) % 3] += value
        return moments, x

    assert_same(jit(function)(np.arange(3.0)), function(np.arange(3.0)))


def test_an_overlap_is_found_among_many_views_of_one_array():
    def double(parts):
        for part in parts:
            part *= 2

    whole, compiled = np.ones(80), jit(double)
    parts = np.split(whole, 40)
    compiled(parts)
    with pytest.raises(replica.InvalidArgumentError, match=r"\[0\]\[7\], which shares memory"):
        compiled([*parts[:-1], whole[15:17]])
    assert (whole == 2).all()
