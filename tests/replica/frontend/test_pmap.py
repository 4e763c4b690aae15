"""Traced functions on real workers: collectives, their gradients, feeds and random streams."""

import numpy as np
import pytest
from finite_differences import assert_slopes_agree, probed, slopes
from traced_cases import assert_same, sample

import replica
from replica import Shape, random
from replica.frontend.tracer.tracing import trace

R = 3
RING = [(0, 1), (1, 2), (2, 0)]


@pytest.fixture(scope="module")
def client():
    with replica.local_cluster(replicas=R) as client:
        yield client


def on_all(x):
    return np.broadcast_to(x, (R, *np.shape(x)))


def test_reductions_of_containers(client):
    def function(x, n):
        totals = replica.psum({"x": x, "n": [n, n > 0, 1]})
        return totals, replica.pmean(x), replica.pmax(x), replica.pmin(n), x / replica.psum(1)

    x, n = sample("f4", R, 7), sample("i2", R)
    totals = {"x": x.sum(0), "n": [n.sum(dtype="i2"), (n > 0).sum(), R]}
    expected = replica.tree_map(on_all, (totals, x.mean(0), x.max(0), n.min()))
    assert_same(client.pmap(function)(x, n), (expected, x / R))


def test_narrow_types_are_added_in_wider_ones(client):
    def function(large, swinging, bytes_):
        sums = replica.psum(swinging), replica.reduce_scatter(np.tile(swinging, R))
        return replica.pmean((large, bytes_)), sums

    large, swinging = np.full((R, 1), 40000, "f2"), np.float16([[40000], [40000], [-40000]])
    bytes_ = np.full((R, 1), 200, "u1")
    expected = (large, bytes_.astype(float)), (large, large)
    assert_same(client.pmap(function)(large, swinging, bytes_), expected)
    with pytest.raises(OverflowError, match="the sum 600 does not fit uint8"):
        client.pmap(replica.psum)(bytes_)


def test_keyword_arguments_are_mapped_too(client):
    x, y = sample("f4", R, 2), sample("f4", R)
    mapped = client.pmap(lambda a, *, by, plus: a * by + plus)
    assert_same(mapped(x, plus=x, by=y), x * y[:, None] + x)
    with pytest.raises(replica.InvalidArgumentError, match=r"keywords\['by'\] is f64\[\]"):
        mapped(x, plus=x, by=2.0)


def test_collectives_that_move_blocks(client):
    def function(x):
        return [
            replica.replica_id(),
            replica.all_gather(x),
            replica.all_gather(x, axis=-1),
            replica.all_gather(x, axis=1, tiled=True),
            replica.reduce_scatter(x, axis=1),
            replica.all_to_all(x, 1, 0),
            replica.ppermute(x, [(0, 2), (2, 1)]),
            replica.psum(x, groups=[[0, 2], [1]]),
        ]

    x = sample("f4", R, 2, 6)
    expected = [
        np.arange(R, dtype=np.int32),
        on_all(x),
        on_all(np.stack(x, -1)),
        on_all(np.concatenate(x, 1)),
        np.stack(np.split(x.sum(0), R, 1)),
        np.stack(np.split(np.concatenate(x), R, 1)),
        np.stack([0 * x[0], x[2], x[0]]),
        np.stack([x[0] + x[2], x[1], x[0] + x[2]]),
    ]
    assert_same(client.pmap(function)(x), expected)


def test_gradients_through_collectives_are_those_of_the_sum_over_replicas(client):
    def objective(x):
        def step(carry, row):
            mixed = replica.cond(replica.psum(row[0]) > 0, replica.pmean, replica.pmax, carry * row)
            return np.sin(mixed + replica.ppermute(carry, RING)), replica.all_to_all(carry)

        moved = replica.all_gather(x**2), replica.reduce_scatter(x**2, axis=1)
        return probed([moved, replica.scan(step, x[0], x)]) * (1 + replica.replica_id())

    measured = client.pmap(lambda x: slopes(objective, x))(sample("f8", R, 4, 3))
    assert_slopes_agree(np.sum(measured, axis=1))


def test_psum_of_local_gradients_is_the_gradient_on_all_the_rows(client):
    def loss(params, x, y, mask):
        error = np.tanh(x @ params["w"]) @ params["v"] - y
        return np.sum(mask * error**2)

    params = {"w": sample("f4", 4, 5), "v": sample("f4", 5)}
    x, y, mask = sample("f4", R, 7, 4), sample("f4", R, 7), sample("?", R, 7)
    step = client.pmap(lambda *given: replica.psum(replica.value_and_grad(loss)(*given)))
    hidden = np.tanh(x @ params["w"])
    pull = 2 * (mask * (hidden @ params["v"] - y))
    of_w = np.einsum("rni,rn,rnj->ij", x, pull, (1 - hidden**2) * params["v"])
    expected = loss(params, x, y, mask), {"w": of_w, "v": np.einsum("rn,rnj->j", pull, hidden)}
    assert_same(
        step(replica.tree_map(on_all, params), x, y, mask), replica.tree_map(on_all, expected)
    )


def test_feeds_run_once_and_in_order_even_under_grad(client):
    def loss(w):
        def step(total, _):
            batch = replica.infeed({"y": Shape(np.int32), "x": [Shape(np.float32, (2,))]})
            replica.outfeed(batch["y"])
            replica.cond(batch["y"] > 0, lambda: replica.outfeed((total, [w])), lambda: None)
            return total + w @ batch["x"][0], None

        return replica.scan(step, 0.0, length=2)[0]

    w = np.float32([1, 10])
    for r in range(R):
        for n in range(2):
            client.transfer_to_infeed(((np.float32([r, n + 1]),), np.int32(n)), replica=r)
    assert_same(client.pmap(replica.grad(loss))(on_all(w)), np.float32([[0, 3], [2, 3], [4, 3]]))
    for r in range(R):
        received = [client.transfer_from_outfeed(replica=r, timeout=10) for _ in range(3)]
        assert_same(received, [np.int32(0), np.int32(1), (np.float32(r + 10), (w,))])


def test_each_replica_has_a_stream_of_its_own(client):
    def draw():
        key = random.key(7)
        return random.bits(key, 64), random.bits(random.per_replica(key), 64)

    shared, own = client.pmap(draw)()
    assert_same(shared, on_all(random.bits(random.key(7), 64)))
    assert len(np.unique([shared[0], *own])) == 64 * (R + 1)


def test_it_traces_once_and_needs_a_row_for_each_replica(client):
    seen = []
    double = client.pmap(lambda tree: seen.append(replica.replica_count()) or tree["x"] * 2)
    for x in (np.arange(R), np.arange(R)[::-1]):
        assert_same(double({"x": x}), x * 2)
    assert seen == [R]
    with pytest.raises(
        replica.InvalidArgumentError, match=r"arguments\[0\]\['x'\] is f64\[2\].* 3 rep"
    ):
        double({"x": np.ones(2)})


def test_under_jit_there_is_one_replica():
    def function(x):
        return replica.psum(x), replica.all_gather(x), replica.all_to_all(x), replica.replica_id()

    x = sample("f4", 4)
    assert_same(replica.jit(function)(x), (x, x[None], x, np.int32(0)))


def test_a_traced_program_survives_text():
    def function(x):
        replica.outfeed(replica.psum(replica.scan(lambda c, r: (c * r, c), 1.0, x)))
        return replica.nn.softmax(x)[0]

    computation = trace(replica.grad(function), Shape(np.float32, (3,)), replicas=2).computation
    text = computation.as_hlo_text()
    assert replica.parse_hlo(text).as_hlo_text() == text
