"""DataFrames and Arrow tables come as dicts of their columns."""

import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from clusters import assert_same

from replica import Dataset, InvalidArgumentError

COLUMNS = {
    "id": np.array([2**60 + 1, 2**60 + 2, -1]),
    "hash": np.array([2**64 - 1, 0, 1], np.uint64),
    "x": np.float32([1, 2, 0.1]),
    "flag": np.array([True, False, True]),
}
FRAME, TABLE = pd.DataFrame(COLUMNS, index=[7, 5, 6]), pa.table(COLUMNS)


def whole(source, batch_size=3):
    steps = [shards[0] for shards in Dataset(source, batch_size).shards(1)]
    return {k: np.concatenate([batch[k][mask] for batch, mask in steps]) for k in steps[0][0]}


@pytest.mark.parametrize(
    "source",
    [
        FRAME,
        FRAME.astype({"id": "Int64", "hash": "UInt64", "x": "Float32", "flag": "boolean"}),
        FRAME.astype({"id": "category"}),
        TABLE.to_pandas(types_mapper=pd.ArrowDtype),
        [FRAME[:2], FRAME[2:][["x", "flag", "id", "hash"]]],
        dict(FRAME.items()),
        TABLE,
        pa.concat_tables([TABLE[:1], TABLE[1:]]),
        TABLE.set_column(0, "id", TABLE["id"].dictionary_encode()),
        TABLE.to_batches()[0],
        TABLE.to_batches(2),
        lambda: TABLE.to_reader(2),
    ],
    ids=lambda source: type(source).__name__,
)
def test_names_types_and_values_are_kept(source):
    got = whole(source)
    assert got.keys() == COLUMNS.keys()
    assert_same(tuple(map(got.get, COLUMNS)), tuple(COLUMNS.values()))


def test_a_frame_may_stand_beside_other_columns_and_hold_nan():
    frame = pd.DataFrame({"x": [np.nan, 1], "mask": [1, 0], "type": [2, 3], "is_null": [4, 5]})
    [[((features, labels), _)]] = Dataset((frame, frame["mask"]), 2).shards(1)
    np.testing.assert_equal(features, {name: frame[name].to_numpy() for name in frame})
    assert labels.tolist() == [1, 0]


def test_lists_of_one_length_are_a_further_axis():
    ids = np.arange(12).reshape(3, 2, 2) + 2**60
    lists = pa.table({"ids": [[[0, 0]] * 2, *ids.tolist()]})[1:]
    fixed = lists.cast(pa.schema({"ids": pa.list_(pa.list_(pa.int64(), 2), 2)}))
    frames = pd.DataFrame({"ids": list(ids)}), lists.to_pandas(types_mapper=pd.ArrowDtype)
    for source in lists, fixed, *frames:
        assert_same(whole(source)["ids"], ids)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (pa.table({"id": [1, None]}), r"data\['id'\] .* row 1 is null"),
        (pa.table({"x": [1.0, None]}), r"data\['x'\] .* row 1 is null"),
        (pd.DataFrame({"id": pd.array([1, None], "Int64")}), r"data\['id'\] .* row 1 is null"),
        (pd.DataFrame({"id": pd.Categorical([1, None])}), r"data\['id'\] .* row 1 is null"),
        ([pa.record_batch({"id": [1]}), pa.record_batch({"id": [1, None]})], r"1: batch\['id'\]"),
        (pa.table({"v": [[1, 2], [3, None]]}), r"data\['v'\] .* row 1 holds a null"),
        (pa.table({"v": [[1, 2], [3]]}), r"data\['v'\] .* row 1 has 1 values, but row 0 has 2"),
        (pd.DataFrame({"v": [[1, 2], [3]]}), r"data\['v'\] .* row 1 has 1 values"),
        (pd.DataFrame({"x": [1], "name": ["a"]}), r"data\['name'\] must be an array of numbers"),
        (pa.table({"name": ["1"]}), r"data\['name'\] must be .* a column of string"),
        (pa.table({"day": [datetime.date(2020, 1, 1)]}), r"data\['day'\] must be .* date32"),
        (pd.DataFrame([[1, 2]], columns=["x", "x"]), "more than one column named 'x'"),
        (pa.table([[1], [2]], names=["x", "x"]), "more than one column named 'x'"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_nulls_and_columns_that_are_not_numbers_are_named(source, message):
    with pytest.raises(InvalidArgumentError, match=message):
        whole(source)


def test_each_pass_reads_a_frame_as_it_is_then():
    data = Dataset(frame := pd.DataFrame({"x": [1, 2]}), 2)
    frame["x"] *= 10
    [[(batch, _)]] = data.shards(1)
    assert batch["x"].tolist() == [10, 20]
