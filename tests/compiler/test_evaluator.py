"""The evaluator beyond single ops: constants, replicas, channels and their gradients."""

import numpy as np
import pytest
from evaluation import evaluate_parallel, evaluate_replicas

from compiler.builder import Builder
from compiler.errors import DeadlockError, InvalidArgumentError
from compiler.evaluator import compute_constant, is_constant
from compiler.hlo.channel import ChannelHandle
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.ops.structure import computation_of

SCALAR = Shape("f32")
SHARDS = np.arange(4 * 4 * 2, dtype=np.float32).reshape(4, 4, 2) % 7
PAIRS = [[3, 0], [1, 2]]


def on_shards(build, *shards):
    b = Builder("test")
    parameters = [b.parameter(n, Shape("f32", x.shape[1:])) for n, x in enumerate(shards)]
    computation = Computation("test", parameters, build(b, *parameters))
    return np.stack(evaluate_replicas(computation, list(zip(*shards))))


def test_a_function_that_is_not_pointwise_is_applied_to_each_element():
    c = Builder("triple")
    c.reduce(c.broadcast(c.parameter(0, SCALAR), [3]), 0, "add", [0])
    np.testing.assert_array_equal(on_shards(lambda b, x: b.map(x, c.build()), SHARDS), 3 * SHARDS)


@pytest.mark.parametrize(
    ("culprit", "build"),
    [
        ("parameter", lambda b: b.parameter(0, SCALAR)),
        ("infeed", lambda b: b.infeed(SCALAR)),
        ("recv", lambda b: b.recv(SCALAR, ChannelHandle(1))),
        ("rng", lambda b: b.rng(0, 1, SCALAR)),
        ("all-reduce", lambda b: b.all_reduce(np.float32(1))),
        ("replica-id", lambda b: b.call((c := Builder()).build(c.replica_id()))),
    ],
)
def test_what_is_known_only_while_running_is_not_constant(culprit, build):
    b = Builder("test")
    variable, fixed = b.add(build(b), 1), b.multiply(np.float32(3), 2)
    assert not is_constant(variable)
    with pytest.raises(InvalidArgumentError, match=f"not constant: it depends on {culprit}"):
        compute_constant(variable)
    assert compute_constant(b.build(fixed)) == 6


def test_all_reduce_follows_the_fixed_tree():
    def f(x, y):
        return 3 * x - y

    lopsided, x = (
        computation_of("lopsided", f, SCALAR, SCALAR),
        np.float32(10) ** np.arange(6, dtype="f"),
    )
    four = f(f(x[0], x[1]), f(x[2], x[3]))
    for count, expected in {3: f(f(x[0], x[1]), x[2]), 4: four, 6: f(four, f(x[4], x[5]))}.items():
        assert set(on_shards(lambda b, x: b.all_reduce(x, lopsided), x[:count])) == {expected}


COLLECTIVES = {
    "all-reduce": (
        lambda b, x: b.all_reduce(x, "add", [[2], [3, 0, 1]]),
        lambda x: [x[2] if r == 2 else x[0] + x[1] + x[3] for r in range(4)],
    ),
    "all-gather": (
        lambda b, x: b.all_gather(x, 1, replica_groups=PAIRS),
        lambda x: [np.hstack(x[[3, 0] if r in (0, 3) else [1, 2]]) for r in range(4)],
    ),
    "reduce-scatter": (
        lambda b, x: b.reduce_scatter(x, 0, replica_groups=PAIRS),
        lambda x: [(x[0] + x[3])[2:], (x[1] + x[2])[:2], (x[1] + x[2])[2:], (x[0] + x[3])[:2]],
    ),
    "all-to-all": (lambda b, x: b.all_to_all(x), lambda x: x.swapaxes(0, 1)),
    "collective-permute": (
        lambda b, x: b.collective_permute(x, [[0, 1], [1, 3], [2, 2]]),
        lambda x: [0 * x[0], x[0], x[2], x[1]],
    ),
    "collective-broadcast": (
        lambda b, x: b.collective_broadcast(x, [[2, 0, 1]]),
        lambda x: [x[2], x[2], x[2], 0 * x[3]],
    ),
    "broadcast to everybody": (lambda b, x: b.collective_broadcast(x), lambda x: [x[0]] * 4),
}


def pulled_back(build, cotangents):
    def gradient(b, x, cotangent):
        forward = build(b, x)
        return forward.op.gradient(forward, cotangent, [True])[0]

    return on_shards(gradient, SHARDS, cotangents)


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_collective_and_its_transpose(name):
    build, reference = COLLECTIVES[name]
    results = on_shards(build, SHARDS)
    np.testing.assert_array_equal(results, reference(SHARDS))
    cotangents = np.random.default_rng(0).integers(-9, 9, results.shape).astype(np.float32)
    basis = np.eye(SHARDS.size).reshape(-1, *SHARDS.shape)
    expected = [np.vdot(reference(unit), cotangents) for unit in basis]
    np.testing.assert_array_equal(pulled_back(build, cotangents).ravel(), expected)


def test_the_gradient_of_a_maximum_goes_to_the_replicas_that_hold_it():
    found = pulled_back(lambda b, x: b.all_reduce(x, "maximum"), np.ones_like(SHARDS))
    np.testing.assert_array_equal(found, 4 * (SHARDS.max(0) == SHARDS))


def test_replica_r_talks_to_replica_r_over_a_channel():
    sender, receiver, channel = Builder("sender"), Builder("receiver"), ChannelHandle(1)
    sender.send(sender.add(sender.replica_id(), 10), channel)
    receiver.recv(Shape("u32"), channel)
    results = evaluate_parallel({receiver.build(): [(), ()], sender.build(): [(), ()]})
    assert results == [[10, 11], [10, 11]]


def test_a_collective_that_one_replica_skips_is_a_deadlock():
    c, b = Builder("summing"), Builder("test")
    c.all_reduce(c.parameter(0, SCALAR))
    branches = [c.build(), computation_of("skipping", lambda x: x, SCALAR)]
    b.conditional(b.compare(b.replica_id(), 0, "GT"), branches, [np.float32(1)] * 2)
    with pytest.raises(DeadlockError, match=r"replica 1 at all-reduce\S+ \(test_evaluator.py"):
        evaluate_replicas(b.build(), [()] * 3)
