import copy
import itertools
import pickle
import re
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from clusters import assert_same, built, start

import replica
from replica import Dataset, InvalidArgumentError, PerReplica
from replica.cli import demo as digits

ZERO = np.int64(0)


@pytest.fixture(scope="module")
def client():
    with replica.local_cluster(2) as client:
        yield client


def add_up(total, rows, mask):
    return total + replica.psum(np.sum(rows * mask)), total


def assert_usable(client):
    total, _ = client.run_steps(add_up, ZERO, Dataset(np.arange(10), 4))
    assert total == 45


def test_a_numpy_step_trains_as_a_python_loop_does(client):
    def loss(params, x, y, mask):
        error = np.tanh(x @ params["w"]) @ params["v"] - y
        return np.sum(mask * error**2)

    def step(params, batch, mask):
        value, grads = replica.psum(replica.value_and_grad(loss)(params, *batch, mask))
        rate = 0.1 / replica.psum(np.sum(mask, dtype=np.float32))
        return replica.tree_map(lambda p, g: p - rate * g, params, grads), value

    random = np.random.default_rng(0)
    x, y, w, v = (random.normal(size=s).astype(np.float32) for s in [(300, 5), 300, (5, 7), 7])
    data = Dataset((x, y), batch_size=128, epochs=10, shuffle=0)
    params, losses = client.run_steps(step, {"w": w, "v": v}, data)

    want = []
    for [((x, y), mask)] in data.shards(1):
        hidden = np.tanh(x[mask] @ w)
        error = hidden @ v - y[mask]
        want.append([np.sum(error**2)] * 2)
        slope = 0.2 * error / len(error)
        w, v = w - x[mask].T @ (np.outer(slope, v) * (1 - hidden**2)), v - hidden.T @ slope
    assert losses.shape == (30, 2)
    np.testing.assert_allclose(losses, want, rtol=1e-4)
    np.testing.assert_allclose(params["w"], w, atol=1e-5)
    np.testing.assert_allclose(params["v"], v, atol=1e-5)


@pytest.mark.parametrize(
    ("way", "replicas"), [("shared memory", 1), ("messages", 3), ("shared memory", 8)]
)
def test_each_row_reaches_one_replica_and_comes_back_in_order(way, replicas):
    def step(seen, rows, mask):
        return seen.at[rows].add(mask), {"square": rows**2}

    nothing_seen = PerReplica(np.zeros((replicas, 50), int))
    with start(way, replicas) as client:
        for rows in 0, 1, 7, 50:
            data = Dataset(np.arange(rows), 7, epochs=2, shuffle=5)
            seen, outputs = client.run_steps(step, nothing_seen, data, input_order=True)
            assert seen.sum(axis=0).tolist() == [2] * rows + [0] * (50 - rows)
            assert_same(outputs["square"], np.tile(np.arange(rows) ** 2, 2))


def test_a_long_stream_of_uneven_batches_is_fed_whole(client):
    batches = [np.arange(n % 6) + n for n in range(5, 3000)]
    total, totals = client.run_steps(add_up, ZERO, Dataset(iter(batches)))
    sums = np.cumsum([0, *(batch.sum() for batch in batches if len(batch))])
    assert total == sums[-1]
    assert_same(totals, np.stack([sums[:-1]] * 2, axis=1))


def test_columns_may_lie_in_memory_in_any_way(client):
    plain = np.arange(1, 22, dtype=np.float32).reshape(7, 3)
    unaligned = np.frombuffer(b"\0" + plain.tobytes(), np.float32, offset=1).reshape(7, 3)
    columns = plain, np.asfortranarray(plain), plain.astype(">f4"), unaligned, plain[:, :0]
    data = Dataset(columns, 3, epochs=3, shuffle=0)
    _, outputs = client.run_steps(lambda s, batch, mask: (s, batch), None, data, input_order=True)
    assert_same(outputs, tuple(np.tile(x.astype(np.float32), (3, 1)) for x in columns))


def test_batches_and_outputs_may_be_larger_than_the_queues(client):
    rows = np.broadcast_to(np.arange(7, dtype=np.uint8)[:, None], (7, 17 << 20))
    sums = []
    client.run_steps(
        lambda state, rows, mask: (None, rows + 1),
        None,
        Dataset(rows, 2),
        callback=lambda step, outputs: sums.extend(outputs[:, 0, -1].tolist()),
    )
    assert sums == [1, 2, 3, 4, 5, 6, 7, 1]


