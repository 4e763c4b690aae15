"""Files that change on disk give their new rows or an error, and never garbage or a signal."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import replica
from replica import Dataset, FailedPreconditionError
from replica.data.files import ArrayFile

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


def test_another_process_cannot_cut_a_file_short_in_the_middle_of_a_read(tmp_path):
    np.save(path := tmp_path / "x.npy", OLD)
    file = ArrayFile(path)
    opening = "import os, sys; os.open(sys.argv[1], os.O_WRONLY | os.O_TRUNC | os.O_NONBLOCK)"
    command = [sys.executable, "-c", opening, path]
    with file.unchanged():
        assert b"BlockingIOError" in subprocess.run(command, capture_output=True).stderr
        assert file.arrays.sum() == 10_000
    subprocess.run(command, check=True)
    with pytest.raises(FailedPreconditionError, match="was written to"), file.unchanged():
        file.arrays.sum()


def test_nor_can_one_that_has_waited_for_the_read_before(tmp_path, monkeypatch):
    monkeypatch.setattr("replica.data.files._WRITER_SECONDS", 100)
    np.save(path := tmp_path / "x.npy", OLD)
    file = ArrayFile(path)
    with path.open("r+b") as writer:
        truncation = threading.Timer(0.05, writer.truncate, [0])
        truncation.start()
        with pytest.raises(FailedPreconditionError, match="was written to"), file.unchanged():
            pytest.fail("the read began while the writer was about to truncate the file")
        truncation.join()
