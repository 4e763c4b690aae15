"""Arrays on disk, objects that give samples, and `columns` and `pad_to` for data in memory."""

import threading
from collections.abc import Sequence

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import zarr
from shard_files import assert_same, read_all

from replica import Dataset, InvalidArgumentError, Ragged

X = np.arange(303, dtype=np.float32).reshape(101, 3)
Y = np.arange(101) + 2**60


@pytest.fixture(params=["HDF5", "HDF5 in chunks", "Zarr"])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.setattr("replica.data.stored_arrays._BLOCK_BYTES", 64)
    if request.param == "Zarr":
        group = zarr.open_group(tmp_path / "data.zarr", mode="w")
        group.create_array("x", data=X, chunks=(16, 3))
        group.create_array("y", data=Y, chunks=(40,))
        yield group
    else:
        with h5py.File(tmp_path / "data.h5", "w") as file:
            is_chunked = request.param != "HDF5"
            file.create_dataset("x", data=X.astype(">f4"), chunks=(7, 2) if is_chunked else None)
            file["y"] = Y
            yield file


@pytest.mark.parametrize("shuffle", [None, 5])
def test_arrays_on_disk_come_in_the_order_of_arrays_in_memory(stored, shuffle):
    want = read_all(Dataset({"x": X, "y": Y}, 8, shuffle=shuffle, epochs=2))
    for source in stored, {"x": stored["x"], "y": Y}:
        assert_same(read_all(Dataset(source, 8, shuffle=shuffle, epochs=2), 3), want)


def test_large_arrays_on_disk_are_shuffled_without_a_cache_of_them_all(stored, monkeypatch):
    monkeypatch.setattr("replica.data.stored_arrays._FULL_SHUFFLE_BYTES", 100)
    data = Dataset(stored, 8, shuffle=0, shuffle_window=1000)
    got = read_all(data, 3)
    order = got["y"] - 2**60
    assert sorted(order) == list(range(101)) != list(order)
    assert_same(got, {"x": X[order], "y": Y[order]})
    assert_same(read_all(data, 1), got)


@pytest.mark.parametrize("shuffle", [None, 0])
def test_an_array_larger_than_memory_is_read_as_it_is_needed(tmp_path, shuffle):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        array = file.create_dataset(
            "x", (1 << 24, 1 << 14), "u1", chunks=(64, 1 << 14), fillvalue=7
        )
        [(batch, _)] = next(Dataset(array, 4, shuffle=shuffle).shards(1))
    assert batch.shape == (4, 1 << 14) and (batch == 7).all()


