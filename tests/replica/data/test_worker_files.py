"""Workers that read their own rows of a file."""

import time

import numpy as np
import pytest
from clusters import assert_same, start

import replica
from replica.api import core_of
from replica.protocol import codec
from replica.protocol.messages import DeviceRequest
from transport.messages import wire

X = np.arange(41 * 500, dtype=">f4").reshape(500, 41).T  # of the other byte order, column-major
Y = np.arange(41, dtype=np.int8)


@pytest.fixture(scope="module")
def client():
    with start("messages", replicas=2) as client:
        yield client


def echoed(client, source, **options):
    data = replica.Dataset(source, batch_size=9, epochs=2, shuffle=3, **options)
    _, outputs = client.run_steps(lambda n, batch, mask: (n, (batch, mask)), np.int32(0), data)
    return tuple(replica.tree_leaves(outputs))


def test_the_batches_are_the_same_but_do_not_pass_through_the_client(client, tmp_path, monkeypatch):
    np.save(tmp_path / "x.npy", X)
    np.savez_compressed(tmp_path / "more.npz", z=Y, a=-Y)
    monkeypatch.chdir(tmp_path)
    source, link, sizes = (
        {"x": "x.npy", "more": tmp_path / "more.npz"},
        core_of(client).session.link,
        [],
    )

    def send(message, send=link.send):
        if isinstance(message, DeviceRequest):
            sizes.append(sum(map(len, wire.encode(codec.encode(message)))))
        send(message)

    monkeypatch.setattr(link, "send", send)
    through_client, sent = echoed(client, source), sum(sizes)
    assert_same(echoed(client, source, read_by_workers=True), through_client)
    assert sent > 2 * X.nbytes > 4 * (sum(sizes) - sent)


def test_a_worker_with_another_file_or_none_says_so(client, tmp_path):
    np.save(path := tmp_path / "y.npy", Y)
    data = replica.Dataset(path, batch_size=9, read_by_workers=True)

    def replacing(n, batch, mask):
        """It is traced after the client has opened its file, and before the workers do."""
        np.save(tmp_path / "other.npy", Y[::-1])
        (tmp_path / "other.npy").replace(path)
        return n, batch

    with pytest.raises(replica.FailedPreconditionError, match=r"\d: on .*not the file that the cl"):
        client.run_steps(replacing, np.int32(0), data)
    path.unlink()
    with pytest.raises(replica.FailedPreconditionError, match=r"replica \d: on .*there is no file"):
        client.run_steps(lambda n, batch, mask: (n, batch), np.int32(0), data)


def test_a_large_file_that_is_replaced_is_never_mixed_with_the_old_one(
    client, tmp_path, monkeypatch
):
    def save(value):
        """The two differ only in a block that the sampled checksum skips."""
        rows = np.lib.format.open_memmap(tmp_path / "new.npy", "w+", np.uint8, (4096, 1 << 16))
        rows[401, 0] = value
        (tmp_path / "new.npy").replace(tmp_path / "x.npy")

    def run(on_trace=None, on_step=lambda step: None):
        def step(n, rows, mask):
            on_trace and on_trace()
            return n + replica.psum(rows[:, 0].sum(dtype=int)), None

        data = replica.Dataset(tmp_path / "x.npy", 8, read_by_workers=True)
        return client.run_steps(step, 0, data, callback=lambda n, _: on_step(n) or n == 60)[0]

    save(1)
    assert run(on_step=lambda step: step == 0 and save(2)) == 1
    link = core_of(client).session.link

    def send_late(message, send=link.send):
        """By the time it arrives, the new file is older than the run was when it was sent."""
        time.sleep(0.1 * isinstance(message, DeviceRequest))
        send(message)

    with monkeypatch.context() as patch:
        patch.setattr(link, "send", send_late)
        with pytest.raises(replica.FailedPreconditionError, match="has changed during the run"):
            run(on_trace=lambda: save(3))
    assert run() == 3


@pytest.mark.parametrize("source", [Y, [Y, Y]])
def test_only_files_can_be_read_by_workers(source):
    with pytest.raises(replica.InvalidArgumentError, match="read_by_workers needs"):
        replica.Dataset(source, batch_size=9, read_by_workers=True)
