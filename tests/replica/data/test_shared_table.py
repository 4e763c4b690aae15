"""Tables that the replicas read for themselves give the batches that would have been sent."""

import numpy as np
import pytest

import replica
from replica.api import core_of
from replica.data import shared_table

ROWS = np.arange(23 * 6).reshape(23, 6)
COLUMNS = (ROWS[:, ::2], ROWS.astype(">f4"), ROWS[:, 0] % 2 == 0, ROWS[:, :0])


@pytest.fixture(scope="module")
def client():
    with replica.local_cluster(3) as client:
        yield client


@pytest.mark.parametrize(
    ("epochs", "limit", "copies"),
    [(9, shared_table.MAX_LENT_BYTES, 1), (2, shared_table.MAX_LENT_BYTES, 0), (9, 99, 0)],
)
def test_a_small_table_that_repeats_is_copied_once(client, monkeypatch, epochs, limit, copies):
    made, copy = [], shared_table.SharedTable._copy
    monkeypatch.setattr(shared_table, "MAX_LENT_BYTES", limit)
    monkeypatch.setattr(
        shared_table.SharedTable, "_copy", lambda *arguments: made.append(copy(*arguments))
    )
    data = replica.Dataset(COLUMNS, 7, epochs=epochs, shuffle=3)
    _, seen = client.run_steps(lambda state, batch, mask: (state, (*batch, mask)), None, data)
    for step, shards in enumerate(data.shards(3)):
        for number, (batch, mask) in enumerate(shards):
            for got, want in zip(seen, (*batch, mask), strict=True):
                np.testing.assert_array_equal(got[step, number], want)
    assert (len(made), len(seen[0])) == (copies, 4 * epochs)
    assert core_of(client).cluster.device(None).allocator.used_bytes == 0
