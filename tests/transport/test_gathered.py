"""Rows that a queue gathers for itself."""

import numpy as np
import pytest

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from transport.gathered import Gathered
from transport.memory import DeviceMemory

TABLE = np.arange(1, 22, dtype=np.int16).reshape(7, 3)
SHAPE = Shape.tuple_of(Shape(np.int8), Shape(np.int16, (5, 3)), Shape(np.int16, (5, 0)))


def test_they_arrive_as_numpy_would_gather_them_with_zeros_for_padding():
    queue, random = DeviceMemory.create(4096).infeed, np.random.default_rng(0)
    for _ in range(20):  # several laps, so that padding lands on old bytes
        rows, plain = random.integers(-1, 7, (5, 9), np.int32).T, np.arange(18, dtype=np.int8)[::2]
        leaves = [plain, Gathered(TABLE, rows), Gathered(TABLE[:, :0], rows)]
        queue.put(SHAPE, [leaf[0, ...] for leaf in leaves])
        assert queue.put_many(SHAPE, [leaf[1:] for leaf in leaves]) == 8
        numbers, gathered, _ = queue.get_many(SHAPE, 9)
        np.testing.assert_array_equal(numbers, plain)
        np.testing.assert_array_equal(gathered, np.where(rows[..., None] < 0, 0, TABLE[rows]))


@pytest.mark.parametrize(
    ("table", "row"), [(TABLE, 7), (TABLE[::2], 0), (TABLE.astype(np.int8), 0), (TABLE.T.copy(), 0)]
)
def test_nothing_is_read_beyond_the_table(table, row):
    queue = DeviceMemory.create(4096).infeed
    with pytest.raises(InvalidArgumentError, match="expected"):
        queue.put(Shape(np.int16, (1, 3)), [Gathered(table, np.array([row]))])
    assert not len(queue)