def test_python_numbers_in_the_state_take_the_type_that_they_meet(client):
    def step(state, batch, mask):
        assert batch is None and mask is None
        own = state["own"] * state["rate"]
        total = state["sum"] + replica.pmin(own[0])
        return {**state, "sum": total, "n": state["n"] + 1, "own": own}, None

    own = PerReplica(np.float32([[1], [3]]))
    state, outputs = client.run_steps(step, {"sum": 0, "n": 0, "rate": 2.0, "own": own}, 3)
    assert outputs is None
    assert_same((state["sum"], state["n"]), (np.float32(14), np.int64(3)))
    assert_same(state["own"], np.float32([[8], [24]]))


SUM_ROWS = """HloModule sum_rows
add { a = s64[] parameter(0)  b = s64[] parameter(1)  ROOT c = s64[] add(a, b) }
ENTRY main {
  total = s64[] parameter(0)
  rows = s64[2] parameter(1)
  zero = s64[] constant(0)
  own = s64[] reduce(rows, zero), dimensions={0}, to_apply=add
  all = s64[] all-reduce(own), replica_groups={}, to_apply=add
  new = s64[] add(total, all)
  ROOT result = (s64[], s64[2]) tuple(new, rows)
}"""


def test_a_step_in_hlo_needs_a_mask_only_if_there_is_padding(client):
    step = replica.parse_hlo(SUM_ROWS)
    total, rows = client.run_steps(step, 0, Dataset(np.arange(9), 4, drop_remainder=True))
    assert total == sum(range(8))
    assert_same(rows, np.arange(8).reshape(2, 2, 2))
    with pytest.raises(
        InvalidArgumentError, match=r"takes no mask; add a last parameter pred\[2\]"
    ):
        client.run_steps(step, 0, Dataset(np.arange(9), 4))
    with pytest.raises(InvalidArgumentError, match=r"takes \(s64\[\], s64\[2\]\), .* s64\[3\]"):
        client.run_steps(step, 0, Dataset(np.arange(12), 6))
    masked = SUM_ROWS.replace("  own =", "  mask = pred[2] parameter(2)\n  own =")
    masked = masked.replace("s64[2]) tuple(new, rows)", "pred[2]) tuple(new, mask)")
    _, masks = client.run_steps(replica.parse_hlo(masked), 0, Dataset(np.arange(7), 4))
    assert masks.ravel().tolist() == [True] * 7 + [False]


def test_a_step_in_hlo_takes_the_arrays_of_np_savez_in_their_order(client, tmp_path):
    np.savez(tmp_path / "rows.npz", *np.arange(24).reshape(12, 2))
    echo = built(lambda b, *columns: b.tuple(*columns), *[replica.Shape(np.int64, (1,))] * 12)
    _, columns = client.run_steps(echo, None, Dataset(tmp_path / "rows.npz", 2))
    assert_same(np.ravel(columns), np.arange(24))


@pytest.mark.parametrize("last", [0, 2345])
def test_a_callback_stops_the_run_at_exactly_its_step(client, last):
    seen = []

    def callback(step, totals):
        seen.append((step, *totals))
        return totals[0] == 3 * last

    endless = Dataset(itertools.repeat(np.ones(3, int)))
    total, outputs = client.run_steps(add_up, ZERO, endless, callback=callback)
    assert (total, outputs) == (3 * (last + 1), None)
    assert seen == [(step, 3 * step, 3 * step) for step in range(last + 1)]


def test_outputs_can_be_kept_beside_a_callback(client):
    def callback(step, totals):
        totals[:] = -1
        return step == 40 or "only True stops"

    data = Dataset(np.ones(1, int), 1, epochs=None)
    _, totals = client.run_steps(add_up, ZERO, data, callback=callback, keep_outputs=True)
    assert totals[:, 1].tolist() == list(range(41))


def test_callbacks_and_sources_may_use_the_cluster(client):
    double, used = client.pmap(lambda x: 2 * x), []

    def source():
        for number in range(20):
            yield double(np.full(2, number))

    def callback(step, totals):
        if step % 8 == 0:
            assert_usable(client)
        used.append(double(totals)[0])

    total, _ = client.run_steps(add_up, ZERO, Dataset(source), callback=callback)
    sums = np.cumsum([0, *range(0, 80, 4)])
    assert (total, used) == (sums[-1], list(2 * sums[:-1]))


