"""Workers read their own rows of shards, on every kind of cluster."""

import os
import signal

import numpy as np
import pyarrow
import pytest
from by_hand import Commands
from clusters import assert_same, start
from pyarrow import parquet

import replica
from replica import Dataset
from replica.api import core_of
from replica.data.shards.reader import ShardReader
from replica.protocol.messages import DeviceRequest, Feed

X = np.arange(1, 212, dtype=np.int64)


def simulated(replicas):
    return replica.simulated_cluster(replica.Topology(hosts=replicas))


@pytest.fixture(scope="module", params=["shared memory", "messages", "simulated"])
def client(request):
    is_simulated = request.param == "simulated"
    with simulated(3) if is_simulated else start(request.param, 3) as client:
        yield client


def write_shards(folder, values=X):
    folder.mkdir(exist_ok=True)
    for number, first in enumerate(range(0, len(values), 50)):
        table = pyarrow.table({"x": values[first : first + 50]})
        parquet.write_table(table, folder / f"{number}.parquet", row_group_size=20)
    return folder


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"))


def step(mixed, batch, mask):
    """Its state changes if any batch is repeated, skipped or moved."""
    return (mixed * 31 + replica.psum(batch["x"].sum())) % 1_000_003, batch["x"]


def expected(data, replicas=3):
    mixed, outputs = 1, [[batch["x"] for batch, _ in shards] for shards in data.shards(replicas)]
    for rows in outputs:
        mixed = (mixed * 31 + np.sum(rows)) % 1_000_003
    return np.int64(mixed), np.array(outputs)


@pytest.mark.parametrize("shuffle", [None, 4])
def test_only_positions_pass_through_the_client(client, shards, monkeypatch, shuffle):
    data, link, feeds = (
        Dataset(shards, 10, epochs=3, shuffle=shuffle),
        core_of(client).session.link,
        [],
    )

    def send(message, send=link.send):
        if isinstance(message, DeviceRequest) and isinstance(message.operation, Feed):
            feeds.append(message.operation.batches)
        send(message)

    monkeypatch.setattr(link, "send", send)
    assert_same(client.run_steps(step, 1, data), expected(data))
    assert sum(x.nbytes for values in feeds if values for x in values.leaves) == 8 * 3 * 66


def test_a_stop_a_nested_run_and_a_checkpoint_keep_their_places(client, shards, tmp_path):
    data, other = Dataset(shards, 10, epochs=3, shuffle=1), Dataset(shards, 100)

    def on_epoch(epoch, state):
        assert_same(client.run_steps(step, 1, other), expected(other))

    options = {"on_epoch": on_epoch, "checkpoint": tmp_path, "keep_outputs": True}
    client.run_steps(step, 1, data, callback=lambda n, _: n == 30, **options)
    assert_same(client.run_steps(step, 1, data, **options), expected(data))


@pytest.mark.slow
def test_a_run_recovers_and_resumes_on_another_number_of_replicas(shards, tmp_path):
    def callback(number, outputs):
        if number == 9:
            os.kill(first.devices[0].pid, signal.SIGKILL)
        return number == 37

    data = Dataset(shards, 10, epochs=3, shuffle=1)
    options = {"checkpoint": tmp_path, "input_order": True}
    with replica.local_cluster(2) as first, pytest.raises(replica.ReplicaError, match="stopped"):
        first.run_steps(step, 1, data, callback=callback, **options)
    with simulated(5) as second:
        assert_same(second.run_steps(step, 1, data, **options), (expected(data)[0], np.tile(X, 3)))


def test_a_workers_error_comes_whole_unless_the_run_stops_before_it(client, tmp_path):
    values = [*X[:170].tolist(), None, *X[171:].tolist()]
    data = Dataset(write_shards(tmp_path, values), 10, shuffle_window=200)
    message = r"replica \d: .*3\.parquet, column 'x', row 20 is null"
    for callback in None, lambda n, _: n == 20:
        with pytest.raises(replica.InvalidArgumentError, match=message):
            client.run_steps(step, 1, data, callback=callback)
    state, _ = client.run_steps(step, 1, data, callback=lambda n, _: n == 9)
    assert state == expected(Dataset({"x": X[:100]}, 10))[0]


def test_a_read_that_was_given_up_disturbs_no_later_run(shards, monkeypatch):
    def fail_once(reader, step, limit, read=ShardReader.read):
        if step and not failed:
            failed.append(step)
            raise MemoryError("no room for a window")
        return read(reader, step, limit)

    data, failed = Dataset(shards, 10), []
    with simulated(3) as client, monkeypatch.context() as patch:
        patch.setattr(ShardReader, "read", fail_once)
        with pytest.raises(replica.ResourceExhaustedError, match="no room for a window"):
            client.run_steps(step, 1, data)
        patch.undo()
        assert_same(client.run_steps(step, 1, data), expected(data))


@pytest.mark.slow
def test_workers_started_by_hand_read_or_say_what_they_lack(tmp_path):
    data = Dataset(write_shards(tmp_path / "shards"), 10, shuffle=0)
    wanted = expected(data, 2)

    def removing(*arguments):
        """It is traced after the client has listed the files, and before the workers read."""
        (tmp_path / "shards" / "2.parquet").unlink(missing_ok=True)
        return step(*arguments)

    with Commands(tmp_path) as commands:
        commands.serve("--replicas", 2)
        commands.worker("a"), commands.worker("b")
        with replica.connect(commands.address, keys=commands.keys) as client:
            assert_same(client.run_steps(step, 1, data), wanted)
            with pytest.raises(
                replica.ReplicaError, match=r"on [ab], .*2\.parquet.*read_by_workers"
            ):
                client.run_steps(removing, 1, data)
