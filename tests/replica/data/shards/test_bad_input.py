"""A shard that cannot be used is named, with its column and row. No row is skipped."""

import decimal
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shard_files import assert_same, columns_of, read_all, read_as_workers, write, write_parts

from replica import Dataset, FailedPreconditionError, InvalidArgumentError, NotFoundError
from replica.data.dataset import source_of
from replica.data.shards.reader import ShardReader

GOOD = {"n": [1, 2, 3, 4, 5], "v": [[1.0, 2.0]] * 5}
PAIRS = [[1.0, 2.0]] * 3


@pytest.mark.parametrize("shuffle", [None, 0])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": [1, 2, 3, None, 5]}, "column 'n', row 3 is null"),
        ({"v": [*PAIRS, None, [1.0, 2.0]]}, "column 'v', row 3 is null"),
        ({"v": [*PAIRS, [1.0, 2.0], [1.0, None]]}, "column 'v', row 4 holds an item that is null"),
        ({"v": [*PAIRS, [1.0], [1.0, 2.0, 3.0]]}, "column 'v', row 3 has 1 values.*pad_to"),
        ({"n": list("abcde")}, "column 'n' holds text from row 0"),
        ({"n": [decimal.Decimal("1.5")] * 5}, "column 'n' holds decimal"),
        ({"n": [1.0] * 5}, r"column 'n' holds float64 .* in \S+/a.parquet it holds int64"),
        ({"n": np.arange(5, dtype=np.int32)}, "column 'n' holds int32"),
        ({"n": [[1]] * 5}, r"column 'n' holds int64\[\?\]"),
        ({"n": None}, r" has no column 'n', which \S+/a.parquet has"),
    ],
)
def test_a_bad_column_is_named_with_its_file_and_row(tmp_path, change, message, shuffle):
    pq.write_table(pa.table(GOOD), tmp_path / "a.parquet")
    bad = {name: values for name, values in (GOOD | change).items() if values is not None}
    pq.write_table(pa.table(bad), tmp_path / "b.parquet", row_group_size=2)
    with pytest.raises(InvalidArgumentError, match=f"{tmp_path}/b.parquet(, )?{message}"):
        read_as_workers(Dataset(tmp_path, 4, shuffle=shuffle), 2)


def test_a_column_that_only_a_later_shard_has_is_not_dropped_in_silence(tmp_path):
    write(tmp_path / "a.parquet", {"x": np.arange(3)})
    write(tmp_path / "b.parquet", {"x": np.arange(3), "y": np.arange(3)})
    with pytest.raises(InvalidArgumentError, match=r"a\.parquet has no column 'y'"):
        Dataset(tmp_path, 2)


def test_a_row_longer_than_every_width_is_named(tmp_path):
    pq.write_table(pa.table({"t": [[1], [], [1, 2], [1, 2, 3]]}), tmp_path / "a.parquet", 2)
    with pytest.raises(InvalidArgumentError, match="'t', row 3 has 3 values, but pad_to ends at 2"):
        read_all(Dataset(tmp_path, 2, pad_to=(1, 2)))


@pytest.mark.parametrize("suffix", [".parquet", ".feather", ".arrows", ".npy", ".npz", ".csv.gz"])
def test_a_shard_that_is_cut_short_is_named(tmp_path, suffix):
    _, path = write_parts(tmp_path, suffix, [40, 40])
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(InvalidArgumentError, match=f"{path}.* cannot be read"):
        Dataset(tmp_path, 4)


@pytest.mark.parametrize("suffix", [".parquet", ".npz"])
def test_a_flipped_bit_is_found_if_the_file_has_checksums(tmp_path, suffix):
    values, path = np.random.default_rng(0).random(4000), tmp_path / f"a{suffix}"
    if suffix == ".npz":
        np.savez(path, x=values)
    else:
        pq.write_table(pa.table({"x": values}), path, 1000, write_page_checksum=True)
    data = bytearray(path.read_bytes())
    data[data.index(values[2500].tobytes())] ^= 1
    path.write_bytes(data)
    rows = "2,000 to 2,999" if suffix == ".parquet" else "0 to 3,999"
    with pytest.raises(InvalidArgumentError, match=f"{path}, rows {rows}, cannot be read"):
        read_all(Dataset(tmp_path, 100))


