import tracemalloc
import zipfile
import zlib

import ml_dtypes
import numpy as np
import pytest

import replica
from replica import Dataset, InvalidArgumentError


def global_batches(data, replicas):
    """The real rows of each step, over all replicas."""
    steps = []
    for shards in data.shards(replicas):
        assert len({batch.shape for batch, _ in shards}) == 1
        assert all(not batch[~mask].any() for batch, mask in shards)
        steps.append(np.concatenate([batch[mask] for batch, mask in shards]).tolist())
    return steps


@pytest.mark.parametrize("batch_size", [1, 7, 8, 33])
def test_every_row_comes_once_an_epoch_whatever_the_replica_count(batch_size):
    for rows in range(51):
        data = Dataset(np.arange(1, rows + 1), batch_size, epochs=2, shuffle=rows)
        steps = global_batches(data, 1)
        half = -(-rows // batch_size)
        assert len(steps) == 2 * half
        for epoch in steps[:half], steps[half:]:
            assert sorted(row for batch in epoch for row in batch) == list(range(1, rows + 1))
        assert rows < 8 or steps[:half] != steps[half:]
        for replicas in range(2, 9) if batch_size > 1 else [3]:
            assert global_batches(data, replicas) == steps


def test_a_seed_gives_an_order_that_never_changes():
    """Stored checkpoints count on it."""
    [first, second] = global_batches(Dataset(np.arange(1000), 1000, epochs=2, shuffle=3), 1)
    assert zlib.crc32(np.array([first, second], "<i8")) == 3414312610
    assert global_batches(Dataset(np.arange(1000), 1000, shuffle=4), 1) != [first]


def test_rows_are_dropped_only_on_request():
    rows = np.arange(1, 8)
    assert global_batches(Dataset(rows, 3), 2) == [[1, 2, 3], [4, 5, 6], [7]]
    assert global_batches(Dataset(rows, 3, drop_remainder=True), 2) == [[1, 2, 3], [4, 5, 6]]
    assert global_batches(Dataset(rows, 8, epochs=None, drop_remainder=True), 2) == []
    stream = [rows[:3], rows[3:5], rows[:0], rows[4:]]
    assert global_batches(Dataset(stream), 2) == [[1, 2, 3], [4, 5], [5, 6, 7]]
    assert global_batches(Dataset(stream, drop_remainder=True), 2) == [[1, 2, 3], [5, 6, 7]]


SAVED = np.arange(1, 34, dtype=np.float32).reshape(11, 3)


@pytest.mark.parametrize(
    "array",
    [SAVED, np.asfortranarray(SAVED), SAVED.astype(">f4"), SAVED.astype(ml_dtypes.bfloat16)],
    ids=["plain", "column-major", "big-endian", "bfloat16"],
)
def test_files_give_what_their_arrays_give(array, tmp_path):
    want = global_batches(Dataset(SAVED, 4, shuffle=1), 3)
    np.save(tmp_path / "x.npy", array)
    assert global_batches(Dataset(tmp_path / "x.npy", 4, shuffle=1), 3) == want
    for save in np.savez, np.savez_compressed:
        save(tmp_path / "both.npz", y=np.arange(11), x=array)
        with zipfile.ZipFile(tmp_path / "both.npz", "a") as archive:
            archive.writestr("__MACOSX/._x.npy", "resource fork")
        for source in str(tmp_path / "both.npz"), {"x": tmp_path / "x.npy", "y": np.arange(11)}:
            steps = [shards[0] for shards in Dataset(source, 4, shuffle=1).shards(1)]
            assert [batch["x"][mask].tolist() for batch, mask in steps] == want
            assert all((b["x"][m, 0] == 3 * b["y"][m] + 1).all() for b, m in steps)


def test_records_are_a_dict_of_their_fields(tmp_path):
    records = np.array([(1, (0.5, 1.5)), (2, (2.5, 3.5))], [("user", ">i2"), ("at", "f4", 2)])
    np.save(tmp_path / "records.npy", records)
    for source in records, [records], tmp_path / "records.npy":
        [[(batch, _)]] = Dataset(source, 2).shards(1)
        assert replica.tree_map(np.ndarray.tolist, batch) == {
            "user": [1, 2],
            "at": [[0.5, 1.5], [2.5, 3.5]],
        }


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_names_of_fields_may_be_in_any_script(tmp_path):
    names = ["Δt", "温度", "a\\é😀", *(f"column {n}" for n in range(700))]
    records = np.arange(2 * len(names), dtype="f4").view([(name, "f4") for name in names])
    np.save(tmp_path / "x.npy", records)
    np.savez(tmp_path / "stored.npz", x=records)
    np.savez_compressed(tmp_path / "packed.npz", x=records)
    for source in {"x": tmp_path / "x.npy"}, tmp_path / "stored.npz", tmp_path / "packed.npz":
        [[(batch, _)]] = Dataset(source, 2).shards(1)
        assert list(batch["x"]) == names and batch["x"]["温度"].tolist() == [1, 1 + len(names)]


def test_a_file_larger_than_memory_is_read_a_batch_at_a_time(tmp_path):
    rows = 1 << 18  # of 1 MiB each, in a sparse file
    mapped = np.lib.format.open_memmap(tmp_path / "huge.npy", "w+", np.uint8, (rows, 1 << 20))
    mapped[1, -1] = 7
    del mapped
    tracemalloc.start()
    try:
        [(first, _), (second, _)] = next(Dataset(tmp_path / "huge.npy", 2).shards(2))
        next(Dataset(tmp_path / "huge.npy", 2, shuffle=0).shards(2))
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
    assert (first.sum(), second.sum()) == (0, 7)


class Tensor:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def test_any_iterable_of_batches_will_do():
    def batches():
        buffer = np.zeros(2, np.int64)
        for number in range(3):
            buffer[:] = number + 1
            yield buffer

    want = [[1, 1], [2, 2], [3, 3]]
    assert global_batches(Dataset(batches()), 2) == want
    assert global_batches(Dataset(batches, epochs=2), 3) == want * 2
    assert global_batches(Dataset(want), 2) == want
    assert global_batches(Dataset([Tensor(np.array(b)) for b in want], 5), 2) == want
    [[((x, y), mask)]] = Dataset([[Tensor(SAVED), list(range(11))]]).shards(1)
    assert (x == SAVED).all() and y.tolist() == list(range(11)) and mask.all()


ROWS = np.zeros((4, 3), np.float32)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({"x": ROWS, "y": ROWS[:3]}, {}, r"data\['y'\] has 3 rows, but data\['x'\] has 4"),
        ((ROWS, 1.5), {}, r"data\[1\] is the single value 1.5"),
        ((ROWS, np.array(list("abcd"))), {}, r"data\[1\] must be an array of numbers"),
        (np.ma.masked_equal(ROWS, 0), {}, "its mask would be lost"),
        ((), {}, "holds no arrays"),
        (7, {}, "expected arrays, .* got 7"),
        (ROWS, {"batch_size": None}, "needs a batch_size"),
        (ROWS, {"batch_size": 0}, "batch_size must be an integer from 1"),
        (ROWS, {"epochs": 1.5}, "epochs must be an integer"),
        (ROWS, {"shuffle": True}, "shuffle, a seed, must be an integer of at least 0, got True"),
        ([ROWS], {"shuffle": 0}, "cannot be shuffled"),
        (iter([ROWS]), {"epochs": 2}, "can be read once"),
        ([ROWS[:3]], {"epochs": None, "drop_remainder": True}, "would never take a step"),
        ([ROWS[:0]], {"epochs": None}, "would never take a step"),
        ([], {}, "gave no rows"),
        (lambda: None, {}, "must return an iterable"),
        ([ROWS], {"batch_size": 3}, "batch 0: it has 4 rows, but the batch size is 3"),
        ([(ROWS, ROWS[:1])], {}, r"batch 0: batch\[1\] has 1 rows, but batch\[0\] has 4"),
        (
            [{"x": ROWS}, {"x": ROWS[:, :2]}],
            {},
            r"batch 1: batch\['x'\] has rows of f32\[2\], but in the first batch they are f32\[3\]",
        ),
        ([ROWS, ROWS.astype(int)], {}, r"batch 1: batch has rows of s64\[3\]"),
        ([ROWS, (ROWS, ROWS)], {}, "batch 1: its rows are"),
    ],
)
def test_bad_data_is_refused_by_name(source, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        list(Dataset(source, **{"batch_size": 4, **options}).shards(2))


def test_a_source_that_does_not_start_again_is_noticed():
    once = iter([ROWS])
    with pytest.raises(InvalidArgumentError, match="no batch in epoch 1"):
        list(Dataset(lambda: once, epochs=None).shards(1))


def test_bad_files_are_refused_by_name(tmp_path):
    path = tmp_path / "x.npy"
    with pytest.raises(replica.NotFoundError, match=r"x\.npy"):
        Dataset(path, 1)
    np.save(path, SAVED)
    whole = path.read_bytes()
    np.save(path, np.array([{}]))
    np.savez(tmp_path / "x.npz", SAVED)
    archive = (tmp_path / "x.npz").read_bytes()
    for content, message in [
        (archive.replace(SAVED[-1].tobytes(), SAVED[0].tobytes()), "Bad CRC-32 .*arr_0"),
        (path.read_bytes(), "Python objects"),
        (whole[:-1], "cut short, with 131 of its 132 bytes"),
        (whole[:30], "cannot be read"),
        (b"PK\x03\x04 and no more", "cannot be read"),
        (whole + whole, "one array after another"),
        (whole[:6] + b"\4" + whole[7:], "format version 4.0 is unknown"),
        (b"1,2,3\n", "not a file from np.save"),
        (b"", "not a file from np.save"),
    ]:
        path.write_bytes(content)
        with pytest.raises(InvalidArgumentError, match=message):
            Dataset(path, 1)


def test_a_setting_cannot_be_assigned_in_vain():
    with pytest.raises(AttributeError, match="epochs is fixed"):
        Dataset(np.ones(4), 2).epochs = 3