def prefetched(make, count):
    """The usual loader, whose thread works ahead of its reader."""
    with ThreadPoolExecutor(1) as pool:
        ahead = [pool.submit(make, number) for number in range(2)]
        for number in range(2, count + 2):
            ahead += [pool.submit(make, number)] if number < count else []
            yield ahead.pop(0).result()


def test_other_threads_of_a_source_or_callback_may_use_the_cluster(client):
    double = client.pmap(lambda x: 2 * x)

    def nested(number):
        return np.full(2, client.run_steps(add_up, ZERO, Dataset(np.full(4, number), 2))[0])

    def callback(step, totals):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(double, totals).result()[0] == 2 * totals[0]

    doubled = Dataset(prefetched(lambda number: double(np.full(2, number)), 200))
    assert client.run_steps(add_up, ZERO, doubled)[0] == 4 * sum(range(200))
    summed = Dataset(prefetched(nested, 12))
    assert client.run_steps(add_up, ZERO, summed, callback=callback)[0] == 8 * sum(range(12))


def test_a_source_may_feed_a_program_of_its_own(client):
    echo = client.compile(built(lambda b: b.infeed(replica.Shape(np.int64, (2,)))))

    def source():
        for number in range(5):
            for r in range(2):
                client.transfer_to_infeed(np.full(2, number), r)
            yield client.execute_and_transfer(echo)

    assert client.run_steps(add_up, ZERO, Dataset(source))[0] == 20


def test_an_executable_runs_with_its_own_options(client):
    halve = built(lambda b, x: x * 0.5, replica.Shape(np.float32))
    flushing = client.compile(halve, options=replica.CompileOptions(flush_subnormals=True))
    least = np.finfo(np.float32).smallest_normal
    assert client.run_steps(halve, least, 1)[0] == least / 2
    assert client.run_steps(flushing, least, 1)[0] == 0


def shift(u, batch, mask):
    return np.concatenate([replica.ppermute(u[-1:], [(0, 1), (1, 0)]), u[:-1]]), None


@pytest.mark.parametrize(
    "between",
    [
        lambda u: u,
        PerReplica,
        lambda u: u.copy() * 1,
        lambda u: np.where(u < 0, 0, u),
        lambda u: u.ravel().reshape(2, 4),
        lambda u: pickle.loads(pickle.dumps(u)),
        copy.deepcopy,
    ],
)
def test_per_replica_state_can_be_passed_back(client, between):
    u, _ = client.run_steps(shift, PerReplica(np.arange(8.0).reshape(2, 4)), 1)
    u, _ = client.run_steps(shift, between(u), 2)
    assert_same(np.ravel(u), np.roll(np.arange(8.0), 3))


def test_returned_per_replica_state_is_an_array_whose_parts_are_shared(client):
    u, _ = client.run_steps(shift, PerReplica(np.arange(8.0).reshape(2, 4)), 0)
    assert (u.sum(), type(u.sum()), repr(u)) == (28, np.float64, repr(np.asarray(u)))
    assert_same(replica.jit(lambda x: x + u)(u), 2 * np.asarray(u))
    for part in u[0], u.sum(axis=0), u.T, u.reshape(8), np.asarray(u):
        _, seen = client.run_steps(lambda s, *_: (s, s), part, 1)
        assert_same(seen[0, 1], part)


@pytest.mark.parametrize("epochs", [1, 2, 9])
@pytest.mark.parametrize("edit", [np.random.default_rng(0).shuffle, lambda x: x.__setitem__(3, 0)])
def test_arrays_that_change_during_a_run_are_refused(client, epochs, edit):
    whole = np.arange(50)
    data = Dataset({"x": whole[:40]}, 4, epochs=epochs)
    with pytest.raises(replica.FailedPreconditionError, match=r"data\['x'\] was changed during"):
        client.run_steps(
            lambda s, b, m: (s, None), None, data, callback=lambda n, _: n == 5 and edit(whole)
        )


