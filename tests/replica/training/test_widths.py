"""`pad_to`: the step runs at the least width that holds each batch."""

import os
import signal

import jax
import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

import replica
from replica import Dataset, InvalidArgumentError, Ragged

LENGTHS = [0, 1, 2, 2, 1, 2, 1, 1, 1, 3, 8, 0, 0, 0, 0, 4, 1, 5, 0, 0, 0, 0, 2]
TOKENS = [list(range(n + 1, n + 1 + length)) for n, length in enumerate(LENGTHS)]
TABLE = pyarrow.table({"tokens": pyarrow.array(TOKENS, pyarrow.list_(pyarrow.int32()))})
WIDTHS = [2, 4, 8, 8, 2]  # of batches of five, whose longest row is on either replica
TOTAL = sum(map(sum, TOKENS))


@pytest.fixture(scope="module")
def client():
    with replica.local_cluster(2) as client:
        yield client


def dataset(source=TABLE, **options):
    return Dataset(source, 5, pad_to=(2, 4, 8), **options)


def make_step(psum):
    def step(state, batch, mask):
        values, lengths = batch["tokens"]
        total = state["total"] + psum(values.sum(dtype=np.int32))
        outputs = {"twice": Ragged(2 * values, lengths), "width": lengths * 0 + values.shape[1]}
        return {**state, "total": total}, outputs

    return step


STEPS = {
    "numpy": make_step(replica.psum),
    "jax": replica.jax.step(make_step(lambda x: jax.lax.psum(x, "replica"))),
}
START = {"total": np.int32(0), "weights": np.arange(3, dtype=np.float32)}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("is_stored", [False, True])
def test_each_batch_has_its_least_width_and_outputs_have_the_greatest(
    client, tmp_path, step, is_stored
):
    parquet.write_table(TABLE, path := tmp_path / "in.parquet")
    data = dataset(path if is_stored else TABLE)
    state, outputs = client.run_steps(STEPS[step], START, data, input_order=True)
    assert (state["total"], state["weights"].tolist()) == (TOTAL, [0, 1, 2])
    assert outputs["width"].tolist() == np.repeat(WIDTHS, 5)[:23].tolist()
    assert outputs["twice"].values.tolist() == [
        [2 * x for x in (row + [0] * 8)[:8]] for row in TOKENS
    ]


@pytest.mark.parametrize("step", STEPS)
def test_a_run_recovers_and_resumes_and_writes_lists(client, tmp_path, step):
    def disturb(number, outputs):
        if number == 1:
            os.kill(client.devices[1].pid, signal.SIGKILL)
        elif number == 7:
            raise KeyboardInterrupt

    path, data = tmp_path / "out.parquet", dataset(epochs=2, shuffle=1)
    options = {"write_to": path, "checkpoint": tmp_path, "checkpoint_every": 3}
    with pytest.raises(KeyboardInterrupt):
        client.run_steps(STEPS[step], START, data, callback=disturb, **options)
    assert client.run_steps(STEPS[step], START, data, **options)[0]["total"] == 2 * TOTAL
    assert parquet.read_table(path)["twice"].to_pylist() == 2 * [[2 * x for x in r] for r in TOKENS]


def test_a_stream_has_its_widths_in_every_epoch(client):
    batches = [{"tokens": [np.array(row, np.int32) for row in TOKENS[n : n + 5]]} for n in (0, 5)]
    data, ended = dataset(lambda: batches, epochs=2), []
    _, outputs = client.run_steps(
        STEPS["numpy"], START, data, on_epoch=lambda n, _: ended.append(n)
    )
    assert (outputs["width"][:, 0, 0].tolist(), ended) == ([2, 4, 2, 4], [0, 1])


def test_two_columns_share_a_width(client):
    data = dataset(TABLE.append_column("reversed", TABLE["tokens"][::-1]))
    _, widths = client.run_steps(
        lambda n, b, _: (n, [x.values.shape[1] for x in b.values()]), 0, data
    )
    assert [x.tolist() for x in widths] == 2 * [[[width] * 2 for width in (2, 8, 8, 8, 2)]]


def test_each_width_calls_its_own_python_callback(client):
    def step(state, batch, mask):
        values = batch["tokens"].values
        return state, jax.pure_callback(lambda x: x * 0 + values.shape[1], values, values)

    _, outputs = client.run_steps(replica.jax.step(step), None, dataset())
    assert outputs[:, 1, 0].tolist() == [[width] * width + [0] * (8 - width) for width in WIDTHS]


@pytest.mark.parametrize(
    ("at_four", "message"),
    [
        (lambda n, x: (n, x.min()), "some rows will be padding"),
        (lambda n, x: (n + x.sum(dtype=np.int32), x.sum()), "state .* is shared"),
        (lambda n, x: (n, x), r"outputs is s64\[3,4\] at width 4, which cannot be padded"),
        (lambda n, x: (n, None), "the same outputs at every width"),
    ],
)
def test_every_width_is_checked(client, at_four, message):
    def step(n, batch, mask):
        x = batch["tokens"].values.astype(np.int64)
        return at_four(n, x) if x.shape[1] == 4 else (n, x.sum())

    with pytest.raises(InvalidArgumentError, match=message):
        client.run_steps(step, np.int32(0), dataset())
