"""Every format and way of naming shards gives the rows that were written."""

import tracemalloc

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from shard_files import (
    BIG,
    assert_same,
    columns_of,
    read_all,
    read_as_workers,
    write,
    write_parts,
)

from replica import Dataset, InvalidArgumentError, Ragged
from replica.data.dataset import source_of

SIZES = [33, 0, 1, 70, 7, 40]


@pytest.mark.parametrize(
    "suffix", [".parquet", ".feather", ".arrows", ".csv", ".csv.gz", ".npy", ".npz"]
)
def test_each_row_comes_once_in_one_order_on_any_replica_count(tmp_path, suffix, monkeypatch):
    monkeypatch.setattr("replica.data.shards.reader._MOST_PIECE_BYTES", 90)
    monkeypatch.setattr("replica.data.shards.formats.csv_files._BLOCK_BYTES", 700)
    monkeypatch.setattr("replica.data.shards.formats.arrays._BLOCK_BYTES", 500)
    write_parts(tmp_path, suffix, SIZES)
    want = columns_of(0, sum(SIZES))
    if "csv" in suffix:
        del want["x"]
    assert_same(read_all(Dataset(tmp_path, 9), 2), want)
    assert_same(read_as_workers(Dataset(tmp_path, 9), 4), want)
    data = Dataset(tmp_path, 9, shuffle=1, epochs=2, shuffle_window=2000)
    shuffled = read_all(data)
    first, second = order = (shuffled["id"] - BIG).reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(sum(SIZES))) != list(first) != list(second)
    assert_same(shuffled, {name: x[order.ravel()] for name, x in want.items()})
    for replicas in 2, 7:
        assert_same(read_as_workers(data, replicas), shuffled)
    for step, row in (5, 45), (17, 151), (29, 151 + 12 * 9):
        assert_same(read_as_workers(data, 3, step), {k: x[row:] for k, x in shuffled.items()})


def test_folders_patterns_lists_and_urls_name_the_same_shards(tmp_path):
    paths = write_parts(tmp_path / "a [copy]", ".parquet", [5, 9, 3])
    folder, want = paths[0].parent, columns_of(0, 17)
    for name in (
        "_SUCCESS",
        ".part-0.parquet.crc",
        "README.md",
        "_temporary/0.parquet",
        "._x.parquet",
    ):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("not data")
    (folder / "part-0001b.parquet").touch()
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked" / "inner").symlink_to(folder)
    for source in (
        folder,
        f"{folder}/",
        f"file://{folder}",
        f"{tmp_path}/a*/*.parquet",
        f"{tmp_path}/a*",
        f"{tmp_path}/linked/**/part-*.parquet",
        tmp_path / "linked",
        paths,
    ):
        assert_same(read_all(Dataset(source, 4)), want)
    assert list(read_all(Dataset([paths[2], paths[0]], 4))["y"] * 4) == [14, 15, 16, 0, 1, 2, 3, 4]
    assert_same(read_all(Dataset(paths[0].rename(tmp_path / "000000_0"), 4)), columns_of(0, 5))


def test_files_in_fsspecs_memory_are_read_by_the_client(tmp_path):
    memory, [path] = fsspec.filesystem("memory"), write_parts(tmp_path, ".parquet", [5])
    memory.pipe(f"/{tmp_path.name}/a.parquet", path.read_bytes())
    data = Dataset(f"memory://{tmp_path.name}", 4)
    assert source_of(data).reader().leave_to_workers() is None
    assert_same(read_all(data), columns_of(0, 5))


def test_only_a_few_windows_are_held_in_memory(tmp_path):
    path = write(tmp_path / "a.npy", {"x": np.zeros((100, 250))})
    data = Dataset([path] * 400, 500, shuffle=0, shuffle_window=2 << 20)
    tracemalloc.start()
    try:
        assert sum(mask.sum() for [(_, mask)] in data.shards(1)) == 40_000
        assert tracemalloc.get_traced_memory()[1] < 24 << 20  # of 80 MB
    finally:
        tracemalloc.stop()


def test_columns_may_come_in_any_order_and_only_those_named_are_read(tmp_path):
    pq.write_table(pa.table({"a": [1], "b": [0.5], "note": ["x"]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"a": pa.nulls(0), "c": pa.nulls(0)}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"z": [None], "b": [1.5], "a": [2]}), tmp_path / "2.parquet")
    got = read_all(Dataset(tmp_path, 2, columns=["b", "a"]))
    assert_same(got, {"a": np.array([1, 2]), "b": np.array([0.5, 1.5])})


def test_hive_folders_are_columns_if_they_are_numbers(tmp_path):
    root = tmp_path / "lr=0.1"
    frame = pd.DataFrame(
        {"day": ["mon", "mon", "tue"], "label": [BIG, -3, -3], "x": [0.5, 1.5, 2.5]}, [7, 3, 9]
    )
    frame.to_parquet(root, partition_cols=["day", "label"])
    want = {"label": np.array([-3, BIG, -3]), "x": np.array([1.5, 0.5, 2.5])}
    for source in root, f"{root}/day=*/*/*.parquet", sorted(root.rglob("*.parquet")):
        assert_same(read_all(Dataset(source, 2)), want)
    got = read_all(Dataset(root / "day=tue", 2, columns=["x", "lr", "label"]))
    assert_same(got, {"x": np.array([2.5]), "lr": np.array([0.1]), "label": np.array([-3])})