def test_so_is_any_edit_under_sliding_windows(client):
    series = np.zeros(1 << 20, np.uint8)
    data = Dataset(np.lib.stride_tricks.sliding_window_view(series, 1 << 16), 2)
    with pytest.raises(replica.FailedPreconditionError, match="data was changed during"):
        client.run_steps(
            lambda *_: (None, None), None, data, callback=lambda *_: series.put(-1, 1) or True
        )


@pytest.mark.parametrize(
    ("edit", "name"), [(list.reverse, "the list of batches"), (lambda b: b[7].fill(0), "batch 7")]
)
def test_so_is_a_list_of_batches(client, edit, name):
    batches = np.split(np.arange(40), 10)
    with pytest.raises(replica.FailedPreconditionError, match=f"{name} was changed during"):
        data = Dataset(batches, epochs=3)
        client.run_steps(add_up, ZERO, data, callback=lambda n, _: n == 9 and edit(batches))


def test_arrays_may_change_after_the_last_step_and_between_calls(client):
    rows = np.ones(8, int)

    def double(step, _):
        rows[:] *= 1 + (step == 5)

    data = Dataset(rows, 4, epochs=3)
    assert [client.run_steps(add_up, ZERO, data, callback=double)[0] for _ in "ab"] == [24, 48]


def test_input_order_never_misplaces_a_row(client):
    def ordered(data, **options):
        return client.run_steps(lambda s, x, m: (s, x), None, data, input_order=True, **options)[1]

    x = np.arange(10)
    assert_same(ordered(Dataset(x, 4, drop_remainder=True)), x[:8])
    assert_same(ordered(Dataset(x[:8], 4, shuffle=0, drop_remainder=True)), x[:8])
    assert_same(ordered(Dataset(np.split(x, [4, 8]), drop_remainder=True)), x[:8])
    assert_same(ordered(Dataset(x, 4), callback=lambda n, _: n == 1), x[:8])
    endless = Dataset(x, 4, shuffle=0, epochs=None)
    assert_same(ordered(endless, callback=lambda n, _: n == 5), np.tile(x, 2))
    with pytest.raises(replica.FailedPreconditionError, match=r"1 step.* shuffled epoch 1"):
        ordered(endless, callback=lambda n, _: n == 3)
    with pytest.raises(InvalidArgumentError, match="drop_remainder leaves out 2 from anywhere"):
        ordered(Dataset(x, 4, shuffle=0, drop_remainder=True))
    with pytest.raises(InvalidArgumentError, match="leaves out batch 1, which is short"):
        ordered(Dataset(np.split(x, [4, 6]), drop_remainder=True))


@pytest.mark.parametrize("output", [np.transpose, lambda x: x.sum(axis=0)])
def test_input_order_knows_rows_from_another_axis_of_their_length(client, output):
    with pytest.raises(InvalidArgumentError, match="samples along its first axis"):
        data = Dataset(np.ones((6, 3)), 6)
        client.run_steps(lambda s, x, m: (s, output(x)), None, data, input_order=True)


def test_the_device_ordinal_of_the_options_chooses_the_handle():
    options = replica.CompileOptions(device_ordinal=1)
    with replica.local_cluster(1, devices=2) as client:
        client.close_infeed()  # so handle 0 cannot run it
        assert client.run_steps(lambda n, *_: (n + 1, None), 0, 3, options=options)[0] == 3


def test_threads_take_turns(client):
    def run(value):
        return client.run_steps(add_up, ZERO, Dataset(np.full(2000, value), 4))[0]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, [1, 2, 3])) == [2000, 4000, 6000]


@pytest.mark.parametrize("error", [KeyError("the user's"), KeyboardInterrupt()])
def test_the_users_exceptions_reach_the_caller_and_leave_the_cluster_usable(client, error):
    def source():
        yield from itertools.repeat(np.ones(4, int), 100)
        raise error

    def callback(step, outputs):
        if step == 50:
            raise error

    for options in {}, {"callback": callback}:
        with pytest.raises(type(error)) as raised:
            client.run_steps(add_up, ZERO, Dataset(source), **options)
        assert raised.value is error
        assert_usable(client)


def test_outputs_of_a_slow_source_come_as_it_goes(client):
    seen = []

    def source():
        for number in range(6):
            assert len(seen) >= number - 1
            time.sleep(0.03)
            yield np.ones(4, int)

    client.run_steps(add_up, ZERO, Dataset(source), callback=lambda step, _: seen.append(step))
    assert seen == list(range(6))


