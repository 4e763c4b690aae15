"""A step sees the same batches whether it is sent their rows or looks them up by number."""

import numpy as np
import pytest
from clusters import assert_same, start

import replica
from replica.api import core_of
from replica.training import feeder

ROWS = np.arange(23 * 6).reshape(23, 6)
COLUMNS = (ROWS[:, ::2], ROWS.astype(">f4"), ROWS[:, 0] % 2 == 0, ROWS[:, :0])


@pytest.fixture(scope="module", params=["shared memory", "messages"])
def client(request):
    with start(request.param, replicas=3) as client:
        yield client


@pytest.mark.parametrize("epochs", [2, 9])
@pytest.mark.parametrize("storage", ["arrays", "files", "files read by workers"])
def test_every_route_gives_the_same_batches(client, tmp_path, storage, epochs):
    paths = tuple(tmp_path / f"{number}.npy" for number in range(len(COLUMNS)))
    for path, column in zip(paths, COLUMNS):
        np.save(path, column)
    source, by_workers = COLUMNS if storage == "arrays" else paths, "workers" in storage
    data = replica.Dataset(source, 7, epochs=epochs, shuffle=3, read_by_workers=by_workers)
    _, seen = client.run_steps(lambda state, batch, mask: (state, (*batch, mask)), None, data)
    assert len(seen[0]) == 4 * epochs
    for step, shards in enumerate(replica.Dataset(COLUMNS, 7, epochs=epochs, shuffle=3).shards(3)):
        for number, (batch, mask) in enumerate(shards):
            for got, want in zip(seen, (*batch, mask), strict=True):
                np.testing.assert_array_equal(got[step, number], want)


@pytest.mark.parametrize(
    ("epochs", "limit", "copies"), [(9, 1 << 20, 1), (2, 1 << 20, 0), (9, (1 << 20) - 1, 0)]
)
def test_a_small_table_that_repeats_takes_device_memory_once(
    client, monkeypatch, epochs, limit, copies
):
    monkeypatch.setattr(feeder, "MAX_COPIED_BYTES", limit)
    core, used = core_of(client), []
    device = core.cluster.device(None)
    data = replica.Dataset(np.ones((32, 1 << 15), np.uint8), 8, epochs=epochs)
    client.run_steps(
        lambda *_: (None, None),
        None,
        data,
        callback=lambda *_: used.append(device.allocator.used_bytes),
    )
    assert max(used) >> 20 == copies * core.session.link.shares_memory
    assert device.allocator.used_bytes == 0


@pytest.mark.parametrize("stop", [2, 4, 17])
def test_a_list_that_is_copied_once_gives_and_resumes_what_any_stream_does(client, tmp_path, stop):
    def run(source, **options):
        data = replica.Dataset(source, epochs=6)
        return client.run_steps(lambda n, batch, mask: (n, (*batch, mask)), None, data, **options)[
            1
        ]

    batches = list(zip(*(np.split(column, [7, 9, 16]) for column in COLUMNS)))
    wanted, stream = run(lambda: iter(batches)), lambda: iter(batches)
    for name, (first, second) in {"a": (batches, stream), "b": (stream, batches)}.items():
        options = {"checkpoint": tmp_path / name, "keep_outputs": True}
        run(first, callback=lambda step, _: step + 1 == stop, **options)
        assert_same(run(second, **options), wanted)
    with pytest.raises(replica.FailedPreconditionError, match="cannot be rewound"):
        run(batches[::-1], **options)


def test_such_a_lists_short_batch_is_refused_only_in_its_turn(client):
    data = replica.Dataset(np.split(ROWS, [6, 12, 18]), epochs=3)
    client.run_steps(lambda n, x, _: (n, x.min()), None, data, callback=lambda n, _: n == 2)
    with pytest.raises(replica.InvalidArgumentError, match="batch 3 has 5 of 6 rows"):
        client.run_steps(lambda n, x, _: (n, x.min()), None, data)