def test_paths_that_lead_to_no_shards_are_named(tmp_path):
    (tmp_path / "_SUCCESS").touch()
    for source, message in [
        (f"{tmp_path}/*.parquet", rf"no file matches {tmp_path}/\*.parquet"),
        (tmp_path, f"there are no files in {tmp_path}"),
        ([tmp_path / "gone.csv"], f"there is no file or folder {tmp_path}/gone.csv"),
    ]:
        with pytest.raises(NotFoundError, match=message):
            Dataset(source, 2)


def test_paths_in_no_fixed_order_are_refused(tmp_path):
    write_parts(tmp_path, ".parquet", [1, 1])
    with pytest.raises(InvalidArgumentError, match=r"give shards in a list, as sorted\(paths\)"):
        read_all(Dataset(tmp_path.glob("*.parquet"), 2))


def test_a_folder_of_mixed_files_is_refused_rather_than_read_in_part(tmp_path):
    write(tmp_path / "a.parquet", columns_of(0, 3))
    for name in "b.csv", "b.jsonl", "a.parquet.tmp":
        (tmp_path / name).write_text("x\n1\n")
        with pytest.raises(InvalidArgumentError, match=f"{name} are different kinds of file"):
            Dataset(tmp_path, 2)
        (tmp_path / name).unlink()


def test_a_partition_must_be_a_number_if_it_is_asked_for(tmp_path):
    write(tmp_path / "day=mon" / "k=1" / "a.parquet", {"x": np.arange(3)})
    with pytest.raises(InvalidArgumentError, match="column 'day' holds text"):
        Dataset(tmp_path, 2, columns=["x", "day"])
    write(tmp_path / "day=mon" / "k=__HIVE_DEFAULT_PARTITION__" / "a.parquet", {"x": np.arange(3)})
    with pytest.raises(
        InvalidArgumentError, match=r"PARTITION__/a\.parquet, column 'k', row 0 is null"
    ):
        Dataset(tmp_path, 2)


def test_the_arrays_of_a_shard_must_agree(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((3, 2)), y=np.zeros(4))
    with pytest.raises(InvalidArgumentError, match="'x' has 3 rows, but column 'y' has 4"):
        Dataset(tmp_path, 2)
    np.savez(tmp_path / "b.npz", x=np.zeros((3, 5)), y=np.array([None] * 3))
    with pytest.raises(InvalidArgumentError, match=r"b\.npz, column 'x' holds float64\[5\]"):
        Dataset(tmp_path, 2, columns=["x"])


@pytest.mark.parametrize("suffix", [".parquet", ".feather", ".csv", ".npy"])
@pytest.mark.parametrize("change", ["rewritten", "replaced", "backdated", "cut", "removed"])
def test_a_shard_that_changes_during_a_run_is_named(tmp_path, suffix, change):
    path = write(tmp_path / f"a{suffix}", {"x": np.arange(100, 200)})
    os.utime(path, (1e9, 1e9))
    steps = Dataset(tmp_path, 50, epochs=3).shards(1)
    next(steps)
    other = write(tmp_path / f"_b{suffix}", {"x": np.arange(200, 300)})
    if change in ("rewritten", "backdated"):
        with path.open("r+b") as file:
            file.write(other.read_bytes())
        os.utime(path, (1e9, 1e9) if change == "backdated" else None)
    else:
        actions = {"replaced": other.replace, "cut": lambda x: os.truncate(x, 9)}
        actions.get(change, os.unlink)(path)
    with pytest.raises(FailedPreconditionError, match=f"{path} (has changed|was removed) during"):
        for [(batch, _)] in steps:
            assert batch["x"].max() < 200


def test_another_host_may_have_a_copy_but_no_other_file(tmp_path, monkeypatch):
    path = write(tmp_path / "data" / "a.npy", {"x": np.arange(9)})
    saved = shutil.copy(path, tmp_path / "saved")
    monkeypatch.setattr("time.time", lambda: 2.0**40)  # the copies below were there before
    description = source_of(Dataset(path.parent, 9)).reader().leave_to_workers()
    monkeypatch.undo()
    monkeypatch.setenv("REPLICA_HOST", "elsewhere")

    def read():
        reader = ShardReader(description, 0, 1)
        try:
            return {"x": reader.read(0, 1)[1][0]}
        finally:
            reader.close()

    os.replace(saved, path)
    assert_same(read(), {"x": np.arange(9)})
    write(path, {"x": np.arange(9) + 1})
    with pytest.raises(FailedPreconditionError, match="not the file that the client has"):
        read()
    path.unlink()
    with pytest.raises(FailedPreconditionError, match="read_by_workers=False"):
        read()
