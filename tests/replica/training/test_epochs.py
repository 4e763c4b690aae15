"""`on_epoch`: schedules, validation and early stopping, through crashes too."""

import os
import signal

import jax.numpy as jnp
import numpy as np
import pytest

import replica
from replica import Dataset, InvalidArgumentError, PerReplica, Stop

ROWS = np.arange(1, 24, dtype=np.int32)
BATCHES = np.split(ROWS, [5, 10, 15, 20])
START = {"hash": np.int32(1), "factor": np.int32(3)}


@pytest.fixture(scope="module")
def client():
    with replica.local_cluster(2) as client:
        yield client


def step(state, rows, mask):
    mixed = (state["hash"] * state["factor"] + replica.psum(rows.sum(dtype=np.int32))) % 10_007
    return {**state, "hash": mixed}, None


def jax_step(state, rows, mask):
    import jax

    mixed = (state["hash"] * state["factor"] + jax.lax.psum(rows.sum(), "replica")) % 10_007
    return {**state, "hash": mixed}, None


def schedule(asked, fails_at=None, stops_at=None):
    def on_epoch(epoch, state):
        if epoch == fails_at:
            raise KeyboardInterrupt
        asked.append((epoch, int(state["hash"])))
        new = {**state, "factor": 5 + epoch}
        return Stop(new) if epoch == stops_at else new if epoch % 2 else None

    return on_epoch


def expected(epochs):
    mixed, factor, asked = 1, 3, []
    for epoch in range(epochs):
        for batch in BATCHES:
            mixed = (mixed * factor + int(batch.sum())) % 10_007
        asked.append((epoch, mixed))
        factor = 5 + epoch if epoch % 2 else factor
    return {"hash": mixed, "factor": factor}, asked


SOURCES = {"table": ROWS, "list": BATCHES, "function": lambda: iter(BATCHES)}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("function", [step, replica.jax.step(jax_step)], ids=["numpy", "jax"])
def test_a_schedule_is_asked_once_for_each_epoch_through_a_crash(
    client, tmp_path, source, function
):
    data, asked = Dataset(SOURCES[source], 5, epochs=4), []
    state, _ = client.run_steps(function, START, data, on_epoch=schedule(asked))
    assert (state, asked) == expected(4)
    asked.clear()
    options = {"checkpoint": tmp_path, "checkpoint_every": 5}  # so before `on_epoch` too
    for epoch in range(4):
        with pytest.raises(KeyboardInterrupt):
            client.run_steps(function, START, data, on_epoch=schedule(asked, epoch), **options)
    for _ in range(2):
        state, _ = client.run_steps(function, START, data, on_epoch=schedule(asked), **options)
        assert (state, asked) == expected(4)


def test_a_worker_may_die_during_it(client):
    asked = []

    def on_epoch(epoch, state):
        if epoch in (1, 2):  # one whose state is replaced, and one whose state stays
            os.kill(client.devices[1].pid, signal.SIGKILL)
        return schedule(asked)(epoch, state)

    data = Dataset(ROWS, 5, epochs=4)
    state, _ = client.run_steps(step, START, data, on_epoch=on_epoch, max_failures=1)
    assert (state, asked) == expected(4)


def test_it_is_asked_again_if_its_own_run_loses_a_worker(client):
    def on_epoch(epoch, state):
        if epoch == 1 and victims:
            os.kill(victims.pop(), signal.SIGKILL)
        client.run_steps(step, state, Dataset(ROWS, 5), callback=lambda *_: None)
        return schedule(asked)(epoch, state)

    asked, victims, data = [], [client.devices[0].pid], Dataset(ROWS, 5, epochs=3)
    state, _ = client.run_steps(step, START, data, on_epoch=on_epoch, max_failures=1)
    assert (state, asked) == expected(3)


def test_a_stop_is_remembered_until_its_state_is_passed(client, tmp_path):
    asked = []

    def train(state):
        data, on_epoch = Dataset(ROWS, 5, epochs=4), schedule(asked, stops_at=1)
        return client.run_steps(step, state, data, on_epoch=on_epoch, checkpoint=tmp_path)[0]

    assert (train(START), asked) == expected(2)
    assert (stopped := train(START), asked) == expected(2)
    assert (train(stopped), asked) == expected(4)


@pytest.mark.parametrize("source", SOURCES)
def test_epochs_that_ended_in_a_call_without_it_are_not_asked(client, tmp_path, source):
    data, asked = Dataset(SOURCES[source], 5, epochs=4), []
    options = {"checkpoint": tmp_path, "keep_outputs": False}
    client.run_steps(step, START, data, callback=lambda n, _: n == 11, **options)
    client.run_steps(step, START, data, on_epoch=lambda n, _: asked.append(n), **options)
    assert asked == [2, 3]


def test_it_comes_after_the_epochs_callbacks_and_before_the_source_is_called_again(client):
    events = []

    def source():
        events.append("source")
        return BATCHES[:2]

    def on_epoch(epoch, state):
        events.append("epoch")
        state["hash"][...] = 0  # which is its own copy
        validation, _ = client.run_steps(step, START, Dataset(ROWS, 5))
        assert validation == expected(1)[0]
        return Stop() if epoch == 1 else None

    state, _ = client.run_steps(
        step,
        START,
        Dataset(source, epochs=None),
        callback=lambda n, _: events.append(n),
        on_epoch=on_epoch,
    )
    assert events == ["source", 0, 1, "epoch", "source", 2, 3, "epoch"]
    assert state["hash"] == (((3 + 15) * 3 + 40) * 3 + 15) * 3 + 40


@pytest.mark.parametrize("library", [np, jnp])
def test_state_stays_per_replica_and_a_number_keeps_its_type(client, library):
    def count(state, rows, mask):
        return (state[0] + state[1] * mask.sum(dtype=np.float32), state[1]), None

    def on_epoch(epoch, state):
        return library.asarray(state[0]) * 2, np.exp(-np.log(2.0))

    function = count if library is np else replica.jax.step(count)
    start, data = (PerReplica(np.zeros(2, np.float32)), np.float32(1)), Dataset(ROWS, 6, epochs=2)
    (counts, rate), _ = client.run_steps(function, start, data, on_epoch=on_epoch)
    assert (counts.tolist(), rate.dtype) == ([60, 55], np.float32)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (True, r"must return None, replica.Stop\(state\) or a state like its own"),
        ({"hash": 1}, "a state like its own"),
        ({**START, "factor": 0.5}, r"f64\[\] for state\['factor'\], which must stay s32\[\]"),
        (Stop({**START, "hash": np.ones(2, np.int32)}), r"s32\[2\] for state\['hash'\]"),
        ({**START, "hash": "one"}, r"'one' for state\['hash'\]"),
        ({**START, "hash": 2**40}, "cannot hold"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(client, answer, message):
    with pytest.raises(InvalidArgumentError, match=message):
        client.run_steps(step, START, Dataset(ROWS, 5), on_epoch=lambda *_: answer)


def test_a_schedule_outside_the_state_is_refused(client):
    rate = [1]
    with pytest.raises(replica.FailedPreconditionError, match="keep it in the state"):
        client.run_steps(
            lambda n, *_: (n + rate[0], None),
            0,
            Dataset(ROWS, 5, epochs=2),
            on_epoch=lambda *_: rate.insert(0, 2),
        )
