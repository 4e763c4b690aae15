"""Rows that a queue gathers for itself."""

import numpy as np
import pytest
from scripted_devices import Rig, queue_site

from compiler.errors import InvalidArgumentError
from compiler.hlo.shape import Shape
from compiler.runtime.abi import Entry
from transport.shm.device_memory import DeviceMemory
from transport.shm.value_format import GatheredRows

TABLE = np.arange(1, 22, dtype=np.int16).reshape(7, 3)
SHAPE = Shape.tuple_of(Shape(np.int8), Shape(np.int16, (5, 3)), Shape(np.int16, (5, 0)))


def test_they_arrive_as_numpy_would_gather_them_with_zeros_for_padding():
    queue, random = DeviceMemory.create(4096).infeed, np.random.default_rng(0)
    for _ in range(20):  # several laps, so that padding lands on old bytes
        rows, plain = random.integers(-1, 7, (5, 9), np.int32).T, np.arange(18, dtype=np.int8)[::2]
        leaves = [plain, GatheredRows(TABLE, rows), GatheredRows(TABLE[:, :0], rows)]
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
        queue.put(Shape(np.int16, (1, 3)), [GatheredRows(table, np.array([row]))])
    assert not len(queue)


def test_a_device_gathers_shared_rows_from_the_first_replicas_heap():
    rows = np.random.default_rng(0).integers(-1, 7, (40, 5))
    numbers = np.arange(40, dtype=np.int8)
    with Rig(2, queue_bytes=1 << 14) as rig:
        table = rig.memories[0].bytes(640, 42).view(np.int16).reshape(7, 3)
        leaves = [numbers, GatheredRows(table, rows, 640), GatheredRows(TABLE[:, :0], rows, 0)]
        for memory in rig.memories:
            assert memory.infeed.put_many(SHAPE, leaves) == 40
        table[...] = TABLE  # only now, so the rows cannot have travelled in the ring
        with pytest.raises(InvalidArgumentError):
            rig.memories[1].infeed.get()
        taken = rig.run([queue_site(Entry.INFEED, SHAPE)], lambda run: [run.call(0) for _ in rows])
    for values in taken:
        got, gathered, _ = map(np.stack, zip(*values))
        np.testing.assert_array_equal(got, numbers)
        np.testing.assert_array_equal(gathered, np.where(rows[..., None] < 0, 0, TABLE[rows]))