def test_arrow_types_keep_their_values(tmp_path):
    images = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
    want = {
        "unsigned": np.array([0, 2**64 - 1, 2**53 + 1, 7], np.uint64),
        "half": np.array([np.nan, -0.0, np.inf, 1], np.float16),
        "coded": np.array([5, 9, 5, 5], np.int8),
        "nested": images.astype(np.int64),
        "tensor": images,
        "a.b": np.zeros((4, 0), np.float32),
    }
    table = pa.table(
        {
            "unsigned": want["unsigned"],
            "half": want["half"],
            "coded": pa.array(want["coded"]).dictionary_encode(),
            "nested": images.tolist(),
            "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(images),
            "a.b": pa.array([[]] * 4, pa.large_list(pa.float32())),
        }
    )
    pq.write_table(table, tmp_path / "x.parquet")
    pa.feather.write_feather(table, tmp_path / "x.arrow", chunksize=3)
    for name in "x.parquet", "x.arrow":
        assert_same(read_as_workers(Dataset(tmp_path / name, 3), 2), want)


def test_plain_npy_shards_give_an_array_in_any_layout(tmp_path):
    rows = np.arange(60, dtype=np.int16).reshape(10, 2, 3)
    for number, part in enumerate([rows[:3], np.asfortranarray(rows[3:7]), rows[7:].astype(">i2")]):
        np.save(tmp_path / f"{number}.npy", part)
    np.testing.assert_array_equal(read_as_workers(Dataset(tmp_path, 4), 3), rows, strict=True)


def test_ragged_rows_are_padded_to_the_least_width_that_holds_the_batch(tmp_path):
    tokens = [[1, 2], [], [3], [4, 5, 6, 7, 8], [9, 9, 9]]
    pq.write_table(pa.table({"tokens": tokens, "x": [[0.5, 1]] * 5}), tmp_path / "x.parquet")
    steps = list(Dataset(tmp_path, 2, pad_to=(8, 2, 4)).shards(2))
    got = [[batch["tokens"].values[0].tolist() for batch, _ in shards] for shards in steps]
    assert got == [
        [[1, 2], [0, 0]],
        [[3, 0, 0, 0, 0, 0, 0, 0], [4, 5, 6, 7, 8, 0, 0, 0]],
        [[9, 9, 9, 0], [0, 0, 0, 0]],
    ]
    assert [b["tokens"].lengths[0] for shards in steps for b, _ in shards] == [2, 0, 1, 5, 3, 0]
    batch = steps[0][0][0]
    assert isinstance(batch["tokens"], Ragged) and batch["x"].tolist() == [[0.5, 1]]


def test_a_column_is_ragged_even_if_its_first_rows_are_even(tmp_path):
    table = pa.table({"a": [[1], [2, 3]] * 2, "b": [[4], [5], [6], [7, 8]]})
    pq.write_table(table, tmp_path / "x.parquet", row_group_size=2)
    [[(batch, _)]] = Dataset(tmp_path, 4, pad_to=2).shards(1)
    assert batch["b"].lengths.tolist() == [1, 1, 1, 2]


def test_a_shard_whose_lists_are_all_empty_needs_no_type_for_them(tmp_path):
    for number, rows in enumerate([[[]], [[1], [2, 3]], [[], []]]):
        pq.write_table(pa.table({"t": rows}), tmp_path / f"{number}.parquet")
    values, lengths = read_all(Dataset(tmp_path, 2, pad_to=2))["t"]
    want = [[0, 0], [1, 0], [2, 3], [0, 0], [0, 0]]
    np.testing.assert_array_equal(values, want, strict=True)
    assert lengths.tolist() == [0, 1, 2, 0, 0]
    pq.write_table(pa.table({"t": [[], [None]]}), tmp_path / "3.parquet")
    with pytest.raises(InvalidArgumentError, match=r"3.parquet.* row 1 .* null"):
        read_all(Dataset(tmp_path, 2, pad_to=2))


def test_a_relative_path_keeps_its_meaning_in_another_working_directory(tmp_path, monkeypatch):
    write(tmp_path / "one/data/0.parquet", columns_of(0, 3))
    write(tmp_path / "two/data/0.parquet", columns_of(3, 6))
    monkeypatch.chdir(tmp_path / "one")
    data = Dataset("data", 2)
    monkeypatch.chdir(tmp_path / "two")
    assert_same(read_all(data), columns_of(0, 3))


def test_each_run_reads_the_folder_as_it_is_then(tmp_path):
    write_parts(tmp_path, ".parquet", [5, 9])
    data = Dataset(tmp_path, 4)
    write(tmp_path / "part-0001.parquet", columns_of(5, 7))
    write(tmp_path / "part-0002.parquet", columns_of(7, 11))
    assert_same(read_all(data), columns_of(0, 11))


def test_shards_with_no_rows_give_no_steps(tmp_path):
    write_parts(tmp_path, ".parquet", [0, 0])
    assert list(Dataset(tmp_path, 4, shuffle=0, epochs=None).shards(2)) == []


def test_lists_of_one_value_are_ragged_as_a_later_shard_may_have_empty_ones(tmp_path):
    for number, tags in enumerate([[[7], [8]], [[], [9]]]):
        pq.write_table(pa.table({"tags": tags, "words": [[1], [2, 3]]}), tmp_path / f"{number}.pq")
    tags = read_all(Dataset(tmp_path, 4, pad_to=(2,)))["tags"]
    assert tags.lengths.tolist() == [1, 1, 0, 1] and tags.values[:, 0].tolist() == [7, 8, 0, 9]
