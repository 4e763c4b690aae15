import zlib

import numpy as np
import pytest

from replica.data.order import BlockOrder


def rows_of(order, epoch, window, slots):
    """The row in each of some slots, by step, with -1 for padding."""
    part = order.part(epoch, window, slots)
    rows = [np.arange(x.start, x.stop) for x in part.extents]
    table = np.full((len(order.steps_of(window)), len(slots)), -1)
    large = np.full((*table.shape, 8), -1)
    if rows:
        part.place(table, rows)
        part.place(large, [np.tile(x[:, None], 8) for x in rows])
    steps, size = np.array(order.steps_of(window))[:, None], order.batch_size
    is_real = (np.array(slots) < size) & (steps * size + slots < order.rows)
    assert (large == table[..., None])[is_real].all()
    table[~is_real] = -1
    return table


@pytest.mark.parametrize("seed", [None, 0])
def test_every_row_comes_once_and_in_the_same_place_on_any_replica_count(seed):
    rng = np.random.default_rng(0)
    for _ in range(40):
        blocks = rng.choice([1, 7, 33, 100, 900], rng.choice([1, 2, 5, 40]))
        size, window = int(rng.choice([1, 7, 8, 33, 200])), int(rng.choice([500, 6000, 10**6]))
        order = BlockOrder(blocks, 4, size, seed, window + int(blocks.sum()))
        whole = order.input_rows(3, 0, order.rows)
        assert sorted(whole) == list(range(order.rows))
        assert seed is not None or list(whole) == list(range(order.rows))
        want = np.append(whole, [-1] * (-len(whole) % size)).reshape(-1, size)
        steps = [order.steps_of(window) for window in range(order.windows)]
        assert [*map(order.window_of, range(len(want)))] == [
            window for window, own in enumerate(steps) for _ in own
        ]
        for replicas in 2, 5:
            width = -(-size // replicas)
            slots = [range(r * width, (r + 1) * width) for r in range(replicas)]
            got = np.block([[rows_of(order, 3, w, x) for x in slots] for w in range(len(steps))])
            assert (got[:, :size] == want).all() and (got[:, size:] == -1).all()


def test_a_seed_gives_an_order_that_never_changes():
    """Stored checkpoints count on it."""
    orders = [BlockOrder(np.array(x), 100, 64, 3, 50_000) for x in ([90] * 50, [3000, 7, 1500])]
    rows = [order.input_rows(epoch, 0, order.rows) for order in orders for epoch in (0, 1)]
    assert zlib.crc32(np.concatenate(rows).astype("<i8")) == 2701864218
    assert (rows[0] != rows[1]).mean() > 0.99


@pytest.mark.parametrize("replicas", [2, 3, 8])
def test_a_replica_reads_its_share_of_the_blocks_and_each_sequentially(replicas):
    order = BlockOrder(np.full(240, 1000), 100, 96, 0, 1_000_000)
    width, readers = 96 // replicas, np.zeros(240, int)
    for replica in range(replicas):
        reached = {}
        for window in range(order.windows):
            for _, start, stop in order.part(
                0, window, range(width * replica, width * (replica + 1))
            ).extents:
                assert start >= reached.get(start // 1000, 0)
                reached[start // 1000] = stop
        readers[list(reached)] += 1
    assert readers.min() == 1 and readers.max() <= 2
    assert readers.sum() <= 240 * (1 + replicas / 32)


@pytest.mark.parametrize("blocks", [1, 3, 24, 500])
def test_each_batch_of_sorted_rows_is_a_fair_sample(blocks):
    order = BlockOrder(np.full(blocks, 60_000 // blocks), 100, 200, 1, 300_000)
    assert order.windows > 20
    quarters = order.input_rows(0, 0, 60_000).reshape(-1, 200) // 15_000
    counts = np.array([(quarters == n).sum(axis=1) for n in range(4)])
    assert counts.min() >= 35 and counts.max() <= 65  # as 98% of a full shuffle's are
