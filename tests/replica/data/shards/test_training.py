import numpy as np
import pytest
from shard_files import write, write_parts

import replica
from replica import Dataset, nn

CLASSES, ROWS = 10, 24_000


@pytest.fixture(scope="module")
def client():
    with replica.local_cluster(2) as client:
        yield client


def loss(w, batch):
    return np.mean(nn.cross_entropy(batch["x"] @ w, batch["y"]))


def step(w, batch, mask):
    return w - 0.5 * replica.pmean(replica.grad(loss)(w, batch)), None


@pytest.mark.slow
def test_a_file_sorted_by_label_trains_as_well_as_under_a_full_shuffle(client, tmp_path):
    rng = np.random.default_rng(0)
    y = np.sort(rng.integers(0, CLASSES, ROWS))
    x = (rng.standard_normal((CLASSES, 16))[y] * 0.5 + rng.standard_normal((ROWS, 16)) + 1) / 2
    rows = {"x": x, "y": y}

    def final_loss(source, **options):
        w, _ = client.run_steps(step, np.zeros((16, CLASSES)), Dataset(source, 120, **options))
        return loss(w, rows)

    full = max(final_loss(rows, shuffle=seed) for seed in range(3))
    assert final_loss(rows) > 1.5 * full
    for group_rows, window in (200, x.nbytes // 30), (1000, x.nbytes // 30), (ROWS, None):
        path = write(tmp_path / "sorted.parquet", rows, group_rows)
        assert final_loss(path, shuffle=0, shuffle_window=window) < 1.01 * full


def test_a_checkpoint_refuses_other_rows_or_another_order(client, tmp_path):
    paths = write_parts(tmp_path / "data", ".npy", [20, 20])

    def run(source, **options):
        data = Dataset(source, 8, shuffle=0, **options)
        client.run_steps(lambda n, *_: (n + 1, None), 0, data, checkpoint=tmp_path / "run")

    run(paths)
    with pytest.raises(replica.FailedPreconditionError, match="its contents differ"):
        run(paths[::-1], epochs=2)
    with pytest.raises(replica.FailedPreconditionError, match="its shuffle_window was"):
        run(paths, epochs=2, shuffle_window=500)