@pytest.mark.parametrize("row_bytes", [1, 17 << 20])
def test_replicas_that_part_ways_are_reported(client, row_bytes):
    def step(n, rows, mask):
        is_meeting = (n < 2) | (replica.replica_id() == 0)
        return replica.cond(is_meeting, replica.pmax, lambda n: n, n + 1), rows

    data = Dataset(np.zeros((2, row_bytes), np.uint8), 2, epochs=None)
    with pytest.raises(replica.DeadlockError, match="replica 0 waits for replica 1"):
        client.run_steps(step, ZERO, data)
    assert_usable(client)


def test_the_bar_shows_steps_and_the_loss_only_on_request_or_a_terminal(client, capsys):
    def fit(state, batch, mask):
        return state, np.float32(0.125)

    client.run_steps(fit, None, 12)
    assert capsys.readouterr().err == ""
    client.run_steps(fit, None, 12, progress=True)
    assert re.search(r"fit .* 12/12 .* 0\.125", capsys.readouterr().err)


@pytest.mark.filterwarnings("error")
def test_a_notebook_gets_a_bar_that_needs_no_widgets(client, capsys, monkeypatch):
    shell = type("ZMQInteractiveShell", (), {})
    monkeypatch.setattr("builtins.get_ipython", shell, raising=False)
    client.run_steps(lambda state, batch, mask: (state, None), None, 12, progress=True)
    shown = capsys.readouterr().err
    assert "\r" in shown and "12/12" in shown


W = {"w": np.zeros(3, np.float32)}


@pytest.mark.parametrize(
    ("step", "state", "options", "message"),
    [
        (lambda s, b, m: ({"w": s["w"][:2]}, 0), W, {}, r"state\['w'\] must keep its type"),
        (lambda s, b, m: ({"w": s["w"] > 0}, 0), W, {}, r"f32\[3\] became pred\[3\]"),
        (lambda s, b, m: ([s["w"]], 0), W, {}, "must keep its structure"),
        (lambda s, b, m: s, W, {}, r"must return \(state, outputs\)"),
        (lambda s, b, m: (s, replica.outfeed(b)), W, {}, "has its own outfeed"),
        (add_up, {"w": "text"}, {}, r"state\['w'\] must be an array"),
        (add_up, PerReplica(W), {}, r"state\['w'\] is f32\[3\], .* each of the 2 replicas"),
        (add_up, ZERO, {"input_order": True}, r"but outputs is s64\[\]"),
        (add_up, ZERO, {"data": np.zeros(3)}, "expected a replica.Dataset"),
        (add_up, ZERO, {"callback": 1}, "callback must be a function"),
        (add_up, ZERO, {"checkpoint_every": 5}, "needs checkpoint"),
        (add_up, ZERO, {"checkpoint": True}, "must be a folder's path"),
        (lambda s, b, m: (s + np.uint8(1), 0), 300, {}, "state is 300, .* uint8, which cannot"),
        (add_up, ZERO, {"resume": True}, "resume needs checkpoint"),
        (add_up, ZERO, {"resume": "run1/"}, "resume must be True or False"),
        (add_up, ZERO, {"input_order": True, "keep_outputs": False}, "keep_outputs is False"),
        (add_up, ZERO, {"input_order": True, "data": 3}, "not a number of steps"),
        (add_up, ZERO, {"options": replica.CompileOptions(profile=True)}, "add trace=True"),
        (add_up, ZERO, {"options": replica.CompileOptions(snapshot=True)}, "option snapshot"),
        ("step.hlo", ZERO, {}, "the step must be a function"),
    ],
)
def test_bad_steps_are_refused_by_name(client, step, state, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        client.run_steps(step, state, **{"data": Dataset(np.arange(8), 4), **options})


def test_1_2_and_4_replicas_learn_the_same_weights(client):
    training, _ = digits.split()
    want, losses = digits.train(client, *training, epochs=3)
    assert losses[-1] < losses[0] / 3
    for replicas in 1, 4:
        with replica.local_cluster(replicas) as other:
            params, _ = digits.train(other, *training, epochs=3)
        for name, weights in params.items():
            np.testing.assert_allclose(weights, want[name], atol=1e-5)
