"""How often the client holds outputs, state and results, by the peak of its resident memory."""

import contextlib
import gc
import re
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import replica

pytestmark = pytest.mark.slow

NBYTES = 96 << 20
# Two chunks of outputs are under way at a time, in up to about 100 MiB of queues and copies.
OUTPUT_BYTES = 288 << 20
ROWS, WIDTH = OUTPUT_BYTES // 1024 + 3, 256
ONCE, TWICE = 1.5, 2.5  # a half is left for the parts that are under way


@pytest.fixture(scope="module")
def client():
    with replica.local_cluster(2) as client:
        yield client


def peak_bytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


@contextlib.contextmanager
def held_at_most(times, nbytes=NBYTES):
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    before = peak_bytes()
    yield
    assert (peak_bytes() - before) / nbytes < times


def widen(state, rows, mask):
    return state, rows[:, None] + np.arange(WIDTH, dtype=np.int32)


def numbers(**options):
    return replica.Dataset(np.arange(ROWS, dtype=np.int32), 1001, **options)


def assert_rows(outputs):
    np.testing.assert_array_equal(outputs[:, ::51], np.arange(ROWS)[:, None] + np.r_[:WIDTH:51])


@pytest.fixture
def warm_queues(client):
    """Their pages count too, but do not grow with the outputs."""
    client.run_steps(widen, None, numbers(), callback=lambda step, outputs: None)


@pytest.mark.usefixtures("warm_queues")
def test_stacked_outputs_are_held_once(client):
    with held_at_most(ONCE, OUTPUT_BYTES):
        _, outputs = client.run_steps(
            widen, None, numbers(), keep_outputs=True, callback=lambda step, outputs: None
        )
    assert_rows(outputs.reshape(-1, 1002, WIDTH)[:, :1001].reshape(-1, WIDTH)[:ROWS])


@pytest.mark.usefixtures("warm_queues")
def test_shuffled_outputs_are_held_once_when_saved_resumed_and_put_in_order(client, tmp_path):
    options = {"input_order": True, "checkpoint": tmp_path, "checkpoint_every": 60}
    for _ in range(2):
        with held_at_most(ONCE, OUTPUT_BYTES):
            _, outputs = client.run_steps(widen, None, numbers(shuffle=0), **options)
        assert_rows(outputs)


@pytest.mark.usefixtures("warm_queues")
@pytest.mark.parametrize(("name", "shuffle"), [("out.npy", 0), ("out.parquet", None)])
def test_outputs_that_go_to_a_file_are_not_held(client, tmp_path, name, shuffle):
    parquet.write_table(pyarrow.table({"x": [0]}), path := tmp_path / name)  # which loads it
    with held_at_most(0.5, OUTPUT_BYTES):
        client.run_steps(widen, None, numbers(shuffle=shuffle), write_to=path)
    if shuffle is None:
        assert parquet.read_metadata(path).num_rows == ROWS
    else:
        assert_rows(np.load(path, mmap_mode="r"))
    path.unlink()


def count(state, rows, mask):
    return [x + 1 for x in state], None


@pytest.mark.parametrize("leaves", [1, 24])
def test_state_is_held_once_and_only_while_it_is_replaced_twice(client, tmp_path, leaves):
    state = list(np.arange(NBYTES // 4, dtype=np.int32).reshape(leaves, -1))
    saving = {"checkpoint": tmp_path, "checkpoint_every": 1}
    for steps, times, options in (2, ONCE, {}), (2, TWICE, saving), (3, TWICE, saving):
        with held_at_most(times):
            final, _ = client.run_steps(count, state, steps, **options)
        assert all(np.array_equal(x, first + steps) for x, first in zip(final, state))


def test_a_jax_steps_state_is_held_once(client):
    jax_steps = pytest.importorskip("replica.jax")
    step, state = jax_steps.step(count), [np.arange(NBYTES // 4, dtype=np.int32)]
    client.run_steps(step, [np.int32(0)], 1)
    with held_at_most(ONCE):
        [final], _ = client.run_steps(step, state, 2)
    assert np.array_equal(final, state[0] + 2)


def test_what_pmap_and_transfers_give_is_held_once(client):
    x = np.arange(NBYTES // 4, dtype=np.int32).reshape(2, 3, -1)[:, ::-1]
    with held_at_most(ONCE):
        negated = client.pmap(np.negative)(x)
    with held_at_most(0.25):
        data = client.transfer_to_server(x)
    with held_at_most(ONCE):
        same = client.transfer(data, 1)
    assert np.array_equal(negated, -x) and np.array_equal(same, x)