def test_records_on_disk_are_a_dict(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file["r"] = np.array(list(zip(X, Y)), [("x", "f4", 3), ("y", "i8")])
        assert_same(read_all(Dataset(file["r"], 8)), {"x": X, "y": Y})


class Samples:
    def __init__(self, get, count=101):
        self._get, self._count = get, count

    def __len__(self):
        return self._count

    def __getitem__(self, row):
        return self._get(row)


class IterableSamples(Samples, Sequence):
    pass


class BatchedSamples(IterableSamples):
    def __getitems__(self, rows):
        return [self._get(row) for row in rows]


@pytest.mark.parametrize("kind", [Samples, IterableSamples, BatchedSamples])
@pytest.mark.parametrize("shuffle", [None, 5])
def test_samples_come_in_the_order_of_arrays(kind, shuffle):
    samples = kind(lambda row: {"x": X[row], "y": int(Y[row]), "name": "text"})
    got = read_all(Dataset(samples, 33, shuffle=shuffle, epochs=2, columns=["x", "y"]), 2)
    assert_same(got, read_all(Dataset({"x": X, "y": Y}, 33, shuffle=shuffle, epochs=2)))


def test_a_source_on_one_thread_may_fill_one_buffer_for_every_sample():
    buffer = np.zeros(3, np.float32)
    samples = Samples(lambda row: np.add(X[row], 0, out=buffer), len(X))
    np.testing.assert_array_equal(read_all(Dataset(samples, 16, threads=1)), X)


def test_a_sequence_of_batches_is_still_a_stream():
    batches = IterableSamples([(X[:4], Y[:4]), (X[4:7], Y[4:7])].__getitem__, 2)
    np.testing.assert_array_equal(read_all(Dataset(batches, 4))[0], X[:7])


def test_samples_are_read_by_several_threads_at_once():
    barrier = threading.Barrier(2, timeout=60)

    def get(row):
        if row in (3, 12):
            barrier.wait()
        return row

    assert read_all(Dataset(Samples(get, 16), 16)).tolist() == list(range(16))


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ((X[0], None), r"data\[9\] is \(\*, None\), but data\[0\] is \(\*, \*\)"),
        ((X[0], "cat"), r"data\[9\]\[1\] must be a number"),
        ((X[0], 0.5), r"data\[9\]\[1\] is f64\[\], but the first sample's is s64\[\]"),
        ((X[0, :2], 1), r"data\[9\]\[0\] is f32\[2\].*pad_to"),
    ],
)
def test_a_bad_sample_is_named_after_the_batches_before_it(sample, message):
    steps = Dataset(Samples(lambda row: sample if row == 9 else (X[row], row)), 4).shards(1)
    assert [next(steps)[0][0][1].tolist() for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    with pytest.raises(InvalidArgumentError, match=message):
        next(steps)


TOKENS = [[], [1, 2], [2**60 + 1], [4, 5, 6], [7]]
COLUMNS = {"tokens": TOKENS, "pair": [[0.5, 1.5]] * 5, "label": list(range(5))}


def rows_of(columns, start, stop):
    return {name: column[start:stop] for name, column in columns.items()}


@pytest.mark.parametrize(
    "source",
    [
        COLUMNS,
        pa.table(COLUMNS),
        pd.DataFrame(COLUMNS),
        pa.table(COLUMNS).to_pandas(types_mapper=pd.ArrowDtype),
        [rows_of(COLUMNS, start, start + 2) for start in (0, 2, 4)],
        Samples(lambda row: {name: column[row] for name, column in COLUMNS.items()}, 5),
    ],
    ids=["dict", "Arrow", "pandas", "pandas on Arrow", "batches", "samples"],
)
def test_any_source_pads_rows_of_differing_length(source):
    batches = [shards[0][0] for shards in Dataset(source, 2, pad_to=(2, 4)).shards(1)]
    assert all(isinstance(batch["tokens"], Ragged) for batch in batches)
    assert [batch["tokens"].values.tolist() for batch in batches] == [
        [[0, 0], [1, 2]],
        [[2**60 + 1, 0, 0, 0], [4, 5, 6, 0]],
        [[7, 0], [0, 0]],
    ]
    assert [batch["tokens"].lengths.tolist() for batch in batches] == [[0, 2], [1, 3], [1, 0]]
    assert batches[1]["pair"].tolist() == [[0.5, 1.5]] * 2 and batches[1]["label"].tolist() == [
        2,
        3,
    ]
    with pytest.raises(InvalidArgumentError, match=r"tokens.* 3 values, but pad_to ends at 2"):
        list(Dataset(source, 2, pad_to=2).shards(1))


def test_hashes_in_python_lists_never_pass_through_floats():
    hashes = [2**63 + 1, 1]
    [[(ragged, _)]] = Dataset(([hashes, [2]],), 2, pad_to=2).shards(1)
    assert ragged[0].values.tolist() == [hashes, [2, 0]]
    assert read_all(Dataset(hashes, 2)).tolist() == hashes
    assert read_all(Dataset(Samples(lambda row: hashes, 1), 2)).tolist() == [hashes]
    assert read_all(Dataset(pd.DataFrame({"h": [hashes]}), 2))["h"].tolist() == [hashes]
    assert read_all(Dataset([0.5, 2**60, 1e300], 2)).tolist() == [0.5, 2**60, 1e300]


def test_a_batch_of_empty_lists_has_the_type_of_the_first_batch():
    batches = [{"t": [[1], [2, 3]]}, {"t": [[], []]}]
    values, lengths = read_all(Dataset(batches, pad_to=2))["t"]
    np.testing.assert_array_equal(values, [[1, 0], [2, 3], [0, 0], [0, 0]], strict=True)
    assert lengths.tolist() == [1, 2, 0, 0]


def test_columns_chooses_from_frames_files_and_batches(tmp_path):
    frame = pd.DataFrame({"y": Y, "name": "text"})
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    for source in frame, tmp_path / "data.npz", [frame[:60], frame[60:]]:
        assert_same(read_all(Dataset(source, 60, columns=["y"])), {"y": Y})
        with pytest.raises(InvalidArgumentError, match="has no column 'z'; its columns are"):
            read_all(Dataset(source, 60, columns=["z"]))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (X, {"columns": ["x"]}, "needs data with named columns"),
        ({"x": X}, {"columns": "x"}, "must be a list of different names"),
        ({"x": X}, {"pad_to": 8}, "pad_to needs a column of lists"),
        (COLUMNS, {"pad_to": (0, 8)}, "a width of pad_to"),
        ({"t": [[1], None, [1, 2]]}, {"pad_to": 8}, r"data\['t'\]: row 1 is None"),
        (pa.table({"t": [[1], [1, None]]}), {"pad_to": 8}, r"data\['t'\]: row 1 holds a null"),
        ({"t": [[2**60 + 1], [0.5, 1]]}, {"pad_to": 8}, "row 0 holds an integer that the floats"),
        ({"t": [[1], [2**60 + 1, 0.5]]}, {"pad_to": 8}, "row 1 .* would be rounded"),
        ([2**63 + 1, -1], {}, "9223372036854775809 would be rounded"),
        ({"t": Ragged([1, 2, 3], [2, 1])}, {"pad_to": 8}, "a Ragged needs padded values"),
        ({"t": Ragged(X, [2])}, {"pad_to": 8}, "an integer length for each row"),
        ({"t": Ragged(X, X[:, 0])}, {"pad_to": 8}, "float32 lengths"),
        ({"t": [[1], np.ma.array([1, 2], mask=[0, 1])]}, {"pad_to": 8}, "row 1 .* mask"),
        ("", {}, "the path is empty"),
        (("images/*.npy", "labels/*.npy"), {}, "give shards in a list"),
    ],
)
def test_options_that_do_not_fit_the_data_are_refused(source, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Dataset(source, 2, **options)
