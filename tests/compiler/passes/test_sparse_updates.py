"""A loop whose trips change a few elements of a large array touches no others."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import lowered_plan, run_in_pieces, thunks_of
from evaluation import evaluate, evaluate_replicas
from jax import lax
from jax.sharding import AbstractMesh, PartitionSpec

import replica
from compiler.memory.plan import CallThunk, ConditionalThunk, CopyThunk, KernelThunk, WhileThunk
from compiler.passes.collectives import bind_replicas
from compiler.pipeline import compile_program
from compiler.text.parser import parse_hlo

TABLE = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
TABLE[::7] = -0.0
ROWS = np.random.default_rng(1).choice(np.int32([-999, -1, 0, 7, 8, 9, 199, 200]), (33, 5))


def each_trip(step):
    return lambda x, rows: lax.scan(lambda x, at: (step(x, at), None), x, rows)[0]


def gradient_of_reads(read):
    def total(x, rows):
        return lax.scan(lambda h, at: (h * 0.5 + (read(x, at) ** 2).sum(), None), 0.0, rows)[0]

    return jax.grad(total)


def gradient_at(x, at):
    return jax.grad(lambda x: (x[at[:3]] * x[at[2:]]).sum())(x)


def bump(x, at):
    return x.at[at[0]].add(1).at[at[1], 2].set(5)


def bump_often(x, at):
    return lax.fori_loop(0, at[3] % 4, lambda _, y: lax.cond(y[7, 0] < 3, bump, keep, y, at), x)


def keep(x, at):
    return x


def add_terms(start, base):
    step = each_trip(lambda total, at: total + jnp.full_like(total, base).at[at[0]].set(-0.0))
    return lambda x, rows: step(jnp.full_like(x, start), rows)


SPARSE = {
    "branch": each_trip(lambda x, at: lax.cond(x[at[2], 0] > 0, bump, keep, x, at)),
    "switch": each_trip(lambda x, at: lax.switch(at[2] % 3, [bump, keep, bump_often], x, at)),
    "loop in a branch": lambda x, rows: lax.cond(x[1, 1] < 9, each_trip(bump_often), keep, x, rows),
    "where": each_trip(lambda x, at: jnp.where(x[at[2], 0] > 0, x.at[at[0]].add(1), x)),
    "where of rows": each_trip(lambda x, at: jnp.where(at[2] > 7, bump(x, at).at[at].mul(2), x)),
    "where not": each_trip(lambda x, at: jnp.where(at[2] > 7, x, bump(x, at))),
    "where by element": each_trip(lambda x, at: jnp.where(x > 0, bump(x, at), x)),
    "where of two": each_trip(lambda x, at: jnp.where(at[2] > 7, bump(x, at), x.at[at[1:]].mul(2))),
    "batched branch": lambda x, rows: jax.vmap(
        each_trip(lambda y, at: lax.cond(y[at[2], 0] > 0, bump, keep, y, at)), (0, 1)
    )(x.reshape(2, 100, 3), jnp.stack([rows, rows[::-1]], 1)),
    "old and new in one sum": lambda x, rows: lax.scan(
        lambda y, at: (z := bump(y, at), z[at[0], 0] + y[at[3], 1]), x, rows
    )[0],
    "descent": each_trip(lambda x, at: x - 0.1 * gradient_at(x, at)),
    "counts": lambda x, rows: each_trip(
        lambda n, at: n + jnp.bincount(at, length=x.size).reshape(x.shape)
    )(x.astype(int), rows),
    "gradient through a reshape": gradient_of_reads(lambda x, at: x.ravel()[at]),
    "gradient with fixed rows": gradient_of_reads(lambda x, at: x[at[0]] * x[3] - x[at[1]] * x[-1]),
    "gradient of a branch": gradient_of_reads(
        lambda x, at: lax.cond(at[2] > 7, lambda: x[at[0]], lambda: jnp.ones(3))
    ),
    "gradient of a switch": gradient_of_reads(
        lambda x, at: lax.switch(at[2] % 3, [lambda: x[at[0]], lambda: x[at[:3], 1], lambda: x[3]])
    ),
    "branches that only read": lambda x, rows: each_trip(
        lambda y, at: y.at[at[0]].add(lax.cond(at[2] > 7, lambda: x, lambda: x * 1)[at[1]])
    )(x, rows),
    "gradient of writes": jax.grad(
        lambda x, rows: each_trip(lambda y, at: y.at[at[0]].set(y[at[1]] ** 2 / 4))(x, rows).sum()
    ),
    "gradient of a row": gradient_of_reads(lambda x, at: x[at[0]]),
    "gradient of two slices": gradient_of_reads(lambda x, at: x[at[0]] - x[at[1]]),
    "gradient of repeated rows": gradient_of_reads(lambda x, at: x[at] * at[:, None]),
    "gradient of both": gradient_of_reads(lambda x, at: x[at[:3], 1] + x[at[0]] - x[at[2:], 1]),
    "through a transpose": each_trip(lambda x, at: x.T.at[at[2] % 3, at[0]].add(x.T[1, at[1]]).T),
    "sum from zero": add_terms(0.0, 0.0),
}
# These add a scalar to the whole table in a branch, in case it is no zero or meets a -0.
GUARDED = {
    "descent at a varying rate": each_trip(lambda x, at: x - at[2] / 999 * gradient_at(x, at)),
    "descent at an infinite rate": each_trip(lambda x, at: x - 1 / at[2] * gradient_at(x, at)),
    "ascent": each_trip(lambda x, at: x + 0.1 * gradient_at(x, at)),
    "ascent without minus zero": lambda x, rows: each_trip(lambda y, at: gradient_at(y, at) + y)(
        jnp.abs(x), rows
    ),
}
DENSE = {
    "sum from minus zero": add_terms(-0.0, 0.0),
    "sum of other terms": add_terms(0.0, 1.0),
    "negated sum": lambda x, rows: each_trip(
        lambda total, at: -(total + jnp.zeros_like(x).at[at[0]].set(1))
    )(jnp.zeros_like(x), rows),
    "where of another": each_trip(lambda x, at: jnp.where(at[2] > 7, bump(-x, at), x)),
    "read after the branch": each_trip(lambda x, at: lax.cond(at[2] > 7, bump, keep, x, at) - x),
}


def written_sizes(thunks):
    """The bytes of each whole array that a kernel or copy writes."""
    groups = [kernel.group for kernel in thunks_of(KernelThunk, thunks)]
    sizes = [x.shape.nbytes for group in groups for x in group.outputs if x not in group.updates]
    return sizes + [copy.source.nbytes for copy in thunks_of(CopyThunk, thunks)]


def passes_over_the_table(thunks):
    return written_sizes(thunks).count(TABLE.nbytes)


def in_loops(plan):
    return [thunk for loop in thunks_of(WhileThunk, plan.thunks) for thunk in loop.body]


@pytest.mark.parametrize("name", SPARSE | GUARDED | DENSE)
def test_only_what_can_change_is_written_and_no_bit_differs(name):
    function = jax.jit((SPARSE | GUARDED | DENSE)[name], keep_unused=True)
    computation = parse_hlo(function.lower(TABLE, ROWS).as_text("hlo"))
    [got], _ = run_in_pieces(compile_program(computation), [TABLE, ROWS], threads=2)
    assert got.tobytes() == evaluate(computation, [TABLE, ROWS]).tobytes()
    thunks = in_loops(lowered_plan(computation))
    assert (passes_over_the_table(thunks) == 0) == (name in SPARSE)
    if name in GUARDED:
        guards = thunks_of(ConditionalThunk, thunks)
        assert passes_over_the_table(thunks) == passes_over_the_table(guards) == 1


def bump_boxes(x, at):
    """Two updates of a box, whose starts are clamped. The second reads what the first wrote."""
    for first, second in [(0, 1), (1, 3)]:
        sizes = [min(n, 1 + d) for d, n in enumerate(x.shape)]
        box = lax.dynamic_slice(x, at[first : first + x.ndim], sizes)
        x = lax.dynamic_update_slice(x, box + 1, jnp.roll(at, second)[: x.ndim])
    return x


def in_window(x, at, sizes, there=None):
    part = bump_boxes(lax.dynamic_slice(x, at[:3], sizes), at[::-1])
    return lax.dynamic_update_slice(x, part, at[:3] if there is None else there)


THROUGH_VIEWS = {
    "row": lambda x, at: x.at[at[0]].set(bump_boxes(x[at[0]], at)),
    "fixed row": lambda x, at: x.at[1].set(bump_boxes(x[1], at)),
    "column": lambda x, at: x.at[:, at[0]].set(bump_boxes(x[:, at[0]], at)),
    "window": lambda x, at: in_window(x, at, (5, 1, 61)),
    "unsigned window": lambda x, at: in_window(x, at.astype(np.uint32), (5, 7, 9)),
    "rotation": lambda x, at: bump_boxes(x.transpose(1, 2, 0), at).transpose(2, 0, 1),
}
NOT_WRITTEN_BACK = {
    "another window": lambda x, at: in_window(x, at, (5, 7, 9), at[1:4]),
    "another row": lambda x, at: x.at[2].set(bump_boxes(x[1], at)),
    "another order": lambda x, at: bump_boxes(x.transpose(1, 2, 0), at).transpose(0, 2, 1),
    "other lengths": lambda x, at: x.at[1].set(bump_boxes(x[1].reshape(70, 9), at).reshape(9, 70)),
}


@pytest.mark.parametrize("name", THROUGH_VIEWS | NOT_WRITTEN_BACK)
def test_a_view_that_is_written_back_is_updated_where_it_lies(name):
    table = np.arange(9 * 9 * 70, dtype=np.float32).reshape(9, 9, 70)
    function = jax.jit(each_trip((THROUGH_VIEWS | NOT_WRITTEN_BACK)[name]))
    computation = parse_hlo(function.lower(table, ROWS).as_text("hlo"))
    [got], _ = run_in_pieces(compile_program(computation), [table, ROWS], threads=2)
    assert got.tobytes() == evaluate(computation, [table, ROWS]).tobytes()
    sizes = written_sizes(in_loops(lowered_plan(computation)))
    assert (max(sizes) < 1024) == (name in THROUGH_VIEWS)


def test_a_sparse_gradient_is_summed_over_replicas_as_rows_with_the_same_bits():
    def read(x, at):
        return (x[at[:2]] ** 3).sum() + x[at[2]].sum() * x[at[3:], 1].prod()

    def step(x, at):
        dense, gradient = lax.psum((x[at[0]], jax.grad(read)(x, at)), "i")
        return (x - 0.01 * gradient).at[0].set(dense / 3)

    table, whole = np.tile(TABLE, (4, 1)), PartitionSpec()
    specs = {"in_specs": whole, "out_specs": whole, "check_vma": False}
    function = jax.shard_map(each_trip(step), mesh=AbstractMesh((3,), ("i",)), **specs)
    lowered = jax.jit(function).trace(table, ROWS[:9]).lower(lowering_platforms=("cpu",))
    computation = parse_hlo(lowered.as_text("hlo"))
    arguments = [[table, rows] for rows in np.split(ROWS[:27], 3)]
    with replica.local_cluster(3) as client:
        data = [client.transfer_to_replicas(list(values)) for values in zip(*arguments)]
        got = client.transfer_from_replicas(client.execute(client.compile(computation), data))
    wanted = evaluate_replicas(bind_replicas(computation, 3), arguments)
    assert [x.tobytes() for x in got] == [x.tobytes() for x in wanted]
    calls = thunks_of(CallThunk, in_loops(lowered_plan(computation, 3)))
    assert 0 < sum(buffer.nbytes for call in calls for buffer in call.buffers) < table.nbytes / 10


def random_step(seed):
    """A trip made of updates, sparse sums and choices, over one of several element types."""
    pick = random.Random(seed).choice
    dtype = pick([np.float32, np.float32, jnp.bfloat16, np.int32, np.complex64])

    def update(x, source, at):
        place = pick([at[0], at[1:3], (at[2], 1), (at[:4], at[1:] % 3), 3, np.array([7, 7])])
        values = pick([source[place], source[at[4], 0], jnp.asarray(-0.0).astype(dtype)])
        return getattr(x.at[place], pick(["add", "add", "mul"]))(values)

    def term(x, at):
        y = update(jnp.full_like(x, pick([0.0, 0.0, -0.0, 1.0])), x, at)
        scaled = lambda: y * (at[3] % 3 - 1).astype(dtype)  # noqa: E731
        return pick([lambda: y, lambda: -y, scaled, lambda: update(y, x, at), lambda: y + y * 2])()

    def change(x, at):
        which = pick([at[2] > 7, x[:, :1].real > 0, x.real < 0])
        return pick([
            lambda: x + term(x, at),
            lambda: term(x, at) + (x - term(x, at)),
            lambda: x - (term(x, at) + term(x, at)),
            lambda: update(x, x, at),
            lambda: jnp.where(which, update(x, x, at), pick([x, update(update(x, x, at), x, at)])),
            lambda: lax.cond(at[3] > 7, lambda y: y + term(y, at), lambda y: y, x),
        ])()  # fmt: skip

    start = pick([lambda x: x, jnp.abs, jnp.zeros_like])
    trips = each_trip(lambda x, at: change(change(x, at), at))
    return lambda x, rows: trips(start(jnp.round(x)).astype(dtype), rows[:4])


@pytest.mark.parametrize("seed", range(12))
def test_no_bit_of_a_random_loop_differs(seed):
    table = np.tile(TABLE, (2, 1))
    lowered = jax.jit(random_step(seed), keep_unused=True).lower(table, ROWS)
    computation = parse_hlo(lowered.as_text("hlo"))
    [got], _ = run_in_pieces(compile_program(computation), [table, ROWS], threads=2)
    assert got.tobytes() == evaluate(computation, [table, ROWS]).tobytes()
