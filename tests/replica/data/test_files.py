"""Files that change on disk give their new rows or an error, and never garbage or a signal."""

import os
import subprocess
import sys
import tempfile
import threading

import numpy as np
import pytest

import replica
from replica import Dataset, FailedPreconditionError

OLD = np.ones(10_000)
NEW = [np.ones(20_000, "f4"), np.full(20_000, 2.0), np.ones(100), np.arange(10_000)]


@pytest.fixture(scope="module")
def client():
    with replica.local_cluster(2) as client:
        yield client


def total(client, data, **options):
    def step(total, rows, mask):
        return total + replica.psum(np.sum(replica.tree_leaves(rows)[0] * mask, dtype=float)), None

    return client.run_steps(step, np.float64(0), data, **options)[0]


@pytest.mark.parametrize("read_by_workers", [False, True])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_each_run_reads_the_file_as_it_is_then(client, tmp_path, save, read_by_workers):
    def write(rows):
        with (tmp_path / "x").open("wb") as file:
            save(file, rows)

    write(OLD)
    os.utime(tmp_path / "x", (0, 0))
    data = Dataset(tmp_path / "x", 100, read_by_workers=read_by_workers)
    for rows in NEW:
        write(rows)
        assert total(client, data) == rows.sum()


def test_a_file_outlasts_its_name_and_the_working_directory(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", OLD)
    np.save("y.npy", 2 * OLD)
    data = Dataset("x.npy", 100)
    monkeypatch.chdir("/")

    def replace(step, _):
        if step == 1:
            (tmp_path / "y.npy").replace(tmp_path / "x.npy")

    assert [total(client, data, callback=replace), total(client, data)] == [10_000, 20_000]
    (tmp_path / "x.npy").unlink()
    assert total(client, data) == 20_000


@pytest.mark.parametrize("rows", NEW)
@pytest.mark.parametrize("opened", [str, lambda path: np.load(path, mmap_mode="r")[:-100]])
def test_a_file_that_is_saved_during_a_run_is_named(client, tmp_path, rows, opened):
    np.save(path := tmp_path / "x.npy", OLD)
    os.utime(path, (0, 0))
    data = Dataset(opened(path), 100)
    with pytest.raises(FailedPreconditionError, match=r"x\.npy was written to while"):
        total(client, data, callback=lambda step, _: step == 1 and np.save(path, rows))


def test_the_users_own_mapping_may_be_written_between_runs(client, tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", float, (100,))
    data = Dataset(rows, 100)
    rows[:] = 3
    rows.flush()
    assert total(client, data) == 300


def test_a_write_is_seen_though_the_modification_time_is_put_back(tmp_path):
    np.save(path := tmp_path / "x.npy", OLD)
    before, shards = path.stat(), Dataset(path, 100).shards(1)
    next(shards)
    for harmless in lambda: path.chmod(0o600), lambda: os.link(path, tmp_path / "y.npy"):
        harmless()
        next(shards)
    changed = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == changed:
        np.save(path, 2 * OLD)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(FailedPreconditionError, match="was written to"):
        next(shards)


@pytest.mark.parametrize("opened", ["as the mapping", "by path", "for the workers"])
def test_an_edit_through_a_mapping_is_seen_in_any_row(client, tmp_path, opened):
    """It moves no timestamp, as its page is dirty already, and a sample would miss its block."""
    rows = np.lib.format.open_memmap(path := tmp_path / "x.npy", "w+", np.uint8, (4100, 1 << 16))
    rows[701, 0] = 1
    source = rows if opened == "as the mapping" else path
    data = Dataset(source, 100, read_by_workers=opened == "for the workers")

    def edit(step, _):
        rows[701, 0] += step == 8
        return step == 9

    with pytest.raises(FailedPreconditionError, match=r"x\.npy was (changed during|written to)"):
        client.run_steps(lambda *_: (None, None), None, data, callback=edit)


def test_so_is_one_on_tmpfs_however_old_the_file(client, monkeypatch):
    monkeypatch.setattr("replica.data.mappings._WRITEBACK_SECONDS", -1)
    with open(os.memfd_create("x"), "rb") as file:
        rows = np.lib.format.open_memmap(path := f"/proc/self/fd/{file.fileno()}", "w+", int, (99,))
        rows[:] = 1
        with pytest.raises(FailedPreconditionError, match="was changed during the run"):
            total(client, Dataset(path, 10), callback=lambda step, _: rows.fill(2))


def test_an_edit_by_another_thread_is_seen_without_a_callback(client, tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", float, (100,))
    stop = threading.Event()

    def edit():
        while not stop.is_set():
            rows[7] += 1

    (editor := threading.Thread(target=edit)).start()
    try:
        with pytest.raises(FailedPreconditionError, match="was changed during the run"):
            total(client, Dataset(rows, 10, epochs=200))
    finally:
        stop.set()
        editor.join()


def test_a_short_run_does_not_read_all_of_a_huge_mapping(client, tmp_path):
    rows = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (1 << 20, 1 << 20))
    rows[:4, 0] = 1  # of a sparse terabyte
    assert total(client, Dataset(rows, 2), callback=lambda step, _: step == 1) == 4


@pytest.mark.parametrize("opened", ["path", "np.load(path, mmap_mode='r+')"])
def test_a_file_that_is_cut_short_in_the_middle_of_reads_gives_an_error(tmp_path, opened):
    """The file is open for writing throughout, so the kernel would grant no lease on it."""
    script = f"""
import sys, threading
import numpy as np, replica
path = sys.argv[1]
for _ in range(10):
    np.save(path, np.ones((2000, 500)))
    with open(path, "r+b") as writer:
        shards = replica.Dataset({opened}, 2000, epochs=None, shuffle=0).shards(1)
        next(shards)
        (cut := threading.Thread(target=writer.truncate, args=[4096])).start()
        try:
            assert all(batch.all() for [(batch, _)] in shards)
        except replica.FailedPreconditionError as error:
            print(error)
        cut.join()
"""
    command = [sys.executable, "-c", script, tmp_path / "x.npy"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.count("x.npy was written to") == 10


def test_so_does_a_mapping_that_has_no_name(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        data = Dataset(np.memmap(file, float, "w+", shape=10_000), 10_000)
        file.truncate(4096)
        with pytest.raises(FailedPreconditionError, match="a mapped file was cut short"):
            next(data.shards(1))


@pytest.mark.parametrize("shuffle", [None, 0])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x,
        lambda x: x[::-2, 1:, ::3],
        lambda x: x[:, None, 2],
        lambda x: x.T,
        lambda x: x[:, :0],
        lambda x: x.ravel(),
    ],
)
def test_any_view_of_a_mapping_is_read_rightly(tmp_path, view, shuffle):
    np.save(tmp_path / "x.npy", whole := np.arange(5001 * 28.0).reshape(5001, 4, 7))
    [(got, _)], [(want, _)] = (
        next(Dataset(view(x), len(view(x)) + 1, shuffle=shuffle).shards(1))
        for x in (np.load(tmp_path / "x.npy", mmap_mode="r"), whole)
    )
    np.testing.assert_array_equal(got, want, strict=True)
